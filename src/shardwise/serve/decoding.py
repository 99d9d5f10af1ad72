"""Decode a padded batch: with programs whose state stays on the devices, or with the model's Python for each token."""

import contextlib
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from shardwise.base.errors import Error
from shardwise.capture.assertions import NeedsContents
from shardwise.capture.autocast import Autocast
from shardwise.capture.lazy import Lazy
from shardwise.capture.modes import naming_the_line
from shardwise.capture.modules import stand_in
from shardwise.capture.scope import AllAsHandles
from shardwise.capture.signature import CPU
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control import passes, placing, ranks, schedule
from shardwise.control.families import Recorded
from shardwise.control.loaded_programs import MOST_LOADED_PROGRAMS
from shardwise.control.models import Attached, adapter_switches
from shardwise.control.narrow import Forms, forms_of, values_with_forms
from shardwise.ir.graph import Value
from shardwise.runtime.buffer import Binding
from shardwise.runtime.executor import Launched
from shardwise.serve.functions import (
    NotRepeatable,
    Step,
    decoding_task,
    prefill_task,
    refusing_failures,
    restoring_task,
    saving_task,
    state_of,
)
from shardwise.serve.sampling import State
from shardwise.serve.steps import Decoder

MOST_GUESSED = 64  # steps
# For each group of rows, the sampler's arrays as its requests now stand.
Numbers = Callable[[], Sequence[State]]


@dataclass
class _Recorded:
    """The programs of one decoder. That of the `prefill` serves one width of prompt, and that of `decoding` any.

    `trace` is the prefill's. It has no values of weights, so it may be kept while those are trained.
    """

    trace: Recorded
    prefill: CompiledFunction
    decoding: CompiledFunction
    weights: Forms  # of both
    seconds: float = 0.0  # that recording the prefill has taken, the last time it turned out the same


_RECORDED = weakref.WeakKeyDictionary[Attached, LRUCache[Hashable, _Recorded]]()


