"""Turn the `devices` argument, such as "cpu/4", "cuda:0-3", "h100:4" or a cluster file, into a `Cluster`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardwise.base.errors import Error
from shardwise.cluster.cluster import Cluster
from shardwise.cluster.cores import usable_cores
from shardwise.cluster.gpus import count_for_auto
from shardwise.cluster.local import (
    LAST_GPU,
    MOST_DEVICES,
    MOST_LOCAL_DEVICES,
    cpu_workers,
    device_names,
    local_gpu,
)
from shardwise.cluster.presets import CARDS, machines_in, preset_cluster
from shardwise.cluster.units import parse_size

Devices = str | os.PathLike[str] | torch.device | Sequence[str | torch.device]
MOST_AUTOMATIC_WORKERS = 8
_DEVICE = re.compile(r"(?:cpu(?::0)?|(cuda)(?::(\d{1,9})(?:-(\d{1,9}))?)?)(?:/(\d{1,9}(?:\+\d{1,9})*))?")


def parse_cluster(
    devices: Devices, *, must_exist: bool = True, cores: Sequence[tuple[int, ...]] = ()
) -> Cluster:
    """CPU workers that a text names share `cores`, which are by default those of this process."""
    if file := cluster_file_of(devices):
        from shardwise.cluster.cluster_file import read_cluster  # it imports pydantic, which workers must not

        return read_cluster(file, must_exist)
    if machines := machines_in(text := text_of(devices)):
        if must_exist:
            raise Error(
                f"{text!r} is a machine to plan for; to run, name this machine's devices, like 'cuda:0-3'"
            )
        if len(machines) > 1:
            raise Error(f"{text!r} names several machines; plan for one at a time, or use `shardwise plan`")
        return preset_cluster(machines[0])
    return _named(text, must_exist, cores)


def text_of(devices: Devices) -> str:
    return "".join(",".join(map(str, _items(devices))).lower().split())


def _items(devices: Devices) -> Sequence[object]:
    return devices if isinstance(devices, (list, tuple)) else [devices]


def cluster_file_of(devices: Devices) -> str | None:
    items = _items(devices)
    files = [
        os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items if _is_file(item)
    ]
    if files and len(items) > 1:
        raise Error(f"the cluster file {files[0]} describes all the devices; give it alone")
    return next(iter(files), None)


def capped(cluster: Cluster, memory: str | int | None) -> Cluster:
    if memory is None:
        return cluster
    cap = parse_size(memory)
    return cluster.with_devices(
        replace(device, memory=min(cap, device.memory or cap)) for device in cluster.devices
    )


def _is_file(item: object) -> bool:
    return isinstance(item, os.PathLike) or str(item).lower().endswith(".toml")


def _named(text: str, must_exist: bool, cores: Sequence[tuple[int, ...]]) -> Cluster:
    words = text.split(",")
    parts = [part for word in (_automatic() if words == ["auto"] else words) for part in _parts(word)]
    limit = MOST_LOCAL_DEVICES if must_exist else MOST_DEVICES
    if len(parts) > limit:
        raise Error(f"{text!r} names {len(parts)} devices; use at most {limit}")
    weights = [share for torch_device, share in parts if torch_device.type == "cpu"]
    total = sum(weights)
    workers = iter(cpu_workers([weight / total for weight in weights], cores or usable_cores()))
    devices = [
        next(workers) if torch_device.type == "cpu" else local_gpu(torch_device, share, must_exist)
        for torch_device, share in parts
    ]
    for gpu in {gpu for gpu, share in parts if gpu.type == "cuda" and share < 1}:
        if sum(share for other, share in parts if other == gpu) > 1.001:
            raise Error(f"{text!r} names {gpu} again beside its slices; name it once, like '{gpu}/3+1'")
    names = device_names(devices)
    return Cluster(tuple(replace(device, name=names[at], number=at) for at, device in enumerate(devices)))


def _automatic() -> list[str]:
    if count := count_for_auto():
        return [f"cuda:0-{count - 1}"]
    cores = len(usable_cores())
    return [f"cpu/{max(count for count in range(1, MOST_AUTOMATIC_WORKERS + 1) if cores % count == 0)}"]


def _parts(word: str) -> list[tuple[torch.device, float]]:
    """Each device that one word names, with its share of the chip."""
    match = _DEVICE.fullmatch(word)
    if not match:
        raise Error(
            f"unknown device {word!r}; use 'auto', 'cpu', 'cpu/4', 'cuda:0-3', 'cuda:0/4', 'cpu/3+1' "
            f"or a cluster file that ends in .toml; to plan, also one kind of card like 'h100:4', of {', '.join(CARDS)}"
        )
    first = int(match[2] or 0)
    indices = range(first, int(match[3] or first) + 1)
    ratios = [int(ratio) for ratio in (match[4] or "1").split("+")]
    count = len(indices) * (ratios[0] if len(ratios) == 1 else len(ratios))
    if not 0 < count <= MOST_DEVICES or 0 in ratios:
        raise Error(f"{word!r} must name between 1 and {MOST_DEVICES} devices, each with a share above zero")
    if indices[-1] > LAST_GPU:
        raise Error(f"{word!r} is past cuda:{LAST_GPU}, the last GPU that PyTorch can name on one host")
    ratios = [1] * ratios[0] if len(ratios) == 1 else ratios
    torch_devices = [torch.device("cuda", index) if match[1] else torch.device("cpu") for index in indices]
    return [(torch_device, ratio / sum(ratios)) for torch_device in torch_devices for ratio in ratios]
