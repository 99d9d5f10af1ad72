"""A tensor that does not keep its memory from the allocator."""

import torch
from torch import Tensor


def unowned(tensor: Tensor) -> Tensor:
    """For a CUDA graph's output: its pool keeps the memory mapped, and may give it to the pool's other graphs."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return tensor
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
