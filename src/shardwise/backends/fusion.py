"""Compile segments with Inductor. Equal segments, as in repeated layers, compile once."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from operator import getitem
from typing import Any, NamedTuple

import torch
from cachetools import FIFOCache
from torch import Tensor

from shardwise.backends.background import Deferral, Job
from shardwise.backends.segments import Segment
from shardwise.base import torch_compat
from shardwise.base.errors import describe
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import EXACT, FAST, INVARIANT, REPEATABLE, Value, map_leaves
from shardwise.ir.sizes import Size, Sizes, is_exactly, resolved
from shardwise.ir.symints import SymInts, is_constant
from shardwise.kernels.deterministic import deterministically
from shardwise.kernels.exact.trust import has_same_bits
from shardwise.kernels.inductor import EXACT_OPTIONS, REPEATABLE_OPTIONS, fuse
from shardwise.kernels.library import FUSIBLE

MOST_VARIANTS = 6  # of a segment with symbols. Sizes that none of them serves run unfused.
_OPTIONS = {REPEATABLE: REPEATABLE_OPTIONS, EXACT: EXACT_OPTIONS}
# Inductor would otherwise expand a polynomial anew for each use of its result, which takes it seconds.
_OPTIONS[INVARIANT] = EXACT_OPTIONS | REPEATABLE_OPTIONS | {"realize_opcount_threshold": 12}
_COMPILED: FIFOCache[Hashable, Any] = FIFOCache(512)
# The dimensions from the innermost on, each with whether it follows the last one without a gap.
MemoryOrder = tuple[tuple[int, bool], ...]


def fused(segment: Segment, torch_device: torch.device, numerics: str) -> "Fused | FusedWithSymbols":
    return (FusedWithSymbols if segment.symbols else Fused)(segment, torch_device, numerics)


class Fused:
    """Runs a segment. It is compiled at the first call, when the operands' strides are known."""

    def __init__(self, segment: Segment, torch_device: torch.device, numerics: str) -> None:
        self.segment, self.torch_device, self.numerics = segment, torch_device, numerics
        self.function: Callable[..., Any] | None = None

    def __call__(self, *operands: Tensor) -> Any:
        if self.function is None:
            key = self._key(operands)
            if key not in _COMPILED:
                _COMPILED[key] = self._compiled(operands)
            self.function = _COMPILED[key]
        return self.function(*operands)

    def _key(self, operands: Sequence[Tensor]) -> Hashable:
        strides = tuple(
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16) for tensor in operands
        )
        return _structure(self.segment), strides, self.torch_device, torch.get_num_threads(), self.numerics

    def jobs(self, *operands: Tensor) -> dict[Hashable, Job]:
        """What another process can do so that the first call compiles little."""
        job = _prepare, (self.segment, self.torch_device, _layouts(operands), self.numerics)
        return {} if (key := self._key(operands)) in _COMPILED else {key: job}

    def _compiled(self, operands: Sequence[Tensor]) -> Callable[..., Any]:
        graph = _as_fx(self.segment, self.torch_device)
        examples = _examples(self.segment, self.torch_device, _layouts(operands))
        fused = _fuse(graph, examples, self.numerics)
        if self.numerics != EXACT:
            return fused
        # A compiler that joined two roundings would change the bits, so its first result is checked.
        unfused = partial(deterministically, _unfused, self.segment, self.torch_device)
        if all(map(has_same_bits, fused(*operands), unfused(*operands))):
            return fused
        where = self.segment.nodes[0].module or "the model"
        warnings.warn(
            f"fusing the ops of {where} would change their bits, so they run one by one", stacklevel=2
        )
        return unfused


def _fuse(graph: torch.fx.Graph, examples: Sequence[Any], numerics: str) -> Callable[..., Any]:
    if numerics == FAST:
        return fuse(graph, examples)
    return partial(deterministically, deterministically(fuse, graph, examples, _OPTIONS[numerics]))


def _layouts(operands: Sequence[Tensor]) -> list[tuple[Any, int]]:
    return [(tensor.stride(), int(tensor.storage_offset())) for tensor in operands]


def _prepare(
    segment: Segment, torch_device: torch.device, layouts: Sequence[tuple[Any, int]], numerics: str
) -> None:
    _fuse(_as_fx(segment, torch_device), _examples(segment, torch_device, layouts), numerics)


