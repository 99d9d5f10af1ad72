"""Derive a backward pass once for each forward pass, and from then on copy its records.

Autograd's formulas are a function of its graph and of the ops that made that graph. So where both are as they were, and
no Python of the script's would run, the backward pass would record the same ops again, which takes most of a step's
time on the host. Autograd still walks its graph, without any gradient, so that it frees and checks what it has saved.
"""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.composites import Attention, RowLosses
from shardwise.capture.extrapolation import Extrapolation, Numbers
from shardwise.capture.graphs import Outline
from shardwise.capture.handle import Handle, tape_of, view_of, wrap
from shardwise.capture.lazy import Lazy, Record, Trace
from shardwise.capture.modes import THREAD
from shardwise.capture.signature import Meta, Signature, dense_meta
from shardwise.ir.graph import Node, Op, aten

if TYPE_CHECKING:
    from shardwise.capture.tape import Tape

# These have one formula for all numbers but 0 and 1.
_OF_ONE_FORMULA = ("add", "sub", "rsub", "mul", "div", "masked_fill", "clamp", "clamp_min", "clamp_max")


class _Forward(NamedTuple):
    """What autograd is about to differentiate. Those with equal `key`s differ only in `numbers` and contents."""

    key: Hashable
    numbers: Numbers
    trace: Trace
    sources: Sequence[Lazy]
    leaves: Sequence[Tensor]


class _Saved(NamedTuple):
    """Result `result` of the forward pass's record at `position`, or if that is None, its source there.

    A plain tensor may be several sources, its `twins`, and it is not known as which of them autograd has saved it. If
    it `is_plain`, the backward pass takes it from the script's tensor again.
    """

    position: int
    result: int | None = None
    twins: tuple[int, ...] = ()
    is_plain: bool = False


class _Step(NamedTuple):
    """`operands` are places among the pass's values, to which the op adds the `results` with these indices."""

    form: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    module: str | None
    number_types: tuple[type, ...]


class _Backward(NamedTuple):
    """The first of its values are `saved` by the forward pass. `gradients` has the place of each leaf's, if any."""

    saved: Sequence[_Saved]
    steps: Sequence[_Step]
    gradients: Sequence[int | None]


class _Derivative(NamedTuple):
    """`numbers` gives the sizes and then the numbers of one step after another. The rest is from one run."""

    backward: _Backward
    numbers: Extrapolation
    signatures: Sequence[Signature]
    gradients: Sequence[Meta]


def differentiate(tape: "Tape", root: Tensor, seed: Tensor, first: int, engine: Callable[..., Any]) -> None:
    """Add to the leaves' gradients, as `root.backward(seed)` does. The pass's records have serials after `first`."""
    forward = _forward(tape, root, seed)
    known = tape.derivatives.get(forward.key) if forward else None
    fits = forward and known and all(_has_twins(forward, saved) for saved in known.backward.saved)
    if forward and known and fits and (numbers := known.numbers.predict(forward.numbers)) is not None:
        with torch.enable_grad():
            start = _NoGradient.apply(root, seed)
        engine((start,), (seed,), False, False, tuple(forward.leaves), True, False)
        return _repeat(tape, forward, known, numbers)
    olds = [_gradient(tape, leaf) for leaf in forward.leaves] if forward else []
    had_read, tape.has_read, checks = tape.has_read, False, len(tape.checks)
    try:
        engine((root,), (seed,), False, False, (), True, True)
        if forward and not tape.has_read and len(tape.checks) == checks:
            _learn(tape, forward, olds, first)
    finally:
        tape.has_read |= had_read


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, root: Tensor, seed: Tensor) -> Tensor:
        return seed.detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> Any:
        return None, None


@functools.cache
def _is_built_in(kind: Any) -> bool:
    """Whether a kind of node depends on nothing but its op, and passes a missing gradient on."""
    if function := torch_compat.function_of_node(kind):
        return function in (Attention, RowLosses)
    return kind.__module__ == "builtins" and bool(
        re.fullmatch(r"\w+Backward\d+|CopyBackwards", kind.__name__)
    )


def _choosing_numbers(record: Record) -> Hashable:
    """Those by which autograd may choose among formulas, such as a norm's order, or the sides of a factored matrix."""
    signature = record.signature
    names, has_sizes = _choosing_parameters(signature.op)
    if not (names or has_sizes):
        return None
    settings = map(Node(signature.op, signature.args, signature.kwargs, ()).arg, names)
    return *record.numbers, *settings, has_sizes and signature.sizes


