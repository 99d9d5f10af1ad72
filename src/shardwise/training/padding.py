"""Pad batches of text to a few lengths, so that a new length needs no new program.

This holds only for a `transformers` model under its own loss, which is meant to ignore padding. Some do not, so
the padded loss is compared with the exact one before padding is relied on.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

EXACT_SHAPES = 2  # so that batches of one length, and a shorter last one, are never padded
SHORTEST = 16
STEPS_PER_DOUBLING = 4
_TOKENS = ("input_ids", "decoder_input_ids")
_FILLS = {"attention_mask": 0, "decoder_attention_mask": 0, "token_type_ids": 0, "labels": -100}


class Padding:
    """`loss_of` gives a batch's loss without changing anything, or None if it cannot."""

    def __init__(self, model: Any, loss_of: Callable[[Any, bool], float | None]) -> None:
        self.model, self.loss_of = model, loss_of
        self.exact: dict[bool, set[Hashable]] = {True: set(), False: set()}
        self.verdicts: dict[Hashable, bool] = {}

    def __call__(self, batch: Any, training: bool) -> Any:
        if not self._suits(batch):
            return batch
        lengths = tuple(each.shape[1:] for each in batch.values() if isinstance(each, Tensor))
        if len(self.exact[training]) < EXACT_SHAPES:
            self.exact[training].add(lengths)
        filler = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        padded = None if lengths in self.exact[training] else self._padded(batch, max(0, filler or 0))
        if padded is None:
            return batch
        # A decoder cannot see what follows a token. Other models may change their ways with the length.
        shapes = [each.shape[1:] for each in padded.values() if isinstance(each, Tensor)]
        key = training, *padded, *(() if self._is_decoder else shapes)
        if key not in self.verdicts:
            others = batch, self._padded(batch, 1 + (filler == 1))
            found, exact, other = (self.loss_of(each, training) for each in (padded, *others))
            if found is not None and found != found:  # no label counts, so the batch tells nothing
                return batch
            is_wide = all(each.itemsize > 2 for each in self.model.parameters())
            self.verdicts[key] = _agree(found, exact, 1e-5 if is_wide else 4e-3) and _agree(
                found, other, 1e-5
            )
        return padded if self.verdicts[key] else batch

    @property
    def _is_decoder(self) -> bool:
        return self.model.can_generate() and not self.model.config.is_encoder_decoder

    def _suits(self, batch: Any) -> bool:
        if not (
            hasattr(self.model, "can_generate")
            and hasattr(self.model, "config")
            and isinstance(batch, Mapping)
        ):
            return False
        tensors = {key: item for key, item in batch.items() if not isinstance(item, (bool, type(None)))}
        return "input_ids" in tensors and all(
            key in (*_TOKENS, *_FILLS) and isinstance(item, Tensor) and (item.ndim == 2 or key == "labels")
            for key, item in tensors.items()
        )

    def _padded(self, batch: Mapping[str, Any], filler: int) -> dict[str, Any] | None:
        """None if no tensor would grow."""
        from shardwise.generation.loop import context_length, rounded_up

        padded, ids, context = dict(batch), batch["input_ids"], context_length(self.model.config)
        if batch.get("attention_mask") is None and not self._is_decoder:
            padded["attention_mask"] = torch.ones_like(ids)
        grown = False
        for key, item in padded.items():
            if (
                isinstance(item, Tensor)
                and item.ndim == 2
                and (key != "labels" or self._has_token_labels(batch))
            ):
                length = item.shape[1]
                width = max(SHORTEST, rounded_up(length + -length % 8, STEPS_PER_DOUBLING))
                extra = max(0, min(width, context or width) - length)
                padded[key], grown = pad(item, (0, extra), value=_FILLS.get(key, filler)), grown or extra > 0
        return padded if grown else None

    def _has_token_labels(self, batch: Mapping[str, Any]) -> bool:
        labels = batch["labels"]
        return labels.dtype == torch.int64 and (
            self.model.config.is_encoder_decoder or labels.shape == batch["input_ids"].shape
        )


def _agree(one: float | None, other: float | None, tolerance: float) -> bool:
    return one is not None and other is not None and abs(one - other) <= tolerance * abs(one)
