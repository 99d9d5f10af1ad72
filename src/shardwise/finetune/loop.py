"""Fine-tune a causal language model on a file."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from shardwise.errors import Damaged, Error
from shardwise.finetune.data import IGNORED, Position, batches
from shardwise.finetune.folder import RunFolder
from shardwise.graph.ir import EXACT, FAST
from shardwise.kernels.exact.functions import FUNCTIONS
from shardwise.kernels.hashing import uniform
from shardwise.lengths import context_length
from shardwise.options import DEFAULT_DIGITS
from shardwise.pretrained.inputs import open_tokenizer
from shardwise.training.checkpoint import INDEX
from shardwise.training.results import Result
from shardwise.training.trainer import Trainer

DEFAULT_LENGTH = 256


@dataclass(frozen=True)
class Settings:
    """What decides a run's numbers, and so must not change when it is resumed. Only the arithmetic may."""

    model: str
    revision: str | None = None
    dtype: str = "float32"
    autocast: bool = False
    batch: int = 8
    length: int | None = None
    lr: float = 5e-5
    warmup: int = 0
    decay: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    lora: int = 0
    seed: int = 0
    numerics: str = FAST
    digits: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None) -> "Settings":
        """`given` has None for each flag that was left out."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            flag = "the model" if name == "model" else f"--{name.replace('_', '-')}"
            if isinstance(value, float) and not math.isfinite(value):
                raise Error(f"{flag} must be a finite number, not {value}")
            if stored is not None and stored.get(name) != value and name not in ("numerics", "digits"):
                raise Error(
                    f"this run was started with {flag} {stored.get(name)}, not {value}; keep that, or start another run"
                )
        known = {each.name: each.type for each in fields(cls)}
        if any(not isinstance(value, known.get(name, ())) for name, value in (stored or {}).items()):  # type: ignore[arg-type]
            raise Error("the settings in run.json are damaged; restore that file")
        found = cls(**{**(stored or {}), **given})
        if found.numerics != EXACT:
            return replace(found, digits=given.get("digits"))
        return replace(found, digits=DEFAULT_DIGITS) if found.digits is None else found

    def rate(self, step: int) -> float:
        """For the step after `step` steps: a linear rise, and then half a cosine down to a tenth."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        angle = math.pi * (min(1, (step - self.warmup) / self.decay) if self.decay else 0)
        if self.numerics == EXACT:  # C libraries round a cosine differently
            cosine = float(FUNCTIONS["cos"](torch.tensor(angle, dtype=torch.float32)))
        else:
            cosine = math.cos(angle)
        return self.lr * (1 - 0.45 * (1 - cosine))


@dataclass(frozen=True)
class Limits:
    steps: int | None
    epochs: int | None
    save_every: int
    keep: int


def open_trainer(settings: Settings, devices: str, options: Mapping[str, Any]) -> Trainer:
    def adamw(model: Any) -> torch.optim.Optimizer:
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, settings.lr, weight_decay=settings.weight_decay)

    torch.manual_seed(settings.seed)
    return Trainer.from_pretrained(
        settings.model,
        adamw,
        devices,
        prepare=partial(prepared, settings),
        dtype=settings.dtype,
        revision=settings.revision,
        clip_norm=settings.clip_norm or None,
        autocast=torch.bfloat16 if settings.autocast else None,
        seed=settings.seed,
        numerics=settings.numerics,
        digits=settings.digits,
        **options,
    )


def take_step(trainer: Trainer, settings: Settings, batch: Mapping[str, Any]) -> Result:
    trainer.optimizer.param_groups[0]["lr"] = settings.rate(trainer.steps)
    return trainer.step(batch)


def prepared(settings: Settings, model: Any) -> Any:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise Error(f"{type(model).__name__} is no causal language model; train it with `sw.Trainer`")
    if not settings.lora:
        return model
    try:
        import peft
    except ImportError:
        raise Error("--lora needs the package peft; `pip install peft`") from None
    config = peft.LoraConfig(
        r=settings.lora, lora_alpha=2 * settings.lora, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, config)
    if settings.numerics == EXACT:  # the same distribution, in bits that do not depend on the CPU
        drawn = [each for name, each in model.named_parameters() if ".lora_A." in name]
        for number, weight in enumerate(drawn):
            keys = [torch.tensor(number), torch.arange(weight.numel()).view(weight.shape)]
            noise = uniform(torch.tensor(settings.seed), keys) * 2 - 1
            weight.data.copy_(noise * (1 / math.sqrt(weight.shape[1])))
    return model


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


