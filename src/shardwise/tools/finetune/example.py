"""The model and a batch of a run that has not started, so that its steps can be planned without any weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardwise.hf.inputs import random_batch
from shardwise.hf.lengths import chosen_length
from shardwise.hf.model import open_for_plan
from shardwise.tools.finetune.data import chosen_packing, prepare
from shardwise.tools.finetune.model import prepared
from shardwise.tools.finetune.precision import with_types
from shardwise.tools.finetune.settings import DEFAULT_LENGTH, Settings


def example_step(
    given: Mapping[str, Any], devices: str, sources: Sequence[str]
) -> tuple[Settings, Any, dict[str, Any]]:
    """`given` has the flags. A model that `shardwise train` does not take gets a random batch of its own kind."""
    settings = with_types(Settings.of(given, None), devices)
    settings = prepare(settings, sources).settings if sources else settings
    model: Any = open_for_plan(
        settings.model, settings.dtype or "auto", settings.revision, settings.quantize
    ).train()
    length = chosen_length(settings.length, DEFAULT_LENGTH, model.config)
    batch: dict[str, Any] = random_batch(model, settings.batch, length, is_padded=False)
    if model.can_generate() and not model.config.is_encoder_decoder:
        packing, _ = chosen_packing(settings, [])
        if packing == "records":
            batch["position_ids"] = torch.arange(length).repeat(settings.batch, 1)
        elif packing == "none":
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch |= {"labels": batch["input_ids"].clone(), "use_cache": False}
    with torch.device("meta"):  # the adapters of a large model would take seconds to fill
        return settings, prepared(settings, model) if settings.lora else model, batch
