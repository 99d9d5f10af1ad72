"""The plan as users see it."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardwise.base.files import write_whole
from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import Shape
from shardwise.ir.narrow import owner_of
from shardwise.sharding.layout import Layout, Mesh


@dataclass(frozen=True)
class DevicePlan:
    """One device's part in one call, counted from its program. `state_bytes` is the optimizer's.

    `offloaded_bytes` of weights and state wait in host memory, and are in none of the other figures.
    """

    name: str
    flops: int
    parameter_bytes: int
    peak_bytes: int
    sent_bytes: int
    state_bytes: int = 0
    offloaded_bytes: int = 0


class Offload(NamedTuple):
    """The fractions of the optimizer's state and of the weights that wait in host memory.

    A hash of a weight's name decides, which spreads them over the layers, and lets all programs agree.
    """

    state: float = 0.0
    weights: float = 0.0

    def has_state(self, name: str) -> bool:
        return _rank(name) < self.state

    def has_weight(self, name: str, ndim: int) -> bool:
        """Vectors are too small to be worth a copy."""
        return ndim > 1 and _rank(name) < self.weights

    def __bool__(self) -> bool:
        return bool(self.state or self.weights)


NO_OFFLOAD = Offload()


@cache
def _rank(name: str) -> float:
    return int.from_bytes(hashlib.sha256(owner_of(name).encode()).digest()[:4], "big") / 2**32


class Weight(NamedTuple):
    shape: Shape
    layout: Layout


class AssignedDevice(NamedTuple):
    """Device number `device` of the user's list, at a position in the mesh or after its end.

    `flops`, `memory`, and the bandwidth of the `link` to the previous position are known if a cluster file gave them.
    """

    device: int
    kind: str
    share: float
    host: int
    flops: float | None = None
    memory: int | None = None
    link: float | None = None


class Rival(NamedTuple):
    """A plan that lost. Unless it `is_simulated`, its figures are the rough ones by which it was passed over."""

    strategy: str
    devices: int
    seconds: float
    peak_bytes: int
    fits: bool
    is_simulated: bool


class Interval(NamedTuple):
    """Seconds from the call's start. `kind` is "compute", "transfer" or "optimizer"."""

    start: float
    stop: float
    kind: str
    microbatch: int


@dataclass(frozen=True, eq=False)
class Forecast:
    """`timeline` is by stage, and has as transfers only the time that they keep a device from computing.

    `sent[a, b]` is the bytes from one device to another, by their positions in the mesh and in `cluster`.
    """

    cluster: Cluster
    timeline: Sequence[Sequence[Interval]]
    sent: np.ndarray


@dataclass(frozen=True, repr=False)
class Plan:
    """Where a model's weights lie, and what one call then takes. `devices` are in the user's order.

    `replicated` lists, as (op, module), the matmuls and the ops without a rule that run whole on every device.
    `model` is a hash of the names and shapes of the model's parameters. `recompute` says whether a training step
    computes activations again in its backward pass, and so keeps few of them. `schedule` is that of a pipeline
    that trains. `breaks` are the lines of Python that read a tensor during the call, and so ended a graph.
    `offload_seconds` is how long the copies from and to host memory keep a device's link busy in one call.
    `job` says what was planned, and `basis` where the speeds behind the predictions come from.
    A plan's file has neither `breaks` nor a `forecast`, and before version 3 no `device_assignment`.
    """

    strategy: str
    predicted_seconds: float
    devices: tuple[DevicePlan, ...]
    mesh: Mesh
    weights: Mapping[str, Weight]
    replicated: tuple[tuple[str, str], ...]
    model: str = ""
    zero: int = 0
    microbatches: int = 1
    recompute: bool = False
    schedule: str = ""
    device_assignment: tuple[AssignedDevice, ...] = ()
    offload: Offload = NO_OFFLOAD
    offload_seconds: float = 0.0
    job: str = field(default="", compare=False)
    basis: str = field(default="", compare=False)
    rivals: tuple[Rival, ...] = field(default=(), compare=False)
    forecast: Forecast | None = field(default=None, compare=False)
    breaks: tuple[str, ...] = field(default=(), compare=False)

    @property
    def order(self) -> list[int]:
        """The devices' numbers in the user's list, by their positions in the mesh."""
        return [assigned.device for assigned in self.device_assignment] or list(range(len(self.devices)))

    @property
    def in_mesh_order(self) -> list[DevicePlan]:
        """The devices by their positions in the mesh. Those that it leaves out come last."""
        return [self.devices[number] for number in self.order]

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("device", "flops", "parameters", "peak memory", "sent")]
        for device in self.devices:
            sizes = map(format_bytes, (device.parameter_bytes, device.peak_bytes, device.sent_bytes))
            rows.append((device.name, _scaled(device.flops, 1000, ["", "k", "M", "G", "T", "P"]), *sizes))
        if len(rows) > 17:
            rows[9:-1] = [("...", "", "", "", "")]
        lines = [f"Plan {self.strategy}, predicted {self.predicted_seconds * 1e3:,.2f} ms a call"]
        lines.append(format_table(rows))
        lines += ["activations are recomputed in the backward pass"] * self.recompute
        lines += [self.offloading] if self.offload else []
        lines += [f"the pipeline's schedule is {self.schedule}"] * bool(self.schedule)
        for op, count in Counter(op for op, _ in self.replicated).items():
            module = next(module for other, module in self.replicated if other == op) or "the model"
            lines.append(f"replicated: {op} in {module}" + (f" and {count - 1} more" if count > 1 else ""))
        lines += [f"a graph ends at {line}" for line in self.breaks]
        return "\n".join([*lines, *filter(None, [self.job, self.basis])])

    __repr__ = __str__

    @property
    def offloading(self) -> str:
        size = format_bytes(sum(device.offloaded_bytes for device in self.devices))
        return (
            f"offloads {size} to host memory ({self.offload.state:.0%} of any optimizer state, "
            f"{self.offload.weights:.0%} of the weights), and the copies take a predicted "
            f"{self.offload_seconds * 1e3:,.2f} ms a call"
        )

    def _repr_html_(self) -> str:
        from shardwise.report import for_notebook

        return for_notebook(self)

    def save_html(self, path: str | os.PathLike[str], title: str = "") -> None:
        """Write the report, a page that needs no other file."""
        from shardwise.report import write_report

        write_report(path, self, title=title)

    def to_dict(self) -> dict[str, Any]:
        """The contents of the plan's file."""
        from shardwise.planner.plan_file import plan_to_dict

        return plan_to_dict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failed write leaves an earlier file whole."""
        write_whole(path, json.dumps(self.to_dict(), indent=1) + "\n", "plan")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        from shardwise.planner.plan_file import read_plan

        return read_plan(path)


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def format_bytes(count: int) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def _scaled(count: int, base: int, units: list[str]) -> str:
    power = sum(count >= base**exponent for exponent in range(1, len(units)))
    return f"{count / base**power:.{min(power, 1)}f} {units[power]}".strip()
