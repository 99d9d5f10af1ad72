"""Where the latest contents of a tensor are, and reading them whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.graph.ir import Value
from shardwise.placed import PlacedModel
from shardwise.runtime.engine import Source, Wanted
from shardwise.sharding.layout import Layout, Mesh, Split
from shardwise.sharding.shards import shard_of, shards_on

BYTES_READ_AT_ONCE = 2**27


@dataclass(frozen=True)
class OnDevices:
    name: str
    value: Value
    layout: Layout

    def wanted(self, mesh: Mesh, turn: int = 0) -> Wanted:
        """One holder of each shard. Replicas take turns, which spreads the work of writing them."""
        held = shards_on(mesh, self.value.shape, self.layout)
        chosen = mesh.coordinates[list(held)[turn % len(held)]]
        shards = {
            device: shard
            for device, shard in held.items()
            if all(
                isinstance(each, Split) or one == other
                for each, one, other in zip(self.layout, mesh.coordinates[device], chosen, strict=True)
            )
        }
        return Wanted(self.name, self.value, shards)


@dataclass(frozen=True)
class Elsewhere:
    """In the user's own tensor, or in files."""

    value: Value
    source: Source


Contents = OnDevices | Elsewhere


def weight_contents(placed: PlacedModel, name: str, tensor: Tensor) -> Contents:
    if name in placed.written:
        return OnDevices(name, *placed.layout_of(name))
    return Elsewhere(Value.like(tensor), placed.source(name, tensor))


def read(placed: PlacedModel, items: Sequence[Contents]) -> Iterator[Tensor]:
    """New tensors on the CPU, a few at a time."""
    mesh, start = placed.compiler.mesh, 0
    while start < len(items):
        stop, size = start, 0
        while stop < len(items) and size < BYTES_READ_AT_ONCE:
            stop, size = stop + 1, size + items[stop].value.nbytes
        wanted = [each.wanted(mesh) for each in items[start:stop] if isinstance(each, OnDevices) and mesh]
        with placed.on_devices():
            found = iter(placed.engine.read(wanted) if wanted else ())
        for each in items[start:stop]:
            yield next(found) if isinstance(each, OnDevices) else whole(each)
        start = stop


def whole(contents: Elsewhere) -> Tensor:
    out = torch.empty(contents.value.shape, dtype=contents.value.dtype, device="cpu")
    if isinstance(contents.source, Tensor):
        return out.copy_(contents.source.detach())
    return contents.source.read(shard_of(contents.value.shape), out)