def _examples(
    segment: Segment, torch_device: torch.device, layouts: Sequence[tuple[Any, int]]
) -> list[Tensor]:
    """Inductor caches whole graphs only for fake tensors that have a `ShapeEnv`."""
    with torch.inference_mode(False), torch_compat.FakeTensorMode(shape_env=torch_compat.new_shape_env()):
        examples = []
        for value, (strides, offset) in zip(segment.operands, layouts, strict=True):
            last = offset + sum(
                (size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)
            )
            memory = torch.empty(max(0, last + 1), dtype=value.dtype, device=torch_device)
            examples.append(memory.as_strided(value.shape, strides, offset).detach())
    return examples


class _Call(NamedTuple):
    """`numbers` are the sizes of those of the program's `symbols` that a segment uses, and then its operands' gaps."""

    symbols: int
    numbers: Sequence[int]
    orders: tuple[MemoryOrder, ...]


class _Variants:
    """The functions of equal segments, each with its guards. A helper may be preparing one more, for one call."""

    def __init__(self) -> None:
        self.compiled: list[tuple[Callable[[list[int]], bool], Any]] = []
        self.awaited: tuple[Deferral, _Call] | None = None
        self._latest: tuple[Any, Any] = None, None

    def serving(self, inputs: list[int]) -> Callable[..., Any] | None:
        """Every layer asks for the same sizes in turn."""
        if self._latest[0] != (asked := (inputs, len(self.compiled))):
            self._latest = asked, next((function for holds, function in self.compiled if holds(inputs)), None)
        return self._latest[1]


class FusedWithSymbols:
    """Runs a segment of a symbolic program. It is compiled again only for sizes that break one of Inductor's guards."""

    def __init__(self, segment: Segment, torch_device: torch.device, numerics: str) -> None:
        self.segment, self.torch_device, self.numerics = segment, torch_device, numerics
        structure = _structure(segment)
        self.used = sorted(set(map(int, re.findall(r"\bs(\d+)\b", repr(structure)))))
        self.key = repr(structure), torch_device, numerics
        self.dims = [
            tuple(dim for dim, size in enumerate(value.shape) if not is_exactly(size, 1))
            for value in segment.operands
        ]
        self.latest: tuple[Sizes, Callable[..., Any]] | None = None
        self.is_patient = (
            False  # whether sizes that break the guards run unfused, until a helper has compiled
        )

    def __call__(self, sizes: Sizes, *operands: Tensor) -> Any:
        if self.latest is None or self.latest[0] != sizes:
            self.latest = sizes, self._function(sizes, operands)
        return self.latest[1](*operands)

    def _call(self, sizes: Sizes, operands: Sequence[Tensor]) -> _Call:
        pairs = zip(self.dims, operands, strict=True)
        orders = [_memory_order(dims, tensor.shape, tensor.stride()) for dims, tensor in pairs]
        numbers = [*(sizes[index] for index in self.used), *(gap for _, gaps in orders for gap in gaps)]
        return _Call(len(sizes), numbers, tuple(order for order, _ in orders))

    def _job(self, call: _Call) -> Job:
        return _prepare_with_symbols, (self.segment, self.torch_device, call, self.numerics)

    def jobs(self, sizes: Sizes, *operands: Tensor) -> dict[Hashable, Job]:
        call = self._call(sizes, operands)
        return {} if self._variants(call).compiled else {(self.key, call.orders): self._job(call)}

    def _variants(self, call: _Call) -> _Variants:
        constants = tuple(number if is_constant(number) else None for number in call.numbers)
        key = self.key, call.orders, constants, torch.get_num_threads()
        return _COMPILED.get(key) or _COMPILED.setdefault(key, _Variants())

    def _function(self, sizes: Sizes, operands: Sequence[Tensor]) -> Callable[..., Any]:
        variants = self._variants(call := self._call(sizes, operands))
        inputs = [number for number in call.numbers if not is_constant(number)]
        if variants.serving(inputs) is None and len(variants.compiled) < MOST_VARIANTS:
            self._add_variant(variants, call)
        if (function := variants.serving(inputs)) is None:
            unfused = partial(_unfused, self.segment, self.torch_device, sizes=sizes)
            return unfused if self.numerics == FAST else partial(deterministically, unfused)
        return partial(function, *inputs)

    def _add_variant(self, variants: _Variants, call: _Call) -> None:
        if self.latest and self.is_patient:
            if variants.awaited is None:
                variants.awaited = Deferral(), call
                variants.awaited[0].jobs[self.key] = self._job(call)
            deferral, call = variants.awaited
            if not deferral.is_ready():
                return
        variants.awaited = None
        try:
            variants.compiled.append(self._compiled(*call))
        except Exception as error:  # Inductor cannot do with symbols all that it can do with numbers
            where = self.segment.nodes[0].module or "the model"
            warnings.warn(f"cannot fuse the ops of {where} for all sizes ({describe(error)})", stacklevel=2)
            variants.compiled += [(lambda _: False, None)] * MOST_VARIANTS

    def _compiled(self, count: int, numbers: Sequence[int], orders: Sequence[MemoryOrder]) -> tuple[Any, Any]:
        symints, sizes = SymInts(tuple(numbers)), [0] * count
        for index, number in zip(self.used, symints.numbers, strict=False):
            sizes[index] = number
        gaps, inputs = (
            iter(symints.numbers[len(self.used) :]),
            [n for n in symints.numbers if type(n) is not int],
        )
        with torch.inference_mode(False), torch_compat.FakeTensorMode(shape_env=symints.shape_env):
            examples = [
                _example(value.resolved(tuple(sizes)), order, gaps, self.torch_device)
                for value, order in zip(self.segment.operands, orders, strict=True)
            ]
        graph = _as_fx(self.segment, self.torch_device, sizes, len(inputs))
        function = _fuse(graph, [*inputs, *examples], self.numerics)
        guards = compile(symints.shape_env.produce_guards_expression(inputs) or "True", "<guards>", "eval")
        return partial(symints.shape_env.evaluate_guards_expression, guards), function


