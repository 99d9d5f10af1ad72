"""What is recorded in place of ops that hide a mutation, depend on strides, or have a kernel of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.ir.graph import Op, aten
from shardwise.kernels.experts import expert_matmul, expert_outer


def _batch_norm(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """ATen's op updates the running statistics without saying so in its schema."""
    if not training:
        return aten._native_batch_norm_legit_no_training(
            source, weight, bias, running_mean, running_var, momentum, eps
        )
    dims, shape = [0, *range(2, source.ndim)], [-1] + [1] * (source.ndim - 2)
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    mean = wide.mean(dims)
    centred = wide - mean.view(shape)
    variance = (centred * centred).mean(dims)
    if running_mean is not None and running_var is not None:
        count = source.numel() // source.shape[1]
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
        running_var.copy_(running_var * (1 - momentum) + variance * (momentum * count / (count - 1)))
    scale = torch.rsqrt(variance + eps)
    result = centred * (scale if weight is None else scale * weight).view(shape)
    return (result if bias is None else result + bias.view(shape)).to(source.dtype), mean, scale


def _as_strided(
    source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    """A device's strides are not eager's, so the elements are picked by index from the memory's order."""
    flat = source.permute(sorted(range(source.ndim), key=lambda dim: -source.stride()[dim]))
    first = 0 if offset is None else offset - int(source.storage_offset())
    last = first + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if not flat.is_contiguous() or first < 0 or last >= source.numel():
        raise Error("`as_strided` needs a tensor without gaps; call `.contiguous()` first")
    view = flat.reshape(-1)[first:]
    for count, step in zip(size, stride, strict=True):
        # Each `unfold` peels off one dimension, and leaves what the later ones reach as the last.
        last -= (count - 1) * step
        view = view.unfold(-1, last - first + 1, max(step, 1)).narrow(-2, 0, count if step else 1)
    return view.select(-1, 0).expand(size)


def _restrided(
    source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    """Pooling restrides dimensions of size 1 in place, which moves no element."""
    same = all(
        count == 1 or old == new for count, old, new in zip(size, source.stride(), stride, strict=False)
    )
    if tuple(size) != source.shape or not same or offset not in (None, source.storage_offset()):
        raise Error("`as_strided_` is not supported; use `as_strided`")
    return source


def _grouped_mm(
    rows: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if rows.ndim != 2 or offs is None or bias is not None or out_dtype not in (None, rows.dtype):
        return NotImplemented
    positions = torch.arange(rows.shape[weights.ndim == 2], device=rows.device)
    ids, count = torch.searchsorted(offs.long(), positions, right=True), int(offs.shape[0])
    if weights.ndim == 3:
        return expert_matmul(rows, weights, ids, count)
    return expert_outer(rows.T, weights, ids, count, count)


def _convolution_backward(*args: Any) -> Any:
    """One op for each gradient, since they are summed over different dimensions."""
    *operands, wanted = args
    if sum(wanted[:2]) == 1 and not wanted[2]:
        return NotImplemented
    gradient, only = operands[0], [[True, False, False], [False, True, False]]
    gradients = [aten.convolution_backward(*operands, only[at])[at] if wanted[at] else None for at in (0, 1)]
    return *gradients, gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None


def _layer_norm_backward(
    gradient: Tensor,
    source: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    """The gradients of the weights are sums over the rows, and that of the source is not."""
    if not (wanted[1] or wanted[2]):
        return NotImplemented
    operands = gradient, source, shape, mean, scale, weight, None
    wide = torch.promote_types(mean.dtype, torch.float32)

    def summed(terms: Tensor, like: Any) -> Tensor:
        rows = list(range(source.ndim - len(shape)))
        return (terms.sum(rows) if rows else terms).to(like.dtype)

    return (
        aten.native_layer_norm_backward(*operands, [True, False, False])[0] if wanted[0] else None,
        summed(gradient * ((source.to(wide) - mean) * scale), weight) if wanted[1] else None,
        summed(gradient.to(wide), bias) if wanted[2] else None,
    )


SUBSTITUTES: dict[Op, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten.as_strided.default: _as_strided,
    aten.as_strided_.default: _restrided,
    aten._grouped_mm.default: _grouped_mm,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
}
