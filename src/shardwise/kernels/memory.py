"""Tensors as plain memory."""

import math

import torch
from torch import Tensor

from shardwise.base import torch_compat

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flat(tensor: Tensor) -> Tensor:
    """The elements as a contiguous 1-D tensor, which is a view if the tensor is contiguous already."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))  # a lone element may have any stride


def as_bytes(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def host_bytes(tensor: Tensor) -> memoryview:
    """The tensor's bytes in the host's memory, for hashing."""
    return as_bytes(tensor).cpu().numpy().data


def have_same_bytes(one: Tensor, other: Tensor) -> bool:
    """For tensors of one shape and type. Whole words compare several times as fast as bytes."""
    both = as_bytes(one), as_bytes(other)
    counts = (count for part in both for count in (part.numel(), part.storage_offset(), part.data_ptr()))
    word = _WORDS[math.gcd(8, *counts)]
    return torch.equal(both[0].view(word), both[1].view(word))


def write_over(target: Tensor, contents: Tensor) -> None:
    """Copy into a tensor of the user's, whether or not it was made in inference mode."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(contents)


def unowned(tensor: Tensor) -> Tensor:
    """An alias of a CUDA graph's output that does not own its memory. The graph's pool keeps the memory mapped, and
    may give it to the pool's other graphs."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return tensor
    alias = torch_compat.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_by_kernel(source: Tensor, target: Tensor) -> None:
    """Copy between a GPU's slices in words of up to 8 bytes, where `copy_` would move strided elements one by one.

    Both tensors have the same shape, type and device.
    """
    both = source, target
    if source.is_complex() or source.is_neg() or any(tensor.stride()[-1:] != (1,) for tensor in both):
        target.copy_(source)
        return
    counts = (
        one for tensor in both for one in (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    )
    word = _WORDS[math.gcd(8, source.itemsize * math.gcd(*counts), *(tensor.data_ptr() for tensor in both))]
    torch.bitwise_or(source.view(word), 0, out=target.view(word))
