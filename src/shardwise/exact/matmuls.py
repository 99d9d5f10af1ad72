"""Matmuls on digits, and attention. Each function takes the number of digits first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.ir.graph import Op, aten
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.exact.attention import exact_attention, exact_attention_backward
from shardwise.kernels.exact.fixed_point import from_fixed, magnitude, step_for
from shardwise.kernels.exact.matmuls import (
    bits_for,
    digit_matmul,
    expert_digit_matmul,
    expert_digit_outer,
    most_terms,
    shift_for,
    to_digits,
)
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.kernels.packing import dense_mask, is_packed
from shardwise.kernels.wide_matmul import wide_matmul


def _steps(count: int, rows: Tensor) -> Tensor:
    return step_for(magnitude(rows, [rows.ndim - 1]), bits_for(count))


def _quantized(count: int, rows: Tensor, is_right: bool) -> tuple[Tensor, Tensor]:
    if rows.shape[-1] > most_terms(count):
        raise Error(
            f"a sum of {rows.shape[-1]} products could overflow with digits={count}; use fewer digits"
        )
    return to_digits(rows, step := _steps(count, rows), count, is_right), step


def matmul(count: int, left: Tensor, right: Tensor) -> Tensor:
    if not (left.numel() and right.numel()):
        return left.new_zeros(*left.shape[:-1], right.shape[-1])
    if left.shape[-1] == 1:
        return left * right
    (one, step), (other, other_step) = _quantized(count, left, False), _quantized(count, right.mT, True)
    return from_fixed(digit_matmul(one, other), step, other_step.mT, shift_for(count))


def mixture(count: int, weights: Tensor, rows: Tensor) -> Tensor:
    """The last matmul of an attention that the model writes out by hand: softmax weights times `rows`.

    A row whose weight is zero has no effect on the result.
    """
    steps = _steps(count, rows).mT
    one, step = _quantized(count, torch.where(weights == 0, 0, weights * steps), False)
    total = digit_matmul(one, to_digits(rows.mT, steps, count, True))
    return from_fixed(total, step, step.new_ones((1,) * step.ndim), shift_for(count))


def _biased(
    count: int, bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    result = matmul(count, left, right)
    result = result if alpha == 1 else result * alpha
    return torch.add(result, bias, alpha=beta) if beta else result


def _by_choice(rows: Tensor, ids: Tensor) -> Tensor:
    return rows[:, None].expand(-1, len(ids) // len(rows), -1).flatten(0, 1)


def _of_experts(count: int, rows: Tensor, weights: Tensor, ids: Tensor, among: int) -> Tensor:
    one, step = _quantized(count, _by_choice(rows, ids), False)
    other, steps = _quantized(count, weights.mT, True)
    other_step = steps.squeeze(2).index_select(0, ids.clamp(0, among - 1))
    return from_fixed(expert_digit_matmul(one, other, ids, among), step, other_step, shift_for(count))


def _outer(count: int, left: Tensor, right: Tensor, ids: Tensor, experts: int, among: int) -> Tensor:
    one, step = _quantized(count, _by_choice(left, ids).T, False)
    other, other_step = _quantized(count, _by_choice(right, ids).T, True)
    total = expert_digit_outer(one, other, ids, experts, among)
    return from_fixed(total, step[None], other_step.mT[None], shift_for(count))


def _operands(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: float
) -> tuple[Any, ...]:
    if is_packed(mask):
        mask, causal = dense_mask(mask, range(query.shape[2]), range(key.shape[2]), causal), False
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).float()
    return query, key, value, mask, torch.arange(query.shape[2]) if causal else None, scale


def _attention_forward(_: int, query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """The backward op computes the log-sum-exps again, so nothing reads the zeros that stand for them."""
    return exact_attention(*_operands(query, *others)), query.new_zeros(query.shape[:3])


def _attention_backward(_: int, query: Tensor, key: Tensor, *others: Any) -> list[Tensor]:
    of_query, *by_head = exact_attention_backward(*_operands(query, key, *others[:4]), others[-1])
    return [of_query, *(gradient.unflatten(1, (key.shape[1], -1)).sum(2) for gradient in by_head)]


FORMS: dict[Op, Callable[..., Any]] = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, wide_matmul], matmul),
    **dict.fromkeys([aten.addmm.default, aten.baddbmm.default], _biased),
    aten.mv.default: lambda count, matrix, vector: matmul(count, matrix, vector[:, None]),
    aten.dot.default: lambda count, one, other: matmul(count, one[None], other[:, None]),
    expert_matmul: _of_experts,
    expert_outer: _outer,
    attention: lambda _, *operands: exact_attention(*_operands(*operands)),
    attention_forward: _attention_forward,
    attention_backward: _attention_backward,
}
