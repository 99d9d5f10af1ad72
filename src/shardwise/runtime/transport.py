"""What a program needs of the link between devices."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from shardwise.kernels.summation import add_up
from shardwise.lowering.program import Program, Transfer
from shardwise.sharding.shards import view


class Channel(Protocol):
    """One device's end of one transfer. The calls alternate. A send's receiver has no source, its sender no result."""

    def start(self, source: Any) -> None: ...

    def is_ready(self) -> bool:
        """False while `wait` needs another device of this process to go on first."""
        return True

    def wait(self) -> Any: ...


class Transport(Protocol):
    def channels(self, program: Program) -> list[Channel]:
        """One for each of the program's starts. All devices ask at the same point."""

    def finish(self) -> None:
        """Called when a run's last instruction has been issued."""


def assemble(transfer: Transfer, sources: Mapping[int, Tensor], result: Tensor) -> Tensor:
    """Fill `result` from the senders' shards."""
    if not transfer.sums:
        for move in transfer.receives:
            for piece in move.pieces:
                view(result, piece.target).copy_(view(sources[move.peer], piece.source))
    elif peers := [move.peer for move in transfer.receives]:
        for piece in transfer.receives[0].pieces:
            parts = [view(sources[peer], piece.source).to(result.device) for peer in peers]
            add_up(parts, view(result, piece.target))
    return result
