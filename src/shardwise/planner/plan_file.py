"""The file format of plans."""

import json
import math
import os
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, StrictBool, StrictInt, ValidationError

from shardwise.base.errors import Error, describe
from shardwise.planner.plan import NO_OFFLOAD, AssignedDevice, DevicePlan, Offload, Plan, Rival, Weight
from shardwise.planner.strategy import SCHEDULES
from shardwise.sharding.layout import REPLICATED, Axis, AxisLayout, Mesh, On, Split

FORMAT = "shardwise-plan"
VERSION = 4
MOST_ROUNDS = 16
_FAULTS = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[StrictInt, Field(gt=0)]


class _Axis(BaseModel):
    role: Literal["pp", "dp", "cp", "ep", "tp", "auto"]
    shares: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = Field(min_length=2)
    branches: Count
    rounds: Count = Field(le=MOST_ROUNDS)


class _AxisLayout(BaseModel):
    """It has `stages` along `pp`, and the other keys along other axes. `_weight` refuses every default."""

    stages: tuple[StrictInt, ...] = ()
    dim: StrictInt = -1
    outer: StrictInt = 0
    cuts: tuple[StrictInt, ...] = ()


class _Weight(BaseModel):
    shape: tuple[NonNegativeInt, ...]
    layout: tuple[_AxisLayout | None, ...]


class _PlanFile(BaseModel, extra="ignore"):
    model: str
    strategy: str
    predicted_seconds: float = Field(ge=0, allow_inf_nan=False)
    devices: tuple[DevicePlan, ...]
    device_assignment: tuple[AssignedDevice, ...] = Field(alias="seats")
    mesh: tuple[_Axis, ...]
    weights: dict[str, _Weight]
    replicated: tuple[tuple[str, str], ...]
    zero: StrictInt = Field(ge=0, le=3)
    microbatches: Count
    recompute: StrictBool
    schedule: str
    offload: tuple[Fraction, Fraction]
    offload_seconds: float = Field(ge=0, allow_inf_nan=False)
    job: str = ""
    basis: str = ""
    rivals: tuple[Rival, ...]


def plan_to_dict(plan: Plan) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": plan.model,
        "strategy": plan.strategy,
        "predicted_seconds": plan.predicted_seconds,
        "devices": [asdict(device) for device in plan.devices],
        "seats": [assigned._asdict() for assigned in plan.device_assignment],
        "mesh": [asdict(axis) for axis in plan.mesh.axes],
        "weights": {
            name: {"shape": shape, "layout": list(map(_entry, layout))}
            for name, (shape, layout) in plan.weights.items()
        },
        "replicated": plan.replicated,
        "zero": plan.zero,
        "microbatches": plan.microbatches,
        "recompute": plan.recompute,
        "schedule": plan.schedule,
        "offload": list(plan.offload),
        "offload_seconds": plan.offload_seconds,
        "job": plan.job,
        "basis": plan.basis,
        "rivals": [rival._asdict() for rival in plan.rivals],
    }


def read_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        data = json.loads(Path(path).read_bytes())
        _require(data["format"] == FORMAT, "it is another kind of file")
        if data["version"] not in range(1, VERSION + 1):
            raise Error(f"the plan {path} has version {data['version']!r}, not {VERSION}; upgrade Shardwise")
        return plan_from_dict(_migrated(data))
    except _FAULTS as error:
        raise Error(f"cannot read the plan {path} ({describe(error)}); write one with `plan.save`") from error


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    if data["version"] < 2:
        data |= {"zero": 0, "microbatches": 1, "recompute": False, "schedule": ""}
        data["mesh"] = [{**axis, "branches": 1, "rounds": 1} for axis in data["mesh"]]
    if data["version"] < 3:
        data |= {"seats": [], "rivals": []}
    if data["version"] < 4:
        data |= {"offload": NO_OFFLOAD, "offload_seconds": 0}
    return data


def plan_from_dict(data: dict[str, Any]) -> Plan:
    """Raise a `ValueError` that names the first fault, if `data` is not a plan of the current version."""
    try:
        file = _PlanFile.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc']))} is invalid: {fault['msg']}") from error
    mesh, count = Mesh(tuple(Axis(**dict(axis)) for axis in file.mesh)), len(file.devices)
    _require(all(axis.role != "pp" for axis in mesh.axes[1:]), "only the first mesh axis may be pp")
    _require(all(axis.size % axis.branches == 0 for axis in mesh.axes), "a mesh axis has invalid branches")
    _require(math.prod(axis.size for axis in mesh.axes) <= count, "its mesh is too large")
    _require(file.schedule in ("", *SCHEDULES), "schedule is invalid")
    numbers = sorted(assigned.device for assigned in file.device_assignment)
    _require(numbers in ([], list(range(count))), "seats are invalid")
    weights = {name: _weight(name, entry, mesh) for name, entry in file.weights.items()}
    return Plan(**dict[str, Any](file, mesh=mesh, weights=weights, offload=Offload(*file.offload)))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _entry(layout: AxisLayout) -> dict[str, Any] | None:
    if isinstance(layout, Split):
        return {"dim": layout.dim, "outer": layout.outer, "cuts": layout.cuts}
    return asdict(layout) if isinstance(layout, On) else None


def _weight(name: str, entry: _Weight, mesh: Mesh) -> Weight:
    shape, layout, fault = entry.shape, list[AxisLayout](), f"the layout of {name} is invalid"
    _require(len(entry.layout) == len(mesh.axes), fault)
    for axis, given in zip(mesh.axes, entry.layout, strict=True):
        if axis.role == "pp":
            stages = given.stages if given else ()
            valid = [stage for stage in range(axis.size) if stage in stages]
            _require(list(stages) == valid != [], f"the stages of {name} are invalid")
            layout.append(On(stages))
        elif given is None:
            layout.append(REPLICATED)
        else:
            _require(
                0 <= given.dim < len(shape)
                and len(given.cuts) == axis.size + 1
                and 0 == given.cuts[0] < min(given.cuts[1], given.outer)
                and all(start <= stop for start, stop in pairwise(given.cuts))
                and shape[given.dim] % (given.outer * given.cuts[-1]) == 0,
                fault,
            )
            layout.append(Split(given.dim, given.outer, given.cuts))
    return Weight(shape, tuple(layout))
