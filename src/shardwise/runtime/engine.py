"""Holds the residents and programs of the devices in this process, and runs the programs."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import DeviceLost, Error, describe
from shardwise.graph.ir import Value
from shardwise.hardware.cluster import Device
from shardwise.lowering.program import Program
from shardwise.runtime.codegen import generate
from shardwise.runtime.in_process import InProcess
from shardwise.runtime.job import CudaJob, GraphPool, Job
from shardwise.runtime.stored import Stored
from shardwise.runtime.streams import lanes
from shardwise.runtime.transport import Transport
from shardwise.sharding.shards import Shard, copy_pieces, take, view_of


class Resident(NamedTuple):
    """What to put on the devices. Without a source it is zeros. With `borrow` no program will write to it."""

    name: str
    dtype: torch.dtype
    shards: Sequence[Shard]
    source: Tensor | Stored | None
    borrow: bool = False
    transposed_on: tuple[int, ...] = ()  # the devices that keep a matrix by columns


class Engine:
    """Without a transport, `devices` are all the devices there are."""

    is_intact = True  # a failed run leaves the residents where they are

    def __init__(self, devices: Mapping[int, Device], transport: Transport | None = None) -> None:
        places = {index: device.place for index, device in devices.items()}
        place, *others = set(places.values())
        self.gpu = place if place.type == "cuda" and not others else None
        shares = tuple(device.share for device in devices.values())
        self.lanes = dict(zip(devices, lanes(self.gpu, shares), strict=True)) if self.gpu else {}
        self.graphs = GraphPool(self.gpu) if self.gpu else None
        self.latest_stream: torch.cuda.Stream | None = None
        self.devices, self.transport = devices, transport or InProcess(places, self.lanes)
        self.residents: dict[int, dict[str, Tensor]] = {index: {} for index in devices}
        self.jobs: dict[int, Job] = {}

    def place(self, residents: Sequence[Resident]) -> None:
        """Programs that use an earlier resident of the same name must be unloaded first."""
        with self._running():
            for name, dtype, shards, source, borrow, transposed_on in residents:
                for index in self.devices.keys() & range(len(shards)):
                    shard, place = shards[index], self.devices[index].place
                    self.residents[index].pop(name, None)
                    may_borrow = borrow and isinstance(source, Tensor) and source.device == place
                    tensor = view_of(source.detach(), shard) if may_borrow else None  # type: ignore[union-attr]
                    if tensor is None:
                        tensor = torch.empty(shard.shape, dtype=dtype, device=place)
                        tensor = tensor.view(shard.shape[::-1]).T if index in transposed_on else tensor
                        if isinstance(source, Tensor):
                            take(source, shard, tensor)
                        else:
                            source.read(shard, tensor) if source else tensor.zero_()
                    self.residents[index][name] = tensor

    def load(self, key: int, programs: Sequence[Program], fuse: bool) -> None:
        with self._running():
            routines = [
                generate(
                    program,
                    self.residents[program.device],
                    self.transport.channels(program),
                    self.devices[program.device].place,
                    fuse,
                )
                for program in programs
            ]
        parts = programs, routines, self.devices, self.transport
        self.jobs[key] = CudaJob(*parts, self.lanes, self.graphs) if self.graphs else Job(*parts)

    def unload(self, keys: Sequence[int], names: Sequence[str] = ()) -> None:
        """Forget these programs and residents."""
        if self.latest_stream:
            self.latest_stream.synchronize()
        for key in keys:
            self.jobs.pop(key, None)
        for held in self.residents.values():
            for name in names:
                held.pop(name, None)

    def run(
        self, key: int, arguments: Sequence[Tensor], results: Sequence[Value], place: torch.device
    ) -> list[Tensor]:
        outputs = [torch.empty(value.shape, dtype=value.dtype, device=place) for value in results]
        self.run_into(key, arguments, outputs)
        return outputs

    def run_into(self, key: int, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Run on whole arguments, and write this process's pieces of the whole outputs."""
        with self._running():
            job = self.jobs[key]
            for program, shards in zip(job.programs, job.run(arguments), strict=True):
                for (_, pieces), shard, whole in zip(program.outputs, shards, outputs, strict=True):
                    copy_pieces(shard, whole, pieces)

    def repeat(self, key: int, count: int) -> Iterator[list[Any]]:
        """Run a program without arguments up to `count` times, and give its replicated outputs as lists.

        A true last output ends the loop. A GPU is kept one run ahead, so it may run once more than that.
        """
        under_way: deque[tuple[list[Tensor], torch.Event | None]] = deque()
        for step in range(count):
            with self._running():
                outputs = [
                    each.to("cpu", non_blocking=bool(self.gpu), copy=True)
                    for each in self.jobs[key].run(())[0]
                ]
                under_way.append((outputs, self.latest_stream.record_event() if self.latest_stream else None))
            while len(under_way) > (self.gpu is not None and step < count - 1):
                outputs, event = under_way.popleft()
                if event:
                    with self._running():
                        event.synchronize()
                yield [each.tolist() for each in outputs]
                if outputs[-1]:
                    return

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a failed kernel makes every later CUDA call fail
            self.unload(())
        self.jobs.clear()
        self.residents.clear()
        self.graphs = None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Shield programs from the caller's modes, and order this work after the last, whatever its stream."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            for kind in ("cpu", "cuda"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            if self.gpu:
                stack.enter_context(torch.cuda.device(self.gpu))
                earlier, self.latest_stream = self.latest_stream, torch.cuda.current_stream()
                if earlier and earlier != self.latest_stream:
                    self.latest_stream.wait_stream(earlier)
            try:
                yield
            except BaseException as error:
                if isinstance(self.transport, InProcess):
                    self.transport.finish()
                if isinstance(error, torch.OutOfMemoryError):
                    raise Error(f"{describe(error)}; add devices, or use a smaller batch") from error
                if isinstance(error, torch.AcceleratorError):
                    raise DeviceLost(
                        f"the GPU failed ({describe(error)}); check the inputs, and restart Python"
                    ) from error
                raise
