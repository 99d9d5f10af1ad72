"""A plan's time and memory from a few formulas, to choose the few that are worth lowering."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from shardwise.cluster.cluster import Cluster
from shardwise.cluster.speed import Link, Speed
from shardwise.planner.cost_model import COPIED_FRACTION, CostModel
from shardwise.planner.durations import call_seconds
from shardwise.planner.evaluation import ParallelConfig
from shardwise.planner.summary import Part, Summary
from shardwise.sharding.layout import Mesh, balanced_cuts

# The fraction of a pipeline's filling and draining that a schedule leaves idle, given enough micro-batches.
BUBBLES = {"": 1.0, "1f1b": 1.0, "interleaved": 0.5, "zero-bubble": 0.4}
UNHIDDEN = 0.1  # the fraction of a transfer that is exposed even when there is enough compute to hide it
WHOLE_ACTIVATIONS = 0.2  # the fraction of the activations that `tp` leaves undivided
RING_OPS = 12  # the ops that one block of ring attention adds


class Estimate(NamedTuple):
    """`held` (weights and state, known well) and `working` are bytes on the fullest device, which has `limit`."""

    seconds: float
    held: float
    working: float
    limit: float

    def fullness(self, correction: float) -> float:
        return (self.held + correction * self.working) / self.limit


class _Member(NamedTuple):
    """A class of devices that do equal work. `step` is its place in the pipeline, and `row` its index along `dp`, or
    0 if the shares are equal. It has these fractions of the `layers`, the sequence's `length` and a weight's
    `width`."""

    step: int
    speed: Speed
    limit: float
    layers: float
    row: int
    length: float
    width: float


class Estimator:
    """Estimates any parallel config on one mesh."""

    def __init__(self, summary: Summary, mesh: Mesh, cluster: Cluster) -> None:
        self.summary, self.mesh, self.call = summary, mesh, call_seconds(cluster, summary.weight_count)
        roles = [axis.role for axis in mesh.axes]
        axes = {
            word: [at for at, role in enumerate(roles) if role == word] for word in ("pp", "dp", "cp", "ep")
        }
        axes["tp"] = [at for at, role in enumerate(roles) if role in ("tp", "auto", "ep")]
        self.sizes = {role: math.prod(mesh.axes[at].size for at in indices) for role, indices in axes.items()}
        self.links = {role: _link(mesh, indices, cluster) for role, indices in axes.items()}
        self.links["sums"] = _link(mesh, axes["dp"] + axes["cp"], cluster)
        self.links["host"] = cluster.pinned
        peers = (device for axis in axes["dp"] + axes["cp"] for device in mesh.group(0, axis))
        crosses = any(cluster.devices[peer].host != cluster.devices[0].host for peer in peers)
        self.sent_sums = summary.sums / (2 if crosses and cluster.transfer_dtype else 1)
        self.row_shares = mesh.axes[axes["dp"][0]].shares if axes["dp"] else (1.0,)
        self.heads = _heads(summary, [mesh.axes[at].size for at in axes["tp"]])
        is_even = all(len(set(axis.shares)) == 1 for axis in mesh.axes)
        devices = cluster.devices[: mesh.size]
        self.is_even = is_even and len({(device.speed, device.memory) for device in devices}) == 1
        fractions = [[share / sum(axis.shares) for share in axis.shares] for axis in mesh.axes]

        def part(role: str, at: Sequence[int]) -> float:
            return math.prod(fractions[axis][at[axis]] for axis in axes[role])

        self.members = {
            _Member(
                at[0] // mesh.stages.branches if axes["pp"] else 0,
                device.speed,
                device.memory or math.inf,
                part("pp", at),
                at[axes["dp"][0]] if axes["dp"] and not is_even else 0,
                part("cp", at),
                part("tp", at),
            )
            for device, at in zip(devices[: 1 if self.is_even else None], mesh.coordinates, strict=False)
        }
        self.most_layers = max(member.layers for member in self.members)

    def estimate(self, config: ParallelConfig) -> Estimate:
        summary, across, depth = self.summary, self.sizes["dp"], self.mesh.depth
        size = min(summary.rows, math.ceil(summary.rows / config.microbatches / across) * across)
        count, rows = math.ceil(summary.rows / size), _rows(size, self.row_shares)
        steps, ending, fullest = [0.0] * depth, 0.0, Estimate(0, 0, 0, math.inf)
        for member in self.members:
            part = rows[member.row] / summary.rows
            seconds = self._microbatch_seconds(member, part, config, count)
            steps[member.step] = max(steps[member.step], seconds)
            ending = max(ending, self._ending_seconds(member, config, count, seconds))
            memory = Estimate(0, *self._bytes(member, part, config, count), member.limit)
            fullest = max(fullest, memory, key=lambda use: (use.fullness(1), use.held + use.working))
        filling = steps[0] * (depth - 1) if self.is_even else sum(steps) - max(steps)
        bubble = 1 - (1 - BUBBLES[config.schedule]) * min(1, count / (2 * depth))
        return fullest._replace(seconds=count * max(steps) + bubble * filling + ending + self.call)

    def _collective(self, role: str, size: float, count: float = 1) -> float:
        """The seconds to gather, or to sum and scatter, tensors of this many bytes in all."""
        link, devices = self.links[role], self.sizes.get(role) or self.sizes["dp"] * self.sizes["cp"]
        return CostModel.collective_seconds(link, devices, size, count)

    def _exposed(self, role: str, seconds: float, compute: float) -> float:
        return max(UNHIDDEN * seconds, seconds - compute) if self.links[role].is_background else seconds

    def _microbatch_seconds(self, member: _Member, rows: float, config: ParallelConfig, count: int) -> float:
        """One micro-batch on one device."""
        summary, mesh, speed, layers = self.summary, self.mesh, member.speed, member.layers
        heads = max(member.width, self.heads) if self.is_even else member.width
        forward, backward = summary.seconds(
            speed, Part(rows, member.length, member.width, heads, 1 / self.sizes["ep"])
        )
        passes, tokens = 1 + summary.trains + config.recompute, rows * member.length
        if mesh.stages.size > 1:
            longest, typical, chain = summary.grain
            if mesh.depth > 1 and (self.is_even or layers == self.most_layers):
                layers = max(layers + typical / 2, longest)
            elif mesh.depth > 1:
                layers += min(layers, typical / 2)
            layers = max(layers, chain / mesh.depth) if mesh.stages.branches > 1 else layers
        compute = layers * (forward * (1 + config.recompute) + backward)
        share = member.layers * member.width
        compute += share * summary.sums / speed.bandwidth * (count > 1)
        exchange = self._collective("tp", tokens * sum(summary.tp_bytes), len(summary.tp_bytes))
        seconds = compute + passes * layers * exchange
        if (ring := self.sizes["cp"]) > 1:
            blocks = layers * len(summary.attentions) * (ring - 1) * (passes + summary.trains)
            size = summary.keys * layers * rows * member.width * (passes + summary.trains)
            size *= 1 if self.links["cp"].is_background else (ring - 1) / ring / COPIED_FRACTION
            travel = self._collective("cp", size, blocks)
            seconds += self._exposed("cp", travel, 0.2 * compute) + blocks * RING_OPS * speed.overhead
            seconds += 4 * size * summary.heads / summary.groups / speed.bandwidth  # to merge the blocks
        transfers = layers * summary.weight_count / 4
        gathers = (1 + summary.trains) * (config.zero == 3)
        travel = gathers * self._collective("dp", share * summary.weights, transfers)
        if config.zero >= 2 and count > 1:
            travel += self._collective("dp", share * self.sent_sums, transfers)
        seconds += self._exposed("dp", travel, compute)
        if mesh.stages.size > 1:
            link = self.links["pp"]
            sending = link.seconds(tokens * summary.crossing) * mesh.stages.rounds
            seconds += self._exposed("pp", sending * (1 + summary.trains), compute * (count > 1))
        fetched = (
            share * summary.offloaded * (1 + summary.trains) / (self.sizes["dp"] if config.zero == 3 else 1)
        )
        return max(seconds, fetched / self.links["host"].bandwidth)

    def _ending_seconds(self, member: _Member, config: ParallelConfig, count: int, compute: float) -> float:
        """What a training step adds once: the sum of its gradients, and the optimizer."""
        summary, share, zero = self.summary, member.layers * member.width, config.zero
        if not summary.trains:
            return 0.0
        buckets = member.layers * summary.weight_count / 4
        phases = (zero < 2 or count == 1) * (1 if zero else 2)  # an all-reduce scatters and then gathers
        summing = phases * self._collective("dp", share * self.sent_sums, buckets)
        summing += 2 * self._collective("cp", share * self.sent_sums, buckets)
        seconds = self._exposed("sums", summing, 0.6 * compute)
        seconds += (zero in (1, 2)) * self._collective("dp", share * summary.trained, buckets)
        share *= self.row_shares[member.row] / sum(self.row_shares) if zero else 1
        if self.mesh.depth > 1 and summary.tied:
            seconds += 2 * self.links["pp"].seconds(summary.tied * member.width)
        seconds += share * summary.offloaded_state / self.links["host"].bandwidth
        costs = CostModel(member.speed)
        return seconds + costs.optimizer_seconds(share * summary.trained, share * summary.optimizer)

    def _bytes(self, member: _Member, rows: float, config: ParallelConfig, count: int) -> tuple[float, float]:
        summary, depth, zero = self.summary, self.mesh.depth, config.zero
        share, shard = member.layers * member.width, self.row_shares[member.row] / sum(self.row_shares)
        share *= 1 + summary.tied / max(1, summary.weights) * (depth > 1)
        share *= summary.beyond_tables if member.step else 1
        held = (summary.weights - summary.offloaded) * (shard if zero == 3 else 1)
        held += (summary.optimizer - summary.offloaded_state) * (shard if zero else 1)
        held += summary.sums * (shard if zero >= 2 else 1) * (count > 1) + summary.state * shard
        saved, passing, casts = summary.activations(config.recompute)
        under_way = min(count, {"": 1, "1f1b": depth}.get(config.schedule, 2 * depth))
        width = member.width + WHOLE_ACTIVATIONS * (1 - member.width) * member.width**0.5
        working = (saved * member.layers * under_way + passing) * rows * member.length * width
        working += share * casts * under_way * (zero < 3)
        is_new = count == 1 or (self.sizes["dp"] > 1 and zero < 2)  # or else they are the sums
        gradients = share * summary.trained * (shard if zero else 1) * is_new
        return share * held, max(working, gradients) + 0.1 * min(working, gradients)


def _link(mesh: Mesh, axes: Sequence[int], cluster: Cluster) -> Link:
    """The slowest link along these axes, among the groups at both ends of the mesh and at the end of its first host."""
    edge = sum(device.host == cluster.devices[0].host for device in cluster.devices) - 1
    groups = [mesh.group(at, axis) for axis in axes for at in {0, min(edge, mesh.size - 1), mesh.size - 1}]
    return min(map(cluster.link, groups or [(0,)]), key=lambda link: link.bandwidth)


def _heads(summary: Summary, sizes: Sequence[int]) -> float:
    """The largest fraction of attention on one device, where each axis cuts the groups or the heads in a group."""
    counts = (summary.groups, max(1, summary.heads // summary.groups))
    parts = [[math.ceil(count / size) / count for count in counts] for size in sizes]
    if len(parts) == 1:
        return min(parts[0])
    return math.prod(fractions[at > 0] for at, fractions in enumerate(parts))


@lru_cache(maxsize=1024)
def _rows(size: int, shares: tuple[float, ...]) -> list[int]:
    if len(set(shares)) == 1:
        return [math.ceil(size / len(shares))] * len(shares)
    cuts = balanced_cuts(size, shares)
    return [(stop - start) * size // cuts[-1] for start, stop in pairwise(cuts)]
