"""The settings of `shardwise train` that decide a run's numbers."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, get_origin

import torch

from shardwise.base.errors import Error
from shardwise.compiler.options import DEFAULT_DIGITS
from shardwise.hf.narrow import KINDS
from shardwise.ir.graph import EXACT, FAST
from shardwise.kernels.exact.functions import FUNCTIONS

FULL_RATE, LORA_RATE = 5e-5, 2e-4
WARMUP_SHARE = 0.05
DEFAULT_LENGTH = 1024  # for data whose own lengths do not suggest another
FORMATS = ("json", "parquet", "csv", "tsv", "text", "lines")
CHOICES = {
    "format": FORMATS,
    "learn": ("answers", "all"),
    "packing": ("records", "none", "stream"),
    "quantize": tuple(KINDS),
}
_MAY_CHANGE = ("numerics", "digits")


@dataclass(frozen=True)
class Settings:
    """The settings of a run. None may change when it is resumed, apart from `numerics` and `digits`.

    A default that depends on the model or the data is None until the run starts, and is then stored as a value.
    A new field needs its value for earlier runs in `migration.py`, unless that is its default.
    """

    model: str
    revision: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    autocast: bool | None = None
    master_weights: bool = True
    loss_scaling: bool = True
    batch: int = 8
    length: int | None = None
    lr: float | None = None
    warmup: int | None = None
    decay: int | None = None
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    lora: int = 0
    lora_alpha: float | None = None
    lora_targets: str | None = None  # names with commas between them
    lora_dropout: float = 0.0
    seed: int = 0
    numerics: str = FAST
    digits: int | None = None
    format: str | None = None  # None goes by each file's name
    subset: str | None = None
    split: str = "train"
    columns: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None  # None is the tokenizer's own, and "" is no template
    date: str | None = None  # the day that a chat template is told it is
    verbatim: bool = False
    learn: str | None = None
    packing: str | None = None
    shuffle: bool = True
    eval_share: float = 0.0
    stop_tokens: list[int] = field(default_factory=list)  # those that end the data's texts and answers

    @classmethod
    def of(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None) -> "Settings":
        """`given` has None for each flag that was left out."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise Error(f"{_flag(name)} must be a finite number, not {value}")
            if stored is not None and stored.get(name) != value and name not in _MAY_CHANGE:
                start = (
                    f"with {_flag(name)} {stored[name]!s:.80}, not {value!s:.80}"
                    if name in stored
                    else f"without {_flag(name)}"
                )
                raise Error(f"this run was started {start}; keep that, or start another run")
        types: dict[str, Any] = {
            known.name: origin if (origin := get_origin(known.type)) in (list, dict) else known.type
            for known in fields(cls)
        }
        if stored is not None and (
            "model" not in stored
            or any(not isinstance(value, types.get(name, ())) for name, value in stored.items())
        ):
            raise Error("the settings in run.json are damaged; restore that file")
        settings = cls(**{**(stored or {}), **given})
        settings.check()
        digits = given.get("digits")
        if settings.numerics == EXACT:
            digits = DEFAULT_DIGITS if settings.digits is None else settings.digits
        return replace(
            settings,
            digits=digits,
            lr=(LORA_RATE if settings.lora else FULL_RATE) if settings.lr is None else settings.lr,
            lora_alpha=2.0 * settings.lora if settings.lora_alpha is None else settings.lora_alpha,
            learn=settings.learn or ("all" if settings.packing == "stream" else "answers"),
        )

    def check(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise Error(f"{_flag(name)} {value} is unknown; use one of {', '.join(choices)}")
        for name in ("eval_share", "lora_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise Error(f"{_flag(name)} is a share from 0 to below 1, such as 0.05")
        for name in ("lora_alpha", "lora_targets", "lora_dropout"):
            if getattr(self, name) and not self.lora:
                raise Error(f"{_flag(name)} is for adapters; add --lora RANK, or leave it out")
        if self.quantize and not self.lora:
            raise Error("--quantize freezes the weights that it narrows; add --lora RANK, or leave it out")
        if self.lora and self.lora_alpha == 0:
            raise Error("with --lora-alpha 0 the adapters have no effect; raise it")
        if self.packing == "stream" and self.learn == "answers":
            raise Error("--packing stream parts answers from their prompts; leave it or --learn answers out")

    def to_store(self) -> dict[str, Any]:
        """The stored formats have `quantize` only if it is set."""
        return {name: value for name, value in asdict(self).items() if name != "quantize" or value}

    def scheduled(self, steps: int) -> "Settings":
        """With the default warm-up and decay for a run of that many steps."""
        warmup = math.ceil(WARMUP_SHARE * steps) if self.warmup is None else self.warmup
        return replace(
            self, warmup=warmup, decay=max(0, steps - warmup) if self.decay is None else self.decay
        )

    def rate(self, step: int) -> float:
        """For the step after `step` steps: a linear rise, and then half a cosine down to a tenth."""
        peak, warmup = self.lr or 0.0, self.warmup or 0
        if step < warmup:
            return peak * (step + 1) / warmup
        angle = math.pi * (min(1, (step - warmup) / self.decay) if self.decay else 0)
        if self.numerics == EXACT:  # C libraries round a cosine differently
            cosine = float(FUNCTIONS["cos"](torch.tensor(angle, dtype=torch.float32)))
        else:
            cosine = math.cos(angle)
        return peak * (1 - 0.45 * (1 - cosine))


def _flag(name: str) -> str:
    return {"model": "the model", "columns": "--column"}.get(name, f"--{name.replace('_', '-')}")
