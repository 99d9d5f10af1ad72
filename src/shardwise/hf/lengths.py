"""Lengths of text: how long a model allows, and the few to which they are rounded."""

from typing import Any

from shardwise.base.errors import Error


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    config = config.get_text_config(decoder=True)
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        original = rope.get("original_max_position_embeddings") or length
        length = max(length, int(original * (rope.get("factor") or 1)))
    return length if isinstance(length, int) and length > 0 else None


def chosen_length(given: int | None, usual: int, config: Any) -> int:
    """The flag `--length`, or else as much of the `usual` length as the model's context holds."""
    context = context_length(config)
    if given and context and given > context:
        raise Error(f"--length is {given}, and the model's context holds {context}; lower it")
    return given or min(usual, context or usual)


def rounded_up(size: int, steps_per_doubling: int) -> int:
    """Few sizes occur, so few programs are compiled."""
    unit = max(1, (1 << size.bit_length() - 1) // steps_per_doubling)
    return size + -size % unit
