"""Copies between the slices of a GPU."""

import math

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_by_kernel(source: Tensor, target: Tensor) -> None:
    """In words of up to 8 bytes. Both tensors have one shape and type, and lie on one device.

    `copy_` moves strided numbers one by one.
    """
    both = source, target
    if source.is_complex() or source.is_neg() or any(each.stride()[-1:] != (1,) for each in both):
        target.copy_(source)
        return
    counts = (one for each in both for one in (each.storage_offset(), each.shape[-1], *each.stride()[:-1]))
    word = _WORDS[math.gcd(8, source.itemsize * math.gcd(*counts), *(each.data_ptr() for each in both))]
    torch.bitwise_or(source.view(word), 0, out=target.view(word))
