"""A module tree's tensors, a stand-in for the tree to trace, and a watch on the tree for changes."""

import copy
import types
from collections.abc import Callable, Iterator
from itertools import chain
from operator import eq, is_
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.capture.structure import require_dense


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, without those of children."""
    for name, item in chain(module._parameters.items(), module._buffers.items(), vars(module).items()):
        if isinstance(item, Tensor):
            yield name, item


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor of the model once, under the first of its names."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in model.named_modules():
        for name, tensor in own_tensors(module):
            require_dense(tensor)
            found.setdefault(id(tensor), (f"{path}.{name}".lstrip("."), tensor))
    return dict(found.values())


def stand_in(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of the module tree with converted tensors, so that `forward` cannot change the user's model."""
    copies = {id(module): object.__new__(type(module)) for module in model.modules()}

    def copied(item: Any) -> Any:
        if isinstance(item, Tensor):
            return convert(item)
        if isinstance(item, types.MethodType) and id(item.__self__) in copies:
            return types.MethodType(item.__func__, copies[id(item.__self__)])
        if type(item) in (list, tuple, set):
            return type(item)(map(copied, item))
        if isinstance(item, dict) and type(item).__module__ in ("builtins", "collections"):
            twin = copy.copy(item)
            dict.update(twin, {key: copied(part) for key, part in item.items()})
            return twin
        return copies.get(id(item), item)

    for module in model.modules():
        attributes = {
            name: copied(item) for name, item in vars(module).items() if name != "_compiled_call_impl"
        }
        vars(copies[id(module)]).update(attributes)
    return copies[id(model)]


def revision(tensor: Tensor) -> tuple[int, ...]:
    """Changes when the tensor is written to or given other memory; a write through `.data` goes unseen."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


class Attributes:
    """What the modules' attributes referred to at one moment: modes, scalars, children, tensors and hooks."""

    def __init__(self, model: nn.Module) -> None:
        containers: dict[int, Any] = {}
        for module in model.modules():
            attributes = vars(module)
            containers[id(attributes)] = attributes.values()
            for name, item in attributes.items():
                if name.startswith("_") and "hook" in name and not name.startswith("_forward"):
                    continue
                if isinstance(item, (dict, list)):
                    containers[id(item)] = item.values() if isinstance(item, dict) else item
                elif hasattr(item, "__dict__") and not callable(item) and not isinstance(item, torch.Tensor):
                    containers[id(item)] = vars(item).values()  # a configuration
        self._containers = list(filter(None, containers.values()))
        self._empty = [each for each in containers.values() if not each]  # most are, and these check faster
        self._items = list(chain.from_iterable(self._containers))
        self._identities = tuple(map(id, self._items))
        self._hash = hash(self._identities)

    def are_current(self) -> bool:
        items = list(chain.from_iterable(self._containers))
        return len(items) == len(self._items) and all(map(is_, items, self._items)) and not any(self._empty)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attributes) and self._identities == other._identities


class Snapshot:
    """A model at one moment. A capture serves all snapshots of an equal `key`."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = named_tensors(model)
        self.revisions = {name: revision(tensor) for name, tensor in self.tensors.items()}
        self._attributes = Attributes(model)
        kinds = [(name, tuple(each.shape), each.dtype) for name, each in self.tensors.items()]
        self.key = self._attributes, repr(kinds)
        places = (tensor.device for tensor in self.tensors.values() if not tensor.is_meta)
        self.place = next(places, torch.device("cpu"))

    def is_current(self) -> bool:
        return self._attributes.are_current() and all(
            map(eq, map(revision, self.tensors.values()), self.revisions.values())
        )
