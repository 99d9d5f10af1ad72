"""Lower a graph on one mesh, order its programs, and count what they take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from shardwise.cluster.cluster import Cluster, Device
from shardwise.ir.builder import run_passes
from shardwise.ir.graph import STATE, Graph, Node, Value
from shardwise.ir.work import FLOPS, flops
from shardwise.kernels.fetch import MOST_STAGED, fetch, rows_in_a_chunk
from shardwise.lowering.count import (
    communicator_bytes,
    delivered_bytes,
    moved_bytes,
    peak_bytes,
    written_bytes,
)
from shardwise.lowering.lower import lower
from shardwise.lowering.program import Microbatch, Optimize, Program, Window
from shardwise.lowering.stage import has_all_reduce
from shardwise.lowering.steps import Reshard, Steps
from shardwise.planner.assign import Copies, Problem, assign
from shardwise.planner.device_assignment import assignment_of
from shardwise.planner.device_traits import traits_of
from shardwise.planner.durations import Conditions, call_seconds, staged_bytes
from shardwise.planner.microbatches import Microbatches, in_microbatches
from shardwise.planner.pins import stages_with
from shardwise.planner.plan import DevicePlan, Plan, Weight
from shardwise.planner.programs import Schedule, build_schedule
from shardwise.planner.stages import spread
from shardwise.planner.strategy import format_strategy
from shardwise.planner.work import sides, total_bytes, work_of
from shardwise.planner.zero import data_axis, data_devices
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import PARTIAL, Layout, Mesh, Split, stages_of, within_stage
from shardwise.sharding.table import has_rule

Item = TypeVar("Item")
# The first device of an axis also adds biases and returns results. In a mesh above this size, we count it for all.
MOST_TOLD_APART = 16
FORWARD_SHARE = 0.25  # of a training pass, at least: it is a third, or a quarter with recomputation
GAPS = 0.2  # the gaps that glibc's heap leaves between a call's tensors, as a fraction of their size
# A matmul library packs large operands into buffers that it keeps. They grow with the tensors, up to a limit.
LEAST_PACKED, MOST_PACKED, SHORTEST_PACKED_SIDE = 2**20, 12 * 2**20, 16
PACKING_BUFFER = 5 * 2**19  # what each new shape adds: a large page, and a little more
MOST_IN_BUFFERS = 0.2  # as a part of the tensors, so that a cap of a few MiB still serves a small model


class ParallelConfig(NamedTuple):
    """`microbatches` is an upper bound. `schedule` is that of a pipeline that trains."""

    zero: int = 0
    microbatches: int = 1
    recompute: bool = False
    schedule: str = ""


@dataclass(frozen=True)
class Evaluation:
    """A candidate, lowered and counted. `graph` is that of the last microbatch.

    `layouts` has the layouts of its state inputs, and `optimized` those in which the optimizer gets the weights.
    `twins` has, for each device, the device whose program stands for its kind.
    """

    plan: Plan
    parallel_config: ParallelConfig
    graph: Graph
    schedule: Schedule
    twins: Sequence[int]
    microbatches: Microbatches | None
    layouts: Mapping[str, Layout]
    optimized: Mapping[str, Layout]
    outputs: tuple[Value, ...]
    excess: int  # the most bytes by which a device is over its memory
    working_bytes: int  # the most bytes that a device needs beside its state inputs
    communicator_bytes: tuple[int, ...]  # by device

    @property
    def seconds(self) -> float:
        return self.plan.predicted_seconds

    def limits(self, cluster: Cluster) -> list[int | None]:
        """The bytes that each device has for this plan's tensors."""
        return list(map(Device.limit, cluster.devices, self.communicator_bytes))


