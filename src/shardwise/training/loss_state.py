"""Notice that what a loss reads from outside its arguments has changed."""

import types
from collections.abc import Hashable, Iterable
from typing import Any

from torch import nn

from shardwise.capture.attributes import items_of
from shardwise.capture.effects import reached_by
from shardwise.capture.gradients import Loss
from shardwise.capture.snapshot import Snapshot

MOST_WATCHED = 256
_OPAQUE = (types.ModuleType, type, nn.Module)


def state_of(loss: Loss) -> Hashable:
    """The numbers that a loss reads from its closure, its globals or its object. A change calls for a new capture."""
    if isinstance(loss, nn.Module):
        return Snapshot(loss).key
    reached = [each for item in reached_by(loss) for each in (item, *_parts(item))]
    return tuple(repr(item) for item in reached if isinstance(item, (int, float, str)))


def _parts(item: Any) -> Iterable[Any]:
    parts = (
        item
        if isinstance(item, (dict, list, tuple))
        else ()
        if isinstance(item, _OPAQUE)
        else getattr(item, "__dict__", ())
    )
    return items_of(parts) if len(parts) <= MOST_WATCHED else ()


class LossState:
    """`key` is equal for as long as a capture of the loss serves."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self._own_change: tuple[Hashable, Hashable] = None, None  # as the loss left it, and as it found it

    def key(self) -> Hashable:
        state = state_of(self.loss)
        return self._own_change[1] if state == self._own_change[0] else state

    def was_captured(self, key: Hashable) -> None:
        self._own_change = state_of(self.loss), key
