"""Small all-reduces between one host's GPUs, in which each reads the others' memory. Decoding has two in each layer.

Every GPU adds in the same order, so all get the same bits. Unlike NCCL's, the kernel holds up its stream until the
peers have started theirs. That cannot deadlock, because all devices start their transfers in one order.
"""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.lowering.program import Transfer
from shardwise.runtime.routes import NO_PEER_TO_PEER
from shardwise.runtime.transport import Channel

MOST_READ = 2**20  # the bytes that a GPU reads of all peers together. Beyond that NCCL's rings move fewer
ALIGNMENT = 16
SHARED_GPUS = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"  # PyTorch's switch, for tests on one GPU


def suits(transfer: Transfer) -> bool:
    size = transfer.source.nbytes
    fits = 0 < size * len(transfer.group) <= MOST_READ and not size % ALIGNMENT
    return fits and transfer.source.dtype in (torch.bfloat16, torch.float32)


def open_peer_memory(group: Any, gpu: torch.device, size: int) -> Tensor | None:
    """The group's buffer, or None if any of its GPUs cannot use one. All of them call this together."""

    def is_true_of_all(verdict: bool) -> bool:
        dist.all_reduce(flag := torch.tensor([int(verdict)], device=gpu), dist.ReduceOp.MIN, group)
        return bool(flag)

    indices = torch.zeros(group.size(), dtype=torch.int64, device=gpu)
    indices[group.rank()] = gpu.index
    dist.all_reduce(indices, group=group)
    peers = [index for rank, index in enumerate(indices.tolist()) if rank != group.rank()]
    buffer, is_right = None, False
    is_wanted = os.environ.get("SHARDWISE_PEER_MEMORY") != "0" and os.environ.get(NO_PEER_TO_PEER, "0") == "0"
    if is_wanted and all(
        os.environ.get(SHARED_GPUS)
        if peer == gpu.index
        else torch.cuda.can_device_access_peer(gpu.index, peer)
        for peer in peers
    ):
        with contextlib.suppress(RuntimeError):
            buffer = torch_compat.symmetric_memory().empty(size, dtype=torch.uint8, device=gpu)
    if not is_true_of_all(buffer is not None):
        return None
    try:
        torch_compat.symmetric_memory().rendezvous(buffer, group)
    except RuntimeError:
        buffer = None
    if is_true_of_all(buffer is not None) and buffer is not None:
        numbers, trial = torch.arange(4096.0, dtype=torch.float32, device=gpu), PeerAllReduce(buffer, group)
        with contextlib.suppress(RuntimeError):
            trial.start(numbers + group.rank())
            is_right = torch.equal(trial.wait(), numbers * group.size() + sum(range(group.size())))
    return buffer if is_true_of_all(is_right) else None


class PeerAllReduce(Channel):
    def __init__(self, buffer: Tensor, group: Any) -> None:
        self.buffer, self.name, self.results = buffer, group.group_name, list[Tensor]()

    def start(self, source: Tensor) -> None:
        shared = self.buffer[: source.nbytes].view(source.dtype).view(source.shape)
        self.results.append(torch.ops.symm_mem.one_shot_all_reduce(shared.copy_(source), "sum", self.name))

    def wait(self) -> Tensor:
        return self.results.pop()
