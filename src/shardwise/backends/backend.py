"""What the runtime asks of a type of device. The defaults suit one whose ops are done when they return."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.backends.streams import Lane
from shardwise.cluster.memory import free_bytes
from shardwise.lowering.program import Program

Shards = Sequence[Sequence[Tensor]]  # for each device, its part of each argument or output
Ballot = Callable[[int], int]  # takes this process's vote, and returns the lowest of all processes' votes


class Backend:
    """One device, as the process that drives it sees it."""

    collective_library: str  # its name in `torch.distributed`
    uses_host_memory = False  # then malloc holds its tensors, and its workers can share memory
    needs_route_check = False  # then workers try a first transfer when they start, as routes.py describes

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def set_device(self) -> None:
        """Make this the current device of the calling thread."""

    def synchronize(self) -> None:
        """Wait for all work on the device."""

    def free_bytes(self) -> int | None:
        return free_bytes(self.torch_device)

    def process_group_options(self) -> Any:
        return None

    def current_stream_context(self) -> AbstractContextManager[Any]:
        """A context in which another thread queues its work on this thread's current stream."""
        return nullcontext()

    def streams(self, shares: Mapping[int, float]) -> "Streams":
        """For an executor whose devices, by index, have these shares of this one."""
        return Streams()


class CpuBackend(Backend):
    collective_library, uses_host_memory = "gloo", True


class Timer:
    """`now` marks a moment cheaply, and `seconds` later converts the mark to the scale of `time.monotonic`."""

    def now(self, backend: Backend) -> Any:
        backend.synchronize()
        return time.monotonic()

    def seconds(self, moment: Any) -> float:
        return moment


class Launchable(Protocol):
    """What a `Replayer` needs of a `ProgramRunner`, which documents these methods."""

    def inputs(self, arguments: Sequence[Tensor]) -> Shards: ...
    def refill(self, inputs: Shards, arguments: Sequence[Tensor]) -> None: ...
    def execute(self, inputs: Shards, *, interleave: bool = False) -> Shards: ...
    def finish_transfers(self) -> None: ...


class Replayer(Protocol):
    recording: Any  # None until there is one

    def fresh(self, may_record: bool) -> "Replayer":
        """One for the same programs that has recorded nothing."""

    def run(self, runner: Launchable, arguments: Sequence[Tensor]) -> Shards:
        """Run the programs, from a recording of their launches as soon as there is one."""


class Streams:
    """Orders the work of one executor. This base class also serves one that spans several chips."""

    is_asynchronous = False
    lanes: Mapping[int, Lane] = {}  # by the device's index

    def ordered(self) -> AbstractContextManager[Any]:
        """The block's work follows that of the previous block, even if the caller has changed streams."""
        return nullcontext()

    def forked(self) -> AbstractContextManager[Any]:
        """The lanes wait for the caller's stream before the block, and the caller's stream for them after it."""
        return nullcontext()

    def switch_to(self, device: int) -> None:
        """Within `forked`, launch on this device's lane from now on."""

    def use(self, stream: Any) -> AbstractContextManager[Any]:
        """Launch on this stream of a lane within the block."""
        return nullcontext()

    def hand_over(self, outputs: Shards) -> Shards:
        """Make tensors that were allocated on the lanes safe to read on the caller's stream."""
        return outputs

    def record_event(self) -> torch.Event | None:
        """An event that follows the work of the latest `ordered` block."""
        return None

    def synchronize(self) -> None:
        """Wait for the work of the latest `ordered` block."""

    def timer(self) -> Timer:
        return Timer()

    def replayer(self, programs: Sequence[Program], ballot: Ballot, may_record: bool) -> Replayer | None:
        """None if the device cannot record launches."""
        return None

    def close(self) -> None:
        """Free the memory of the recordings."""
