"""Routed transfers, in which a token travels only between its own device and those of its experts.

Between one host's GPUs, each reads the rows that it needs from the others' memory, so the host never learns the
routing. Other links must be told the sizes of their messages, for which the host waits.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.lowering.program import Transfer
from shardwise.runtime.transport import Channel
from shardwise.sharding.shards import view


class _Routed(Channel):
    """`owners` has the device of each token of the whole tensor, and `own` lists this device's tokens."""

    def __init__(self, transfer: Transfer, group: Any, torch_device: torch.device) -> None:
        assert transfer.routing
        self.transfer, self.routing, self.group, self.rank = transfer, transfer.routing, group, group.rank()
        whole, moves = (
            (transfer.source, transfer.sends) if transfer.sums else (transfer.result, transfer.receives)
        )
        self.tokens, self.width = math.prod(whole.shape[:-1]), whole.shape[-1]
        owners = torch.zeros(whole.shape[:-1], dtype=torch.int64, device="cpu")
        for move in moves:
            for piece in move.pieces:
                view(owners, (piece.source if transfer.sums else piece.target)[:-1]).fill_(
                    transfer.group.index(move.peer)
                )
        self.owners = owners.flatten().to(torch_device)
        self.own = (owners.flatten() == self.rank).nonzero()[:, 0].to(torch_device)
        self.bounds = torch.tensor(self.routing.bounds, device=torch_device)
        self.ids: Tensor | None = None
        self.results = list[Any]()

    def route(self, ids: Tensor) -> None:
        self.ids = ids

    def needs(self) -> Tensor:
        """For each token and each device, whether that has one of its experts. After a failure there are no ids."""
        ids, self.ids = self.ids, None
        if ids is None:
            return self.bounds.new_zeros((self.tokens, len(self.bounds) - 1), dtype=torch.bool)
        ids = ids.reshape(self.tokens, -1, 1).clamp(min=0)
        return ((ids >= self.bounds[:-1]) & (ids < self.bounds[1:])).any(1)


class PeerDispatch(_Routed):
    """Like `PeerAllReduce`, it holds up its stream until the peers have started."""

    def __init__(self, transfer: Transfer, group: Any, buffer: Tensor) -> None:
        super().__init__(transfer, group, buffer.device)
        self.buffer, self.memory = buffer, torch_compat.symmetric_memory().rendezvous(buffer, group)
        shape, dtype = (self.tokens, self.width), transfer.source.dtype
        self.parts = [self.memory.get_buffer(rank, shape, dtype) for rank in range(group.size())]
        self.is_owner = self.owners[:, None] == torch.arange(group.size(), device=buffer.device)

    def start(self, source: Tensor) -> None:
        from shardwise.kernels.triton_sum import sum_of_rows

        needs, result, sums = self.needs(), source.new_empty(self.transfer.result.shape), self.transfer.sums
        if sums:
            self.parts[self.rank].view(source.shape).copy_(source)
            tokens, wanted = self.own, needs
        else:
            self.parts[self.rank].index_copy_(0, self.own, source.reshape(-1, self.width))
            tokens, wanted = None, self.is_owner & (needs | self.is_owner)[:, self.rank, None]
        self.memory.barrier()
        sum_of_rows(self.parts, wanted, tokens, result.view(-1, self.width))
        self.memory.barrier()
        self.results.append(result)

    def wait(self) -> Tensor:
        return self.results.pop()


class Dispatch(_Routed):
    """Each sender says which rows follow, so a device whose program has failed leaves no other waiting."""

    def start(self, source: Tensor) -> None:
        needs, rows = self.needs(), source.reshape(-1, self.width)
        if self.transfer.sums:
            tokens = needs[:, self.rank].nonzero()[:, 0]
            peers, order = self.owners[tokens].sort(stable=True)
            tokens, rows = tokens[order], rows[tokens[order]]
        else:
            needs[:, self.rank] = True
            peers, tokens = needs[self.own].T.nonzero().unbind(1)
            rows, tokens = rows[tokens], self.own[tokens]
        counts = peers.bincount(minlength=self.group.size())
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=self.group)
        sizes, sent = (arriving.tolist(), counts.tolist()), (tokens, rows.view(torch.uint8))
        received = [own.new_empty((sum(sizes[0]), *own.shape[1:])) for own in sent]
        works = [
            dist.all_to_all_single(into, own, *sizes, group=self.group, async_op=True)
            for into, own in zip(received, sent, strict=True)
        ]
        self.results.append((works, received, sizes[0], sent))

    def wait(self) -> Tensor:
        (works, (tokens, rows), sizes, _), value = self.results.pop(), self.transfer.result
        for work in works:
            work.wait()
        rows, sums = rows.view(value.dtype), self.transfer.sums
        result = rows.new_zeros(
            (value.numel // self.width, self.width), dtype=torch.float32 if sums else None
        )
        tokens = torch.searchsorted(self.own, tokens) if sums else tokens
        # One sender's tokens all differ, so the order of each sum is that of the devices.
        for own, part in zip(tokens.split(sizes), rows.split(sizes), strict=True):
            result.index_add_(0, own, part.to(result.dtype))
        return result.to(value.dtype).view(value.shape)
