"""Transfers between the CPU workers of one host.

A sender copies its source into its part of the transfer's slot and posts a semaphore for each receiver.
The receiver reads what it lacks, and posts another to say that the slot may be written again.
Semaphores order memory on every processor, which bare flags do not.
"""

import ctypes
import os
import time

import torch
from torch import Tensor

from shardwise.graph.ir import Value
from shardwise.kernels.summation import add_up
from shardwise.lowering.program import Program, Transfer
from shardwise.runtime.memory_file import ALIGNMENT, MemoryFile, aligned
from shardwise.runtime.transport import Channel, assemble
from shardwise.sharding.shards import view

# A worker with cores of its own polls for this long before it sleeps: waking takes longer than most waits.
SECONDS_TO_POLL = 0.02
LARGEST_STACKED_SUM = 2**17
_LIBC = ctypes.CDLL(None)


def file_size(count: int, slots: int = 0, slot_bytes: int = 0) -> int:
    return 2 * count * count * ALIGNMENT + slots * count * aligned(slot_bytes)


def _semaphores(file: MemoryFile, count: int) -> list[ctypes.Array[ctypes.c_char]]:
    memory, kind = file.bytes(0, file_size(count)), ctypes.c_char * ALIGNMENT
    return [kind.from_buffer(memory, offset) for offset in range(0, len(memory), ALIGNMENT)]


def make_file(count: int) -> MemoryFile:
    file = MemoryFile()
    file.grow(file_size(count))
    for semaphore in _semaphores(file, count):
        if _LIBC.sem_init(semaphore, 1, 0):
            raise OSError("cannot make a semaphore in shared memory")
    return file


class SharedMemory:
    def __init__(self, file: MemoryFile, device: int, count: int, polls: bool) -> None:
        self.file, self.device, self.count = file, device, count
        self.patience = SECONDS_TO_POLL if polls else 0.0
        semaphores, peers = _semaphores(file, count), range(count)
        self.written_for = [semaphores[2 * (device * count + peer)] for peer in peers]
        self.read_by = [semaphores[2 * (device * count + peer) + 1] for peer in peers]
        self.written_by = [semaphores[2 * (peer * count + device)] for peer in peers]
        self.read_from = [semaphores[2 * (peer * count + device) + 1] for peer in peers]
        # Each peer reads in the order of writing, so counting is enough to know which slots it has left.
        self.written, self.read = [0] * count, [0] * count
        self.last_use: dict[int, list[int]] = {}

    def channels(self, program: Program) -> list[Channel]:
        return [_Channel(self, program, transfer) for transfer in program.transfers]

    def finish(self) -> None:
        """The next program may lay out its slots differently, so it must find all of them read."""
        for slot in self.last_use:
            self.await_readers(slot)

    def acquire(self, semaphore: ctypes.Array[ctypes.c_char]) -> None:
        if not _LIBC.sem_trywait(semaphore):
            return
        deadline = time.monotonic() + self.patience
        while time.monotonic() < deadline:
            for _ in range(200):
                if not _LIBC.sem_trywait(semaphore):
                    return
            os.sched_yield()
        while _LIBC.sem_wait(semaphore):  # it fails only when a signal interrupts it
            pass

    def await_readers(self, slot: int) -> None:
        for peer, needed in enumerate(self.last_use.get(slot, ())):
            while self.read[peer] < needed:
                self.acquire(self.read_by[peer])
                self.read[peer] += 1


class _Channel:
    def __init__(self, transport: SharedMemory, program: Program, transfer: Transfer) -> None:
        self.transport, self.transfer, device = transport, transfer, transport.device
        stride, source = aligned(program.slot_bytes), transfer.source
        start = file_size(transport.count, transfer.slot, stride)
        self.outbox = transport.file.tensor(start + device * stride, source)
        self.inboxes = {
            move.peer: transport.file.tensor(start + move.peer * stride, Value(move.shape, source.dtype))
            for move in transfer.receives
        }
        sends = [move for move in transfer.sends if move.peer != device]
        self.receivers = [move.peer for move in sends]
        self.senders = [peer for peer in self.inboxes if peer != device]
        self.sends_all = any(move.numel == source.numel for move in sends)
        self.boxes = [piece.source for move in sends for piece in move.pieces]
        self.parts = [*self.inboxes.values()] if transfer.kind == "all_reduce" else []
        self.stack: Tensor | None = None
        if len(self.parts) > 2 and source.dtype.is_floating_point and source.nbytes <= LARGEST_STACKED_SUM:
            first, second, last = (start + transfer.group[index] * stride for index in (0, 1, -1))
            size = source.dtype.itemsize
            span = transport.file.tensor(first, Value(((last - first) // size + source.numel,), source.dtype))
            self.stack = span.as_strided(
                (len(self.parts), *source.shape), ((second - first) // size, *self.outbox.stride())
            )

    def start(self, source: Tensor) -> None:
        transport = self.transport
        transport.await_readers(self.transfer.slot)
        if self.sends_all:
            self.outbox.copy_(source)
        else:
            for box in self.boxes:
                view(self.outbox, box).copy_(view(source, box))
        for peer in self.receivers:
            _LIBC.sem_post(transport.written_for[peer])
            transport.written[peer] += 1
        transport.last_use[self.transfer.slot] = transport.written.copy()

    def wait(self, source: Tensor) -> Tensor:
        transport, value = self.transport, self.transfer.result
        result = torch.empty(value.shape, dtype=value.dtype)
        for peer in self.senders:
            transport.acquire(transport.written_by[peer])
        if self.stack is not None:
            torch.sum(self.stack, 0, out=result)
        elif self.parts:
            add_up(self.parts, result)
        else:
            assemble(self.transfer, {**self.inboxes, transport.device: source}, result)
        for peer in self.senders:
            _LIBC.sem_post(transport.read_from[peer])
        return result
