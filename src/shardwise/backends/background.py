"""Fuse a program's segments in other processes, while it runs unfused.

The helpers only fill Inductor's caches on disk. The program then compiles as it would have without them, in much less
time, so a helper that fails costs nothing but that time. A thread would not do, since it would hold Python's lock.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from shardwise.base.parent import when_parent_ends
from shardwise.cluster.cores import usable_cores
from shardwise.kernels.portable import dumps

MOST_HELPERS, CORES_FOR_A_HELPER = 2, 8
HELPER_BYTES = 2**30  # of a GPU's memory, for a helper's context
SECONDS_TO_HELP = 1800.0
_BOOT = "import shardwise.runtime.worker, shardwise.backends.background as background; background.main()"
Job = tuple[Callable[..., Any], tuple[Any, ...]]


class Fusing(IntEnum):
    """When a program is fused."""

    NEVER = 0
    AT_ONCE = 1
    LATER = 2


class Helpers:
    """They share out some jobs, and end when those are done, when this is dropped, or when this process ends."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        count = max(1, min(MOST_HELPERS, len(jobs), len(usable_cores()) // CORES_FOR_A_HELPER))
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        self._processes = list[subprocess.Popen[bytes]]()
        self._deadline = time.monotonic() + SECONDS_TO_HELP
        self._end = weakref.finalize(self, _end, os.getpid(), self._processes)
        for index in range(count):
            with tempfile.TemporaryFile() as file:
                file.write(dumps((torch.get_num_threads(), torch.get_default_dtype(), jobs[index::count])))
                file.seek(0)
                self._processes.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-c", _BOOT, str(os.getpid())],
                        stdin=file,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=os.environ | {"PYTHONPATH": path},
                        start_new_session=True,  # Ctrl-C is the caller's to handle
                    )
                )

    @property
    def are_done(self) -> bool:
        if time.monotonic() > self._deadline:
            self._end()
        return all(process.poll() is not None for process in self._processes)


def _end(parent: int, processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes if os.getpid() == parent else ():
        process.kill()
        process.wait()


_AT_WORK = weakref.WeakSet[Helpers]()


class Deferral:
    """The fusion of one program. Until it `is_over`, the segments run unfused, and note their `jobs`.

    If it `is_patient`, they also run unfused afterwards, while a helper compiles for sizes that break a guard.
    """

    def __init__(self) -> None:
        self.jobs: dict[Hashable, Job] = {}
        self.is_over, self._runs, self.is_patient = False, 0, True
        self._helpers: Helpers | None = None

    def is_ready(self) -> bool:
        """Ask before each run. A program that runs once is never fused, and one program is helped at a time."""
        self._runs += 1
        if self._runs == 1:
            return False
        if self._helpers is None and self.jobs and all(helpers.are_done for helpers in _AT_WORK):
            try:
                _AT_WORK.add(helpers := Helpers(list(self.jobs.values())))
                self._helpers = helpers
            except OSError:
                self.jobs.clear()
        return self._helpers.are_done if self._helpers else not self.jobs


def main() -> None:
    when_parent_ends(int(sys.argv[1]), lambda: os._exit(0))
    os.nice(10)
    threads, dtype, jobs = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)  # the caches' keys have these settings
    torch.set_default_dtype(dtype)
    for function, arguments in jobs:
        with contextlib.suppress(Exception):
            function(*arguments)
    os._exit(0)
