"""The sum of several dense CUDA tensors in one pass over memory."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _kernel(parts, out, size, count: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for number in tl.static_range(count):
        total += tl.load(parts[number] + index, index < size).to(tl.float32)
    tl.store(out + index, total, index < size)


def fused_sum(parts: Sequence[Tensor], out: Tensor) -> None:
    _kernel[(triton.cdiv(out.numel(), BLOCK),)](tuple(parts), out, out.numel(), len(parts), BLOCK)
