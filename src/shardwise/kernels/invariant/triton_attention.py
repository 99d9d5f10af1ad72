"""Attention to dense keys or to pages, with the same bits.

A sequence's keys are taken in tiles that count from its beginning, wherever that lies. A tile that a query does not see
leaves its sums as they are, so it does not matter which queries share a block. The weights are added up by a matmul,
because the order of `tl.sum` depends on the block's height.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.paged import PAGE_SIZE

LOG2_E, NONE = tl.constexpr(1.4426950408889634), tl.constexpr(2**30)
LOWEST = 16  # the fewest rows of a matmul


@triton.jit(do_not_specialize=["begin", "end"])
def _attend(  # type: ignore[no-untyped-def]
    out, sums, query, key, value, mask, spans, table, out_strides, query_strides, key_strides, value_strides,
    mask_strides, span_strides, begin, end, scale, window: tl.constexpr, page_size: tl.constexpr,
    repeats: tl.constexpr, padded_repeats: tl.constexpr, tokens: tl.constexpr, height: tl.constexpr,
    width: tl.constexpr, padded: tl.constexpr, value_width: tl.constexpr, padded_values: tl.constexpr,
    tile: tl.constexpr,
):  # fmt: skip
    # The latest tokens have the most keys, so they start first.
    top = begin + (tl.num_programs(0) - 1 - tl.program_id(0)) * tokens
    group, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    line, column, value_column = tl.arange(0, height), tl.arange(0, padded), tl.arange(0, padded_values)
    token, head = (top + line // padded_repeats).to(tl.int64), group * repeats + line % padded_repeats
    is_real = (token < tl.minimum(end, top + tokens)) & (line % padded_repeats < repeats)
    query += batch * query_strides[0] + head * query_strides[1] + token * query_strides[2]
    asked = tl.load(query[:, None] + column, is_real[:, None] & (column < width), 0.0)
    key += batch * key_strides[0] + group * key_strides[1]
    value += batch * value_strides[0] + group * value_strides[1]
    if table is None:  # a sequence is known by its first key
        span = spans[0] + batch * span_strides[0] + token * span_strides[1]
        sequences = tl.load(span, is_real, 0)
        firsts, lasts = tl.load(span + 1, is_real, 0) - sequences, tl.load(span + 2, is_real, -1) - sequences
    else:  # and here by its row of the table
        sequences = tl.load(spans[0] + token, is_real, 0).to(tl.int32)
        lasts = tl.load(spans[1] + token, is_real, -1).to(tl.int32)
        firsts = tl.maximum(lasts - window + 1, 0) * (window > 0)
    sequences = tl.where(firsts <= lasts, sequences, NONE)
    peak = tl.full([height], -float("inf"), tl.float32)
    totals, summed = tl.zeros([height, 16], tl.float32), tl.zeros([height, padded_values], tl.float32)
    sequence = tl.min(sequences, 0)
    while sequence < NONE:
        first, last = (
            tl.where(sequences == sequence, firsts, NONE),
            tl.where(sequences == sequence, lasts, -1),
        )
        start, stop = tl.min(first, 0), tl.max(last, 0) + 1
        for offset in range(start // tile * tile, stop, tile):
            at = offset + tl.arange(0, tile)
            is_read = (at >= start) & (at < stop)
            if table is None:
                slot = (sequence + at).to(tl.int64)
            else:
                page = tl.load(table + sequence * span_strides[0] + at // page_size, is_read, 0)
                slot = page.to(tl.int64) * page_size + at % page_size
            keys = key + slot[:, None] * key_strides[2] + column
            keys = tl.load(keys, is_read[:, None] & (column < width), 0.0).to(asked.dtype)
            values = value + slot[:, None] * value_strides[2] + value_column
            values = tl.load(values, is_read[:, None] & (value_column < value_width), 0.0).to(asked.dtype)
            scores = tl.dot(asked, tl.trans(keys), input_precision="ieee") * scale
            is_seen = (first[:, None] <= at) & (at <= last[:, None])
            if mask is not None:
                biases = mask + batch * mask_strides[0] + head * mask_strides[1] + token * mask_strides[2]
                scores += tl.load(biases[:, None] + slot * mask_strides[3], is_seen, 0.0).to(tl.float32)
            scores = tl.where(is_seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(higher == -float("inf"), 0.0, higher)
            weights = tl.exp2((scores - base[:, None]) * LOG2_E).to(asked.dtype)
            fading, peak = tl.exp2((peak - base) * LOG2_E)[:, None], higher
            summed = tl.dot(weights, values, summed * fading, input_precision="ieee")
            totals = tl.dot(
                weights, tl.full([tile, 16], 1, asked.dtype), totals * fading, input_precision="ieee"
            )
        sequence = tl.min(tl.where(sequences > sequence, sequences, NONE), 0)
    total = tl.max(totals, 1)
    # A query that sees no key gets zeros, as in PyTorch.
    out += batch * out_strides[0] + head * out_strides[1] + token * out_strides[2]
    result = summed / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out[:, None] + value_column, result, is_real[:, None] & (value_column < value_width))
    if sums is not None:
        sums += (batch * tl.num_programs(1) * repeats + head) * end + token
        tl.store(sums, tl.where(total == 0, 0.0, peak + tl.log(total)), is_real)


def _launch(tensors: list[Any], strides: Any, tokens: range, at_once: int, scale: float, window: int) -> None:
    """A block takes `at_once` tokens at most, with all heads of one group."""
    out, _, query, key, value, mask = tensors[:6]
    (batch, heads, _, width), groups, value_width = query.shape, key.shape[1], value.shape[3]
    padded_repeats = triton.next_power_of_2(heads // groups)
    padded, padded_values = (max(LOWEST, triton.next_power_of_2(size)) for size in (width, value_width))
    side = max(LOWEST, min(64, 2**14 // (max(padded, padded_values) * query.itemsize)))
    at_once = max(1, min(triton.next_power_of_2(at_once), side // padded_repeats))
    _attend[triton.cdiv(len(tokens), at_once), groups, batch](
        *tensors, *(tensor.stride()[:3] for tensor in (out, query, key, value)),
        (0,) if mask is None else mask.stride(), strides, tokens.start, tokens.stop, scale, window, PAGE_SIZE,
        heads // groups, padded_repeats, at_once, max(LOWEST, at_once * padded_repeats), width, padded, value_width,
        padded_values, side, num_warps=2 if at_once == 1 else 4, num_stages=2, enable_fp_fusion=False,
    )  # fmt: skip


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spans: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    query, key, value = (own if own.stride(3) == 1 else own.contiguous() for own in (query, key, value))
    (batch, heads, length, _), spans = query.shape, spans if spans.stride(2) == 1 else spans.contiguous()
    out = query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    mask = mask if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    tensors = [out, sums, query, key, value, mask, (spans,), None]
    _launch(tensors, spans.stride()[:2], range(length), length, scale, 0)
    return out, sums


def attend_to_pages(
    out: Tensor, query: Tensor, cache: Tensor, table: Tensor, rows: Tensor, positions: Tensor, scale: float, window: int
) -> None:  # fmt: skip
    """The operands are those of one replica."""
    out, query, cache = (own.transpose(0, 1)[None] for own in (out, query.contiguous(), cache))
    (count, pages), (length, width) = table.shape, query.shape[2:]
    spans = rows.contiguous(), positions.contiguous()
    tensors = [out, None, query, cache[..., :width], cache[..., width:], None, spans, table.contiguous()]
    _launch(tensors, (pages,), range(count), 1, scale, window)
    if length > count:
        _launch(tensors, (pages,), range(count, length), 64, scale, window)
