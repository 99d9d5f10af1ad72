"""Use what followed the last call of a kind, so that the devices need not wait for the model's Python.

A caller who waits for each result leaves the devices idle while the next call is recorded. So the pass that has
followed such calls so far starts at once, as a guess. It changes nothing until the recorded trace turns out to be
that very pass, on those very values. Likewise, a loss that is read before `backward` comes from the training program
that has followed such reads, so that the forward pass runs once.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache
from torch import Tensor

from shardwise.base.errors import DeviceLost, Error
from shardwise.capture.handle import Handle, View, view_of
from shardwise.capture.interrupts import wait_for
from shardwise.capture.lazy import Lazy
from shardwise.capture.signature import Meta
from shardwise.cluster.cores import usable_cores
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control import passes
from shardwise.control.binding import Bound
from shardwise.control.buffer_store import SMALL_BYTES
from shardwise.control.families import Recorded
from shardwise.control.loaded_programs import MOST_LOADED_PROGRAMS
from shardwise.control.narrow import Forms, as_held, forms_of, values_with_forms
from shardwise.control.outcomes import Outcome
from shardwise.ir.sizes import Sizes, resolved
from shardwise.kernels.memory import have_same_bytes

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

SECONDS_TO_LAUNCH = 0.1  # launches that take longer are waiting for the device


@dataclass
class Usual:
    """A pass whose arguments are each a position among the call's tensors, another plain tensor, or a constant."""

    function: CompiledFunction
    recorded: Recorded
    sizes: Sizes
    arguments: list[int | View | Lazy]
    weights: Forms
    outputs: list[Meta]
    stays: Sequence[int]
    streak: int = 1  # how often it has followed in a row
    least_streak: int = 2  # for a guess. It doubles with each wrong one
    shared: Mapping[int, int] = field(
        default_factory=dict
    )  # for a read's outputs, their positions among these
    # For the records of that read, their places among the rows of this pass's template.
    read_places: Sequence[int] = ()

    @property
    def is_trusted(self) -> bool:
        return self.streak >= self.least_streak


class Guess(NamedTuple):
    """`results` gives None if the run has failed."""

    usual: Usual
    bound: Bound
    run: "passes.Run"
    results: "Future[list[Tensor] | None]"


