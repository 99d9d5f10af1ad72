"""The matmul of a mixture of experts, for any type and any shard width.

Rows are sorted by expert: those from `ends[e - 1]` to `ends[e]` are multiplied by `weights[e]`.
"""

from itertools import pairwise

import torch
from torch import Tensor

from shardwise.kernels.library import define


def _run(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if rows.is_cuda and _has_fused_kernel(rows, weights):
        return torch.nn.functional.grouped_mm(rows.contiguous(), weights, offs=ends)
    result = rows.new_zeros(rows.shape[0], weights.shape[2])
    if rows.is_cuda:
        # Reading `ends` would make the host wait, so each expert takes all rows and keeps its own.
        index = torch.arange(rows.shape[0], device=rows.device).unsqueeze(1)
        for expert in reversed(range(weights.shape[0])):
            result = torch.where(index < ends[expert], rows @ weights[expert], result)
        return result
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            torch.mm(rows[start:end], weights[expert], out=result[start:end])
        start = end
    return result


def _has_fused_kernel(rows: Tensor, weights: Tensor) -> bool:
    dense = weights.is_contiguous() or weights.mT.is_contiguous()
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0 and weights.data_ptr() % 16 == 0
    supported = rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    return supported and dense and aligned


def _fake(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


grouped_matmul = define("grouped_matmul(Tensor rows, Tensor weights, Tensor ends) -> Tensor", _run, _fake)


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each expert, the product of its columns of `left` and its rows of `right`: the weights' gradient."""
    if left.is_cuda:
        if _has_fused_kernel(right, left.new_empty(0, len(left), right.shape[1])):
            return torch.nn.functional.grouped_mm(left.T.contiguous().T, right.contiguous(), offs=ends)
        experts = torch.bucketize(torch.arange(len(right), device=right.device), ends, right=True).unsqueeze(
            1
        )
        return torch.stack([left @ torch.where(experts == each, right, 0) for each in range(len(ends))])
    result = left.new_empty(len(ends), len(left), right.shape[1])
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        torch.mm(left[:, start:end], right[start:end], out=result[expert])
    return result


grouped_outer = define(
    "grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor",
    _outer,
    lambda left, right, ends: left.new_empty(len(ends), len(left), right.shape[1]),
)
