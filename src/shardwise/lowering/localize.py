"""One device's program, from the steps that all share."""

import math
from collections.abc import Iterable
from functools import lru_cache

from shardwise.graph.builder import Builder
from shardwise.graph.ir import Node, Shape, Value
from shardwise.lowering.local_ops import LOCAL_FORMS, NO_SHARD, narrowed
from shardwise.lowering.program import Instruction, Move, Program, Start, Store, Transfer, Wait, reads, writes
from shardwise.lowering.schedule import Begin, End, schedule
from shardwise.lowering.steps import Convert, Step, Steps
from shardwise.sharding.layout import PARTIAL, REPLICATED, Layout, Mesh
from shardwise.sharding.shards import Shard, overlap, shard_of
from shardwise.sharding.table import rule_for


def localize(lowered: Steps, devices: Iterable[int]) -> list[Program]:
    order, mesh = schedule(lowered), lowered.mesh
    begins = [each for each in order if isinstance(each, Begin)]
    sources = {
        (each.convert.source.shape, lowered.layouts[each.convert.source], each.convert.source.dtype)
        for each in begins
    }
    sizes = [
        math.prod(shard_of(shape, layout, coordinates).shape) * dtype.itemsize
        for shape, layout, dtype in sources
        for coordinates in mesh.coordinates
    ]
    axes = {each.convert.axis for each in begins}
    groups = tuple(sorted({mesh.group(device, axis) for device in range(mesh.size) for axis in axes}))
    slots = max((each.slot + 1 for each in begins), default=0)
    return [
        _Device(lowered, device).program(order, groups, slots, max(sizes, default=0)) for device in devices
    ]


class _Device:
    def __init__(self, lowered: Steps, device: int) -> None:
        self.lowered, self.device = lowered, device
        self.coordinates = lowered.mesh.coordinates[device]
        self.builder = Builder()
        self.local: dict[Value, Value] = {value: self.new_value(value) for value in lowered.graph.inputs}
        self.transfers: dict[Convert, Transfer] = {}

    def shard(self, value: Value) -> Shard:
        return shard_of(value.shape, self.lowered.layouts[value], self.coordinates)

    def new_value(self, value: Value) -> Value:
        return Value(self.shard(value).shape, value.dtype)

    def program(
        self,
        order: list[Step | Begin | End],
        groups: tuple[tuple[int, ...], ...],
        slots: int,
        slot_bytes: int,
    ) -> Program:
        graph, instructions = self.lowered.graph, list[Instruction]()
        for step in order:
            emitted = len(self.builder.nodes)
            if isinstance(step, Node):
                self.compute(step)
            elif isinstance(step, Convert):
                self.convert(step)
            elif isinstance(step, Store):
                instructions.append(Store(self.local[step.resident], self.local[step.value]))
            elif isinstance(step, Begin):
                instructions.append(Start(self.transfer(step)))
            else:
                instructions.append(Wait(self.transfers[step.convert]))
            instructions += self.builder.nodes[emitted:]
        outputs = tuple((self.local[value], self.delivered(value)) for value in self.lowered.outputs)
        return Program(
            device=self.device,
            arguments=tuple((self.local[value], self.shard(value)) for value in graph.arguments),
            residents={name: self.local[value] for name, value in graph.residents.items()},
            constants={self.local[value]: each for value, each in graph.constants.items()}
            | self.builder.constants,
            instructions=_needed(instructions, {value for value, _ in outputs}),
            outputs=outputs,
            groups=groups,
            slots=slots,
            slot_bytes=slot_bytes,
        )

    def compute(self, node: Node) -> None:
        builder = self.builder
        builder.module = node.module
        local = node.on((self.local[value] for value in node.operands), [*map(self.new_value, node.results)])
        if rule_for(node).bias is not None and local.result.numel:
            # This device's part of the bias counts even if it has no terms to add it to.
            local = local.on(each if each.numel else self.one_zero_term(each) for each in local.operands)
        pairs = zip((*node.operands, *node.results), (*local.operands, *local.results), strict=True)
        if any(whole.numel and not part.numel for whole, part in pairs) or (
            node.op in LOCAL_FORMS and not local.result.numel
        ):
            # An empty shard gives an empty result, or adds nothing to a sum.
            new = [builder.full(result, 0) for result in local.results]
        elif form := LOCAL_FORMS.get(node.op):
            made = form(builder, local, node, self.shard(node.operands[0]) if node.operands else NO_SHARD)
            new = [made] if isinstance(made, Value) else list(made or builder.add(local))
        else:
            new = list(builder.add(local))
        self.local.update(zip(node.results, new, strict=True))

    def one_zero_term(self, empty: Value) -> Value:
        return self.builder.full(Value(tuple(size or 1 for size in empty.shape), empty.dtype), 0)

    def convert(self, step: Convert) -> None:
        """A replicated value takes any other layout without a transfer."""
        value = self.local[step.source]
        if self.lowered.layouts[step.result][step.axis] != PARTIAL:
            value = narrowed(self.builder, value, self.shard(step.source), self.shard(step.result))
        elif self.coordinates[step.axis]:
            value = self.builder.full(value, 0)
        self.local[step.result] = value

    def transfer(self, begin: Begin) -> Transfer:
        step, mesh = begin.convert, self.lowered.mesh
        before, after = self.lowered.layouts[step.source], self.lowered.layouts[step.result]
        sums, to_all = before[step.axis] == PARTIAL, after[step.axis] == REPLICATED
        kinds = ("reduce_scatter", "all_reduce") if sums else ("all_to_all", "all_gather")
        self.local[step.result] = self.new_value(step.result)
        self.transfers[step] = Transfer(
            begin.number,
            kinds[to_all],
            mesh.group(self.device, step.axis),
            self.local[step.source],
            self.local[step.result],
            sums,
            *_moves(step.source.shape, before, after, mesh, self.device, step.axis),
            begin.slot,
        )
        return self.transfers[step]

    def delivered(self, value: Value) -> tuple:
        """Of several replicas, the first delivers."""
        layout = self.lowered.layouts[value]
        if any(index and each == REPLICATED for each, index in zip(layout, self.coordinates, strict=True)):
            return ()
        return overlap(self.shard(value), shard_of(value.shape))


@lru_cache(maxsize=4096)
def _moves(
    shape: Shape, before: Layout, after: Layout, mesh: Mesh, device: int, axis: int
) -> tuple[tuple[Move, ...], tuple[Move, ...]]:
    """What a device sends and what it receives: of each sender's shard, only what the receiver's new one has."""

    def move(peer: int, sender: int, receiver: int) -> Move:
        source = shard_of(shape, before, mesh.coordinates[sender])
        return Move(peer, source.shape, overlap(source, shard_of(shape, after, mesh.coordinates[receiver])))

    sends = (move(peer, device, peer) for peer in mesh.group(device, axis))
    receives = (move(peer, peer, device) for peer in mesh.group(device, axis))
    return tuple(each for each in sends if each.pieces), tuple(each for each in receives if each.pieces)


def _needed(instructions: list[Instruction], live: set[Value]) -> tuple[Instruction, ...]:
    kept = []
    for each in reversed(instructions):
        pure = isinstance(each, Node) and each.results and not each.op._schema.is_mutable
        if not pure or not live.isdisjoint(writes(each)):
            live.update(reads(each))
            kept.append(each)
    return tuple(reversed(kept))
