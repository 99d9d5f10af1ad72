"""Attention of a few queries to many keys, as in decoding.

PyTorch's kernels give each head to one multiprocessor, which leaves most of a GPU idle. Here each stretch of
keys has its own, a second kernel merges their softmaxes, and hidden keys are never read.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.support import starts_early
from shardwise.kernels.triton_early import await_earlier

ROWS = 16  # the fewest that the matrix units take
WANTED_BLOCKS = 256
MOST_STRETCHES = 64


@triton.jit
def _stretch(  # type: ignore[no-untyped-def]
    query, key, value, mask, sums, peaks, totals,
    query_strides, key_strides, value_strides, mask_strides,
    groups, rows, length, span, scale,
    width: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr, most_rows: tl.constexpr,
):  # fmt: skip
    await_earlier()
    pair, number = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, group = pair // groups, pair % groups
    row, column = tl.arange(0, most_rows)[:, None], tl.arange(0, padded)[None, :]
    query += batch * query_strides[0] + group * query_strides[1]
    key += batch * key_strides[0] + group * key_strides[1]
    value += batch * value_strides[0] + group * value_strides[1]
    mask += batch * mask_strides[0] + group * mask_strides[1] + row * mask_strides[2]
    asked = tl.load(query + row * query_strides[2] + column, (row < rows) & (column < width), 0.0)
    peak = tl.full([most_rows], -float("inf"), tl.float32)
    total = tl.zeros([most_rows], tl.float32)
    summed = tl.zeros([most_rows, padded], tl.float32)
    for offset in range(0, span, tile):
        at = number * span + offset + tl.arange(0, tile)
        inside = (row < rows) & (at[None, :] < length)
        bias = tl.load(mask + at[None, :] * mask_strides[3], inside, -float("inf")).to(tl.float32)
        wanted = (tl.max(bias, 0) > -float("inf"))[:, None] & (column < width)
        keys = tl.load(key + at[:, None].to(tl.int64) * key_strides[2] + column, wanted, 0.0)
        values = tl.load(value + at[:, None].to(tl.int64) * value_strides[2] + column, wanted, 0.0)
        scores = tl.dot(asked, tl.trans(keys), input_precision="ieee") * scale + bias
        higher = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(higher == -float("inf"), 0.0, higher)
        weights, fading = tl.exp(scores - base[:, None]), tl.exp(peak - base)
        summed = summed * fading[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total, peak = total * fading + tl.sum(weights, 1), higher
    slot = (pair * rows + row) * tl.num_programs(1) + number
    tl.store(sums + slot * padded + column, summed, row < rows)
    tl.store(peaks + slot, peak[:, None], row < rows)
    tl.store(totals + slot, total[:, None], row < rows)


@triton.jit
def _merge(  # type: ignore[no-untyped-def]
    sums, peaks, totals, out, count, width: tl.constexpr, padded: tl.constexpr, most: tl.constexpr
):
    await_earlier()
    row, number, column = tl.program_id(0).to(tl.int64), tl.arange(0, most), tl.arange(0, padded)
    slot = row * count + number
    peak = tl.load(peaks + slot, number < count, -float("inf"))
    highest = tl.max(peak, 0)
    weight = tl.exp(peak - tl.where(highest == -float("inf"), 0.0, highest))
    total = tl.sum(weight * tl.load(totals + slot, number < count, 0.0), 0)
    parts = tl.load(sums + slot[:, None] * padded + column[None, :], number[:, None] < count, 0.0)
    # A query that sees no key gets zeros, as in PyTorch.
    result = tl.sum(weight[:, None] * parts, 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * width + column, result, column < width)


def few_queries(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """At most `ROWS` queries. Operands have equal heads and widths, with adjacent elements; `mask` is added."""
    (batch, groups, rows, width), length = query.shape, key.shape[2]
    padded = max(16, triton.next_power_of_2(width))
    tile = 64 if padded * query.itemsize <= 256 else 16
    count = min(MOST_STRETCHES, triton.cdiv(WANTED_BLOCKS, batch * groups))
    span = triton.cdiv(length, count * tile) * tile
    count = triton.cdiv(length, span)
    sums = query.new_empty((batch * groups * rows, count, padded), dtype=torch.float32)
    peaks, totals = (sums.new_empty(sums.shape[:2]) for _ in range(2))
    out = query.new_empty(query.shape)
    operands = query, key, value, mask.expand(batch, groups, rows, length)
    strides = [operand.stride() for operand in operands]
    sizes = groups, rows, length, span, scale, width, padded, tile, ROWS
    _stretch[batch * groups, count](
        *operands, sums, peaks, totals, *strides, *sizes, num_stages=2, launch_pdl=starts_early(out.device)
    )
    merge(sums, peaks, totals, out)
    return out


def merge(sums: Tensor, peaks: Tensor, totals: Tensor, out: Tensor) -> None:
    """Fill the first rows of the dense `out` from each row's stretches."""
    rows, count, padded = sums.shape
    _merge[(rows,)](
        sums,
        peaks,
        totals,
        out,
        count,
        out.shape[-1],
        padded,
        triton.next_power_of_2(count),
        launch_pdl=starts_early(out.device),
    )


@triton.jit(debug=True)
def _put(targets, sources, index, size, length, inner, block: tl.constexpr):  # type: ignore[no-untyped-def]
    await_earlier()
    at, place = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block), tl.load(index)
    parts = [tl.load(source + at, at < size) for source in sources]
    tl.device_assert((place >= 0) & (place < length), "the index of index_copy_ is out of range")
    for own in tl.static_range(len(targets)):
        tl.store(targets[own] + (at // inner * length + place) * inner + at % inner, parts[own], at < size)


def put_at(targets: Sequence[Tensor], dim: int, index: Tensor, sources: Sequence[Tensor]) -> None:
    """All tensors are dense."""
    size, (length, *rest) = sources[0].numel(), targets[0].shape[dim:]
    _put[(triton.cdiv(size, 512),)](
        tuple(targets), tuple(sources), index, size, length, math.prod(rest), 512,
        launch_pdl=starts_early(index.device),
    )  # fmt: skip
