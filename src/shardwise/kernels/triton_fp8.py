"""Many rows times FP8 weights on the FP8 matrix units, for which the rows are rounded to FP8 too."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.kernels.support import has_fp8_in_blocks
from shardwise.kernels.triton_weights import Matrix

BLOCK = 128  # the terms that share a scale, in checkpoints with blocks


def suits_fp8(matrix: Matrix) -> bool:
    if matrix.groups is not None or matrix.columns % 16 or matrix.terms % 16:
        return False
    if matrix.block == matrix.terms:
        return matrix.terms <= 2**15
    is_in_squares = matrix.block == BLOCK == matrix.layout[5] and matrix.terms % (4 * BLOCK) == 0
    return is_in_squares and has_fp8_in_blocks(matrix.codes.device)


@triton.jit(do_not_specialize=["count"])
def _round(left, codes, scales, count, terms: tl.constexpr, blocks: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row, number = tl.program_id(0).to(tl.int64), tl.program_id(1) * blocks + tl.arange(0, blocks)
    term = number[:, None] * block + tl.arange(0, block)[None, :]
    numbers = tl.load(left + tl.minimum(row, count - 1) * terms + term, term < terms, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(numbers), 1) * (1 / 448), 2.0**-100)
    tl.store(codes + row * terms + term, numbers * (1 / scale)[:, None], term < terms)
    tl.store(scales + number * tl.num_programs(0) + row, scale, number * block < terms)


def fp8_matmuls(left: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor]) -> list[Tensor]:
    """The rows get a scale for each of the weights' blocks. cuBLAS takes them in fours."""
    (count, terms), block = left.shape, triton.next_power_of_2(matrices[0].block)
    padded, blocks = count + -count % 4, max(1, 4096 // block)
    rounded = left.new_empty((padded, terms), dtype=torch.float8_e4m3fn)
    scales = left.new_empty((triton.cdiv(terms, block), padded), dtype=torch.float32)
    _round[padded, triton.cdiv(terms, blocks * block)](
        left, rounded, scales, count, terms, blocks, block, num_warps=max(4, block // 1024)
    )
    outs = []
    for matrix, bias in zip_longest(matrices, biases):
        codes, own = matrix.codes.view(rounded.dtype).T, matrix.pointers[1].float()
        if len(scales) == 1:
            own = own.expand(-1, matrix.layout[5]).reshape(1, -1).contiguous()
            out = torch_compat.scaled_mm(rounded, codes, scales.view(-1, 1), own, bias, None, left.dtype)
        else:
            out = torch_compat.scaled_mm(rounded, codes, scales.T, own.T, out_dtype=left.dtype)
            out = out if bias is None else out.add_(bias)
        outs.append(out[:count])
    return outs
