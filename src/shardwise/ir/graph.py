"""Values, nodes and graphs."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import torch

from shardwise.base import torch_compat
from shardwise.ir.sizes import Size, Sizes, Symbols, resolved, symbols_in, typical

Op = Any  # an overload in `torch.ops`, such as `torch.ops.aten.mm.default`
Shape = tuple[int, ...]  # any of them may be a `Size`
aten = torch.ops.aten

NUMERICS = FAST, REPEATABLE, INVARIANT, EXACT = "fast", "repeatable", "invariant", "exact"
IN_FIXED_ORDER = (REPEATABLE, INVARIANT)  # these add floats, in the same order in every run
REWRITTEN = (INVARIANT, EXACT)  # under these, most ops of a forward pass take their exact forms

STATE = "<state>."  # starts the name of each state input that is not the model's own
SUM = f"{STATE}sum."  # starts the names of those that add up gradients; they are zero between steps
PAGED = f"{STATE}paged."  # starts the names of a paged cache's buffers, which any other pass gives back
PADDED = f"{STATE}padded."  # starts those of the state of a padded batch that is being decoded
SLOT = f"{STATE}slot."  # starts the names of those that stand for another buffer in each run, such as an earlier result


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor, without its contents or strides. Two values are equal only if they are one object."""

    shape: Shape
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: "torch.Tensor | Value") -> "Value":
        return cls(tuple(tensor.shape), tensor.dtype)

    def __repr__(self) -> str:
        return _described(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """At the typical sizes."""
        return typical(math.prod(self.shape)) * self.dtype.itemsize

    @property
    def is_symbolic(self) -> bool:
        return Size in map(type, self.shape)

    def resolved(self, sizes: Sizes | None) -> "Value":
        return Value(resolved(self.shape, sizes), self.dtype) if self.is_symbolic else self


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    steps = [1 if type(size) is int and not size else size for size in shape]
    return tuple(math.prod(steps[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=4096)
def _described(shape: Shape, dtype: torch.dtype) -> str:
    return f"Value(shape={shape}, dtype={dtype})"


def _values_in(items: Iterable[Any], found: list[Value]) -> list[Value]:
    for item in items:
        if type(item) is Value:
            found.append(item)
        elif isinstance(item, (tuple, list)):
            _values_in(item, found)
    return found


def _bound(items: Iterable[Any], operands: Iterator[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            next(operands)
            if type(item) is Value
            else _bound(item, operands)
            if isinstance(item, (tuple, list))
            else item
            for item in items
        ]
    )


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to the leaves of an op's arguments. Lists become tuples."""
    if isinstance(item, (tuple, list)):
        return tuple([map_leaves(function, part) for part in item])
    if isinstance(item, dict):
        return {name: map_leaves(function, part) for name, part in item.items()}
    return function(item)


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, (tuple, list, dict)):
        for part in item.values() if isinstance(item, dict) else item:
            yield from leaves(part)
    else:
        yield item


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, torch.Tensor)]


@cache
def _parameters(op: Op) -> dict[str, tuple[int, Any]]:
    return {
        parameter.name: (index, parameter.default_value)
        for index, parameter in enumerate(torch_compat.schema(op).arguments)
    }


