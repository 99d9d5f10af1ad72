"""A worker process: one device, which does what its caller's messages say. It never runs the user's script."""

import contextlib
import os
import pickle
import select
import shutil
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from shardwise.backends import allocator, backend_for
from shardwise.backends.background import Fusing
from shardwise.backends.memory_file import MemoryFile
from shardwise.base.errors import DeviceLost, Error, Survived, describe
from shardwise.base.garbage import collecting_rarely
from shardwise.base.parent import when_parent_ends
from shardwise.cluster.cluster import Device
from shardwise.distributed.world import NO_LIMIT
from shardwise.ir.graph import Value
from shardwise.kernels.portable import dumps
from shardwise.runtime.buffer import Binding, Buffer
from shardwise.runtime.collectives import Collectives
from shardwise.runtime.local_executor import Delivery, LocalExecutor
from shardwise.runtime.network import Network, Peers
from shardwise.runtime.routes import Detour, RouteFailed, check_route
from shardwise.runtime.shared_memory import SharedMemory
from shardwise.runtime.transport import Transport

SECONDS_TO_LINGER = 0.003
_WITHOUT_TRANSFERS = ("place", "load", "call", "read")
_FIRST_MESSAGE = "SHARDWISE_WORKER_MESSAGE"  # the variable in which a worker that starts again finds it


@dataclass(frozen=True)
class Setup:
    """`heap` and `exchange` are file descriptors. Without `exchange`, a host's workers meet in `folder`.

    `index` counts the devices of all hosts, and `local` lists those of this one. `detours` are the routes
    between GPUs that have failed.
    """

    index: int
    local: tuple[int, ...]
    device: Device
    heap: int
    exchange: int | None
    folder: str | None
    peers: Peers | None
    timeout: float
    detours: tuple[Detour, ...] = ()


class Settings(NamedTuple):
    """The caller's settings of torch that change what an op computes."""

    dtype: torch.dtype
    matmul_precision: str
    convolution_precision: str

    @classmethod
    def current(cls) -> "Settings":
        backends: Any = torch.backends
        return cls(
            torch.get_default_dtype(), backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
        )

    def apply(self) -> None:
        backends: Any = torch.backends
        if self != self.current():
            torch.set_default_dtype(self.dtype)
            backends.cuda.matmul.fp32_precision = self.matmul_precision
            backends.cudnn.conv.fp32_precision = self.convolution_precision


class Worker:
    """Its methods are the commands that `MultiprocExecutor` sends. Tensors come and go through the shared heap."""

    def __init__(self, connection: Connection, setup: Setup) -> None:
        self.connection, self.index, device = connection, setup.index, setup.device
        self.detours = setup.detours
        self.has_own_cores = bool(device.cores)
        torch.set_num_threads(device.threads)
        backend_for(device.torch_device).set_device()
        self.heap = MemoryFile(setup.heap)
        self.latest_tensors: Sequence[Any] = ()
        self.shared: list[torch.Tensor] = []
        self.under_way = deque[Delivery]()
        self.has_stepped = self.is_short = False
        self.executor = LocalExecutor({setup.index: device}, transport := _transport(setup))
        self.executor.is_host_bound = isinstance(transport, Network)
        if hasattr(os, "SCHED_BATCH"):
            # A woken worker must not take the caller's core before the caller has woken the others. The
            # transport's threads have started by now, and keep their right to take it.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def place(self, pickled: bytes, staged: dict[str, tuple[int, Value]]) -> None:
        buffers: list[Buffer] = pickle.loads(pickled)
        sources = {name: self.heap.tensor(*where) for name, where in staged.items()}
        self.executor.place(
            [replace(buffer, source=sources.get(buffer.name, buffer.source)) for buffer in buffers],
            lambda nbytes: self.connection.send(("step", nbytes)),
        )

    def policy(self, command: str) -> allocator.Policy:
        if (
            self.is_short
            or command == "place"
            or (any(self.executor.commits.values()) and not self.has_stepped)
        ):
            return allocator.EXACT
        return allocator.STEPS if self.has_stepped else allocator.CALLS

    @collecting_rarely()
    def load(self, key: int, pickled: bytes, fuse: Fusing, is_short: bool, settings: Settings) -> None:
        self.is_short |= is_short
        settings.apply()
        self.executor.load(key, [pickle.loads(pickled)], fuse)

    def call(self, method: str, pickled: bytes) -> None:
        """Serve `collective_rpc`: call a method of the executor, and send back its result."""
        self._send_result(getattr(self.executor, method)(*pickle.loads(pickled)))

    def apply(self, pickled: bytes, settings: Settings) -> None:
        settings.apply()
        function, arguments = pickle.loads(pickled)
        self._send_result(function(*arguments))

    def list_detours(self) -> None:
        self._send_result(self.detours)

    def _send_result(self, result: Any) -> None:
        self.connection.send(("step", (self.index, dumps(result))))

    def update(self, pickled: bytes) -> None:
        """The first step allocates the optimizer's state, so the allocator's policy changes after it."""
        self.executor.update(*pickle.loads(pickled))
        self.has_stepped = any(self.executor.commits.values())

    def commit(self, key: int, prefix: str | None) -> None:
        self.executor.commit(key, prefix)

    def read(self, buffers: Sequence[Buffer], offsets: Sequence[int]) -> None:
        values = [buffer.value for buffer in buffers]
        self.executor.read_into(buffers, list(map(self.heap.tensor, offsets, values)))

    def run(
        self, key: int, arguments: int, tensors: Sequence[tuple[int, Any, torch.dtype]], binding: Binding
    ) -> None:
        if tensors != self.latest_tensors:
            self.latest_tensors = tensors
            self.shared = [self.heap.tensor(offset, Value(shape, dtype)) for offset, shape, dtype in tensors]
        self.executor.run_into(key, self.shared[:arguments], self.shared[arguments:], binding)
        self.executor.streams.synchronize()

    def launch(
        self, key: int, arguments: int, tensors: Sequence[tuple[int, Any, torch.dtype]], binding: Binding
    ) -> Delivery:
        shared = [self.heap.tensor(offset, Value(shape, dtype)) for offset, shape, dtype in tensors]
        return self.executor.launch_into(key, shared[:arguments], shared[arguments:], binding)

    def answer(self, is_patient: bool) -> None:
        """Answer the launches that are due. If it `is_patient`, it leaves them for a message that has come."""
        while self.under_way:
            delivery = self.under_way[0]
            while is_patient and delivery.event and not delivery.event.query():
                if self.connection.poll():
                    return
                os.sched_yield()
            self.executor.finish(self.under_way.popleft())
            self.connection.send(("done", None))


