"""What a program needs of the link between devices."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from shardwise.backends.backend import Ballot
from shardwise.kernels.memory import copy_by_kernel
from shardwise.kernels.summation import add_up
from shardwise.lowering.program import Move, Program, Transfer
from shardwise.sharding.shards import copy_pieces, view


class Channel(Protocol):
    """One device's end of one transfer. Calls of `start` and `wait` alternate.

    The receiver of a send has no source, and its sender gets no result.
    """

    def route(self, ids: Tensor) -> None:
        """Before `start`, the ids of a routed transfer. A channel may ignore them."""
        return None

    def start(self, source: Any) -> None: ...

    def is_ready(self) -> bool:
        """False while `wait` needs another device of this process to go on first."""
        return True

    def wait(self) -> Any: ...


class Transport(Protocol):
    def channels(self, program: Program) -> list[Channel]:
        """A channel for each transfer that the program starts. All devices call this together."""

    def finish(self) -> None:
        """Called when a run's last instruction has been issued."""

    def ballot(self, program: Program) -> Ballot:
        """How the program's processes vote on replaying it. They must agree only if they replay transfers."""
        return lambda vote: vote


def deliver(move: Move, source: Tensor, result: Tensor) -> None:
    if source.is_cuda and source.device == result.device:
        for piece in move.pieces:
            copy_by_kernel(view(source, piece.source), view(result, piece.target))
    else:
        copy_pieces(source, result, move.pieces)


def assemble(transfer: Transfer, sources: Mapping[int, Tensor], result: Tensor) -> Tensor:
    """Fill `result` from the senders' shards."""
    if not transfer.sums:
        for move in transfer.receives:
            deliver(move, sources[move.peer], result)
    elif peers := [move.peer for move in transfer.receives]:
        for piece in transfer.receives[0].pieces:
            parts = [view(sources[peer], piece.source).to(result.device) for peer in peers]
            add_up(parts, view(result, piece.target))
    return result
