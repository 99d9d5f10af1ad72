"""Divide a graph's batch in time.

The batch is followed through the graph as under `dp`. What needs the whole batch's data, such as the count of
labels, is computed first, on the host. What needs sums over all micro-batches runs with the last of them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardwise.ir.accumulate import add_to, summing_type
from shardwise.ir.builder import Builder, prune
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import EXACT, STATE, SUM, Graph, Node, Value, ancestors, aten
from shardwise.ir.sizes import Size, Sizes, assume, gcd, is_exactly, typical
from shardwise.ir.work import flops
from shardwise.lowering.local_ops import on_shards
from shardwise.lowering.program import Microbatch, Window
from shardwise.planner.constraints import batch_size, follow_batch
from shardwise.planner.units import units_of
from shardwise.sharding.layout import PARTIAL, PARTIAL_MAX, REPLICATED, AxisLayout, Split
from shardwise.sharding.rule import OpStrategy
from shardwise.sharding.shards import Shard, shard_of, take, view_of
from shardwise.sharding.table import rule_for

Feed = tuple[Value, AxisLayout]
ROWS = f"{STATE}rows."  # starts the names of the state inputs in which micro-batches put their rows together
CALL_SUM = f"{SUM}call."  # starts the names of the sums of a call that does not train
# If more of the work would wait for the last micro-batch, the batch stays whole.
MOST_LATE_WORK = 0.2
# In exact mode the weight gradients, this fraction of the work, wait too: their fixed-point scales span the batch.
WEIGHT_GRADIENTS = 0.35


@dataclass(frozen=True)
class Microbatches:
    """`earlier` is the graph of all micro-batches but the last. The arguments of both graphs are shards of `feeds`,
    which `prologue` computes from the whole batch."""

    count: int
    earlier: Graph
    last: Graph
    prologue: Graph
    feeds: tuple[Feed, ...]
    runs: tuple[Microbatch, ...]

    def arguments(self, tensors: Sequence[Tensor], sizes: Sizes = ()) -> list[Tensor]:
        """Turn the arguments of the whole graph into those of all micro-batches, one after the other."""
        torch_device = next((tensor.device for tensor in tensors if tensor.ndim), torch.device("cpu"))
        given = {**dict(zip(self.prologue.arguments, tensors, strict=True)), **self.prologue.constants}
        known = {value: tensor.to(torch_device) for value, tensor in given.items()}
        evaluate((node.on_device(torch_device) for node in self.prologue.nodes), known, sizes)
        shards = [
            (known[value], shard_of(value.shape, (layout,), (index,)).resolved(sizes))
            for index in range(self.count)
            for value, layout in self.feeds
        ]
        return [_part(whole, shard) for whole, shard in shards]


def _part(whole: Tensor, shard: Shard) -> Tensor:
    view = view_of(whole, shard)
    return take(whole, shard, whole.new_empty(shard.shape)) if view is None else view


def _room_for(size: int) -> int:
    """A buffer has one size in all calls, which for a symbol is a power of two."""
    room = 1 << (2 * typical(size) - 1).bit_length() if type(size) is Size else size
    assume(size <= room)
    return room


class _Indivisible(Exception):
    pass


def in_microbatches(graph: Graph, most: int, multiple: int) -> Microbatches | None:
    """At most `most` micro-batches, of a multiple of `multiple` rows except the last; None if there can be but one."""
    rows = batch_size(graph.arguments)
    count = math.ceil(typical(rows) / (math.ceil(typical(rows) / most / multiple) * multiple))
    if count == 1:
        return None
    size = (rows + most * multiple - 1) // (most * multiple) * multiple
    assume(size * (count - 1) < rows <= size * count)
    unit = gcd(size, rows)
    split = Split(0, 1, tuple(cut // unit for cut in (*(size * index for index in range(count)), rows)))
    try:
        loop = _Loop(graph, split)
        pieces = [_MicrobatchGraph(loop, index, index == count - 1) for index in (0, count - 1)]
    except _Indivisible:
        return None
    used = {feed for piece in pieces for feed in piece.used_feeds()}
    feeds = sorted(filter(used.__contains__, loop.feeds), key=lambda feed: feed[0] not in graph.arguments)
    earlier, last = (
        replace(piece.graph, arguments=tuple(piece.fed(*feed) for feed in feeds)) for piece in pieces
    )
    nodes = ancestors([*graph.nodes, *loop.ranges.values()], [value for value, _ in feeds])
    prologue = Graph(graph.arguments, {}, graph.constants, tuple(nodes), ())
    runs = (
        Microbatch(int(at == count - 1), at * len(feeds), loop.windows(at, at == count - 1))
        for at in range(count)
    )
    return Microbatches(count, earlier, last, prologue, tuple(feeds), tuple(runs))


class _Loop:
    """How each node is divided in time, and which of them must wait for all micro-batches."""

    def __init__(self, graph: Graph, split: Split) -> None:
        rows = batch_size(graph.arguments)
        inputs: dict[Value, AxisLayout] = {
            value: split for value in graph.arguments if value.shape[:1] == (rows,)
        }
        options = follow_batch(units_of(graph), inputs, split.fractions)[len(graph.inputs) :]
        self.graph, self.layouts = graph, dict.fromkeys(graph.inputs, REPLICATED) | inputs
        self.options: dict[Node, OpStrategy] = {}  # of the nodes that need not wait
        self.data, self.late = {*graph.arguments, *graph.constants}, set[Value]()
        self.totals = set[Value]()  # the values that are needed for the whole batch
        late_work = 0
        self.feeds: dict[Feed, None] = {}
        self.ranges: dict[Value, Node] = {}
        for node, option in zip(graph.nodes, options, strict=False):
            pairs = zip(node.operands, option.operands, strict=True)
            if PARTIAL_MAX in option.results or any(self.must_wait(node, *pair) for pair in pairs):
                late_work += flops(node) * option.divides
                self.late.update(node.results)
                self.totals.update(node.operands)
                option = rule_for(node).whole()
            else:
                self.options[node] = option
            self.layouts.update(zip(node.results, option.results, strict=True))
            if self.data.issuperset(node.operands) and not node.is_custom:
                self.data.update(node.results)
        divides = any(option.divides for option in self.options.values())
        most = MOST_LATE_WORK + WEIGHT_GRADIENTS * (graph.numerics == EXACT and graph.gradients is not None)
        if not divides or late_work > most * sum(map(flops, graph.nodes)):
            raise _Indivisible
        # Each micro-batch delivers its own rows of these outputs.
        self.direct = {
            value: layout
            for value in graph.outputs
            if isinstance(layout := self.layouts[value], Split)
            and layout.outer == 1
            and value not in self.data
        }
        indirect = tuple(value for value in graph.outputs if value not in self.direct)
        self.totals.update(replace(graph, outputs=indirect).results)

    def must_wait(self, node: Node, value: Value, wanted: AxisLayout) -> bool:
        """A sum over the micro-batches, such as a tied weight's gradient, goes to another stage only once."""
        have, made = self.layouts[value], self.graph.producers.get(value)
        if have == PARTIAL and made and made.stage != node.stage:
            return True
        return value in self.late or (value not in self.data and have not in (wanted, REPLICATED))

    def windows(self, index: int, is_last: bool) -> tuple[Window, ...]:
        windows = []
        for position, value in enumerate(self.graph.outputs):
            if split := self.direct.get(value):
                start, stop = (cut * value.shape[split.dim] // split.extent for cut in split.part(index))
                windows.append(Window(position, (split.dim, start, stop - start)))
            elif is_last:
                windows.append(Window(position))
        return (*windows, Window(len(self.graph.outputs)))  # a step's last output is the norm


class _MicrobatchGraph:
    """Builds the graph of one micro-batch."""

    def __init__(self, loop: _Loop, index: int, is_last: bool) -> None:
        graph, self.builder = loop.graph, Builder()
        self.loop, self.index, self.is_last = loop, index, is_last
        shared = (*graph.state_inputs.values(), *graph.constants)
        self.versions: dict[Feed, Value] = {(value, REPLICATED): value for value in shared}
        self.arguments: dict[Feed, Value] = {}
        self.state_inputs = dict(graph.state_inputs)
        self.updates, self.names = dict[str, Value](), Counter[str]()
        for node in graph.nodes:
            if node in loop.options or is_last:
                self.compute(node, loop.options.get(node) or rule_for(node).whole())
                for result in node.results:
                    if result in loop.totals and result not in loop.data:
                        self.gather(result)
        self.builder.stage = None
        delivered = (value for value in graph.outputs if is_last or value in loop.direct)
        outputs = tuple(self.fetch(value, loop.direct.get(value, REPLICATED)) for value in delivered)
        whole = Graph((), {}, {}, (), (), numerics=graph.numerics, offloaded=graph.offloaded)
        if is_last:
            whole = replace(graph, outputs=()).with_results(lambda value: self.fetch(value, REPLICATED))
        if self.builder.constants:
            raise _Indivisible  # they say which rows this micro-batch has, so no other could share its graph
        whole = replace(whole, state_inputs=self.state_inputs, updates={**whole.updates, **self.updates})
        nodes = tuple(self.builder.nodes)
        self.graph = prune(replace(whole, constants=graph.constants, nodes=nodes, outputs=outputs))

    def compute(self, node: Node, option: OpStrategy) -> None:
        operands = list(map(self.fetch, node.operands, option.operands))
        pairs = zip((*node.operands, *node.results), (*option.operands, *option.results), strict=True)
        shards = [shard_of(value.shape, (layout,), (self.index,)) for value, layout in pairs]
        results = on_shards(self.builder, node, operands, shards)
        self.versions.update(zip(zip(node.results, option.results, strict=True), results, strict=True))

    def fetch(self, value: Value, wanted: AxisLayout) -> Value:
        if (value, wanted) in self.versions:
            return self.versions[value, wanted]
        if wanted == PARTIAL:
            self.builder.stage = None
            return self.fetch(value, REPLICATED) if self.is_last else self.builder.full(value, 0)
        node = self.loop.graph.producers.get(value)
        if node and self.loop.layouts[value] == REPLICATED:
            rule = rule_for(node)
            if option := rule.following(rule.operand_count + node.results.index(value), wanted):
                self.compute(node, option)
                return self.versions[value, wanted]
        if value not in self.loop.data:
            raise _Indivisible
        return self.fed(value, wanted)

    def fed(self, value: Value, layout: AxisLayout) -> Value:
        self.loop.feeds[value, layout] = None
        shape = shard_of(value.shape, (layout,), (self.index,)).shape
        return self.arguments.setdefault((value, layout), Value(shape, value.dtype))

    def used_feeds(self) -> list[Feed]:
        used = {*self.graph.results, *(operand for node in self.graph.nodes for operand in node.operands)}
        return [feed for feed, value in self.arguments.items() if value in used]

    def gather(self, value: Value) -> None:
        """Add this micro-batch's part to a state input. After the last one, that has the whole value."""
        layout, builder = self.loop.layouts[value], self.builder
        if layout == REPLICATED:
            return
        part = self.versions[value, layout]
        if isinstance(layout, Split):
            name, kept = self.state_input(ROWS, Value.like(value))
            part = self.padded(
                part, [size if dim == layout.dim else kept.shape[dim] for dim, size in enumerate(part.shape)]
            )
            size = value.shape[layout.dim]
            arange = Node(aten.arange.default, (size,), {}, (Value((size,), torch.int64),))
            numbers = self.loop.ranges.setdefault(value, arange)
            positions = self.fed(numbers.result, replace(layout, dim=0))
            total = builder.emit(
                aten.index_copy.default, kept.shape, value.dtype, kept, layout.dim, positions, part
            )
        elif layout == PARTIAL:
            prefix = CALL_SUM if self.loop.graph.gradients is None else SUM
            name, kept = self.state_input(prefix, Value(value.shape, summing_type(value.dtype)))
            total = add_to(builder, kept, self.padded(part, kept.shape))
        else:
            raise _Indivisible
        whole = total
        for dim, size in enumerate(value.shape):
            whole = builder.slice(whole, dim, 0, size)
        self.versions[value, REPLICATED], builder.stage = builder.cast(whole, value.dtype), None
        self.updates[name] = builder.full(kept, 0) if self.is_last else total

    def padded(self, part: Value, shape: Sequence[int]) -> Value:
        gaps = [room - size for room, size in zip(shape, part.shape, strict=True)]
        if all(is_exactly(gap, 0) for gap in gaps):
            return part
        amounts = tuple(amount for gap in reversed(gaps) for amount in (0, gap))
        return self.builder.emit(aten.constant_pad_nd.default, shape, part.dtype, part, amounts)

    def state_input(self, prefix: str, value: Value) -> tuple[str, Value]:
        """Graphs for other batch shapes find the same names for their gradients, and so share the memory."""
        value = Value(tuple(map(_room_for, value.shape)), value.dtype)
        kind = f"{prefix}{value.dtype}{list(value.shape)}"
        self.names[kind] += 1
        self.state_inputs[name := f"{kind}.{self.names[kind]}"] = value
        return name, value
