"""Take a run's steps, evaluate it, and save it."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from shardwise.api.trainer import Trainer
from shardwise.base.errors import Damaged, Error
from shardwise.tools.finetune.data import Data, Position
from shardwise.tools.finetune.folder import RunFolder
from shardwise.tools.finetune.migration import position_of
from shardwise.tools.finetune.model import take_step
from shardwise.tools.finetune.packing import Batch
from shardwise.tools.finetune.tracking import plot
from shardwise.train.checkpoint import INDEX
from shardwise.train.results import Result

SECONDS_BETWEEN_PLOTS = 60.0


@dataclass(frozen=True)
class Limits:
    steps: int | None
    epochs: int | None
    save_every: int
    eval_every: int
    keep: int


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM is only noted, so that the run can save. A second one has its usual effect."""
    noted: list[int] = []

    def note(number: int, _: Any) -> None:
        noted.append(number)
        signal.signal(number, usual[number])

    usual: dict[int, Any] = {
        number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield noted
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def resumed(trainer: Trainer, checkpoints: list[Path]) -> dict[str, Any]:
    """Load the last of the checkpoints, and return its place in the data."""
    *earlier, latest = checkpoints
    try:
        return dict(trainer.load(latest)["data"])
    except (KeyError, TypeError):
        raise Error(f"{latest} was not written by `shardwise train`; move it away") from None
    except Error as error:
        if (latest / INDEX).is_file() and not isinstance(error, Damaged):
            raise
        outcome = f"go on from {earlier[-1].name}" if earlier else "start again from the first step"
        raise Error(
            f"{str(error).rpartition('; ')[0]}; move {latest} away, and --resume will {outcome}"
        ) from error


class Witness(Protocol):
    """Sees each step and is saved before each checkpoint. A receipt is recorded through it."""

    def note(self, batch: Mapping[str, Any], result: Result) -> None: ...

    def save(self) -> None: ...


class Run:
    witness: Witness | None = None

    def __init__(self, trainer: Trainer, data: Data, folder: RunFolder, limits: Limits) -> None:
        self.trainer, self.data, self.settings = trainer, data, data.settings
        self.folder, self.limits, self.position = folder, limits, Position()
        stored = resumed(trainer, checkpoints) if (checkpoints := folder.checkpoints()) else {}
        with folder.coordinator.together():
            try:
                self.position = position_of(stored, data)
            except (KeyError, TypeError):
                raise Error(f"{checkpoints[-1]} was not written by `shardwise train`; move it away") from None
            self.batches = data.batches(self.position, limits.epochs)
        best = folder.best()
        self.saved_steps, self.best_loss = trainer.steps, best["eval_loss"] if best else math.inf
        self._plotted_at = time.monotonic()

    def train(self, report: Callable[[dict[str, Any]], None]) -> int:
        """Take the steps, and save. Returns the signal that stopped the run, or 0."""
        trainer, coordinator, first = self.trainer, self.folder.coordinator, self.trainer.steps
        with coordinator.together():
            upcoming, clock = self._next(), time.perf_counter()
        with _noting_signals() as signals:
            stop = self._first_signal(signals)
            while upcoming and not stop:
                batch, self.position = upcoming
                result = take_step(trainer, self.settings, batch.inputs)
                upcoming = self._next()  # while the devices work
                row = self._metrics(batch, result, clock)
                stop = self._first_signal(signals)
                with coordinator.together():
                    if not math.isfinite(row["loss"] + row.get("grad_norm", 0)):
                        raise Error(
                            f"at step {trainer.steps} the loss or its gradient is not finite; lower --lr"
                        )
                    if self.witness:
                        self.witness.note(batch.inputs, result)
                is_due = trainer.steps % self.limits.eval_every == 0 or not upcoming
                if is_due and not stop and (loss := self._evaluate(signals)) is not None:
                    row["eval_loss"] = loss
                with coordinator.together():
                    # Not earlier, so that a run that cannot take a step leaves its folder as it was.
                    if trainer.steps == first + 1:
                        self.folder.begin(self.settings.to_store(), first)
                    self.folder.note(row)
                    report(row)
                is_best = row.get("eval_loss", math.inf) < self.best_loss
                if is_best:
                    self.best_loss = row["eval_loss"]
                if is_best or trainer.steps % self.limits.save_every == 0:
                    self._save()
                if time.monotonic() > self._plotted_at + SECONDS_BETWEEN_PLOTS:
                    self._plot()
                stop, clock = stop or self._first_signal(signals), time.perf_counter()
            self._save()
            if trainer.steps > first:
                self._plot()
        return stop or self._first_signal(signals)

    def _metrics(self, batch: Batch, result: Result, clock: float) -> dict[str, Any]:
        return {
            "step": self.trainer.steps,
            "loss": float(result),
            **({"skipped": True} if result.skipped else {"grad_norm": float(result.grad_norm or 0)}),
            "lr": self.trainer.optimizer.param_groups[0]["lr"],
            "epoch": self.position.epoch + 1,
            "tokens": batch.tokens,
            "learned": batch.learned,
            "seconds": round(time.perf_counter() - clock, 4),
        }

    def _evaluate(self, signals: list[int]) -> float | None:
        """The mean loss of all learned tokens that are held out. None if there are none, or a signal comes."""
        if (rows := self.data.held_out) is None:
            return None
        total = 0.0
        for batch in map(rows.batch, rows.layouts(0)):
            if self._first_signal(signals):
                return None
            if batch.learned:
                total += float(self.trainer.evaluate(batch.inputs)) * batch.learned
        return self.folder.coordinator.gather("has evaluated", total / rows.counts.learned)[0]

    def _first_signal(self, signals: list[int]) -> int:
        """The signal that any rank has received, or 0."""
        coordinator = self.folder.coordinator
        return max(coordinator.gather("looks for a signal", sum(signals[:1]), coordinator.timeout))

    def _next(self) -> tuple[Batch, Position] | None:
        return None if self.trainer.steps >= (self.limits.steps or math.inf) else next(self.batches, None)

    def _save(self) -> None:
        if self.saved_steps != self.trainer.steps:
            with self.folder.coordinator.together():
                if self.witness:
                    self.witness.save()
            self.trainer.save(self.folder.checkpoint(self.trainer.steps), {"data": self.position._asdict()})
            self.saved_steps = self.trainer.steps
            with self.folder.coordinator.together():
                self.folder.prune(self.limits.keep)

    def _plot(self) -> None:
        self._plotted_at = time.monotonic()
        if self.folder.coordinator.is_first:
            plot(self.folder.rows(), self.folder.plot)