class Repeats:
    def __init__(self, controller: "Controller") -> None:
        self.controller = controller
        self.is_awaited = False  # whether the caller has waited for a result since the latest call
        self._usual = LRUCache[Hashable, Usual](MOST_LOADED_PROGRAMS)
        self._guess: Guess | None = None
        # Of the latest call, until a pass has followed it.
        self._kind: Hashable = None
        self._loose_kind: Hashable = None  # the same without its sizes
        self._given: Sequence[Lazy] = ()
        self._read_serials: Sequence[int] = ()  # of the records of a read with symbols
        self._followed: tuple[Usual, list[int]] | None = None  # that pass, and the ids of its outputs
        self._read: list[
            weakref.ref[Lazy]
        ] = []  # its outputs. It is then the kind that a training program follows

    def begin(self, kind: Hashable, tensors: Sequence[Tensor]) -> None:
        """Within a call on these tensors, before the model's Python runs."""
        self.drop_guess()
        is_awaited, self.is_awaited, self._followed = self.is_awaited, False, None
        self._given = self._values(tensors)
        self._kind = kind, *(value.meta for value in self._given)
        self._loose_kind = kind, tuple((value.meta.dtype, len(value.meta.shape)) for value in self._given)
        usual, given, self._read = self._usual.get(self._kind), self._given, []
        if is_awaited and not (usual and usual.is_trusted):
            with self.controller.working():
                usual = self._resized(self._usual.get(self._loose_kind), given)
        if is_awaited and usual and usual.is_trusted:
            arguments = self._arguments(usual, given)
            with self.controller.working():
                if sequel := self._sequel(usual.function, usual.sizes, arguments):
                    usual, given = sequel, arguments
        if is_awaited and usual and usual.is_trusted and self.has_time():
            self._start_guess(usual, given)

    def _sequel(self, read: CompiledFunction, sizes: Sizes, arguments: Sequence[Lazy]) -> Usual | None:
        """The training program that follows this read, if it is trusted."""
        sequel = self._usual.get((read, sizes))
        if not (sequel and sequel.is_trusted):
            sequel = self._resized(self._usual.get(read), arguments)
        return sequel if sequel and sequel.is_trusted else None

    def _resized(self, usual: Usual | None, given: Sequence[Lazy]) -> Usual | None:
        """A pass with symbols, at the sizes of these arguments, if they give all its symbols and its guards hold."""
        if not (usual and usual.recorded.template):
            return None
        symbols, expected = (
            usual.recorded.template.symbols,
            [value.shape for value in usual.recorded.graph.arguments],
        )
        shapes = [value.meta.shape for value in self._arguments(usual, given)]
        found = dict(zip(chain(*expected), chain(*shapes), strict=False))
        sizes = tuple(found.get(symbols[index]) for index in range(len(symbols.typical)))
        if None in sizes or resolved(expected, sizes) != shapes or symbols.broken(sizes):
            return None
        usual.sizes = sizes
        return usual

    def _values(self, tensors: Sequence[Tensor]) -> list[Lazy]:
        tape = self.controller
        views = (view_of(tensor) if isinstance(tensor, Handle) else tape.mirror(tensor) for tensor in tensors)
        return [view.storage.value for view in views]

    def _arguments(self, usual: Usual, given: Sequence[Lazy]) -> list[Lazy]:
        current = self.controller.current
        return [
            given[item] if isinstance(item, int) else current(item) if isinstance(item, View) else item
            for item in usual.arguments
        ]

    def _bound(self, usual: Usual, given: Sequence[Lazy]) -> Bound | None:
        """The pass on today's values, if they are of the same kinds."""
        controller = self.controller
        if (weights := values_with_forms(controller.store.weights, usual.weights)) is None:
            return None
        arguments = self._arguments(usual, given)
        is_ready = passes.is_current(controller, usual.function) and all(
            isinstance(value.host, Tensor) for value in arguments
        )
        return Bound(usual.recorded, arguments, weights, {}, usual.sizes) if is_ready else None

    def has_time(self) -> bool:
        """CPU workers would lose more than they gain from a caller that runs on their cores."""
        cluster = self.controller.options.cluster
        threads = sum(device.threads for device in cluster.devices)
        return not cluster.is_cpu or (self.controller.has_workers and threads < len(usable_cores()))

    def _may_guess(self, usual: Usual) -> bool:
        """Gradients that are still there would need a copy. A custom op may read values that have changed since."""
        controller = self.controller
        has_gradients = usual.function.needs and any(
            (tensor := weight.tensor()) is not None and tensor.is_leaf and tensor.grad is not None
            for weight in controller.store.weights.values()
        )
        is_simple = not (
            controller.coordinator.control_group
            or controller.is_recording
            or controller.store.summed
            or usual.function.custom_ops
        )
        has_room = not (has_gradients or controller.store.paged)
        return is_simple and has_room and usual.function in controller.programs.functions

    def _start_guess(self, usual: Usual, given: Sequence[Lazy]) -> None:
        controller, bound = self.controller, self._bound(usual, given) if self._may_guess(usual) else None
        if not bound or any(
            controller.store.resident.get(name) is not value
            for name, value in as_held(bound.weights, usual.function.graph).items()
        ):
            return
        with controller.working():
            try:
                passes.check_arguments(controller, bound)
            except Error:
                return
            run = passes.new_run(controller, usual.function, bound, usual.stays)

            def attempt() -> list[Tensor] | None:
                try:
                    return run.work()
                except Error as error:
                    if isinstance(error, DeviceLost) or not controller.executor.is_intact:
                        raise
                    return None

            self._guess = Guess(usual, bound, run, controller.start(attempt, []))
        if not controller.has_workers:  # the launches would compete with the model's Python for its lock
            wait_for(self._guess.results, SECONDS_TO_LAUNCH)

    def serve_read(self, function: CompiledFunction, bound: Bound, targets: Sequence[Lazy]) -> bool:
        """Take what it can of a read's targets from the usual training program. Returns whether it has."""
        sequel = None if bound.slots else self._sequel(function, bound.sizes, bound.arguments)
        if not sequel or (sequel.read_places and not _begins_with(sequel, bound)):
            return False
        wanted = self._bound(sequel, bound.arguments)
        if not wanted or not bound.weights.items() <= wanted.weights.items():
            return False
        passes.check_arguments(self.controller, bound)
        if not (self._guess and _is_guessed(self._guess, sequel.function, wanted, sequel.stays)):
            self.drop_guess()
            self._start_guess(sequel, bound.arguments)
        if (
            not self._guess
            or wait_for(self._guess.results)
            or (results := self._guess.results.result()) is None
        ):
            return False
        self.note(function, bound, targets, [])
        with Outcome(self.controller, results) as outcome:
            for at, position in sequel.shared.items():
                outcome.on_host(targets[at], results[position])
        return True

    def take_guess(self, function: CompiledFunction, bound: Bound, stays: Sequence[int]) -> Guess | None:
        """The guess, if it was this pass."""
        if (guess := self._guess) is None:
            return None
        if not _is_guessed(guess, function, bound, stays):
            self.drop_guess()
            return None
        self._guess = None
        return guess

    def drop_guess(self) -> None:
        """Before any other work on the devices."""
        if guess := self._guess:
            self._guess = None
            guess.usual.least_streak *= 2
            passes.discard(self.controller, guess.usual.function, guess.run)

    def note(
        self, function: CompiledFunction, bound: Bound, outputs: Sequence[Lazy], stays: Sequence[int]
    ) -> None:
        """A pass is about to run. It can be repeated if it is the first after a call, and that has read nothing."""
        kind, given, read = self._kind, self._given, [value() for value in self._read]
        self._kind, self._given, self._followed, self._read = None, (), None, []
        loose_kind, serials, self._loose_kind = self._loose_kind, self._read_serials, None
        if function.needs is None and not stays and not read:
            has_settings = bound.recorded.family and bound.recorded.family.settings
            self._loose_kind = function if bound.sizes and not has_settings else None
            self._read_serials = list(bound.rows)
            self._kind, self._given, self._read = (
                (function, bound.sizes),
                bound.arguments,
                list(map(weakref.ref, outputs)),
            )
        old, loose = self._usual.pop(kind, None), self._usual.pop(loose_kind, None)
        arriving = {value: position for position, value in enumerate(outputs) if position not in stays}
        shared = {at: arriving[value] for at, value in enumerate(read) if value in arriving}
        if kind is None or bound.slots or self.controller.has_read or passes.adds_to_sums(function):
            return
        if read and not (function.needs and shared):
            return
        sources: dict[Lazy, int | View] = {
            view.storage.value: view for view in self.controller.mirrors.values()
        }
        sources |= {value: position for position, value in enumerate(given)}
        arguments = [sources.get(value, value) for value in bound.arguments]
        if any(isinstance(item, Lazy) and item.meta.nbytes > SMALL_BYTES for item in arguments):
            return
        usual = Usual(
            function,
            bound.recorded,
            bound.sizes,
            arguments,
            forms_of(bound.weights, function.graph),
            [value.meta for value in outputs],
            stays,
        )
        usual.shared = shared

        def following(old: Usual | None) -> Usual:
            if old is None:
                return replace(usual)
            is_repeated = old.function is function and all(
                map(is_same, self._arguments(old, given), bound.arguments)
            )
            return replace(usual, streak=old.streak + 1 if is_repeated else 1, least_streak=old.least_streak)

        if loose_kind and bound.sizes and (not read or bound.rows.keys() >= set(serials)):
            places = [bound.rows[serial][0] for serial in serials] if read else []
            self._usual[loose_kind] = replace(following(loose), read_places=places)
        usual = following(old)
        usual.streak = 1 if old and old.sizes != bound.sizes else usual.streak
        self._usual[kind], self._followed = usual, (usual, list(map(id, outputs)))

    def take_followed(self) -> tuple[Usual, list[int]] | None:
        """The pass of the latest call and the ids of its outputs, if it can be repeated."""
        followed, self._followed = self._followed, None
        return followed

    def take_up(self, usual: Usual, tensors: Sequence[Tensor]) -> Bound | None:
        """The pass on these tensors, for a call that is not recorded. Nothing is learned from it."""
        self._kind = self._loose_kind = None
        self._read = []
        return self._bound(usual, self._values(tensors))


def _begins_with(sequel: Usual, read: Bound) -> bool:
    """A training program's formulas are only guesses, so at new sizes they are compared with the read's own sizes."""
    assert sequel.recorded.template
    rows = sequel.recorded.template.rows_at(sequel.sizes)
    return [rows[place] for place in sequel.read_places] == [sizes for _, sizes in read.rows.values()]


def _is_guessed(guess: Guess, function: CompiledFunction, bound: Bound, stays: Sequence[int]) -> bool:
    is_same_pass = (guess.usual.function, guess.usual.stays, guess.bound.weights) == (
        function,
        stays,
        bound.weights,
    )
    return (
        is_same_pass
        and guess.bound.sizes == bound.sizes
        and not bound.slots
        and all(map(is_same, guess.bound.arguments, bound.arguments))
    )


def is_same(one: Lazy, other: Lazy) -> bool:
    are_small = one.meta is other.meta and one.meta.nbytes <= SMALL_BYTES
    are_here = all(isinstance(value.host, Tensor) and value.host.is_cpu for value in (one, other))
    return one is other or (are_small and are_here and have_same_bytes(one.host, other.host))
