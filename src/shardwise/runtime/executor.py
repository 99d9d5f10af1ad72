"""The interface through which a controller drives its devices, wherever they are."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.backends.background import Fusing
from shardwise.ir.graph import Value
from shardwise.lowering.program import Program
from shardwise.runtime.buffer import UNBOUND, Binding, Buffer
from shardwise.runtime.recorder import Span
from shardwise.runtime.shard_ops import ShardOps

Launched = Callable[[], list[Tensor]]  # waits for a run, and gives its results


class Executor(Protocol):
    """Holds buffers by name and programs by key on a set of devices, and runs the programs.

    `LocalExecutor` does the work. `MultiprocExecutor` has one of those in each worker, and `MultiHostExecutor`
    has a `MultiprocExecutor` on each host. The remote executors inherit the bodies below, so a new method needs
    only a `collective_rpc` here and its implementation in `LocalExecutor`. The methods without a body move tensors
    or keep processes in step, which each executor does in its own way.
    """

    @property
    def is_asynchronous(self) -> bool:
        """Whether `launch` returns before the run has ended."""
        return True

    @property
    def is_intact(self) -> bool:
        """False once a failure has cost the executor its buffers and programs."""

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of the executors that this one drives, and return their results in order."""

    def place(self, buffers: Sequence[Buffer]) -> None:
        """Put buffers on the devices. Programs that use an earlier buffer of the same name must be unloaded first."""

    def read(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        """Assemble whole tensors on the CPU from the listed shards of buffers."""

    def write(self, files: Mapping[str, tuple[int, Mapping[str, str]]]) -> dict[str, str]:
        """Write safetensors files, each given as (device, {key: buffer's name}), and return their hashes by path."""
        return {
            path: digest for hashes in self.collective_rpc("write", files) for path, digest in hashes.items()
        }

    def free_bytes(self) -> dict[int, int | None]:
        """For each device, the free memory of the chip or the host that it is part of."""
        replies = self.collective_rpc("free_bytes")  # between hosts they are JSON, whose keys are text
        return {int(index): size for sizes in replies for index, size in sizes.items()}

    def load(self, key: int, programs: Sequence[Program], fuse: Fusing, is_short: bool = False) -> None:
        """Prepare one program for each device. If memory `is_short`, workers keep no freed memory, which is slower."""

    def unload(self, keys: Sequence[int], names: Sequence[str] = ()) -> None:
        """Forget these programs and buffers."""

    def run(
        self,
        key: int,
        arguments: Sequence[Tensor],
        results: Sequence[Value],
        torch_device: torch.device,
        binding: Binding = UNBOUND,
    ) -> list[Tensor]:
        """Run a program on whole arguments, and return its whole results on `torch_device`. Kept ones are empty."""

    def launch(
        self, key: int, arguments: Sequence[Tensor], results: Sequence[Value], binding: Binding = UNBOUND
    ) -> Launched:
        """As `run` with tensors on the CPU, but it only queues the run, so the devices need not wait for the caller."""

    def commit(self, key: int, prefix: str | None) -> None:
        """End the training program that has just run. Each gradient becomes a buffer, named after its weight."""
        self.collective_rpc("commit", key, prefix)

    def update(
        self, groups: Sequence[ShardOps], numbers: Mapping[str, Tensor], freed: Sequence[str] = ()
    ) -> None:
        """Run element-wise ops on buffers. They may also read `numbers`, which are 0-d tensors."""
        self.collective_rpc("update", groups, numbers, freed)

    def move_to_host(self, names: Sequence[str]) -> None:
        """From now on these buffers wait in pinned host memory."""
        self.collective_rpc("move_to_host", names)

    def clear_sums(self, names: Collection[str]) -> None:
        self.collective_rpc("clear_sums", names)

    def protect(self) -> None:
        """The devices hold the only copy of some values, so from now on a worker must outlive a failed op."""
        self.collective_rpc("protect")

    def start_recording(self) -> None:
        """Time every block of computation and every transfer from now on."""
        self.collective_rpc("start_recording")

    def stop_recording(self) -> list[Span]:
        """Stop timing, and return what was timed."""
        return [span for spans in self.collective_rpc("stop_recording") for span in spans]

    def close(self) -> None:
        """Free all that the devices hold, and end the workers."""