@dataclass(frozen=True, eq=False)
class Node:
    """One op. `module` is the path of the module whose `forward` ran it.

    `stage` is the pipeline stage that runs it. An op without one runs wherever its results are needed.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value, ...]
    module: str = ""
    stage: int | None = None

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(_values_in(self.kwargs.values(), _values_in(self.args, [])))

    @cached_property
    def signature(self) -> Hashable:
        """Equal for nodes that do the same thing to tensors of the same shapes and types."""
        # `repr` tells 1 from 1.0 and 0.0 from -0.0, which compare equal.
        arguments = repr((self.args, self.kwargs))
        return self.op, arguments, tuple((result.shape, result.dtype) for result in self.results)

    @cached_property
    def symbols(self) -> Symbols | None:
        shapes = [value.shape for value in (*self.operands, *self.results)]
        return symbols_in((shapes, self.args, tuple(self.kwargs.values())))

    def resolved(self, sizes: Sizes | None) -> "Node":
        if not self.symbols:
            return self
        args, kwargs, results = resolved((self.args, self.kwargs, self.results), sizes)
        return Node(self.op, args, kwargs, results, self.module, self.stage)

    @cached_property
    def _typical(self) -> "Node":
        return self.resolved(None)

    @property
    def typical(self) -> "Node":
        """For pricing. Its values are not the node's own."""
        return self._typical if self.symbols else self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_view(self) -> bool:
        return bool(self.op.is_view)

    @property
    def mutates(self) -> bool:
        return bool(torch_compat.schema(self.op).is_mutable)

    @property
    def is_custom(self) -> bool:
        """Whether the op is a user's, of which nothing may be assumed."""
        return self.op.namespace not in ("aten", "prims", "shardwise")

    @property
    def is_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.op.tags or self.is_custom:
            return False
        # Attention and recurrent kernels carry the tag for their dropout, even when it is off.
        return not (self.arg("dropout_p") == 0 or self.arg("dropout") == 0 or self.arg("train") is False)

    def arg(self, name: str) -> Any:
        """The argument of this name in the op's schema; its default, or None, if it was not given."""
        index, default = _parameters(self.op).get(name, (len(self.args), None))
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def with_args(self, **changes: Any) -> "Node":
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, new in changes.items():
            index = _parameters(self.op)[name][0]
            if index < len(args):
                args[index] = new
            else:
                kwargs[name] = new
        return replace(self, args=tuple(args), kwargs=kwargs)

    def bind(self, operands: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with `operands` standing in for the node's own."""
        remaining = iter(operands)
        args = _bound(self.args, remaining)
        if not self.kwargs:
            return args, {}
        return args, dict(zip(self.kwargs, _bound(self.kwargs.values(), remaining), strict=True))

    def on(self, operands: Iterable[Value], results: Sequence[Value] | None = None) -> "Node":
        """The same op on other values."""
        args, kwargs = self.bind(operands)
        results = self.results if results is None else tuple(results)
        return Node(self.op, args, kwargs, results, self.module, self.stage)

    def on_device(self, device: torch.device) -> "Node":
        """The node with any tensor that it makes from nothing put on `device`."""
        return self.with_args(device=device) if "device" in _parameters(self.op) else self


@dataclass(frozen=True)
class Graph:
    """A straight line of ops that mutate nothing.

    `arguments` arrive with each call. `state_inputs` stay on the devices between calls: weights, buffers and
    the state of decoding. `updates` gives the new contents of the state inputs that a call changes.

    A graph that trains has `gradients`, which the optimizer applies to the state inputs of those names. It may
    have none to apply. Its programs return their norm as one more output.
    """

    arguments: tuple[Value, ...]
    state_inputs: Mapping[str, Value]
    constants: Mapping[Value, torch.Tensor]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[str, Value] = field(default_factory=dict)
    gradients: Mapping[str, Value] | None = None
    numerics: str = FAST
    offloaded: frozenset[str] = frozenset()  # the state inputs that lie in host memory

    @cached_property
    def symbols(self) -> Symbols | None:
        found = (node.symbols for node in self.nodes)
        return symbols_in([value.shape for value in self.inputs]) or next(filter(None, found), None)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.arguments, *self.state_inputs.values(), *self.constants)

    @property
    def results(self) -> tuple[Value, ...]:
        return (*self.outputs, *self.updates.values(), *(self.gradients or {}).values())

    @property
    def decodes(self) -> bool:
        """Whether it keeps the state of generation."""
        return any(name.startswith((PAGED, PADDED)) for name in self.state_inputs)

    @property
    def written(self) -> set[str]:
        """The state inputs that a call changes."""
        return {*self.updates, *(self.gradients or ())}

    def with_results(self, new: Callable[[Value], Value]) -> "Graph":
        return replace(
            self,
            outputs=tuple(map(new, self.outputs)),
            updates={name: new(value) for name, value in self.updates.items()},
            gradients=self.gradients and {name: new(value) for name, value in self.gradients.items()},
        )

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {result: node for node in self.nodes for result in node.results}


def ancestors(nodes: Sequence[Node], wanted: Iterable[Value], *, checks: bool = False) -> list[Node]:
    """The nodes that `wanted` depends on, in order; with `checks`, also those that only assert."""
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.results) or (checks and not node.results):
            live.update(node.operands)
            kept.append(node)
    return kept[::-1]
