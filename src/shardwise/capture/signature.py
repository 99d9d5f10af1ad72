"""What an op does to tensors of given shapes. It is worked out once, on fake tensors, and looked up from then on."""

import contextlib
import functools
import logging
import math
import re
import sys
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock
from weakref import WeakValueDictionary

import torch
from cachetools import FIFOCache
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.modes import isolated
from shardwise.capture.randomness import is_hashed
from shardwise.capture.shortcuts import META, pattern_of, shortcut_for
from shardwise.capture.substitutes import SUBSTITUTES
from shardwise.ir.attention import ATTENTIONS
from shardwise.ir.graph import Node, Op, Shape, Value, aten, dense_strides, leaves, map_leaves, tensors_in
from shardwise.ir.work import FLOPS

CPU = torch.device("cpu")
# The ops that fill a tensor with one number, with that number. None means that it is their argument.
FILLS: dict[Any, int | None] = {
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_], 0),
    **dict.fromkeys([aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted], 0),
    **dict.fromkeys([aten.new_empty, aten.new_empty_strided], 0),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
    **dict.fromkeys([aten.full, aten.full_like, aten.new_full, aten.scalar_tensor], None),
    aten.fill_.Scalar: None,
}
_ALSO_ELEMENT_WISE = (
    aten.clone.default,
    aten._to_copy.default,
    aten.masked_fill_.Scalar,
    aten.floor_divide.default,
)
_ALSO_SIZES = ("kernel_size", "stride", "steps", "window_length")  # although their type is `int`
_INFERRING = threading.RLock()
_SHORTCUTS: FIFOCache[Hashable, Any] = FIFOCache(2**13)  # by pattern, a shortcut and a signature to resize


@dataclass(frozen=True, eq=False)
class Meta:
    """A tensor as eager PyTorch would lay it out. Equal ones are one object, so they hash quickly."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @property
    def value(self) -> Value:
        return Value(self.shape, self.dtype)

    def empty(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor with these strides. Where they leave gaps or overlap, it is dense."""
        like = torch.empty_strided(self.shape, self.strides, dtype=dtype or self.dtype, device="meta")
        return torch.empty_like(like, device=device)

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=device)


_METAS = WeakValueDictionary[Any, Meta]()


def meta_of(tensor: Tensor) -> Meta:
    key = tuple(tensor.shape), tensor.stride(), tensor.dtype
    return _METAS.get(key) or _METAS.setdefault(key, Meta(*key, math.prod(key[0]) * tensor.itemsize))


def dense_meta(shape: Sequence[int], dtype: torch.dtype) -> Meta:
    key = tuple(shape), dense_strides(shape), dtype
    return _METAS.get(key) or _METAS.setdefault(key, Meta(*key, math.prod(shape) * dtype.itemsize))


@dataclass(frozen=True)
class Operand:
    """In an op's arguments or in what it returns, the tensor argument with this number."""

    index: int


@dataclass(frozen=True)
class Number:
    """In an op's arguments, a Python number that decides no shape, and so may change from call to call."""

    index: int


@dataclass(frozen=True)
class Result:
    """In what an op returns, its result with this number."""

    index: int


