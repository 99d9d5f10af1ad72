"""The log-probabilities of given tokens under a causal language model, from a few of its logits at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from shardwise.hf.lengths import context_length

FEWEST_CHUNKED, MOST_IN_CHUNK = 2**20, 2**28  # logits
FEWEST_CHUNKS = 8


def logprobs_of(model: Any, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's tokens move to its front. No token sees the padding then, so the model needs no mask."""
    if mask is None:
        return _of_next_tokens(model, ids)
    is_token, length = mask != 0, ids.shape[1]
    ranks = is_token.cumsum(1) - 1
    moved = ids.new_zeros(len(ids), length + 1).scatter(1, torch.where(is_token, ranks, length), ids)
    found = _of_next_tokens(model, moved[:, :length]).gather(1, (ranks[:, 1:] - 1).clamp(min=0))
    return torch.where(is_token[:, 1:] & (ranks[:, 1:] > 0), found, 0)


def _of_next_tokens(model: Any, ids: Tensor) -> Tensor:
    (rows, length), config = ids[:, 1:].shape, getattr(model, "config", None)
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else None
    is_wrapped = decoder is not None and model.get_output_embeddings() not in decoder.modules()
    size = rows * length * getattr(config.get_text_config(), "vocab_size", 0) if config and is_wrapped else 0
    count = FEWEST_CHUNKS * 2 ** (size // (FEWEST_CHUNKS * MOST_IN_CHUNK)).bit_length()
    count = 1 if size < FEWEST_CHUNKED else min(count, 1 << length.bit_length() - 1)
    # A rotary scaling may depend on the length, so the model also gets the last token, if it has a position for it.
    inputs = ids[:, :-1] if config and length == context_length(config) else ids
    labels = pad(ids[:, 1:], (0, inputs.shape[1] - length))

    def logits() -> Tensor:
        result = model(input_ids=inputs, use_cache=False) if decoder is not None else model(inputs)
        return getattr(result, "logits", result)

    def scored(scores: Tensor, own: Tensor) -> Tensor:
        scores = scores if scores.shape[1] == own.shape[1] else scores[:, -own.shape[1] :]  # a tuned prompt
        return -cross_entropy(scores.float().flatten(0, 1), own.flatten(), reduction="none").view(own.shape)

    if decoder is not None and count > 1:
        # Chunks are the columns of one view, so that each has the same shape in every call.
        with _in_chunks(decoder, inputs.shape[1], count) as has_run:
            first = logits()
            if has_run():
                own = pad(labels, (0, -labels.shape[1] % count)).unflatten(1, (-1, count)).unbind(2)
                parts = [scored(first, own[0])]
                del first
                parts += [scored(logits(), part) for part in own[1:]]
                return torch.stack(parts, 2).flatten(1).narrow(1, 0, length)
    return scored(logits(), labels).narrow(1, 0, length)


@contextlib.contextmanager
def _in_chunks(decoder: nn.Module, length: int, count: int) -> Iterator[Callable[[], bool]]:
    """The decoder runs once, and each call of it gives the next chunk of its result. So the model's own code makes
    the logits, with any scale or cap."""
    usual, earlier, chunks = decoder.forward, vars(decoder).get("forward"), list[Any]()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not chunks:
            result = usual(*args, **kwargs)
            if not (isinstance(result, Mapping) and "last_hidden_state" in result):
                return result
            hidden = result["last_hidden_state"]
            padding = (0, 0) * (hidden.ndim - 2) + (0, -length % count)
            hidden = pad(hidden.narrow(1, hidden.shape[1] - length, length), padding)
            parts = hidden.unflatten(1, (-1, count)).unbind(2)
            chunks.extend(
                type(result)(**{**result, "last_hidden_state": part.contiguous()}) for part in reversed(parts)
            )
        return chunks.pop()

    decoder.forward = forward
    try:
        yield lambda: bool(chunks)
    finally:
        del decoder.forward
        vars(decoder).update({"forward": earlier} if earlier else {})
