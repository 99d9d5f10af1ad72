"""An executor whose devices are the workers of all ranks. Each host's first rank starts that host's workers."""

import contextlib
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.background import Fusing
from shardwise.base.errors import DeviceLost, Error, Survived
from shardwise.cluster.cluster import Cluster
from shardwise.distributed.coordinator import GroupCoordinator, Secondary
from shardwise.distributed.fingerprints import checksum, digest, is_close, outline
from shardwise.distributed.mailbox import Mailbox
from shardwise.ir.graph import STATE, Value
from shardwise.ir.sizes import resolved
from shardwise.kernels.memory import as_bytes, host_bytes
from shardwise.lowering.program import Program, Window, format_program
from shardwise.runtime.buffer import UNBOUND, Binding, Buffer
from shardwise.runtime.executor import Executor, Launched
from shardwise.runtime.multiproc_executor import MultiprocExecutor, needs_workers
from shardwise.runtime.network import Peers
from shardwise.runtime.program_runner import A_TRANSFER
from shardwise.runtime.recorder import Label, Span
from shardwise.runtime.stored import Stored
from shardwise.runtime.tensor_file import READ_THREADS, FileTensor
from shardwise.sharding.shards import Piece, copy_pieces, overlap, pieces_at, shard_of, view

# For each host, the parts of the results that its devices deliver.
Deliveries = Mapping[int, Sequence[tuple[Window, Piece]]]
SAME_BATCH = 'pass the same batch to all, or use batches="per_rank"'


