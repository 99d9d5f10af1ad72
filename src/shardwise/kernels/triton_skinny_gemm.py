"""A few rows times several matrices, as in decoding. One launch reads all matrices, at the speed of memory."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shardwise.kernels.skinny_gemm import WIDEST_MERGED
from shardwise.kernels.support import starts_early
from shardwise.kernels.triton_early import await_earlier

ROWS = 16  # the fewest that the matrix units take


@triton.jit
def _columns(  # type: ignore[no-untyped-def]
    left, right, bias, out, first, columns, pitch, rows,
    terms: tl.constexpr, biased: tl.constexpr, most: tl.constexpr, width: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    column, term, row = first + tl.arange(0, width), tl.arange(0, depth), tl.arange(0, most)
    right += tl.minimum(column, columns - 1)[:, None].to(tl.int64) * pitch + term[None, :]
    total = tl.zeros([width, depth if most == 1 else most], tl.float32)
    if most == 1:  # the matrices are weights, which no kernel under way can be writing
        early = tl.load(right, (term < terms)[None, :] | (terms >= depth), 0.0, eviction_policy="evict_first")
        await_earlier()
        row_start = tl.load(left + term, (term < terms) | (terms >= depth), 0.0)
        total += early.to(tl.float32) * row_start.to(tl.float32)[None, :]
    for start in range(depth if most == 1 else 0, terms, depth):
        inside = (term < terms - start) | (terms % depth == 0)
        weights = tl.load(right + start, inside[None, :], 0.0, eviction_policy="evict_first")
        if most == 1:
            total += (
                weights.to(tl.float32) * tl.load(left + start + term, inside, 0.0).to(tl.float32)[None, :]
            )
        else:
            at = left + start + row[None, :] * terms + term[:, None]
            total = tl.dot(weights, tl.load(at, inside[:, None] & (row < rows)[None, :], 0.0), total)
    result = tl.sum(total, 1, keep_dims=True) if most == 1 else total
    if biased:
        result += tl.load(bias + column, column < columns).to(tl.float32)[:, None]
    is_wanted = (column < columns)[:, None] & (row < rows)[None, :]
    tl.store(out + row[None, :] * columns + column[:, None], result, is_wanted)


@triton.jit(do_not_specialize=["rows"])
def _kernel(  # type: ignore[no-untyped-def]
    left, rights, biases, outs, columns, pitches, rows, count: tl.constexpr,
    terms: tl.constexpr, biased: tl.constexpr, most: tl.constexpr, width: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * width
    for at in tl.static_range(count):
        if (first >= 0) & (first < columns[at]):
            _columns(
                left, rights[at], biases[at], outs[at], first, columns[at], pitches[at], rows,
                terms, biased, most, width, depth,
            )  # fmt: skip
        first -= (columns[at] + width - 1) // width * width


def _tile(rows: int, terms: int, columns: int) -> tuple[int, int, int, int]:
    """A block's rows, columns and terms, and the loads that it has under way. They were swept on an H100."""
    if rows > ROWS:
        most = triton.next_power_of_2(rows)
        return (most, 128, 128, 3) if columns > WIDEST_MERGED else (most, 64, 128, 4)
    return (1, 2, min(2048, triton.next_power_of_2(terms)), 1) if rows == 1 else (ROWS, 64, 128, 6)


def fused_skinny_gemm(left: Tensor, rights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """`left` and the biases are dense, and so is each column of the matrices."""
    (rows, terms), columns = left.shape, tuple(right.shape[1] for right in rights)
    outs = tuple(left.new_empty(rows, count) for count in columns)
    most, width, depth, stages = _tile(rows, terms, sum(columns))
    pitches = tuple(right.stride(1) for right in rights)
    _kernel[(sum(triton.cdiv(count, width) for count in columns),)](
        left, tuple(rights), tuple(biases or rights), outs, columns, pitches, rows, len(rights),
        terms, bool(biases), most, width, depth,
        num_stages=stages, launch_pdl=rows == 1 and starts_early(left.device),
    )  # fmt: skip
    return list(outs)
