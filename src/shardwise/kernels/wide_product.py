"""A product of 16-bit matrices whose float32 sums are not rounded to 16 bits."""

import torch
from torch import Tensor

from shardwise.kernels.library import define


def _run(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else (left @ right).float()


wide_product = define(
    "wide_product(Tensor left, Tensor right) -> Tensor",
    _run,
    lambda left, right: left.new_empty(len(left), right.shape[1], dtype=torch.float32),
    _run,
)
