"""A named value whose shards lie on the devices, where they stay between runs."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.ir.graph import Value
from shardwise.ir.sizes import Sizes
from shardwise.lowering.program import Window
from shardwise.runtime.quantizer import Quantizer
from shardwise.runtime.shard_files import Scattered
from shardwise.runtime.stored import Stored
from shardwise.sharding.shards import Shard

Source = Tensor | Stored | Scattered


@dataclass(frozen=True)
class Buffer:
    """`shards` has the part of each device, by its index. To read a buffer, list only the shards to fetch.

    The fields after that say how `Executor.place` fills it. Without a source it holds zeros.
    """

    name: str
    dtype: torch.dtype
    shards: Mapping[int, Shard]
    source: Source | None = None
    borrow: bool = False  # no program writes to it, so a shard may be a view of the source
    transposed_on: tuple[int, ...] = ()  # the devices that keep a matrix by columns
    quantizer: Quantizer | None = None  # computes the contents from the source
    overwrites: bool = False  # it fills the buffer that has its name, so the programs that use it stay loaded
    is_offloaded: bool = False  # its shards wait in host memory

    @property
    def value(self) -> Value:
        """The shape and type of the whole tensor."""
        return Value(next(iter(self.shards.values())).whole, self.dtype)


class Binding(NamedTuple):
    """How one run of a program uses buffers that are not its own.

    `slots` has the buffer that each slot stands for. `kept` names, by position, the outputs that become buffers. An
    output that comes in microbatches becomes one for each, whose name ends with the first of its rows. `freed` are
    dropped before the run. `sizes` are the values of the program's symbols. If they are among a few that
    `recur`, a device may record the launches for them.
    """

    slots: Mapping[str, str] = {}
    kept: Mapping[int, str] = {}
    freed: Sequence[str] = ()
    sizes: Sizes = ()
    recur: bool = False


UNBOUND = Binding()


def kept_name(name: str, window: Window) -> str:
    return f"{name}.{window.part[1]}" if window.part else name


def in_batches(buffers: list[Buffer], nbytes: int) -> Iterator[list[Buffer]]:
    """A batch ends once its tensors have `nbytes`. It empties the list, so that a placed tensor can be freed."""
    buffers.reverse()
    while buffers:
        batch, size = list[Buffer](), 0
        while buffers and size < nbytes:
            batch.append(buffers.pop())
            size += batch[-1].source.nbytes if isinstance(batch[-1].source, Tensor) else 0
        yield batch


def bytes_in_files(buffers: Sequence[Buffer], devices: Collection[int]) -> int:
    """The size of the shards that these devices fill straight from files."""
    return sum(
        math.prod(shard.shape) * buffer.dtype.itemsize
        for buffer in buffers
        if isinstance(buffer.source, (Stored, Scattered)) and not buffer.quantizer
        for index, shard in buffer.shards.items()
        if index in devices
    )
