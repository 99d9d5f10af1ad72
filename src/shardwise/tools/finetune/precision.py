"""Choose a run's types for its devices."""

from dataclasses import replace
from typing import Any

import torch

from shardwise.cluster.parse import Devices, parse_cluster
from shardwise.cluster.presets import emulates_bfloat16
from shardwise.distributed.coordinator import ALONE, GroupCoordinator
from shardwise.distributed.topology import find_cluster
from shardwise.hf.model import open_config
from shardwise.ir.graph import EXACT
from shardwise.kernels.support import is_before_ampere
from shardwise.tools.finetune.settings import Settings


def with_types(settings: Settings, devices: Devices, coordinator: GroupCoordinator = ALONE) -> Settings:
    """Fill in `dtype` and `autocast`. GPUs that have bfloat16 compute in it, and all other devices in float32.

    Exact numerics give the same bits on any devices, so their default cannot depend on those.
    """
    if settings.dtype is not None:
        return replace(settings, autocast=bool(settings.autocast))
    if settings.numerics == EXACT or settings.autocast is False or not _have_bfloat16(devices, coordinator):
        return replace(settings, dtype="float32", autocast=bool(settings.autocast))
    # A float32 checkpoint keeps its bits: its weights are their own masters.
    model: Any = open_config(settings.model, "auto", settings.revision)
    is_wide = model.dtype.itemsize > 2
    return replace(settings, dtype="float32" if is_wide else "bfloat16", autocast=True)


def _have_bfloat16(devices: Devices, coordinator: GroupCoordinator) -> bool:
    """A GPU that is only planned for, and is no preset, is taken to be a recent one."""
    is_rank = coordinator.control_group is not None
    cluster = find_cluster(coordinator, devices) if is_rank else parse_cluster(devices, must_exist=False)
    if cluster.data_sheet:
        return not emulates_bfloat16(cluster)
    torch_devices = [device.torch_device for device in cluster.devices if device.host == coordinator.host]
    present = [gpu for gpu in torch_devices if gpu.type == "cuda" and gpu.index < torch.cuda.device_count()]
    has_locally = not any(map(is_before_ampere, present))
    are_gpus = all(device.torch_device.type == "cuda" for device in cluster.devices)
    return all(coordinator.gather("looks for bfloat16", has_locally)) and are_gpus