@dataclass(eq=False)
class Signature:
    """`args` and `kwargs` have markers in the place of tensors and numbers, and `returned` has them for results.

    A record has only the tensor arguments that it `reads` as its operands. Its results are the new tensors, followed
    by the new contents of the tensor arguments `written`. `offsets` are those of a view's results from its operand.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[Meta, ...]
    results: tuple[Meta, ...] = ()
    returned: Any = None
    written: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    reads_first: bool = True
    is_view: bool = False
    is_random: bool = False
    is_heavy: bool = False
    is_element_wise: bool = False
    is_update: bool = False  # `op` is a function of kernels/optimizers.py
    is_fill: bool = False
    is_simple: bool = False  # it returns one new tensor, and none of the above needs care
    needs_host: bool = False  # the shapes of its results depend on contents, or no graph can hold it
    expansions: dict[Any, Any] = field(default_factory=dict)  # its graphs, for capture/graphs.py

    @functools.cached_property
    def digest(self) -> int:
        """Equal in every process. Strides are left out, since a repeated backward pass may have others."""
        name = self.op.__name__ if self.is_update else str(self.op)
        inputs = [(meta.shape, meta.dtype) for meta in self.inputs]
        return zlib.crc32(repr((name, self.args, self.kwargs, inputs)).encode())

    @functools.cached_property
    def form(self) -> str:
        """Equal for signatures that differ only in their `sizes`."""
        blank = self._with(lambda size: type(size).__name__)
        metas = [(meta.shape, meta.dtype) for meta in (*blank.inputs, *blank.results)]
        form = id(self.op), blank.args, blank.kwargs, metas, len(self.inputs), self.returned, self.reads_first
        return sys.intern(repr(form))

    @functools.cached_property
    def sizes(self) -> tuple[Any, ...]:
        """Its shapes, and the numbers among its arguments that an op can take as symbols, as `_with` meets them."""
        given: list[Any] = []
        self._arguments_with(given.append)
        sizes = [leaf for leaf in given if type(leaf) in (int, float)]
        for meta in (*self.inputs, *self.results):
            sizes += (*meta.shape, *meta.strides) if self.op is aten.as_strided.default else meta.shape
        return tuple(sizes)

    @functools.cached_property
    def counts(self) -> tuple[int, int]:
        """The elements of its first operand, and for a reduction, those that make one of its result."""
        given, made = (math.prod(metas[0].shape) if metas else 1 for metas in (self.inputs, self.results))
        reduces = not self.is_update and Node(self.op, self.args, self.kwargs, ()).arg("keepdim") is not None
        return given, given // max(1, made) if reduces else 0

    @property
    def rounds_sizes(self) -> bool:
        """Whether the op takes steps along a dimension."""
        node = Node(self.op, self.args, self.kwargs, ())
        return not self.is_update and (
            node.arg("step") not in (None, 1) or bool(node.arg("stride") or node.arg("kernel_size"))
        )

    def with_sizes(self, sizes: Sequence[Any]) -> "Signature":
        remaining = iter(sizes)
        return self._with(lambda _: next(remaining))

    def _with(self, change: Callable[[Any], Any]) -> "Signature":
        def changed(leaf: Any) -> Any:
            return change(leaf) if type(leaf) in (int, float) else leaf

        def reshaped(meta: Meta) -> Meta:
            """No graph depends on strides, apart from that of `as_strided`."""
            shape = tuple(map(change, meta.shape))
            return Meta(
                shape,
                tuple(map(change, meta.strides)) if self.op is aten.as_strided.default else (),
                meta.dtype,
                0,
            )

        args, kwargs = self._arguments_with(changed)
        inputs, results = (tuple(map(reshaped, metas)) for metas in (self.inputs, self.results))
        return replace(self, args=args, kwargs=kwargs, inputs=inputs, results=results, expansions={})

    def with_blanks(self) -> tuple[Any, Any]:
        """The arguments, without the numbers among its `sizes`."""
        return self._arguments_with(lambda leaf: type(leaf) if type(leaf) in (int, float) else leaf)

    def _arguments_with(self, changed: Callable[[Any], Any]) -> tuple[Any, Any]:
        free = () if self.is_update else _sized_parameters(self.op)
        args = tuple(map_leaves(changed, item) if at in free else item for at, item in enumerate(self.args))
        kwargs = {
            name: map_leaves(changed, item) if name in free else item for name, item in self.kwargs.items()
        }
        return args, kwargs

    def bind(self, operands: Sequence[Any], numbers: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = operands if self.reads_first else (None, *operands)

        def bound(leaf: Any) -> Any:
            kind = type(leaf)
            return given[leaf.index] if kind is Operand else numbers[leaf.index] if kind is Number else leaf

        return map_leaves(bound, (self.args, self.kwargs))

    def call(self, operands: Sequence[Tensor], numbers: Sequence[Any], device: torch.device) -> list[Tensor]:
        """The results, computed now. The operands stay as they are."""
        if self.is_fill:
            return [torch.full(self.results[0].shape, numbers[0], dtype=self.results[0].dtype, device=device)]
        tensors = [tensor.clone() if at in self.written else tensor for at, tensor in enumerate(operands)]
        args, kwargs = self.bind(tensors, numbers)
        kwargs |= {"device": device} if takes_device(self.op) else {}
        # A kernel may leave out a gradient that nobody wants, although its fake form gives one.
        pairs = zip(leaves(self.returned), leaves(_substituted(self.op, args, kwargs)), strict=True)
        new = {marker.index: leaf for marker, leaf in pairs if type(marker) is Result}
        new = {at: self.results[at].zeros(device) if leaf is None else leaf for at, leaf in new.items()}
        return [*(new[at] for at in sorted(new)), *(tensors[at] for at in self.written)]


@functools.cache
def _sized_parameters(op: Op) -> set[int | str]:
    """By position and by name. A plain `int`, such as a dimension, says what kind of op it is."""
    parameters = enumerate(torch_compat.schema(op).arguments)
    sized = [
        pair
        for pair in parameters
        if re.match(r"(SymInt|Scalar|float)\b", pair[1].real_type.str()) or pair[1].name in _ALSO_SIZES
    ]
    return {key for at, parameter in sized for key in (at, parameter.name)}


def takes_device(op: Op) -> bool:
    return isinstance(op, torch_compat.OpOverload) and "device" in _keywords(op)


@functools.cache
def _keywords(op: Op) -> set[str]:
    return {parameter.name for parameter in torch_compat.schema(op).arguments if parameter.kwarg_only}


def _substituted(op: Op, args: Any, kwargs: Any) -> Any:
    is_usual = op not in SUBSTITUTES or op is aten.as_strided.default
    result = NotImplemented if is_usual else SUBSTITUTES[op](*args, **kwargs)
    return op(*args, **kwargs) if result is NotImplemented else result


def _results(returned: Any, operands: Sequence[Tensor], written: Sequence[int]) -> list[Tensor]:
    changed = [operands[at] for at in written]
    return [*(new for new in tensors_in(returned) if not any(new is old for old in changed)), *changed]


def is_fill(op: Op) -> bool:
    return op in FILLS or (op.overloadpacket in FILLS and "out" not in _keywords(op))


def is_element_wise(op: Op) -> bool:
    return op.namespace == "aten" and (torch.Tag.pointwise in op.tags or op in _ALSO_ELEMENT_WISE)


def written_by(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among the arguments that the op writes to."""
    if op is aten.native_batch_norm.default:  # its schema does not say so
        return [tensor for tensor in args[3:5] if args[5] and tensor is not None]
    parameters = torch_compat.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [item.name for item in parameters if item.alias_info and item.alias_info.is_write]
    return [leaf for leaf in leaves([given.get(name) for name in names]) if leaf is not None]


