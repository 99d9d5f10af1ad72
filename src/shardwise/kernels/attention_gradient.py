"""Attention that also returns each row's log-sum-exp, and its gradient. Both run the device's fused kernels.

The operands are those of `attention`. The mask may also be the starts of packed records.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from shardwise.kernels.attention import choosing_kernel, fake_attention, in_float32, widened
from shardwise.kernels.library import define
from shardwise.kernels.packing import is_packed, stretches
from shardwise.kernels.support import emulates, has_triton, is_before_ampere

aten = torch.ops.aten
_EFFICIENT_ROWS = 32  # that kernel keeps the log-sum-exp for a multiple of this many rows
WIDEST_PACKED = 256
# A mask this low leaves nothing of the scores, so attention is even over all keys.
ABSORBING = -1e7


def _prepared(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> tuple[str, Tensor, Tensor, Tensor, Tensor | None]:
    """The kernel to use, and the operands as it wants them. Forward and backward get the same answer."""
    width = max(query.shape[3], value.shape[3])
    width += -width % 8 if query.is_cuda else 0
    query, key, value = (_aligned(widened(operand, width)) for operand in (query, key, value))
    if is_packed(mask):
        has_kernel = query.is_cuda and query.itemsize == 2 and width <= WIDEST_PACKED
        has_kernel = has_kernel and has_triton(query.device) and not is_before_ampere(query.device)
        return "packed" if has_kernel else "stretches", query, key, value, mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    if mask is not None:
        mask = mask.to(query.dtype).expand(-1, -1, query.shape[2], key.shape[2])
    if query.is_cpu:
        return "cpu", query, key, value, mask
    if mask is None and query.itemsize == 2 and not is_before_ampere(query.device):
        grouped = key.shape[1] != query.shape[1]
        trained = (operand.detach().requires_grad_() for operand in (query, key, value))
        # Some kernels have a forward pass for more shapes than a backward one.
        with torch.enable_grad(), choosing_kernel(query, key):
            choice = aten._fused_sdp_choice(*trained, is_causal=causal, enable_gqa=grouped)
        if choice in (SDPBackend.CUDNN_ATTENTION.value, SDPBackend.FLASH_ATTENTION.value):
            return "flash" if choice == SDPBackend.FLASH_ATTENTION.value else "cudnn", query, key, value, None
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (operand.repeat_interleave(repeats, dim=1) for operand in (key, value))
    if mask is not None:
        mask = pad(mask, (0, -key.shape[2] % 16)).contiguous()[..., : key.shape[2]]
        mask = mask.expand(*query.shape[:3], -1)
    return "plain" if query.itemsize == 8 else "efficient", query, key, value, mask


def _aligned(operand: Tensor) -> Tensor:
    """A GPU's kernels load 16 bytes at a time."""
    steps = (operand.storage_offset(), *operand.stride()[:3])
    if operand.is_cpu or all(step % 8 == 0 for step in steps):
        return operand
    return torch.empty(operand.shape, dtype=operand.dtype, device=operand.device).copy_(operand)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if causal:
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores if mask is None else scores + mask