def evaluate(problem: Problem, mesh: Mesh, parallel_config: ParallelConfig, **how: Any) -> Evaluation | None:
    """The problem's graph must already be cut into stages. `how` holds the keyword arguments of `assign`."""
    cluster, graph = problem.cluster, problem.graph
    pieces = in_microbatches(graph, parallel_config.microbatches, data_devices(mesh))
    last = _assigned(replace(problem, graph=pieces.last if pieces else graph), mesh, how)
    if last is None:
        return None
    layouts = {
        name: mesh.on_stages(last.stages_of(value), last.inputs[value])
        for name, value in last.graph.state_inputs.items()
    }
    earlier = _assigned(replace(problem, graph=pieces.earlier, fixed=layouts), mesh, {}) if pieces else None
    lowered = [_lowered(problem, assignment) for assignment in (earlier, last) if assignment]
    norm = [lowered[-1][0].outputs[len(graph.outputs)]] if graph.gradients is not None else []
    outputs, planned = (*graph.outputs, *norm), last.graph
    microbatches = (
        pieces.runs if pieces else _microbatches_of(problem.copies, len(graph.arguments), len(outputs))
    )
    for group in range(1, problem.copies.groups):
        lowered.append([_for_group(steps, group) for steps in lowered[0]])
        state_inputs = {**planned.state_inputs, **_of_group(last.graph.state_inputs, group)}
        planned = replace(planned, state_inputs=state_inputs)
        layouts |= _of_group({name: layouts[name] for name in last.graph.state_inputs}, group)
    outputs *= 1 if pieces else len(microbatches)
    count = len(microbatches) if pieces else problem.copies.groups
    twins = _twins(problem, mesh, [steps for stages in lowered for steps in stages])
    limits = _limits(mesh, parallel_config.schedule)
    conditions = Conditions(cluster, problem.optimizer_state, problem.is_fused, problem.offload)
    counted = sorted(set(twins))
    schedule, programs = build_schedule(
        lowered, microbatches, limits, conditions, counted, problem.passes.device
    )
    counts = {program.device: _count(program, problem, conditions) for program in programs}
    devices = tuple(
        DevicePlan(device.name, *(counts[twins[index]] if index < mesh.size else (0, 0, 0, 0)))
        for index, device in enumerate(cluster.devices)
    )
    zero = 0 if data_axis(mesh) is None else problem.zero
    # Under ZeRO 1 and 2, the weights are gathered between the step and the next pass, which so cannot overlap.
    overlaps = problem.offload.state and graph.gradients is not None and zero not in (1, 2)
    hidden = _hidden_seconds(programs, conditions, schedule.seconds, count) if overlaps else 0
    copying = max(_copied_bytes(program, conditions) for program in programs) / cluster.pinned.bandwidth
    seconds = max(schedule.seconds - hidden, min(copying, schedule.seconds))
    plan = Plan(
        strategy=format_strategy(_degrees(problem, mesh, last).items(), zero, count),
        predicted_seconds=seconds + call_seconds(cluster, len(problem.weights)),
        devices=tuple(
            device for _, device in sorted(zip((has.number for has in cluster.devices), devices, strict=True))
        ),
        mesh=mesh,
        weights={
            name: Weight(value.shape, layouts[name])
            for name, value in last.graph.state_inputs.items()
            if name in problem.weights
        },
        replicated=_replicated(last),
        zero=zero,
        microbatches=count,
        recompute=parallel_config.recompute,
        schedule=parallel_config.schedule,
        device_assignment=assignment_of(cluster),
        offload=problem.offload,
        offload_seconds=copying,
    )
    optimized = {
        name: mesh.on_stages(stages_of(layouts[name]), layout) for name, layout in last.optimized.items()
    }
    of_twins = {program.device: communicator_bytes(program, cluster) for program in programs}
    reserved = tuple(of_twins[twins[index]] if index < mesh.size else 0 for index in range(len(devices)))
    usable = zip(devices, map(Device.limit, cluster.devices, reserved), strict=True)
    excess = max((device.peak_bytes - limit for device, limit in usable if limit), default=0)
    working = max(
        counts[program.device][2] - total_bytes(program.computations[-1].on_device.values())
        for program in programs
    )
    return Evaluation(
        plan,
        parallel_config,
        planned,
        schedule,
        twins,
        pieces,
        layouts,
        optimized,
        outputs,
        excess,
        working,
        reserved,
    )


def _microbatches_of(copies: Copies, arguments: int, outputs: int) -> tuple[Microbatch, ...]:
    return tuple(
        Microbatch(group, group * arguments, tuple(map(Window, range(at * outputs, (at + 1) * outputs))))
        for at, group in enumerate([*range(copies.groups)] * copies.steps)
    )


def _of_group(named: Mapping[str, Item], group: int) -> dict[str, Item]:
    return {f"{name}@{group}" if name.startswith(STATE) else name: item for name, item in named.items()}


def _for_group(steps: Steps, group: int) -> Steps:
    return replace(steps, graph=replace(steps.graph, state_inputs=_of_group(steps.graph.state_inputs, group)))


