"""A cluster with the measured figures that a graph needs. Each is measured on first use, and cached."""

import math
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, replace

import torch

from shardwise.base.errors import Error
from shardwise.base.processor import processor_name
from shardwise.cluster.cluster import Cluster, Device, Host
from shardwise.cluster.cores import usable_cores
from shardwise.cluster.parse import parse_cluster
from shardwise.cluster.speed import KERNELS, TYPES, Curve, Link, Speed
from shardwise.ir.graph import Graph
from shardwise.ir.work import FLOPS
from shardwise.planner.device_traits import traits_of
from shardwise.planner.work import work_of
from shardwise.profiling import cache
from shardwise.profiling.measure import Measured, measure, rounded
from shardwise.profiling.ops import forget_ops, is_worth_timing, op_curves
from shardwise.runtime.worker import Settings

VERSION = 8  # of the probes
MATMULS = ("square", "thin", "lone_thin")
OF_ANY_TYPE = ("stream", "function", "pooling", "fresh", "optimizer", "python")
SECONDS_FOR_OPS = 20.0


class Profiler:
    """Measures what each graph needs. Described, absent, `inline` and emulated devices keep their figures."""

    def __init__(self, cluster: Cluster, inline: bool, timeout: float) -> None:
        self.cluster, self.inline, self.limit = cluster, inline, min(timeout, SECONDS_FOR_OPS)
        self.is_measurable = not (inline or is_switched_off() or cluster.is_described) and exists(cluster)
        self.measured: set[str] = set()
        self.timed: set[object] = set()

    def cluster_for(self, graph: Graph) -> Cluster:
        if self.is_measurable and not self.measured >= _needed(graph):
            self.measured |= _needed(graph)
            try:
                self.cluster = _applied(self.cluster, *_cached(self.cluster, self.measured))
            except Error as error:
                self.is_measurable = False
                warnings.warn(
                    f"cannot profile the devices, so the plan uses nominal speeds: {error}", stacklevel=2
                )
        nodes = {node.typical.signature: node.typical for node in graph.nodes if is_worth_timing(node)}
        if (new := nodes.keys() - self.timed) and exists(self.cluster):
            self.timed |= new
            curves = op_curves(self.cluster, list(nodes.values()), None if self.inline else self.limit)
            self.cluster = self.cluster.with_devices(map(_with_curves, self.cluster.devices, curves))
        return self.cluster


def profile(cluster: Cluster, is_thorough: bool) -> Cluster:
    """Measure all afresh, and leave that in the cache. Unknown ops are timed again when a graph has them."""
    types = TYPES if is_thorough else TYPES[:2]
    names = _measurable_curves(types, cluster)
    basis = _basis(cluster)
    measured = measure(basis, names, True, is_thorough)
    if measured.was_disturbed:
        warnings.warn("other work disturbed the measurements; repeat them on an idle machine", stacklevel=2)
    _store(basis, measured, cache.expiry_from_now(measured.was_disturbed))
    forget_ops()
    return _applied(cluster, basis, measured)


def is_switched_off() -> bool:
    return os.environ.get("SHARDWISE_PROFILE") == "0" or cache.is_emulated()


def exists(cluster: Cluster) -> bool:
    """Whether the devices are this machine's. Ranks that share a whole GPU take turns, so they have no speed."""
    gpus = [device.torch_device for device in cluster.devices if device.torch_device.type == "cuda"]
    is_shared = cluster.is_whole_gpus and len(set(gpus)) < len(gpus)
    if is_shared or len(cluster.hosts) != 1 or cluster.data_sheet:
        return False
    return all(gpu.index < torch.cuda.device_count() for gpu in gpus)


def _measurable_curves(types: Sequence[str], cluster: Cluster) -> list[str]:
    pairs = ((kernel, dtype) for dtype in types for kernel in KERNELS)
    return [f"{kernel}.{dtype}" for kernel, dtype in pairs if _is_measured(kernel, dtype, cluster)]


def _is_measured(kernel: str, dtype: str, cluster: Cluster) -> bool:
    """Whether this curve is measured. A CPU without kernels for a 16-bit type would take minutes on backward ops."""
    if kernel in OF_ANY_TYPE:
        return dtype == "float32"
    distinct = {(device.torch_device, device.share) for device in cluster.devices}
    if kernel == "lone_thin" and len(distinct) == len(cluster.devices):
        return False
    is_quick = kernel.endswith("attention") or not cluster.is_cpu
    return dtype == "float32" or kernel in MATMULS or (dtype == "bfloat16" and is_quick)


def _needed(graph: Graph) -> set[str]:
    works = {work_of(node)[:2] for node in graph.nodes if node.op in FLOPS}
    names = {f"{kernel}.float32" for kernel in OF_ANY_TYPE}
    for kernel, dtype in works:
        # These types have no curves of their own, and are priced by another's.
        stand_ins = {torch.int8: torch.float32} if kernel == "matmul" else {torch.float16: torch.bfloat16}
        name = str(stand_ins.get(dtype, dtype)).removeprefix("torch.")
        kernels = MATMULS if kernel == "matmul" else (kernel, kernel.removesuffix("_backward"))
        names |= {f"{family}.{name}" for family in kernels if name in TYPES}
    return names


