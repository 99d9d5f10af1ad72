"""Machines that can be rented, such as "h100:4", from NVIDIA's data sheets. docs/clusters.md has the method."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.base.errors import Error
from shardwise.cluster.cluster import USABLE_CAPACITY, Cluster, Device, Host
from shardwise.cluster.local import MOST_DEVICES
from shardwise.cluster.speed import Link, Speed

GPUS_IN_HOST = 8
# The parts of the peaks that we assume real work to sustain.
FLOAT32_PART, HALF_PART, BANDWIDTH_PART = 0.75, 0.7, 0.85
LAUNCH_SECONDS = 2e-6


def _nvlink(both_ways: float) -> Link:
    return Link(1e-5, 0.8 * both_ways * 1e9 / 2)


def _pcie(generation: int) -> Link:
    """Sixteen lanes."""
    return Link(2.5e-5, 0.75 * 15.75e9 * 2 ** (generation - 3))


def _network(gigabits: float) -> Link:
    """InfiniBand from 800 Gbit/s on, and otherwise Ethernet."""
    return Link(1e-5 if gigabits >= 800 else 1e-4, 0.9 * gigabits * 1e9 / 8)


class Card(NamedTuple):
    """Peaks in TFLOP/s, without sparsity and with float32 sums, and in GB/s. `memory` is the GiB that CUDA sees."""

    model: str
    memory: float
    float32: float
    half: float
    bandwidth: float
    pcie: int  # its generation
    nvlink: float | None  # both ways together
    network: Link
    capability: tuple[int, int]


CARDS = {
    "t4": Card("T4", 15, 8.1, 65, 320, 3, None, _network(100), (7, 5)),
    "l4": Card("L4", 22.5, 30.3, 121, 300, 4, None, _network(100), (8, 9)),
    "a10": Card("A10", 22.5, 31.2, 125, 600, 4, None, _network(100), (8, 6)),
    "l40s": Card("L40S", 45, 91.6, 362, 864, 4, None, _network(400), (8, 9)),
    "rtx3090": Card("RTX 3090", 24, 35.6, 71, 936, 4, None, _network(10), (8, 6)),
    "rtx4090": Card("RTX 4090", 24, 82.6, 165, 1008, 4, None, _network(10), (8, 9)),
    "rtx5090": Card("RTX 5090", 32, 104.8, 209.5, 1792, 5, None, _network(10), (12, 0)),
    "a100-40gb": Card("A100 SXM 40GB", 40, 19.5, 312, 1555, 4, 600, _network(1600), (8, 0)),
    "a100-80gb": Card("A100 SXM 80GB", 80, 19.5, 312, 2039, 4, 600, _network(1600), (8, 0)),
    "h100": Card("H100 SXM", 79.6, 67, 989, 3350, 5, 900, _network(3200), (9, 0)),
    "h200": Card("H200 SXM", 140.4, 67, 989, 4800, 5, 900, _network(3200), (9, 0)),
    "b200": Card("B200", 179, 75, 2250, 7700, 5, 1800, _network(3200), (10, 0)),
}
_NAMES = {re.sub("^rtx|-|gb$", "", name): name for name in CARDS} | {"a100": "a100-80gb", "h10080": "h100"}
# The A10G is another card than the A10.
_MACHINES = re.compile(
    r"(?!.*10g)(?:nvidia)?[-_]?(?:geforce|tesla)?(?:rtx)?([\w-]+?)(?:gb?)?(?::(\d{1,9}(?:,\d{1,9})*),?)?"
)


def machines_in(text: str) -> list[str]:
    """The machines that a text such as "h100:3,4" names, each with one count. There are none if it names no card."""
    match = _MACHINES.fullmatch("".join(text.lower().split()))
    name = match and _NAMES.get(re.sub("[-_]|sxm([45](?!0))?", "", match[1]))
    return [f"{name}:{int(count)}" for count in (match[2] or "1").split(",")] if match and name else []


def emulates_bfloat16(cluster: Cluster) -> bool:
    """Whether the devices are known cards from before Ampere."""
    return any(card.model == cluster.data_sheet and card.capability < (8, 0) for card in CARDS.values())


def preset_cluster(machine: str) -> Cluster:
    """Each host has eight GPUs, and the last one the rest."""
    name, _, digits = machine.partition(":")
    card, count = CARDS[name], int(digits)
    if not 0 < count <= MOST_DEVICES:
        raise Error(f"{machine!r} must name between 1 and {MOST_DEVICES} GPUs")
    speed = Speed(
        FLOAT32_PART * card.float32 * 1e12,
        HALF_PART * card.half * 1e12,
        BANDWIDTH_PART * card.bandwidth * 1e9,
        LAUNCH_SECONDS,
        has_fp8=card.capability >= (8, 9),
    )
    capacity, is_several = int(card.memory * 2**30), count > GPUS_IN_HOST
    usual = Device(
        "",
        torch.device("cuda"),
        speed,
        memory=int(USABLE_CAPACITY * capacity),
        capacity=capacity,
        model=card.model,
    )
    devices, hosts, link = [], {}, _nvlink(card.nvlink) if card.nvlink else _pcie(card.pcie)
    for number in range(count):
        host, index = divmod(number, GPUS_IN_HOST)
        hosts[host] = Host(f"host{host}" * is_several, link, network=card.network if is_several else None)
        gpu, prefix = torch.device("cuda", index), f"host{host}/" * is_several
        devices.append(replace(usual, name=f"{prefix}{gpu}", torch_device=gpu, number=number, host=host))
    return Cluster(
        tuple(devices),
        tuple(hosts.values()),
        is_described=True,
        data_sheet=card.model,
        pinned=_pcie(card.pcie),
    )
