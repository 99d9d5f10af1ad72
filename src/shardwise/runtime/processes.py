"""Start, watch and end the worker processes."""

import contextlib
import math
import os
import pickle
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from shardwise.backends import allocator, backend_for
from shardwise.base.errors import DeviceLost, Error, Survived, WorkerGone
from shardwise.cluster.cluster import Device

# Pinning comes first, so that torch's threads inherit it.
_BOOT = """
import os, sys
cores = [int(core) for core in sys.argv[1].split()]
if cores and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, cores)
from shardwise.base.garbage import collecting_rarely
with collecting_rarely():
    from shardwise.runtime.worker import main
main(*sys.argv[2:])
"""
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# After a failure, how long to look for a peer whose death was its cause.
SECONDS_TO_FIND_CAUSE = 0.2
SECONDS_BETWEEN_CHECKS = 0.2


class Processes:
    """The pipes to the workers.

    Replies are `("step", item)` any number of times, and then `("done", None)`, `("failed", texts)`, or
    `("survived", texts)` for a failure after which all workers can go on.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        variables: Sequence[dict[str, str]],
        descriptors: Sequence[int],
        folder: str | None,
    ) -> None:
        self.devices = devices
        self.check: Callable[[], None] = lambda: None  # it may end a wait for the workers by raising
        self.processes: list[subprocess.Popen[bytes]] = []
        self.connections: list[Connection] = []
        self.selector = selectors.PollSelector()
        self.unanswered = [0] * len(devices)
        self.end = weakref.finalize(self, _end, os.getpid(), self.processes, self.connections, folder)
        for index, device in enumerate(devices):
            ours, theirs = socket.socketpair()
            with theirs:
                self.connections.append(Connection(ours.detach()))
                cores = " ".join(map(str, device.cores))
                arguments = cores, str(theirs.fileno()), str(os.getpid()), folder or ""
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, *arguments],
                    stdin=subprocess.DEVNULL,
                    env=_environment(device) | variables[index],
                    pass_fds=[theirs.fileno(), *descriptors],
                    start_new_session=True,  # Ctrl-C is the caller's to handle
                )
            self.processes.append(process)
            self.selector.register(self.connections[-1], selectors.EVENT_READ, index)

    def send(self, messages: Sequence[tuple[Any, ...]], timeout: float) -> None:
        """Give the first workers a message each."""
        pickled: dict[int, bytes] = {}
        for index, message in enumerate(messages):
            if id(message) not in pickled:
                pickled[id(message)] = pickle.dumps(message)
            self.unanswered[index] += 1
            with self._talking_to(index, timeout if len(pickled[id(message)]) > 2**15 else None):
                self.connections[index].send_bytes(pickled[id(message)])

    def replies(self, timeout: float, left: int = 0) -> Iterator[Any]:
        """The steps that workers report, until none has more than `left` messages to answer."""
        survived: Error | None = None
        while max(self.unanswered) > left:
            deadline = time.monotonic() + timeout
            while not (ready := self.selector.select(min(timeout, SECONDS_BETWEEN_CHECKS))):
                self.check()
                if time.monotonic() >= deadline:
                    waiting = [index for index, count in enumerate(self.unanswered) if count > left]
                    raise self._silent(waiting, timeout)
            for key, _ in ready:
                with self._talking_to(key.data):
                    kind, item = self.connections[key.data].recv()
                if kind == "step":
                    yield item
                elif kind == "failed":
                    raise self._failed(key.data, *item)
                else:
                    self.unanswered[key.data] -= 1
                    survived = survived or (item and self._reported(Survived, key.data, *item))
        if survived:
            raise survived

    @contextlib.contextmanager
    def _talking_to(self, index: int, timeout: float | None = None) -> Iterator[None]:
        if timeout is not None:  # a message that outgrows the pipe blocks until the worker reads it
            limit = struct.pack("ll", math.ceil(timeout), 0)
            with socket.socket(fileno=os.dup(self.connections[index].fileno())) as pipe:
                pipe.setblocking(True)
                pipe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        try:
            yield
        except BlockingIOError:
            raise self._silent([index], timeout or 0) from None
        except (EOFError, OSError):
            raise self._died(index) from None

    def _silent(self, indices: Sequence[int], timeout: float) -> DeviceLost:
        stopped = [index for index in indices if _is_stopped(self.processes[index].pid)]
        names = ", ".join(self.devices[index].name for index in stopped or indices)
        return (WorkerGone if stopped else DeviceLost)(
            f"no answer from {names} for {timeout:g} s; if the work takes longer, raise `timeout`"
        )

    def _died(self, index: int) -> DeviceLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.processes[index].wait(2)
        code = self.processes[index].returncode or 0
        fate = f"exited with status {code}"
        if code < 0:
            fate = f"was killed (signal {-code}, {signal.strsignal(-code)})"
        hint = "it may have run out of memory; " if code == -signal.SIGKILL else ""
        kind = WorkerGone if code == -signal.SIGKILL else DeviceLost
        return kind(f"the worker of {self.devices[index].name} {fate}; {hint}start again")

    def _failed(self, index: int, message: str, trace: str) -> Error:
        time.sleep(SECONDS_TO_FIND_CAUSE)
        for other, process in enumerate(self.processes):
            if process.poll() is not None:
                return self._died(other)
        return self._reported(Error, index, message, trace)

    def _reported(self, kind: type[Error], index: int, message: str, trace: str) -> Error:
        name = self.devices[index].name
        error = kind(message if name in message else f"{name}: {message}")
        error.__cause__ = RuntimeError(f"in the worker of {name}:\n{trace}")
        return error


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def _environment(device: Device) -> dict[str, str]:
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
    path = os.pathsep.join(os.path.abspath(entry) for entry in (*sys.path, _PACKAGE_ROOT))
    return (
        allocator.variables(backend_for(device.torch_device).uses_host_memory)
        | inherited
        | {"PYTHONPATH": path}
        | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(device.threads))
    )


def _end(
    owner: int, processes: list["subprocess.Popen[bytes]"], connections: list[Connection], folder: str | None
) -> None:
    if os.getpid() != owner:  # a forked child must leave its parent's workers alone
        return
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
    for connection in connections:
        connection.close()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