def _assigned(problem: Problem, mesh: Mesh, how: Mapping[str, Any]) -> Assignment | None:
    inner = {name: within_stage(layout) for name, layout in problem.fixed.items()}
    assignment = assign(replace(problem, fixed=inner), mesh.inner, **how)
    if assignment is None:
        return None
    assignment = run_passes(problem.passes.assignment, assignment, problem.cluster)
    if mesh.stages.size == 1:
        return assignment
    fixed = {name: stages_of(layout) for name, layout in problem.fixed.items()}
    allowed = {name: stages_with(home, mesh, problem.cluster) for name, home in problem.pins.homes.items()}
    return replace(assignment, stages=spread(assignment.graph, fixed, allowed), stage_count=mesh.stages.size)


def _lowered(problem: Problem, assignment: Assignment) -> list[Steps]:
    stages = lower(assignment, problem.cluster)
    return [run_passes(problem.passes.stage, steps, problem.cluster) for steps in stages]


def _limits(mesh: Mesh, schedule: str) -> list[float]:
    """How many micro-batches each stage may have under way."""
    depth, steps = mesh.depth, [stage // mesh.stages.branches for stage in range(mesh.stages.size)]
    if depth == 1:
        return [1] * len(steps)
    if schedule == "1f1b":
        return [depth - step for step in steps]
    # Without a backward pass, a microbatch leaves little behind.
    return [2 * depth if schedule else math.inf] * len(steps)


def _twins(problem: Problem, mesh: Mesh, lowered: Sequence[Steps]) -> list[int]:
    """For each device, the first one whose shards have the same shapes, so that one program counts for both."""
    cuts = {
        (axis, entry.fractions)
        for steps in lowered
        for layout in set(steps.layouts.values())
        for axis, entry in enumerate(layout)
        if isinstance(entry, Split)
    }
    differs = _first_differs(lowered, problem.cluster) if mesh.size <= MOST_TOLD_APART else set()
    first, twins = dict[tuple, int](), []
    for number, device in enumerate(problem.cluster.devices[: mesh.size]):
        stage, at = number // mesh.inner.size, mesh.inner.coordinates[number % mesh.inner.size]
        roles = (
            index if mesh.inner.axes[axis].role == "cp" else index == 0 and axis in differs
            for axis, index in enumerate(at)
        )
        links = (problem.cluster.link(mesh.group(number, axis)) for axis in range(len(mesh.axes)))
        # In a hierarchical collective, the devices do unequal work.
        kind = number if problem.cluster.is_hierarchical and mesh.size <= MOST_TOLD_APART else stage
        shares = (parts[at[axis]] for axis, parts in cuts)
        twins.append(first.setdefault((kind, device.speed, *roles, *links, *shares), number))
    return twins


def _first_differs(lowered: Sequence[Steps], cluster: Cluster) -> set[int]:
    """The axes whose first device has other figures than the rest, because it adds a bias or returns a result."""
    if not cluster.is_several_gpus or len(cluster.hosts) > 1:  # the results count as memory or as traffic
        return set(range(len(lowered[0].mesh.axes)))
    return {
        step.axis
        for steps in lowered
        for step in steps.steps
        if isinstance(step, Reshard) and steps.layouts[step.result][step.axis] == PARTIAL
    }


def _copied_bytes(program: Program, conditions: Conditions) -> int:
    """From host memory, in one call."""
    copied = 0
    for part in program.parts if conditions.offload else ():
        for computation in (part.computations[microbatch.computation] for microbatch in part.microbatches):
            for step in computation.instructions:
                if isinstance(step, Optimize):
                    copied += sum(staged_bytes(step, computation.offloaded, conditions))
                elif isinstance(step, Node) and step.op is fetch:
                    copied += step.result.nbytes
    return copied


def _chunk_bytes(weight: Value, staged: int) -> int:
    rows = weight.shape[0] if weight.numel and weight.ndim else 1
    return staged * min(rows, rows_in_a_chunk(weight.shape)) // rows


def _hidden_seconds(programs: Sequence[Program], conditions: Conditions, seconds: float, count: int) -> float:
    """The optimizer's copies overlap with the next forward pass of one of the `count` microbatches."""
    staged = max(
        (
            sum(staged_bytes(step, computation.offloaded, conditions))
            for program in programs
            for computation in program.parts[-1].computations
            for step in computation.instructions
            if isinstance(step, Optimize)
        ),
        default=0,
    )
    copying = staged / conditions.cluster.pinned.bandwidth
    return min(copying, FORWARD_SHARE * (seconds - copying) / count)


def _count(program: Program, problem: Problem, conditions: Conditions) -> tuple[int, ...]:
    """The figures of a `DevicePlan`."""
    work = sent = state = offloaded = in_step = staged = 0
    all_reduces = has_all_reduce(problem.cluster, program.numerics)
    for part in program.parts:
        for index, computation in enumerate(part.computations):
            times = sum(microbatch.computation == index for microbatch in part.microbatches)
            work += times * sum(map(flops, computation.nodes))
            sent += times * sum(
                moved_bytes(transfer, transfer.sends, computation.device, all_reduces)
                for transfer in computation.transfers.values()
            )
            sent += times * delivered_bytes(computation) * (len(problem.cluster.hosts) - 1)
            for step in (step for step in computation.instructions if isinstance(step, Optimize)):
                for name, weight in zip(step.names, step.weights, strict=True):
                    size, is_offloaded = (
                        int(weight.nbytes * problem.optimizer_state[name]),
                        problem.offload.has_state(name),
                    )
                    state, offloaded = state + size * (not is_offloaded), offloaded + size * is_offloaded
                in_step = _widened_bytes(step, problem)
                chunks = map(
                    _chunk_bytes, step.weights, staged_bytes(step, computation.offloaded, conditions)
                )
                staged = MOST_STAGED * max(chunks, default=0)
    last = program.computations[-1]
    held = sum(value.nbytes for name, value in last.on_device.items() if name in problem.parameters)
    offloaded += total_bytes(last.state_inputs.values()) - total_bytes(last.on_device.values())
    device = problem.cluster.devices[program.device]
    is_accelerator = traits_of(device).is_accelerator
    is_slice = is_accelerator and device.share < 1
    peak = peak_bytes(program, device.torch_device, problem.is_fused, is_slice)
    if in_step and program.ending:
        peak = max(
            peak, peak_bytes(program.ending, device.torch_device, problem.is_fused, is_slice) + in_step
        )
    if not is_accelerator:
        passing = peak - total_bytes(program.computations[-1].on_device.values())
        peak += int(GAPS * passing) + _packed_bytes(program, peak, passing)
    if problem.cluster.is_cpu:
        peak += written_bytes(program)
    if not problem.cluster.is_several_gpus:  # the caller's copy of the results
        peak += sum(
            delivered_bytes(program.computations[microbatch.computation])
            for microbatch in program.microbatches
        )
    return work, held, peak + state + staged, sent, state, offloaded


def _widened_bytes(step: Optimize, problem: Problem) -> int:
    """The bytes of the largest float32 gradient for a master weight. One is alive at a time."""
    sizes = [
        2 * weight.nbytes for weight in step.weights if problem.master_weights and weight.dtype.itemsize == 2
    ]
    return max(sizes, default=0)


def _packed_bytes(program: Program, peak: int, passing: int) -> int:
    works = (
        (node, work_of(node))
        for computation in program.computations
        for node in computation.nodes
        if node.op in FLOPS
    )
    shapes = {
        sides(node)
        for node, work in works
        if work.kernel == "matmul" and work.side >= SHORTEST_PACKED_SIDE and work.bytes >= LEAST_PACKED
    }
    buffers = min(PACKING_BUFFER * len(shapes), int(MOST_IN_BUFFERS * peak))
    return min(max(passing - LEAST_PACKED, buffers), MOST_PACKED)


def _replicated(assignment: Assignment) -> tuple[tuple[str, str], ...]:
    """The op and module of each node that every device runs whole although it is costly or has no rule."""
    whole = (
        (str(node.op), node.module)
        for node, placement in assignment.nodes.items()
        if placement and not any(strategy.divides for strategy in placement)
        if node.op in FLOPS or (node.results and not has_rule(node.op))
    )
    return tuple(dict.fromkeys(whole))


def _degrees(problem: Problem, mesh: Mesh, assignment: Assignment) -> dict[str, int]:
    """An axis that the planner chose freely counts as `tp` if it splits most of the weights' bytes."""
    weights = [value for name, value in assignment.graph.state_inputs.items() if name in problem.weights]
    degrees = {"dp": 1, "pp": mesh.depth, "branch": mesh.stages.branches, "cp": 1, "ep": 1, "tp": 1}
    for index, axis in enumerate(assignment.mesh.axes):
        split = sum(value.nbytes for value in weights if isinstance(assignment.inputs[value][index], Split))
        chosen = "tp" if 2 * split > sum(value.nbytes for value in weights) else "dp"
        degrees[chosen if axis.role == "auto" else axis.role] *= axis.size
    return degrees
