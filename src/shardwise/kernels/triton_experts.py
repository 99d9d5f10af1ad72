"""Choose, sort and multiply by experts. Each is one launch, which gathers its rows as it reads them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardwise.kernels.experts import MOST_UNSORTED
from shardwise.kernels.support import has_grouped_mm, has_tma, shared_bytes, starts_early
from shardwise.kernels.triton_early import await_earlier
from shardwise.kernels.triton_gemv import routed_gemv, suits_gemv
from shardwise.kernels.triton_weights import WIDE, Matrix, tile_product, tiling


@triton.jit
def _top(scores, values, ids, width, count: tl.constexpr, padded: tl.constexpr, as_shares: tl.constexpr):  # type: ignore[no-untyped-def]
    """As in PyTorch, NaN is the greatest, and the first of equal scores wins."""
    await_earlier()
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    score = tl.load(scores + row * width + at, at < width, 0.0)
    bits = (score.to(tl.float32) + 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(score != score, 2**31 - 1, bits ^ ((bits >> 31) & 2**31 - 1))
    keys, places = tl.where(at < width, keys, -(2**31)), tl.full([padded], count, tl.int32)
    for place in tl.static_range(count):
        is_best = at == tl.min(tl.where(keys == tl.max(keys), at, padded))
        keys, places = tl.where(is_best, -(2**31), keys), tl.where(is_best, place, places)
    if as_shares:
        chosen = tl.where(places < count, score.to(tl.float32), -float("inf"))
        score = tl.exp(chosen - tl.max(chosen))
        score /= tl.sum(score)
    tl.store(values + row * count + places, score, places < count)
    tl.store(ids + row * count + places, at, places < count)


def top_scores(scores: Tensor, count: int, shares: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    *leading, width = scores.shape
    values, ids = (
        scores.new_empty((*leading, count), dtype=dtype) for dtype in (shares or scores.dtype, torch.int64)
    )
    padded = triton.next_power_of_2(width)
    _top[(scores.numel() // width,)](
        scores.contiguous(), values, ids, width, count, padded, shares is not None,
        num_warps=1, launch_pdl=starts_early(scores.device),
    )  # fmt: skip
    return values, ids


@triton.jit(do_not_specialize=["count"])
def _sort(ids, routing, count, experts, block: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each program counts the rows of earlier experts, and then lists its own after those."""
    expert, earlier = tl.program_id(0), tl.zeros([block], tl.int32)
    for start in range(0, count, block):
        row = start + tl.arange(0, block)
        earlier += tl.maximum(tl.load(ids + row, row < count, experts), 0) < expert
    place = tl.sum(earlier)
    for start in range(0, count, block):
        row = start + tl.arange(0, block)
        own = (tl.minimum(tl.maximum(tl.load(ids + row, row < count, 0), 0), experts) == expert) & (
            row < count
        )
        tl.store(routing + experts + place + tl.cumsum(own.to(tl.int32), 0), row, own)
        place += tl.sum(own.to(tl.int32))
    tl.store(routing + expert, place)


def sort_rows(ids: Tensor, experts: int, routing: Tensor) -> None:
    block, warps = (8192, 16) if len(ids) > 2048 else (1024, 4)
    _sort[(experts + 1,)](ids.contiguous(), routing, len(ids), experts, block, num_warps=warps)


def _routing(ids: Tensor, experts: int, shared: Tensor | None) -> Tensor:
    if shared is None or len(ids) <= MOST_UNSORTED:
        sort_rows(ids, experts, shared := ids.new_empty(experts + 1 + len(ids), dtype=torch.int32))
    return shared


@triton.jit
def _tma_product(  # type: ignore[no-untyped-def]
    left,
    inside,
    tiles,
    expert,
    column,
    terms,
    width: tl.constexpr,
    depth: tl.constexpr,
    by_columns: tl.constexpr,
):
    """TMA loads the weights, and the rows beyond an expert's last are not read."""
    total = tl.zeros([left.shape[0], width], tl.float32)
    for start in range(0, terms, depth):
        rows = tl.load(left[:, None] + start + tl.arange(0, depth)[None, :], inside[:, None], 0.0)
        if by_columns:
            weights = tiles.load([expert, column, start]).reshape(width, depth).T
        else:
            weights = tiles.load([expert, start, column]).reshape(depth, width)
        total = tl.dot(rows, weights, total)
    return total