@functools.cache
def _choosing_parameters(op: Op) -> tuple[list[str], bool]:
    name = op.overloadpacket.__name__.strip("_")
    parameters = () if name in _OF_ONE_FORMULA else torch_compat.schema(op).arguments
    names = [own.name for own in parameters if re.fullmatch(r"(Optional\[)?(number|float)]?", str(own.type))]
    return names, bool(re.match("fft_|linalg_(?!vector_norm)|ormqr|lu_", name))


def _is_plain_leaf(tape: "Tape", leaf: Tensor) -> bool:
    handles = (leaf,) if leaf.grad is None else (leaf, leaf.grad)
    are_ours = all(isinstance(handle, Handle) and tape_of(handle) is tape for handle in handles)
    return are_ours and leaf.requires_grad and not torch_compat.has_gradient_hooks(leaf)


def _forward(tape: "Tape", root: Tensor, seed: Tensor) -> _Forward | None:
    """None means that the pass may depend on more than the trace shows, or may run the script's Python."""
    nodes = [torch_compat.node_of(root)]
    if (
        tape.may_have_hooks
        or tape.lent
        or seed.requires_grad
        or nodes[0] is None
        or torch.is_anomaly_enabled()
    ):
        return None
    results = [tape.current(view_of(root)), tape.current(view_of(seed))]
    trace = Trace(results, recomputes=True)
    if originals := [record.original for record in trace.records if record.original]:
        trace = trace.extended((), originals)
    makers = {record.node: position for position, record in enumerate(trace.records)}
    places, graph, leaves = {nodes[0]: 0, None: -1}, list[Any](), list[Tensor]()
    for node in nodes:
        kind: Any = type(node)
        if kind is torch_compat.AccumulateGrad:
            if not _is_plain_leaf(tape, leaf := node.variable):
                return None
            leaves.append(leaf)
            graph.append(leaf.grad is None)
            continue
        maker = makers.get(torch_compat.autograd_number(node))
        if not _is_built_in(kind) or (maker is None and kind is not torch_compat.AliasBackward):
            return None
        graph += kind, maker, maker is not None and _choosing_numbers(trace.records[maker])
        for following, index in node.next_functions:
            if following not in places:
                places[following] = len(nodes)
                nodes.append(following)
            graph += places[following], index
    if not trace.records or tape.unversioned_write > trace.records[0].serial:
        return None
    outline = Outline(trace, results)
    numbers = list(chain(*outline.numbers.values()))
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    settings = *casts, THREAD.is_bridged, torch.get_default_dtype()
    key = outline.key, tuple(graph), root.output_nr, tuple(map(type, numbers)), settings
    for record in trace.records:  # formulas use the counts too, such as a mean's divisor
        numbers += record.signature.sizes
        numbers += record.signature.counts
    return _Forward(key, tuple(numbers), trace, outline.sources, leaves)


def _gradient(tape: "Tape", leaf: Tensor) -> Lazy | None:
    return tape.current(view_of(leaf.grad)) if isinstance(leaf.grad, Handle) else None


def _learn(tape: "Tape", forward: _Forward, olds: Sequence[Lazy | None], first: int) -> None:
    """After autograd has run. `olds` are the gradients that the leaves had before."""
    fresh = list[Lazy | None]()
    for leaf, old in zip(forward.leaves, olds, strict=True):
        new = _gradient(tape, leaf)
        if not _is_plain_leaf(tape, leaf) or (new and new is not old and not new.record):
            return
        if new and new.record and old and new is not old:
            if new.record.signature.op is not aten.add_.Tensor or new.record.operands[0] is not old:
                return
            new = new.record.operands[1]
        fresh.append(None if new is old else new)
    trace = Trace(filter(None, fresh), recomputes=True, beyond=forward.trace)
    records = trace.records
    if any(record.serial < first or _is_irregular(record.signature) for record in records):
        return
    used = dict.fromkeys(
        [*(operand for record in records for operand in record.operands), *filter(None, fresh)]
    )
    given = [value for value in used if value in trace.sources]
    if (saved := _saved(tape, forward, given)) is None:
        return
    made = {record: list[Lazy]() for record in records}
    for value in used:
        if value.record in made:
            made[value.record].append(value)
    values = [*given, *(value for results in made.values() for value in results)]
    places = {value: place for place, value in enumerate(values)}
    steps = [
        _Step(
            record.signature.form,
            tuple(map(places.__getitem__, record.operands)),
            tuple(value.index for value in results),
            record.module,
            tuple(map(type, record.numbers)),
        )
        for record, results in made.items()
    ]
    backward = _Backward(saved, steps, [places[value] if value else None for value in fresh])
    numbers = tuple(number for record in records for number in (*record.signature.sizes, *record.numbers))
    if (known := tape.derivatives.get(forward.key)) and known.backward == backward:
        return known.numbers.note(forward.numbers, numbers)
    metas = [view_of(leaf if leaf.grad is None else leaf.grad).meta for leaf in forward.leaves]
    signatures = [record.signature for record in records]
    tape.derivatives[forward.key] = _Derivative(
        backward, Extrapolation(forward.numbers, numbers), signatures, metas
    )


