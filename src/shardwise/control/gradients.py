"""The gradients that lie on the devices: their accounts, their sums over several backward passes, and their norm.

They stay in the layout in which the optimizer will want them. While more backward passes are expected before the step,
each device adds to sums of its own instead, which costs no transfer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shardwise.capture.handle import Handle, view_of
from shardwise.capture.lazy import Lazy
from shardwise.capture.signature import dense_meta
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.compiler.compiler import OptimizerNeeds
from shardwise.control import passes, ranks, schedule
from shardwise.control.argument_checks import ArgumentChecks
from shardwise.control.binding import Bound
from shardwise.control.buffer_store import Placed, Weight
from shardwise.control.contents import fail
from shardwise.control.families import Recorded
from shardwise.control.outcomes import Outcome
from shardwise.ir.accumulate import GRADIENT_SUM, accumulating, weighted, with_accumulated
from shardwise.ir.graph import SLOT, Graph, Node, Value, aten

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

ADAM_STATE = 2  # until an optimizer is known, each weight's state is taken to be this multiple of its size


def gradient_of(controller: "Controller", weight: Weight) -> Any:
    """The view of the weight's `.grad`, if that is one of our handles."""
    parameter = weight.tensor()
    gradient = parameter.grad if weight.is_parameter and parameter is not None and parameter.is_leaf else None
    return (
        view_of(gradient)
        if isinstance(gradient, Handle) and view_of(gradient).storage.tape is controller
        else None
    )


def drop_sums(controller: "Controller", names: Collection[str]) -> None:
    dropped = ranks.intersection(controller, "drops gradients", names)
    controller.spoiled.update(GRADIENT_SUM + name for name in dropped)
    controller.store.summed.difference_update(dropped)


def training_function(
    controller: "Controller",
    bound: Bound,
    accumulates: bool,
    is_weighted: bool,
    summed: frozenset[str],
) -> CompiledFunction:
    def make(graph: Graph) -> CompiledFunction:
        names = [*(graph.gradients or ()), *summed]
        needs = controller.hint.needs() if controller.hint else OptimizerNeeds({})
        needs = needs._replace(state={name: needs.state.get(name, ADAM_STATE) for name in sorted(set(names))})
        graph = accumulating(graph) if accumulates else weighted(graph) if is_weighted else graph
        if summed:
            weights = controller.store.weights.items()
            values = {name: weight.located.meta.value for name, weight in weights if name in summed}
            graph = with_accumulated(graph, values)
        return CompiledFunction(graph, needs=needs)

    return passes.function_of(bound, (accumulates, is_weighted and not accumulates, summed), make)


def new_norm(function: CompiledFunction) -> Lazy:
    """A training program's last output."""
    assert function.executable
    return Lazy(dense_meta((), function.executable.outputs[-1].dtype), None)


def enter_sums(outcome: Outcome, function: CompiledFunction, values: Mapping[str, Lazy]) -> None:
    assert function.executable
    store = outcome.controller.store
    for name, value in values.items():
        if old := store.sums.get(name):
            old.buffer = None
        outcome.enter(value).buffer = Placed(
            GRADIENT_SUM + name, function.executable.layouts[GRADIENT_SUM + name]
        )
        store.sums[name] = value
        store.placed.add(value)
    store.summed.update(values)
    outcome.undos.append(partial(_spoil_sums, outcome.controller))


def _spoil_sums(controller: "Controller", failure: BaseException) -> None:
    store = controller.store
    for value in list(store.sums.values()):
        fail(value, failure)
    controller.spoiled.update(GRADIENT_SUM + name for name in store.summed)
    store.sums.clear()
    store.summed.clear()


def enter_gradients(
    outcome: Outcome, function: CompiledFunction, prefix: str, values: Mapping[str, Lazy], norm: Lazy | None
) -> None:
    assert function.executable
    store = outcome.controller.store
    for name, layout in function.executable.optimized.items():
        value = values.get(name) or Lazy(store.weights[name].located.meta, None)
        if (old := store.sums.pop(name, None)) is not None:
            old.buffer = None
        outcome.on_devices(value, prefix + name, layout)
        value.buffer.is_gradient = True
        store.summed.discard(name)
        if norm is not None:
            store.norms[value] = norm, len(function.executable.optimized)
    outcome.undos.append(partial(_spoil_sums, outcome.controller))


def _without_a_pass(
    controller: "Controller", key: Any, gradients: Mapping[str, Lazy], summed: frozenset[str]
) -> tuple[CompiledFunction, Bound]:
    """A training program that only takes gradients which are there already, and so gives their norm."""
    store = controller.store
    weights = {name: store.weights[name].located for name in (*gradients, *sorted(summed))}
    slots = {f"{SLOT}{at}": value for at, value in enumerate(gradients.values())}
    key = (
        key,
        tuple((name, value.meta) for name, value in weights.items()),
        tuple(s.buffer.layout for s in slots.values()),
    )
    if (recorded := controller.known.get(key)) is None:
        inputs = {name: value.meta.value for name, value in (*weights.items(), *slots.items())}
        loss = Node(aten.full.default, ((), 0), {"dtype": torch.float32}, (Value((), torch.float32),))
        graph = Graph((), inputs, {}, (loss,), loss.results, numerics=controller.options.numerics)
        graph = replace(
            graph, gradients={name: inputs[slot] for name, slot in zip(gradients, slots, strict=True)}
        )
        recorded = controller.known[key] = Recorded(graph, ArgumentChecks(graph))
    bound = Bound(recorded, [], weights, slots)
    function = training_function(controller, bound, False, False, summed)
    passes.compiled(controller, function)
    return function, bound


def _unread() -> Lazy:
    return Lazy(dense_meta((), torch.float32), None)


def settle_sums(controller: "Controller") -> None:
    """Add up the devices' sums, which makes them ordinary gradients."""
    store = controller.store
    if not store.summed:
        return
    values = dict(store.sums)
    function, bound = _without_a_pass(controller, "sums", {}, frozenset(store.summed))
    norm = new_norm(function)

    def enter(outcome: Outcome, prefix: str) -> None:
        enter_gradients(outcome, function, prefix, values, norm)

    passes.launch(controller, function, bound, [_unread(), norm], enter=enter)


def total_norm(controller: "Controller", gradients: Sequence[Lazy]) -> Lazy | None:
    """The norm of some weights' gradients, in float32 or wider. None means that they are other values."""
    store = controller.store
    if any(value.buffer and value.buffer.is_sum for value in gradients):
        settle_sums(controller)
    known = {store.norms.get(value) for value in gradients}
    if len(known) == 1 and (found := known.pop()) and found[1] == len(set(gradients)) == len(gradients):
        return found[0]
    views = {name: gradient_of(controller, weight) for name, weight in store.weights.items()}
    names = {view.storage.value: name for name, view in views.items() if view and not view.parent}
    is_trained = controller.compiler.parallel_config and controller.is_open
    if not (is_trained and all(value in names and names[value] in store.records for value in gradients)):
        return None
    schedule.commit(controller, [value for value in gradients if value.record])
    if len(set(gradients)) < len(gradients) or not all(value.buffer for value in gradients):
        return None
    function, bound = _without_a_pass(
        controller, "norm", {names[value]: value for value in gradients}, frozenset()
    )
    norm = new_norm(function)
    passes.launch(controller, function, bound, [_unread(), norm])
    return norm
