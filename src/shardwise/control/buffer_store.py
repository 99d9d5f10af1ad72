"""Which values lie on the devices, and in which buffers."""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.capture.handle import Storage
from shardwise.capture.lazy import Lazy
from shardwise.ir.graph import PAGED, STATE, SUM, Value
from shardwise.runtime.buffer import Buffer, Source
from shardwise.sharding.layout import Layout, Mesh, Split
from shardwise.sharding.shards import shards_on

RESULT = f"{STATE}result."  # starts the names of the buffers that no program is bound to
SMALL_BYTES = 2**16  # the host keeps a copy of a value of this size


@dataclass(frozen=True)
class OnDevices:
    """Contents that lie in the buffer of this name."""

    name: str
    value: Value
    layout: Layout

    def wanted(self, mesh: Mesh, replica: int = 0) -> Buffer:
        """The buffer with one holder of each shard. Varying `replica` spreads the work over the replicas."""
        shards = shards_on(mesh, self.value.shape, self.layout)
        chosen = mesh.coordinates[list(shards)[replica % len(shards)]]
        shards = {
            device: shard
            for device, shard in shards.items()
            if all(
                isinstance(placement, Split) or one == other
                for placement, one, other in zip(self.layout, mesh.coordinates[device], chosen, strict=True)
            )
        }
        return Buffer(self.name, self.value.dtype, shards)


@dataclass(frozen=True)
class Elsewhere:
    """Contents that lie in a tensor of the host's, or in files."""

    value: Value
    source: Source


Contents = OnDevices | Elsewhere


class Placed:
    """A lazy value's buffer. With `freed`, the buffer goes when no value has it any more."""

    __slots__ = ("freed", "is_gradient", "layout", "name")

    def __init__(self, name: str, layout: Layout, freed: deque[str] | None = None) -> None:
        self.name, self.layout, self.freed, self.is_gradient = name, layout, freed, False

    def __del__(self) -> None:
        if self.freed is not None:
            self.freed.append(self.name)

    @property
    def is_sum(self) -> bool:
        """Whether it holds each device's own sum of gradients, which only a training program can read."""
        return self.name.startswith(SUM)


@dataclass(eq=False)
class Weight:
    """One of a model's tensors, which programs know by `name`.

    Its gradient is the sum of `passes` backward passes, and at the latest optimizer's step it was of `usual_passes`.
    """

    name: str
    is_parameter: bool
    model: Any
    storage: "weakref.ref[Storage]"
    tensor: "weakref.ref[Tensor]"
    passes: int = 0
    usual_passes: int = 0

    @property
    def located(self) -> Lazy:
        """Its latest value that is not pending, or else the pending one. Its storage must be alive."""
        storage = self.storage()
        assert storage
        return storage.before if storage.value.record and storage.before else storage.value


class BufferRecord(NamedTuple):
    """A buffer that programs are bound to. One that `is_borrowed` is a view of the user's own tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    is_borrowed: bool = False
    is_offloaded: bool = False


class BufferStore:
    """The controller's account of the executor's buffers.

    A weight's buffer has the weight's name, and holds the value that `resident` has for it. That need not be the
    weight's latest value, since the buffer is brought up to date only before a program reads it.
    """

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}
        self.records: dict[str, BufferRecord] = {}
        self.resident: dict[str, Lazy] = {}
        self.results: dict[str, OnDevices] = {}  # the other buffers, until they are freed
        self.placed = weakref.WeakSet[Lazy]()
        self.sums = weakref.WeakValueDictionary[str, Lazy]()  # the accumulated gradients, by weight
        self.summed: set[str] = set()  # the weights whose sums are not zero
        # For a gradient, the norm of all that were computed with it, and their count.
        self.norms = weakref.WeakKeyDictionary[Lazy, tuple[Lazy, int]]()
        self.freed = deque[str]()  # the garbage collector appends to it, in any thread
        self._numbers = itertools.count()

    @property
    def paged(self) -> list[str]:
        return [name for name in self.records if name.startswith(PAGED)]

    def new_name(self) -> str:
        return f"{RESULT}{next(self._numbers)}"

    def keep(self, value: Lazy, name: str, layout: Layout) -> None:
        """Note that a new buffer holds the value."""
        value.buffer = Placed(name, layout, self.freed)
        self.results[name] = OnDevices(name, value.meta.value, layout)
        self.placed.add(value)

    def settle_in(self, value: Lazy, name: str) -> None:
        """Note that the buffer of a weight holds the value now."""
        if (old := self.resident.get(name)) is not None and old.buffer and old.buffer.name == name:
            old.buffer = None
        value.buffer, self.resident[name] = Placed(name, self.records[name].layout), value
        self.placed.add(value)

    def claim(self, value: Lazy) -> str | None:
        """The name by which a program may read the value as a weight."""
        weight = value.weight and self.weights.get(value.weight.name)
        if weight is None or weight is not value.weight:
            return None
        storage = weight.storage()
        is_latest = storage is not None and (value is storage.value or value is storage.before)
        return weight.name if is_latest or self.resident.get(weight.name) is value else None

    def contents(self, name: str) -> OnDevices:
        if record := self.records.get(name):
            return OnDevices(name, Value(record.shape, record.dtype), record.layout)
        return self.results[name]

    def forget(self, name: str) -> bool:
        """Returns whether there was such a buffer, which the caller must unload."""
        if (old := self.resident.pop(name, None)) is not None and old.buffer and old.buffer.name == name:
            old.buffer = None
        return self.records.pop(name, None) is not None

    def clear(self) -> None:
        """The executor has lost or dropped every buffer."""
        for value in list(self.placed):
            if value.buffer:
                value.buffer.freed, value.buffer = None, None
        accounts = self.records, self.resident, self.results, self.placed, self.sums, self.summed, self.freed
        for account in accounts:
            account.clear()


def contents_of(value: Lazy) -> OnDevices:
    return OnDevices(value.buffer.name, value.meta.value, value.buffer.layout)
