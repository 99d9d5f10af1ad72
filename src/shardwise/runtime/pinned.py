"""The host memory in which offloaded shards wait, and their trips to the GPU for an optimizer's step."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, MutableMapping

import numpy as np
import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.cluster.memory import free_bytes
from shardwise.kernels.fetch import MOST_STAGED, copy_streams

# Of the host's memory. Pinned pages cannot be swapped, so the system would end a process instead.
LEFT_FREE = 2**30
_NO_ROOM = "the host has no more memory to pin for what is offloaded; add devices, or train fewer weights"


class PinnedMemory:
    """PyTorch's allocator would round each tensor up to a power of two, and so waste up to half of the host."""

    def __init__(self) -> None:
        self._pinned: dict[int, np.ndarray] = {}  # by address
        self._spare = defaultdict[int, list[np.ndarray]](list)  # by size
        self._staged = deque[tuple[torch.cuda.Event, list[Tensor]]]()

    @property
    def is_used(self) -> bool:
        return bool(self._pinned)

    def empty_like(self, tensor: Tensor) -> Tensor:
        spare = self._spare[size := max(16, tensor.nbytes)]
        if not spare:
            if size + LEFT_FREE > (free_bytes(torch.device("cpu")) or math.inf):
                raise Error(_NO_ROOM)
            block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
            if int(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, size, 0)):
                raise Error(_NO_ROOM)
            spare.append(self._pinned.setdefault(block.ctypes.data, block))
        lent = (block := spare.pop())[:]
        weakref.finalize(lent, spare.append, block)
        return torch.from_numpy(lent)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def moved(self, tensor: Tensor) -> Tensor:
        """A CPU's shards are in host memory already."""
        return self.empty_like(tensor).copy_(tensor) if tensor.is_cuda else tensor

    def release(self, is_closing: bool = False) -> None:
        """Unpin what no tensor uses, or everything. No copy may be under way."""
        spare = [blocks.pop().ctypes.data for blocks in self._spare.values() for _ in range(len(blocks))]
        for address in list(self._pinned) if is_closing else spare:
            if address in self._pinned:
                torch.cuda.cudart().cudaHostUnregister(address)
                del self._pinned[address]

    @contextlib.contextmanager
    def staged(
        self,
        gpu: torch.device,
        buffers: MutableMapping[str, Tensor],
        used: Collection[str],
        written: Collection[str],
        leaving: Collection[str],
    ) -> Iterator[None]:
        """Within the block, the `used` buffers are on the GPU. After it they go back, and the `leaving` go too.

        The block's kernels overlap with the copies for earlier and later blocks, until `finish`.
        """
        homes = {name: buffers[name] for name in used if name in buffers and buffers[name].is_cpu}
        if not (homes or leaving):
            yield
            return
        computing, (inward, outward) = torch.cuda.current_stream(gpu), copy_streams(gpu)
        self.finish(MOST_STAGED - 1)
        copies = {name: torch.empty_like(home, device=gpu) for name, home in homes.items()}
        inward.wait_stream(computing)
        with torch.cuda.stream(inward):
            for name, copy in copies.items():
                buffers[name] = copy.copy_(homes[name], non_blocking=True)
        computing.wait_stream(inward)
        try:
            yield
        finally:
            outward.wait_stream(computing)
            with torch.cuda.stream(outward):
                for name in (name for name in dict.fromkeys((*homes, *leaving)) if name in buffers):
                    copies[name] = buffers[name]
                    buffers[name] = homes[name] if name in homes else self.empty_like(copies[name])
                    if name in written or name not in homes:
                        buffers[name].copy_(copies[name], non_blocking=True)
            self._staged.append((outward.record_event(), list(copies.values())))

    def finish(self, most_left: int = 0) -> None:
        """Wait for the earliest copies back to the host, and free their memory on the GPU."""
        while len(self._staged) > most_left:
            self._staged.popleft()[0].synchronize()
