"""Attention to a paged cache, for decoding and for chunks of prompts.

A block takes some tokens with all heads of one group, so the group's keys are read once. Where the rows are too few to
fill the GPU, each stretch of keys has a block of its own, and a second kernel merges their softmaxes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.paged import PAGE_SIZE
from shardwise.kernels.triton_attention import MOST_STRETCHES, ROWS, merge

WANTED_BLOCKS = 512


@triton.jit(do_not_specialize=["begin", "end", "pages"])
def _attend(  # type: ignore[no-untyped-def]
    out, peaks, totals, query, cache, table, rows, positions, sinks, begin, end, pages, scale,
    groups: tl.constexpr, repeats: tl.constexpr, padded_repeats: tl.constexpr, tokens: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, value_width: tl.constexpr,
    padded_values: tl.constexpr, window: tl.constexpr, softcap: tl.constexpr, has_sinks: tl.constexpr,
    is_stretched: tl.constexpr, tile: tl.constexpr, page_size: tl.constexpr,
):  # fmt: skip
    group, number, count = tl.program_id(0) % groups, tl.program_id(1), tl.num_programs(1)
    first = begin + tl.program_id(0) // groups * tokens
    line, column, value_column = tl.arange(0, height), tl.arange(0, padded), tl.arange(0, padded_values)
    token, repeat = first + line // padded_repeats, line % padded_repeats
    is_real = (token < tl.minimum(end, first + tokens)) & (repeat < repeats)
    head = group * repeats + repeat
    place = token.to(tl.int64) * (groups * repeats) + head
    asked = tl.load(query + place[:, None] * width + column, is_real[:, None] & (column < width), 0.0)
    row_of = tl.load(rows + token, is_real, -1).to(tl.int32)
    position_of = tl.load(positions + token, is_real, -1).to(tl.int32)
    cache += group * (width + value_width)
    for row in range(tl.load(rows + first).to(tl.int32), tl.max(row_of, 0) + 1):
        position = tl.where(row_of == row, position_of, -1)
        start, stop = 0, tl.max(position, 0) + 1
        if window > 0:
            start = tl.maximum(0, tl.min(tl.where(position < 0, stop, position), 0) - window + 1)
        if is_stretched:
            span = tl.cdiv(stop - start, count * tile) * tile
            start += number * span
            stop = tl.minimum(stop, start + span)
        peak = tl.full([height], -float("inf"), tl.float32)
        total = tl.zeros([height], tl.float32)
        if has_sinks:
            peak = tl.load(sinks + head, is_real & (number == 0), -float("inf")).to(tl.float32)
            total = tl.where(peak == -float("inf"), 0.0, 1.0)
        summed = tl.zeros([height, padded_values], tl.float32)
        for offset in range(start, stop, tile):
            at = offset + tl.arange(0, tile)
            page = tl.load(table + row * pages + at // page_size, at < stop, 0).to(tl.int64)
            entry = cache + ((page * page_size + at % page_size) * (groups * (width + value_width)))[:, None]
            is_written = (at < stop)[:, None]
            keys = tl.load(entry + column, is_written & (column < width), 0.0)
            values = tl.load(entry + width + value_column, is_written & (value_column < value_width), 0.0)
            scores = tl.dot(asked, tl.trans(keys), input_precision="ieee") * scale
            if softcap > 0:
                scores = (2 * tl.sigmoid(scores * (2 / softcap)) - 1) * softcap
            is_seen = (at[None, :] <= position[:, None]) & (at[None, :] < stop)
            if window > 0:
                is_seen &= at[None, :] > position[:, None] - window
            scores = tl.where(is_seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(higher == -float("inf"), 0.0, higher)
            weights, fading = tl.exp(scores - base[:, None]), tl.exp(peak - base)
            summed = tl.dot(
                weights.to(values.dtype), values, summed * fading[:, None], input_precision="ieee"
            )
            total, peak = total * fading + tl.sum(weights, 1), higher
        is_own = row_of == row
        if is_stretched:
            slot = place * count + number
            tl.store(out + slot[:, None] * padded_values + value_column, summed, is_own[:, None])
            tl.store(peaks + slot, peak, is_own)
            tl.store(totals + slot, total, is_own)
        else:
            result = summed / tl.where(total == 0, 1.0, total)[:, None]
            is_stored = is_own[:, None] & (value_column < value_width)
            tl.store(out + place[:, None] * value_width + value_column, result, is_stored)


def attend_in_triton(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    """The operands are those of one replica."""
    (length, heads, width), (count, pages), groups = query.shape, table.shape, cache.shape[1]
    repeats, value_width = heads // groups, out.shape[2]
    padded_repeats = triton.next_power_of_2(repeats)
    padded, padded_values = (max(16, triton.next_power_of_2(size)) for size in (width, value_width))
    is_light = max(padded, padded_values) * query.itemsize <= 256
    dense = [
        operand.contiguous()
        for operand in (query, cache, table, rows, positions, query if sinks is None else sinks)
    ]

    def launch(outputs: tuple[Tensor, ...], begin: int, end: int, tokens: int, stretches: int) -> None:
        height = max(ROWS, tokens * padded_repeats)
        _attend[triton.cdiv(end - begin, tokens) * groups, stretches](
            *outputs, *dense, begin, end, pages, scale, groups, repeats, padded_repeats, tokens, height, width,
            padded, value_width, padded_values, window, softcap, sinks is not None, stretches > 1,
            64 if is_light else 16, PAGE_SIZE, num_warps=4 if height <= 64 else 8, num_stages=2,
        )  # fmt: skip

    if (stretches := min(MOST_STRETCHES // 2, WANTED_BLOCKS // (count * groups))) > 1:
        sums = query.new_empty((count * heads, stretches, padded_values), dtype=torch.float32)
        peaks, totals = sums.new_empty((2, *sums.shape[:2]))
        launch((sums, peaks, totals), 0, count, 1, stretches)
        merge(sums, peaks, totals, out)
    else:
        launch((out,) * 3, 0, count, 1, 1)
    if length > count:
        launch((out,) * 3, count, length, max(1, (64 if is_light else ROWS) // padded_repeats), 1)
