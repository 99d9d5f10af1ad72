"""The host memory in which offloaded shards wait."""

import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.cluster.memory import free_bytes
from shardwise.ir.graph import Shape

# Of the host's memory. Pinned pages cannot be swapped, so the system would end a process instead.
LEFT_FREE = 2**30
_NO_ROOM = "the host has no more memory to pin for what is offloaded; add devices, or train fewer weights"


class PinnedMemory:
    """PyTorch's allocator would round each tensor up to a power of two, and so waste up to half of the host."""

    def __init__(self) -> None:
        self._pinned: dict[int, np.ndarray] = {}  # by address
        self._spare = defaultdict[int, list[np.ndarray]](list)  # by size

    @property
    def is_used(self) -> bool:
        return bool(self._pinned)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._pinned

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        spare = self._spare[size := max(16, nbytes)]
        if not spare:
            if size + LEFT_FREE > (free_bytes(torch.device("cpu")) or math.inf):
                raise Error(_NO_ROOM)
            block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
            if int(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, size, 0)):
                raise Error(_NO_ROOM)
            spare.append(self._pinned.setdefault(block.ctypes.data, block))
        lent = (block := spare.pop())[:]
        weakref.finalize(lent, spare.append, block)
        return torch.from_numpy(lent)[:nbytes].view(dtype).view(shape)

    def moved(self, tensor: Tensor) -> Tensor:
        """A CPU's shards are in host memory already."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor) if tensor.is_cuda else tensor

    def release(self, is_closing: bool = False) -> None:
        """Unpin what no tensor uses, or everything. No copy may be under way."""
        spare = [blocks.pop().ctypes.data for blocks in self._spare.values() for _ in range(len(blocks))]
        for address in list(self._pinned) if is_closing else spare:
            if address in self._pinned:
                torch.cuda.cudart().cudaHostUnregister(address)
                del self._pinned[address]