def _prepare_with_symbols(segment: Segment, torch_device: torch.device, call: Any, numerics: str) -> None:
    FusedWithSymbols(segment, torch_device, numerics)._compiled(*call)


@lru_cache(256)
def _memory_order(
    dims: tuple[int, ...], shape: torch.Size, strides: tuple[int, ...]
) -> tuple[MemoryOrder, list[int]]:
    """The order of these dimensions of a tensor, and the strides that do not follow from its sizes."""
    order, gaps, dense = [], [], 1
    for dim in sorted(dims, key=lambda dim: (strides[dim], -dim)):
        order.append((dim, strides[dim] == dense))
        gaps += [strides[dim]] * (strides[dim] != dense)
        dense = strides[dim] * shape[dim] or dense
    return tuple(order), gaps


def _example(value: Value, order: MemoryOrder, gaps: Iterator[Any], torch_device: torch.device) -> Tensor:
    strides, dense = [1] * value.ndim, 1
    for dim, is_dense in order:
        strides[dim] = dense if is_dense else next(gaps)
        if not (type(strides[dim]) is int and strides[dim] == 0):
            dense = strides[dim] * value.shape[dim]
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=torch_device)


def _unfused(
    segment: Segment, torch_device: torch.device, *operands: Tensor, sizes: Sizes = ()
) -> list[Tensor]:
    known = dict(zip(segment.operands, operands, strict=True))
    last_read = {
        value: node for node in segment.nodes for value in node.operands if value not in segment.results
    }
    for node in segment.nodes:
        evaluate([node.on_device(torch_device)], known, sizes)
        for value in {operand for operand in node.operands if last_read.get(operand) is node}:
            del known[value]
    return [known[value] for value in segment.results]


def _structure(segment: Segment) -> Hashable:
    values = (*segment.operands, *(value for node in segment.nodes for value in node.results))
    number = {value: index for index, value in enumerate(values)}.__getitem__
    nodes = tuple((node.signature, *map(number, node.operands)) for node in segment.nodes)
    return nodes, tuple(map(number, segment.results))


def _as_fx(
    segment: Segment, torch_device: torch.device, sizes: Sequence[Any] = (), count: int = 0
) -> torch.fx.Graph:
    """Its first `count` inputs are numbers, beginning with those of `sizes` that are `SymInt`s."""
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    numbers = iter([torch.fx.Proxy(graph.placeholder(f"number{index}"), tracer) for index in range(count)])
    symbols = [size if type(size) is int else next(numbers) for size in sizes]

    def computed(leaf: Any) -> Any:
        leaf = resolved(leaf, symbols) if type(leaf) is Size else leaf
        return leaf.node if isinstance(leaf, torch.fx.Proxy) else leaf

    made = {value: graph.placeholder(f"operand{index}") for index, value in enumerate(segment.operands)}
    for node in segment.nodes:
        call = graph.call_function(
            FUSIBLE.get(node.op) or node.op,
            *map_leaves(computed, node.on_device(torch_device).bind(made[value] for value in node.operands)),
        )
        if len(torch_compat.schema(node.op).returns) == 1:
            made[node.result] = call
        else:
            made |= {value: graph.call_function(getitem, (call, at)) for at, value in enumerate(node.results)}
    graph.output(tuple(made[value] for value in segment.results))
    return graph
