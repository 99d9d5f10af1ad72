"""The CPU cores that this process may use."""

import math
import os
import platform
import re
from functools import cache
from pathlib import Path


def usable_cores() -> list[tuple[int, ...]]:
    """The physical cores, each as its hardware threads, up to the container's CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[str, tuple[int, ...]] = {}
    for cpu in sorted(allowed):
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        cores[siblings] = (*cores.get(siblings, ()), cpu)
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    limit = math.ceil(int(quota) / int(period)) if quota.isdigit() else len(cores)
    return list(cores.values())[:limit]


@cache
def processor_name() -> str:
    names = re.findall(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return names[0] if names else platform.machine()


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
