"""Ops that PyTorch would take apart before a tape sees them. Ours have fixed shapes, can be divided, and stay fused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.handle import Handle, tape_of, view_of
from shardwise.capture.modes import THREAD, isolated
from shardwise.ir.graph import aten, leaves, map_leaves
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.cross_entropy import cross_entropy_backward, labelled_score, sum_of_exponentials


def _arange(count: int, beside: Tensor) -> Tensor:
    """A handle, also outside a call."""
    is_in_call = THREAD.scope or not isinstance(beside, Handle)
    return (
        torch.arange(count)
        if is_in_call
        else tape_of(beside).dispatch(None, aten.arange.default, (count,), {})
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any
    ) -> Tensor:
        result, sums = attention_forward(query, key, value, mask, *settings)
        context.save_for_backward(query, key, value, mask, result, sums)
        context.settings = settings
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        *operands, result, sums = context.saved_tensors
        if gradient is None:
            return (None,) * 6
        if torch.is_grad_enabled():
            raise Error("fused attention has no second derivative; spell it out with matmul and softmax")
        return *attention_backward(*operands, *context.settings, result, sums, gradient), None, None, None


class RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, labels: Tensor) -> Tensor:
        classes, peaks = _arange(scores.shape[1], scores), scores.amax(1, keepdim=True)
        sums = sum_of_exponentials(scores, peaks)
        context.save_for_backward(scores, classes, labels, peaks, sums)
        context.set_materialize_grads(False)
        return sums.log().squeeze(1) + (peaks.squeeze(1) - labelled_score(scores, classes, labels))

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        scores, classes, labels, *_ = context.saved_tensors
        if gradient is None:
            return None, None
        if torch.is_grad_enabled():  # the loss itself takes a gradient, which is differentiated again
            errors = scores.softmax(1) - (classes == labels[:, None]).to(scores.dtype)
            return errors * gradient[:, None], None
        return cross_entropy_backward(*context.saved_tensors, gradient), None


def _log_softmax(scores: Tensor) -> Tensor:
    shifted = scores - scores.detach().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """A sum over the whole batch's count, in ops that work on any part of the rows and of the classes."""
    is_soft = target.shape == scores.shape and target.is_floating_point()
    is_hard = target.shape == scores.shape[:1] + scores.shape[2:] and target.dtype == torch.int64
    if not (scores.ndim > 1 and scores.numel() and (is_soft or is_hard)):
        return NotImplemented
    count = scores.shape[1]
    rows = scores.movedim(1, -1).reshape(-1, count).to(torch.promote_types(scores.dtype, torch.float32))
    if is_soft:
        shares = target.movedim(1, -1).reshape(-1, count) * (1 - label_smoothing) + label_smoothing / count
        losses = -(_log_softmax(rows) * (shares if weight is None else shares * weight)).sum(1)
        total: Any = len(rows)
    else:
        labels = target.reshape(-1)
        counted = labels != ignore_index
        is_wrong = counted & ((labels < 0) | (labels >= count))
        # With the count in its text, the graph could not serve another count.
        aten._assert_async.msg(is_wrong.sum() == 0, "a label is out of range for the number of classes")
        losses, weights = RowLosses.apply(rows, labels), counted
        if weight is not None:
            weights = weight[torch.where(counted, labels, 0)] * counted
            losses = losses * weights
        if label_smoothing:
            spread = _log_softmax(rows) if weight is None else _log_softmax(rows) * weight
            losses = losses * (1 - label_smoothing) - spread.sum(1) * (label_smoothing / count)
        losses, total = torch.where(counted, losses, 0), weights.sum()
    if reduction:
        return (losses.sum() / total if reduction == 1 else losses.sum()).to(scores.dtype)
    return losses.view(scores.shape[:1] + scores.shape[2:]).to(scores.dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands, records = (query, key, value), torch.is_grad_enabled()
    plain = (
        not dropout_p
        and not (records and attn_mask is not None and attn_mask.requires_grad)
        and not (is_causal and attn_mask is not None)
        and all(
            operand.ndim == query.ndim and operand.dtype == query.dtype and operand.numel()
            for operand in operands
        )
        and query.ndim in (3, 4)
        and key.shape[:-1] == value.shape[:-1]
        and (key.shape[:-3], key.shape[-1]) == (query.shape[:-3], query.shape[-1])
        and (key.shape[-3] in (1, query.shape[-3]) or (enable_gqa and query.shape[-3] % key.shape[-3] == 0))
    )
    if not plain:
        return aten.scaled_dot_product_attention.default.decompose(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None:
        attn_mask.expand(*query.shape[:-1], key.shape[-2])  # raises if the mask does not fit
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    function = (
        Attention.apply if records and any(operand.requires_grad for operand in operands) else attention
    )
    result = function(
        *(operand[(None,) * (4 - operand.ndim)] for operand in operands), attn_mask, is_causal, scale
    )
    return result if query.ndim == 4 else result[0]


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """A lookup and a sum, which can be divided by the table's rows or columns, and by the indices."""
    is_mean, count = mode == 1, len(offsets) - include_last_offset
    if mode > 1 or scale_grad_by_freq or not (count and indices.numel()):
        return NotImplemented
    ends_well = offsets[-1] == len(indices) if include_last_offset else offsets[-1] <= len(indices)
    aten._assert_async.msg(
        (offsets[0] == 0) & (offsets.diff() >= 0).all() & ends_well,
        "an embedding bag's offsets must rise from 0 to the count of its indices",
    )
    bags = torch.bucketize(_arange(len(indices), table), offsets, right=True) - 1
    if padding_idx is not None:  # it goes to one more bag, which is left out
        bags = bags.masked_fill(indices == padding_idx % len(table), count)
    rows = aten.embedding(table, indices, sparse=sparse).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights[:, None]

    def summed(terms: Tensor) -> Tensor:
        return terms.new_zeros(count + 1, terms.shape[1]).index_put((bags,), terms, accumulate=True)[:count]

    sums = summed(rows) / summed(rows.new_ones(len(rows), 1)).clamp(min=1) if is_mean else summed(rows)
    return sums.to(table.dtype), *(offsets.new_empty(0) for _ in range(3))


def _plain(tensor: Tensor) -> Tensor:
    return tape_of(tensor).contents([view_of(tensor)])[0] if isinstance(tensor, Handle) else tensor


def _reading(op: Any, position: int) -> Callable[..., Any]:
    """PyTorch's own form of the op reads the memory of this argument."""

    def composite(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(args[position], Handle):
            return NotImplemented
        return op(*args[:position], _plain(args[position]), *args[position + 1 :], **kwargs)

    return composite


def _is_elsewhere(item: Any) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, Handle) and item.is_cuda


def _on_one_device(op: Any) -> Callable[..., Any]:
    """PyTorch's own form of the op compares its tensors' devices, and would take a handle for one on the CPU."""

    def composite(*args: Any, **kwargs: Any) -> Any:
        given = list(leaves((args, kwargs)))
        handle = next((leaf for leaf in given if isinstance(leaf, Handle)), None)
        if handle is None or not any(map(_is_elsewhere, given)):
            return NotImplemented
        one = handle.new_ones((), dtype=torch.bool)  # to multiply by it gives a handle, with a gradient
        args, kwargs = map_leaves(lambda leaf: leaf * one if _is_elsewhere(leaf) else leaf, (args, kwargs))
        return op(*args, **kwargs)

    return composite


def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """PyTorch's own reads the lengths' memory, and for the mean it writes to that of a tensor that it makes."""
    if not reduction and not isinstance(lengths, Tensor):
        return NotImplemented
    lengths, counts = (
        sizes.reshape(-1).tolist() if isinstance(sizes, Tensor) else sizes
        for sizes in (lengths, target_lengths)
    )
    losses = aten.ctc_loss.IntList(scores, targets, lengths, counts, blank, 0, zero_infinity)
    if reduction == 1:
        return (losses / torch.tensor(counts).clamp(min=1)).mean()
    return losses.sum() if reduction else losses


def _pad_packed(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, total_length: int) -> Any:
    """PyTorch's own writes to the memory of a tensor that it makes."""
    sizes = batch_sizes.tolist()
    with isolated():
        numbers, lengths = aten._pad_packed_sequence(
            torch.arange(len(data)), torch.tensor(sizes), batch_first, len(data), total_length
        )
    return torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])[numbers], lengths


