"""Derive a backward pass once for each forward pass, and from then on copy its records.

Autograd's formulas are a function of its graph and of the ops that made that graph. So where both are as they were, and
no Python of the script's would run, the backward pass would record the same ops again, which takes most of a step's
time on the host. Autograd still walks its graph, without any gradient, so that it frees and checks what it has saved.
"""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.composites import Attention, RowLosses
from shardwise.capture.graphs import Outline
from shardwise.capture.handle import Handle, tape_of, view_of, wrap
from shardwise.capture.lazy import Lazy, Record, Trace
from shardwise.capture.modes import THREAD, isolated
from shardwise.capture.signature import Meta, Signature, dense_meta
from shardwise.capture.templates import Rows, Template
from shardwise.ir.graph import aten

if TYPE_CHECKING:
    from shardwise.capture.tape import Tape

MOST_SAMPLES = 8
# Formulas for the backward pass's sizes are trusted once they have foretold those of so many other shapes.
LEAST_FORETOLD = 2
SPECIAL_SIZES = (0, 1, 2)  # at which, or at one less than which, autograd may take another formula
_RESULT, _SOURCE, _COPY = range(3)


class _Forward(NamedTuple):
    """What autograd is about to differentiate. Those with equal `key`s differ only in their `rows` and contents."""

    key: Hashable
    rows: Rows
    trace: Trace
    sources: Sequence[Lazy]
    leaves: Sequence[Tensor]


class _Step(NamedTuple):
    """`operands` are places among the pass's values, to which the op adds the `results` with these indices."""

    form: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    module: str | None


class _Backward(NamedTuple):
    """The first of its values are `saved` by the forward pass. `gradients` has the place of each leaf's, if any."""

    saved: Sequence[tuple[int, int, int]]
    steps: Sequence[_Step]
    gradients: Sequence[int | None]


class Derivative:
    """One backward pass, with the sizes and numbers that it has had. `signatures` and `metas` are those of one run."""

    def __init__(self, backward: _Backward, signatures: Sequence[Signature], metas: Sequence[Meta]) -> None:
        self.backward, self.signatures, self.metas = backward, signatures, metas
        self._samples: dict[Rows, Rows] = {}  # by those of the forward pass
        self._template: Template | None = None
        self._foretold = 0

    def rows_after(self, forward: Rows) -> Rows | None:
        """The sizes of each op, and then the numbers of each, if they are known."""
        if (known := self._samples.get(forward)) is not None:
            return known
        return self._by_formulas(forward) if self._foretold >= LEAST_FORETOLD else None

    def _by_formulas(self, forward: Rows) -> Rows | None:
        sizes = self._template.sizes_in(forward) if self._template else None
        if not (self._template and sizes) or any(size in SPECIAL_SIZES for size in sizes):
            return None
        return self._template.rows_at(sizes)[len(forward) :]

    def note(self, forward: _Forward, rows: Rows) -> None:
        if self._by_formulas(forward.rows) == rows:
            self._foretold += 1
        elif len(self._samples) < MOST_SAMPLES:
            self._samples[forward.rows], self._foretold = rows, 0
            records = enumerate(forward.trace.records, len(forward.sources))
            rounding = {row for row, record in records if self._samples and record.signature.rounds_sizes}
            samples = [given + found for given, found in self._samples.items()]
            self._template = Template(samples, len(forward.sources), rounding) if samples[1:] else None
        else:
            self._foretold = 0


def differentiate(tape: "Tape", root: Tensor, seed: Tensor, first: int, engine: Callable[..., Any]) -> None:
    """Add to the leaves' gradients, as `root.backward(seed)` does. The pass's records have serials after `first`."""
    forward = _forward(tape, root, seed, first)
    known = tape.derivatives.get(forward.key) if forward else None
    if forward and known and (rows := known.rows_after(forward.rows)) is not None:
        with torch.enable_grad():
            start = _NoGradient.apply(root, seed)
        engine((start,), (seed,), False, False, tuple(forward.leaves), True, False)
        return _repeat(tape, forward, known, rows)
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
def _is_formula(kind: Any) -> bool:
    """Whether a kind of node depends on nothing but its op, and passes a missing gradient on."""
    if function := torch_compat.function_of_node(kind):
        return function in (Attention, RowLosses)
    return kind.__module__ == "builtins" and bool(
        re.fullmatch(r"\w+Backward\d+|CopyBackwards", kind.__name__)
    )


