"""Which elements a device holds, and which of them another device needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch

from shardwise.ir.graph import Shape
from shardwise.ir.sizes import Sizes, divides, resolved, symbols_in, typical
from shardwise.sharding.layout import Layout, Mesh, Split, stages_of


class Band(NamedTuple):
    """The indices of a dimension, seen as (outer, extent, rest), that lie in `start:stop` of the extent."""

    outer: int
    extent: int
    start: int
    stop: int
    mirrored: bool = False


@dataclass(frozen=True)
class Shard:
    """The elements of a tensor of shape `whole` that lie in all the bands of each dimension."""

    whole: Shape
    bands: tuple[tuple[Band, ...], ...]

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(_count, self.whole, self.bands))

    def indices(self, dim: int) -> np.ndarray:
        return _indices(self.whole[dim], self.bands[dim])

    def resolved(self, sizes: Sizes | None) -> "Shard":
        return Shard(*resolved((self.whole, self.bands), sizes))


@lru_cache(maxsize=2**16)
def shard_of(whole: Shape, layout: Layout = (), coordinates: tuple[int, ...] = ()) -> Shard:
    """What the device at `coordinates` holds; without a layout, the whole tensor."""
    bands: list[tuple[Band, ...]] = [()] * len(whole)
    for split, index in zip(layout, coordinates, strict=True):
        if isinstance(split, Split):
            bands[split.dim] += (Band(split.outer, split.extent, *split.part(index), split.mirrored),)
    return Shard(whole, tuple(bands))


def shards_on(mesh: Mesh, whole: Shape, layout: Layout) -> dict[int, Shard]:
    """By device, for those of the stages that hold the tensor."""
    return {
        device: shard_of(whole, layout, at)
        for device, at in enumerate(mesh.coordinates)
        if device // mesh.inner.size in stages_of(layout)
    }


def _indices(size: int, bands: tuple[Band, ...]) -> np.ndarray:
    indices = np.arange(size := int(size))
    for outer, extent, start, stop, mirrored in (map(int, band) for band in (bands if size else ())):
        position = indices // (size // (outer * extent)) % extent
        if mirrored:
            position = np.minimum(2 * position, 2 * (extent - position) - 1)
        indices = indices[(start <= position) & (position < stop)]
    return indices


@lru_cache(maxsize=2**16)
def _count(size: int, bands: tuple[Band, ...]) -> int:
    if not are_apart(bands):
        return len(_indices(size, bands))
    return (
        size // math.prod(band.extent for band in bands) * math.prod(band.stop - band.start for band in bands)
    )


def are_apart(bands: Sequence[Band]) -> bool:
    """Whether each cuts another factor of the dimension."""
    ordered = sorted(bands, key=lambda band: typical(band.outer))
    return all(divides(first.outer * first.extent, second.outer) for first, second in pairwise(ordered))


def runs_of(band: Band) -> list[tuple[int, int]]:
    """The starts and stops of the band's indices in its extent."""
    _, extent, start, stop, mirrored = band
    if not mirrored:
        return [(start, stop)]
    return [((start + 1) // 2, (stop + 1) // 2), (extent - stop // 2, extent - start // 2)]


class Span(NamedTuple):
    """`repeat` runs of `length` adjacent indices, the first at `start` and each `period` after the last."""

    start: int
    period: int
    repeat: int
    length: int


Box = tuple[Span, ...]  # one for each dimension


class _Boxes(NamedTuple):
    """With symbolic sizes, it stands for one `side` of all the pieces that two shards will have in common."""

    source: Shard
    target: Shard
    side: int

    def at(self, sizes: Sizes | None) -> list[Box]:
        return [
            piece[self.side] for piece in overlap(self.source.resolved(sizes), self.target.resolved(sizes))
        ]


class Piece(NamedTuple):
    """The same elements, as they lie in two shards."""

    source: Box
    target: Box

    @property
    def numel(self) -> int:
        """At the typical sizes."""
        boxes = self.source.at(None) if type(self.source) is _Boxes else [self.source]
        return sum(typical(math.prod(span.repeat * span.length for span in box)) for box in boxes)


def pieces_at(pieces: Sequence[Piece], sizes: Sizes | None) -> tuple[Piece, ...]:
    """What the pieces are in one call. Empty ones are left out."""
    found = list[Piece]()
    for piece in pieces:
        if type(piece.source) is _Boxes:
            found += map(Piece, piece.source.at(sizes), piece.target.at(sizes))
        elif (piece := resolved(piece, sizes)).numel:
            found.append(piece)
    return tuple(found)


@lru_cache(maxsize=2**14)
def overlap(source: Shard, target: Shard) -> tuple[Piece, ...]:
    """The elements that both shards hold."""
    if symbols_in((source.whole, source.bands, target.bands)):
        return (Piece(_Boxes(source, target, 0), _Boxes(source, target, 1)),)  # type: ignore[arg-type]
    per_dim = map(common_spans, source.whole, source.bands, target.bands)
    return tuple(
        Piece(tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))
        for pairs in product(*per_dim)
    )


@lru_cache(maxsize=2**14)
def common_spans(size: int, source: tuple[Band, ...], target: tuple[Band, ...]) -> list[tuple[Span, Span]]:
    _, here, there = np.intersect1d(_indices(size, source), _indices(size, target), True, return_indices=True)
    if not len(here):
        return []
    firsts = np.flatnonzero(np.r_[True, (np.diff(here) != 1) | (np.diff(there) != 1)])
    lengths = np.diff(np.r_[firsts, len(here)]).tolist()
    spans: list[tuple[Span, Span]] = []
    for left, right, length in zip(here[firsts].tolist(), there[firsts].tolist(), lengths, strict=True):
        longer = (
            (_extended(spans[-1][0], left, length), _extended(spans[-1][1], right, length)) if spans else None
        )
        if longer and longer[0] and longer[1]:
            spans[-1] = (longer[0], longer[1])
        else:
            spans.append((Span(left, length, 1, length), Span(right, length, 1, length)))
    return spans


def _extended(span: Span, start: int, length: int) -> Span | None:
    period = start - span.start if span.repeat == 1 else span.period
    if length == span.length and start == span.start + span.repeat * period:
        return Span(span.start, period, span.repeat + 1, length)
    return None


def view(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """The box's elements, in place. Both boxes of a piece give views of one shape."""
    sizes, strides, offset = [], [], tensor.storage_offset()
    for (start, period, repeat, length), stride in zip(box, tensor.stride(), strict=True):
        if repeat > 1:
            sizes.append(repeat)
            strides.append(period * stride)
        sizes.append(length)
        strides.append(stride)
        offset += start * stride
    return tensor.as_strided(sizes, strides, offset)


def copy_pieces(source: torch.Tensor, target: torch.Tensor, pieces: tuple[Piece, ...]) -> None:
    for piece in pieces:
        view(target, piece.target).copy_(view(source, piece.source))


def take(whole: torch.Tensor, shard: Shard, out: torch.Tensor) -> torch.Tensor:
    """Fill `out` with a shard of `whole`."""
    copy_pieces(whole, out, overlap(shard_of(shard.whole), shard))
    return out


def view_of(whole: torch.Tensor, shard: Shard) -> torch.Tensor | None:
    """The shard without a copy, if it is a dense part of `whole`."""
    pieces = overlap(shard_of(shard.whole), shard)
    if len(pieces) != 1:
        return None
    part = view(whole, pieces[0].source)
    is_dense = part.is_contiguous() or part.shape == whole.shape
    # Vector loads want aligned addresses.
    return part if is_dense and part.shape == shard.shape and part.data_ptr() % 16 == 0 else None
