"""Record the launches of a run as a CUDA graph, and replay it."""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.backends.backend import Ballot, Launchable, Shards
from shardwise.base.errors import Error, Survived, describe
from shardwise.kernels.blas import own_workspaces
from shardwise.kernels.memory import unowned
from shardwise.lowering.program import Program

# Executors on one GPU share streams, and a stream that is being recorded must get no other work.
LAUNCHING = threading.RLock()
_SOLVER = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|solve|geqrf|ormqr")
Result = TypeVar("Result")


def is_recordable(programs: Sequence[Program]) -> bool:
    """A user's op may do work on the host, which a replay would skip. Solvers wait for the GPU undetected."""
    nodes = (
        node for program in programs for computation in program.computations for node in computation.nodes
    )
    return not any(node.is_custom or _SOLVER.search(str(node.op)) for node in nodes)


class Replay(IntEnum):
    """Whether a program is replayed as a CUDA graph. All its ranks take the lowest of their votes."""

    NEVER = 0
    NOT_YET = 1
    READY = 2


class CudaGraphReplayer:
    """The first run compiles and warms up; the second is recorded; from then on the host launches one graph.

    NCCL needs all ranks of a transfer to record it, or none, so each step towards a replay is put to a `ballot`.
    """

    def __init__(self, pool: "GraphPool", is_recordable: bool, ballot: Ballot) -> None:
        self.pool, self.is_recordable, self.ballot = pool, is_recordable, ballot
        self.replay, self.has_run = Replay.NOT_YET, False
        self.recording: tuple[torch.cuda.CUDAGraph, Shards, Shards] | None = None

    def fresh(self, may_record: bool) -> "CudaGraphReplayer":
        return CudaGraphReplayer(self.pool, self.is_recordable and may_record, self.ballot)

    def run(self, runner: Launchable, arguments: Sequence[Tensor]) -> Shards:
        with LAUNCHING:
            if self.replay == Replay.READY and not self.recording:
                self._record(runner, runner.inputs(arguments))
            if self.replay == Replay.NOT_YET:
                return hand_over(self._warm_up(runner, runner.inputs(arguments)))
            if not self.recording:
                return hand_over(runner.execute(runner.inputs(arguments)))
            graph, inputs, outputs = self.recording
            runner.refill(inputs, arguments)
            graph.replay()
            return outputs

    def _warm_up(self, runner: Launchable, inputs: Shards) -> Shards:
        try:
            if self.is_recordable:
                outputs, waits = watching_for_waits(lambda: runner.execute(inputs))
                # A first run may wait for the GPU only because it prepares something, so it gets a second try.
                vote = Replay.READY if not waits else Replay.NEVER if self.has_run else Replay.NOT_YET
            else:
                outputs, vote = runner.execute(inputs), Replay.NEVER
        except Survived:  # the peers have ended their run, and wait for this vote
            self.replay = Replay(self.ballot(Replay.NOT_YET))
            raise
        self.replay, self.has_run = Replay(self.ballot(vote)), True
        return outputs

    def _record(self, runner: Launchable, inputs: Shards) -> None:
        """Recording runs nothing. So if it fails on any rank, all can go on op by op."""
        graph, recording, self.replay = torch.cuda.CUDAGraph(), None, Replay.NEVER
        try:
            with self.pool.recording(graph):
                # We interleave the launches of several slices. A replay roughly keeps the order of recording,
                # since streams share the driver's queues and cuDNN's side streams, so otherwise the slices
                # would run one after another.
                outputs = runner.execute(inputs, interleave=len(inputs) > 1)
            # The outputs do not own their memory, or each recorded program would keep its own gradients.
            recording = graph, inputs, [[unowned(shard) for shard in shards] for shards in outputs]
        except (Error, RuntimeError) as error:
            runner.finish_transfers()
            warnings.warn(
                f"cannot record a CUDA graph ({describe(error)}), so ops run one by one", stacklevel=2
            )
        self.replay = Replay(self.ballot(Replay.READY if recording else Replay.NEVER))
        self.recording = recording if self.replay == Replay.READY else None


def hand_over(outputs: Shards) -> Shards:
    """Their memory belongs to the lanes, where another executor could reuse it before the caller has read it."""
    caller = torch.cuda.current_stream()
    for shards in outputs:
        for shard in shards:
            if shard.is_cuda:
                shard.record_stream(caller)
    return outputs


class GraphPool:
    """An executor's graphs never run at once, so they share their working memory."""

    def __init__(self, torch_device: torch.device) -> None:
        self.stream = torch.cuda.Stream(torch_device)
        self.latest: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    @contextlib.contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        pool = self.latest.pool() if self.latest else None
        # After a failed recording, PyTorch would leave the recording's stream as the current one.
        with warnings.catch_warnings(), own_workspaces(), torch.cuda.stream(torch.cuda.current_stream()):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                yield
        self.latest = graph


class _Collecting(torch.autograd.Function):
    """The warnings of `torch.ops` calls go to standard error, unless a binding further out collects them."""

    @staticmethod
    def forward(context: Any, function: Callable[[], None]) -> None:
        function()


def watching_for_waits(function: Callable[[], Result]) -> tuple[Result, bool]:
    """The function's result, and whether an op made the host wait for the GPU. A CUDA graph cannot hold those."""
    mode, results, thread, waits = torch.cuda.get_sync_debug_mode(), [], threading.get_ident(), list[str]()

    def note(message: Any, category: Any, filename: str, *_: Any) -> None:
        """The script goes on in another thread, where it may wait as it likes."""
        if "called a synchronizing" in str(message) and threading.get_ident() == thread:
            waits.append(filename)

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _Collecting.apply(lambda: results.append(function()))
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    # Inductor waits while it tunes a kernel, which it does only once.
    return results[0], any("_inductor" not in filename for filename in waits)