def _fill_diagonal(matrix: Tensor, number: Any, wrap: bool = False) -> Tensor:
    """PyTorch's own writes through strides, which hold for one size only."""
    if matrix.ndim != 2 or wrap:
        return NotImplemented
    matrix.diagonal().fill_(number)
    return matrix


@functools.cache
def override_composites() -> torch.library.Library:
    """The kernels lie under a dispatch key that only subclasses and modes have, so plain tensors never meet them."""
    library = torch.library.Library("aten", "IMPL")
    composites: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: _attention,
        aten.cross_entropy_loss.default: _cross_entropy,
        aten.embedding_bag.padding_idx: _embedding_bag,
        aten.ctc_loss.Tensor: _ctc_loss,
        aten.ctc_loss.IntList: _ctc_loss,
        aten._pad_packed_sequence.default: _pad_packed,
        aten.fill_diagonal_.default: _fill_diagonal,
    }
    recurrent = aten.gru.data, aten.lstm.data, aten.rnn_relu.data, aten.rnn_tanh.data
    composites |= {op: _reading(op, 1) for op in (*recurrent, aten.tensor_split.tensor_indices_or_sections)}
    composites[aten._pack_padded_sequence_backward.default] = _reading(
        aten._pack_padded_sequence_backward.default, 2
    )
    comparing = [
        aten.take_along_dim.default,
        aten.inner.default,
        aten.linalg_multi_dot.default,
        aten.stft.center,
    ]
    comparing += [
        aten.istft.default,
        aten.meshgrid.default,
        aten.meshgrid.indexing,
        aten.gradient.tensorarray,
    ]
    comparing += [aten.lstm.input, aten.gru.input, aten.rnn_relu.input, aten.rnn_tanh.input]
    composites |= {op: _on_one_device(op) for op in comparing}
    for op, ours in composites.items():
        kernel = functools.partial(_kernel, ours, torch.library.get_kernel(op, torch_compat.SUBCLASS_KEY))
        library.impl(op, kernel, torch_compat.SUBCLASS_KEY.name, with_keyset=True)
    return library


def _kernel(ours: Callable[..., Any], usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Autocast comes first, and then calls the op again."""
    is_ours = THREAD.scope or any(isinstance(item, Handle) for item in leaves(args))
    if is_ours and not (torch_compat.awaits_cpu_autocast(keys) or torch_compat.is_in_functorch()):
        result = ours(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return usual.call_boxed(keys, *args, **kwargs)
