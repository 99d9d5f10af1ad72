"""Transfers between the CPU workers of one host.

A sender copies its source into its own buffer and posts a semaphore for each receiver.
The receiver reads what it lacks, and posts another to say that this part may be written again.
Semaphores order memory on every processor, which bare flags do not.
"""

import ctypes
import time
from collections import deque

import torch
from torch import Tensor

from shardwise.backends.memory_file import ALIGNMENT, MemoryFile
from shardwise.base import torch_compat
from shardwise.cluster.emulation import emulation
from shardwise.ir.graph import Value
from shardwise.kernels.summation import add_up
from shardwise.lowering.program import HIERARCHICAL, Event, Program, Transfer
from shardwise.runtime.semaphores import Semaphores, initialize, numbers
from shardwise.runtime.transport import Channel, Transport, assemble
from shardwise.sharding.shards import view

# A worker with cores of its own polls for this long before it sleeps: waking takes longer than most waits.
SECONDS_TO_POLL = 0.02
# Up to this many bytes, starting an op for each peer would take longer than the copying.
SMALL = 2**17


def file_size(count: int, buffer_bytes: int = 0) -> int:
    return 2 * count * count * ALIGNMENT + count * buffer_bytes


def buffers_of(program: Program) -> tuple[int, int]:
    """For each worker, the bytes before the program's buffer, and those of that buffer.

    Decoding programs whose buffers differ in size use different parts of the file, since they may run at once.
    """
    size = max(part.buffer_bytes for part in program.parts)
    return (1 << (size - 1).bit_length(),) * 2 if program.decodes and size else (0, size)


def _semaphores(file: MemoryFile, count: int) -> list[ctypes.Array[ctypes.c_char]]:
    memory, kind = file.bytes(0, file_size(count)), ctypes.c_char * ALIGNMENT
    return [kind.from_buffer(memory, offset) for offset in range(0, len(memory), ALIGNMENT)]


def make_file(count: int) -> MemoryFile:
    file = MemoryFile()
    file.grow(file_size(count))
    for semaphore in _semaphores(file, count):
        initialize(semaphore)
    return file


class SharedMemory(Transport):
    def __init__(self, file: MemoryFile, device: int, count: int, polls: bool) -> None:
        self.file, self.device, self.count = file, device, count
        semaphores, peers = _semaphores(file, count), range(count)
        patience = SECONDS_TO_POLL if polls else 0.0
        # Each peer reads in the order of writing, so counting is enough to know which parts it has left.
        self.written_for = Semaphores([semaphores[2 * (device * count + peer)] for peer in peers])
        self.read_by = Semaphores([semaphores[2 * (device * count + peer) + 1] for peer in peers], patience)
        self.written_by = Semaphores([semaphores[2 * (peer * count + device)] for peer in peers], patience)
        self.read_from = Semaphores([semaphores[2 * (peer * count + device) + 1] for peer in peers])
        self.lent: list[_Channel] = []  # the channels whose parts of the buffer peers may still be reading
        self.unread = [deque["_Channel"]() for _ in peers]
        self.staging = torch.empty(SMALL, dtype=torch.uint8)
        self.emulation, self.link_is_free = emulation(), 0.0

    def channels(self, program: Program) -> list[Channel]:
        return [self.channel(program, *start) for start in program.starts]

    def channel(self, program: Program, event: Event, transfer: Transfer) -> Channel:
        return _Channel(self, program, event, transfer)

    def finish(self) -> None:
        """The next program may lay out its buffers differently, so it must find all of them read."""
        while self.lent:
            self.await_readers(self.lent.pop())

    def await_readers(self, channel: "_Channel") -> None:
        self.read_by.take(channel.receivers, channel.places)

    def arrival(self, size: int) -> float:
        """When the emulated link will have carried this many more bytes."""
        self.link_is_free = max(self.link_is_free, time.monotonic()) + size / self.emulation.bandwidth
        return self.link_is_free


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