@functools.cache
def _fake_mode() -> Any:
    mode = torch_compat.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # it has no bound, and the signatures are a cache already
    return mode


def infer(op: Op, args: Any, kwargs: Any, inputs: tuple[Meta, ...], numbers: Sequence[Any]) -> Signature:
    """The signature of an op whose arguments have markers. It raises what eager would for shapes that do not fit."""
    signature = Signature(op, args, kwargs, inputs)
    with isolated():
        empties = [torch.empty_strided(m.shape, m.strides, dtype=m.dtype, device=META) for m in inputs]
        pattern = (
            id(op),
            repr(signature.with_blanks()),
            torch.get_default_dtype(),
            pattern_of(empties),
            *map(type, numbers),
        )

        def on_meta() -> Any:
            args, kwargs = signature.bind(empties, numbers)
            return _substituted(op, args, kwargs | {"device": META} if takes_device(op) else kwargs)

        shortcut, like = _SHORTCUTS.get(pattern) or (None, None)
        if shortcut and like:
            with contextlib.suppress(Exception):  # fake tensors raise what eager would
                return _resized(like, signature, shortcut(empties, on_meta))
        written = signature.written = tuple(marker.index for marker in written_by(op, args, kwargs))
        node = Node(op, *signature.bind([meta.value for meta in inputs], numbers), ())
        signature.is_random = node.is_random
        signature.needs_host = (
            torch.Tag.data_dependent_output in op.tags
            or (node.is_custom and bool(written))
            or (node.is_random and not is_hashed(node))
            or node.arg("layout") not in (None, torch.strided)
        )
        if signature.needs_host:
            return signature
        if shortcut:
            with contextlib.suppress(Exception):
                _describe(signature, node, shortcut(empties, on_meta), empties)
                return signature
        log = logging.getLogger(torch_compat.FAKE_TENSOR_LOG)  # it prints each exception that it passes on
        with _INFERRING, mock.patch.object(log, "disabled", True):
            fakes = [torch_compat.FakeTensor(_fake_mode(), empty, CPU) for empty in empties]
            try:
                with _fake_mode():
                    returned = _substituted(op, *signature.bind(fakes, numbers))
            except (*torch_compat.NO_FAKE_RESULT, Error):
                signature.needs_host = True
                return signature
            except Exception as error:
                is_empty = not all(
                    meta.nbytes for meta in inputs
                )  # many fake ops fail on those, unlike eager
                if not (is_empty or (node.is_custom and "no fake impl" in str(error))):
                    raise
                signature.needs_host = True
                return signature
            _describe(signature, node, returned, fakes)
            # Most patterns never meet other sizes, so the first time only notes them.
            if pattern not in _SHORTCUTS:
                _SHORTCUTS[pattern] = False
            elif _SHORTCUTS[pattern] is False:
                shortcut = shortcut_for(empties, on_meta, returned, is_element_wise(op) and not written)
                # A blank number, such as a rate of dropout, may decide whether an op is random.
                is_plain = signature.is_simple and inputs and torch.Tag.nondeterministic_seeded not in op.tags
                _SHORTCUTS[pattern] = shortcut, replace(signature) if shortcut and is_plain else None
    return signature


