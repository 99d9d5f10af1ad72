"""Refuse the calls of a `transformers` model whose ops are all invariant, but whose bits would still differ."""

from typing import Any

from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.errors import Unsupported

_OTHERWISE = "or use numerics='repeatable'"


def check_call(model: Any, arguments: Any, is_on_gpu: bool) -> None:
    if not hasattr(config := getattr(model, "config", None), "get_text_config"):
        return
    leaves = torch_compat.tree_leaves(arguments)
    cached = max(
        (int(leaf.get_seq_length()) for leaf in leaves if hasattr(leaf, "get_seq_length")), default=0
    )
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    # Tokens, positions and masks, or else embeddings. Only a mask also covers the cache.
    widths = [own.shape[1] for own in tensors if own.ndim == 2 and not own.is_floating_point()]
    widths += [own.shape[1] for own in tensors if own.ndim == 3 and own.is_floating_point() and not widths]
    check_length(config, max([cached + min(widths, default=0), *widths]), is_on_gpu and cached > 0)


def check_length(config: Any, length: int, has_cache_on_gpu: bool) -> None:
    """`length` counts the tokens of the longest row. The paged cache does not count as a cache here."""
    config = config.get_text_config(decoder=True)
    if config.model_type == "mpt":
        raise Unsupported(
            "MPT counts its positions back from the end of the batch, so it has no invariant form; use "
            "numerics='repeatable'"
        )
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *(own for own in ropes.values() if isinstance(own, dict))):
        if (kind := rope.get("rope_type")) in ("longrope", "dynamic"):
            limit = (
                rope["original_max_position_embeddings"]
                if kind == "longrope"
                else config.max_position_embeddings
            )
            if length > limit:
                raise Unsupported(
                    f"beyond {limit} tokens, a {kind} scaling changes the positions of the whole batch, so it has no "
                    f"invariant form; shorten the rows, {_OTHERWISE}"
                )
    # A GPU's kernel aligns its blocks of keys with the start of the sequence, which a mask then no longer shows.
    window, kinds = getattr(config, "sliding_window", None) or 0, getattr(config, "layer_types", None)
    slides = window and (not kinds or any("sliding" in kind for kind in kinds))
    if has_cache_on_gpu and slides and length > window and config._attn_implementation != "eager":
        raise Unsupported(
            f"on a GPU, a cache that passes the sliding window of {window} tokens has an invariant form only if it is "
            f"paged; use `generate_batch`, {_OTHERWISE}"
        )
