"""How Triton's kernels read a weight, wide or quantized, and the matmul of one tile of rows with it."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.quantized import FP8, W8A8, codes_per_byte
from shardwise.kernels.support import shared_bytes
from shardwise.kernels.triton_sum import fused_sum

WIDE = "wide"
FEWEST_PROGRAMS = 384


class Matrix(NamedTuple):
    """The arguments of `dequantize`, or a wide weight as `codes`. It has a row for each output."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    groups: Tensor | None = None
    kind: str = WIDE

    @property
    def columns(self) -> int:
        return self.codes.shape[-2]

    @property
    def terms(self) -> int:
        return self.codes.shape[-1] * codes_per_byte(self.kind)

    @property
    def block(self) -> int:
        """The terms that share a scale."""
        return self.terms // (1 if self.scales is None else self.scales.shape[-1])

    @property
    def pointers(self) -> tuple[Tensor, ...]:
        """The codes stand in for the parts that it lacks."""
        return tuple(self.codes if part is None else part for part in self[:4])

    @property
    def layout(self) -> tuple[int, ...]:
        """The strides of the codes. Then, for the scales and for the groups, the strides between experts and between
        rows, and how many rows share one."""
        codes, scales, _, groups = ((0, *part.stride())[-3:] for part in self.pointers)
        sharing = [self.columns // part.shape[-2] for part in self.pointers]
        return *codes, *scales[:2], sharing[1], *groups[:2], sharing[3]

    def form(self, depth: int) -> tuple[tl.constexpr, ...]:
        """What a kernel is compiled for. The last is how many of a tile's terms lie in a row under one scale."""
        span = (
            1
            if self.groups is not None
            else depth
            if self.block == self.terms
            else math.gcd(self.block, depth)
        )
        kind = FP8 if self.kind == W8A8 else self.kind
        form = kind, self.terms, self.zeros is not None, self.groups is not None, self.block, span
        return tuple(map(tl.constexpr, form))


@triton.jit
def scale_at(scales):  # type: ignore[no-untyped-def]
    loaded = tl.load(scales)
    if loaded.dtype == tl.uint8:
        loaded = (loaded.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return loaded.to(tl.float32)


@triton.jit
def _weights(pointers, layout, form, expert, column, start, depth: tl.constexpr):  # type: ignore[no-untyped-def]
    """These columns' weights for `depth` terms, with the values that `dequantize` gives before it rounds them."""
    kind: tl.constexpr = form[0]
    terms: tl.constexpr = form[1]
    span: tl.constexpr = form[5]
    per_byte: tl.constexpr = 2 if kind == "uint4" or kind == "fp4" else 1
    at = start // per_byte + tl.arange(0, depth // per_byte)[None, :]
    codes = pointers[0] + expert * layout[0] + column[:, None] * layout[1] + at * layout[2]
    weights = tl.load(codes, (at < terms // per_byte) | (terms % depth == 0), 0)
    if kind != "wide":
        if per_byte == 2:
            weights = tl.interleave(weights & 15, weights >> 4)
        weights = tl.reshape(weights, [column.shape[0], depth // span, span])
        term = tl.minimum(start + tl.arange(0, depth // span) * span, terms - 1)
        block = (term // form[4])[None, :]
        if form[3]:
            block = tl.load(
                pointers[3] + expert * layout[6] + (column // layout[8] * layout[7])[:, None] + term[None, :]
            )
        place = (expert * layout[3] + (column // layout[5] * layout[4])[:, None] + block)[:, :, None]
        scale = scale_at(pointers[1] + place)
        # Bits are moved into a float, which is faster than converting, and works on chips without narrow types.
        if kind == "fp8":
            bits = (weights.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            weights = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (scale * 2.0**8)
        elif kind == "fp4":
            bits = (weights.to(tl.int16) & 8) << 12 | (weights.to(tl.int16) & 7) << 9
            weights = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14 * scale
        else:
            zero = (
                tl.load(pointers[2] + place).to(tl.float32) if form[2] else 8.0 if kind == "uint4" else 128.0
            )
            zero += 2.0**23 + 128.0 * (kind == "int8" and form[2])
            bits = weights.to(tl.int32) ^ (0x4B000080 if kind == "int8" else 0x4B000000)
            weights = (bits.to(tl.float32, bitcast=True) - zero) * scale
        weights = tl.reshape(weights, [column.shape[0], depth])
    return weights


@triton.jit
def tile_product(  # type: ignore[no-untyped-def]
    left, pointers, layout, form, expert, column, first, stop, depth: tl.constexpr, precision: tl.constexpr
):
    """`left` points at the starts of dense rows. The result has a row for each column: with the weights on the left,
    they go from registers to the matrix units, and the rows may be few."""
    total = tl.zeros([column.shape[0], left.shape[0]], tl.float32)
    for start in range(first, stop, depth):
        term = start + tl.arange(0, depth)[:, None]
        rows = tl.load(left[None, :] + term, (term < form[1]) | (form[1] % depth == 0), 0.0)
        weights = _weights(pointers, layout, form, expert, column, start, depth).to(rows.dtype)
        total = tl.dot(weights, rows, total, input_precision=precision)
    return total


@triton.jit(do_not_specialize=["count", "share"])
def _matmul(  # type: ignore[no-untyped-def]
    left, pointers, layout, form, bias, out, count, columns, share,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr, precision: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * height + tl.arange(0, height)
    column = tl.program_id(1) * width + tl.arange(0, width)
    held = tl.minimum(column, columns - 1).to(tl.int64)
    left += tl.minimum(row, count - 1) * form[1]
    first = tl.program_id(2) * share * depth
    stop = tl.minimum(first + share * depth, form[1])
    total = tile_product(left, pointers, layout, form, 0, held, first, stop, depth, precision)
    out += tl.program_id(2) * count * columns
    if bias is not None:
        total += tl.load(bias + held, first == 0, 0.0).to(tl.float32)[:, None]
    tl.store(
        out + row[None, :] * columns + column[:, None],
        total,
        (row < count)[None, :] & (column < columns)[:, None],
    )


@triton.jit
def _widen(pointers, layout, form, out, columns, width: tl.constexpr, depth: tl.constexpr):  # type: ignore[no-untyped-def]
    steps: tl.constexpr = (form[1] + depth - 1) // depth
    expert, start = tl.program_id(1).to(tl.int64), tl.program_id(0) % steps * depth
    column = (tl.program_id(0) // steps * width + tl.arange(0, width)).to(tl.int64)
    weights = _weights(pointers, layout, form, expert, tl.minimum(column, columns - 1), start, depth)
    term = start + tl.arange(0, depth)[None, :]
    out += (expert * columns + column[:, None]) * form[1] + term
    tl.store(out, weights, (column < columns)[:, None] & (term < form[1]))


def tiling(rows: int, kind: str, itemsize: int, room: int) -> dict[str, Any]:
    """For about this many rows of one matrix, and `room` bytes of shared memory. They were swept on an H200."""
    height = min(128 if itemsize == 2 else 64, max(16, triton.next_power_of_2(rows)))
    width, depth, stages = (128, 64, 4) if height == 128 else (64, 256 // itemsize, 4)
    width *= 2 if height == 128 and kind == WIDE and room >= 192 * 2**10 else 1
    while stages * (height + width) * depth * itemsize > room:
        stages, depth = (3, depth) if stages > 3 else (stages, depth // 2)
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    sizes = {"height": height, "width": width, "depth": depth}
    return sizes | {"precision": precision, "num_warps": max(4, width // 32), "num_stages": stages}


def tiled_matmul(left: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """Dequantizing keeps the chip's cores busy, so the sum is cut until there is work for all of them."""
    out, count = left.new_empty(len(left), matrix.columns), len(left)
    tile = tiling(count, matrix.kind, left.itemsize, shared_bytes(left.device))
    grid = triton.cdiv(count, tile["height"]), triton.cdiv(matrix.columns, tile["width"])
    steps = triton.cdiv(matrix.terms, tile["depth"])
    share = max(2, triton.cdiv(steps, min(8, max(1, FEWEST_PROGRAMS // math.prod(grid)))))
    cuts = triton.cdiv(steps, share)
    parts = out if cuts == 1 else out.new_empty((cuts, *out.shape), dtype=torch.float32)
    _matmul[(*grid, cuts)](
        left, matrix.pointers, matrix.layout, matrix.form(tile["depth"]), bias, parts, *out.shape, share, **tile
    )  # fmt: skip
    if cuts > 1:
        fused_sum(parts.unbind(), out)
    return out


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    *experts, columns, _ = matrix.codes.shape
    out, width, depth = matrix.codes.new_empty((*experts, columns, matrix.terms), dtype=dtype), 16, 256
    tiles = triton.cdiv(columns, width) * triton.cdiv(matrix.terms, depth)
    _widen[tiles, math.prod(experts)](
        matrix.pointers, matrix.layout, matrix.form(depth), out, columns, width, depth
    )
    return out