def _transport(setup: Setup) -> Transport:
    peers, torch_device = setup.peers, setup.device.torch_device
    if peers is None:
        return _within(setup, setup.local)
    if peers.are_all_gpus:
        return _collectives(setup, peers.store, setup.index, len(peers.islands))
    island = peers.island_of(setup.index)
    return Network(peers, setup.index, torch_device, _within(setup, island) if len(island) > 1 else None)


def _within(setup: Setup, island: Sequence[int]) -> SharedMemory | Collectives:
    at, torch_device = island.index(setup.index), setup.device.torch_device
    if setup.exchange is not None and backend_for(torch_device).uses_host_memory:
        return SharedMemory(MemoryFile(setup.exchange), at, len(island), bool(setup.device.cores))

    def open_store() -> Any:
        store = dist.FileStore(f"{setup.folder}/{torch_device.type}")
        store.set_timeout(NO_LIMIT)
        return store

    return _collectives(setup, open_store, at, len(island))


def _collectives(setup: Setup, open_store: Callable[[], Any], rank: int, count: int) -> Collectives:
    """Between GPUs, a first transfer has succeeded when this returns."""
    torch_device, attempt = setup.device.torch_device, f"attempt {len(setup.detours)}"
    backend, made = backend_for(torch_device), list[Collectives]()
    if not backend.needs_route_check or count == 1:
        return Collectives(open_store(), rank, count, torch_device)

    def trial() -> Callable[[], None]:
        backend.set_device()
        made.append(Collectives(dist.PrefixStore(attempt, open_store()), rank, count, torch_device))
        return made[0].launch_trial()

    torch.arange(1, device=torch_device).add(1)  # starting CUDA does not count as connecting
    # The default timeout allows most of a minute. Many ranks take longer.
    seconds_to_connect = max(40, setup.timeout / 15) + count
    check_route(trial, dist.PrefixStore(f"{attempt} verdict", open_store()), count, seconds_to_connect)
    for detour in setup.detours if rank == 0 else ():
        print(f"warning: {detour}", file=sys.stderr, flush=True)
    made[0].neighbours = setup.local if setup.peers and setup.peers.are_all_gpus else range(count)
    return made[0]


def _start_again(setup: Setup, detour: Detour) -> NoReturn:
    """Restart with `exec`, which keeps this process's id and its pipe, with the messages that wait in it."""
    message = pickle.dumps(("start", replace(setup, detours=(*setup.detours, detour))))
    os.execve(
        sys.executable, sys.orig_argv, os.environ | {detour.variable: "1", _FIRST_MESSAGE: message.hex()}
    )


def _end(folder: str) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # a process group's own shutdown may wait for peers that are gone


def _linger(connection: Connection) -> None:
    """Stay awake for a moment: the next call often follows at once, and a sleeping core is slow to wake."""
    watcher, deadline = select.poll(), time.monotonic() + SECONDS_TO_LINGER
    watcher.register(connection, select.POLLIN)
    while not watcher.poll(0) and time.monotonic() < deadline:
        os.sched_yield()


def main(descriptor: str, caller: str, folder: str) -> None:
    when_parent_ends(int(caller), lambda: _end(folder))
    connection, first = Connection(int(descriptor)), bytes.fromhex(os.environ.pop(_FIRST_MESSAGE, ""))
    try:
        while True:
            message, first, command = first or connection.recv_bytes(), b"", ""
            try:
                command, *arguments = pickle.loads(message)
                if command == "start":
                    worker = Worker(connection, *arguments)
                elif command == "launch":
                    allocator.follow(worker.policy(command))
                    worker.under_way.append(worker.launch(*arguments))
                    worker.answer(is_patient=True)
                    if worker.has_own_cores:
                        _linger(connection)
                    continue
                else:
                    allocator.follow(worker.policy(command))
                    getattr(worker, command)(*arguments)
                if command in _WITHOUT_TRANSFERS:
                    allocator.trim()
                reply: tuple[str, Any] = "done", None
            except RouteFailed as failure:
                _start_again(arguments[0], failure.detour)
            except Exception as error:
                survives = command in (*_WITHOUT_TRANSFERS, "update") and worker.executor.is_protected
                survives = survives or (command in ("run", "launch") and isinstance(error, Survived))
                text = str(error) if isinstance(error, Error) else describe(error)
                kind = "survived" if survives and not isinstance(error, DeviceLost) else "failed"
                reply = kind, (text, traceback.format_exc())
                if kind == "survived":  # the answers keep their order
                    worker.answer(is_patient=False)
            sys.stdout.flush()
            connection.send(reply)
            if reply[0] == "done" and command in ("run", "commit", "update") and worker.has_own_cores:
                _linger(connection)
    except (EOFError, OSError):
        _end(folder)
