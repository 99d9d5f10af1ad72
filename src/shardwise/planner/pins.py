"""What the user has decided: the layouts of some parameters, and the devices of some modules."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from shardwise.base.errors import Error
from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import Shape
from shardwise.sharding.layout import REPLICATED, Layout, Mesh, Split, balanced_cuts

_SPLIT = re.compile(r"split\((-?\d{1,3})\)")
_RANGE = re.compile(r"(.*[:/])(\d{1,4})-(\d{1,4})")


@dataclass(frozen=True)
class Pins:
    """`splits` has the dimension to cut, or None for a replicated parameter. `homes` maps weights, and `modules` maps
    modules, to the numbers of the devices that they are pinned to."""

    splits: Mapping[str, int | None] = field(default_factory=dict)
    homes: Mapping[str, frozenset[int]] = field(default_factory=dict)
    modules: Mapping[str, frozenset[int]] = field(default_factory=dict)

    def conflict(self, mesh: Mesh, cluster: Cluster) -> str:
        """Why the mesh cannot obey the pins, or "" if it can."""
        width = mesh.inner.size
        for devices, name in {
            devices: name for name, devices in {**self.homes, **self.modules}.items()
        }.items():
            if len(stages_with(devices, mesh, cluster)) * width != len(devices):
                return f"{name} is pinned to devices that are not whole stages of a `pp` or `branch` plan"
        split = next((name for name, dim in self.splits.items() if dim is not None), None)
        if split and splitting_axis(mesh.inner) is None:
            return f"{split} is pinned to a split, but no `tp` or `dp` axis is there to split it"
        return ""

    def layout(self, name: str, shape: Shape, mesh: Mesh) -> Layout:
        """A pinned parameter's layout on a stage's mesh. It is split along one axis at most."""
        dim, along = self.splits[name], splitting_axis(mesh)
        return tuple(
            Split(dim, 1, balanced_cuts(shape[dim], axis.shares))
            if dim is not None and at == along
            else REPLICATED
            for at, axis in enumerate(mesh.axes)
        )


def splitting_axis(mesh: Mesh) -> int | None:
    roles = [axis.role for axis in mesh.axes]
    return next((roles.index(role) for role in ("tp", "auto", "ep", "dp") if role in roles), None)


def stages_with(devices: frozenset[int], mesh: Mesh, cluster: Cluster) -> tuple[int, ...]:
    """The stages that have no other devices than these."""
    numbers, width = [device.number for device in cluster.devices], mesh.inner.size
    return tuple(at for at in range(mesh.stages.size) if devices.issuperset(numbers[at * width :][:width]))


def read_pins(pin: Any, model: nn.Module, cluster: Cluster) -> Pins:
    """A later pattern overrides an earlier one."""
    if not isinstance(pin, Mapping) or not all(isinstance(pattern, str) for pattern in pin):
        raise Error("`pin` must map patterns to layouts or devices, like {'*.q_proj.weight': 'split(0)'}")
    named = [*model.named_parameters(), *model.named_buffers()]
    first = {id(tensor): name for name, tensor in reversed(named)}
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors |= model.named_buffers(remove_duplicate=False)
    splits, homes, modules = dict[str, int | None](), dict[str, frozenset[int]](), dict[str, frozenset[int]]()
    for pattern, target in pin.items():
        names = _matching(pattern, tensors)
        paths = _matching(pattern, dict(model.named_modules(remove_duplicate=False)))
        word = "".join(target.lower().split()) if isinstance(target, str) else ""
        if match := _SPLIT.fullmatch(word) or re.fullmatch("replicated", word):
            names, paths = [name for name in names if isinstance(tensors[name], nn.Parameter)], []
            for name in names:
                dim = _dim(name, tensors[name], match) if match.groups() else None
                splits[first[id(tensors[name])]] = dim
        else:
            devices = _devices(pattern, target, cluster)
            homes |= {first[id(tensors[name])]: devices for name in names}
            modules |= dict.fromkeys(paths, devices)
        if not names and not paths:
            example = next(iter(tensors), "weight")
            raise Error(
                f"`pin` has {pattern!r}, which matches nothing in the model; its names are like {example!r}"
            )
    return Pins(splits, homes, modules)


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    """A pattern that matches a module also matches everything inside it."""
    return [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]


def _dim(name: str, tensor: torch.Tensor, match: re.Match[str]) -> int:
    if not -tensor.ndim <= int(match[1]) < tensor.ndim or not tensor.shape[int(match[1])]:
        raise Error(
            f"`pin` asks for {match[0]} of {name}, whose shape is {tuple(tensor.shape)}; name a dimension"
        )
    return int(match[1]) % tensor.ndim


def _devices(pattern: str, target: Any, cluster: Cluster) -> frozenset[int]:
    numbers = set[int]()
    items = target.split(",") if isinstance(target, str) else target
    for item in items if isinstance(items, (list, tuple, range)) and items else [items]:
        text = str(item).strip()
        span = _RANGE.fullmatch(text)
        spelled = [f"{span[1]}{at}" for at in range(int(span[2]), int(span[3]) + 1)] if span else []
        for name in spelled or [text]:
            matches = {
                device.number for device in cluster.devices if f"{device.name}/".startswith(f"{name}/")
            }
            matches |= {device.number for device in cluster.devices if str(device.number) == name}
            if not matches:
                names = ", ".join(device.name for device in cluster.listed[:8])
                raise Error(
                    f"`pin` gives {pattern!r} the unknown {item!r}; use 'replicated', 'split(0)', or some of {names}"
                )
            numbers |= matches
    return frozenset(numbers)