def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if emulates(query.device, query.dtype):
        result, sums = _forward(*in_float32(query, key, value, mask, causal, scale))
        return result.bfloat16(), sums
    width = value.shape[3]
    kernel, query, key, value, mask = _prepared(query, key, value, mask, causal)
    operands = query, key, value
    if kernel == "packed" and mask is not None:
        from shardwise.kernels.triton_packed import packed_forward

        with torch.cuda.device(query.device):
            outputs = packed_forward(*operands, mask, causal, scale)
    elif kernel == "stretches" and mask is not None:
        outputs = _forward_in_stretches(*operands, mask, causal, scale)
    elif kernel == "cpu":
        outputs = aten._scaled_dot_product_flash_attention_for_cpu(
            *operands, 0.0, causal, attn_mask=mask, scale=scale
        )
    elif kernel == "cudnn":
        outputs = aten._scaled_dot_product_cudnn_attention(*operands, None, True, 0.0, causal, scale=scale)
    elif kernel == "flash":
        outputs = aten._scaled_dot_product_flash_attention(*operands, 0.0, causal, scale=scale)
    elif kernel == "efficient":
        outputs = aten._scaled_dot_product_efficient_attention(
            *operands, mask, True, 0.0, causal, scale=scale
        )
    else:
        scores = _scores(query, key, mask, causal, scale)
        sums = scores.logsumexp(3, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
        outputs = (scores - sums).exp() @ value, sums
    return outputs[0][..., :width], outputs[1].flatten(2)[..., : query.shape[2]]


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    result: Tensor,
    sums: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, ...]:
    if emulates(query.device, query.dtype):
        wide = in_float32(query, key, value, mask, causal, scale, result, sums, gradient)
        return tuple(part.bfloat16() for part in _backward(*wide))
    shapes = query.shape, key.shape, value.shape
    kernel, query, key, value, mask = _prepared(query, key, value, mask, causal)
    result, gradient = (_aligned(widened(operand, query.shape[3])) for operand in (result, gradient))
    operands, lengths = (gradient, query, key, value), (query.shape[2], key.shape[2])
    gradients: Sequence[Tensor]
    if kernel == "packed" and mask is not None:
        from shardwise.kernels.triton_packed import packed_backward

        with torch.cuda.device(query.device):
            gradients = packed_backward(query, key, value, mask, causal, scale, result, sums, gradient)
    elif kernel == "stretches" and mask is not None:
        gradients = _backward_in_stretches(query, key, value, mask, causal, scale, result, sums, gradient)
    elif kernel == "cpu":
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, result, _by_position(sums), 0.0, causal, attn_mask=mask, scale=scale
        )
    elif kernel == "cudnn":
        if result.stride() != gradient.stride():
            operands = torch.empty_like(result).copy_(gradient), *operands[1:]
        seeds = [query.new_empty((), dtype=torch.int64)] * 2
        saved = result, sums.contiguous().unsqueeze(3), *seeds, None, None, None
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            *operands, *saved, *lengths, 0.0, causal, scale=scale
        )
    elif kernel == "flash":
        seeds = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
        gradients = aten._scaled_dot_product_flash_attention_backward(
            *operands, result, sums.contiguous(), None, None, *lengths, 0.0, causal, *seeds, scale=scale
        )
    elif kernel == "efficient":
        seeds = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        sums = pad(sums, (0, -lengths[0] % _EFFICIENT_ROWS), value=torch.inf).contiguous()
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            *operands,
            mask,
            _by_position(result),
            sums,
            *seeds,
            0.0,
            [True] * 3 + [False],
            causal,
            scale=scale,
        )
    else:
        weights = (_scores(query, key, mask, causal, scale) - sums.unsqueeze(3)).exp()
        of_scores = weights * (gradient @ value.mT - (gradient * result).sum(3, keepdim=True)) * scale
        gradients = of_scores @ key, of_scores.mT @ query, weights.mT @ gradient
    return tuple(map(_shrunk, gradients[:3], shapes))


def _forward_in_stretches(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    result, sums = _fake_forward(query, key, value, starts, causal, scale)
    for rows, keys, mask in stretches(starts, key.shape[2], causal):
        operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        result[:, :, rows], sums[:, :, rows] = _forward(*operands, mask, False, scale)
    return result, sums


def _backward_in_stretches(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, causal: bool, scale: float, *saved: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(key.dtype, torch.float32)
    of_query = torch.empty_like(query)
    of_key, of_value = (torch.zeros_like(operand, dtype=wide) for operand in (key, value))
    for rows, keys, mask in stretches(starts, key.shape[2], causal):
        operands = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        parts = _backward(*operands, mask, False, scale, *(tensor[:, :, rows] for tensor in saved))
        of_query[:, :, rows] = parts[0]
        of_key[:, :, keys].add_(parts[1])
        of_value[:, :, keys].add_(parts[2])
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _by_position(operand: Tensor) -> Tensor:
    """With the heads of a position adjacent, as these kernels' forward passes leave their results."""
    return operand.transpose(1, 2).contiguous().transpose(1, 2)


def _shrunk(gradient: Tensor, shape: torch.Size) -> Tensor:
    """Undo the padding and the repetition of `_prepared`."""
    gradient = gradient[..., : shape[3]]
    return gradient if gradient.shape == shape else gradient.unflatten(1, (shape[1], -1)).sum(2)


def _fake_forward(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    sums = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return fake_attention(query, *others), sums


_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale"
attention_forward = define(f"attention_forward({_OPERANDS}) -> (Tensor, Tensor)", _forward, _fake_forward)
attention_backward = define(
    f"attention_backward({_OPERANDS}, Tensor result, Tensor sums, Tensor gradient) -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda *operands: tuple(map(torch.empty_like, operands[:3])),
)


def _merged(
    result: Tensor, sums: Tensor, other: Tensor, other_sums: Tensor, share: Tensor
) -> tuple[Tensor, Tensor]:
    """Join the attention over two sets of keys into that over both.

    `sums` are log-sum-exps, and `share` is the other set's part of the keys. The result has the sums' type.
    """
    is_even = (sums == other_sums) & (sums < ABSORBING)
    weight = torch.where(is_even, share.to(sums.dtype), (other_sums - sums).sigmoid()).unsqueeze(3)
    return torch.addcmul(result * (1 - weight), other, weight), torch.logaddexp(sums, other_sums)


merge_attention = define(
    "merge_attention(Tensor result, Tensor sums, Tensor other, Tensor other_sums, Tensor share) -> (Tensor, Tensor)",
    _merged,
    lambda result, sums, *_: (torch.empty_like(result, dtype=sums.dtype), torch.empty_like(sums)),
    _merged,
)