class MultiHostExecutor(Executor):
    """All ranks call each method together, and all get the same result or the same error."""

    def __init__(self, cluster: Cluster, timeout: float, coordinator: GroupCoordinator) -> None:
        control_group = coordinator.control_group
        assert control_group
        self.coordinator, self.control_group, world = coordinator, control_group, control_group.world
        self.endings = coordinator.endings
        self.hosts, self.host = [device.host for device in cluster.devices], control_group.host
        self.loaded: dict[int, tuple[int, Deliveries]] = {}
        self.recording_began, self.is_closed = 0.0, False
        prefix = f"{world.prefix}/{control_group.name}/workers {control_group.count}"
        peers = Peers(*world.launch[3:], prefix, world.interface, cluster.islands, cluster.is_whole_gpus)
        is_local = len(cluster.hosts) == 1 and needs_workers(cluster)
        self.inner = None  # the executor of this host, which only its first rank has
        if control_group.is_leader:
            self.inner = MultiprocExecutor(cluster, timeout, self.host, None if is_local else peers)
            self.inner.workers.check = coordinator.check
        self._lock = threading.RLock()  # for the workers, which the mailbox's thread uses too
        answer = _answering(weakref.WeakMethod(self._own_shard)) if self.inner else None
        self.mailbox = Mailbox(control_group, f"{control_group.name}/mail {control_group.count}", answer)
        weakref.finalize(self, self.mailbox.close).atexit = False

    @property
    def is_intact(self) -> bool:
        return self.endings == self.coordinator.endings and not (self.is_closed or self.control_group.fault)

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        """There is one result for each host, and it travels as JSON."""
        with self._on_workers():
            result = getattr(self.inner, method)(*arguments) if self.inner else None
        results = self.coordinator.gather(f"has done `{method}`", result)
        return [results[rank] for rank in self.control_group.leaders]

    def place(self, buffers: Sequence[Buffer]) -> None:
        sums = self._checksums_of_files(buffers)
        self.coordinator.agree(
            "places weights",
            lambda: {f"the values of {own.name}": sums.get(own.name) or _fingerprint(own) for own in buffers},
            "build the model from one seed, or load the same weights",
            is_close,
        )
        self.collective_rpc("place", buffers)

    def _checksums_of_files(self, buffers: Sequence[Buffer]) -> dict[str, int]:
        """Of the stored weights that this host's workers will read. None are needed if all have the same files."""
        stored = {own.name: own.source.tensors.values() for own in buffers if isinstance(own.source, Stored)}
        tensors = {tensor: None for parts in stored.values() for tensor in parts}
        places = digest(f"{tensor.file.identity} {tensor.offset}" for tensor in tensors)
        if len(set(self.coordinator.gather("opens weights", places))) == 1:
            return {}
        sums = dict[str, int]()
        if self.inner:
            with self.coordinator.sharing_errors(), ThreadPoolExecutor(READ_THREADS) as threads:
                found = dict(zip(tensors, threads.map(FileTensor.checksum, tensors), strict=True))
            sums = {name: digest(map(found.get, parts)) for name, parts in stored.items()}
        return self.coordinator.gather("has read its weights", sums)[self.control_group.leaders[self.host]]

    def load(self, key: int, programs: Sequence[Program], fuse: Fusing, is_short: bool = False) -> None:
        ends = (programs[0], programs[-1])
        stamp = digest(text for program in ends for text in (format_program(program), program.order))
        self.coordinator.agree(
            "loads a program", lambda: {"the program": stamp}, "install the same versions on all"
        )
        self.collective_rpc("load", key, programs, fuse, is_short)
        deliveries = defaultdict[int, list[tuple[Window, Piece]]](list)
        for program in programs:
            deliveries[self.hosts[program.device]] += (
                (microbatch.windows[output.position], piece)
                for microbatch in program.microbatches
                for output in program.computations[microbatch.computation].outputs
                if output.position is not None
                for piece in output.pieces
            )
        self.loaded[key] = stamp, deliveries

    def unload(self, keys: Sequence[int], names: Sequence[str] = ()) -> None:
        """The ranks do not synchronize here, since one may unload alone while it cleans up after an error."""
        if self.inner:
            with self._lock:
                self.inner.unload(keys, names)
        for key in keys:
            self.loaded.pop(key, None)

    def run(
        self,
        key: int,
        arguments: Sequence[Tensor],
        results: Sequence[Value],
        torch_device: torch.device,
        binding: Binding = UNBOUND,
    ) -> list[Tensor]:
        self._agree_on_run(key, arguments, binding)
        cpu = torch.device("cpu")
        inner = partial(self.inner.run, key, arguments, results, cpu, binding) if self.inner else None
        return [
            output.to(torch_device) for output in self._finished(self.loaded[key][1], inner, results, binding)
        ]

    def launch(
        self, key: int, arguments: Sequence[Tensor], results: Sequence[Value], binding: Binding = UNBOUND
    ) -> Launched:
        self._agree_on_run(key, arguments, binding)
        with self._on_workers(has_transfers=True):
            inner = self.inner.launch(key, arguments, results, binding) if self.inner else None
        return partial(self._finished, self.loaded[key][1], inner, results, binding)

    def _agree_on_run(self, key: int, arguments: Sequence[Tensor], binding: Binding) -> None:
        self.coordinator.agree(
            "runs",
            lambda: {
                "the kind of call": self.loaded[key][0],
                "the shapes of the batch": str(binding.sizes),
                "the batch": list(map(checksum, arguments)),
            },
            SAME_BATCH,
        )

    def _finished(
        self, deliveries: Deliveries, inner: Launched | None, results: Sequence[Value], binding: Binding
    ) -> list[Tensor]:
        with self._on_workers(has_transfers=True):
            outputs = inner() if inner else _empty(results)
        self.coordinator.gather("has run")
        wanted = {
            host: [
                (resolved(window, binding.sizes), part)
                for window, piece in parts
                if window.position not in binding.kept
                for part in pieces_at([piece], binding.sizes)
            ]
            for host, parts in deliveries.items()
        }
        return self._completed(outputs, wanted)

    def start_recording(self) -> None:
        super().start_recording()
        self.recording_began = time.monotonic()

    def stop_recording(self) -> list[Span]:
        """The hosts' clocks are taken to have read the same when the recording began."""
        by_host = zip(self.collective_rpc("stop_recording"), self.control_group.leaders, strict=True)
        began = self.coordinator.gather("tells its clock", self.recording_began)
        return [
            Span._make((*event, Label(*label), *(at - began[rank] + began[0] for at in (start, stop))))
            for spans, rank in by_host
            for *event, label, start, stop in spans
        ]

    def read(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        with self._on_workers():
            outputs = self.inner.read(buffers) if self.inner else _empty([buffer.value for buffer in buffers])
        names = digest(buffer.name for buffer in buffers)
        self.coordinator.agree("reads weights", lambda: {"what to read": names}, "make the same calls")
        deliveries = defaultdict[int, list[tuple[Window, Piece]]](list)
        for position, buffer in enumerate(buffers):
            for device, shard in buffer.shards.items():
                pieces = overlap(shard, shard_of(shard.whole))
                deliveries[self.hosts[device]] += ((Window(position), piece) for piece in pieces)
        return self._completed(outputs, deliveries)

    def read_alone(self, buffer: Buffer) -> Tensor:
        """The one method that a rank may call by itself."""
        whole = torch.empty(buffer.value.shape, dtype=buffer.dtype, device="cpu")
        for device, shard in buffer.shards.items():
            if math.prod(shard.shape):
                request, leader = (
                    [buffer.name, str(buffer.dtype), device, shard.shape],
                    self.control_group.leaders[self.hosts[device]],
                )
                if leader == self.coordinator.rank:
                    part = self._own_shard(*request)
                else:
                    part = torch.frombuffer(self.mailbox.ask(leader, request), dtype=buffer.dtype).view(
                        shard.shape
                    )
                copy_pieces(part, whole, overlap(shard, shard_of(shard.whole)))
        return whole

    def _own_shard(self, name: Any, dtype: Any, device: Any, shape: Any) -> Tensor:
        assert self.inner
        wanted = Buffer(name, getattr(torch, dtype.removeprefix("torch.")), {device: shard_of(tuple(shape))})
        with self._lock:
            return self.inner.read([wanted])[0]

    def close(self) -> None:
        self.is_closed = True
        self.mailbox.close()
        if self.inner:
            self.inner.close()

    @contextlib.contextmanager
    def _on_workers(self, has_transfers: bool = False) -> Iterator[None]:
        """The ranks must synchronize after the block. A failure amid transfers ends the workers of all hosts."""
        working = self.control_group.watch.own["working"]
        try:
            working[self.control_group.name] = True
            with self.coordinator.sharing_errors(), self._lock:
                try:
                    yield
                except Exception as error:
                    is_fatal = not (self.inner and self.inner.is_intact) or has_transfers
                    if is_fatal and not isinstance(error, (Survived, DeviceLost)):
                        self.close()
                        self.coordinator.note_failure()
                    if type(error) is Error and A_TRANSFER in str(error):
                        raise Secondary(str(error)) from error
                    raise
        finally:
            working[self.control_group.name] = False
            if not self.is_intact:
                self.close()

    def _completed(self, outputs: list[Tensor], deliveries: Deliveries) -> list[Tensor]:
        """Each host sends the parts that it has to the other ranks."""
        for host, windows in sorted(deliveries.items()):
            parts = [view(window.of(outputs), piece.target) for window, piece in windows]
            is_sender = self.inner is not None and host == self.host
            if is_sender and parts:
                self.control_group.spread(torch.cat(list(map(as_bytes, parts))), host)
            elif parts:
                sizes = [part.nbytes for part in parts]
                received = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
                self.control_group.spread(received, host)
                for part, data in zip(parts, received.split(sizes), strict=True):
                    data = data.clone() if data.storage_offset() % part.itemsize else data
                    part.copy_(data.view(part.dtype).view(part.shape))
        return outputs


def _answering(own_shard: "weakref.WeakMethod[Any]") -> Callable[[Any], bytes]:
    """The mailbox must not keep the workers of a dropped model alive."""
    return lambda request: bytes(host_bytes(own_shard()(*request)))  # type: ignore[misc]


def _empty(values: Sequence[Value]) -> list[Tensor]:
    return [torch.empty(value.shape, dtype=value.dtype, device="cpu") for value in values]


def _fingerprint(buffer: Buffer) -> Any:
    if not isinstance(source := buffer.source, Tensor):
        return None
    is_buffer = not (isinstance(source, torch.nn.Parameter) or buffer.name.startswith(STATE))
    return outline(source) if is_buffer else checksum(source)