def _resized(like: Signature, given: Signature, result: Tensor) -> Signature:
    """An op with one new result has the same traits and form at all sizes of a pattern."""
    signature = replace(
        like,
        args=given.args,
        kwargs=given.kwargs,
        inputs=given.inputs,
        results=(meta_of(result),),
        offsets=(int(result.storage_offset()),),
        expansions={},
    )
    vars(signature)["form"] = like.form
    return signature


def _describe(signature: Signature, node: Node, returned: Any, fakes: Sequence[Tensor]) -> None:
    op, written = signature.op, signature.written
    results = _results(returned, fakes, written)
    if any(result.layout != torch.strided or result.is_quantized for result in results):
        signature.needs_host = True
        return
    markers: dict[int, Any] = {id(result): Result(at) for at, result in enumerate(results)}
    markers |= {id(fakes[at]): Operand(at) for at in written}
    signature.returned = map_leaves(lambda leaf: markers.get(id(leaf), leaf), returned)
    signature.results = tuple(map(meta_of, results))
    is_resized = any(meta_of(fakes[at]) is not signature.inputs[at] for at in written)
    signature.needs_host = is_resized or (not results and (node.is_custom or returned is not None))
    signature.is_view = node.is_view and not node.is_custom
    signature.offsets = tuple(int(result.storage_offset()) for result in results)
    signature.is_heavy = op in FLOPS or op in ATTENTIONS or op is aten.embedding.default or node.is_custom
    signature.is_fill = is_fill(op)
    shape = signature.results[0].shape if results else ()
    fits = all(meta.shape in (shape, ()) for meta in signature.inputs) and len(results) == 1
    signature.is_element_wise = signature.is_fill or (is_element_wise(op) and fits and not node.is_random)
    if signature.is_random:
        signature.reads_first = op.overloadpacket.__name__.rpartition("_")[2] not in ("like", "")
    elif not signature.inputs and "dtype" in _keywords(op):  # a worker may have another default type
        signature.kwargs |= {"dtype": signature.results[0].dtype}
    if op in (aten.view.default, aten._unsafe_view.default):  # its operand may not have eager's strides
        signature.op = aten.reshape.default
    is_odd = signature.needs_host or signature.is_random or signature.is_fill or written
    signature.is_simple = isinstance(returned, Tensor) and not is_odd


@functools.lru_cache(4096)
def update_signature(
    function: Callable[..., None], written: tuple[Meta, ...], read: tuple[Meta, ...]
) -> Signature:
    """Of `function(written tensors, tensors that it reads, settings)`, which treats each element by itself."""
    operands = [Operand(at) for at in range(len(written) + len(read))]
    args = tuple(operands[: len(written)]), tuple(operands[len(written) :]), Number(0)
    positions = tuple(range(len(written)))
    return Signature(
        function, args, {}, (*written, *read), written, None, positions, is_element_wise=True, is_update=True
    )
