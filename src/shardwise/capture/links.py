"""Keep a storage equal to a tensor in the host's memory, which other code may read and write."""

import ctypes
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.foreign_memory import is_writable_elsewhere
from shardwise.capture.handle import Storage
from shardwise.capture.lazy import UNORDERED, Lazy
from shardwise.capture.modes import isolated
from shardwise.capture.signature import meta_of
from shardwise.kernels.memory import as_bytes, have_same_bytes

SAMPLED_BYTES, LARGEST_COMPARED_BYTES = 64, 2**18
LARGEST_FOREIGN_BYTES = 2**24  # of an argument that is compared at each use within a call


class Watch:
    """Counts the writes to a storage that may have raised no version, such as those through `.data`."""

    def __init__(self) -> None:
        self.writes, self.aliases = 0, list[weakref.ref[Any]]()
        self.versions: list[tuple[weakref.ref[Tensor], int]] = []  # of the aliases that are older than this
        self.loans: list[Callable[[], bool]] = []  # each says whether an older array still has the memory
        self.guards = weakref.WeakSet[Guard]()

    def count(self) -> int:
        """A living alias may have been written through at any time."""
        self.writes += bool(self.aliases)
        self.aliases = [alias for alias in self.aliases if alias() is not None]
        if self.versions:
            latest = [
                (alias, _version(tensor)) for alias, _ in self.versions if (tensor := alias()) is not None
            ]
            self.writes += [pair[1] for pair in latest] != [pair[1] for pair in self.versions]
            self.versions = latest
        return self.writes

    def follow(self, alias: Tensor) -> None:
        self.versions.append((weakref.ref(alias), _version(alias)))


WATCHED = weakref.WeakValueDictionary[int, Watch]()  # by the id of a storage


def memory_id(tensor: Tensor) -> int:
    return torch_compat.storage_id(tensor.untyped_storage())


def note_unseen_write(tensor: Tensor, alias: Any = None) -> None:
    if tensor.layout == torch.strided and (watch := WATCHED.get(memory_id(tensor))):
        watch.writes += 1
        if alias is not None:
            watch.aliases = [*(known for known in watch.aliases if known() is not None), weakref.ref(alias)]
            for guard in watch.guards:
                guard.arm()


def _checksum(tensor: Tensor) -> int:
    """It avoids `numpy`, which would count as an alias."""
    with isolated():
        memory = as_bytes(tensor).cpu()
        return zlib.crc32((ctypes.c_char * memory.numel()).from_address(memory.data_ptr()))


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else torch_compat.version(tensor)


