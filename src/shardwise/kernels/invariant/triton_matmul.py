"""A matmul in which one block adds all terms of a result, in their order. So the size of the tiles changes no bit."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardwise.kernels.support import has_tma, shared_bytes

BAND = tl.constexpr(8)  # this many tiles of rows take the same columns in turn, which the cache then has
# The height, width and depth of a tile, and the stages of its loads. They were swept on an H100.
_TILES = [(128, 256, 64, 3), (128, 128, 64, 5), (128, 64, 128, 4), (64, 128, 64, 6), (128, 32, 128, 5)]
_TILES += [(64, 64, 128, 6), (64, 32, 128, 8), (64, 16, 128, 8)]
_LOW_TILES = [(64, 128, 64, 6), (16, 64, 128, 6), (16, 32, 256, 4)]


@triton.jit
def _corner(index, rows, columns, height: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    in_band = BAND * tl.cdiv(columns, width)
    first = index // in_band * BAND
    count = tl.minimum(tl.cdiv(rows, height) - first, BAND)
    return (first + index % count) * height, index % in_band // count * width


@triton.jit(do_not_specialize=["rows"])
def _by_pointers(  # type: ignore[no-untyped-def]
    left, right, bias, out, rows, columns, terms, left_strides, right_strides, is_even: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    top, start = _corner(tl.program_id(0), rows, columns, height, width)
    row, column = (top + tl.arange(0, height)).to(tl.int64), (start + tl.arange(0, width)).to(tl.int64)
    term = tl.arange(0, depth)
    left += (row % rows)[:, None] * left_strides[0] + term * left_strides[1]
    right += term[:, None] * right_strides[0] + (column % columns) * right_strides[1]
    total = tl.zeros([height, width], tl.float32)
    for first in range(0, terms, depth):
        exists = (term < terms - first) | is_even
        total = tl.dot(
            tl.load(left, exists[None, :], 0.0), tl.load(right, exists[:, None], 0.0), total, "ieee"
        )
        left += depth * left_strides[1]
        right += depth * right_strides[0]
    if bias is not None:
        total += tl.load(bias + column % columns).to(tl.float32)
    tl.store(out + row[:, None] * columns + column, total, (row < rows)[:, None] & (column < columns))


@triton.jit(do_not_specialize=["rows"])
def _by_descriptors(  # type: ignore[no-untyped-def]
    left,
    right,
    bias,
    out,
    rows,
    columns,
    terms,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
):
    """Each block stays and takes one tile after the other, so a tile's loads overlap the last one's stores."""
    tiles = tl.cdiv(rows, height) * tl.cdiv(columns, width)
    stored = tl.program_id(0) - tl.num_programs(0)  # with a counter of its own, Triton can overlap them
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, start = _corner(index, rows, columns, height, width)
        total = tl.zeros([height, width], tl.float32)
        for first in range(0, terms, depth):
            total = tl.dot(left.load([top, first]), right.load([start, first]).T, total)
        stored += tl.num_programs(0)
        top, start = _corner(stored, rows, columns, height, width)
        if bias is not None:
            total += tl.load(bias + (start + tl.arange(0, width)) % columns).to(tl.float32)
        out.store([top, start], total.to(out.dtype))


def tiling(rows: int, columns: int, itemsize: int, gpu: torch.device) -> dict[str, Any]:
    """The largest tiles that still give most of the chip's processors work."""
    tiles = _TILES[5 * (itemsize > 2) :] if rows > 32 else _LOW_TILES
    for height, width, depth, stages in tiles:  # noqa: B007
        if height < 2 * max(64, rows) and triton.cdiv(rows, height) * triton.cdiv(columns, width) >= 96:
            break
    depth, warps = depth * 2 // itemsize, max(4, width // 32)
    while stages * (height + width) * depth * itemsize > shared_bytes(gpu):
        stages, depth = (stages - 1, depth) if stages > 3 else (stages, depth // 2)
    return {"height": height, "width": width, "depth": depth, "num_warps": warps, "num_stages": stages}


def _is_aligned(matrix: Tensor) -> bool:
    return (
        matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1]
        and not (matrix.data_ptr() % 16 or matrix.stride(0) % 8)
    )


def uncut_matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    (rows, terms), columns, gpu = left.shape, right.shape[1], left.device
    out, tile = left.new_empty(rows, columns), tiling(rows, columns, left.itemsize, gpu)
    height, width, depth = tile["height"], tile["width"], tile["depth"]
    tiles, bias = (
        triton.cdiv(rows, height) * triton.cdiv(columns, width),
        bias if bias is None else bias.contiguous(),
    )
    if height == 128 and has_tma(gpu) and all(map(_is_aligned, (left, right.T, out))):
        blocks = zip((left, right.T, out), ([height, depth], [width, depth], [height, width]), strict=True)
        *operands, result = (TensorDescriptor.from_tensor(*block) for block in blocks)
        count = min(tiles, torch.cuda.get_device_properties(gpu).multi_processor_count)
        _by_descriptors[(count,)](*operands, bias, result, rows, columns, terms, **tile)
    else:
        _by_pointers[(tiles,)](
            left, right, bias, out, rows, columns, terms, left.stride(), right.stride(), terms % depth == 0, **tile
        )  # fmt: skip
    return out