class _Channel(Channel):
    def __init__(self, transport: SharedMemory, program: Program, event: Event, transfer: Transfer) -> None:
        self.transport, self.transfer, device = transport, transfer, transport.device
        (before, stride), source = (
            buffers_of(program) if program.decodes else (0, program.buffer_bytes),
            transfer.source,
        )
        start = file_size(transport.count, before) + event.offset + ALIGNMENT
        self.low, self.high = event.offset, event.offset + ALIGNMENT + source.nbytes
        self.outbox = transport.file.tensor(start + device * stride, source)
        self.inboxes = {
            move.peer: transport.file.tensor(start + move.peer * stride, Value(move.shape, source.dtype))
            for move in transfer.receives
        }
        self.arrivals = {
            peer: transport.file.tensor(start + peer * stride - ALIGNMENT, Value((), torch.float64))
            for peer in (transfer.group if transport.emulation.bandwidth else ())
        }
        sends = [move for move in transfer.sends if move.peer != device]
        self.receivers = numbers(dict.fromkeys(move.peer for move in sends))
        self.places = numbers(self.receivers)  # how many messages each receiver had been sent, with this one
        self.senders = numbers(peer for peer in self.inboxes if peer != device)
        self.receipts, self.queues = numbers(self.senders), [transport.unread[peer] for peer in self.senders]
        is_small = bool(sends) and source.nbytes <= SMALL
        self.sends_all = is_small or any(move.numel == source.numel for move in sends)
        self.sent_bytes = sum(move.numel for move in sends) * source.dtype.itemsize
        self.boxes = [piece.source for move in sends for piece in move.pieces]
        self.has_result = not transfer.is_send or device == transfer.group[1]
        self.source: Tensor | None = None
        self.result: Tensor | None = None
        self.parts = [*self.inboxes.values()] if transfer.kind == "all_reduce" else []
        self.stack: Tensor | None = None
        self.copies: tuple[Tensor, list[Tensor], list[Tensor]] | None = None
        receives, result = transfer.receives, transfer.result
        if not is_small or len(receives) <= 2 or transfer.kind == HIERARCHICAL:
            return
        peers, size = [move.peer for move in receives], source.dtype.itemsize
        # Among several hosts, peers are numbered within their island, which may space them unevenly.
        is_even = peers == list(range(peers[0], peers[-1] + 1, peers[1] - peers[0]))
        if transfer.sums and is_even and source.dtype.is_floating_point and len(receives[0].pieces) == 1:
            span = Value(((peers[-1] - peers[0]) * stride // size + source.numel,), source.dtype)
            memory = transport.file.tensor(start + peers[0] * stride, span)
            part = view(memory[: source.numel].view(source.shape), receives[0].pieces[0].source)
            steps = (peers[1] - peers[0]) * stride // size, *part.stride()
            self.stack = memory.as_strided((len(peers), *part.shape), steps, part.storage_offset())
        elif not transfer.sums and result.nbytes <= SMALL:
            whole = transport.staging[: result.nbytes].view(result.dtype).view(result.shape)
            pieces = [(self.inboxes[move.peer], piece) for move in receives for piece in move.pieces]
            targets = [view(whole, piece.target) for _, piece in pieces]
            self.copies = whole, targets, [view(inbox, piece.source) for inbox, piece in pieces]

    def start(self, source: Tensor) -> None:
        transport, self.source = self.transport, source if self.has_result else None
        for queue in self.queues:
            queue.append(self)
        if not self.receivers:
            return
        for other in [lent for lent in transport.lent if lent.low < self.high and self.low < lent.high]:
            transport.await_readers(other)
            transport.lent.remove(other)
        if self.sends_all:
            self.outbox.copy_(source)
        else:
            for box in self.boxes:
                view(self.outbox, box).copy_(view(source, box))
        if self.arrivals:
            self.arrivals[transport.device].fill_(transport.arrival(self.sent_bytes))
        transport.written_for.post(self.receivers, self.places)
        transport.lent.append(self)
        if not transport.emulation.overlap:
            _sleep_until(transport.link_is_free)

    def wait(self) -> Tensor | None:
        if self.result is None and self.has_result:
            self.receive()
        result, self.result = self.result, None
        return result

    def receive(self) -> None:
        """Earlier messages from the same senders must be read first. Their channels keep them until `wait`."""
        transport, value = self.transport, self.transfer.result
        for queue in self.queues:
            while queue[0] is not self:
                queue[0].receive()
        for queue in self.queues:
            queue.popleft()
        result = self.result = torch.empty(value.shape, dtype=value.dtype)
        transport.written_by.take(self.senders)
        for peer in self.senders if self.arrivals else ():
            _sleep_until(float(self.arrivals[peer]))
        if self.stack is not None:
            torch.sum(self.stack, 0, out=result.view(self.stack.shape[1:]))
        elif self.copies:
            torch_compat.foreach_copy_(*self.copies[1:])
            result.copy_(self.copies[0])
        elif self.parts:
            add_up(self.parts, result)
        else:
            local = {} if self.source is None else {transport.device: self.source}
            assemble(self.transfer, {**self.inboxes, **local}, result)
        self.source = None
        transport.read_from.post(self.senders, self.receipts)