def _sample(tensor: Tensor) -> bytes:
    """It catches most writes that nothing else shows, such as those through a raw pointer or to a mapped file."""
    if not (tensor.is_cpu and (address := tensor.data_ptr()) and tensor.is_contiguous()):
        return b""
    length = min(tensor.nbytes, SAMPLED_BYTES)
    return ctypes.string_at(address + (tensor.nbytes - length) // 2, length)


class Mirror:
    """The user's own tensor, as the ops of a call see it. `synced` is the lazy value that equals it."""

    is_loan = is_foreign = False

    def __init__(self, plain: Tensor, position: int = UNORDERED) -> None:
        self.plain, self.position = plain, position
        self.synced = self._read()
        if type(self) is Mirror and plain.is_cpu:
            storage = plain.untyped_storage()  # NumPy may own it, and raises no version
            self.is_foreign = not (storage.resizable() or storage.is_shared()) and (
                plain.nbytes <= LARGEST_FOREIGN_BYTES
                or (position == UNORDERED and is_writable_elsewhere(plain))
            )

    def _read(self) -> Lazy:
        with isolated():
            self.version: int | None = _version(self.plain)
            self.memory = memory_id(self.plain)
            value = Lazy(meta_of(self.plain), None, host=self._contents())
        value.position, value.origin = self.position, self.plain if type(self) is Mirror else None
        return value

    def _contents(self) -> Tensor:
        self.seen = self.plain.detach().clone()
        return self.seen

    def has_changed(self) -> bool:
        return _version(self.plain) != self.version or (self.is_foreign and self._differs())

    def _differs(self) -> bool:
        with isolated():
            return not have_same_bytes(self.plain, self.seen)

    def refresh(self, storage: Storage) -> None:
        if storage.value is self.synced and self.has_changed():
            self.reload(storage)

    def reload(self, storage: Storage) -> None:
        storage.value = self.synced = self._read()
        self.synced.weight = storage.weight

    def write_back(self, storage: Storage, contents: Tensor) -> None:
        """Autograd has counted the write already, so this one must raise no version."""
        with isolated(), torch.inference_mode(self.plain.is_inference()):
            torch_compat.get_data(self.plain).copy_(contents)
        note_unseen_write(self.plain)
        self.reload(storage)


class WeightMirror(Mirror):
    """A weight of a model that stays eager. It is copied and compared only if nothing else would show a write."""

    def __init__(self, plain: Tensor, is_buffer: bool, is_borrowed: bool = False) -> None:
        """Batch norm raises no version of its buffers. A GPU that `is_borrowed` from sees every write by itself."""
        self.is_compared = is_buffer and not is_borrowed and plain.nbytes <= LARGEST_COMPARED_BYTES
        self.is_borrowed = is_borrowed
        super().__init__(plain)

    def _contents(self) -> Tensor:
        self.watch = WATCHED.setdefault(memory_id(self.plain), Watch())
        self.marks, self.sample = self._marks(), _sample(self.plain)
        self.is_foreign = self._is_open_to_arrays()
        self.is_copied = self.is_compared or self.is_foreign
        self.seen = self.plain.detach().clone() if self.is_copied else self.plain.detach()
        return self.seen

    def _is_open_to_arrays(self) -> bool:
        is_open = any(lasts() for lasts in self.watch.loans) or is_writable_elsewhere(self.plain)
        return is_open and not self.is_borrowed

    def _differs(self) -> bool:
        is_alike = (self.plain.shape, self.plain.dtype) == (self.seen.shape, self.seen.dtype)
        return not (is_alike and self.plain.device == self.seen.device) or super()._differs()

    def _marks(self) -> tuple[Any, ...]:
        plain = self.plain
        return plain.data_ptr(), plain.shape, plain.stride(), plain.dtype, self.watch.count()

    def was_written(self) -> bool:
        """Unlike `is_outdated`, it suspects nothing: an alias that merely lives is no write."""
        return self.has_changed() or _sample(self.plain) != self.sample

    def is_outdated(self) -> bool:
        """The full test, which runs once before each call."""
        if self._marks() != self.marks or self.was_written():
            return True
        self.is_foreign = self.is_foreign and self._is_open_to_arrays()
        return self.is_compared and self._differs()


class Guard:
    """Notices a write to a weight that the devices may still read for a submitted call.

    A write through `.data` or NumPy raises no version, so the guard takes a checksum once such an alias exists.
    """

    def __init__(self, link: WeightMirror) -> None:
        self.link, self.versions = link, link.watch.versions
        self.checksum: int | None = None
        link.watch.guards.add(self)
        if link.watch.aliases:
            self.arm()

    def arm(self) -> None:
        if self.checksum is None:
            self.checksum = _checksum(self.link.seen)

    def was_written(self) -> bool:
        older = ((alias(), version) for alias, version in self.versions)
        return (
            self.link.was_written()
            or any(alias is not None and _version(alias) != version for alias, version in older)
            or (self.checksum is not None and self.checksum != _checksum(self.link.seen))
        )


class Loan(Mirror):
    """A copy of a storage that was lent to code which needs memory, such as NumPy. That code may write to it."""

    is_loan = True

    def __init__(self, plain: Tensor, synced: Lazy) -> None:
        self.plain, self.synced, self.position = plain, synced, UNORDERED
        self.checksum, self.arrays = _checksum(plain), list[weakref.ref[Any]]()

    def _contents(self) -> Tensor:
        self.checksum = _checksum(self.plain)
        return self.plain.clone()

    def has_changed(self) -> bool:
        return _checksum(self.plain) != self.checksum

    def lend(self, array: Any) -> Any:
        self.arrays = [*(known for known in self.arrays if known() is not None), weakref.ref(array.base)]
        return array

    @property
    def is_in_use(self) -> bool:
        return any(array() is not None for array in self.arrays)


class SharedWithArrays(Loan):
    """The memory that a tensor had before it became a handle, while older arrays can still read and write it."""

    def __init__(self, plain: Tensor, is_lent: bool) -> None:
        self.plain, self.position, self.arrays, self.is_lent = plain, UNORDERED, [], is_lent
        self.synced = self._read()

    def _contents(self) -> Tensor:
        return Mirror._contents(self)

    def has_changed(self) -> bool:
        return self._differs()

    @property
    def is_in_use(self) -> bool:
        is_lent = self.is_lent and torch_compat.has_aliases(self.plain)
        return is_lent or is_writable_elsewhere(self.plain) or super().is_in_use
