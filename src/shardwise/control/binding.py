"""Find or make the graph of a trace. Numbers that differ between equal traces become its inputs or its symbols."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shardwise.base.errors import DeviceLost
from shardwise.capture.graphs import GraphWriter, Outline, Symbolic
from shardwise.capture.lazy import Awaited, Lazy, Trace
from shardwise.capture.narrow import narrow_form
from shardwise.capture.numbers import as_tensor, can_vary
from shardwise.capture.templates import Rows, Template
from shardwise.compiler.compile import simplified
from shardwise.control import recompiles
from shardwise.control.argument_checks import ArgumentChecks
from shardwise.control.families import Family, Recorded
from shardwise.control.work_queue import is_from_earlier_work
from shardwise.ir.graph import FAST, SLOT, Graph
from shardwise.ir.narrow import dequantizing
from shardwise.ir.sizes import Sizes
from shardwise.kernels.memory import have_same_bytes
from shardwise.planner.search import TooLittleMemory

if TYPE_CHECKING:
    from shardwise.control.controller import Controller


class Bound(NamedTuple):
    """A trace's graph with this trace's own inputs and sizes.

    With symbols, `rows` has by each record's serial the place of its sizes among the template's rows, and those sizes.
    """

    recorded: Recorded
    arguments: list[Lazy]
    weights: dict[str, Lazy]
    slots: dict[str, Lazy]
    sizes: Sizes = ()
    rows: Mapping[int, tuple[int, tuple[Any, ...]]] = {}


def bind(
    controller: "Controller",
    found: Trace,
    outputs: Sequence[Lazy],
    *,
    names_weights: bool = True,
    gradients: Mapping[str, tuple[Lazy, Lazy]] | None = None,
    updates: Mapping[str, Lazy] | None = None,
    given: Sequence[Lazy] | None = None,
    series: Hashable = None,
) -> Bound:
    """`gradients` has each trained weight's value and gradient, and `updates` the new values of other weights.

    With `given`, only those sources are arguments, any other one on the host is a constant, and nothing varies.
    Only within a `series` of such traces do the sizes that differ become symbols.
    """
    store, updates = controller.store, updates or {}
    outline = Outline(found, [*outputs, *(pair[1] for pair in (gradients or {}).values()), *updates.values()])
    weights = {name: pair[0] for name, pair in (gradients or {}).items()}
    weights |= {name: value.weight.located for name, value in updates.items()}
    slots, arguments, literals, roles = dict[str, Lazy](), list[Lazy](), dict[int, Lazy](), list[Any]()
    numbers: dict[Any, Sequence[Any]] = dict(outline.numbers)
    decoders = dict[str, Graph]()
    for position, source in enumerate(outline.sources):
        name = store.claim(source) if names_weights else None
        role: Any
        if name and weights.setdefault(name, source) is source:
            form = None if name in updates or name in (gradients or ()) else narrow_form(source)
            role = name, source.meta.shape, form and form.key
            if form:
                decoders[name] = form.decoder
        elif given is not None and source in given:
            role = given.index(source)
        elif source.literal is not None or given is not None:
            literals[~position], role = source, None
            numbers[~position] = (
                (source.literal, source.meta.shape) if source.literal else _Contents(controller, source),
            )
        elif source.buffer and not isinstance(source.host, (torch.Tensor, Awaited)):
            slots[f"{SLOT}{len(slots)}"], role = source, source.buffer.layout
        else:
            arguments.append(source)
            role = source.position
        roles += role, len(source.meta.shape), source.meta.dtype
    key = outline.key, tuple(roles), gradients is not None and tuple(gradients), tuple(updates), names_weights
    if (family := controller.known.get((key, series))) is None:
        may_switch = controller.options.numerics == FAST and series is None
        family = controller.known[key, series] = Family(numbers, may_switch)
    fixed, settings = _fixed_numbers(controller, family, found, numbers, given is None)
    varying = [place for place in family.varying if place[0] >= 0]
    arguments.sort(key=lambda source: source.position)
    arguments = [*(given or arguments), *(literals.pop(place[0]) for place in family.varying if place[0] < 0)]
    rows: Rows = (
        *[source.meta.shape for source in outline.sources],
        *[record.signature.sizes for record in found.records],
        tuple(settings.values()),
    )

    def record(template: Template | None) -> Recorded:
        symbolic = None
        if template:
            *parts, own = template.rows
            shapes = dict(zip(outline.sources, parts, strict=False))
            symbolic = Symbolic(shapes, parts[len(shapes) :], dict(zip(settings, own, strict=True)))
        writer = GraphWriter(found, dict.fromkeys(varying), symbolic)
        for source in literals.values():
            writer.constants[writer[source]] = controller.read([source])[0].to("cpu", copy=True)
        graph = writer.graph(arguments, weights | slots, outputs, controller.options.numerics)
        graph = replace(
            graph,
            updates={name: writer[value] for name, value in updates.items()},
            gradients={name: writer[pair[1]] for name, pair in gradients.items()} if gradients else None,
        )
        graph = simplified(dequantizing(graph, decoders))
        return Recorded(graph, ArgumentChecks(graph), template=template)

    if isinstance(known := family.find(fixed, rows, partial(broken_guard, controller)), str):
        controller.recompiles.explain(found, len(outputs), known)
        may_vary = (given is None or series is not None) and not controller.is_exact
        count = len(outline.sources)
        rounding = {row for row, own in enumerate(found.records, count) if own.signature.rounds_sizes}
        template = family.template_for(rows, count, rounding) if may_vary else None
        family.add(fixed, rows, recorded := _recorded(family, template, record))
        known = recorded, recorded.template.symbols.typical if recorded.template else ()
    arguments += [controller.from_host(as_tensor(numbers[at][index])) for at, index in varying]
    placed = enumerate(found.records if known[1] else (), len(outline.sources))
    own_rows = {record.serial: (place, rows[place]) for place, record in placed}
    return Bound(known[0], arguments, weights, slots, known[1], own_rows)


def _recorded(
    family: Family, template: Template | None, record: Callable[[Template | None], Recorded]
) -> Recorded:
    if template:
        with with_symbols(family, template):
            return record(template)
    return record(None)


@contextlib.contextmanager
def with_symbols(family: Family, template: Template) -> Iterator[None]:
    """The block may add guards. If it fails, the family goes on without symbols, and so does the caller."""
    try:
        with template.symbols.opened():
            yield
    except (DeviceLost, TooLittleMemory):
        raise
    except Exception as error:
        if is_from_earlier_work(error):
            raise
        family.refuse_symbols(error)
        recompiles.note(family.refusal)


def broken_guard(controller: "Controller", recorded: Recorded, sizes: Sizes) -> str:
    """Rank 0 has more guards than the others, since it alone searches."""
    assert recorded.template
    symbols = recorded.template.symbols
    own = "" if sizes == symbols.typical else symbols.broken(sizes)
    controller.await_ranks()
    return max(controller.coordinator.gather("compares the shapes of the batch", own))


class _Contents:
    """A constant of a graph, which equals another if their bytes do."""

    def __init__(self, controller: "Controller", value: Lazy) -> None:
        (self.tensor,) = controller.read([value])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Contents)
            and self.tensor.shape == other.tensor.shape
            and have_same_bytes(self.tensor.cpu(), other.tensor.cpu())
        )

    def __hash__(self) -> int:
        return hash(self.tensor.shape)


def _fixed_numbers(
    controller: "Controller",
    family: Family,
    found: Trace,
    numbers: Mapping[Any, Sequence[Any]],
    may_vary: bool,
) -> tuple[Hashable, dict[tuple[int, int], Any]]:
    """What tells this trace's graphs from the family's others, and by their places the numbers that may be symbols.

    It notes the numbers that differ from the first trace's, which vary from now on.
    """
    differing = []
    for at in () if numbers == family.numbers else numbers:
        for index, (number, first) in enumerate(zip(numbers[at], family.numbers[at], strict=True)):
            if (at, index) in family.varying or (number == first and type(number) is type(first)):
                continue
            if may_vary and (at < 0 or can_vary(found.records[at].signature, controller.is_rewritten)):
                family.varying[at, index] = None
            elif may_vary and type(number) is type(first) and type(number) in (int, float):
                family.note_setting((at, index))
            else:
                differing.append((at, index, number))
    settings = {(at, index): numbers[at][index] for at, index in family.settings}
    kinds = tuple(type(numbers[at][index]) for at, index in family.varying)
    return (kinds, len(settings), *differing), settings
