"""Choose a training step's mesh, ZeRO stage, micro-batches and recomputation: the fastest that fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

from shardwise.graph.ir import Graph, Value
from shardwise.graph.recompute import free_when_fused, inside_segments, made_of_weights, recomputing
from shardwise.planner.assign import Problem, assign
from shardwise.planner.constraints import batch_size
from shardwise.planner.microbatches import Microbatches, in_microbatches
from shardwise.planner.plan import Plan
from shardwise.planner.search import WORTHWHILE_GAIN, Outcome, appraise, excess, too_little_memory
from shardwise.planner.strategy import Strategy
from shardwise.planner.zero import data_axis
from shardwise.sharding.layout import Mesh


class Tactics(NamedTuple):
    """`microbatches` is an upper bound."""

    zero: int = 0
    microbatches: int = 1
    recompute: bool = False


@dataclass(frozen=True)
class StepOutcome:
    """The plan of `last` counts the whole step. `earlier` is for the micro-batches before the last."""

    tactics: Tactics
    last: Outcome
    earlier: Outcome | None = None
    microbatches: Microbatches | None = None

    @property
    def seconds(self) -> float:
        return self.last.plan.predicted_seconds


def search_step(
    problem: Problem, meshes: Sequence[Mesh], strategy: Strategy, least: Tactics, fused: bool
) -> StepOutcome:
    """What `strategy` leaves open starts from `least`, and goes further only where memory demands it."""
    search = _Search(problem, fused)
    recomputes = (
        [bool(strategy.recompute)] if strategy.recompute is not None else sorted({least.recompute, True})
    )
    for mesh in meshes:
        axis = data_axis(mesh)
        stages = [0] if axis is None else range(least.zero, 4) if strategy.zero is None else [strategy.zero]
        most = math.ceil(batch_size(problem.graph.arguments) / (1 if axis is None else mesh.axes[axis].size))
        counts = [strategy.microbatches] if strategy.microbatches else _doublings(least.microbatches, most)
        if search.attempt(mesh, Tactics(stages[0], counts[0], recomputes[0])).last.excess > 0:
            for recompute in recomputes:
                for stage in stages:
                    search.fewest_microbatches(mesh, [Tactics(stage, count, recompute) for count in counts])
    if search.best is None:
        raise too_little_memory(
            search.too_large, problem.cluster, "use shorter rows or fewer trained weights"
        )
    return search.best


def _doublings(first: int, last: int) -> list[int]:
    return [first] if first >= last else [first, *_doublings(min(2 * first, last), last)]


class _Search:
    def __init__(self, problem: Problem, fused: bool) -> None:
        self.problem, self.fused = problem, fused
        self.best: StepOutcome | None = None
        self.too_large: list[Outcome] = []
        self.attempt, self.graph = cache(self._attempt), cache(self._graph)

    def fewest_microbatches(self, mesh: Mesh, ladder: Sequence[Tactics]) -> None:
        """More micro-batches take less memory and more time, so the two ends say whether to look between them."""
        for tactics in ladder:
            found = self.attempt(mesh, tactics)
            is_beaten = self.best and found.seconds >= self.best.seconds * WORTHWHILE_GAIN
            if found.last.excess <= 0 or is_beaten or self.attempt(mesh, ladder[-1]).last.excess > 0:
                return

    def _graph(self, regather: bool, recompute: bool) -> Graph:
        graph, dropped = self.problem.graph, set[Value]()
        if regather:
            dropped |= made_of_weights(graph, self.problem.parameters)
        if self.fused:
            dropped |= free_when_fused(graph)
        if recompute:
            dropped |= inside_segments(graph)
        return recomputing(graph, dropped) if dropped else graph

    def _attempt(self, mesh: Mesh, tactics: Tactics) -> StepOutcome:
        graph, axis = self.graph(tactics.zero == 3, tactics.recompute), data_axis(mesh)
        pieces = in_microbatches(graph, tactics.microbatches, 1 if axis is None else mesh.axes[axis].size)
        problem = replace(self.problem, graph=pieces.last if pieces else graph, zero=tactics.zero)
        last, earlier = _appraised(problem, mesh), None
        plan = replace(last.plan, recompute=tactics.recompute)
        if pieces:
            fixed = {name: last.steps.layouts[value] for name, value in pieces.last.residents.items()}
            earlier = _appraised(
                replace(problem, graph=pieces.earlier, fixed={**problem.fixed, **fixed}), mesh
            )
            plan = _in_all(plan, earlier.plan, pieces.count, last.optimizer_bytes)
        found = StepOutcome(
            tactics, replace(last, plan=plan, excess=excess(plan, problem.cluster)), earlier, pieces
        )
        if found.last.excess > 0:
            self.too_large.append(found.last)
        elif self.best is None or found.seconds < self.best.seconds * WORTHWHILE_GAIN:
            self.best = found
        return found


def _appraised(problem: Problem, mesh: Mesh) -> Outcome:
    assignment = assign(problem, mesh)
    assert assignment is not None
    return appraise(problem, assignment)


def _in_all(last: Plan, earlier: Plan, count: int, optimizer_bytes: Sequence[int]) -> Plan:
    devices = tuple(
        replace(
            one,
            flops=one.flops + (count - 1) * other.flops,
            sent_bytes=one.sent_bytes + (count - 1) * other.sent_bytes,
            peak_bytes=max(one.peak_bytes, other.peak_bytes + state),
        )
        for one, other, state in zip(
            last.devices, earlier.devices, chain(optimizer_bytes, repeat(0)), strict=False
        )
    )
    seconds = last.predicted_seconds + (count - 1) * earlier.predicted_seconds
    strategy = f"{last.strategy},microbatches={count}"
    return replace(last, strategy=strategy, predicted_seconds=seconds, devices=devices, microbatches=count)
