"""Notice that a global or a closure's variable has changed, if the model's own code or a custom op reads it.

This is asked at every call, so it only follows the paths that the code spells out, and compares what they lead to.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch._library.custom_ops import OPDEFS

from shardwise.capture.attributes import CAPTURED_HOOKS
from shardwise.capture.reads import VALUES, followed, is_library, reads_of
from shardwise.graph.ir import Node
from shardwise.kernels.portable import kernels_of

MOST_ITEMS = 64  # of one container
_RUN_UNNAMED = ("forward", "backward", "setup_context", "__call__")


class Outside:
    """What the code found outside the model, at one moment. Installed packages are taken not to change."""

    def __init__(self, model: nn.Module, nodes: Iterable[Node]) -> None:
        self._watched: list[tuple[Callable[[], Any], list[Any]]] = []
        self._seen: dict[Any, Any] = {}  # an object that is kept has its id to itself
        self._names, self._namespaces = set(_RUN_UNNAMED), list[Any]()
        for module in model.modules():
            self._visit(type(module))
            for name, item in vars(module).items():
                for each in item.values() if name in CAPTURED_HOOKS else (item,):
                    if callable(each) and not isinstance(each, nn.Module):
                        self._visit(each)
        for name in {node.op.name() for node in nodes if node.is_custom}:
            self._watch(functools.partial(_definition, name))
        # A method counts once some code names it, so what only `__init__` or a logger reads may change.
        count = 0
        while count != len(self._seen):
            count = len(self._seen)
            for namespace in list(self._namespaces):
                for name in self._names.intersection(namespace):
                    self._visit(namespace[name])
        self._seen.clear()

    def _visit(self, item: Any) -> None:
        if isinstance(item, VALUES) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            self._read(item)
        elif isinstance(item, (types.MethodType, staticmethod, classmethod)):
            self._visit(item.__func__)
        elif isinstance(item, functools.partial):
            self._visit(item.func)
        elif isinstance(item, property):
            self._visit(item.fget)
        elif isinstance(item, type):
            self._namespaces += [vars(each) for each in item.__mro__ if not is_library(each.__module__)]
        else:
            self._visit(type(item))

    def _read(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._visit(vars(function).get("__wrapped__"))
        if is_library(scope.get("__name__")) or "-packages/" in code.co_filename:
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names |= reads_of(code).names
        for kind, name, steps in reads_of(code).paths:
            if kind == "variable" and name in cells:
                self._watch(functools.partial(followed, cells[name], ("cell_contents", *steps)))
            elif kind == "global" and name in scope and not _is_library_module(scope[name]):
                self._watch(functools.partial(followed, scope, ((name,), *steps)))

    def _watch(self, look: Callable[[], Any]) -> None:
        found = _contents(look())
        if _are_same(found, _contents(look())):  # a property may make a new object each time
            self._watched.append((look, found))
            for each in found:
                self._visit(each)

    def is_current(self) -> bool:
        return all(_are_same(found, _contents(look())) for look, found in self._watched)


def _definition(name: str) -> list[Any]:
    """A custom op's functions, which are others once its cell has run again."""
    if (definition := OPDEFS.get(name)) is None:
        return []
    return [*kernels_of(definition).values(), definition._backward_fn, definition._setup_context_fn]


def _is_library_module(item: Any) -> bool:
    return isinstance(item, types.ModuleType) and is_library(item.__name__)


def _contents(item: Any) -> list[Any]:
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, types.BuiltinMethodType):
        return [item.__self__, item.__name__]
    if type(item) in (list, tuple, dict) and len(item) <= MOST_ITEMS:
        return [type(item), *item, *(item.values() if isinstance(item, dict) else ())]
    return [item]


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(
        was is now or (isinstance(was, VALUES) and type(was) is type(now) and was == now)
        for was, now in zip(old, new, strict=True)
    )