def _is_plain_leaf(tape: "Tape", leaf: Tensor) -> bool:
    handles = (leaf,) if leaf.grad is None else (leaf, leaf.grad)
    are_ours = all(isinstance(handle, Handle) and tape_of(handle) is tape for handle in handles)
    return are_ours and leaf.requires_grad and not torch_compat.has_gradient_hooks(leaf)


def _forward(tape: "Tape", root: Tensor, seed: Tensor, first: int) -> _Forward | None:
    """None means that the pass may depend on more than the trace shows, or may run the script's Python."""
    nodes = [torch_compat.node_of(root)]
    if tape.is_watched or tape.lent or nodes[0] is None or torch.is_anomaly_enabled():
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
        if not _is_formula(kind) or (maker is None and kind is not torch_compat.AliasBackward):
            return None
        graph += kind, maker
        for following, index in node.next_functions:
            if following not in places:
                places[following] = len(nodes)
                nodes.append(following)
            graph += places[following], index
    if not trace.records:
        return None
    # A write through `.data` changes what autograd has saved, and it need not be part of the trace.
    start, outline = trace.records[0].serial, Outline(trace, results)
    timing = first - start, max(-1, tape.latest_write - start)
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    key = (
        outline.key,
        tuple(graph),
        root.output_nr,
        timing,
        *casts,
        THREAD.is_bridged,
        torch.get_default_dtype(),
    )
    rows = (
        *[source.meta.shape for source in outline.sources],
        *[record.signature.sizes for record in trace.records],
        *map(tuple, outline.numbers.values()),
    )
    return _Forward(key, rows, trace, outline.sources, leaves)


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
    if any(
        record.serial < first or record.signature.is_random or record.signature.op is aten.as_strided.default
        for record in records
    ):
        return
    used = dict.fromkeys(
        [*(operand for record in records for operand in record.operands), *filter(None, fresh)]
    )
    given = [value for value in used if value in trace.sources]
    if (saved := _saved(forward, given)) is None:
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
        )
        for record, results in made.items()
    ]
    backward = _Backward(saved, steps, [places[value] if value else None for value in fresh])
    if not ((known := tape.derivatives.get(forward.key)) and known.backward == backward):
        metas = [view_of(leaf if leaf.grad is None else leaf.grad).meta for leaf in forward.leaves]
        known = Derivative(backward, [record.signature for record in records], metas)
        tape.derivatives[forward.key] = known
    sizes = [record.signature.sizes for record in records]
    known.note(forward, (*sizes, *(tuple(record.numbers) for record in records)))


def _saved(forward: _Forward, values: Sequence[Lazy]) -> list[tuple[int, int, int]] | None:
    """Where the forward pass has each value. Outside a call, a plain tensor is copied anew for each op."""
    sources = {source: position for position, source in enumerate(forward.sources)}
    records = {record: position for position, record in enumerate(forward.trace.records)}
    saved = []
    for value in values:
        if value in sources:
            saved.append((_SOURCE, sources[value], 0))
        elif (record := value.record or value.recipe) and record in records:
            saved.append((_RESULT, records[record], value.index))
        elif len(twins := [source for source in sources if _is_copy(value, source)]) == 1:
            saved.append((_COPY, sources[twins[0]], 0))
        else:
            return None
    return saved


def _is_copy(value: Lazy, source: Lazy) -> bool:
    if value.meta is not source.meta or value.literal is not None or value.weight or source.weight:
        return False
    with isolated():
        are_here = isinstance(value.host, Tensor) and isinstance(source.host, Tensor)
        return are_here and value.host.device == source.host.device and torch.equal(value.host, source.host)


def _repeat(tape: "Tape", forward: _Forward, known: Derivative, rows: Rows) -> None:
    (saved, steps, gradients), values = known.backward, list[Lazy]()
    for kind, position, index in saved:
        if kind == _RESULT:
            record = forward.trace.records[position]
            values.append(Lazy(record.signature.results[index], record, index))
        else:
            source = forward.sources[position]
            is_copied = kind == _COPY and isinstance(source.host, Tensor)
            values.append(tape.from_host(source.host) if is_copied else source)
    resized, call = functools.cache(_at_sizes), tape.call
    for (_, operands, results, module), signature, sizes, numbers in zip(
        steps, known.signatures, rows, rows[len(steps) :], strict=False
    ):
        signature = resized(signature, sizes)
        record = Record(signature, [values[place] for place in operands], list(numbers), call, module)
        for index in results:
            values.append(Lazy(signature.results[index], record, index))
        tape.latest = record.serial
    with torch.no_grad():
        for leaf, place, meta in zip(forward.leaves, gradients, known.metas, strict=True):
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
