"""Find the fastest plan that fits in memory for one mesh and one parallel config."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardwise.cluster.cluster import Cluster
from shardwise.ir.builder import run_passes
from shardwise.ir.graph import Graph, Value
from shardwise.ir.recompute import (
    chunked_scores,
    free_when_fused,
    inside_segments,
    made_of_weights,
    passes,
    recomputing,
)
from shardwise.planner.assign import Problem
from shardwise.planner.evaluation import Evaluation, ParallelConfig, evaluate
from shardwise.planner.offload import offloaded_weights
from shardwise.planner.simulator import by_start_time
from shardwise.planner.stages import Stager, between_stages, postponing
from shardwise.sharding.layout import Mesh

MOST_CUTS = 3


class Trial(NamedTuple):
    """What a pass over a candidate's graph knows. No other stage waits for the values in `can_wait`."""

    problem: Problem
    mesh: Mesh
    parallel_config: ParallelConfig
    can_wait: frozenset[Value]


def attempt(stager: Stager, mesh: Mesh, parallel_config: ParallelConfig) -> Evaluation:
    """Cut the graph into stages of equal time. While some lack memory and others have room, move the cuts."""
    problem = replace(stager.problem, zero=parallel_config.zero)
    staged, tried = stager.staged(mesh), list[Evaluation]()
    while True:
        trial = Trial(problem, mesh, parallel_config, staged.can_wait)
        graph = run_passes(problem.passes.graph, staged.graph, trial)
        for evaluation in _ever_smaller(replace(problem, graph=graph), mesh, parallel_config):
            tried.append(evaluation)
            if evaluation.excess <= 0:
                return evaluation
        parts = fullness(tried[-1], problem.cluster)
        size = mesh.size // mesh.depth
        steps = [max(parts[at : at + size]) for at in range(0, mesh.size, size)]
        if len(staged.loads) < 2 or staged.cuts == MOST_CUTS or sum(steps) > len(steps):
            return min(tried, key=lambda evaluation: evaluation.excess)
        per_load = sum(staged.loads) / sum(steps)
        room = [
            load / full if full > 1 else load + (1 - full) * per_load if full else sum(staged.loads)
            for load, full in zip(staged.loads, steps, strict=True)
        ]
        staged = stager.staged(mesh, room)._replace(cuts=staged.cuts + 1)


def fullness(evaluation: Evaluation, cluster: Cluster) -> list[float]:
    """The part of its memory that each device needs."""
    pairs = zip(evaluation.plan.in_mesh_order, evaluation.limits(cluster), strict=True)
    return [needs.peak_bytes / (limit or math.inf) for needs, limit in pairs]


def postpone_weight_gradients(graph: Graph, trial: Trial) -> Graph:
    """A zero-bubble schedule computes the gradients of inputs first, because the previous stage waits for those."""
    is_wanted = graph.gradients is not None and trial.parallel_config.schedule == "zero-bubble"
    return postponing(graph, trial.can_wait) if is_wanted else graph


def recompute_activations(graph: Graph, trial: Trial) -> Graph:
    """Choose the values that the backward pass computes again. It keeps those that cross between stages."""
    if graph.gradients is None:
        return graph
    problem, parallel_config = trial.problem, trial.parallel_config
    dropped = chunked_scores(graph) | made_of_weights(
        graph, problem.parameters if parallel_config.zero == 3 else offloaded_weights(problem)
    )
    if problem.is_fused:
        dropped |= free_when_fused(graph)
    if parallel_config.recompute:
        dropped |= inside_segments(graph)
    return recomputing(graph, dropped - between_stages(graph, passes(graph)[0])) if dropped else graph


def offload_weights(graph: Graph, trial: Trial) -> Graph:
    return replace(graph, offloaded=offloaded_weights(trial.problem).intersection(graph.state_inputs))


def order_branches(graph: Graph, trial: Trial) -> Graph:
    """Where stages run branches of the model side by side, order the nodes by their predicted start."""
    return by_start_time(graph, trial.problem.cluster) if trial.mesh.stages.branches > 1 else graph


def _ever_smaller(problem: Problem, mesh: Mesh, parallel_config: ParallelConfig) -> Iterator[Evaluation]:
    """Yield the fastest plan, then plans that leave room for the last one's activations, then the smallest."""
    evaluation = evaluate(problem, mesh, parallel_config)
    for _ in range(3):
        if evaluation is None:
            break
        yield evaluation
        if problem.graph.gradients is not None or not any(
            axis.role in ("tp", "auto", "ep") for axis in mesh.axes
        ):
            return
        limit = min(filter(None, evaluation.limits(problem.cluster)[: mesh.size]))
        room = limit - evaluation.working_bytes
        evaluation = (
            evaluate(problem, mesh, parallel_config, budget=room * mesh.stages.size) if room > 0 else None
        )
    if evaluation := evaluate(problem, mesh, parallel_config, frugal=True):
        yield evaluation
