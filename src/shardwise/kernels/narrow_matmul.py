"""Matmuls that read quantized weights as they lie. They take the arguments of `dequantize`."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from shardwise.kernels.experts import by_expert
from shardwise.kernels.library import KERNELS, define
from shardwise.kernels.quantized import W8A8, dequantize, has_kernels
from shardwise.kernels.support import has_fp8, runs_triton

MOST_ROWS = 64  # for more, a weight is dequantized once, and multiplied by cuBLAS


def _matmuls(
    left: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    groups: Sequence[Tensor],
    biases: Sequence[Tensor],
    kind: str,
    may_round: bool,
) -> list[Tensor]:
    """If it `may_round`, many rows are rounded to FP8 for weights of the kind `W8A8`."""
    weights = list(zip_longest(codes, scales, zeros, groups))
    if runs_triton(left) and all(has_kernels(*parts) for parts in weights):
        from shardwise.kernels.triton_fp8 import fp8_matmuls, suits_fp8
        from shardwise.kernels.triton_gemv import gemv, suits_gemv
        from shardwise.kernels.triton_weights import Matrix, tiled_matmul

        matrices, left = [Matrix(*parts, kind) for parts in weights], left.contiguous()
        biases = [bias.contiguous() for bias in biases]
        with torch.cuda.device(left.device):
            if len(left) == 1 and all(suits_gemv(left, matrix) for matrix in matrices):
                return gemv(left, matrices, biases)
            if len(left) <= MOST_ROWS:
                return [tiled_matmul(left, *pair) for pair in zip_longest(matrices, biases)]
            may_round = may_round and kind == W8A8 and left.dtype == torch.bfloat16 and has_fp8(left.device)
            if may_round and all(map(suits_fp8, matrices)):
                return fp8_matmuls(left, matrices, biases)
    return [
        torch.nn.functional.linear(left, KERNELS[dequantize](*parts, kind, left.dtype), bias)
        for parts, bias in zip_longest(weights, biases)
    ]


def _of_experts(
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    kind: str,
    ids: Tensor,
    among: int,
    routing: Tensor | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    """Only the experts that have rows are read."""
    if runs_triton(rows) and has_kernels(codes, scales, zeros, groups):
        from shardwise.kernels.triton_experts import routed_matmul
        from shardwise.kernels.triton_weights import Matrix

        with torch.cuda.device(rows.device):
            return routed_matmul(
                rows, Matrix(codes, scales, zeros, groups, kind), ids, among, routing, invariant
            )

    def matrix(expert: int) -> Tensor:
        parts = (
            None if part is None else part[expert % len(part)] for part in (codes, scales, zeros, groups)
        )
        return KERNELS[dequantize](*parts, kind, rows.dtype).T

    return by_expert(rows, ids, len(codes), codes.shape[1], matrix, invariant)


narrow_matmul = define(
    "narrow_matmul(Tensor left, Tensor[] codes, Tensor[] scales, Tensor[] zeros, Tensor[] groups, Tensor[] biases,"
    " str kind, bool may_round) -> Tensor[]",
    _matmuls,
    lambda left, codes, *_: [left.new_empty(len(left), len(own)) for own in codes],
)
narrow_expert_matmul = define(
    "narrow_expert_matmul(Tensor rows, Tensor codes, Tensor scales, Tensor? zeros, Tensor? groups, str kind,"
    " Tensor ids, int among, Tensor? routing=None, *, bool invariant=False) -> Tensor",
    _of_experts,
    lambda rows, codes, *others, **_: rows.new_empty(len(others[4]), codes.shape[1]),
)
