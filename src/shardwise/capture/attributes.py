"""The Python state of a model: the containers that its attributes reach, and what they held at one moment."""

import logging
import types
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn

# Beyond these limits lie things like a tokenizer or a whole trainer, which `forward` hardly reads.
DEEPEST, LARGEST = 4, 4096
_OPAQUE = (Tensor, str, type, types.FunctionType, types.MethodType, types.ModuleType, logging.Logger)
_COLLECTIONS = (dict, list, set, deque)
CAPTURED_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def items_of(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, (dict, types.MappingProxyType)) else container


class Attributes:
    """Two are equal if their containers held the very same objects."""

    def __init__(self, model: nn.Module, also: Iterable[Any] = ()) -> None:
        self.containers: dict[int, Any] = {id(vars(module)): vars(module) for module in model.modules()}
        self._arrays: list[np.ndarray] = []
        for attributes in list(self.containers.values()):
            for name, item in attributes.items():
                if not (name.startswith("_") and "hook" in name) or name in CAPTURED_HOOKS:
                    self._reach(item, DEEPEST)
        for item in also:
            self._reach(item, DEEPEST)
        views = [items_of(each) for each in self.containers.values()]
        self._views = list(filter(None, views))
        self._empty = [each for each in views if not each]  # most are, and these are quicker to check
        self._items = list(chain.from_iterable(self._views))
        self._numbers = [each.tobytes() for each in self._arrays]
        self._identity = tuple(map(id, self._items)), *self._numbers
        self._hash = hash(self._identity)

    def _reach(self, item: Any, depth: int) -> None:
        if isinstance(item, np.ndarray) and item.size <= LARGEST:
            self._arrays.append(item)
        if isinstance(item, _OPAQUE) or not depth:
            return
        if not isinstance(item, (*_COLLECTIONS, tuple, types.MappingProxyType)):
            item = getattr(item, "__dict__", ())
        if len(item) <= LARGEST and id(item) not in self.containers:
            if not isinstance(item, tuple):
                self.containers[id(item)] = item
            for part in () if isinstance(item, types.MappingProxyType) else list(items_of(item)):
                self._reach(part, depth - 1)

    def are_current(self) -> bool:
        items = list(chain.from_iterable(self._views))
        return (
            len(items) == len(self._items)
            and all(map(is_, items, self._items))
            and not any(self._empty)
            and [each.tobytes() for each in self._arrays] == self._numbers
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attributes) and self._identity == other._identity
