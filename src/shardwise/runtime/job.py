"""Run the routines of a process's devices in step. On one GPU, record them as a CUDA graph and replay it."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardwise.errors import Error, describe
from shardwise.hardware.cluster import Device
from shardwise.kernels.blas import own_workspaces, target_multiprocessors
from shardwise.kernels.memory import unowned
from shardwise.kernels.waits import watching_for_waits
from shardwise.lowering.program import Program
from shardwise.runtime.codegen import Routine
from shardwise.runtime.streams import Lane
from shardwise.runtime.transport import Transport
from shardwise.sharding.shards import take

Shards = Sequence[Sequence[Tensor]]  # for each program, its part of each argument or output

# Engines on one GPU share streams, and a stream that is being recorded must get no other work.
_LAUNCHING = threading.RLock()
_SOLVER = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|solve|geqrf|ormqr")


class Survived(Error):
    """A failure in a worker after which no peer waits for it, and its residents are as they were."""


class Job:
    releases_peers = False  # a worker that holds trained weights must outlive a failed op

    def __init__(
        self,
        programs: Sequence[Program],
        routines: Sequence[Routine],
        devices: Mapping[int, Device],
        transport: Transport,
    ) -> None:
        # The routines have taken the place of the instructions, which would hold megabytes.
        self.programs = [replace(each, instructions=(), constants={}) for each in programs]
        self.routines, self.devices, self.transport = routines, devices, transport

    def run(self, arguments: Sequence[Tensor]) -> Shards:
        """The shards of the outputs. They are valid until the engine's next run."""
        return self.execute([self.inputs_of(program, arguments) for program in self.programs])

    def inputs_of(self, program: Program, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        place = self.devices[program.device].place
        return [
            whole
            if whole.shape == value.shape and whole.is_cpu and whole.device == place and whole.is_contiguous()
            else take(whole, shard, torch.empty(value.shape, dtype=value.dtype, device=place))
            for (value, shard), whole in zip(program.arguments, arguments, strict=True)
        ]

    def run_on(self, inputs: Shards) -> None:
        """Run on what an earlier job left on the devices."""
        self.execute(inputs)

    def switch_to(self, device: int) -> None:
        pass

    def execute(self, inputs: Shards) -> Shards:
        """Every device is taken to its next wait in turn, so whatever it waits for has been started."""
        runs = [routine.start(*each) for routine, each in zip(self.routines, inputs, strict=True)]
        outputs: list[Sequence[Tensor]] = []
        while len(outputs) < len(runs):
            for program, routine, run in zip(self.programs, self.routines, runs, strict=True):
                self.switch_to(program.device)
                try:
                    next(run)
                except StopIteration as end:
                    outputs.append(end.value)
                except Exception as error:
                    device = self.devices[program.device]
                    message = f"{routine.culprit(error)} failed on {device.name}: {describe(error)}"
                    if self.releases_peers and routine.release_peers(error, device.place):
                        self.transport.finish()
                        raise Survived(message) from error
                    raise Error(message) from error
        self.transport.finish()
        return outputs


class CudaJob(Job):
    """The first run compiles and warms up; the second is recorded; from then on the host launches one graph."""

    def __init__(
        self,
        programs: Sequence[Program],
        routines: Sequence[Routine],
        devices: Mapping[int, Device],
        transport: Transport,
        lanes: Mapping[int, Lane],
        pool: "GraphPool",
    ) -> None:
        super().__init__(programs, routines, devices, transport)
        self.lanes, self.pool = lanes, pool
        self.has_run = self.is_ready = False
        # A user's op may do work on the host, which a replay would skip. Solvers wait without telling.
        self.is_recordable = not any(
            node.is_custom or _SOLVER.search(str(node.op)) for program in programs for node in program.nodes
        )
        self.recording: tuple[torch.cuda.CUDAGraph, Shards, Shards] | None = None

    def run(self, arguments: Sequence[Tensor]) -> Shards:
        with _LAUNCHING:
            if not self.is_recordable:
                return _kept_for_caller(super().run(arguments))
            if not self.is_ready:
                inputs = [self.inputs_of(program, arguments) for program in self.programs]
                outputs, waits = watching_for_waits(lambda: self.execute(inputs))
                # A first run may wait only because it prepares something.
                self.is_ready, self.is_recordable, self.has_run = (
                    not waits,
                    not (waits and self.has_run),
                    True,
                )
                return _kept_for_caller(outputs)
            if self.recording is None:
                graph, inputs = (
                    torch.cuda.CUDAGraph(),
                    [self.inputs_of(each, arguments) for each in self.programs],
                )
                self.is_recordable = False  # if recording fails, later runs go op by op
                with self.pool.recording(graph):
                    outputs = self.execute(inputs)
                # Otherwise each recorded program would keep its own gradients.
                outputs = [[unowned(each) for each in shards] for shards in outputs]
                self.is_recordable, self.recording = True, (graph, inputs, outputs)
            graph, recorded_inputs, outputs = self.recording
            for program, tensors in zip(self.programs, recorded_inputs, strict=True):
                for (_, shard), whole, tensor in zip(program.arguments, arguments, tensors, strict=True):
                    take(whole, shard, tensor)
            graph.replay()
            return outputs

    def run_on(self, inputs: Shards) -> None:
        with _LAUNCHING:
            self.execute(inputs)

    def switch_to(self, device: int) -> None:
        lane = self.lanes[device]
        torch.cuda.set_stream(lane.compute)
        if lane.multiprocessors:
            target_multiprocessors(lane.multiprocessors)

    def execute(self, inputs: Shards) -> Shards:
        caller = torch.cuda.current_stream()
        streams = [self.lanes[program.device].compute for program in self.programs]
        for stream in streams:
            stream.wait_stream(caller)
        try:
            return super().execute(inputs)
        finally:
            if any(lane.multiprocessors for lane in self.lanes.values()):
                target_multiprocessors(0)
            torch.cuda.set_stream(caller)
            for stream in streams:
                caller.wait_stream(stream)


def _kept_for_caller(outputs: Shards) -> Shards:
    """Their memory belongs to the lanes, where another engine could reuse it before the caller has read it."""
    for shards in outputs:
        for shard in shards:
            if shard.is_cuda:
                shard.record_stream(torch.cuda.current_stream())
    return outputs


class GraphPool:
    """An engine's graphs never run at once, so they share their working memory."""

    def __init__(self, place: torch.device) -> None:
        self.stream = torch.cuda.Stream(place)
        self.latest: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    @contextlib.contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        pool = self.latest.pool() if self.latest else None
        with warnings.catch_warnings(), own_workspaces():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                yield
        self.latest = graph
