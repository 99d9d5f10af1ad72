"""The options that all entry points share, checked before any work starts."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import scipy
import torch

from shardwise.base.errors import Error
from shardwise.cluster.cluster import Cluster
from shardwise.cluster.local import MOST_LOCAL_DEVICES
from shardwise.cluster.parse import Devices, capped, cluster_file_of, parse_cluster, text_of
from shardwise.distributed.coordinator import ALONE, MOST_SECONDS, GroupCoordinator
from shardwise.distributed.fingerprints import digest
from shardwise.distributed.launch import launch
from shardwise.distributed.topology import find_cluster, one_each
from shardwise.ir.graph import EXACT, FAST, NUMERICS, REWRITTEN
from shardwise.kernels.inductor import fusion_fault
from shardwise.kernels.native import native_library
from shardwise.planner.device_assignment import fastest_first, ordered_for
from shardwise.planner.plan import NO_OFFLOAD, Offload, Plan
from shardwise.planner.strategy import Strategy, format_strategy, parse_strategy

DEFAULT_TIMEOUT, DEFAULT_SILENCE = 600.0, 60.0
DIGITS, DEFAULT_DIGITS = (2, 3, 4), 3
_OFFLOADS = {"auto": None, "optimizer": Offload(1, 0), "weights": Offload(1, 1), False: NO_OFFLOAD}
_KNOWN = "strategy, numerics, digits, memory, offload, plan, pin, compile, inline, static, timeout, batches"
_KNOWN += " and transfer_dtype"


@dataclass(frozen=True)
class Options:
    """`compile` and `offload` are None for "auto"."""

    cluster: Cluster
    strategy: Strategy
    plan: Plan | None
    compile: bool | None
    inline: bool
    timeout: float
    pin: Mapping[str, Any]
    numerics: str
    digits: int
    per_rank: bool
    coordinator: GroupCoordinator
    is_static: bool = False
    offload: Offload | None = None


def coordinator_for(what: str, timeout: float | None, is_alone: bool) -> GroupCoordinator:
    if timeout is not None and not (isinstance(timeout, (int, float)) and 0 < timeout <= math.inf):
        raise Error(f"timeout={timeout!r} is not a time; give a number of seconds above zero")
    seconds = timeout or DEFAULT_TIMEOUT, timeout or DEFAULT_SILENCE
    return ALONE if is_alone else GroupCoordinator.joined(what, *seconds)


@contextlib.contextmanager
def opening(what: str, devices: Devices, must_exist: bool, given: Mapping[str, Any]) -> Iterator[Options]:
    """The options of the call `what`. Under `torchrun` it joins the other ranks, and the block fails on all or none."""
    is_alone = given.get("inline") or not (must_exist or text_of(devices) == "auto")
    coordinator = coordinator_for(what, given.get("timeout"), is_alone)
    with coordinator.together():
        yield _read(devices, must_exist, coordinator, **given)


def _read(
    devices: Devices,
    must_exist: bool,
    coordinator: GroupCoordinator,
    /,
    *,
    strategy: str = "auto",
    numerics: str = "fast",
    memory: str | int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    compile: bool | str = "auto",
    inline: bool = False,
    static: bool = False,
    offload: str | bool = "auto",
    timeout: float | None = None,
    pin: Mapping[str, Any] | None = None,
    digits: int | None = None,
    batches: str = "whole",
    transfer_dtype: torch.dtype | str | None = None,
    **others: Any,
) -> Options:
    for name in others:
        raise Error(f"unknown option {name!r}; the options are {_KNOWN}")
    if not isinstance(numerics, str) or numerics not in NUMERICS:
        raise Error(f"numerics={numerics!r} is unknown; use 'fast', 'repeatable', 'invariant' or 'exact'")
    if digits is not None and not (isinstance(digits, numbers.Integral) and digits in DIGITS):
        raise Error(f"digits={digits!r} is not supported; use 2, 3 or 4")
    if digits is not None and numerics != EXACT:
        raise Error(f"`digits` has no effect with numerics={numerics!r}; use 'exact', or leave it out")
    if compile not in (True, False, "auto"):
        raise Error(f"compile={compile!r} is unknown; use True, False or 'auto'")
    if not isinstance(static, bool):
        raise Error(f"static={static!r} is unknown; use True or False")
    if not isinstance(offload, (str, bool)) or offload not in _OFFLOADS:
        raise Error(f"offload={offload!r} is unknown; use 'auto', 'optimizer', 'weights' or False")
    if batches not in ("whole", "per_rank"):
        raise Error(f"batches={batches!r} is unknown; use 'whole' or 'per_rank'")
    narrow = _transfer_dtype(transfer_dtype, numerics)
    cluster = replace(
        capped(_cluster(devices, must_exist, inline, coordinator), memory), transfer_dtype=narrow
    )
    fuses = _fuses(compile, cluster, must_exist, coordinator)
    if compile == "auto" and numerics == FAST and cluster.is_cpu and len(cluster.hosts) == 1:
        is_native = native_library() is not None
        cluster = cluster.with_devices(replace(device, is_native=is_native) for device in cluster.devices)
    parsed = parse_strategy(strategy, len(cluster.devices))
    given = None if plan is None else _fitting_plan(plan, cluster, strategy, parsed)
    if given and pin:
        raise Error(
            "a plan has already placed every weight; give `pin` when you make it, and leave it out here"
        )
    shared: dict[str, Any] = {"strategy": "".join(strategy.split()), "numerics": numerics, "digits": digits}
    shared |= {"memory": memory, "offload": offload, "pin": pin or {}, "compile": compile}
    shared |= {"static": static, "batches": batches, "transfer_dtype": narrow}
    coordinator.agree(
        "reads its options", lambda: _facts(shared, given), "give all ranks the same options and versions"
    )
    return Options(
        ordered_for(given, cluster) if given else cluster if parsed.choices else fastest_first(cluster),
        parsed,
        given,
        fuses,
        inline,
        min(timeout or DEFAULT_TIMEOUT, MOST_SECONDS),
        {} if pin is None else pin,
        numerics,
        int(digits or DEFAULT_DIGITS),
        batches == "per_rank",
        coordinator,
        static,
        _OFFLOADS[offload],
    )


def _cluster(devices: Devices, must_exist: bool, inline: bool, coordinator: GroupCoordinator) -> Cluster:
    if coordinator.control_group:
        return find_cluster(coordinator, devices)
    if inline and cluster_file_of(devices):  # the CPU workers of any hosts can be played here
        described = parse_cluster(devices, must_exist=False)
        if described.is_cpu and 1 < len(described.hosts) <= len(described.devices) <= MOST_LOCAL_DEVICES:
            return described
    is_rank = (launched := launch()) is not None and launched.size == 1
    return parse_cluster(one_each(devices, 1) if is_rank else devices, must_exist=must_exist)


def _transfer_dtype(given: Any, numerics: str) -> torch.dtype | None:
    name = str(given).removeprefix("torch.")
    if name not in ("None", "float32", "bfloat16"):
        raise Error(f"transfer_dtype={given!r} is not supported; use torch.bfloat16, or leave it out")
    if name == "bfloat16" and numerics in REWRITTEN:
        raise Error(f"`transfer_dtype` would change the bits of {numerics} numerics; leave it out")
    return torch.bfloat16 if name == "bfloat16" else None


def _fuses(
    compile: bool | str, cluster: Cluster, must_exist: bool, coordinator: GroupCoordinator
) -> bool | None:
    host = coordinator.control_group.host if coordinator.control_group else None
    torch_devices = {device.torch_device for device in cluster.devices if host in (None, device.host)}
    if not must_exist:  # the compilers of this host say nothing of GPUs that lie elsewhere
        count = 0 if cluster.data_sheet else torch.cuda.device_count()
        torch_devices = {device for device in torch_devices if device.type != "cuda" or device.index < count}
    # Only `compile=True` fuses on a CPU.
    fused = (device for device in torch_devices if compile is True or (compile and device.type == "cuda"))
    local_fault = next(filter(None, list(map(fusion_fault, fused))), None)
    fault = next(filter(None, coordinator.gather("looks for a compiler", local_fault)), None)
    if compile is True and must_exist and fault:
        raise Error(f"compile=True needs a working compiler, but {fault}, or use 'auto'")
    return bool(compile) if compile != "auto" else False if fault else None


def _facts(options: Mapping[str, Any], plan: Plan | None) -> dict[str, Any]:
    """What the ranks must have in common."""
    versions = {"torch": torch.__version__.partition("+")[0], "SciPy": scipy.__version__}
    return {
        **{f"the option `{name}`": repr(option) for name, option in options.items()},
        **{f"the version of {name}": version for name, version in versions.items()},
        "the option `plan`": plan and digest([plan.mesh, plan.weights, plan.strategy, plan.recompute]),
    }


def _fitting_plan(plan: Any, cluster: Cluster, text: str, strategy: Strategy) -> Plan:
    if isinstance(plan, (str, os.PathLike)):
        plan = Plan.load(plan)
    if not isinstance(plan, Plan):
        raise Error(f"`plan` must be a Plan or the path of one, not a {type(plan).__name__}")
    ordered_for(plan, cluster)
    zero = plan.zero if strategy.zero is None or "dp" not in plan.strategy else strategy.zero
    named = [format_strategy(choice, zero, plan.microbatches) for choice in strategy.choices]
    if named and "auto" not in text and plan.strategy not in named:
        raise Error(f"the plan is {plan.strategy}, which contradicts the strategy {text!r}; give only one")
    return plan
