"""Run a backward pass, together with its forward pass, as one training program."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shardwise.capture.handle import view_of, wrap
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.signature import Meta
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.compiler.compiler import OptimizerNeeds
from shardwise.control import lone_reads, passes, ranks, schedule
from shardwise.control.binding import Bound, bind
from shardwise.control.buffer_store import Weight
from shardwise.control.gradients import (
    drop_sums,
    enter_gradients,
    enter_sums,
    gradient_of,
    new_norm,
    settle_sums,
    training_function,
)
from shardwise.control.outcomes import Outcome
from shardwise.ir.graph import aten

if TYPE_CHECKING:
    from shardwise.control.controller import Controller


class Hint(NamedTuple):
    """Whether more backward passes will follow before the step, and the weight of this one's gradients."""

    accumulates: bool
    weight: float
    needs: Callable[[], OptimizerNeeds]


class _Gradient(NamedTuple):
    """`total` is the value of the weight's `.grad`. That is `fresh`, plus `old` if there was one."""

    weight: Weight
    total: Lazy
    fresh: Lazy
    old: Lazy | None

    @property
    def is_summed(self) -> bool:
        return bool(self.old and self.old.buffer and self.old.buffer.is_sum)


def _new_gradients(controller: "Controller", first_serial: int) -> dict[str, _Gradient]:
    found = {}
    for name, weight in controller.store.weights.items():
        view, storage = gradient_of(controller, weight), weight.storage()
        if (
            view is None
            or storage is None
            or not (record := view.storage.value.record)
            or record.serial < first_serial
        ):
            continue
        if view.parent and not view.storage.before:  # autograd has taken a view of a result as the gradient
            controller.rebase(view)
        total = fresh = view.storage.value
        old, own = None, (storage.before or storage.value).meta
        if view.storage.before and record.signature.op is aten.add_.Tensor and not record.numbers:
            earlier = record.operands[0].record
            if earlier is None or earlier.serial < first_serial:
                old, fresh = record.operands
                old = None if earlier and earlier.signature.is_fill and earlier.numbers[0] == 0 else old
        is_whole = all(
            (value.meta.shape, value.meta.dtype) == (own.shape, own.dtype) for value in (total, fresh)
        )
        if is_whole and not view.parent and not view.storage.link and not weight.located.record:
            found[name] = _Gradient(weight, total, fresh, old)
    return found


def end_backward(controller: "Controller", root: Lazy | None, first_serial: int, keeps_graph: bool) -> None:
    lone_reads.attend(controller)
    controller.calls_waiting.clear()
    found = _new_gradients(controller, first_serial) if controller.is_open else {}
    try:
        with schedule.failing(controller, [gradient.total for gradient in found.values()]):
            _settle_other_sums(controller, found)
            while not _run(controller, root, found, first_serial, keeps_graph):
                pass
    finally:
        controller.mirrors = {}
        if not keeps_graph:
            schedule.forget_recipes(controller)
    if added := [gradient.total for gradient in found.values() if gradient.total.record]:
        schedule.commit(controller, added)


def _settle_other_sums(controller: "Controller", found: Mapping[str, _Gradient]) -> None:
    """A sum can only be added to. If anything else has been done with one, all become ordinary gradients."""
    store = controller.store
    if not store.summed:
        return
    totals = {gradient.total for gradient in found.values()}
    schedule.preserve(controller, set(store.sums.values()), totals)
    for name, value in list(store.sums.items()):
        view = gradient_of(controller, store.weights[name]) if name in store.weights else None
        is_continued = name in found and found[name].old is value
        if not (is_continued or (view is not None and view.storage.value is value)):
            return settle_sums(controller)
    drop_sums(controller, store.summed.difference(store.sums))


