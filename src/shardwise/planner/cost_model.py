"""The prices, in seconds, of ops and of collectives. The planner's three levels all take them from here.

| Level | Prices | Ops | Collectives |
|---|---|---|---|
| estimate.py | every candidate, from a summary of the graph | `work_seconds` | `collective_seconds` |
| costs.py, for the integer program | the layouts of each op on one mesh | `roofline_seconds` | `reshard_seconds` |
| durations.py, for the simulator | the lowered programs of the best candidates | `node_seconds` | `transfer_time` |
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.cluster.speed import Curve, Link, Speed, rate_at
from shardwise.ir.graph import Node
from shardwise.ir.sizes import typical
from shardwise.ir.work import flops, traffic
from shardwise.lowering.count import crossing_bytes, moved_bytes
from shardwise.lowering.program import Transfer
from shardwise.planner.work import Work, arithmetic, is_in_fp8, is_unknown, sides, timed_name, work_of
from shardwise.sharding.layout import PARTIAL, REPLICATED, AxisLayout, Partial, fraction_at, largest_fraction

# Without a curve: the fraction of the peak rate that these kernels reach, and the side at which a matmul reaches half.
EFFICIENCY = {"attention": 0.65, "attention_backward": 0.5, "convolution": 0.7, "convolution_backward": 0.6}
HALF_RATE_SIDE = 16
# A probe is a short burst at a round size. A model's ops meet colder caches, ragged tiles and a chip's power limit.
SLOWER_THAN_PROBES = 1.12
UNTHROTTLED = 0.92  # takes back most of that on a CPU, whose probes are long and whose clock holds
# With cold caches an op takes this many more launches, and moves this fraction of its bytes at the speed of memory.
COLD_LAUNCHES, COLD_PART = 2.0, 0.3
# The fraction of a cheap op's traffic that remains when it is fused or stays in the cache.
FUSED_TRAFFIC = 0.35
# Round figures for kernels/native.c on a server core.
NATIVE_START, NATIVE_SECONDS_PER_ELEMENT, NATIVE_FLOPS, FURTHER_ROW = 2e-7, 1e-9, 2e10, 0.12
LEAST_FRESH_BYTES = 2**25  # from this size on, glibc maps new pages for each tensor
BUCKET_SHARE = 0.1  # the fraction of a link's latency that one gradient in a bucket pays
COPIED_FRACTION = 0.75  # of a collective's bytes, where the devices do the copying themselves
SOCKET_BANDWIDTH = 2e9  # the bytes that a core copies to or from the network in a second
SKEW = 0.7  # equal devices reach a transfer this many latencies apart


class TransferTime(NamedTuple):
    """The seconds for which a transfer occupies its link, and a device at its `Start` and at its `Wait`."""

    link: Link
    background: float
    starting: float
    ending: float


@dataclass(frozen=True)
class CostModel:
    """The prices on a device of this speed: from its measured curves, or else from its four nominal figures."""

    speed: Speed

    def node_seconds(self, node: Node) -> float:
        work = work_of(node)
        return self.work_seconds(
            work._replace(flops=work.flops / 2) if self.speed.has_fp8 and is_in_fp8(node) else work
        )

    def work_seconds(self, work: Work) -> float:
        speed, (kernel, dtype, count, size, side) = self.speed, work
        if kernel == "view":
            return 0.0
        if not count:
            if curve := speed.named.get(kernel):
                return size / rate_at(curve, size)
            return self.streaming_seconds(size, kernel if f"{kernel}.float32" in speed.named else "function")
        floor = speed.overhead + size / speed.bandwidth
        if kernel != "matmul":
            curve = self._curve(kernel, dtype)
            part = next(part for name, part in EFFICIENCY.items() if kernel.endswith(name))
            rate = rate_at(curve, side) / SLOWER_THAN_PROBES if curve else part * self._peak(dtype)
            # One query, or one channel, leaves too little arithmetic for a curve of rates to say much.
            if curve and side < curve[0][0]:
                return floor + count / curve[0][1]
            return max(floor, count / rate)
        square, skinny = self._curve("square", dtype), self._curve("thin", dtype)
        if not (square and skinny):
            return max(floor, speed.overhead + count / self._peak(dtype) * (1 + HALF_RATE_SIDE / side))
        equal = max(math.cbrt(count / 2), square[0][0])
        return SLOWER_THAN_PROBES * max(2 * equal**3 / rate_at(square, equal), count / rate_at(skinny, side))

    def roofline_seconds(self, node: Node, count: float, size: float) -> float:
        """The longer of the arithmetic and the memory traffic, for a shard with `count` flops and `size` bytes.

        The integer program uses this price, which omits the measured curves on purpose: many layouts cost almost the
        same, so the noise of a measurement would choose among them. An unknown op has no other price than its curve.
        """
        if is_unknown(node) and timed_name(node) in self.speed.named:
            return self.work_seconds(work_of(node)._replace(bytes=size))
        if not count:
            return size * FUSED_TRAFFIC / self.speed.bandwidth
        dtype, whole = arithmetic(node)
        return max(count * (whole / flops(node)) / self._peak(dtype), size / self.speed.bandwidth)

    def cold_seconds(self, node: Node) -> float:
        """The time of an op on a device with cold caches. A probe repeats one op, so its caches are warm."""
        if not self.speed.curves:
            return self.node_seconds(node)
        seconds = self.node_seconds(node) * UNTHROTTLED
        cached = max(0, sum(traffic(node)) / self.speed.bandwidth - seconds)
        return seconds + (COLD_LAUNCHES * self.speed.overhead + COLD_PART * cached)

    def native_seconds(self, node: Node) -> float:
        """The time of an op in kernels/native.c. Its matmul reads the matrix as fast as any probe reads memory, which
        PyTorch's matmul of one row does not do on every processor. Each further row adds a little."""
        work = work_of(node)
        if work.kernel == "matmul":
            skinny, stream = (self._curve(kernel, torch.float32) for kernel in ("thin", "stream"))
            rate = max(2 * skinny[0][1] if skinny else self.speed.bandwidth, stream[-1][1] if stream else 0)
            return node.operands[-1].nbytes / rate * (1 + FURTHER_ROW * (sides(node)[0] - 1))
        if work.flops:
            return work.flops / NATIVE_FLOPS
        return (
            0.0
            if node.is_view
            else NATIVE_START + typical(node.operands[-1].numel) * NATIVE_SECONDS_PER_ELEMENT
        )

    def streaming_seconds(self, size: float, kernel: str = "stream") -> float:
        """The time of a kernel that is bound by its bytes, whatever their type."""
        if curve := self.speed.named.get(f"{kernel}.float32"):
            size = max(size, curve[0][0])
            return SLOWER_THAN_PROBES * size / rate_at(curve, size)
        return self.speed.overhead + size / self.speed.bandwidth

    def optimizer_seconds(self, weights: float, state: float) -> float:
        """A step reads and writes these bytes of weights and of state, and reads the gradients."""
        return self.streaming_seconds(3 * weights + 2 * state, "optimizer")

    def page_fault_seconds(self, size: int) -> float:
        curve = self.speed.named.get("fresh.float32")
        return size / rate_at(curve, size) if curve and size >= LEAST_FRESH_BYTES else 0

    def gain_when_alone(self, node: Node) -> float:
        """How much faster the node runs while the other devices of the chip rest."""
        work = work_of(node)
        lone, together = (self._curve(kernel, work.dtype) for kernel in ("lone_thin", "thin"))
        if not (lone and together):
            return 1.0
        side = min(work.side if work.kernel == "matmul" else math.inf, lone[-1][0])
        return max(1.0, rate_at(lone, side) / rate_at(together, side))

    @staticmethod
    def collective_seconds(link: Link, devices: int, size: float, count: float) -> float:
        """The time of `count` all-gathers or reduce-scatters, whose tensors have `size` bytes in all."""
        moved = (devices - 1) / devices if link.is_background else COPIED_FRACTION
        return count * link.latency + size * moved / link.bandwidth if devices > 1 and size else 0.0

    def reshard_seconds(
        self, link: Link, devices: int, size: float, have: AxisLayout, want: AxisLayout, in_bucket: bool
    ) -> float:
        """The time to give a tensor of `size` bytes another layout along one mesh axis."""
        if have == want:
            return 0.0
        if want == PARTIAL:
            gathering = self.reshard_seconds(link, devices, size, have, REPLICATED, False)
            return gathering + 2 * self.speed.overhead + size / self.speed.bandwidth
        if have == REPLICATED:
            return self.speed.overhead
        if not isinstance(have, Partial):
            received = max(fraction_at(want, at) * (1 - fraction_at(have, at)) for at in range(devices))
        elif want == REPLICATED:
            received = 2 * (devices - 1) / devices
        else:
            received = (devices - 1) * largest_fraction((want,))
        return link.latency * (BUCKET_SHARE if in_bucket else 1) + size * received / link.bandwidth

    @staticmethod
    def transfer_time(transfer: Transfer, device: int, cluster: Cluster) -> TransferTime:
        """The time of a lowered transfer, from the exact bytes that this device sends and receives."""
        link, host = cluster.link(transfer.group), cluster.devices[device].host
        if cluster.is_hierarchical and any(cluster.devices[peer].host != host for peer in transfer.group):
            link, directions = cluster.outward(device), (transfer.sends, transfer.receives)
            sizes = [crossing_bytes(transfer, moves, device, cluster) for moves in directions]
            return TransferTime(link, link.seconds(max(sizes)), *(size / SOCKET_BANDWIDTH for size in sizes))
        if link.is_background:
            size = moved_bytes(transfer, transfer.receives or transfer.sends, device, cluster.is_whole_gpus)
            return TransferTime(link, link.seconds(size), 0, 0)
        written, read = copied_bytes(transfer, device)
        return TransferTime(link, 0, link.seconds(written) / 2, link.seconds(read) / 2 + SKEW * link.latency)

    def _peak(self, dtype: torch.dtype) -> float:
        speed = self.speed
        if dtype == torch.int8:
            return max(4 * speed.flops, 2 * speed.half_flops)
        return speed.half_flops if dtype.itemsize == 2 else speed.flops * 4 / max(4, dtype.itemsize)

    def _curve(self, kernel: str, dtype: torch.dtype) -> Curve | None:
        curve = self.speed.named.get(f"{kernel}.{str(dtype).removeprefix('torch.')}")
        return curve or (self.speed.named.get(f"{kernel}.bfloat16") if dtype == torch.float16 else None)


def copied_bytes(transfer: Transfer, device: int) -> tuple[int, int]:
    """Where the devices do the copying: the bytes that one writes for the others, and all the bytes that it reads."""
    written = min(transfer.source.nbytes, moved_bytes(transfer, transfer.sends, device, False))
    return written, moved_bytes(transfer, transfer.receives, -1, False)