def resumed(trainer: Trainer, checkpoints: list[Path]) -> Position:
    *earlier, latest = checkpoints
    try:
        return Position(**trainer.load(latest)["data"])
    except (KeyError, TypeError):
        raise Error(f"{latest} was not written by `shardwise train`; move it away") from None
    except Error as error:
        if (latest / INDEX).is_file() and not isinstance(error, Damaged):
            raise
        outcome = f"go on from {earlier[-1].name}" if earlier else "start again from the first step"
        raise Error(
            f"{str(error).rpartition('; ')[0]}; move {latest} away, and --resume will {outcome}"
        ) from error


def export_run(trainer: Trainer, settings: Settings, folder: RunFolder) -> None:
    if settings.lora:
        trainer.export(folder.path / "adapter")
    trainer.export(folder.path / "model", merge=True)


class Witness(Protocol):
    def note(self, batch: Mapping[str, Any], result: Result) -> None: ...

    def save(self) -> None: ...


class Run:
    witness: Witness | None = None

    def __init__(
        self, trainer: Trainer, settings: Settings, data: str, folder: RunFolder, limits: Limits
    ) -> None:
        context = context_length(trainer.model.config)
        length = settings.length or min(DEFAULT_LENGTH, context or DEFAULT_LENGTH)
        if context and length > context:
            raise Error(f"--length is {length}, and the model's context holds {context}; lower it")
        self.trainer, self.settings = trainer, replace(settings, length=length)
        self.folder, self.limits, self.position = folder, limits, Position()
        if found := folder.checkpoints():
            self.position = resumed(trainer, found)
        self.saved_steps = trainer.steps
        with folder.team.together():
            tokenizer = open_tokenizer(settings.model, settings.revision)
        self.batches = batches(data, tokenizer, (settings.batch, length), self.position, limits.epochs)

    def train(self, report: Callable[[dict[str, Any]], None]) -> int:
        """Take the steps, and save. Returns the signal that stopped the run, or 0."""
        trainer, team, first = self.trainer, self.folder.team, self.trainer.steps
        with team.together():
            upcoming, clock = self._next(), time.perf_counter()
        with _noting_signals() as signals:
            stop, _ = self._news(signals, upcoming)
            while upcoming and not stop:
                batch, position = upcoming
                result, fault = take_step(trainer, self.settings, batch), None
                try:
                    upcoming = self._next()  # while the devices work
                except Error as error:
                    upcoming, fault = None, str(error)
                row = {
                    "step": trainer.steps,
                    "loss": float(result),
                    "grad_norm": float(result.grad_norm or 0),
                    "lr": trainer.optimizer.param_groups[0]["lr"],
                }
                stop, fault = self._news(signals, upcoming, fault)
                tokens, now = int((batch["labels"] != IGNORED).sum()), time.perf_counter()
                row |= {
                    "epoch": position.epoch + bool(position.digest),
                    "tokens": tokens,
                    "seconds": round(now - clock, 4),
                }
                self.position, clock = position, now
                with team.together():
                    if not math.isfinite(row["loss"] + row["grad_norm"]):
                        raise Error(
                            f"at step {trainer.steps} the loss or its gradient is not finite; lower --lr"
                        )
                    if self.witness:
                        self.witness.note(batch, result)
                    if (
                        trainer.steps == first + 1
                    ):  # a run that cannot take a step leaves its folder as it was
                        self.folder.begin(asdict(self.settings), first)
                    self.folder.note(row)
                    report(row)
                if fault or trainer.steps % self.limits.save_every == 0:
                    self._save()
                if fault:
                    raise Error(f"{fault}, and then pass --resume: step {trainer.steps} is saved")
                stop = stop or self._news(signals, upcoming)[0]
            self._save()
        return stop or self._news(signals, upcoming)[0]

    def _news(self, signals: list[int], goes_on: object, fault: str | None = None) -> tuple[int, str | None]:
        """The first signal, or 0, and the first fault in the data, that any rank has met."""
        team = self.folder.team
        told = team.gather("has read its data", [sum(signals[:1]), bool(goes_on), fault], team.timeout)
        numbers, have_more, faults = zip(*told, strict=True)
        if len(set(have_more)) > 1:
            faults += (f"the data ends earlier on rank {have_more.index(False)}; give all the same file",)
        return max(numbers), next(filter(None, faults), None)

    def _next(self) -> tuple[dict[str, Any], Position] | None:
        return None if self.trainer.steps >= (self.limits.steps or math.inf) else next(self.batches, None)

    def _save(self) -> None:
        if self.saved_steps != self.trainer.steps:
            with self.folder.team.together():
                if self.witness:
                    self.witness.save()
            self.trainer.save(self.folder.checkpoint(self.trainer.steps), {"data": self.position._asdict()})
            self.saved_steps = self.trainer.steps
            with self.folder.team.together():
                self.folder.prune(self.limits.keep)
