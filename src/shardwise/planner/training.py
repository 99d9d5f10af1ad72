"""Choose a training step's mesh and tactics: the fastest that fit in memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from shardwise.graph.ir import Graph, Value
from shardwise.graph.recompute import free_when_fused, inside_segments, made_of_weights, passes, recomputing
from shardwise.planner.appraise import Outcome, Tactics, appraise
from shardwise.planner.assign import Problem
from shardwise.planner.search import Contest, for_pipeline, microbatch_counts
from shardwise.planner.stages import Staged, between_stages, postponing
from shardwise.planner.strategy import Strategy
from shardwise.planner.zero import data_axis
from shardwise.sharding.layout import Mesh


def search_step(
    problem: Problem,
    meshes: Sequence[Mesh],
    strategy: Strategy,
    least: Tactics,
    fused: bool,
    is_settled: bool,
) -> Outcome:
    """What `strategy` leaves open starts from `least`, and goes further only where memory demands it.

    Unless it `is_settled`, a pipeline also takes more micro-batches where that is faster.
    """
    search = _Search(problem, fused)
    recomputes = (
        [bool(strategy.recompute)] if strategy.recompute is not None else sorted({least.recompute, True})
    )
    for mesh in meshes:
        zeros = (
            [0]
            if data_axis(mesh) is None
            else range(least.zero, 4)
            if strategy.zero is None
            else [strategy.zero]
        )
        counts = microbatch_counts(problem.graph, mesh, strategy.microbatches, least.microbatches)
        schedules, first = _schedules(mesh, strategy.schedule or least.schedule), for_pipeline(counts, mesh)
        first = counts[:1] if is_settled and counts[0] >= mesh.depth else first
        found = [
            search.attempt(mesh, Tactics(zeros[0], count, recomputes[0], schedules[0])) for count in first
        ]
        if all(each.excess > 0 for each in found):
            counts = [count for count in counts if count >= first[-1]]
            for recompute in recomputes:
                for zero in zeros:
                    search.fewest_microbatches(
                        mesh, [Tactics(zero, count, recompute, schedules[-1]) for count in counts]
                    )
    return search.contest.winner("use shorter rows or fewer trained weights")


def _schedules(mesh: Mesh, named: str | None) -> list[str]:
    """The fastest first, and the smallest last."""
    if mesh.depth == 1:
        return [""]
    return ["interleaved"] if mesh.stages.rounds > 1 else [named] if named else ["zero-bubble", "1f1b"]


class _Search:
    def __init__(self, problem: Problem, fused: bool) -> None:
        self.problem, self.fused, self.contest = problem, fused, Contest(problem)
        self.attempt = cache(
            lambda mesh, tactics: self.contest.with_stages(mesh, partial(self._appraised, mesh, tactics))
        )

    def fewest_microbatches(self, mesh: Mesh, ladder: Sequence[Tactics]) -> None:
        """More micro-batches take less memory and more time, so the two ends say whether to look between them."""
        for tactics in ladder:
            found = self.attempt(mesh, tactics)
            if (
                found.excess <= 0
                or self.contest.is_beaten(found)
                or self.attempt(mesh, ladder[-1]).excess > 0
            ):
                return

    def _graph(self, staged: Staged, tactics: Tactics) -> Graph:
        graph, dropped = staged.graph, set[Value]()
        if tactics.schedule == "zero-bubble":
            graph = postponing(graph, staged.can_wait)
        if tactics.zero == 3:
            dropped |= made_of_weights(graph, self.problem.parameters)
        if self.fused:
            dropped |= free_when_fused(graph)
        if tactics.recompute:
            dropped |= inside_segments(graph)
        return recomputing(graph, dropped - between_stages(graph, passes(graph)[0])) if dropped else graph

    def _appraised(self, mesh: Mesh, tactics: Tactics, staged: Staged) -> Outcome:
        found = appraise(
            replace(self.problem, graph=self._graph(staged, tactics), zero=tactics.zero), mesh, tactics
        )
        assert found is not None
        return found
