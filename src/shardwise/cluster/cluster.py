"""Devices, their hosts, and the links between them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import torch

from shardwise.cluster.emulation import emulation
from shardwise.cluster.speed import (
    BETWEEN_GPUS,
    BETWEEN_SLICES,
    HOST_TO_GPU,
    PINNED,
    SHARED_MEMORY,
    Link,
    Speed,
)

USABLE_CAPACITY = 0.9  # of a GPU. The rest is for the driver, the kernels and the allocator's gaps
MOST_FOR_NCCL = 0.2  # of a GPU. Its buffers are only estimated, and small GPUs have fewer channels


@dataclass(frozen=True)
class Device:
    """A CPU worker, a GPU or a slice of one. `share` is its fraction of the chip or of the host's cores.

    `memory` is the smaller of the user's cap and `capacity`, which is all that the device has. `free` is what
    other work leaves of that. `number` is its position in the user's list, and `host` is its host's index.
    """

    name: str
    torch_device: torch.device
    speed: Speed
    share: float = 1.0
    cores: tuple[int, ...] = ()
    threads: int = 1
    memory: int | None = None
    capacity: int | None = None
    free: int | None = None
    room: int | None = None  # what a plan may take of a GPU, for its tensors and for NCCL's buffers
    number: int = 0
    host: int = 0
    model: str = ""
    chip: str = ""  # the UUID of a GPU that exists
    is_native: bool = False  # in inference its small ops run in kernels/native.c

    def limit(self, communicator_bytes: int) -> int | None:
        """The bytes that a plan's tensors may take. The user's cap is on those alone."""
        left = self.room and max(self.room - communicator_bytes, int((1 - MOST_FOR_NCCL) * self.room))
        return min(filter(None, [self.memory, left]), default=None)


@dataclass(frozen=True)
class Host:
    """A machine, and the links of its devices.

    `link` joins any two of its devices; if it is None, the nominal link for their kinds does. `special` overrides
    it among the devices with the given numbers, and the last entry that joins two devices counts. All its devices
    share the bandwidth of `network`, which leads to the other hosts.

    A host `is_isolated` if it shares a machine with hosts whose GPUs it may not open, as Slurm's tasks can.
    """

    name: str = ""
    link: Link | None = None
    special: tuple[tuple[frozenset[int], Link], ...] = ()
    network: Link | None = None
    is_isolated: bool = False


@dataclass(frozen=True)
class Cluster:
    """Devices and their hosts. A mesh of n devices uses the first n of `devices`.

    It `is_described` if its figures come from a cluster file, or from the `data_sheet` of a card. Gradients cross
    between hosts in `transfer_dtype`, if that is set. What is offloaded takes the `pinned` link.
    """

    devices: tuple[Device, ...]
    hosts: tuple[Host, ...] = (Host(),)
    is_described: bool = False
    transfer_dtype: torch.dtype | None = None
    data_sheet: str = ""
    pinned: Link = PINNED
    _links: dict[tuple[int, ...], Link] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def is_cpu(self) -> bool:
        return all(device.torch_device.type == "cpu" for device in self.devices)

    @cached_property
    def is_whole_gpus(self) -> bool:
        return all(device.torch_device.type == "cuda" and device.share == 1 for device in self.devices)

    @property
    def is_several_gpus(self) -> bool:
        """With several whole GPUs, arguments and results pass through the host's memory."""
        return self.is_whole_gpus and len(self.devices) > 1

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all devices run the same kernels, and so round alike."""
        kinds = {
            (device.torch_device.type, device.speed, device.threads, device.model) for device in self.devices
        }
        gpus = {device.torch_device for device in self.devices if device.torch_device.type == "cuda"}
        present = [gpu for gpu in gpus if gpu.index < torch.cuda.device_count() and len(self.hosts) == 1]
        is_one_model = len(present) < 2 or len(set(map(torch.cuda.get_device_name, present))) == 1
        return len(kinds) == 1 and is_one_model

    @cached_property
    def islands(self) -> tuple[int, ...]:
        """For each device, a number that it shares with those of its kind in its host."""
        return tuple(2 * device.host + (device.torch_device.type == "cuda") for device in self.devices)

    @property
    def is_hierarchical(self) -> bool:
        """Whether we route collectives through the hosts ourselves. Among GPUs alone, NCCL finds its own routes."""
        return len(self.hosts) > 1 and not self.is_whole_gpus

    def outward(self, device: int) -> Link:
        """The device's share of its host's network."""
        return self._across(self.devices[device].host, 1, 2)

    @cached_property
    def torch_device(self) -> torch.device:
        """Where one device would run the model: on the first GPU, if there is one."""
        return min(self.listed, key=lambda device: device.torch_device.type == "cpu").torch_device

    @property
    def listed(self) -> list[Device]:
        """The devices in the order in which the user named them."""
        return sorted(self.devices, key=lambda device: device.number)

    def with_devices(self, devices: Iterable[Device]) -> "Cluster":
        return replace(self, devices=tuple(devices))

    def link(self, group: Iterable[int]) -> Link:
        """The slowest link among the devices at these positions, assuming that all such groups transfer at once."""
        group = tuple(group)
        if group not in self._links:
            devices = [self.devices[position] for position in group]
            hosts = Counter(device.host for device in devices)
            links = [
                link
                for host, count in hosts.items()
                if count > 1 or len(hosts) == 1
                for link in self._within([device for device in devices if device.host == host])
            ]
            if len(hosts) > 1:
                links += (self._across(host, count, len(hosts)) for host, count in hosts.items())
            self._links[group] = Link(
                max(link.latency for link in links),
                min(link.bandwidth for link in links),
                all(link.is_background for link in links),
            )
        return self._links[group]

    def _within(self, devices: Sequence[Device]) -> set[Link]:
        host = self.hosts[devices[0].host]
        usual = host.link or nominal_link(
            [device for device in self.devices if device.host == devices[0].host]
        )
        if self.is_cpu and emulation().bandwidth:
            return {Link(usual.latency, emulation().bandwidth)}
        pairs = combinations((device.number for device in devices), 2) if host.special else ()
        return {
            next((link for numbers, link in reversed(host.special) if numbers.issuperset(pair)), usual)
            for pair in pairs
        } or {usual}

    def _across(self, host: int, members: int, hosts: int) -> Link:
        """A collective enters a host once for all its `members` there, and passes the hosts as a tree."""
        network = self.hosts[host].network
        assert network is not None
        bandwidth = network.bandwidth * members / self._sizes[host]
        return Link(network.latency * math.ceil(math.log2(hosts)), bandwidth, network.is_background)

    @cached_property
    def _sizes(self) -> Counter[int]:
        return Counter(device.host for device in self.devices)


def nominal_link(devices: Sequence[Device]) -> Link:
    """The link that we assume between the devices of one host, until it is measured or described."""
    torch_devices = {device.torch_device for device in devices}
    if any(torch_device.type == "cpu" for torch_device in torch_devices):
        return SHARED_MEMORY if len(torch_devices) == 1 else HOST_TO_GPU
    are_whole = all(device.share == 1 for device in devices)
    return BETWEEN_GPUS if len(torch_devices) > 1 or are_whole else BETWEEN_SLICES
