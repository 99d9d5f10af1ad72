"""Devices, the link between them, and the nominal speeds that the planner assumes."""

from dataclasses import dataclass

import torch

from shardwise.hardware.emulation import emulation


@dataclass(frozen=True)
class Speed:
    """Operations a second in 32-bit and in 16-bit matmuls, bytes a second of memory, seconds to start an op."""

    flops: float
    half_flops: float
    bandwidth: float
    overhead: float

    def scaled(self, factor: float) -> "Speed":
        return Speed(self.flops * factor, self.half_flops * factor, self.bandwidth * factor, self.overhead)


# Round figures for a server core and for an H100. They rank plans; they are not measurements of this host.
CORE = Speed(flops=8e10, half_flops=8e10, bandwidth=1.2e10, overhead=3e-6)
GPU = Speed(flops=5e13, half_flops=6.5e14, bandwidth=2.7e12, overhead=1e-6)


@dataclass(frozen=True)
class Link:
    """Seconds for an empty transfer, and bytes a second into each device.

    A link `is_background` if the devices can compute while it works.
    """

    latency: float
    bandwidth: float
    is_background: bool = True

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


SHARED_MEMORY = Link(latency=8e-5, bandwidth=4e9, is_background=False)
BETWEEN_SLICES = Link(latency=1e-5, bandwidth=3e11, is_background=False)  # a slice's own processors copy
BETWEEN_GPUS = Link(latency=1.5e-5, bandwidth=1.5e11)
HOST_TO_GPU = Link(latency=5e-5, bandwidth=1e10, is_background=False)


@dataclass(frozen=True)
class Device:
    """A CPU worker, a GPU or a slice of one. `share` is its fraction of the chip or of the host's cores.

    `memory` is the smaller of the user's cap and `capacity`, which is all that the device has.
    """

    name: str
    place: torch.device
    speed: Speed
    share: float = 1.0
    cores: tuple[int, ...] = ()
    threads: int = 1
    memory: int | None = None
    capacity: int | None = None


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]

    @property
    def is_cpu(self) -> bool:
        return all(device.place.type == "cpu" for device in self.devices)

    @property
    def is_whole_gpus(self) -> bool:
        return all(device.place.type == "cuda" and device.share == 1 for device in self.devices)

    @property
    def is_uniform(self) -> bool:
        """Whether all devices run the same kernels, and so round alike."""
        kinds = {(device.place.type, device.speed, device.threads) for device in self.devices}
        places = {device.place for device in self.devices if device.place.type == "cuda"}
        present = [place for place in places if place.index < torch.cuda.device_count()]
        return len(kinds) == 1 and (
            len(present) < 2 or len(set(map(torch.cuda.get_device_name, present))) == 1
        )

    @property
    def link(self) -> Link:
        places = {device.place for device in self.devices}
        if self.is_cpu:
            slowed = emulation().bandwidth
            return Link(SHARED_MEMORY.latency, slowed) if slowed else SHARED_MEMORY
        if any(place.type == "cpu" for place in places):
            return HOST_TO_GPU
        return BETWEEN_GPUS if self.is_whole_gpus or len(places) > 1 else BETWEEN_SLICES
