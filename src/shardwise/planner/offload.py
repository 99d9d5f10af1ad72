"""Decide what waits in host memory: as little as lets a plan fit, and the optimizer's state before any weight."""

import math

from shardwise.planner.assign import Problem
from shardwise.planner.plan import DevicePlan, Offload

STEPS = 32  # a fraction is a multiple of one in this many
ROOM = 0.1  # the part of a device that is cleared beyond the need, for larger batches and a key-value cache


def offloaded_weights(problem: Problem) -> frozenset[str]:
    """A weight that the graph writes to stays on the devices."""
    graph = problem.graph
    return frozenset(
        name
        for name, value in graph.state_inputs.items()
        if name in problem.parameters
        and name not in graph.updates
        and problem.offload.has_weight(name, value.ndim)
    )


def grown(offload: Offload, device: DevicePlan, limit: int) -> Offload | None:
    """More of the same, such that this device is likely to fit. None if nothing that is left would be enough."""
    need = device.peak_bytes - limit
    if need > device.state_bytes + device.parameter_bytes:
        return None
    need += int(ROOM * limit)

    def raised(fraction: float, wanted: int, held: int) -> float:
        more = (1 - fraction) * wanted / held if wanted > 0 < held else 0
        return min(1.0, math.ceil(STEPS * (fraction + more)) / STEPS)

    more = Offload(
        raised(offload.state, need, device.state_bytes),
        raised(offload.weights, need - device.state_bytes, device.parameter_bytes),
    )
    return more if more != offload else None
