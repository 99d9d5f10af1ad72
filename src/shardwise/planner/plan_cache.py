"""Remember which mesh and parallel config won a search, so that the same job need not search again."""

import contextlib
import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

from shardwise.base.errors import Error
from shardwise.base.files import cache_path, read_cached, write_cached
from shardwise.cluster.emulation import emulation
from shardwise.ir.graph import IN_FIXED_ORDER
from shardwise.planner.assign import Problem
from shardwise.planner.attempt import attempt
from shardwise.planner.candidates import Freedom
from shardwise.planner.device_assignment import in_order
from shardwise.planner.evaluation import Evaluation, ParallelConfig
from shardwise.planner.offload import grown
from shardwise.planner.plan import Plan
from shardwise.planner.plan_file import plan_from_dict
from shardwise.planner.search import TooLittleMemory, search
from shardwise.planner.stages import Stager


def cached_search(problem: Problem, freedom: Freedom) -> Evaluation:
    """The winner is lowered and counted again, so an entry can cost time but never make a result wrong."""
    # A repeatable plan must not depend on what ran before.
    is_cached = not freedom.mesh and problem.graph.numerics not in IN_FIXED_ORDER
    path = cache_path("plans", search_key(problem, freedom)) if is_cached else None
    with contextlib.suppress(Error, ValueError):
        known = plan_from_dict(json.loads(data)) if path and (data := read_cached(path)) else None
        is_usable = known and len(known.devices) == len(problem.cluster.devices)
        if known and is_usable and (evaluation := followed(problem, known)).excess <= 0:
            return evaluation
    evaluation = search(problem, freedom)
    if path and evaluation.plan.rivals:
        write_cached(path, json.dumps(choice_of(evaluation).to_dict()).encode())
    return evaluation


def search_with_offload(problem: Problem, freedom: Freedom, shortage: TooLittleMemory) -> Evaluation:
    """Offload more and more, until a plan fits. `shortage` is that of the problem as it is."""
    while offload := grown(problem.offload, shortage.device, shortage.limit):
        try:
            return cached_search(problem := replace(problem, offload=offload), freedom)
        except TooLittleMemory as error:
            shortage = error
    raise shortage


def choice_of(evaluation: Evaluation) -> Plan:
    """What a search has decided, from which `followed` makes the rest again."""
    return replace(evaluation.plan, weights={}, **evaluation.parallel_config._asdict())


def followed(problem: Problem, choice: Plan) -> Evaluation:
    parallel_config = ParallelConfig(choice.zero, choice.microbatches, choice.recompute, choice.schedule)
    in_mesh_order = replace(problem, cluster=in_order(problem.cluster, choice.order), offload=choice.offload)
    evaluation = attempt(Stager(in_mesh_order), choice.mesh, parallel_config)
    return replace(evaluation, plan=replace(evaluation.plan, rivals=choice.rivals))


def search_key(problem: Problem, freedom: Freedom) -> str:
    graph, cluster = problem.graph, problem.cluster
    # Free memory changes from one run to the next, so only its order of magnitude counts.
    devices = [
        replace(device, free=None, room=None, memory=round(2 * math.log2(device.memory)))
        if device.free and device.memory
        else device
        for device in cluster.devices
    ]
    sources = sorted((path.name, path.stat().st_mtime_ns) for path in Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(repr((sources, devices, cluster.hosts, freedom.strategy, emulation())).encode())
    settings = cluster.transfer_dtype, problem.copies, problem.is_fused, problem.offload
    inputs = problem.pins, graph.arguments, graph.state_inputs
    for item in (settings, problem.optimizer_state, inputs, *(node.signature for node in graph.nodes)):
        digest.update(repr(item).encode(errors="replace"))
    return digest.hexdigest()[:32]
