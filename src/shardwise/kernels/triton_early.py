"""Programmatic dependent launch: a kernel starts while earlier ones still run, and waits for them before it reads.

Decoding is a chain of kernels that take microseconds. With early starts their launches overlap, and a matmul loads its
first weights during the small kernels before it. Before Hopper, kernels start as usual.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def await_earlier(releases: tl.constexpr = True):  # type: ignore[no-untyped-def]
    """Every block calls this before it writes, or reads what is not a weight. If it `releases`, the next kernel may
    start from here on, and otherwise when the blocks end."""
    if cuda_capability_geq(9):
        if releases:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
