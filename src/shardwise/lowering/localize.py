"""One device's program, from the steps that all share."""

import math
from collections.abc import Iterable
from functools import lru_cache

from shardwise.graph.builder import Builder
from shardwise.graph.ir import Node, Shape, Value
from shardwise.lowering.buckets import Bucket, kind_of
from shardwise.lowering.local_ops import narrowed, on_shards
from shardwise.lowering.program import (
    Instruction,
    Move,
    Optimize,
    Program,
    Start,
    Store,
    Transfer,
    Wait,
    reads,
    writes,
)
from shardwise.lowering.schedule import Begin, End, schedule
from shardwise.lowering.sparse_rows import adding_rows
from shardwise.lowering.steps import Convert, Step, Steps
from shardwise.sharding.layout import PARTIAL, PARTIAL_MAX, REPLICATED, Layout, Mesh
from shardwise.sharding.shards import Shard, overlap, shard_of


def localize(lowered: Steps, devices: Iterable[int]) -> list[Program]:
    order, mesh = schedule(lowered), lowered.mesh
    begins = [each for each in order if isinstance(each, Begin)]
    sources = {
        tuple((each.source.shape, lowered.layouts[each.source], each.source.dtype) for each in begin.converts)
        for begin in begins
    }
    sizes = [
        sum(math.prod(shard_of(shape, layout, at).shape) * dtype.itemsize for shape, layout, dtype in bucket)
        for bucket in sources
        for at in mesh.coordinates
    ]
    axes = {each.converts[0].axis for each in begins}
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
        self.transfers: list[tuple[Transfer, Bucket | None]] = []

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
                shards = [self.shard(value) for value in (*step.operands, *step.results)]
                made = on_shards(self.builder, step, self.held(step.operands), shards)
                self.local.update(zip(step.results, made, strict=True))
            elif isinstance(step, Convert):
                self.convert(step)
            elif isinstance(step, Store):
                instructions.append(Store(*self.held(step)))
            elif isinstance(step, Optimize):
                self.local |= {value: self.new_value(value) for value in step.results}
                weights, gradients, new = map(self.held, (step.weights, step.gradients, step.results))
                instructions.append(Optimize(step.names, weights, gradients, self.local[step.norm], new))
            elif isinstance(step, Begin):
                self.transfers.append(self.transfer(step))
            else:
                transfer, bucket = self.transfers[step.begin.number]
                instructions.append(Wait(transfer))
                made = bucket.unpack(self.builder) if bucket else [transfer.result]
                self.local.update(zip((each.result for each in step.begin.converts), made, strict=True))
            instructions += self.builder.nodes[emitted:]
            if isinstance(step, Begin):
                instructions.append(Start(self.transfers[-1][0]))
        outputs = tuple((self.local[value], self.delivered(value)) for value in self.lowered.outputs)
        results = {value for value, _ in outputs}
        return Program(
            device=self.device,
            arguments=tuple((self.local[value], self.shard(value)) for value in graph.arguments),
            residents={name: self.local[value] for name, value in graph.residents.items()},
            constants={self.local[value]: each for value, each in graph.constants.items()}
            | self.builder.constants,
            instructions=_needed(adding_rows(instructions, results), results),
            outputs=outputs,
            groups=groups,
            slots=slots,
            slot_bytes=slot_bytes,
        )

    def held(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self.local[value] for value in values)

    def convert(self, step: Convert) -> None:
        """A replicated value takes any other layout without a transfer."""
        value = self.local[step.source]
        if self.lowered.layouts[step.source][step.axis] == PARTIAL_MAX:
            value = self.builder.reshape(value, (*value.shape, 1))
        elif self.lowered.layouts[step.result][step.axis] != PARTIAL:
            value = narrowed(self.builder, value, self.shard(step.source), self.shard(step.result))
        elif self.coordinates[step.axis]:
            value = self.builder.full(value, 0)
        self.local[step.result] = value

    def transfer(self, begin: Begin) -> tuple[Transfer, Bucket | None]:
        step, mesh, bucket = begin.converts[0], self.lowered.mesh, None
        before, after = self.lowered.layouts[step.source], self.lowered.layouts[step.result]
        if len(begin.converts) == 1:
            source, result = self.local[step.source], self.new_value(step.result)
            moves = _moves(step.source.shape, before, after, mesh, self.device, step.axis)
        else:
            bucket = Bucket(self.lowered, begin.converts, self.device)
            source = bucket.pack(self.builder, self.held(each.source for each in begin.converts))
            result, moves = bucket.result, bucket.moves()
        kind, group = kind_of(self.lowered, step), mesh.group(self.device, step.axis)
        sums = before[step.axis] == PARTIAL
        return Transfer(begin.number, kind, group, source, result, sums, *moves, begin.slot), bucket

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
