"""Read parts of the tensors in a safetensors file, straight into tensors on any device.

The `safetensors` package reads a whole tensor for every slice, or maps the file, whose pages then count as the
process's memory. So it only checks the header here, and each device reads the bytes of its own shard.
"""

import contextlib
import ctypes
import json
import math
import mmap
import os
import re
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from shardwise.backends import backend_for
from shardwise.base.errors import Error, describe
from shardwise.ir.graph import Shape, Value

Indices = Sequence[np.ndarray]  # for each dimension, the wanted indices in rising order

# A block that needs a buffer is small on a CPU, whose memory may be capped. Other blocks are read in place.
BLOCK_BYTES, BUFFERED_CPU_BLOCK_BYTES = 2**24, 2**21
# A disk needs several requests under way, and one thread copies from the file cache slower than PCIe takes it.
READ_THREADS = 8
# Gaps that recur at shorter distances are read too, since a system call for each range would take longer.
SHORTEST_STRIDE_BYTES = 256
# Threads that all make short reads would spend their time handing Python's lock to each other.
_SHORT_READS = threading.Lock()
_MOST_LONG_READS = 64  # in one block


class File:
    """A file that the caller holds open, so that it can still be read after it was deleted or replaced."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.path, self._held, self._stamp = path, f"/proc/{os.getpid()}/fd/{descriptor}", _stamp(descriptor)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the file, in any process of this host. A write during the block is an error too."""
        changed = Error(f"{self.path} has changed since it was opened; load it again")
        descriptor = os.open(self.locate(), os.O_RDONLY)
        try:
            yield descriptor
            if _stamp(descriptor) != self._stamp:
                raise changed
        except EOFError:
            raise changed from None
        finally:
            os.close(descriptor)

    @cached_property
    def identity(self) -> str:
        """Equal on hosts that share the file, or have it from the Hub, whose cache names it by its contents' hash."""
        name = os.path.basename(os.path.realpath(self.path))
        return name if re.fullmatch("[0-9a-f]{64}", name) else str(self._stamp)

    def locate(self) -> str:
        for path in (self.path, self._held):
            with contextlib.suppress(OSError):
                if _stamp(path) == self._stamp:
                    return path
        raise Error(f"{self.path} has changed since it was opened; load it again")


