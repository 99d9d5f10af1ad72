"""Recognize a mixture of experts, and leave its rows in the order of the tokens.

    _, order = sort(ids); y = grouped_mm(x[order // 2], w, cumsum(histc(ids))); y[inverse(order)]
        ->    expert_matmul(x, w, ids)

A model sorts its rows by expert, which ties each row to the whole batch. But all that it does until it sorts them back
treats each row by itself, or sums over them. So each sorted value gets a twin in the original order, made by the same
op. The rule table says which ops those are. Any other op reads the twin, sorted, so no pattern can give a wrong result.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.graph import EXACT, Graph, Node, Op, Value, aten
from shardwise.ir.sizes import is_exactly
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.sharding.rule import Factor, Place
from shardwise.sharding.table import rule_for

_SORTS = (aten.sort.default, aten.sort.stable)
_BY_ROWS = {aten.gather.default: aten.index_select.default, aten.scatter_add.default: aten.index_add.default}
_SAME_NUMBERS = (aten.reshape.default, aten._to_copy.default)


class _Twin(NamedTuple):
    """A sorted value is this one, indexed by `order` along `dim`."""

    value: Value
    dim: int
    order: Value


def recognize_experts(graph: Graph) -> Graph:
    if not any(node.op is expert_matmul for node in graph.nodes):
        return graph
    return rewrite(graph, _Unsorter(graph.numerics == EXACT).step)


def _lookup(node: Node) -> tuple[Value, Value] | None:
    """The table and the indices, if the node picks whole rows."""
    is_index = node.op is aten.index.Tensor and len(node.args[1]) == 1
    is_selection = node.op is aten.index_select.default and node.args[1] == 0
    return (node.operands[0], node.operands[1]) if is_index or is_selection else None


def _scatter(node: Node) -> tuple[Value, Value, Value, bool] | None:
    """The target, the indices, the rows and whether they are added, if the node writes whole rows."""
    if node.op is aten.index_put.default and len(node.args[1]) == 1:
        adds = bool(node.arg("accumulate"))
    elif node.op in (aten.index_copy.default, aten.index_add.default, aten.scatter.src) and node.args[1] == 0:
        adds = node.op is aten.index_add.default
    else:
        return None
    target, indices, rows = node.operands
    is_plain = indices.ndim == 1 and indices.dtype.itemsize > 1 and not node.kwargs
    return (
        (target, indices, rows, adds)
        if is_plain and rows.shape == (*indices.shape, *target.shape[1:])
        else None
    )


class _Unsorter:
    """Exact sums round their terms, so under exact numerics an addition of rows stays one."""

    def __init__(self, is_exact: bool) -> None:
        self.is_exact, self.builder = is_exact, Builder()
        self.twins: dict[Value, _Twin] = {}
        self.orders: dict[Value, Value] = {}  # by the keys that were sorted
        self.inverses: dict[Value, Value] = {}  # the order that each undoes

    def step(self, builder: Builder, node: Node) -> Replacement:
        self.builder = builder
        if node.op in _SORTS and node.result.ndim == 1 and not node.result.dtype.is_floating_point:
            return self.sort(node)
        if node.op is aten.searchsorted.Tensor:
            return self.experts_of_rows(node)
        if node.op in (expert_matmul, expert_outer) and self.twins.keys().isdisjoint(node.operands):
            return self.simplified(node)
        node = self.with_flat_indices(node)
        return self.reordered(node) or self.by_rows(node)

    def with_flat_indices(self, node: Node) -> Node:
        """A `gather` or `scatter_add` of whole rows as `index_select` or `index_add`."""
        if node.op in _BY_ROWS and node.args[1] == 0 and (twin := self.twins.get(node.args[2])):
            flat, shape = self.source(twin.value, aten.expand.default, aten.reshape.default), twin.value.shape
            spread = self.made_by(twin.value, aten.expand.default)
            is_whole = shape[1:] == node.args[0].shape[1:] and all(
                own.shape == shape for own in node.operands[1:]
            )
            if spread and is_whole and twin.dim == 0 and flat.shape == shape[:1] == spread.args[0].shape[:1]:
                args = node.args[0], 0, self.sorted(flat, 0, twin.order), *node.operands[2:]
                return replace(node, op=_BY_ROWS[node.op], args=args, kwargs={})
        return node

    def made_by(self, value: Value, *ops: Op) -> Node | None:
        node = self.builder.producers.get(value)
        return node if node and node.op in ops else None

    def source(self, value: Value, *ops: Op) -> Value:
        while node := self.made_by(value, *ops):
            value = node.operands[0]
        return value

    def positions(self, order: Value) -> Value:
        return self.builder.emit(aten.arange.default, order.shape, torch.int64, order.shape[0])

    def sorted(self, value: Value, dim: int, order: Value) -> Value:
        result = self.builder.emit(aten.index_select.default, value.shape, value.dtype, value, dim, order)
        self.twins[result] = _Twin(value, dim, order)
        return result

    def sort(self, node: Node) -> Replacement:
        (keys,), (values, order) = node.operands, self.builder.add(node)
        if keys in self.orders.values() and not node.arg("descending"):
            self.inverses[order] = keys
        elif not node.arg("descending"):
            self.orders[keys] = order
            self.twins |= {values: _Twin(keys, 0, order), order: _Twin(self.positions(order), 0, order)}
        return values, order

    def experts_of_rows(self, node: Node) -> Value | None:
        """Capture looks each row up among the ends of the groups. If those count sorted ids, the ids are the answer."""
        ends, rows = node.operands[:2]
        total = self.made_by(self.source(ends, aten._to_copy.default), aten.cumsum.default)
        counts = total and self.made_by(
            self.source(total.operands[0], aten._to_copy.default), aten.histc.default
        )
        if not (counts and node.arg("right") and len(node.operands) == 2 and self.stride_of(rows) == 1):
            return None
        ids, bins = self.source(counts.operands[0], *_SAME_NUMBERS), counts.arg("bins")
        ids = self.twins[ids].value if ids in self.twins else ids
        keys = next(
            (
                keys
                for keys in self.orders
                if self.source(keys, *_SAME_NUMBERS) is self.source(ids, *_SAME_NUMBERS)
            ),
            None,
        )
        if keys is None or keys.shape != rows.shape or counts.operands[0].dtype.itemsize < 4:
            return None
        if counts.arg("min") != 0 or counts.arg("max") not in (
            bins - 1,
            bins - (not self.is_below(keys, bins)),
        ):
            return None
        return self.sorted(self.builder.cast(keys, node.result.dtype), 0, self.orders[keys])

    def is_below(self, ids: Value, count: int) -> bool:
        """Whether these are surely indices into `count` things."""
        choice = self.builder.producers.get(
            ids := self.source(ids, aten.reshape.default, aten.expand.default)
        )
        if choice and choice.op is aten.topk.default and ids is choice.results[1]:
            return choice.operands[0].shape[choice.arg("dim")] <= count
        return False

    def stride_of(self, indices: Value) -> int | None:
        """The n of `arange(size) // n`."""
        node = self.builder.producers.get(indices)
        if node and node.op is aten.arange.default and indices.dtype == torch.int64:
            return 1
        divides = node and (node.op is aten.floor_divide.default or node.arg("rounding_mode"))
        if node and divides and type(node.args[1]) is int and self.stride_of(node.args[0]) == 1:
            return node.args[1]
        return None

    def reordered(self, node: Node) -> Value | None:
        """The ops that sort rows back, and their gradients."""
        if (lookup := _lookup(node)) and (twin := self.twins.get(lookup[0])):
            return twin.value if twin.dim == 0 and self.inverses.get(lookup[1]) is twin.order else None
        if not (scatter := _scatter(node)) or scatter[0].shape != scatter[2].shape:
            return None
        target, indices, rows, adds = scatter
        order, twin = self.inverses.get(indices), self.twins.get(rows)
        if order and self.made_by(target, aten.full.default):
            (unsorted,) = self.simplified(
                node.on([target, self.positions(order), rows], [Value.like(target)])
            )
            return self.sorted(unsorted, 0, order)
        if indices in self.orders.values() and not adds:
            if twin and twin.dim == 0 and twin.order is indices:
                return twin.value
            if self.stride_of(rows) == 1:
                self.inverses[inverse := self.builder.add(node)[0]] = indices
                return inverse
        return None

    def by_rows(self, node: Node) -> list[Value] | None:
        """The same op on the twins, if it treats each row by itself or sums over the rows."""
        twins = [self.twins.get(operand) for operand in node.operands]
        orders = {twin.order for twin in twins if twin}
        if len(orders) != 1 or node.is_custom or (node.op is aten.embedding.default and twins[0]):
            return None
        order, count = orders.pop(), len(twins)
        places = [twin and Place(twin.dim) for twin in twins]
        factors = rule_for(node).factors
        if node.op is aten.index_add.default and node.args[1] == 0:
            factors += (Factor(node.args[2].numel, (None, Place(0), Place(0), None)),)
        for factor in factors:
            is_rows = factor.size == order.shape[0] and all(
                place == own or (own is None and self.made_by(operand, aten.full.default))
                for operand, place, own in zip(node.operands, factor.places, places, strict=False)
            )
            if is_rows and all(place is None or is_exactly(place.outer, 1) for place in factor.places):
                operands = [
                    twin.value if twin else own for twin, own in zip(twins, node.operands, strict=True)
                ]
                made = self.simplified(node.on(operands, list(map(Value.like, node.results))))
                pairs = zip(made, factor.places[count:], strict=True)
                return [self.sorted(value, place.dim, order) if place else value for value, place in pairs]
        return None

    def simplified(self, node: Node) -> tuple[Value, ...]:
        """What is left of an op once its indices are in order."""
        builder, result = self.builder, node.result
        if (lookup := _lookup(node)) and (stride := self.stride_of(lookup[1])):
            count, *rest = lookup[0].shape
            if count * stride == result.shape[0]:
                repeated = builder.expand(
                    builder.reshape(lookup[0], (count, 1, *rest)), (count, stride, *rest)
                )
                return (builder.reshape(repeated, result.shape),)
        if (scatter := _scatter(node)) and (stride := self.stride_of(scatter[1])):
            (target, _, rows, adds), (count, *rest) = scatter, result.shape
            if count * stride == rows.shape[0] and (not self.is_exact if adds else stride == 1):
                if stride > 1:
                    rows = builder.reshape(rows, (count, stride, *rest))
                    rows = builder.emit(aten.sum.dim_IntList, result.shape, result.dtype, rows, (1,))
                fill = self.made_by(target, aten.full.default)
                if not adds or (fill and is_exactly(fill.args[1], 0)):
                    return (rows,)
                return (builder.emit(aten.add.Tensor, result.shape, result.dtype, target, rows),)
        if node.op is aten.masked_fill.Scalar and result.shape == node.args[0].shape:
            beyond = self.made_by(self.source(node.args[1], aten.reshape.default), aten.ge.Scalar)
            if beyond and self.is_below(*beyond.args):  # `transformers` masks the experts of other ranks
                return (node.args[0],)
        if node.op in (expert_matmul, expert_outer):
            left, right, *others = node.operands
            node = node.on([self.unrepeated(left), self.unrepeated(right), *others])
        return builder.add(node)

    def unrepeated(self, rows: Value) -> Value:
        """One row for each token, if all its choices have the same."""
        repeated = self.made_by(self.source(rows, aten.reshape.default), aten.expand.default)
        if not (repeated and rows.ndim == 2 and repeated.result.ndim == 3):
            return rows
        count, _, width = repeated.result.shape
        is_by_token = repeated.args[0].shape == (count, 1, width) and width == rows.shape[1]
        return self.builder.reshape(repeated.args[0], (count, width)) if is_by_token else rows
