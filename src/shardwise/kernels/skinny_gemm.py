"""Skinny GEMM: the matmuls of a few rows with several matrices, as one op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.kernels.library import define
from shardwise.kernels.support import has_triton, shared_bytes

MOST_ROWS, FEWEST_TERMS = 16, 256
MOST_MERGED_ROWS = 128  # beyond `MOST_ROWS`, the kernel gains only by merging narrow matrices
WIDEST_MERGED = 8192  # wider matrices gain up to half as many rows
FEWEST_COLUMNS = 2048  # of all matrices together. Below it, cuBLAS fills the GPU better for several rows


def has_kernel(dtype: torch.dtype, rows: int, terms: int, columns: int) -> bool:
    most = {torch.bfloat16: MOST_ROWS, torch.float16: MOST_ROWS, torch.float32: 1}.get(dtype, 0)
    return 0 < rows <= most and terms >= FEWEST_TERMS and columns > 1


def suits(rows: int, right: Tensor) -> bool:
    fewest = min(rows, MOST_ROWS)
    if not (right.is_cuda and rows <= MOST_MERGED_ROWS and has_kernel(right.dtype, fewest, *right.shape)):
        return False
    has_room = rows == 1 or shared_bytes(right.device) >= (120 if rows <= MOST_ROWS else 192) * 2**10
    return has_room and right.stride(0) == 1 and has_triton(right.device, right.dtype)


def _run(left: Tensor, rights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """Where the rows are a symbol, they may turn out to be many."""
    from shardwise.kernels.triton_skinny_gemm import fused_skinny_gemm

    is_wide = sum(right.shape[1] for right in rights) > WIDEST_MERGED
    if len(left) > MOST_MERGED_ROWS // (1 + is_wide) or not suits(len(left), rights[0]):
        pairs = zip(biases, rights, strict=False)
        return [torch.addmm(bias, left, right) for bias, right in pairs] or [left @ right for right in rights]
    with torch.cuda.device(left.device):
        return fused_skinny_gemm(left.contiguous(), rights, [bias.contiguous() for bias in biases])


skinny_gemm = define(
    "skinny_gemm(Tensor left, Tensor[] rights, Tensor[] biases) -> Tensor[]",
    _run,
    lambda left, rights, _: [left.new_empty(len(left), right.shape[1]) for right in rights],
)
