"""One row times quantized matrices or its experts' matrices, as in decoding, at the speed of memory.

To keep up with memory, a weight may cost about four instructions. So codes are read as 32-bit words, and a field that
is masked out of a word is taken for a subnormal float. The row's numbers are scaled up to make up for that.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.quantized import codes_per_byte
from shardwise.kernels.support import starts_early
from shardwise.kernels.triton_early import await_earlier
from shardwise.kernels.triton_weights import WIDE, Matrix, scale_at

CHUNK = 16  # the bytes of codes that a thread reads at once, under one scale


def suits_gemv(left: Tensor, matrix: Matrix) -> bool:
    if matrix.kind == WIDE:
        return matrix.codes.stride(-1) == 1
    is_in_chunks = matrix.groups is None and matrix.block % (CHUNK * codes_per_byte(matrix.kind)) == 0
    return is_in_chunks and left.itemsize == 2 and left.data_ptr() % 8 == 0 == matrix.codes.data_ptr() % 4


@triton.jit
def _wide_sums(left, codes, terms: tl.constexpr, depth: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros([codes.shape[0], depth], tl.float32)
    for start in range(0, terms, depth):
        term = start + tl.arange(0, depth)[None, :]
        inside = (term < terms) | (terms % depth == 0)
        weights = tl.load(codes[:, None] + term, inside, 0.0, eviction_policy="evict_first")
        total += weights.to(tl.float32) * tl.load(left + term, inside, 0.0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def _narrow_sums(left, codes, scales, zeros, place, form, depth: tl.constexpr):  # type: ignore[no-untyped-def]
    kind: tl.constexpr = form[0]
    bits: tl.constexpr = 4 if kind == "uint4" or kind == "fp4" else 8
    fields: tl.constexpr = 32 // bits
    is_float: tl.constexpr = kind == "fp8" or kind == "fp4"
    chunks: tl.constexpr = form[1] // (4 * fields)
    step: tl.constexpr = depth // (4 * fields)
    # A word's numbers come in two loads. With one, Triton would deal them to other threads than the word.
    words, halves = (
        codes.to(tl.pointer_type(tl.int32)),
        left.to(tl.pointer_type(tl.int64 if bits == 4 else tl.int32)),
    )
    per_half: tl.constexpr = fields // 2
    total = tl.zeros([step, codes.shape[0]], tl.float32)
    for start in range(0, chunks, step):
        chunk = start + tl.arange(0, step)
        inside = (chunk < chunks) | (chunks % step == 0)
        at = 4 * chunk[:, None, None] + tl.arange(0, 4)[None, None, :]
        word = tl.load(words[None, :, None] + at, inside[:, None, None], 0, eviction_policy="evict_first")
        block = place[None, :] + (tl.minimum(chunk, chunks - 1) // (form[4] // (4 * fields)))[:, None]
        scale = scale_at(scales + block)
        zero = tl.load(zeros + block).to(tl.float32) if form[2] else 8.0 if kind == "uint4" else 128.0
        if kind == "int8":
            word ^= -0x7F7F7F80
            zero += 128.0 * form[2]
        sums, plain = tl.zeros(word.shape, tl.float32), tl.zeros(at.shape, tl.float32)
        for field in tl.static_range(fields):
            if field % per_half == 0:
                half = tl.load(halves + 2 * at + field // per_half, inside[:, None, None], 0)
            number = (
                (half >> 16 * (field % per_half))
                .to(tl.int16)
                .to(left.dtype.element_ty, bitcast=True)
                .to(tl.float32)
            )
            plain += number
            if is_float:  # the sign goes to the top, and the exponent to the bottom of float32's
                moved = word << (32 - bits * (field + 1))
                weight = (moved >> 4) & -0x78100000 if kind == "fp8" else (moved >> 6) & -0x7E400000
                sums += weight.to(tl.float32, bitcast=True) * (number * 2.0**70)
            else:
                weight = (word >> bits * field // 16 * 16) & (2**bits - 1) << bits * field % 16
                sums += weight.to(tl.float32, bitcast=True) * (number * 2.0 ** (80 - bits * field % 16))
        if is_float:
            total += tl.sum(sums, 2) * 2.0 ** (50 if kind == "fp8" else 56) * scale
        else:
            total += (tl.sum(sums, 2) * 2.0**69 - zero * tl.sum(plain, 2)) * scale
    return tl.sum(total, 0)


@triton.jit
def _columns(left, pointers, layout, form, expert, column, depth: tl.constexpr):  # type: ignore[no-untyped-def]
    codes = pointers[0] + expert * layout[0] + column * layout[1]
    if form[0] == "wide":
        sums = _wide_sums(left, codes, form[1], depth)
    else:
        place = expert * layout[3] + column // layout[5] * layout[4]
        sums = _narrow_sums(left, codes, pointers[1], pointers[2], place, form, depth)
    return sums


@triton.jit
def _siblings(  # type: ignore[no-untyped-def]
    left,
    pointers,
    layouts,
    form,
    biases,
    outs,
    columns,
    count: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    releases: tl.constexpr,
):
    await_earlier(releases)
    first = tl.program_id(0) * width
    for at in tl.static_range(count):
        if (first >= 0) & (first < columns[at]):
            column = first + tl.arange(0, width)
            held = tl.minimum(column, columns[at] - 1).to(tl.int64)
            sums = _columns(left, pointers[at], layouts[at], form, 0, held, depth)
            if biases is not None:
                sums += tl.load(biases[at] + held).to(tl.float32)
            tl.store(outs[at] + column, sums, column < columns[at])
        first -= (columns[at] + width - 1) // width * width


@triton.jit
def _routed(  # type: ignore[no-untyped-def]
    left,
    pointers,
    layout,
    form,
    ids,
    out,
    repeats,
    experts,
    columns,
    width: tl.constexpr,
    depth: tl.constexpr,
    releases: tl.constexpr,
):
    await_earlier(releases)
    row, column = tl.program_id(1), tl.program_id(0) * width + tl.arange(0, width)
    expert, sums = tl.maximum(tl.load(ids + row), 0).to(tl.int64), tl.zeros([width], tl.float32)
    if expert < experts:
        held = tl.minimum(column, columns - 1).to(tl.int64)
        sums = _columns(left + row // repeats * form[1], pointers, layout, form, expert, held, depth)
    tl.store(out + row * columns + column, sums, column < columns)


def _tile(matrix: Matrix) -> tuple[int, int, int]:
    """A block's columns and terms, and its warps. They were swept on an H200."""
    if matrix.kind == WIDE:
        return 4, min(1024, triton.next_power_of_2(matrix.terms)), 4
    per_byte = codes_per_byte(matrix.kind)
    per_warp = 32 * CHUNK * per_byte
    warps = min(4 // per_byte, triton.next_power_of_2(triton.cdiv(matrix.terms, per_warp)))
    return 4 * per_byte, warps * per_warp, warps


def _releases(matrix: Matrix) -> bool:
    """Blocks that start while this kernel runs are spread unevenly, which slows those that must dequantize."""
    return matrix.kind == WIDE


def gemv(left: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor]) -> list[Tensor]:
    """The matrices are alike but for their columns."""
    columns, (width, depth, warps) = tuple(matrix.columns for matrix in matrices), _tile(matrices[0])
    outs = tuple(left.new_empty(1, count) for count in columns)
    pointers, layouts = zip(*((matrix.pointers, matrix.layout) for matrix in matrices), strict=True)
    _siblings[(sum(triton.cdiv(count, width) for count in columns),)](
        left, pointers, layouts, matrices[0].form(depth), tuple(biases) or None, outs, columns,
        len(matrices), width, depth, _releases(matrices[0]),
        num_warps=warps, num_stages=1, launch_pdl=starts_early(left.device),
    )  # fmt: skip
    return list(outs)


def routed_gemv(left: Tensor, matrix: Matrix, ids: Tensor) -> Tensor:
    out, (width, depth, warps) = left.new_empty(len(ids), matrix.columns), _tile(matrix)
    _routed[triton.cdiv(matrix.columns, width), len(ids)](
        left, matrix.pointers, matrix.layout, matrix.form(depth), ids, out, len(ids) // len(left),
        len(matrix.codes), matrix.columns, width, depth, _releases(matrix),
        num_warps=warps, num_stages=1, launch_pdl=starts_early(left.device),
    )  # fmt: skip
    return out
