"""List every mesh with every parallel config that the strategy leaves open, and estimate each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from shardwise.base.errors import Error
from shardwise.ir.graph import STATE
from shardwise.planner.estimate import Estimate, Estimator
from shardwise.planner.evaluation import ParallelConfig
from shardwise.planner.meshes import device_counts, meshes
from shardwise.planner.strategy import Strategy
from shardwise.planner.summary import Part, Summary
from shardwise.planner.zero import data_axis, data_devices
from shardwise.sharding.layout import Mesh

# Each mesh axis and each setting of the config must gain this much, so that noise does not pick a complex plan.
COMPLICATION = 0.01
HANDICAPS = {"dp": 1, "tp": 1, "auto": 1, "ep": 2, "pp": 2, "cp": 3}


@dataclass(frozen=True)
class Freedom:
    """What the search may still choose. An earlier graph may have fixed the mesh, and the config for up to `rows`."""

    strategy: Strategy
    mesh: Mesh | None = None
    parallel_config: ParallelConfig | None = None
    rows: float = 0


class Candidate(NamedTuple):
    """One that `is_resort` has settings that nobody asked for, and is tried only where memory demands it."""

    mesh: Mesh
    parallel_config: ParallelConfig
    estimate: Estimate
    handicap: float
    is_resort: bool

    @property
    def rank(self) -> float:
        return self.estimate.seconds * self.handicap


def candidates(summary: Summary, freedom: Freedom, divides_batch: bool) -> list[Candidate]:
    """Fewer devices are tried as long as they could be faster than what fits on more."""
    problem, strategy, options = summary.problem, freedom.strategy, list[Candidate]()
    cluster, pins, best, refusal = problem.cluster, problem.pins, math.inf, None
    for count in [freedom.mesh.size] if freedom.mesh else device_counts(strategy, cluster):
        alone = (sum(summary.seconds(device.speed, Part())) or 1e-9 for device in cluster.devices[:count])
        if 1 / sum(1 / seconds for seconds in alone) > best:
            break
        offered = (
            [freedom.mesh] if freedom.mesh else meshes(strategy, summary, cluster, count, bool(pins.homes))
        )
        for mesh in offered:
            if conflict := pins.conflict(mesh, cluster):
                refusal = refusal or conflict
                continue
            estimator = Estimator(summary, mesh, cluster)
            for config, is_resort in _configs(summary, freedom, mesh, divides_batch):
                estimate = estimator.estimate(config)
                options.append(Candidate(mesh, config, estimate, _handicap(mesh, config), is_resort))
                best = min(best, options[-1].rank) if estimate.fullness(1.5) <= 1 else best
    if not options:
        raise Error(f"{refusal}; change `pin`, or the strategy")
    return sorted(options, key=lambda candidate: candidate.rank)


def _handicap(mesh: Mesh, config: ParallelConfig) -> float:
    extras = config.zero / 4 + config.recompute + math.log2(config.microbatches) / 8
    return 1 + COMPLICATION * (sum(HANDICAPS[axis.role] for axis in mesh.axes) + extras)


def _configs(
    summary: Summary, freedom: Freedom, mesh: Mesh, divides_batch: bool
) -> Iterator[tuple[ParallelConfig, bool]]:
    strategy, earlier = freedom.strategy, freedom.parallel_config
    least = earlier if earlier and summary.trains else ParallelConfig()
    zero = 0 if data_axis(mesh) is None else earlier.zero if earlier else strategy.zero
    zeros = [zero or 0] if zero is not None or not summary.trains else range(4)
    recomputes = sorted({least.recompute, True}) if strategy.recompute is None else [bool(strategy.recompute)]
    # The state of decoding has rows too, which a micro-batch would not have to itself.
    decodes = not summary.trains and any(name.startswith(STATE) for name in summary.graph.state_inputs)
    named = 1 if decodes else strategy.microbatches
    counts = [named or least.microbatches]
    most = math.ceil(summary.rows / data_devices(mesh)) if divides_batch and not named else 0
    while counts[-1] < most:
        counts.append(min(2 * counts[-1], most))
    schedules = _schedules(mesh, strategy.schedule or least.schedule) if summary.trains else [""]
    is_free = not strategy.choices and not earlier
    is_settled = bool(earlier) and summary.trains and summary.rows <= freedom.rows and counts[0] >= mesh.depth
    is_piped = mesh.depth > 1 and not is_settled
    choices = product(zeros, counts, recomputes if summary.trains else [False], schedules)
    for config in map(ParallelConfig._make, choices):
        if is_piped and config.microbatches < min(mesh.depth, counts[-1]):
            continue
        # Weight gradients that wait would keep all that is computed again.
        if config.recompute and config.schedule != schedules[-1]:
            continue
        is_plain = (is_free or config.zero == zeros[0]) and (is_piped or config.microbatches == counts[0])
        is_plain = is_plain and config.recompute <= recomputes[0]
        is_plain = is_plain and (config.schedule == schedules[0] or config.recompute)
        yield config, not is_plain


def _schedules(mesh: Mesh, named: str | None) -> list[str]:
    """The fastest first, and the smallest last."""
    if mesh.depth == 1:
        return [""]
    return ["interleaved"] if mesh.stages.rounds > 1 else [named] if named else ["zero-bubble", "1f1b"]
