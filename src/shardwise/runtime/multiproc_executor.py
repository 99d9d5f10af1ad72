"""An executor whose devices are worker processes."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardwise.backends import backend_for
from shardwise.backends.background import Fusing
from shardwise.base.errors import Error, Survived, describe
from shardwise.base.progress import loading_bar
from shardwise.cluster.cluster import Cluster
from shardwise.distributed.coordinator import SECONDS_TO_PREPARE
from shardwise.ir.graph import Value
from shardwise.kernels.portable import dumps
from shardwise.lowering.program import Program
from shardwise.runtime import shared_memory
from shardwise.runtime.buffer import UNBOUND, Binding, Buffer, bytes_in_files, in_batches
from shardwise.runtime.executor import Executor, Launched
from shardwise.runtime.heap import Heap, for_caller
from shardwise.runtime.network import Peers
from shardwise.runtime.processes import Processes
from shardwise.runtime.routes import Detour
from shardwise.runtime.shard_ops import ShardOps
from shardwise.runtime.worker import Settings, Setup

HAS_SHARED_SEMAPHORES = sys.platform == "linux"
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
SECONDS_TO_WARM_UP = 120.0  # a first run on a GPU loads and builds kernels
BYTES_STAGED_AT_ONCE = 2**27


@dataclass(eq=False)
class _UnderWay:
    """A launched run, whose `tensors` must stay in the heap."""

    tensors: Sequence[Tensor]
    limit: float
    failure: Survived | None = None


def needs_workers(cluster: Cluster) -> bool:
    return len(cluster.devices) > 1 and (cluster.is_cpu or cluster.is_whole_gpus)


class MultiprocExecutor(Executor):
    """An interruption ends its workers, and so does any failure other than `Survived`."""

    def __init__(self, cluster: Cluster, timeout: float, host: int = 0, peers: Peers | None = None) -> None:
        """With `peers`, it drives only the devices of `host`, and fills in only their parts of a result."""
        self.local = tuple(index for index, device in enumerate(cluster.devices) if device.host == host)
        devices = [cluster.devices[index] for index in self.local]
        self.count, self.timeout, self.patience = len(devices), timeout, max(timeout, SECONDS_TO_PREPARE)
        on_host = sum(backend_for(device.torch_device).uses_host_memory for device in devices)
        self.sharers = on_host * HAS_SHARED_SEMAPHORES  # the workers that transfer through shared memory
        self.is_cpu = cluster.is_cpu
        self.devices_used: dict[int, int] = {}
        self.symbolic: dict[int, Program] = {}  # without their instructions
        self.later: set[int] = set()  # the programs that are fused within some later run
        self.under_way = deque[_UnderWay]()
        self.first_limits: dict[int, float] = {}
        try:
            self.heap = Heap()
            self.exchange = shared_memory.make_file(self.sharers) if self.sharers else None
            folder = None if self.sharers == self.count else tempfile.mkdtemp(prefix="shardwise-")
            self.files = [self.heap.file, *filter(None, [self.exchange])]
            variables = [_variables(cluster, index, peers) for index in self.local]
            self.workers = Processes(devices, variables, [file.descriptor for file in self.files], folder)
        except OSError as error:
            raise Error(f"cannot start {self.count} workers ({describe(error)}); use fewer") from error
        heap, exchange = self.heap.file.descriptor, self.exchange.descriptor if self.exchange else None
        setups = [
            Setup(index, self.local, cluster.devices[index], heap, exchange, folder, peers, timeout)
            for index in self.local
        ]
        # They start while the caller captures and plans.
        self.workers.send([("start", setup) for setup in setups], self.patience)

    @property
    def is_intact(self) -> bool:
        return self.workers.end.alive

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask([("call", method, dumps(arguments))] * self.count, self.patience)

    def place(self, buffers: Sequence[Buffer]) -> None:
        pending = [buffer for buffer in buffers if not buffer.shards.keys().isdisjoint(self.local)]
        with loading_bar(bytes_in_files(pending, self.local)) as report:
            for batch in in_batches(pending, BYTES_STAGED_AT_ONCE):
                self._place(batch, report)
        self.heap.allocate([])

    def _place(self, batch: Sequence[Buffer], report: Callable[[int], None]) -> None:
        sources = {buffer.name: buffer.source for buffer in batch if isinstance(buffer.source, Tensor)}
        values = [Value.like(source) for source in sources.values()]
        offsets, tensors = self.heap.allocate(values)
        _copy(list(sources.values()), tensors)
        bare = [
            replace(buffer, source=None if buffer.name in sources else buffer.source, borrow=False)
            for buffer in batch
        ]
        staged = dict(zip(sources, zip(offsets, values, strict=True), strict=True))
        for nbytes in self._steps([("place", dumps(bare), staged)] * self.count, self.patience):
            report(nbytes)

    def load(self, key: int, programs: Sequence[Program], fuse: Fusing, is_short: bool = False) -> None:
        if self.exchange:
            self.exchange.grow(
                shared_memory.file_size(self.sharers, sum(shared_memory.buffers_of(programs[0])))
            )
        # Workers without a program must still create the process groups, unless all use shared memory.
        idle = [index for index in self.local if index >= len(programs) and self.sharers != self.count]
        blank = replace(programs[0], computations=(), order=(), ending=None)
        if self.exchange and blank.demands:
            self.symbolic[key] = blank
        connecting = [("call", "connect", dumps((replace(blank, device=index),))) for index in idle]
        settings = Settings.current()
        programs = [program for program in programs if program.device in self.local]
        loading = [("load", key, dumps(program), fuse, is_short, settings) for program in programs]
        self._ask([*loading, *connecting], self.patience)
        self.devices_used[key] = len(programs)
        if fuse == Fusing.LATER:
            self.later.add(key)
        if fuse or not (self.is_cpu and self.exchange):
            self.first_limits[key] = self.patience if fuse else max(self.timeout, SECONDS_TO_WARM_UP)

    def unload(self, keys: Sequence[int], names: Sequence[str] = ()) -> None:
        self.collective_rpc("unload", keys, names)
        for key in keys:
            self.devices_used.pop(key, None)
            self.first_limits.pop(key, None)
            self.symbolic.pop(key, None)
            self.later.discard(key)

    def run(
        self,
        key: int,
        arguments: Sequence[Tensor],
        results: Sequence[Value],
        torch_device: torch.device,
        binding: Binding = UNBOUND,
    ) -> list[Tensor]:
        tensors, message = self._call("run", key, arguments, results, binding)
        self._ask([message] * self.devices_used[key], self._limit(key))
        return [for_caller(tensor, torch_device) for tensor in tensors[len(arguments) :]]

    def _call(
        self, command: str, key: int, arguments: Sequence[Tensor], results: Sequence[Value], binding: Binding
    ) -> tuple[list[Tensor], tuple[Any, ...]]:
        """The arguments and the results in the heap, and the workers' message."""
        if self.exchange and key in self.symbolic:
            sizes = shared_memory.buffers_of(self.symbolic[key].at(binding.sizes))
            self.exchange.grow(shared_memory.file_size(self.sharers, sum(sizes)))
        values = [*map(Value.like, arguments), *results]
        offsets, tensors = self.heap.allocate(values)
        _copy(arguments, tensors)
        where = [(offset, value.shape, value.dtype) for offset, value in zip(offsets, values, strict=True)]
        return tensors, (command, key, len(arguments), where, binding)

    def launch(
        self, key: int, arguments: Sequence[Tensor], results: Sequence[Value], binding: Binding = UNBOUND
    ) -> Launched:
        if not self.under_way:
            self._ask([], self.patience)
        tensors, message = self._call("launch", key, arguments, results, binding)
        self.under_way.append(own := _UnderWay(tensors, self._limit(key)))
        with self._ending_on_failure():
            self.workers.send([message] * self.devices_used[key], self.patience)

        def wait() -> list[Tensor]:
            while own in self.under_way:
                self._await_oldest()
            if own.failure:
                raise own.failure
            return [for_caller(tensor, torch.device("cpu")) for tensor in tensors[len(arguments) :]]

        return wait

    def _await_oldest(self) -> None:
        """A failure spoils the runs behind it too."""
        try:
            with self._ending_on_failure():
                for _ in self.workers.replies(self.under_way[0].limit, len(self.under_way) - 1):
                    pass
        except Survived as failure:
            for spoiled in self.under_way:
                spoiled.failure = spoiled.failure or failure
        self.under_way.popleft()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What the function returns in the first worker, within the timeout."""
        return self._ask([("apply", dumps((function, arguments)), Settings.current())], self.timeout)[0]

    def detours(self) -> list[Detour]:
        """The routes between the GPUs that failed when the workers started."""
        listed = self._ask([("list_detours",)] * self.count, self.patience)
        return list(dict.fromkeys(detour for detours in listed for detour in detours))

    def commit(self, key: int, prefix: str | None) -> None:
        self._ask([("commit", key, prefix)] * self.devices_used[key], self.timeout)

    def update(
        self, groups: Sequence[ShardOps], numbers: Mapping[str, Tensor], freed: Sequence[str] = ()
    ) -> None:
        on_host = {name: number.to("cpu", copy=True) for name, number in numbers.items()}
        self._ask(
            [("update", dumps((groups, on_host, freed)))] * self.count, max(self.timeout, SECONDS_TO_WARM_UP)
        )

    def read(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        offsets, tensors = self.heap.allocate([buffer.value for buffer in buffers])
        self._ask([("read", buffers, offsets)] * self.count, self.patience)
        return [tensor.clone() for tensor in tensors]

    def close(self) -> None:
        self.workers.end()
        while self.files:
            self.files.pop().close()

    def _limit(self, key: int) -> float:
        return self.first_limits.pop(key, max(self.timeout, SECONDS_TO_WARM_UP * (key in self.later)))

    def _ask(self, messages: Sequence[tuple[Any, ...]], timeout: float) -> list[Any]:
        """Send the first workers a message each, and return the results that they send, in their order."""
        return [pickle.loads(result) for _, result in sorted(self._steps(messages, timeout))]

    def _steps(self, messages: Sequence[tuple[Any, ...]], timeout: float) -> Iterator[Any]:
        while self.under_way:
            self._await_oldest()
        with self._ending_on_failure():
            # The workers may still be starting.
            for _ in self.workers.replies(self.patience):
                pass
            self.workers.send(messages, timeout)
            yield from self.workers.replies(timeout)

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """The peers of a worker that failed would wait for it forever."""
        try:
            yield
        except (GeneratorExit, Survived):
            raise
        except BaseException:
            self.close()
            raise


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=False):
        target.copy_(source.detach())


def _variables(cluster: Cluster, index: int, peers: Peers | None) -> dict[str, str]:
    """A worker's settings for gloo and NCCL. On one host they listen on loopback only."""
    settings = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK)
    if peers:
        settings = {name: os.environ.get(name, peers.interface) for name in settings}
    gpus, host = [device.chip for device in cluster.devices if device.chip], cluster.devices[index].host
    if cluster.hosts[host].is_isolated:  # NCCL would map the memory of GPUs that it may not open
        settings["NCCL_HOSTID"] = f"shardwise-host-{host}"
    if len(set(gpus)) < len(gpus):
        settings["NCCL_HOSTID"] = f"shardwise-{index}"  # NCCL refuses two ranks of one host on one GPU
    # Registering a CUDA graph's buffers with NCCL can hang if the allocator has `expandable_segments`.
    return settings | {
        "NCCL_RAS_ENABLE": "0",
        "NCCL_GRAPH_REGISTER": os.environ.get("NCCL_GRAPH_REGISTER", "0"),
    }
