"""Turn a trace into a graph without mutation, on which no pass has run yet."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.decompose import spliced, trace
from shardwise.capture.lazy import Lazy, Record, Trace
from shardwise.capture.numbers import as_tensor, with_tensors
from shardwise.capture.randomness import drawn
from shardwise.capture.signature import CPU, Signature
from shardwise.capture.substitutes import SUBSTITUTES
from shardwise.ir.graph import Graph, Node, Shape, Value
from shardwise.ir.sizes import symbols_in

Varying = Collection[tuple[int, int]]  # a record's position in its trace, and that of one of its numbers
MOST_EXPANSIONS = 1024  # of one signature


class Outline:
    """A trace in a form that can be compared. Those with equal `key`s differ only in sources, sizes and `numbers`.

    `sources` are in the order of their first use, and `numbers` has those of each record that has any.
    """

    def __init__(self, found: Trace, results: Sequence[Lazy]) -> None:
        places: dict[Any, int] = {record: position for position, record in enumerate(found.records)}
        starts, sources, key = found.sources, dict[Lazy, int](), list[Any]()
        self.numbers = {at: record.numbers for at, record in enumerate(found.records) if record.numbers}
        steps = [*((record.signature.form, record.operands) for record in found.records), (None, results)]
        for form, operands in steps:
            key.append(form)
            for value in operands:
                if value in starts:
                    key.append(~sources.setdefault(value, len(sources)))
                else:
                    key.append(places[value.record or value.recipe] + (value.index << 24))
        self.sources, self.key = list(sources), tuple(key)


class Symbolic(NamedTuple):
    """What stands for a trace's numbers: each source's shape, and by position each record's sizes and numbers."""

    shapes: Mapping[Lazy, Shape]
    sizes: Sequence[tuple[Any, ...]]
    numbers: Mapping[tuple[int, int], Any]


class GraphWriter:
    """`values` has a `Value` for each source. `numbers` are the arguments that stand for `varying` numbers."""

    def __init__(self, found: Trace, varying: Varying = (), symbolic: Symbolic | None = None) -> None:
        self.values: dict[Any, Value] = {
            source: Value(symbolic.shapes[source] if symbolic else source.meta.shape, source.meta.dtype)
            for source in found.sources
        }
        self._expansions: dict[Hashable, Any] = {}  # those with symbols, which no other graph has
        self.nodes: list[Node] = []
        self.constants: dict[Value, Tensor] = {}
        records = found.records
        self.numbers = {
            place: Value.like(as_tensor(records[place[0]].numbers[place[1]])) for place in varying
        }
        for position, record in enumerate(records):
            own = {
                at: self.numbers[position, at]
                for at in range(len(record.numbers))
                if (position, at) in varying
            }
            sizes, numbers = record.signature.sizes, record.numbers
            if symbolic:
                sizes = symbolic.sizes[position]
                numbers = [symbolic.numbers.get((position, at), number) for at, number in enumerate(numbers)]
            results = self._added(record, sizes, numbers, [self[operand] for operand in record.operands], own)
            self.values |= {(record, at): result for at, result in enumerate(results)}

    def __getitem__(self, value: Lazy) -> Value:
        return self.values.get(value) or self.values[value.record or value.recipe, value.index]

    def graph(
        self, arguments: Sequence[Lazy], named: Mapping[str, Lazy], outputs: Sequence[Lazy], numerics: str
    ) -> Graph:
        """A source that is neither an argument nor named must be in `constants` by now."""
        given = (
            *(self.values.setdefault(value, value.meta.value) for value in arguments),
            *self.numbers.values(),
        )
        state_inputs = {
            name: self.values.setdefault(value, value.meta.value) for name, value in named.items()
        }
        results = tuple(self[output] for output in outputs)
        return Graph(given, state_inputs, self.constants, tuple(self.nodes), results, numerics=numerics)

    def _added(
        self,
        record: Record,
        sizes: Sequence[Any],
        numbers: Sequence[Any],
        operands: list[Value],
        varying: Mapping[int, Value],
    ) -> Sequence[Value]:
        own, module = record.signature, record.module or ""
        is_symbolic = symbols_in((sizes, numbers, [operand.shape for operand in operands])) is not None
        signature = own.with_sizes(sizes) if is_symbolic else own
        results = tuple(meta.value for meta in signature.results)
        if not (varying or signature.written or signature.is_random or signature.op in SUBSTITUTES):
            args, kwargs = signature.bind(operands, numbers)
            self.nodes.append(Node(signature.op, args, kwargs, results, module))
            return results
        operands = [*operands, *varying.values()]
        key: Hashable = repr([None if at in varying else number for at, number in enumerate(numbers)])
        expansions, key = (
            (self._expansions, (own.form, repr(sizes), key)) if is_symbolic else (own.expansions, key)
        )
        if key not in expansions:
            if len(expansions) > MOST_EXPANSIONS:
                expansions.clear()
            strides = (
                {0: signature.inputs[0].strides} if signature.op is torch.ops.aten.as_strided.default else {}
            )
            node = Node(signature.op, tuple(operands), {"sizes": tuple(sizes), "numbers": tuple(numbers)}, ())
            expansions[key] = trace(node, partial(_expanded, own, list(varying)), strides)
        expansion = expansions[key]
        nodes, constants, outputs = spliced(expansion, operands, module)
        self.nodes += nodes
        self.constants |= constants
        return outputs


def _expanded(
    signature: Signature,
    varying: Sequence[int],
    *tensors: Tensor,
    sizes: Sequence[Any],
    numbers: Sequence[Any],
) -> Any:
    signature = signature.with_sizes(sizes)
    if varying:
        count = len(tensors) - len(varying)
        return with_tensors(
            signature, tensors[:count], numbers, dict(zip(varying, tensors[count:], strict=True))
        )
    if signature.is_random:
        node = Node(signature.op, *signature.bind(tensors[:-1], numbers), ())
        results = tuple(meta.value for meta in signature.results)
        return drawn(replace(node, results=results), tensors[-1], numbers[-1])
    if (
        signature.written == (0,)
        and torch.Tag.pointwise in signature.op.tags
        and (pure := _pure(signature.op))
    ):
        args, kwargs = signature.bind(tensors, numbers)
        return pure(*args, **kwargs).to(tensors[0].dtype)
    return signature.call(tensors, numbers, CPU)


def _pure(op: Any) -> Any:
    """The form of an in-place op that writes to nothing. Some of the former take no symbols in torch 2.11.

    Overloads are matched by their arguments, since `pow_.Scalar` is `pow.Tensor_Scalar`.
    """

    def types(overload: Any) -> list[str]:
        return [str(argument.type) for argument in torch_compat.schema(overload).arguments]

    name, is_in_place, _ = op.__name__.partition("_.")
    packet = getattr(torch.ops.aten, name, None) if is_in_place else None
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return next((overload for overload in overloads if types(overload) == types(op)), None)
