"""The products of a few rows with several matrices, as one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.library import define, has_triton

MOST_ROWS, FEWEST_TERMS = 16, 256
FEWEST_COLUMNS = 2048  # of all siblings. With fewer and several rows, cuBLAS fills the chip better


def suits(rows: int, right: Tensor) -> bool:
    if not (right.is_cuda and 0 < rows <= MOST_ROWS and len(right) >= FEWEST_TERMS and right.shape[1] > 1):
        return False
    has_kernel = right.dtype in (torch.bfloat16, torch.float16) or (
        right.dtype == torch.float32 and rows == 1
    )
    chip: Any = torch.cuda.get_device_properties(right.device)
    has_room = rows == 1 or chip.shared_memory_per_block_optin >= 2**17  # several rows take 120 KiB
    return has_kernel and has_room and right.stride(0) == 1 and has_triton()


def _run(left: Tensor, rights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    from shardwise.kernels.triton_thin import fused_products

    with torch.cuda.device(left.device):
        return fused_products(left.contiguous(), rights, [each.contiguous() for each in biases])


thin_products = define(
    "thin_products(Tensor left, Tensor[] rights, Tensor[] biases) -> Tensor[]",
    _run,
    lambda left, rights, _: [left.new_empty(len(left), each.shape[1]) for each in rights],
)