class Programs:
    """At most `count` tokens follow prompts of this `length`, of which there is one for each group of rows.

    `decoders` have ever larger caches.
    """

    def __init__(
        self,
        model: Any,
        attached: Attached,
        autocast: Autocast,
        decoders: Sequence[Decoder],
        prompts: Sequence[State],
        numbers: Numbers,
        length: int,
        count: int,
    ) -> None:
        self.length, self.count = length, count
        self.attached, self.controller, self.autocast = attached, attached.controller, autocast
        self.model, self.decoders, self.numbers = model, decoders, numbers
        self.parts, self.is_steered = list(zip(prompts, numbers(), strict=True)), decoders[0].is_steered
        self.tensors = [[*own.values(), *others.values()] for own, others in self.parts]
        self.weights, self._under_way = dict[str, Lazy](), deque[Launched]()
        self._guessed: tuple[_Recorded, list[Tensor]] | None = None  # with the outputs of its prefill
        self.recorded = self._record(decoders[0])
        self._check(self.recorded)

    def _check(self, recorded: _Recorded) -> None:
        for tensors in self.tensors:
            recorded.trace.checks(tensors, reads_gpu=False)

    @cached_property
    def twin(self) -> nn.Module:
        return stand_in(self.model)

    def _step(self, function: Callable[..., Any], *arguments: Mapping[str, Tensor | Value]) -> Step:
        with refusing_failures("a fixed cache", NotRepeatable, NeedsContents):
            step = Step.of(function, self.attached, self.twin, self.autocast, *arguments)
        self.weights |= step.weights
        return step

    def _record(self, decoder: Decoder) -> _Recorded:
        """A prefill runs every module. So if it and the config are as they were, decoding is not recorded again."""
        model, groups = self.model, len(self.parts)
        known = _RECORDED.setdefault(self.attached, LRUCache(MOST_LOADED_PROGRAMS))
        shapes = [(name, own.shape, own.dtype) for part in self.parts[0] for name, own in part.items()]
        switches = adapter_switches(model) if self.attached.is_static else ()  # else the prefill shows them
        key = decoder, groups, self.autocast, model.training, repr(model.config.to_dict()), switches, *shapes
        if (earlier := known.get(key)) and not self._rebinds_weights(earlier):
            earlier = None
        if earlier and self.attached.is_static:
            return earlier
        if earlier and decoder is self.decoders[0]:
            self._guess(earlier)
        began = time.perf_counter()
        first = self._step(decoder.prefill, *self.parts[0])
        if earlier and earlier.trace is first.recorded:
            earlier.seconds = time.perf_counter() - began
            return earlier
        later = self._step(decoder.decode, first.state, self.parts[0][1] if self.is_steered else {})
        names = tuple(first.state)
        decoding = later.recorded.function((names, groups), lambda: decoding_task(later, list(names), groups))
        prefill = first.recorded.function((names, decoding), lambda: prefill_task(first, decoding))
        forms = {**forms_of(first.weights, prefill.graph), **forms_of(later.weights, decoding.graph)}
        known[key] = _Recorded(first.recorded, prefill, decoding, forms)
        return known[key]

    def _rebinds_weights(self, earlier: _Recorded) -> bool:
        """Give the earlier programs today's weights. False means that those have another form now."""
        weights = values_with_forms(self.controller.store.weights, earlier.weights)
        self.weights |= weights or {}
        return weights is not None

    def _guess(self, earlier: _Recorded) -> None:
        """Give the devices as many of the earlier steps as they can do while the prefill is recorded."""
        controller, decoding = self.controller, earlier.decoding
        is_simple = len(self.parts) == 1 and not (self.is_steered or controller.coordinator.control_group)
        is_loaded = all(own in controller.programs.functions for own in (earlier.prefill, decoding))
        if not (is_simple and is_loaded and controller.repeats.has_time()):
            return
        try:
            self._check(earlier)
        except Error:  # the new trace may allow these arguments
            return
        self._guessed = earlier, self._prefill(earlier)
        self._prepare(decoding)
        fitting = int(earlier.seconds / passes.compiled(controller, decoding).plan.predicted_seconds)
        count = min(fitting, MOST_GUESSED, self._tokens_after(self.decoders[0]) - 1)
        controller.do_safely(partial(self._launch, decoding, count, []))

    def _tokens_after(self, decoder: Decoder) -> int:
        """The count of new tokens after the decoder's last step."""
        return min(self.count, decoder.capacity - self.length)

    def _prefill(self, recorded: _Recorded) -> list[Tensor]:
        self._under_way.clear()
        return self._run(recorded.prefill, [*itertools.chain(*self.tensors)])

    def steps(self) -> Iterator[list[Any]]:
        """The outputs for each token."""
        controller, current = self.controller, self.recorded
        if controller.compiler.mesh is None:
            controller.planned_flops = math.inf  # no later call may choose layouts that make decoding slow
        first = self._guessed[1] if self._guessed and self._guessed[0] is current else self._prefill(current)
        yield [output.tolist() for output in first]
        made = 1
        for decoder in self.decoders:
            if decoder is not self.decoders[0]:
                smaller, current = current, self._record(decoder)
                self._grow(decoder, smaller, current)
            steps = self._tokens_after(decoder) - made
            yield from self._decoded(current, steps, len(first))
            made += steps

    def _prepare(self, function: CompiledFunction, shown: CompiledFunction | None = None) -> None:
        with self.controller.working():
            passes.compiled(self.controller, function)
            placing.prepare(self.controller, function, self.weights)
            self.controller.plan = self.attached.plan = passes.compiled(
                self.controller, shown or function
            ).plan

    def _run(self, function: CompiledFunction, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._prepare(function)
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
                self._prepare(function, decoding)
                for outputs in self._repeated(function, times):
                    yield from (outputs[at : at + width] for at in range(0, len(outputs), width))

    def _repeated(self, function: CompiledFunction, count: int) -> Iterator[list[Any]]:
        """Unless they are steered, the devices are kept a run ahead, so they may run once more than is asked for."""
        most = 1 if self.is_steered else 1 + self.controller.executor.is_asynchronous

        def advance(left: int, given: Sequence[Tensor]) -> list[Any]:
            self._launch(function, min(left, most), given)
            return [output.tolist() for output in self._under_way.popleft()()]

        for left in range(count, 0, -1):
            given = [own for part in self.numbers() for own in part.values()] if self.is_steered else []
            yield self.controller.do_safely(partial(advance, left, given))

    def _launch(self, function: CompiledFunction, count: int, given: Sequence[Tensor]) -> None:
        """Until so many runs are under way."""
        assert function.executable
        launch, outputs = self.controller.executor.launch, function.executable.outputs
        while len(self._under_way) < count:
            self._under_way.append(launch(function.key, given, outputs, Binding(recur=True)))

    def _grow(self, decoder: Decoder, smaller: _Recorded, larger: _Recorded) -> None:
        """Move the state of the `smaller` decoder into that of the `larger` one, which is `decoder`.

        It passes through the host's memory, since the new layouts may differ and no device need have room for both.
        """
        old, new = smaller.decoding, larger.decoding
        saved = self._run(smaller.trace.function(("saving", old), lambda: saving_task(old)), [])
        shapes = {name: value.shape for name, value in state_of(new).items()}
        step = self._step(lambda _, state: decoder.grown(state, shapes), state_of(old))
        self._run(step.recorded.function(new, lambda: restoring_task(step, new)), saved)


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
