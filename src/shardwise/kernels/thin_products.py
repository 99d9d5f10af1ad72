"""The products of a few rows with several matrices, as one op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.kernels.library import define, has_triton

MOST_ROWS = 1
FEWEST_TERMS, FEWEST_COLUMNS = 256, 16


def suits(rows: int, right: Tensor) -> bool:
    terms, columns = right.shape
    is_shaped = 0 < rows <= MOST_ROWS and terms >= FEWEST_TERMS and columns >= FEWEST_COLUMNS
    types = (torch.bfloat16, torch.float16, torch.float32) if rows == 1 else (torch.bfloat16, torch.float16)
    return right.is_cuda and is_shaped and right.dtype in types and right.stride(0) == 1 and has_triton()


def _run(left: Tensor, rights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    from shardwise.kernels.triton_thin import fused_products

    with torch.cuda.device(left.device):
        return fused_products(left.contiguous(), rights, [each.contiguous() for each in biases])


thin_products = define(
    "thin_products(Tensor left, Tensor[] rights, Tensor[] biases) -> Tensor[]",
    _run,
    lambda left, rights, _: [left.new_empty(len(left), each.shape[1]) for each in rights],
)
