"""Attention as one op, run by the device's fused kernels.

Operands are (batch, heads, length, width). There may be fewer key and value heads than query heads.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise.kernels.library import define
from shardwise.kernels.support import emulates, has_triton, is_before_ampere

# Below this many keys, finding the visible ones costs more than attending to all.
FEWEST_KEYS_TO_TRIM = 256
MOST_FEW_QUERIES = 16
ROUND_LENGTH, MOST_ODD_SHAPES = 128, 8
_ODD_SHAPES = set[tuple[torch.Size, torch.Size]]()


@contextlib.contextmanager
def choosing_kernel(query: Tensor, key: Tensor) -> Iterator[None]:
    """cuDNN's kernels are the fastest, but it takes as long as a whole step to prepare them for a new shape.

    So PyTorch may choose them only for round lengths, and for the first few other shapes.
    """
    is_round = query.shape[2] % ROUND_LENGTH == key.shape[2] % ROUND_LENGTH == 0
    if query.is_cuda and not is_round and len(_ODD_SHAPES) < MOST_ODD_SHAPES:
        _ODD_SHAPES.add((query.shape, key.shape))
    is_allowed = is_round or (query.shape, key.shape) in _ODD_SHAPES
    if not query.is_cuda or is_allowed or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _run(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if emulates(query.device, query.dtype):
        query, key, value, mask = in_float32(query, key, value, mask)
        return _run(query, key, value, mask, causal, scale).bfloat16()
    batch, heads, length, width = query.shape
    groups, value_width = key.shape[1], value.shape[3]
    if length == 1 and groups != heads and not causal:
        # One token's heads can stand as a sequence, so that each group's keys are read once.
        if mask is not None and mask.shape[1] > 1:
            mask = mask.reshape(mask.shape[0], groups, -1, mask.shape[3])
        folded = _run(query.reshape(batch, groups, -1, width), key, value, mask, causal, scale)
        return folded.reshape(batch, heads, 1, value_width)
    if mask is not None and mask.is_cpu and mask.shape[3] >= FEWEST_KEYS_TO_TRIM and length <= 16:
        key, value, mask = _without_hidden_tail(key, value, mask)
    # The fused kernels want one width, on a GPU a multiple of 8, with its elements adjacent.
    fused_width = max(width, value_width)
    fused_width += -fused_width % 8 if query.is_cuda else 0
    query, key, value = (widened(operand, fused_width) for operand in (query, key, value))
    is_few = length <= MOST_FEW_QUERIES and groups == heads and fused_width <= 256 and query.itemsize <= 4
    if (
        query.is_cuda
        and is_few
        and mask is not None
        and mask.is_floating_point()
        and has_triton(query.device)
    ):
        from shardwise.kernels.triton_attention import few_queries

        with torch.cuda.device(query.device):
            return few_queries(query, key, value, mask, scale)[..., :value_width]
    if query.is_cuda:
        # Only flash attention takes grouped heads. Without it, PyTorch would build the score matrix.
        has_flash = mask is None and query.itemsize == 2 and not is_before_ampere(query.device)
        if groups != heads and not has_flash:
            key, value = (operand.repeat_interleave(heads // groups, dim=1) for operand in (key, value))
        if mask is not None:
            mask = mask.expand(-1, -1, -1, key.shape[2]).to(query.dtype).contiguous()
    with choosing_kernel(query, key):
        result = scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=key.shape[1] != heads
        )
    return result if fused_width == value_width else result[..., :value_width]


def in_float32(*operands: Any) -> list[Any]:
    """For a GPU that has no attention kernel for bfloat16. What is not of that type stays as it is."""
    return [item.float() if getattr(item, "dtype", None) == torch.bfloat16 else item for item in operands]


def widened(operand: Tensor, width: int) -> Tensor:
    if operand.shape[3] != width:
        operand = pad(operand, (0, width - operand.shape[3]))
    return operand if operand.stride(3) == 1 else operand.contiguous()


def _without_hidden_tail(key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Skip the part of a key-value cache that has not been written yet."""
    visible = (mask if mask.dtype == torch.bool else mask != -torch.inf).any((0, 1, 2)).nonzero()
    stop = int(visible[-1]) + 1 if len(visible) else 1
    return key[:, :, :stop], value[:, :, :stop], mask[..., :stop]


def fake_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if value.shape[3] == query.shape[3]:
        return torch.empty_like(query)  # the strides of eager's result, which model code may `view`
    return query.new_empty((*query.shape[:3], value.shape[3]))


attention = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale) -> Tensor",
    _run,
    fake_attention,
)
