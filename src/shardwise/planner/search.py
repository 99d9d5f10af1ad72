"""Choose among meshes by the predicted time of their programs, within each device's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwise.errors import Error
from shardwise.graph.work import FLOPS, flops
from shardwise.hardware.cluster import Cluster
from shardwise.lowering.count import moved_bytes, peak_bytes
from shardwise.lowering.localize import localize
from shardwise.lowering.program import Optimize, Program
from shardwise.lowering.steps import Steps, lower
from shardwise.planner.assign import Problem, assign
from shardwise.planner.costs import program_seconds
from shardwise.planner.plan import DevicePlan, Plan, Weight, format_bytes
from shardwise.planner.strategy import format_strategy
from shardwise.planner.zero import data_axis
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import Mesh, Split
from shardwise.sharding.table import has_rule

# A later, more complicated mesh must be predicted faster by this factor.
WORTHWHILE_GAIN = 0.97


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    steps: Steps
    excess: int  # the most bytes by which a device is over its memory
    working_bytes: int  # the most bytes that a device needs beside its residents
    optimizer_bytes: tuple[int, ...]  # of the optimizer's state on each device of the mesh


def search(problem: Problem, meshes: Sequence[Mesh]) -> Outcome:
    best: Outcome | None = None
    too_large: list[Outcome] = []
    for mesh in meshes:
        for outcome in _ever_smaller(problem, mesh):
            if outcome.excess > 0:
                too_large.append(outcome)
                continue
            if best is None or outcome.plan.predicted_seconds < best.plan.predicted_seconds * WORTHWHILE_GAIN:
                best = outcome
            break
    if best is None:
        raise too_little_memory(too_large, problem.cluster, "use 'tp' or a smaller batch")
    return best


def too_little_memory(outcomes: Sequence[Outcome], cluster: Cluster, remedy: str) -> Error:
    smallest = min(outcomes, key=lambda outcome: outcome.excess)
    pairs = zip(smallest.plan.devices, cluster.devices, strict=True)
    needs, has = max(
        ((a, b) for a, b in pairs if b.memory), key=lambda pair: pair[0].peak_bytes - (pair[1].memory or 0)
    )
    return Error(
        f"the smallest plan needs {format_bytes(needs.peak_bytes)} of memory on {has.name}, which has "
        f"{format_bytes(has.memory or 0)} ({format_bytes(smallest.excess)} too little); "
        f"add devices, raise `memory`, or {remedy}"
    )


def _ever_smaller(problem: Problem, mesh: Mesh) -> Iterator[Outcome]:
    """The fastest plan; then those whose residents leave room for what the last one needed; then the smallest."""
    assignment = assign(problem, mesh)
    for _ in range(3):
        if assignment is None:
            break
        outcome = appraise(problem, assignment)
        yield outcome
        if all(axis.role == "dp" for axis in mesh.axes):
            return
        budget = (
            min(device.memory for device in problem.cluster.devices if device.memory) - outcome.working_bytes
        )
        assignment = assign(problem, mesh, budget=budget) if budget > 0 else None
    if assignment := assign(problem, mesh, frugal=True):
        yield appraise(problem, assignment)


def appraise(problem: Problem, assignment: Assignment) -> Outcome:
    """Count what the assignment's programs do."""
    cluster, graph, mesh = problem.cluster, assignment.graph, assignment.mesh
    steps = lower(assignment, cluster)
    twins = _twins(problem, steps)
    programs = {program.device: program for program in localize(steps, sorted(set(twins)))}
    counts = {device: _count(program, problem) for device, program in programs.items()}
    devices = tuple(
        DevicePlan(device.name, *(counts[twins[index]] if index < mesh.size else (0, 0, 0, 0)))
        for index, device in enumerate(cluster.devices)
    )
    whole = [
        node
        for node, options in assignment.nodes.items()
        if mesh.axes and not any(each.divides for each in options)
    ]
    zero = 0 if data_axis(mesh) is None else problem.zero
    plan = Plan(
        strategy=format_strategy(_degrees(problem, assignment).items(), zero),
        predicted_seconds=max(
            program_seconds(each, cluster, _optimizer_bytes(each, problem)) for each in programs.values()
        ),
        zero=zero,
        devices=devices,
        mesh=mesh,
        weights={
            name: Weight(value.shape, assignment.inputs[value])
            for name, value in graph.residents.items()
            if name in problem.weights
        },
        replicated=tuple(
            dict.fromkeys(
                (str(node.op), node.module)
                for node in whole
                if node.op in FLOPS or (node.results and not has_rule(node.op))
            )
        ),
    )
    working = [
        counts[index][2] - sum(value.nbytes for value in each.residents.values())
        for index, each in programs.items()
    ]
    states = {index: _optimizer_bytes(each, problem) for index, each in programs.items()}
    return Outcome(plan, steps, excess(plan, cluster), max(working), tuple(states[each] for each in twins))


def excess(plan: Plan, cluster: Cluster) -> int:
    pairs = zip(plan.devices, cluster.devices, strict=True)
    return max((needs.peak_bytes - has.memory for needs, has in pairs if has.memory), default=0)


def _twins(problem: Problem, steps: Steps) -> list[int]:
    """For each device, the first one whose shards have the same shapes, so that one program counts for both."""
    cuts = {
        (axis, each.fractions)
        for layout in set(steps.layouts.values())
        for axis, each in enumerate(layout)
        if isinstance(each, Split)
    }
    first: dict[tuple, int] = {}
    return [
        first.setdefault(
            (device.speed, *(index == 0 for index in at), *(parts[at[axis]] for axis, parts in cuts)), number
        )
        for number, (device, at) in enumerate(
            zip(problem.cluster.devices, steps.mesh.coordinates, strict=False)
        )
    ]


def _count(program: Program, problem: Problem) -> tuple[int, int, int, int]:
    return (
        sum(map(flops, program.nodes)),
        sum(value.nbytes for name, value in program.residents.items() if name in problem.parameters),
        peak_bytes(program) + _optimizer_bytes(program, problem),
        sum(
            moved_bytes(each, each.sends, program.device, problem.cluster.is_whole_gpus)
            for each in program.transfers
        ),
    )


def _optimizer_bytes(program: Program, problem: Problem) -> int:
    steps = (each for each in program.instructions if isinstance(each, Optimize))
    pairs = (pair for step in steps for pair in zip(step.names, step.weights, strict=True))
    return int(sum(weight.nbytes * problem.optimizer_state[name] for name, weight in pairs))


def _degrees(problem: Problem, assignment: Assignment) -> dict[str, int]:
    """An axis that the planner chose freely counts as `tp` if it splits most of the weights' bytes."""
    weights = [value for name, value in assignment.graph.residents.items() if name in problem.weights]
    degrees = {"dp": 1, "tp": 1}
    for index, axis in enumerate(assignment.mesh.axes):
        split = sum(value.nbytes for value in weights if isinstance(assignment.inputs[value][index], Split))
        chosen = "tp" if 2 * split > sum(value.nbytes for value in weights) else "dp"
        degrees[chosen if axis.role == "auto" else axis.role] *= axis.size
    return degrees
