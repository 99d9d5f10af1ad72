"""A step's tokens and page tables as arrays, in one of a few sizes, since a GPU records its launches for each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.hf.lengths import rounded_up
from shardwise.kernels.paged import PAGE_SIZE
from shardwise.serve.paging import IDS, POSITIONS, ROWS, SLOTS, STATES
from shardwise.serve.request import Request
from shardwise.serve.sampling import Arrays
from shardwise.serve.scheduler import Replica, Running

NARROWEST_TABLE = 128  # pages


class Shape(NamedTuple):
    """For each replica, the tokens, and the rows and the width of the page table."""

    tokens: int
    rows: int
    pages: int


class Batch(NamedTuple):
    """`sampled` has the requests that get a token, by their flat places among (replicas, rows)."""

    shape: Shape
    arrays: Arrays
    sampled: dict[int, Request]


def batch_of(
    replicas: Sequence[Replica], scheduled: Sequence[Sequence[Running]], earlier: Mapping[Request, int]
) -> Batch:
    """A token that is still under way is written as -1 minus its row in the `earlier` step."""
    shape, sampled, kinds = (
        _shape(scheduled, replicas[0].limits.chunk > 0),
        dict[int, Request](),
        len(replicas[0].pools),
    )
    tokens = np.zeros((len(replicas), SLOTS + kinds, shape.tokens), np.int64)
    tables = np.zeros((len(replicas), kinds, shape.rows, shape.pages), np.int32)
    tokens[:, POSITIONS], tokens[:, ROWS, : shape.rows] = -1, range(shape.rows)
    for number, (replica, lines, table) in enumerate(zip(replicas, tokens, tables, strict=True)):
        order, at = sorted(scheduled[number], key=_rank), shape.rows
        width, lasts, ids = min(shape.pages, replica.table.shape[2]), [], []
        table[:, : len(order), :width] = replica.table[:, [running.row for running in order], :width]
        for row, running in enumerate(order):
            request, last = running.request, running.computed + running.count - 1
            lasts.append(last)
            ids.append(request.tokens[last] if last < len(request.tokens) else -1 - earlier[request])
            if running.count == running.remaining:
                sampled[number * shape.rows + row] = request
            if running.count > 1:
                chunk = slice(at, at := at + running.count - 1)
                lines[IDS, chunk] = request.tokens[running.computed : last]
                lines[POSITIONS, chunk] = np.arange(running.computed, last)
                lines[ROWS, chunk.start :] = row
        lines[IDS, : len(order)], lines[POSITIONS, : len(order)] = ids, lasts
        lines[STATES, : len(order)] = [running.row + 1 for running in order]
        positions = lines[POSITIONS]
        slots = (
            table[:, lines[ROWS], positions // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE
        )
        lines[SLOTS:] = np.where(positions < 0, 0, slots)
    return Batch(shape, {"tokens": tokens, "tables": tables}, sampled)


def _rank(running: Running) -> tuple[bool, int]:
    """Prompts lie together. The longest rows come first, so that a GPU does not end with a few long blocks."""
    return running.count == 1, -running.computed


def _shape(scheduled: Sequence[Sequence[Running]], is_recurrent: bool) -> Shape:
    rows, pages = max(map(len, scheduled)), NARROWEST_TABLE
    earlier = max(sum(running.count - 1 for running in own) for own in scheduled)
    longest = max(running.held for own in scheduled for running in own)
    while pages < longest:
        pages *= 4
    if is_recurrent or not earlier:
        rows = rounded_up(rows, 1 if rows < 16 else 2)
        return Shape(rows * max(running.count for own in scheduled for running in own), rows, pages)
    rows = max(2, rounded_up(rows, 1))
    return Shape(rounded_up(max(16, rows + earlier), 4 if rows + earlier > 512 else 2), rows, pages)
