"""How fast a device and a link are, and the nominal figures for those that nobody has measured or described."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

# Pairs of a size and the rate at that size, by rising size.
Curve = tuple[tuple[float, float], ...]
# What a curve's size is. Where that is bytes, the rate is bytes a second, and otherwise operations a second.
KERNELS = {
    "square": "the side of a square matmul",
    "thin": "the rows of a skinny GEMM, whose large matrix is in no cache",
    "lone_thin": "as for `thin`, while the other devices of its chip rest",
    **{
        f"{kind}attention{direction}": "the length of the sequence"
        for kind in ("", "causal_", "masked_")
        for direction in ("", "_backward")
    },
    **{
        f"{kind}convolution{direction}": "the channels, in or out, whichever are fewer"
        for kind in ("", "pointwise_")
        for direction in ("", "_backward")
    },
    **{f"depthwise_convolution{direction}": "the elements of the window" for direction in ("", "_backward")},
    "stream": "the bytes that an addition reads and writes",
    "function": "the bytes that a function such as an exponential reads and writes",
    "pooling": "the bytes that max pooling reads and writes",
    "fresh": "the bytes of new memory that are written for the first time",
    "optimizer": "the bytes that AdamW reads and writes",
    "python": "the iterations of a plain loop in the host's Python",
}
TYPES = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class Speed:
    """Operations a second in large 32-bit and 16-bit matmuls, bytes a second of memory, seconds to start an op.

    `curves` are measurements, under names such as `square.float32`. They include the time to start the op.
    """

    flops: float
    half_flops: float
    bandwidth: float
    overhead: float
    curves: tuple[tuple[str, Curve], ...] = ()
    has_fp8: bool = False  # known only from a data sheet. Its matmuls are twice as fast as 16-bit ones

    def __hash__(self) -> int:
        return hash((self.flops, self.bandwidth))

    def scaled(self, factor: float) -> "Speed":
        curves = tuple(
            (name, tuple((size, rate * factor) for size, rate in curve)) for name, curve in self.curves
        )
        return Speed(
            self.flops * factor, self.half_flops * factor, self.bandwidth * factor, self.overhead, curves
        )

    @cached_property
    def named(self) -> dict[str, Curve]:
        return dict(self.curves)


def rate_at(curve: Curve, size: float) -> float:
    """Linear between the logarithms of the nearest points, and level beyond the ends."""
    at = bisect_left(curve, (size,))
    if at in (0, len(curve)):
        return curve[at and -1][1]
    (low, slower), (high, faster) = curve[at - 1 : at + 1]
    return slower * (faster / slower) ** (math.log(size / low) / math.log(high / low))


@dataclass(frozen=True)
class Link:
    """Seconds for an empty transfer, and bytes a second into each device.

    A link `is_background` if the devices can compute while it works.
    """

    latency: float
    bandwidth: float
    is_background: bool = True

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


# Round figures for a server core and for an H100.
CORE = Speed(flops=8e10, half_flops=8e10, bandwidth=1.2e10, overhead=3e-6)
GPU = Speed(flops=5e13, half_flops=6.5e14, bandwidth=2.7e12, overhead=1e-6)

SHARED_MEMORY = Link(latency=8e-5, bandwidth=4e9, is_background=False)
BETWEEN_SLICES = Link(latency=1e-5, bandwidth=3e11, is_background=False)  # a slice's own processors copy
BETWEEN_GPUS = Link(latency=1.5e-5, bandwidth=1.5e11)
NETWORK = Link(latency=2e-4, bandwidth=1e9)
PINNED = Link(latency=1e-5, bandwidth=2.5e10)  # between pinned host memory and a GPU, each way: PCIe 4
HOST_TO_GPU = Link(latency=5e-5, bandwidth=1e10, is_background=False)