def _basis(cluster: Cluster) -> Cluster:
    """The cluster to measure. CPU workers that cannot get their shares of the cores are scaled from workers that
    can."""
    cores = len(usable_cores())
    per_share = [device.threads / device.share for device in cluster.devices]
    is_fair = all(device.cores for device in cluster.devices) and max(per_share) < 1.3 * min(per_share)
    if not cluster.is_cpu or is_fair:
        # The curves are of PyTorch's ops.
        plain = (replace(device, is_native=False) for device in cluster.devices)
        return cluster.with_devices(
            sorted(plain, key=lambda device: (str(device.torch_device), -device.share))
        )
    return parse_cluster(f"cpu/{min(cores, len(cluster.devices))}")


def _name(basis: Cluster) -> str:
    devices = [
        (str(device.torch_device), device.share, device.threads, device.model, device.chip)
        for device in basis.devices
    ]
    key = VERSION, devices, processor_name(), len(usable_cores()), torch.__version__, Settings.current()[1:]
    return cache.digest(*key)


def _cached(cluster: Cluster, names: Collection[str]) -> tuple[Cluster, Measured]:
    """Return only the named curves, so that what other jobs have cached changes no plan and no program's key."""
    basis = _basis(cluster)
    known, expiry = _stored(basis) or (Measured([{} for _ in basis.devices], {}), math.inf)
    useful = _measurable_curves(TYPES, basis)
    have = {"fresh.float32" * traits_of(basis.devices[0]).is_accelerator}.union(*known.curves)
    if missing := [name for name in useful if name in names and name not in have]:
        # Starting the processes takes longer than the curves that the next graph is likely to need: those of a
        # backward pass, and after a step of decoding that of a prompt's attention.
        forward = {name.replace("_backward", "") for name in missing}
        forward |= {name.replace("masked_", "causal_") for name in forward}.difference(have)
        wanted = [name for name in useful if name.replace("_backward", "") in forward]
        new = measure(basis, wanted, not known.links, False)
        curves = [{**old, **fresh} for old, fresh in zip(known.curves, new.curves, strict=True)]
        known = Measured(curves, known.links or new.links)
        _store(basis, known, min(expiry, cache.expiry_from_now(new.was_disturbed)))
    curves = [{name: curve for name, curve in by_name.items() if name in names} for by_name in known.curves]
    return basis, Measured(curves, known.links)


def _stored(basis: Cluster) -> tuple[Measured, float] | None:
    data = cache.read(_name(basis))
    if data is None or not cache.is_valid(data["expiry"]):
        return None
    curves = [{name: tuple(map(tuple, by_name[name])) for name in by_name} for by_name in data["curves"]]
    links = {tuple(group): Link(*link) for group, link in data["links"]}
    return Measured(curves, links), data["expiry"]


def _store(basis: Cluster, measured: Measured, expiry: float) -> None:
    links = [(group, astuple(link)) for group, link in measured.links.items()]
    cache.write(_name(basis), {"expiry": expiry, "curves": measured.curves, "links": links})


def _applied(cluster: Cluster, basis: Cluster, figures: Measured) -> Cluster:
    keys = [(device.torch_device, device.share) for device in basis.devices]

    def measured(device: Device) -> Device:
        key = device.torch_device, device.share
        at = keys.index(key) if key in keys and len(keys) == len(cluster.devices) else 0
        twin = basis.devices[at]
        speed = _speed(twin.speed, figures.curves[at]).scaled(device.share / twin.share)
        ops = [(name, curve) for name, curve in device.speed.curves if name.split(".")[0] not in KERNELS]
        return _with_curves(replace(device, speed=speed), dict(ops))

    numbers = [device.number for device in basis.devices]
    usual, pairs = next(iter(figures.links.values()), None), [*figures.links.items()][1:]
    special = tuple((frozenset(numbers[at] for at in group), link) for group, link in pairs)
    devices, host = tuple(map(measured, cluster.devices)), Host(link=usual, special=special)
    return replace(cluster, devices=devices, hosts=(host,), is_described=False)


def _speed(nominal: Speed, curves: Mapping[str, Curve]) -> Speed:
    def best(dtypes: Iterable[str]) -> float | None:
        matmuls = (curves.get(f"{kernel}.{dtype}", ()) for dtype in dtypes for kernel in ("square", "thin"))
        return max((rate for curve in matmuls for _, rate in curve), default=None)

    (small, slow), *_, (_, bandwidth) = curves["stream.float32"]
    flops = best(["float32"]) or nominal.flops
    half = best(["bfloat16"]) or best(["float16"]) or flops * nominal.half_flops / nominal.flops
    return Speed(flops, half, bandwidth, rounded(small / slow), tuple(sorted(curves.items())))


def _with_curves(device: Device, curves: Mapping[str, Sequence[tuple[float, float]]]) -> Device:
    joined = {**device.speed.named, **{name: tuple(curve) for name, curve in curves.items()}}
    return replace(device, speed=replace(device.speed, curves=tuple(sorted(joined.items()))))