def _is_irregular(signature: Signature) -> bool:
    """Whether an op depends on a seed or on strides, or works out a size that no op of the forward pass has."""
    return (
        signature.is_random
        or signature.op is aten.as_strided.default
        or not (signature.inputs or signature.is_fill)
    )


def _saved(tape: "Tape", forward: _Forward, values: Sequence[Lazy]) -> list[_Saved] | None:
    """Where the forward pass has each value, if it has them all."""
    sources = {source: position for position, source in enumerate(forward.sources)}
    records = {record: position for position, record in enumerate(forward.trace.records)}
    saved = []
    for value in values:
        twins = (
            [] if value.origin is None else [sources[own] for own in sources if own.origin is value.origin]
        )
        if value in sources:
            mirror = tape.mirrors.get(id(value.origin))
            is_plain = mirror is not None and mirror.storage.value is value
            saved.append(_Saved(sources[value], None, tuple(twins), is_plain))
        elif twins:
            saved.append(_Saved(twins[0], None, tuple(twins), True))
        elif (record := value.record or value.recipe) and record in records:
            saved.append(_Saved(records[record], value.index))
        else:
            return None
    return saved


def _has_twins(forward: _Forward, saved: _Saved) -> bool:
    """Whether the sources that were one plain tensor are one again."""
    origins = [forward.sources[position].origin for position in saved.twins]
    return all(origin is not None and origin is origins[0] for origin in origins)


def _repeat(tape: "Tape", forward: _Forward, known: _Derivative, numbers: Numbers) -> None:
    (saved, steps, gradients), values = known.backward, list[Lazy]()
    for position, result, _, is_plain in saved:
        if result is not None:
            record = forward.trace.records[position]
            values.append(Lazy(record.signature.results[result], record, result))
        else:
            source: Any = forward.sources[position]
            values.append(tape.current(tape.mirror(source.origin)) if is_plain else source)
    resized, call, stop = functools.cache(_at_sizes), tape.call, 0
    for (_, operands, results, module, types), signature in zip(steps, known.signatures, strict=True):
        start, middle = stop, stop + len(signature.sizes)
        signature, stop = resized(signature, numbers[start:middle]), middle + len(types)
        record = Record(
            signature, [values[place] for place in operands], list(numbers[middle:stop]), call, module
        )
        for index in results:
            values.append(Lazy(signature.results[index], record, index))
        tape.latest = record.serial
    with torch.no_grad():
        for leaf, place, meta in zip(forward.leaves, gradients, known.gradients, strict=True):
            if place is not None:
                value = values[place]
                own = meta if meta.shape == value.meta.shape and leaf.grad is None else None
                gradient = wrap(tape.new_view(value, THREAD.scope.device, own))
                leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)


def _at_sizes(signature: Signature, sizes: tuple[Any, ...]) -> Signature:
    """No graph depends on strides, so those that change are dense."""
    if sizes == signature.sizes:
        return signature

    def metas(olds: Sequence[Meta], news: Sequence[Meta]) -> tuple[Meta, ...]:
        pairs = zip(olds, news, strict=True)
        return tuple(
            old if old.shape == new.shape else dense_meta(new.shape, new.dtype) for old, new in pairs
        )

    bare = signature.with_sizes(sizes)
    inputs, results = metas(signature.inputs, bare.inputs), metas(signature.results, bare.results)
    vars(resized := replace(bare, inputs=inputs, results=results)).update(form=signature.form, sizes=sizes)
    return resized
