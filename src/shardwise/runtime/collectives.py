"""Transfers through `torch.distributed`. NCCL runs them on streams of its own."""

import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.backends import backend_for
from shardwise.backends.backend import Ballot
from shardwise.distributed.world import NO_LIMIT
from shardwise.ir.graph import IN_FIXED_ORDER
from shardwise.kernels.memory import as_bytes
from shardwise.kernels.summation import add_up
from shardwise.kernels.support import has_triton
from shardwise.lowering.program import Event, Move, Program, Transfer
from shardwise.runtime import peer_memory
from shardwise.runtime.dispatch import Dispatch, PeerDispatch
from shardwise.runtime.transport import Channel, Transport
from shardwise.sharding.shards import Box, view

_SUMMABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)
TRIED_DISTANCE = 7  # covers every pair in a host of eight GPUs
# torch 2.13 gave these their new names.
_all_gather = vars(dist).get("all_gather_single") or dist.all_gather_into_tensor
_reduce_scatter = vars(dist).get("reduce_scatter_single") or dist.reduce_scatter_tensor


class Collectives(Transport):
    """The default group has all devices. It carries the sends that have no group of their own."""

    def __init__(self, store: Any, device: int, count: int, torch_device: torch.device) -> None:
        backend = backend_for(torch_device)
        library, options = backend.collective_library, backend.process_group_options()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*_timeout was specified")
            dist.init_process_group(
                library, store=store, rank=device, world_size=count, timeout=NO_LIMIT, pg_options=options
            )
        self.store, self.device, self.count, self.torch_device = store, device, count, torch_device
        self.neighbours: Collection[int] = ()  # the GPUs of this host
        self.peer_memory: dict[tuple[int, ...], Tensor | None] = {}
        self.groups: dict[tuple[int, ...], Any] = {}
        self.ballots = Counter[tuple[int, ...]]()  # for each set of voters, how many ballots it has held

    def launch_trial(self) -> Callable[[], None]:
        """Exchange numbers with the nearest devices. The function that it returns waits, and checks them."""
        steps = range(-TRIED_DISTANCE, TRIED_DISTANCE + 1)
        peers = sorted({(self.device + step) % self.count for step in steps} - {self.device})
        numbers = torch.arange(2**18, device=self.torch_device)
        sent, received = numbers + self.device, {peer: torch.zeros_like(numbers) for peer in peers}
        sends = [dist.P2POp(dist.isend, sent, peer) for peer in peers]
        works = dist.batch_isend_irecv(
            [*sends, *(dist.P2POp(dist.irecv, received[peer], peer) for peer in peers)]
        )

        def finish() -> None:
            for work in works:
                work.wait()
            if not all(torch.equal(received[peer], numbers + peer) for peer in peers):
                raise ValueError("wrong numbers arrived")

        return finish

    def channels(self, program: Program) -> list[Channel]:
        self.connect(program.communicators)
        return [self.channel(program, *start) for start in program.starts]

    def ballot(self, program: Program) -> Ballot:
        voters = tuple(sorted({device for group in program.groups for device in group}))

        def lowest(vote: int) -> int:
            self.ballots[voters] += 1
            name = f"ballot {self.ballots[voters]} of {zlib.crc32(repr(voters).encode())}"
            self.store.set(f"{name}/{self.device}", str(vote))
            return min(int(self.store.get(f"{name}/{voter}")) for voter in voters)

        return lowest if self.device in voters else super().ballot(program)

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Create the process groups that are still missing. All devices must list them in the same order."""
        for ranks in groups:
            if ranks not in self.groups:
                self.groups[ranks] = dist.new_group(sorted(ranks), timeout=NO_LIMIT)
                if self.device in ranks:
                    dist.all_reduce(torch.zeros(1, device=self.torch_device), group=self.groups[ranks])

    def finish(self) -> None:
        pass

    def channel(self, program: Program, event: Event, transfer: Transfer) -> Channel:
        if transfer.is_send:
            return _Send(transfer, self.groups.get(transfer.group), self.torch_device)
        group = self.groups[transfer.group]
        if transfer.routing and (whole := transfer.source if transfer.sums else transfer.result).numel:
            if not set(transfer.group) <= set(self.neighbours):
                return Dispatch(transfer, group, self.torch_device)
            shared = (
                self._peer_buffer(transfer.group, whole.nbytes)
                if has_triton(self.torch_device, transfer.source.dtype)
                else None
            )
            # Without peer memory all tokens travel, so that the host need not wait.
            if shared is not None:
                return PeerDispatch(transfer, group, shared)
        # NCCL and gloo sum in an order that changes with their algorithm and their settings.
        adds = program.numerics not in IN_FIXED_ORDER and transfer.source.dtype in _SUMMABLE
        if adds and transfer.kind == "all_reduce":
            is_small = program.decodes and peer_memory.suits(transfer)
            buffer = self._peer_buffer(transfer.group, peer_memory.MOST_READ // 2) if is_small else None
            return _AllReduce(group) if buffer is None else peer_memory.PeerAllReduce(buffer, group)
        return _Exchange(transfer, group, adds)

    def _peer_buffer(self, ranks: tuple[int, ...], size: int) -> Tensor | None:
        """A larger one replaces the group's earlier one, which its channels keep."""
        known = self.peer_memory.get(ranks)
        is_missing = ranks not in self.peer_memory or (known is not None and known.nbytes < size)
        if is_missing and set(ranks) <= set(self.neighbours):
            size = max(peer_memory.MOST_READ // 2, 1 << (size - 1).bit_length())
            self.peer_memory[ranks] = peer_memory.open_peer_memory(
                self.groups[ranks], self.torch_device, size
            )
        return self.peer_memory.get(ranks)


class _Send(Channel):
    """A send between neighbours is a broadcast in a group for that direction, which gives it a stream of its own.

    Other sends use the default group. The proof against deadlock holds even if all transfers share one stream.
    """

    def __init__(self, transfer: Transfer, group: Any, torch_device: torch.device) -> None:
        self.transfer, self.group, self.torch_device = transfer, group, torch_device
        self.under_way: list[tuple[Any, Tensor]] = []

    def start(self, source: Tensor | None) -> None:
        value, (sender, receiver), works = self.transfer.result, self.transfer.group, []
        if source is None:
            tensor = torch.empty(value.shape, dtype=value.dtype, device=self.torch_device)
        else:
            tensor = source.resolve_conj().resolve_neg().contiguous()
        if value.numel and self.group:
            works = [dist.broadcast(as_bytes(tensor), sender, self.group, async_op=True)]
        elif value.numel:  # a lone `isend` would make a communicator for the pair
            function, peer = (dist.irecv, sender) if source is None else (dist.isend, receiver)
            works = dist.batch_isend_irecv([dist.P2POp(function, as_bytes(tensor), peer)])
        self.under_way.append((works, tensor))

    def wait(self) -> Tensor | None:
        works, tensor = self.under_way.pop()
        for work in works:
            work.wait()
        return None if self.transfer.sends else tensor


class _AllReduce(Channel):
    def __init__(self, group: Any) -> None:
        self.group = group
        self.under_way: list[tuple[Any, Tensor]] = []

    def start(self, source: Tensor) -> None:
        result = source.clone(memory_format=torch.contiguous_format)
        self.under_way.append((dist.all_reduce(result, group=self.group, async_op=True), result))

    def wait(self) -> Tensor:
        work, result = self.under_way.pop()
        work.wait()
        return result


class _Exchange(Channel):
    """Pieces travel packed by peer. Equal parts use the library's own collective; others go peer to peer."""

    def __init__(self, transfer: Transfer, group: Any, library_adds: bool) -> None:
        self.transfer, self.group = transfer, group
        self.sent_bytes = _sizes(transfer.sends, transfer)
        self.received_bytes = _sizes(transfer.receives, transfer)
        self.gathers = transfer.kind == "all_gather" and transfer.is_regular
        self.scatters = library_adds and transfer.kind == "reduce_scatter" and transfer.is_regular
        sends = transfer.sends[:1] if self.gathers else transfer.sends
        receives = transfer.receives[:1] if self.scatters else transfer.receives
        self.send_boxes = [piece.source for move in sends for piece in move.pieces]
        self.receive_boxes = [piece.target for move in receives for piece in move.pieces]
        self.packed_size = sum(move.numel for move in sends)
        self.arriving_size = sum(move.numel for move in receives)
        self.is_packed = _lie_in_order(transfer.source.shape, self.send_boxes)
        self.arrives_in_place = _lie_in_order(transfer.result.shape, self.receive_boxes)
        self.under_way: list[tuple[Any, Tensor, Tensor]] = []

    def start(self, source: Tensor) -> None:
        packed = source.contiguous().view(-1) if self.is_packed else source.new_empty(self.packed_size)
        for part, flat in () if self.is_packed else _paired(source, self.send_boxes, packed):
            flat.copy_(part)
        arriving = source.new_empty(self.arriving_size)
        options = {"group": self.group, "async_op": True}
        if self.scatters:
            work = _reduce_scatter(arriving, packed, **options)
        elif self.gathers:
            work = _all_gather(as_bytes(arriving), as_bytes(packed), **options)
        else:
            sizes = self.received_bytes, self.sent_bytes
            work = dist.all_to_all_single(as_bytes(arriving), as_bytes(packed), *sizes, **options)
        self.under_way.append((work, packed, arriving))

    def wait(self) -> Tensor:
        work, _, arriving = self.under_way.pop()
        work.wait()
        shape, boxes = self.transfer.result.shape, self.receive_boxes
        if self.arrives_in_place:
            return arriving.view(shape)
        if self.transfer.sums and boxes and not self.scatters:
            parts = arriving.view(len(self.transfer.group), -1).unbind()
            arriving, boxes = torch.empty_like(parts[0]), boxes[: len(boxes) // len(parts)]
            add_up(parts, arriving)
        result = arriving.new_empty(shape)
        for part, flat in _paired(result, boxes, arriving):
            part.copy_(flat)
        return result


def _sizes(moves: Sequence[Move], transfer: Transfer) -> list[int]:
    """The bytes that these moves carry to or from each device of the group."""
    sizes = {move.peer: move.numel * transfer.source.dtype.itemsize for move in moves}
    return [sizes.get(peer, 0) for peer in transfer.group]


def _paired(tensor: Tensor, boxes: Sequence[Box], packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each box's elements in the tensor, and their place in the packed buffer."""
    offset = 0
    for box in boxes:
        part = view(tensor, box)
        yield part, packed[offset : offset + part.numel()].view(part.shape)
        offset += part.numel()


def _lie_in_order(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Whether a dense tensor is its own packed form."""
    tensor, offset = torch.empty(shape, device="meta"), 0
    for box in boxes:
        part = view(tensor, box)
        if not part.is_contiguous() or part.storage_offset() != offset:
            return False
        offset += part.numel()
    return offset == tensor.numel()
