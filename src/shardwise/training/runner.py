"""Run steps and evaluations in order, and keep the counts that a failed one must not advance."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise.batches import whole_batch
from shardwise.capture.gradients import Loss, default_loss
from shardwise.capture.modes import Autocast
from shardwise.capture.modules import stand_in
from shardwise.capture.snapshot import Snapshot
from shardwise.errors import DeviceLost, Error
from shardwise.graph.accumulate import accumulating, with_accumulated
from shardwise.graph.ir import EXACT, SUM, Value
from shardwise.guard import Guard
from shardwise.placed import PlacedModel
from shardwise.ranks.fingerprints import digest
from shardwise.ranks.team import Disagreement
from shardwise.runtime.optimizer import Group
from shardwise.runtime.pool import Pool
from shardwise.task import Task
from shardwise.training.optimizers import PlacedOptimizer, named_groups, needs_of, trained_names
from shardwise.training.padding import Padding
from shardwise.training.results import Background, Item, Result
from shardwise.training.steps import CPU, Batch, Steps, plain
from shardwise.training.weights import Weights


@dataclass(frozen=True)
class Progress:
    """`draws` counts the batches that have drawn from `seed`. `accumulated` names the weights that have a sum."""

    seed: int
    steps: int = 0
    draws: int = 0
    accumulated: frozenset[str] = frozenset()


class Runner:
    def __init__(
        self,
        placed: PlacedModel,
        optimizer: optim.Optimizer,
        guard: Guard,
        loss: Loss | None,
        dtype: torch.dtype | None,
        seed: int,
    ) -> None:
        self.placed, self.progress, self.plan = placed, Progress(seed), placed.options.plan
        self.optimizer, self.weights = PlacedOptimizer(optimizer, placed), Weights(placed, guard)
        self.background = Background()
        if isinstance(placed.engine, Pool):
            placed.engine.expect_training()
        self._dtype = dtype
        self._steps = Steps(placed, loss or default_loss)
        # Whether a batch is padded depends on earlier ones, and padding would change the bits.
        self._padding = (
            None if loss or placed.options.numerics == EXACT else Padding(placed.model, self._loss_alone)
        )

    @property
    def _autocast(self) -> Autocast:
        """The trainer's own, or else the caller's."""
        place = self.placed.options.cluster.place
        return Autocast(place.type, self._dtype or Autocast.at(place).dtype).under(
            self.placed.options.numerics
        )

    @contextlib.contextmanager
    def calling(self, what: str) -> Iterator[None]:
        """Surrounds a public call. Among ranks it waits for the last step, so that meetings keep one order."""
        if self.placed.team.line:
            self.background.drain()
            if not self.placed.is_open:
                self.begin()
        with self.placed.team.call(what):
            yield

    def call(self, what: str, work: Callable[[], Item]) -> Item:
        with self.calling(what):
            self.begin()
            return self.do(work)

    def begin(self) -> Snapshot:
        """What every call does first."""
        self.background.raise_failure()
        self.placed.check_open()
        return self.weights.snapshot()

    def do(self, work: Callable[[], Item]) -> Item:
        def started() -> Item:
            self.optimizer.start()  # from then on workers outlive a failed op
            return work()

        return self.background.do(started)

    def infer(self, work: Callable[[], Item]) -> Item:
        """Run the model without training it, under the caller's autocast."""
        self.begin()
        modes = [Autocast.at(torch.device(kind)) for kind in ("cpu", "cuda")]

        def as_the_caller() -> Item:
            with contextlib.ExitStack() as stack:
                for each in (each for each in modes if each.dtype):
                    stack.enter_context(torch.autocast(each.kind, each.dtype))
                return work()

        try:
            return self.do(as_the_caller)
        finally:
            self.weights.will_change(self.placed.written)

    def in_eval_mode(self) -> nn.Module:
        return stand_in(self.placed.model, lambda tensor: tensor).eval()

    def evaluate(self, batch: Any) -> Result:
        snapshot, batch = self.begin(), whole_batch(plain(batch), self.placed.options)
        batch = self._padding(batch, False) if self._padding else batch
        captured = self._steps.captured(self.in_eval_mode, snapshot, batch, self._autocast, None)
        outputs = Future[list[Tensor]]()
        outputs.set_result(self._forward(captured))
        return Result(outputs, captured.metrics, captured.call.place, self.background)

    def _forward(self, batch: Batch) -> list[Tensor]:
        arguments = batch.arguments(self.progress.seed, self.progress.draws)
        return self.infer(lambda: self.placed.run(batch.call.task, batch.snapshot, arguments, CPU))

    def _loss_alone(self, batch: Any, training: bool) -> float | None:
        try:
            captured = self._steps.captured(
                None if training else self.in_eval_mode, self.weights.snapshot(), batch, Autocast(), None
            )
        except Error as error:
            if isinstance(error, (DeviceLost, Disagreement)):
                raise
            return None
        captured.call.task.is_brief = True
        return None if captured.call.task.graph.updates else float(self._forward(captured)[0])

    def train(self, batch: Any, weight: float | None, clip_norm: float | None) -> Result:
        """A step; or with `weight`, only its gradients, which are added up."""
        with self.calling("step" if weight is None else "accumulate"):
            clip_norm, snapshot = checked_clip_norm(clip_norm), self.begin()
            groups = named_groups(self.optimizer.optimizer, snapshot.tensors)
            self.placed.team.agree("steps", lambda: _settings(groups, clip_norm), "set the same on all")
            batch = whole_batch(plain(batch), self.placed.options)
            batch = self._padding(batch, True) if self._padding else batch
            captured = self._steps.captured(
                None, snapshot, batch, self._autocast, trained_names(groups, snapshot.tensors)
            )
            step, before = self._prepared(captured, groups, weight is not None), self.progress
        arguments = captured.arguments(before.seed, before.draws)
        arguments = (
            arguments
            if weight is None
            else [*arguments, torch.tensor(weight, dtype=torch.float64, device=CPU)]
        )

        def undo() -> None:
            self.progress = replace(before, accumulated=frozenset())

        def work() -> list[Tensor]:
            with self.placed.team.together():
                outputs = self._run(step, snapshot, arguments, groups, clip_norm, bool(before.accumulated))
            return outputs if weight is None else outputs[:-1]

        outputs = self.background.start(work, undo)
        self.weights.will_change(step.graph.written)
        if weight is None:
            self.progress = Progress(before.seed, before.steps + 1, before.draws + 1)
            self.plan = self.placed.compiled(step).plan
            self.optimizer.moves_on()
            self.optimizer.optimizer._opt_called = True  # type: ignore[attr-defined]  # a scheduler looks for this
        else:
            summed = before.accumulated.union(captured.call.task.graph.gradients or ())
            self.progress = replace(before, draws=before.draws + 1, accumulated=summed)
        return Result(outputs, captured.metrics, captured.call.place, self.background)

    def _run(
        self,
        step: Task,
        snapshot: Snapshot,
        arguments: list[Tensor],
        groups: list[Group],
        clip_norm: float | None,
        had_sums: bool,
    ) -> list[Tensor]:
        # A GPU's results stay on it until they are read, so that the host can run ahead.
        place = getattr(self.placed.engine, "gpu", None) or CPU
        try:
            outputs = self.placed.run(step, snapshot, arguments, place)
            self.placed.finish_step(step, self.optimizer.hyperparameters(groups, clip_norm))
        except Exception as error:
            if not isinstance(error, DeviceLost) and self.placed.engine.is_intact:
                self.drop_sums()
            if isinstance(error, Error) and had_sums:
                raise type(error)(f"{error}; the accumulated gradients were dropped") from error
            raise
        return outputs

    def drop_sums(self) -> None:
        with self.placed.on_devices():
            self.placed.drop(self.placed.residents(SUM))

    def _prepared(self, batch: Batch, groups: Sequence[Group], accumulates: bool) -> Task:
        """The compiled step, with all that it needs on the devices, so that the caller may change its own copies."""
        summed, placed = self.progress.accumulated, self.placed
        step = self._steps.known(batch, accumulates or summed)
        if step is None:
            if placed.compiler.tactics is None and placed.compiler.mesh:
                self.do(placed.plan_again)  # an evaluation came first, and its layouts need not suit training
            if accumulates and placed.compiler.tactics is None:
                # The step has the optimizer's state to find room for, so it chooses the layouts.
                self._compiled(batch, groups, False, frozenset(batch.call.task.graph.gradients or ()))
            step = self._compiled(batch, groups, accumulates, summed)
        executable = placed.compiled(step)
        if not (
            placed.is_loaded(step, batch.snapshot) and self.optimizer.has_state_for(executable.optimized)
        ):

            def load() -> None:
                placed.seat(executable.plan)
                self.optimizer.start()
                placed.prepare(step, batch.snapshot)
                self.optimizer.place_state(executable, batch.snapshot.tensors)

            self.do(load)
        return step

    def _compiled(
        self, batch: Batch, groups: Sequence[Group], accumulates: bool, summed: frozenset[str]
    ) -> Task:
        graph, tensors = batch.call.task.graph, batch.snapshot.tensors
        if accumulates:
            graph = accumulating(graph)
        elif summed:
            graph = with_accumulated(
                graph, {name: Value.like(each) for name, each in tensors.items() if name in summed}
            )
        return self._steps.compile(
            batch, accumulates or summed, graph, needs_of(self.optimizer.optimizer, groups)
        )


def checked_clip_norm(given: Any) -> float | None:
    if given is not None and not (isinstance(given, numbers.Real) and float(given) > 0):
        raise Error(f"clip_norm={given!r} must be a number above zero, or None for no clipping")
    return None if given is None else float(given)


def _settings(groups: Sequence[Group], clip_norm: float | None) -> dict[str, Any]:
    """What the ranks must agree on at each step."""

    def shown(key: str, item: Any) -> Any:
        if key == "params":
            return digest(item)
        text = repr(item.tolist() if isinstance(item, Tensor) else item)
        return re.sub(" at 0x[0-9a-f]+", "", text)

    return {"`clip_norm`": repr(clip_norm)} | {
        f"`{key}` of group {at}": shown(key, item)
        for at, group in enumerate(groups)
        for key, item in group.items()
    }
