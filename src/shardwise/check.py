"""Compare a model on several devices with eager PyTorch on one, and find the first module that differs."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.api import parallelize
from shardwise.capture.structure import flatten
from shardwise.errors import Error, describe
from shardwise.hardware.parse import Devices, parse_cluster
from shardwise.planner.plan import Plan

# The largest difference that counts as rounding, as a part of a tensor's norm.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@dataclass(frozen=True)
class Comparison:
    """`module` is the first whose output differs by more than `tolerance`, or None if the results agree."""

    plan: Plan
    difference: float
    tolerance: float
    module: str | None


def compare(
    model: nn.Module,
    inputs: Mapping[str, Any],
    devices: Devices,
    tolerance: float | None = None,
    **options: Any,
) -> Comparison:
    """The model and its inputs are on the CPU. Eager runs on the first of the devices."""
    if tolerance is None:
        tolerance = max((TOLERANCES.get(each.dtype, 0) for each in model.parameters()), default=2e-4)
    place = parse_cluster(devices).devices[0].place
    with parallelize(model, devices, **options) as parallel:
        result, plan = parallel(**inputs), parallel.plan
    with _on(model, place):
        moved = {name: each.to(place) if isinstance(each, Tensor) else each for name, each in inputs.items()}
        difference = _difference(result, _eager(model, moved))
        if difference <= tolerance:
            return Comparison(plan, difference, tolerance, None)
        with _tapped(model):
            _, expected = _eager(model, moved)
    with _tapped(model), parallelize(model, devices, **{**options, "plan": plan}) as parallel:
        _, found = parallel(**inputs)
    differing = (
        path
        for (path, one), (_, other) in zip(found, expected, strict=False)
        if _difference(one, other) > tolerance
    )
    return Comparison(plan, difference, tolerance, next(differing, "") or type(model).__name__)


def _eager(model: nn.Module, inputs: Mapping[str, Any]) -> Any:
    try:
        with torch.no_grad():
            return model(**inputs)
    except Exception as error:
        raise Error(f"the model fails on one device ({describe(error)}); try smaller inputs") from error


@contextlib.contextmanager
def _on(model: nn.Module, place: torch.device) -> Iterator[None]:
    """Both copies need not fit the GPU at once."""
    try:
        model.to(place)
        yield
    finally:
        model.cpu()


@contextlib.contextmanager
def _tapped(model: nn.Module) -> Iterator[None]:
    """Make the model return also each module's floating-point outputs, in the order in which they finish."""
    taps: list[tuple[str, list[Tensor]]] = []

    def hook(path: str) -> Any:
        def record(module: nn.Module, args: Any, output: Any) -> Any:
            parts = (
                output.values()
                if isinstance(output, dict)
                else output
                if isinstance(output, tuple)
                else [output]
            )
            taps.append(
                (
                    path,
                    [each.clone() for each in parts if isinstance(each, Tensor) and each.is_floating_point()],
                )
            )
            return output if path else (output, [taps.pop(0) for _ in list(taps)])

        return record

    hooks = [module.register_forward_hook(hook(path)) for path, module in model.named_modules()]
    try:
        yield
    finally:
        for each in hooks:
            each.remove()


def _difference(found: Any, expected: Any) -> float:
    """The largest relative difference of any tensor in the two results."""
    ours, theirs = (flatten(each, "the result")[0] for each in (found, expected))
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    worst = 0.0
    for one, other in zip(ours, theirs, strict=True):
        one, other = one.cpu().double(), other.cpu().double()
        # Masks hold infinities, or the type's lowest number, which would swamp the norm.
        ordinary = other.abs() < 1e30
        if not torch.allclose(one[~ordinary], other[~ordinary], rtol=1e-2, equal_nan=True):
            return math.inf
        error = (one - other)[ordinary].norm() / other[ordinary].norm().clamp(min=1e-30)
        worst = max(worst, float(error.nan_to_num(math.inf, math.inf)))
    return worst
