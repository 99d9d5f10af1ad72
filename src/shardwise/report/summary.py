"""The top of the page: a few figures, and what else a reader must know about the plan."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cluster.cluster import Cluster
from shardwise.planner.plan import Plan, format_bytes
from shardwise.report.measured import duration
from shardwise.report.memory import limits_of
from shardwise.report.words import clipped, counted, format_count, format_seconds, names_at, positions_by
from shardwise.runtime.recorder import Span

MOST_OPS, MOST_KINDS = 6, 6


class Figure(NamedTuple):
    name: str
    value: str
    remark: str


class Summary(NamedTuple):
    strategy: str
    figures: list[Figure]
    notes: list[str]


def summary_view(plan: Plan, spans: Sequence[Span]) -> Summary:
    return Summary(clipped(plan.strategy, 120), _figures(plan, spans), _notes(plan))


def _figures(plan: Plan, spans: Sequence[Span]) -> list[Figure]:
    in_mesh_order, used = plan.in_mesh_order, plan.mesh.size
    work = sum(device.flops for device in in_mesh_order)
    figures = [
        Figure("Predicted time", format_seconds(plan.predicted_seconds), f"{format_count(work)} flops")
    ]
    if spans:
        figures.append(Figure("Measured time", format_seconds(duration(spans)), "on the devices, recorded"))
    grid = " \N{MULTIPLICATION SIGN} ".join(f"{axis.role} {axis.size}" for axis in plan.mesh.axes)
    hosts = len({device.host for device in plan.device_assignment[:used]})
    fullest = max(range(used), key=lambda position: in_mesh_order[position].peak_bytes)
    limit = limits_of(plan)[fullest]
    numbers = sum(math.prod(weight.shape) for weight in plan.weights.values())
    return [
        *figures,
        Figure(
            "Devices",
            f"{used:,}" + f" of {len(in_mesh_order):,}" * (used < len(in_mesh_order)),
            (grid or "nothing is divided") + f", {hosts} hosts" * (hosts > 1),
        ),
        Figure("Weights", format_count(numbers), f"in {counted(len(plan.weights), 'tensor')}"),
        Figure(
            "Predicted peak",
            format_bytes(in_mesh_order[fullest].peak_bytes),
            f"of {format_bytes(limit)} on a device" if limit else "on the fullest device",
        ),
        Figure(
            "Sent",
            format_bytes(sum(device.sent_bytes for device in in_mesh_order)),
            "by all devices together",
        ),
    ]


def _hardware(plan: Plan, cluster: Cluster) -> list[str]:
    """The speeds behind the shares."""
    devices, notes = cluster.devices, []
    kinds = positions_by(len(devices), lambda at: (devices[at].model, devices[at].speed))
    for (model, speed), positions in list(kinds.items())[:MOST_KINDS]:
        notes.append(
            f"{names_at(plan, positions)}{f' ({clipped(model)})' * bool(model)}: "
            f"{format_count(int(speed.flops))} flops a second in float32 and {format_count(int(speed.half_flops))} "
            f"in bfloat16, memory at {speed.bandwidth / 1e9:,.0f} GB/s."
        )
    return notes


def _notes(plan: Plan) -> list[str]:
    notes = [f"{clipped(text[0].upper() + text[1:], 300)}." for text in (plan.job, plan.basis) if text]
    notes += _hardware(plan, plan.forecast.cluster) if plan.forecast else []
    if spare := range(plan.mesh.size, len(plan.devices)):
        notes.append(f"The plan leaves out {counted(len(spare), 'device')}: {names_at(plan, spare)}.")
    if plan.schedule:
        notes.append(f"The pipeline's schedule is {clipped(plan.schedule)}.")
    if plan.recompute:
        notes.append("Activations are recomputed in the backward pass.")
    if plan.offload:
        notes.append(f"The plan {plan.offloading}.")
    ops, first = Counter(op for op, _ in plan.replicated), dict(reversed(plan.replicated))
    for op, count in ops.most_common(MOST_OPS):
        where = clipped(first[op] or "the model") + f" and {count - 1:,} more" * (count > 1)
        notes.append(f"Not divided: {clipped(op)} in {where}.")
    if len(ops) > MOST_OPS:
        notes.append(f"Not divided: {counted(len(ops) - MOST_OPS, 'other op')}.")
    return notes
