"""Record the steps of decoding as programs whose state stays on the devices."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.errors import DeviceLost, Error, Unsupported, describe
from shardwise.capture.assertions import NeedsContents
from shardwise.capture.autocast import Autocast
from shardwise.capture.handle import wrap
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.modes import naming_the_line
from shardwise.capture.scope import AllAsHandles
from shardwise.capture.signature import dense_meta
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control import schedule
from shardwise.control.binding import bind
from shardwise.control.families import Recorded
from shardwise.control.models import Attached, followed, walk
from shardwise.ir.builder import prune
from shardwise.ir.graph import PADDED, Graph, Value
from shardwise.ir.sizes import Sizes
from shardwise.planner.assign import Copies

FEWEST_FUSED_TOKENS = 1024


class NotRepeatable(Error):
    """The model's Python must run for each token, since it changes the model or draws random numbers."""


@dataclass(frozen=True)
class Step:
    """A recorded step. `state` has the value that it gives each entry, and `weights` what it reads by name."""

    recorded: Recorded
    weights: Mapping[str, Lazy]
    outputs: tuple[Value, ...]
    state: Mapping[str, Value]
    sizes: Sizes

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        attached: Attached,
        twin: nn.Module,
        autocast: Autocast,
        *arguments: Mapping[str, Tensor | Value],
        series: Hashable = None,
    ) -> "Step":
        """Record `function(twin, *arguments)` on tensors that have only a shape. `twin` stands in for the model."""
        controller = attached.controller
        given = [{name: _without_contents(example) for name, example in part.items()} for part in arguments]
        is_on_gpu = not controller.owns and attached.device.type == "cuda"
        try:
            with torch.inference_mode(False), torch.no_grad(), attached.recording(autocast) as scope:
                handles = [
                    {name: wrap(controller.new_view(value)) for name, value in part.items()} for part in given
                ]
                with (
                    naming_the_line(),
                    followed(walk(twin, "")),
                    AllAsHandles() if is_on_gpu else nullcontext(),
                ):
                    outputs, state = function(twin, *handles)
                if scope.has_drawn or any(
                    storage.weight or storage.link
                    for storage in controller.written
                    if storage.value.record and storage.value.record.call == controller.call
                ):
                    raise NotRepeatable
                values = [controller.value_of(tensor) for tensor in (*outputs, *state.values())]
            checks = [assertion for assertion in controller.checks if assertion.call == controller.call]
            with controller.working():
                inputs = [value for part in given for value in part.values()]
                bound = bind(controller, Trace(values, checks), values, given=inputs, series=series)
        finally:
            schedule.abandon_call(controller)
        results = bound.recorded.graph.outputs
        return cls(
            bound.recorded,
            bound.weights,
            results[: len(outputs)],
            dict(zip(state, results[len(outputs) :], strict=True)),
            bound.sizes,
        )


@contextmanager
def refusing_failures(cache: str, *passed_on: type[Exception]) -> Iterator[None]:
    """A model that fails with one kind of cache may well work with another."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (DeviceLost, Unsupported, *passed_on)):
            raise
        raise Unsupported(f"it cannot be recorded with {cache} ({describe(error)})") from error


def _without_contents(example: Tensor | Value) -> Lazy:
    value = Lazy(dense_meta(example.shape, example.dtype), None)
    value.failure = NeedsContents()
    return value


def decoding_task(step: Step, names: list[str], groups: int) -> CompiledFunction:
    """The step took the whole state, in the order of `names`, as its first arguments."""
    graph = step.recorded.graph
    state, others = dict(zip(names, graph.arguments, strict=False)), graph.arguments[len(names) :]
    return CompiledFunction(keeping(replace(graph, arguments=others), step, state), copies=Copies(groups))


def prefill_task(step: Step, decoding: CompiledFunction) -> CompiledFunction:
    """Decoding runs far more often, so it is planned first and prefill adopts its layouts."""
    kept = [name for name in step.state if PADDED + name in decoding.graph.state_inputs]
    graph = keeping(step.recorded.graph, step, {name: Value.like(step.state[name]) for name in kept})
    return CompiledFunction(
        graph, decoding, copies=decoding.copies, is_brief=graph.arguments[0].numel < FEWEST_FUSED_TOKENS
    )


def state_of(decoding: CompiledFunction) -> dict[str, Value]:
    """The entries that the task keeps on the devices."""
    state_inputs = decoding.graph.state_inputs.items()
    return {name.removeprefix(PADDED): value for name, value in state_inputs if name.startswith(PADDED)}


def saving_task(decoding: CompiledFunction) -> CompiledFunction:
    """It gives out the whole state, in the order of `state_of`."""
    graph = replace(
        decoding.graph, arguments=(), nodes=(), outputs=tuple(state_of(decoding).values()), updates={}
    )
    return CompiledFunction(prune(graph), decoding, copies=decoding.copies, is_brief=True)


def restoring_task(step: Step, decoding: CompiledFunction) -> CompiledFunction:
    """Like a prefill it sets the whole state, but from what `saving_task` gave out."""
    return replace(prefill_task(step, decoding), is_brief=True)


def keeping(graph: Graph, step: Step, state: Mapping[str, Value], prefix: str = PADDED) -> Graph:
    state_inputs = {prefix + name: value for name, value in state.items()}
    updates = {prefix + name: value for name, value in step.state.items() if name in state}
    return prune(
        replace(
            graph,
            state_inputs={**graph.state_inputs, **state_inputs},
            outputs=step.outputs,
            updates={**graph.updates, **updates},
        )
    )