def _map_privately(descriptor: int, start: int, length: int) -> Any:
    """Python's own `mmap` keeps a descriptor open for each mapping, and a model has more weights than a process may."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(
        None, ctypes.c_size_t(length), protection, mmap.MAP_PRIVATE, descriptor, ctypes.c_long(start)
    )
    if address == ctypes.c_void_p(-1).value:
        raise Error(f"cannot map the checkpoint into memory ({os.strerror(ctypes.get_errno())})")
    memory = (ctypes.c_char * length).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(length)).atexit = False
    return memory


def _stamp(file: str | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


class HeaderEntry(NamedTuple):
    """`kind` is the format's name for the type, such as "BF16". `offset` counts from the file's start."""

    shape: Shape
    kind: str
    offset: int
    nbytes: int


def read_header(file: File) -> dict[str, HeaderEntry]:
    """Raises `OSError` or `SafetensorError` if the file is damaged."""
    with safe_open(file.locate(), "pt", backend="pread") as checked, file.opened() as descriptor:
        length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = json.loads(os.pread(descriptor, length, 8))
        return {
            key: HeaderEntry(
                tuple(header[key]["shape"]), header[key]["dtype"], 8 + length + start, stop - start
            )
            for key in checked.keys()  # noqa: SIM118
            for start, stop in [header[key]["data_offsets"]]
        }


@dataclass(frozen=True)
class FileTensor:
    """A dense tensor that lies in `file` from `offset` on."""

    file: File
    offset: int
    value: Value

    def mapped(self) -> Tensor:
        """The tensor in memory that the system fills from the file when it is read. Writes do not reach the file."""
        value = self.value
        if not value.numel or self.offset % value.dtype.itemsize:
            read_blocks(
                self.blocks(
                    [np.arange(size) for size in value.shape],
                    out := torch.empty(value.shape, dtype=value.dtype),
                )
            )
            return out
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.opened() as descriptor:
            memory = _map_privately(descriptor, start, self.offset - start + value.nbytes)
        return torch.frombuffer(memory, dtype=value.dtype, offset=self.offset - start).view(value.shape)

    def checksum(self) -> int:
        total, stop = 0, self.offset + self.value.nbytes
        with self.file.opened() as descriptor:
            for start in range(self.offset, stop, BUFFERED_CPU_BLOCK_BYTES):
                data = os.pread(descriptor, min(BUFFERED_CPU_BLOCK_BYTES, stop - start), start)
                total = zlib.crc32(data, total)
        return total

    def blocks(self, indices: Indices, out: Tensor) -> Iterator["Block"]:
        """The reads that fill `out` with the elements at these indices."""
        if not out.numel():
            return
        covering = self._without_short_gaps(indices)
        size = math.prod(map(len, covering)) * self.value.dtype.itemsize
        is_exact = all(len(read) == len(wanted) for read, wanted in zip(covering, indices, strict=True))
        in_place = is_exact and out.is_cpu and out.dtype == self.value.dtype and out.is_contiguous()
        limit = BUFFERED_CPU_BLOCK_BYTES if out.is_cpu and not in_place else BLOCK_BYTES
        dim = next((dim for dim, length in enumerate(out.shape) if length > 1), None)
        if size <= limit or dim is None:
            yield Block(self, covering, indices, out, in_place)
            return
        step = max(1, out.shape[dim] * limit // size)
        for start in range(0, out.shape[dim], step):
            part = indices[dim][start : start + step]
            yield from self.blocks(
                [*indices[:dim], part, *indices[dim + 1 :]], out.narrow(dim, start, len(part))
            )

    def _without_short_gaps(self, indices: Indices) -> Indices:
        """The indices to read, which include the wanted ones."""
        covering, stride = list(indices), self.value.dtype.itemsize
        for dim in reversed(range(self.value.ndim)):
            wanted, size = indices[dim], self.value.shape[dim]
            runs = 1 + np.count_nonzero(np.diff(wanted) != 1)
            if dim and stride * size < runs * SHORTEST_STRIDE_BYTES:
                covering[dim] = np.arange(size)
            elif runs > 1 and stride * (wanted[-1] - wanted[0]) < (runs - 1) * SHORTEST_STRIDE_BYTES:
                covering[dim] = np.arange(wanted[0], wanted[-1] + 1)
            stride *= size
        return covering

    def ranges(self, indices: Indices) -> tuple[list[int], list[int]]:
        """The offset in the file and the length of each stretch of bytes that holds these elements."""
        shape, stride, dim = self.value.shape, self.value.dtype.itemsize, self.value.ndim - 1
        while dim >= 0 and len(indices[dim]) == shape[dim]:
            stride, dim = stride * shape[dim], dim - 1
        if dim < 0:
            return [self.offset], [stride]
        firsts = np.flatnonzero(np.r_[True, np.diff(indices[dim]) != 1])
        offsets = self.offset + indices[dim][firsts] * stride
        lengths = np.diff(np.r_[firsts, len(indices[dim])]) * stride
        for outer in reversed(range(dim)):
            stride *= shape[outer + 1]
            offsets = np.add.outer(indices[outer] * stride, offsets).ravel()
        return offsets.tolist(), np.resize(lengths, len(offsets)).tolist()


class Block(NamedTuple):
    """One thread's piece of work: read the `covering` elements, and give the `wanted` ones to `out`."""

    tensor: FileTensor
    covering: Indices
    wanted: Indices
    out: Tensor
    in_place: bool

    def read(self, on_stream: contextlib.AbstractContextManager[object]) -> None:
        with torch.inference_mode(), on_stream:
            if self.in_place:
                self._read_into(self.out)
                return
            shape, dtype = tuple(map(len, self.covering)), self.tensor.value.dtype
            buffer = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.out.is_cuda)
            self._read_into(buffer)
            if self.out.is_cuda and (buffer.dtype != self.out.dtype or not self.out.is_contiguous()):
                buffer = buffer.to(self.out.device)  # PyTorch would convert it on the host
            positions = list(map(np.searchsorted, self.covering, self.wanted))
            self.out.copy_(picked(buffer, positions))

    def _read_into(self, dense: Tensor) -> None:
        file, (offsets, lengths) = self.tensor.file, self.tensor.ranges(self.covering)
        memory = dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
        try:
            with file.opened() as descriptor:
                if len(offsets) <= _MOST_LONG_READS:
                    _read_ranges(descriptor, offsets, lengths, memory)
                    return
                if hasattr(os, "posix_fadvise"):  # ask the disk for the whole stretch, not for each range
                    _prefetch(descriptor, offsets[0], offsets[-1] + lengths[-1])
                with _SHORT_READS:
                    _read_ranges(descriptor, offsets, lengths, memory)
        except OSError as error:
            raise Error(f"cannot read {file.path} ({describe(error)}); restore the file") from error


def _prefetch(descriptor: int, start: int, stop: int, step: int = 2**20) -> None:
    """Linux cuts a request down to the disk's largest, which is usually a little more than `step`."""
    for offset in range(start, stop, step):
        os.posix_fadvise(descriptor, offset, min(step, stop - offset), os.POSIX_FADV_WILLNEED)


def _read_ranges(descriptor: int, offsets: Sequence[int], lengths: Sequence[int], memory: memoryview) -> None:
    start = 0
    for offset, length in zip(offsets, lengths, strict=True):
        stop = start + length
        while start < stop:
            if not (count := os.preadv(descriptor, [memory[start:stop]], offset)):
                raise EOFError
            start, offset = start + count, offset + count


def picked(tensor: Tensor, indices: Indices) -> Tensor:
    for dim, wanted in enumerate(indices):
        if len(wanted) < tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.from_numpy(wanted).to(tensor.device))
    return tensor


def read_blocks(blocks: Iterable[Block], report: Callable[[int], None] = lambda _: None) -> None:
    """Several threads read, so one block goes to the GPU while others come from the disk.

    `report` is told how many bytes of the results each block has filled.
    """
    under_way: deque[tuple[Future[None], int]] = deque()

    def finish_oldest() -> None:
        future, nbytes = under_way.popleft()
        future.result()
        report(nbytes)

    with ThreadPoolExecutor(READ_THREADS, "reader") as threads:
        for block in blocks:
            on_stream = backend_for(block.out.device).current_stream_context()
            under_way.append((threads.submit(block.read, on_stream), block.out.nbytes))
            if len(under_way) > 2 * READ_THREADS:
                finish_oldest()
        while under_way:
            finish_oldest()
