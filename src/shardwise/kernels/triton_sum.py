"""The sum of several CUDA tensors in one pass over memory."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    parts, out, size, width, pitch, count: tl.constexpr, has_gaps: tl.constexpr, block: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    at = index // width * pitch + index % width if has_gaps else index
    total = tl.zeros([block], tl.float32)
    for number in tl.static_range(count):
        total += tl.load(parts[number] + at, index < size).to(tl.float32)
    tl.store(out + index, total, index < size)


def _rows(part: Tensor) -> tuple[int, int] | None:
    """The length of dense rows and the distance between them, if the tensor consists of such rows."""
    if part.is_contiguous():
        return part.numel(), part.numel()
    dense = next(dim for dim in range(1, part.ndim + 1) if part[(0,) * dim].is_contiguous())
    try:
        rows = part.view(-1, math.prod(part.shape[dense:]))
    except RuntimeError:
        return None
    return rows.shape[1], rows.stride(0)


def fused_sum(parts: Sequence[Tensor], out: Tensor) -> None:
    """`out` is dense."""
    rows, *others = set(map(_rows, parts))
    if rows is None or others:
        parts, rows = [part.contiguous() for part in parts], (out.numel(), out.numel())
    grid = (triton.cdiv(out.numel(), BLOCK),)
    _kernel[grid](tuple(parts), out, out.numel(), *rows, len(parts), rows[0] != rows[1], BLOCK)


@triton.jit
def _rows_kernel(parts, wanted, rows, out, width, count: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    at, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    row = at if rows is None else tl.load(rows + at)
    total = tl.zeros([block], tl.float32)
    for number in tl.static_range(count):
        is_read = (column < width) & tl.load(wanted + row * count + number)
        total += tl.load(parts[number] + row * width + column, is_read, 0.0).to(tl.float32)
    tl.store(out + at * width + column, total, column < width)


def sum_of_rows(parts: Sequence[Tensor], wanted: Tensor, rows: Tensor | None, out: Tensor) -> None:
    """These rows of the sum, or all. Row `r` of part `p` is read only if `wanted[r, p]`. All tensors are dense."""
    if out.numel():
        _rows_kernel[len(out), triton.cdiv(out.shape[1], BLOCK)](
            tuple(parts), wanted, rows, out, out.shape[1], len(parts), BLOCK
        )
