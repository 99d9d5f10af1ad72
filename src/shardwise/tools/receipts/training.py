"""The receipt of `shardwise train`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardwise.api.trainer import Trainer
from shardwise.base.errors import Error
from shardwise.control.contents import tensor_hash
from shardwise.ir.graph import EXACT
from shardwise.tools.finetune.data import Position, prepare
from shardwise.tools.finetune.loop import Run
from shardwise.tools.finetune.migration import explicit_settings
from shardwise.tools.finetune.model import open_trainer, take_step
from shardwise.tools.finetune.settings import Settings
from shardwise.tools.finetune.sources import located
from shardwise.tools.receipts.format import TRAIN, Mismatch, Receipt, checked, hash_of, require
from shardwise.train.results import Result

MOST_BYTES_HASHED_AT_EACH_STEP = 2**30
_ORIGIN = ("digits", "model", "revision", "dtype")  # the settings that every receipt has
_NO_FINDINGS = dict.fromkeys(("stop_tokens", "date"))  # a migrated run gets these only when it is resumed


@dataclass
class _Inputs:
    data: list[str]
    settings: dict[str, Any]


def _inputs_of(receipt: Receipt, sources: Sequence[str] | None) -> _Inputs:
    """In the form of the latest version, with the data at `sources` if it has moved."""
    stored = receipt.inputs | ({"data": [receipt.inputs.get("data")]} if receipt.version == 1 else {})
    inputs = _Inputs(**checked(stored, _Inputs, "`inputs` in the receipt"))
    sources = list(sources or inputs.data)
    return _Inputs(
        sources, explicit_settings(inputs.settings, sources) if receipt.version == 1 else inputs.settings
    )


def _record(batch: Mapping[str, Any], result: Result) -> dict[str, Any]:
    return {
        "inputs": tensor_hash(batch["labels"]),
        "loss": float(result),
        "grad_norm": 0.0 if result.skipped else float(result.grad_norm or 0),
    }


class Recording:
    """Keeps the receipt of a run. It is saved ahead of each checkpoint, so that a resumed run can go on with it."""

    def __init__(self, path: str, run: Run) -> None:
        self.path, self.trainer = path, run.trainer
        trained = sum(weight.nbytes for weight in self.trainer.model.parameters() if weight.requires_grad)
        self.hashes_each_step = trained <= MOST_BYTES_HASHED_AT_EACH_STEP
        settings = run.settings.to_store()
        origin = {name: settings.pop(name) for name in _ORIGIN}
        inputs = asdict(_Inputs(list(map(located, run.data.sources)), settings))
        weights = self.trainer.weight_hashes()
        self.receipt = Receipt(
            TRAIN, **origin, weights=weights, inputs=inputs, inputs_sha256=hash_of(inputs), steps=[]
        )
        if self.trainer.steps:
            self._continue_from(hash_of(weights))

    def _continue_from(self, weights: str) -> None:
        count, inputs = self.trainer.steps, self.receipt.inputs
        earlier = Receipt.load(self.path) if os.path.exists(self.path) else None
        if (
            earlier is None
            or earlier.digits != self.receipt.digits
            or earlier.command != TRAIN
            or _inputs_of(earlier, inputs["data"]).settings | _NO_FINDINGS
            != inputs["settings"] | _NO_FINDINGS
            or len(earlier.steps) < count
            or earlier.steps[count - 1].get("weights") != weights
        ):
            raise Error(
                f"{self.path} is not the receipt of this run's first {count} steps; give that one, or leave "
                "--receipt out"
            )
        self.receipt.weights, self.receipt.steps = earlier.weights, earlier.steps[:count]

    def note(self, batch: Mapping[str, Any], result: Result) -> None:
        self.receipt.steps.append(_record(batch, result))
        if self.hashes_each_step:
            self._note_weights()

    def save(self) -> None:
        self._note_weights()
        self.receipt.save(self.path)

    def _note_weights(self) -> None:
        if "weights" not in self.receipt.steps[-1]:
            self.receipt.steps[-1]["weights"] = hash_of(self.trainer.weight_hashes())


def replay(
    receipt: Receipt,
    sources: Sequence[str] | None,
    devices: str,
    options: Mapping[str, Any],
    report: Callable[[int], None],
) -> Any:
    """Train again, and raise `Mismatch` at the first difference. Return the plan that was used."""
    inputs = _inputs_of(receipt, sources)
    origin = {name: getattr(receipt, name) for name in _ORIGIN}
    require("quantize" not in inputs.settings, "settings")
    stored = inputs.settings | origin | {"quantize": None}
    settings = Settings(**checked(stored, Settings, "`settings` in the receipt"))
    length = settings.length or 0
    require(settings.numerics == EXACT and 0 < settings.batch <= 2**20 and 1 < length <= 2**24, "settings")
    require(
        all(value >= 0 for value in vars(settings).values() if isinstance(value, (int, float))), "settings"
    )
    settings.check()
    require("weights" in receipt.steps[-1], "steps")
    receipt.confirm_inputs()
    data = prepare(settings, inputs.data)
    with open_trainer(settings, devices, options) as trainer:
        receipt.confirm_weights(trainer.weight_hashes())
        for recorded, (batch, _) in zip(receipt.steps, data.batches(Position(), None), strict=False):
            _confirm(receipt, recorded, trainer, settings, batch.inputs)
            report(trainer.steps)
    return trainer.plan


def _confirm(
    receipt: Receipt, recorded: Mapping[str, Any], trainer: Trainer, settings: Settings, batch: dict[str, Any]
) -> None:
    if tensor_hash(batch["labels"]) != recorded.get("inputs"):
        raise Mismatch("the data gives another batch", trainer.steps + 1)
    actual = _record(batch, take_step(trainer, settings, batch))
    if "weights" in recorded:
        actual["weights"] = hash_of(trainer.weight_hashes())
    receipt.confirm_step(trainer.steps, actual)
