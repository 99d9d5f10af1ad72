"""Decode a padded batch: with programs whose state stays on the devices, or with the model's Python for each token."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.capture.autocast import Autocast
from shardwise.capture.lazy import Lazy
from shardwise.capture.modes import naming_the_line
from shardwise.capture.modules import stand_in
from shardwise.capture.scope import AllAsHandles
from shardwise.capture.signature import CPU
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control import passes, placing, ranks, schedule
from shardwise.control.models import Attached
from shardwise.runtime.buffer import Binding
from shardwise.runtime.executor import Launched
from shardwise.serve.functions import Step, decoding_task, prefill_task, restoring_task, saving_task, state_of
from shardwise.serve.sampling import State
from shardwise.serve.steps import Decoder

# For each group of rows, the sampler's arrays as its requests now stand.
Numbers = Callable[[], Sequence[State]]


class _Recorded(NamedTuple):
    """The programs of one decoder. That of the `prefill` serves one width of prompt, and that of `decoding` any."""

    first: Step
    later: Step
    prefill: CompiledFunction
    decoding: CompiledFunction


class Programs:
    """`decoders` have ever larger caches. `prompts` has one for each group of rows."""

    def __init__(
        self,
        model: Any,
        attached: Attached,
        autocast: Autocast,
        decoders: Sequence[Decoder],
        prompts: Sequence[State],
        numbers: Numbers,
    ) -> None:
        self.attached, self.controller, self.autocast = attached, attached.controller, autocast
        self.twin, self.decoders, self.numbers = stand_in(model), decoders, numbers
        self.parts, self.is_steered = list(zip(prompts, numbers(), strict=True)), decoders[0].is_steered
        self.tensors = [[*own.values(), *others.values()] for own, others in self.parts]
        self.recorded = self._record(decoders[0])
        for tensors in self.tensors:
            self.recorded.first.recorded.checks(tensors, reads_gpu=False)

    def _record(self, decoder: Decoder) -> _Recorded:
        groups, (attached, autocast) = len(self.parts), (self.attached, self.autocast)
        first = Step.of(decoder.prefill, attached, self.twin, autocast, *self.parts[0])
        numbers = self.parts[0][1] if self.is_steered else {}
        later = Step.of(decoder.decode, attached, self.twin, autocast, first.state, numbers)
        names = tuple(first.state)
        decoding = later.function((names, groups), lambda: decoding_task(later, list(names), groups))
        return _Recorded(
            first, later, first.function((names, decoding), lambda: prefill_task(first, decoding)), decoding
        )

    def steps(self, length: int, count: int) -> Iterator[list[Any]]:
        """The outputs for each of at most `count` tokens, after a prompt of this length."""
        controller, current = self.controller, self.recorded
        if controller.compiler.mesh is None:
            controller.planned_flops = math.inf  # no later call may choose layouts that make decoding slow
        first = self._run(current.prefill, current.first.weights, [*itertools.chain(*self.tensors)])
        yield [output.tolist() for output in first]
        made = 1
        for decoder in self.decoders:
            if decoder is not self.decoders[0]:
                smaller, current = current, self._record(decoder)
                self._grow(decoder, smaller, current)
            steps = min(count, decoder.capacity - length) - made
            yield from self._decoded(current, steps, len(first))
            made += steps

    def _prepare(
        self, function: CompiledFunction, weights: Mapping[str, Lazy], shown: CompiledFunction | None = None
    ) -> None:
        with self.controller.working():
            passes.compiled(self.controller, function)
            placing.prepare(self.controller, function, weights)
            self.controller.plan = self.attached.plan = passes.compiled(
                self.controller, shown or function
            ).plan

    def _run(
        self, function: CompiledFunction, weights: Mapping[str, Lazy], arguments: Sequence[Tensor]
    ) -> list[Tensor]:
        self._prepare(function, weights)
        controller, executable = self.controller, passes.compiled(self.controller, function)
        binding = Binding(freed=ranks.agree_on_work(controller, "generates", len(arguments)))
        given = executable.arguments(arguments)
        return controller.do(
            lambda: controller.executor.run(function.key, given, executable.outputs, CPU, binding)
        )

    def _decoded(self, recorded: _Recorded, count: int, width: int) -> Iterator[list[Any]]:
        """The `width` outputs of each of `count` steps."""
        decoding, burst = recorded.decoding, recorded.decoding.burst
        bursts = count // burst.copies.steps if burst.copies.groups > 1 and not self.is_steered else 0
        for function, times in ((burst, bursts), (decoding, count - bursts * burst.copies.steps)):
            if times:
                self._prepare(function, recorded.later.weights, decoding)
                for outputs in self._repeated(function, times):
                    yield from (outputs[at : at + width] for at in range(0, len(outputs), width))

    def _repeated(self, function: CompiledFunction, count: int) -> Iterator[list[Any]]:
        """Unless they are steered, the devices are kept a run ahead, so they may run once more than is asked for."""
        executor, under_way = self.controller.executor, deque[Launched]()
        outputs = passes.compiled(self.controller, function).outputs
        most = 1 if self.is_steered else 1 + executor.is_asynchronous

        def advance(left: int, given: Sequence[Tensor]) -> list[Any]:
            while len(under_way) < min(left, most):
                under_way.append(executor.launch(function.key, given, outputs, Binding(recur=True)))
            return [output.tolist() for output in under_way.popleft()()]

        for left in range(count, 0, -1):
            given = [own for part in self.numbers() for own in part.values()] if self.is_steered else []
            yield self.controller.do_safely(partial(advance, left, given))

    def _grow(self, decoder: Decoder, smaller: _Recorded, larger: _Recorded) -> None:
        """Move the state of the `smaller` decoder into that of the `larger` one, which is `decoder`.

        It passes through the host's memory, since the new layouts may differ and no device need have room for both.
        """
        old, new = smaller.decoding, larger.decoding
        saved = self._run(smaller.later.function(("saving", old), lambda: saving_task(old)), {}, [])
        shapes = {name: value.shape for name, value in state_of(new).items()}
        step = Step.of(
            lambda _, state: decoder.grown(state, shapes),
            self.attached,
            self.twin,
            self.autocast,
            state_of(old),
        )
        self._run(step.function(new, lambda: restoring_task(step, new)), {}, saved)


def step_by_step(
    model: Any,
    attached: Attached,
    autocast: Autocast,
    decoder: Decoder,
    prompt: State,
    numbers: Numbers,
    count: int,
) -> Iterator[list[Any]]:
    """For a model with code of the user's own, which may do something else at each token."""
    controller, state = attached.controller, dict[str, Tensor]()
    is_on_gpu = not controller.owns and attached.device.type == "cuda"
    for made in range(count):
        given = numbers()[0] if decoder.is_steered or not made else {}
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                attached.calling(model, "", (state, prompt), autocast),
            ):
                with naming_the_line(), AllAsHandles() if is_on_gpu else contextlib.nullcontext():
                    outputs, changes = (
                        decoder.decode(model, state, given) if made else decoder.prefill(model, prompt, given)
                    )
                state, prompt = state | changes, {}
                with controller.working():
                    schedule.end_call(
                        controller, controller.call, schedule.results_of_call(controller, outputs)
                    )
        except BaseException:
            schedule.abandon_call(controller)
            raise
        yield [output.tolist() for output in outputs]