@triton.jit
def _tile(  # type: ignore[no-untyped-def]
    left, pointers, layout, form, tiles, routing, out, repeats, experts, columns, expert, first, stop,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr, precision: tl.constexpr, by_columns: tl.constexpr,
):  # fmt: skip
    place, start = first + tl.arange(0, height), tl.program_id(0) % tl.cdiv(columns, width) * width
    row, column = tl.load(routing + experts + 1 + tl.minimum(place, stop - 1)), start + tl.arange(0, width)
    left += (row // repeats).to(tl.int64) * form[1]
    held, terms = (column % columns).to(tl.int64), tl.where(expert < experts, form[1], 0)
    out += row.to(tl.int64) * columns
    if tiles is None:
        total = tile_product(
            left, pointers, layout, form, expert.to(tl.int64), held, 0, terms, depth, precision
        )
        tl.store(out[None, :] + column[:, None], total, (place < stop)[None, :] & (column < columns)[:, None])
    else:
        total = _tma_product(left, place < stop, tiles, expert, start, terms, width, depth, by_columns)
        tl.store(out[:, None] + column[None, :], total, (place < stop)[:, None] & (column < columns)[None, :])


@triton.jit
def _matmul(  # type: ignore[no-untyped-def]
    left, pointers, layout, form, tiles, routing, out, repeats, experts, columns, slots: tl.constexpr,
    by_columns: tl.constexpr, height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr, precision: tl.constexpr,
):  # fmt: skip
    # Each expert's rows are cut into tiles. One more slot takes the rows that no expert has, and gives zeros.
    slot = tl.arange(0, slots)
    stops = tl.load(routing + slot, slot <= experts, 0)
    starts = tl.load(routing + slot - 1, (slot > 0) & (slot <= experts), 0)
    tile_counts = (stops - starts + height - 1) // height
    tile_stops = tl.cumsum(tile_counts, 0)
    tile = tl.program_id(0) // tl.cdiv(columns, width)
    expert = tl.sum((tile_stops <= tile).to(tl.int32), 0)
    if expert > experts:
        return
    first = tl.sum(tl.where(slot == expert, starts + (tile - tile_stops + tile_counts) * height, 0), 0)
    stop = tl.sum(tl.where(slot == expert, stops, 0), 0)
    if tiles is not None and stop - first <= height // 2:
        _tile(
            left, pointers, layout, form, tiles, routing, out, repeats, experts, columns, expert, first, stop,
            height // 2, width, depth, precision, by_columns,
        )  # fmt: skip
    else:
        _tile(
            left, pointers, layout, form, tiles, routing, out, repeats, experts, columns, expert, first, stop,
            height, width, depth, precision, by_columns,
        )  # fmt: skip


def _described(matrix: Matrix, height: int, width: int, depth: int, **_: object) -> TensorDescriptor | None:
    """The tiles of wide weights for Hopper's TMA, which pays for many rows."""
    by_columns = matrix.codes.stride(2) == 1
    weights, block = (matrix.codes, [1, width, depth]) if by_columns else (matrix.codes.mT, [1, depth, width])
    is_aligned = weights.is_contiguous() and weights.shape[2] % 8 == 0 == weights.data_ptr() % 16
    is_suited = matrix.kind == WIDE and height == 128 and matrix.terms % depth == 0 and is_aligned
    is_suited = is_suited and has_tma(weights.device)
    return TensorDescriptor.from_tensor(weights, block) if is_suited else None


def routed_matmul(
    left: Tensor, matrix: Matrix, ids: Tensor, among: int, routing: Tensor | None, invariant: bool = False
) -> Tensor:
    left, count, experts = left.contiguous(), len(ids), len(matrix.codes)
    if count <= min(MOST_UNSORTED, among) and suits_gemv(left, matrix) and not invariant:
        return routed_gemv(left, matrix, ids.contiguous())
    out = left.new_empty(count, matrix.columns)
    tile = tiling(triton.cdiv(3 * count, 2 * among), matrix.kind, left.itemsize, shared_bytes(left.device))
    tile |= {"width": 64, "num_warps": 4} if matrix.columns <= 64 else {}
    tiles = None if invariant else _described(matrix, **tile)
    most_tiles = min(count, count // tile["height"] + experts + 1)
    _matmul[(most_tiles * triton.cdiv(matrix.columns, tile["width"]),)](
        left, matrix.pointers, matrix.layout, matrix.form(tile["depth"]), tiles,
        _routing(ids, experts, routing), out, count // len(left), experts, matrix.columns,
        triton.next_power_of_2(experts + 1), matrix.codes.stride(2) == 1, **tile,
    )  # fmt: skip
    return out


@triton.jit
def _outer(  # type: ignore[no-untyped-def]
    left, right, routing, out, repeats, experts, row_count, columns,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr, precision: tl.constexpr,
):  # fmt: skip
    expert, column_tiles = tl.program_id(1), tl.cdiv(columns, width)
    first, stop = tl.load(routing + expert - 1, expert > 0, 0), tl.load(routing + expert)
    row = (tl.program_id(0) // column_tiles * height + tl.arange(0, height))[:, None]
    column = (tl.program_id(0) % column_tiles * width + tl.arange(0, width))[None, :]
    total = tl.zeros([height, width], tl.float32)
    for start in range(first, stop, depth):
        inside = start + tl.arange(0, depth) < stop
        term = tl.load(routing + experts + 1 + start + tl.arange(0, depth), inside, 0)
        lefts = left + (term // repeats[0]).to(tl.int64)[None, :] * row_count + row
        rights = right + (term // repeats[1]).to(tl.int64)[:, None] * columns + column
        lefts = tl.load(lefts, (row < row_count) & inside[None, :], 0.0)
        total = tl.dot(lefts, tl.load(rights, inside[:, None] & (column < columns), 0.0), total, precision)
    out += (expert.to(tl.int64) * row_count + row) * columns + column
    tl.store(out, total, (row < row_count) & (column < columns))


def routed_outer(left: Tensor, right: Tensor, ids: Tensor, experts: int, routing: Tensor | None) -> Tensor:
    shape, repeats = (left.shape[1], right.shape[1]), (len(ids) // len(left), len(ids) // len(right))
    routing = _routing(ids, experts, routing)
    if left.dtype == torch.bfloat16 and has_grouped_mm(left.device) and shape[0] % 8 == 0 == shape[1] % 8:
        # PyTorch's kernel is faster by more than these copies cost.
        order = routing[experts + 1 :]
        left, right = (
            rows.index_select(0, order // own) for rows, own in zip((left, right), repeats, strict=True)
        )
        return torch.nn.functional.grouped_mm(left.T, right, offs=routing[:experts])
    tile = tiling(shape[0], WIDE, left.itemsize, min(2**17, shared_bytes(left.device)))
    tiles = triton.cdiv(shape[0], tile["height"]) * triton.cdiv(shape[1], tile["width"])
    _outer[tiles, experts](
        left.contiguous(), right.contiguous(), routing, out := left.new_empty(experts, *shape),
        tuple(map(tl.constexpr, repeats)), experts, *shape, **tile,
    )  # fmt: skip
    return out
