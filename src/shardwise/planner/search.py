"""Choose among meshes by the predicted time of their programs, within each device's memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardwise.errors import Error
from shardwise.graph.ir import STATE, Graph
from shardwise.hardware.cluster import Cluster
from shardwise.planner.appraise import Outcome, Tactics, appraise
from shardwise.planner.assign import Problem
from shardwise.planner.constraints import batch_size
from shardwise.planner.plan import format_bytes
from shardwise.planner.stages import Staged, Stager
from shardwise.planner.zero import data_devices
from shardwise.sharding.layout import Mesh

# A later, more complicated plan must be predicted faster by this factor.
WORTHWHILE_GAIN = 0.97
MOST_CUTS = 3


class Contest:
    """The fastest outcome that fits, of those that were entered."""

    def __init__(self, problem: Problem) -> None:
        self.cluster, self.stager = problem.cluster, Stager(problem)
        self.best: Outcome | None = None
        self.smallest: Outcome | None = None

    def is_beaten(self, outcome: Outcome) -> bool:
        return self.best is not None and outcome.seconds >= self.best.seconds * WORTHWHILE_GAIN

    def enter(self, outcome: Outcome) -> Outcome:
        if outcome.excess > 0:
            self.smallest = min(filter(None, [self.smallest, outcome]), key=lambda each: each.excess)
        elif not self.is_beaten(outcome):
            self.best = outcome
        return outcome

    def with_stages(self, mesh: Mesh, attempt: Callable[[Staged], Outcome]) -> Outcome:
        """Cut the graph by time. While some stages lack memory and others have it, cut it again."""
        staged, tried = self.stager.staged(mesh), list[Outcome]()
        while True:
            tried.append(self.enter(attempt(staged)))
            if tried[-1].excess <= 0 or len(staged.loads) < 2 or len(tried) == MOST_CUTS:
                break
            pairs = zip(tried[-1].plan.devices, self.cluster.devices, strict=True)
            fullness = [needs.peak_bytes / (has.memory or math.inf) for needs, has in pairs]
            size = mesh.size // mesh.depth
            steps = [max(fullness[at : at + size]) for at in range(0, mesh.size, size)]
            if sum(steps) > len(steps):
                break
            per_load = sum(staged.loads) / sum(steps)
            room = [
                load / full if full > 1 else load + (1 - full) * per_load
                for load, full in zip(staged.loads, steps, strict=True)
            ]
            staged = self.stager.staged(mesh, room)
        return min(tried, key=lambda each: each.excess)

    def winner(self, remedy: str) -> Outcome:
        if self.best is None:
            assert self.smallest is not None
            raise _too_little_memory(self.smallest, self.cluster, remedy)
        return self.best


def microbatch_counts(graph: Graph, mesh: Mesh, named: int | None, least: int = 1) -> list[int]:
    """The counts to try, in rising order."""
    most = math.ceil(batch_size(graph.arguments) / data_devices(mesh))
    counts = [named or least]
    while not named and counts[-1] < most:
        counts.append(min(2 * counts[-1], most))
    return counts


def for_pipeline(counts: Sequence[int], mesh: Mesh) -> list[int]:
    """Few micro-batches leave stages idle, and many make small matmuls. These are worth comparing."""
    if mesh.depth == 1:
        return [counts[0]]
    return sorted(
        {next((each for each in counts if each >= times * mesh.depth), counts[-1]) for times in (1, 4)}
    )


def search(problem: Problem, meshes: Sequence[Mesh], microbatches: int | None) -> Outcome:
    """For a graph that does not train."""
    contest = Contest(problem)
    # The state of decoding has rows too, which a micro-batch would not have to itself.
    named = 1 if any(name.startswith(STATE) for name in problem.graph.residents) else microbatches

    def attempt(mesh: Mesh, count: int, staged: Staged) -> Outcome:
        tried = []
        for outcome in _ever_smaller(
            replace(problem, graph=staged.graph), mesh, Tactics(problem.zero, count)
        ):
            tried.append(outcome)
            if outcome.excess <= 0:
                break
        return min(tried, key=lambda each: each.excess)

    for mesh in meshes:
        for count in for_pipeline(microbatch_counts(problem.graph, mesh, named), mesh):
            contest.with_stages(mesh, partial(attempt, mesh, count))
    for mesh in meshes if contest.best is None else ():
        counts = microbatch_counts(problem.graph, mesh, named)[1:]
        if counts and contest.with_stages(mesh, partial(attempt, mesh, counts[-1])).excess <= 0:
            for count in counts[:-1]:
                if contest.with_stages(mesh, partial(attempt, mesh, count)).excess <= 0:
                    break
    return contest.winner("use 'tp' or a smaller batch")


def _too_little_memory(smallest: Outcome, cluster: Cluster, remedy: str) -> Error:
    pairs = zip(smallest.plan.devices, cluster.devices, strict=True)
    needs, has = max(
        ((a, b) for a, b in pairs if b.memory), key=lambda pair: pair[0].peak_bytes - (pair[1].memory or 0)
    )
    return Error(
        f"the smallest plan needs {format_bytes(needs.peak_bytes)} of memory on {has.name}, which has "
        f"{format_bytes(has.memory or 0)} ({format_bytes(smallest.excess)} too little); "
        f"add devices, raise `memory`, or {remedy}"
    )


def _ever_smaller(problem: Problem, mesh: Mesh, tactics: Tactics) -> Iterator[Outcome]:
    """The fastest plan; then those whose residents leave room for what the last one needed; then the smallest."""
    outcome = appraise(problem, mesh, tactics)
    for _ in range(3):
        if outcome is None:
            break
        yield outcome
        if not any(axis.role in ("tp", "auto") for axis in mesh.axes):
            return
        room = (
            min(device.memory for device in problem.cluster.devices if device.memory) - outcome.working_bytes
        )
        outcome = appraise(problem, mesh, tactics, budget=room * mesh.stages.size) if room > 0 else None
    if outcome := appraise(problem, mesh, tactics, frugal=True):
        yield outcome
