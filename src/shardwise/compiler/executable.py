"""A compiled graph: its plan, its checked programs, and how well they fit the devices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shardwise.backends.background import HELPER_BYTES, MOST_HELPERS
from shardwise.base import debug
from shardwise.cluster.cluster import Cluster, Device
from shardwise.ir.graph import Graph, Value
from shardwise.ir.sizes import Sizes
from shardwise.lowering.check import check_transfers
from shardwise.lowering.count import communicator_bytes, peak_bytes
from shardwise.lowering.program import Program, Window, format_program
from shardwise.planner.device_assignment import in_order
from shardwise.planner.evaluation import Evaluation
from shardwise.planner.microbatches import Microbatches
from shardwise.planner.plan import Plan
from shardwise.planner.programs import forecast
from shardwise.sharding.layout import Layout

ROOMY = 1.25  # a CPU worker with this multiple of its peak keeps freed memory


@dataclass(frozen=True)
class Executable:
    """`graph` is the one that was planned, which may have more state inputs than the one that was given."""

    graph: Graph
    plan: Plan
    programs: Sequence[Program]
    outputs: Sequence[Value]
    layouts: Mapping[str, Layout]  # of the state inputs
    optimized: Mapping[str, Layout]  # of the weights as the optimizer gets them
    microbatches: Microbatches | None
    kept: Sequence[
        tuple[Window, Value, Layout]
    ]  # how each part of the outputs lies if it stays on the devices
    headroom: float  # the multiple of its working memory for which the devices have room
    fits_unfused: bool  # beside the processes that fuse it

    @property
    def is_short(self) -> bool:
        """Whether the gaps that an allocator leaves could take a CPU worker past its memory."""
        devices = self.plan.forecast.cluster.devices if self.plan.forecast else None
        pairs = zip(self.plan.in_mesh_order, devices, strict=True) if devices else ()
        return any(
            has.torch_device.type == "cpu" and has.memory and ROOMY * needs.peak_bytes > has.memory
            for needs, has in pairs
        )

    def arguments(self, given: Sequence[Tensor], sizes: Sizes = ()) -> Sequence[Tensor]:
        return self.microbatches.arguments(given, sizes) if self.microbatches else given


def executable_of(evaluation: Evaluation, cluster: Cluster, plan_only: bool, is_fused: bool) -> Executable:
    plan, schedule = evaluation.plan, evaluation.schedule
    plan = replace(
        plan, forecast=forecast(schedule, plan.mesh, evaluation.twins, in_order(cluster, plan.order))
    )
    debug.show("plan", lambda: _format_plan(plan))
    programs = [] if plan_only else schedule.programs(range(plan.mesh.size))
    if evaluation.graph.decodes:
        programs = [replace(program, decodes=True) for program in programs]
    firsts = range(0, plan.mesh.size, plan.mesh.inner.size)
    debug.show("programs", lambda: "\n".join(map(format_program, programs or schedule.programs(firsts))))
    if programs:
        check_transfers(programs)
    pairs = zip(plan.in_mesh_order, evaluation.limits(in_order(cluster, plan.order)), strict=True)
    spare = [limit - needs.peak_bytes if limit else math.inf for needs, limit in pairs]
    return Executable(
        evaluation.graph,
        plan,
        programs,
        evaluation.outputs,
        evaluation.layouts,
        evaluation.optimized,
        evaluation.microbatches,
        [
            (
                microbatch.windows[position],
                Value.like(value),
                plan.mesh.on_stages((steps.stage,), steps.layouts[value]),
            )
            for microbatch in schedule.orders[0].microbatches
            for steps in schedule.lowered[microbatch.computation]
            for position, value in steps.outputs.items()
        ],
        1 + min(spare, default=math.inf) / max(1, evaluation.working_bytes),
        not is_fused or all(map(_fits_unfused, programs, in_order(cluster, plan.order).devices, spare)),
    )


def _fits_unfused(program: Program, device: Device, spare: float) -> bool:
    if spare == math.inf:
        return True
    unfused, fused = (peak_bytes(program, device.torch_device, is_fused, False) for is_fused in (False, True))
    return unfused - fused + MOST_HELPERS * HELPER_BYTES * (device.torch_device.type == "cuda") <= spare


def within_memory(executable: Executable, cluster: Cluster) -> Executable | None:
    """The executable for the memory that the cluster has now, if that is enough."""
    plan, cluster = executable.plan, in_order(cluster, executable.plan.order)
    limits = (
        (needs.peak_bytes, device.limit(communicator_bytes(program, cluster)))
        for needs, device, program in zip(
            plan.in_mesh_order, cluster.devices, executable.programs, strict=False
        )
    )
    if not plan.forecast or any(limit and peak > limit for peak, limit in limits):
        return None
    return replace(executable, plan=replace(plan, forecast=replace(plan.forecast, cluster=cluster)))


def _format_plan(plan: Plan) -> str:
    layouts = (
        f"{name}: {', '.join(map(str, weight.layout)) or 'whole'}" for name, weight in plan.weights.items()
    )
    return "\n".join([str(plan), *layouts])