def _companions(
    controller: "Controller", found: Trace, weights: Collection[Lazy], first_serial: int, keeps_graph: bool
) -> list[Lazy]:
    """The other living values that this pass computes along, since the weights are about to change."""
    living, calls = schedule.Living(controller), {record.call for record in found.records if record.is_inside}
    values = [value for value in living.all if schedule.is_pending(value)]
    beyond = Trace(values, recomputes=True, beyond=found)
    heavy = {record for record in beyond.records if record.signature.is_heavy and record.call not in calls}
    foreign = beyond.following(heavy) | beyond.reaching(
        {source for source in beyond.sources if source.failure}
    )
    of_pass = {source for source in beyond.sources if (source.record or source.recipe) in found.found}
    inside = beyond.following({record for record in beyond.records if record.is_inside}) | beyond.reaching(
        of_pass
    )
    inside, stale = inside | found.found, beyond.reaching({*weights, *of_pass}) | found.found

    def is_wanted(value: Lazy) -> bool:
        assert value.record
        if value.record.signature.is_fill and not value.meta.shape:  # such as the gradient of the loss
            return value in written
        is_autograds = not keeps_graph and (value.record.serial > first_serial or value.record in stale)
        return value in living.held or value in written or is_autograds

    written = set(living.written)
    return [
        value
        for value in values
        if value.record in inside and value.record not in foreign and is_wanted(value)
    ]


def _run(
    controller: "Controller",
    root: Lazy | None,
    found: dict[str, _Gradient],
    first_serial: int,
    keeps_graph: bool,
) -> bool:
    """False means that the weights were moved, and nothing has run yet."""
    store, hint = controller.store, controller.hint
    fresh = [gradient.fresh for gradient in found.values()]
    trace = schedule.pass_trace(controller, fresh, recomputes=True)
    weights = {name: gradient.weight.located for name, gradient in found.items()}
    own = {value for gradient in found.values() for value in (gradient.total, gradient.fresh)}
    if not found:
        written = [storage.value for storage in controller.written if storage.weight and storage.value.record]
        schedule.compute(controller, sorted(written, key=schedule.order_of))
        return True
    others = [
        value
        for value in _companions(controller, trace, weights.values(), first_serial, keeps_graph)
        if value not in own
    ]
    others = ranks.shared(controller, sorted(others, key=schedule.order_of))
    forward = [record for record in trace.records if record.serial < first_serial and record.is_inside]
    checks = schedule.checks_within(controller, trace)
    losses, rechecks = _read_losses(controller), controller.rechecks
    if not forward or any(record.signature.is_update for record in trace.records):
        schedule.compute(controller, [*fresh, *others], checks=checks, as_pass=True)
        return True
    if root is None or not (root.record or root.recipe):
        last = next((record for record in reversed(forward) if record.signature.is_heavy), forward[-1])
        root = Lazy(last.signature.results[0], None, 0)
        root.recipe = last
    updates = {
        value.weight.name: value
        for value in others
        if value.weight and value.weight.name not in found and _can_update(controller, value)
    }
    if updates:
        doomed = {value.weight.located for value in updates.values()}
        recipes = {value: value.recipe for value in controller.recipes}
        schedule.preserve(controller, doomed, {*own, *others})
        for value, recipe in recipes.items():
            value.recipe = recipe
            controller.recipes.add(value)
    outputs = [
        root,
        *(value for value in others if value is not root and value.record and value not in updates.values()),
    ]
    outputs += [value for value in losses if value is not root]
    checks = [*rechecks, *checks] if losses else checks
    with schedule.failing(controller, [*outputs, *updates.values()], checks):
        if updates:  # to preserve their earlier values may have computed a part of it
            trace = Trace(fresh, recomputes=True)
        trace = schedule.readable(controller, trace.extended([*outputs, *updates.values()], checks))
        pairs = {name: (weights[name], gradient.fresh) for name, gradient in found.items()}
        bound = bind(controller, trace, outputs, gradients=pairs, updates=updates)
        is_added = any(gradient.old and not gradient.is_summed for gradient in found.values())
        counts = {name: gradient.weight.passes + 1 if gradient.old else 1 for name, gradient in found.items()}
        is_early = not controller.is_exact and all(
            counts[name] < found[name].weight.usual_passes for name in found
        )
        accumulates = (hint.accumulates if hint else is_early) and not is_added
        models = {gradient.weight.model for gradient in found.values()}
        summed = frozenset(
            name for name in store.summed if name in found or store.weights[name].model in models
        )
        weight = hint.weight if hint else 1.0
        # The step has the optimizer's state to find room for, so it chooses the layouts.
        is_first = accumulates and controller.compiler.parallel_config is None
        if is_first and not passes.planned(
            controller, training_function(controller, bound, False, False, frozenset(found)), bound
        ):
            return False
        function = training_function(
            controller, bound, accumulates, weight != 1, frozenset() if accumulates else summed
        )
        had_sums = bool(store.summed)
        if not passes.planned(controller, function, bound) or had_sums != bool(store.summed):
            return False
        if accumulates or weight != 1:
            bound.arguments.append(controller.from_host(torch.tensor(weight, dtype=torch.float64)))
        untouched = {name: store.sums[name] for name in summed if not accumulates and name not in found}
        bound.weights.update({name: store.weights[name].located for name in untouched})
        norm = new_norm(function)

        def enter(outcome: Outcome, prefix: str) -> None:
            for name, value in updates.items():
                _enter_update(outcome, name, value)
            values = {name: _target(gradient) for name, gradient in found.items()} | untouched
            if accumulates:
                enter_sums(outcome, function, values)
            else:
                enter_gradients(outcome, function, prefix, values, None if is_added else norm)
            for name, gradient in found.items():
                gradient.weight.passes = counts[name]

        passes.launch(controller, function, bound, [*outputs, norm], enter=enter)
        passes.note_plan(controller, function, bound)
    return True


