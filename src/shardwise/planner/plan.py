"""The plan as users see it, and its file format."""

import html
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import Error, describe
from shardwise.graph.ir import Shape
from shardwise.planner.strategy import SCHEDULES
from shardwise.sharding.layout import REPLICATED, Axis, AxisLayout, Layout, Mesh, On, Split

FORMAT = "shardwise-plan"
VERSION = 2
MOST_ROUNDS = 16


@dataclass(frozen=True)
class DevicePlan:
    """One device's part in one call, counted from its program."""

    name: str
    flops: int
    parameter_bytes: int
    peak_bytes: int
    sent_bytes: int


class Weight(NamedTuple):
    shape: Shape
    layout: Layout


@dataclass(frozen=True, repr=False)
class Plan:
    """Where a model's weights lie, and what one call then takes.

    `replicated` lists, as (op, module), the matmuls and the ops without a rule that run whole on every device.
    `model` is a hash of the names and shapes of the model's parameters. `recompute` says whether a training step
    computes activations again in its backward pass, and so keeps few of them. `schedule` is that of a pipeline
    that trains.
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

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("device", "flops", "parameters", "peak memory", "sent")]
        rows += [
            (
                each.name,
                _scaled(each.flops, 1000, ["", "k", "M", "G", "T", "P"]),
                *map(format_bytes, (each.parameter_bytes, each.peak_bytes, each.sent_bytes)),
            )
            for each in self.devices
        ]
        if len(rows) > 17:
            rows[9:-1] = [("...", "", "", "", "")]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"Plan {self.strategy}, predicted {self.predicted_seconds * 1e3:,.2f} ms a call"]
        lines += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        lines += ["activations are recomputed in the backward pass"] * self.recompute
        lines += [f"the pipeline's schedule is {self.schedule}"] * bool(self.schedule)
        for op, count in Counter(op for op, _ in self.replicated).items():
            module = next(module for other, module in self.replicated if other == op) or "the model"
            lines.append(f"replicated: {op} in {module}" + (f" and {count - 1} more" if count > 1 else ""))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def to_dict(self) -> dict[str, Any]:
        """The contents of the plan's file."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "strategy": self.strategy,
            "predicted_seconds": self.predicted_seconds,
            "devices": [asdict(device) for device in self.devices],
            "mesh": [asdict(axis) for axis in self.mesh.axes],
            "weights": {
                name: {
                    "shape": shape,
                    "layout": list(map(_entry, layout)),
                }
                for name, (shape, layout) in self.weights.items()
            },
            "replicated": self.replicated,
            "zero": self.zero,
            "microbatches": self.microbatches,
            "recompute": self.recompute,
            "schedule": self.schedule,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failed write leaves an earlier file whole."""
        try:
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
                draft = Path(folder, "plan")
                draft.write_text(json.dumps(self.to_dict(), indent=1) + "\n")
                draft.replace(path)
        except OSError as error:
            raise Error(f"cannot write the plan {path} ({error.strerror}); choose another path") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            data = json.loads(Path(path).read_bytes())
            _require(data["format"] == FORMAT, "it is another kind of file")
            if data["version"] == 1:
                data |= {"zero": 0, "microbatches": 1, "recompute": False, "schedule": ""}
                data["mesh"] = [{**axis, "branches": 1, "rounds": 1} for axis in data["mesh"]]
            elif data["version"] != VERSION:
                raise Error(
                    f"the plan {path} has version {data['version']!r}, not {VERSION}; upgrade Shardwise"
                )
            mesh = Mesh(tuple(_axis(index, entry) for index, entry in enumerate(data["mesh"])))
            _require(data["schedule"] in ("", *SCHEDULES), "schedule is invalid")
            _require(
                math.prod(axis.size for axis in mesh.axes) <= len(data["devices"]), "its mesh is too large"
            )
            zero, microbatches, recompute = data["zero"], data["microbatches"], data["recompute"]
            _require(type(zero) is int and 0 <= zero <= 3, "zero is invalid")
            _require(type(microbatches) is int and microbatches > 0, "microbatches is invalid")
            _require(type(recompute) is bool, "recompute is invalid")
            return cls(
                str(data["strategy"]),
                float(data["predicted_seconds"]),
                tuple(
                    DevicePlan(str(each["name"]), *(int(each[key]) for key in _COUNTS))
                    for each in data["devices"]
                ),
                mesh,
                {name: _weight(name, entry, mesh) for name, entry in data["weights"].items()},
                tuple((str(op), str(module)) for op, module in data["replicated"]),
                str(data["model"]),
                zero,
                microbatches,
                recompute,
                data["schedule"],
            )
        except (
            OSError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise Error(
                f"cannot read the plan {path} ({describe(error)}); write one with `plan.save`"
            ) from error


_COUNTS = ("flops", "parameter_bytes", "peak_bytes", "sent_bytes")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _entry(layout: AxisLayout) -> dict[str, Any] | None:
    if isinstance(layout, Split):
        return {"dim": layout.dim, "outer": layout.outer, "cuts": layout.cuts}
    return asdict(layout) if isinstance(layout, On) else None


def _axis(index: int, entry: dict[str, Any]) -> Axis:
    axis = Axis(entry["role"], tuple(map(float, entry["shares"])), entry["branches"], entry["rounds"])
    _require(
        axis.size > 1
        and all(0 < share < math.inf for share in axis.shares)
        and (axis.role in ("dp", "cp", "tp", "auto") or (axis.role, index) == ("pp", 0))
        and all(type(each) is int and each > 0 for each in (axis.branches, axis.rounds))
        and axis.size % axis.branches == 0
        and axis.rounds <= MOST_ROUNDS,
        "a mesh axis is invalid",
    )
    return axis


def _weight(name: str, entry: dict[str, Any], mesh: Mesh) -> Weight:
    shape, layout = tuple(entry["shape"]), list[AxisLayout]()
    for axis, each in zip(mesh.axes, entry["layout"], strict=True):
        if axis.role == "pp":
            stages = tuple(each["stages"])
            is_valid = all(type(stage) is int and 0 <= stage < axis.size for stage in stages)
            _require(
                is_valid and list(stages) == sorted(set(stages)) != [], f"the stages of {name} are invalid"
            )
            layout.append(On(stages))
            continue
        if each is None:
            layout.append(REPLICATED)
            continue
        split = Split(each["dim"], each["outer"], tuple(each["cuts"]))
        numbers = (split.dim, split.outer, *split.cuts)
        _require(
            all(type(number) is int for number in numbers)
            and 0 <= split.dim < len(shape)
            and len(split.cuts) == axis.size + 1
            and 0 == split.cuts[0] < min(split.cuts[1], split.outer)
            and all(start <= stop for start, stop in pairwise(split.cuts))
            and shape[split.dim] % (split.outer * split.extent) == 0,
            f"the layout of {name} is invalid",
        )
        layout.append(split)
    return Weight(shape, tuple(layout))


def format_bytes(count: int) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def _scaled(count: int, base: int, units: list[str]) -> str:
    power = sum(count >= base**exponent for exponent in range(1, len(units)))
    return f"{count / base**power:.{min(power, 1)}f} {units[power]}".strip()
