"""Float32 matmuls on AMX tiles or through oneDNN, for the CPUs on which PyTorch's default library is slower."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels.native import processor_line
from shardwise.kernels.tiles import SHORTEST_SIDE, has_tiles, tile_product

# Below these, the longer call outweighs the faster kernel.
FEWEST_ROWS, LEAST_MULTIPLICATIONS = 16, 2**23
# oneDNN wants the left operand by rows. Copying it pays from this many columns on, and takes at most this much memory.
FEWEST_COLUMNS_TO_COPY, BLOCK_BYTES = 128, 2**25


class Kernel(NamedTuple):
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # left, right and bias
    takes: Callable[[Tensor, Tensor], bool]
    wants_rows: bool  # it copies a left operand that is transposed


def kernel() -> Kernel:
    return _TILES if has_tiles() else _ONEDNN


@functools.cache
def _prefers_onednn() -> bool:
    """MKL keeps its AVX-512 kernels for Intel's processors. This is not timed, so that every run rounds alike."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and is_wide and "AuthenticAMD" in processor_line("vendor_id")


def suits(dtype: torch.dtype, rows: int, terms: int, columns: int) -> bool:
    if dtype != torch.float32 or rows < FEWEST_ROWS or rows * terms * columns < LEAST_MULTIPLICATIONS:
        return False
    return min(rows, terms, columns) >= SHORTEST_SIDE if has_tiles() else _prefers_onednn()


def product(left: Tensor, right: Tensor) -> Tensor:
    if not (own := kernel()).takes(left, right):
        return torch.mm(left, right)
    step = _block_rows(right)
    if not _must_copy(own, left) or len(left) <= step:
        return own.multiply(left, right, None)
    result = left.new_empty(len(left), right.shape[1])
    for target, rows in zip(result.split(step), left.split(step), strict=True):
        target.copy_(own.multiply(rows, right, None))
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if not (own := kernel()).takes(left, right):
        return total.addmm_(left, right)
    step = _block_rows(right)
    for target, rows in zip(total.split(step), left.split(step), strict=True):
        target.add_(own.multiply(rows, right, None))
    return total


def biased_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_plain = (own := kernel()).takes(left, right) and not _must_copy(own, left)
    if is_plain and bias.shape == right.shape[1:] and bias.is_contiguous() and not bias.is_neg():
        return own.multiply(left, right, bias)
    return torch.addmm(bias, left, right)


def _block_rows(right: Tensor) -> int:
    return max(FEWEST_ROWS, BLOCK_BYTES // (right.itemsize * max(right.shape)))


def _must_copy(own: Kernel, left: Tensor) -> bool:
    return own.wants_rows and not left.is_contiguous()


def _tiles_take(left: Tensor, right: Tensor) -> bool:
    return 1 in left.stride() and 1 in right.stride()


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), right.T, bias, "none", [], "")


def _onednn_takes(left: Tensor, right: Tensor) -> bool:
    rows, columns = right.shape
    is_dense = min(rows, columns) > 1 and right.stride() in ((columns, 1), (1, rows))
    return is_dense and (left.is_contiguous() or columns >= FEWEST_COLUMNS_TO_COPY)


_TILES = Kernel(tile_product, _tiles_take, wants_rows=False)
_ONEDNN = Kernel(_onednn_product, _onednn_takes, wants_rows=True)