def run_again(
    controller: "Controller",
    function: CompiledFunction,
    bound: Bound,
    outputs: Sequence[Lazy],
    metas: Mapping[str, Meta],
) -> None:
    """Run a training program without a recording. The weights in `metas` have no gradients yet, and get them."""
    values = {name: Lazy(meta, None) for name, meta in metas.items()}

    def enter(outcome: Outcome, prefix: str) -> None:
        enter_gradients(outcome, function, prefix, values, outputs[-1])

    passes.launch(controller, function, bound, outputs, enter=enter)
    for name, value in values.items():
        weight = controller.store.weights[name]
        parameter: Any = weight.tensor()
        parameter.grad, weight.passes = wrap(controller.new_view(value, view_of(parameter).device)), 1


def _read_losses(controller: "Controller") -> list[Lazy]:
    """The numbers that were read since the latest call. If the program gives them too, it can serve the next reads."""
    if controller.coordinator.control_group or controller.has_read:
        return []
    own = (value for value in controller.recipes if value.recipe and value.recipe.call == controller.call)
    return sorted((value for value in own if not value.meta.shape), key=schedule.order_of)


def _can_update(controller: "Controller", value: Lazy) -> bool:
    """Whether the program can store a buffer's new value where the old one lies."""
    storage = value.weight.storage()
    if value.weight.is_parameter or storage is None or storage.value is not value or storage.link:
        return False
    old = storage.before
    return bool(old and not old.record and controller.store.claim(old) and old.meta.shape == value.meta.shape)


def _enter_update(outcome: Outcome, name: str, value: Lazy) -> None:
    store = outcome.controller.store
    old = store.resident[name]
    store.settle_in(outcome.enter(value), name)
    outcome.undos.append(lambda _: store.settle_in(old, name))


def _target(gradient: _Gradient) -> Lazy:
    """The value that the program's gradient is. An ordinary old gradient is added to it afterwards."""
    if not gradient.old or gradient.is_summed:
        return gradient.total
    assert gradient.total.record
    new = Lazy(gradient.fresh.meta, None)
    gradient.total.record.operands = [gradient.old, new]
    return new
