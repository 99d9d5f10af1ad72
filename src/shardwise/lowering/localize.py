"""Write one device's computation, from the steps that all devices of its stage share."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from shardwise.ir.builder import Builder, run_passes
from shardwise.ir.graph import Node, Shape, Value
from shardwise.ir.work import FLOPS
from shardwise.lowering.buckets import Bucket, kind_of
from shardwise.lowering.hierarchical import Stops, in_phases, is_hierarchical
from shardwise.lowering.local_ops import on_shards
from shardwise.lowering.narrowing import narrowed
from shardwise.lowering.overlap import Begin, End, overlap_transfers
from shardwise.lowering.program import (
    Argument,
    Computation,
    DeviceContext,
    DevicePass,
    Instruction,
    Move,
    Optimize,
    Output,
    Start,
    Store,
    Transfer,
    Wait,
    count_readers,
    reads,
    writes,
)
from shardwise.lowering.steps import Receive, Reshard, Send, Step, Steps
from shardwise.sharding.layout import PARTIAL, PARTIAL_MAX, REPLICATED, Layout, Mesh
from shardwise.sharding.shards import Shard, overlap, shard_of


def localize(lowered: Steps, devices: Iterable[int], passes: Sequence[DevicePass]) -> list[Computation]:
    """`devices` are counted from the first of the stage."""
    order = overlap_transfers(lowered)
    return [_Device(lowered, device).computation(order, passes) for device in devices]


class _Device:
    def __init__(self, lowered: Steps, device: int) -> None:
        self.lowered, self.device = lowered, device
        self.coordinates = lowered.mesh.coordinates[device]
        self.builder, self.shards = Builder(), dict[Value, Shard]()
        self.local: dict[Value, Value] = {value: self.new_value(value) for value in lowered.graph.inputs}
        self.transfers: dict[int, tuple[Transfer, Bucket | None]] = {}
        self.first, axes = lowered.stage * lowered.mesh.size, range(len(lowered.mesh.axes))
        self.groups = [tuple(self.first + peer for peer in lowered.mesh.group(device, axis)) for axis in axes]
        # All devices of a stage have the same stops, so one group's need counts for its whole axis.
        everyone = range(lowered.mesh.size if lowered.islands else 0)
        islands = lowered.islands[self.first :]
        self.has_phases = [
            any(is_hierarchical(lowered.mesh.group(member, axis), islands) for member in everyone)
            for axis in axes
        ]
        self.phases: dict[int, tuple[Stops, Stops]] = {}

    def stops(self, begin: Begin) -> tuple[Stops, Stops]:
        """The stops that start and end the transfer. An all-to-all needs no phases: each byte has one receiver."""
        transfer, _ = self.transfers[begin.number]
        if not self.has_phases[begin.reshards[0].axis] or transfer.kind == "all_to_all":
            return [Start(transfer)], [Wait(transfer)]
        if begin.number not in self.phases:
            self.phases[begin.number] = in_phases(transfer, self.first + self.device, self.lowered.islands)
        return self.phases[begin.number]

    def shard(self, value: Value) -> Shard:
        if value not in self.shards:
            self.shards[value] = shard_of(value.shape, self.lowered.layouts[value], self.coordinates)
        return self.shards[value]

    def new_value(self, value: Value) -> Value:
        return Value(self.shard(value).shape, value.dtype)

    def computation(self, order: list[Step | Begin | End], passes: Sequence[DevicePass]) -> Computation:
        graph, instructions = self.lowered.graph, list[Instruction]()
        for step in order:
            emitted = len(self.builder.nodes)
            if isinstance(step, Node):
                shards = [self.shard(value) for value in (*step.operands, *step.results)]
                made = on_shards(self.builder, step, self.held(step.operands), shards)
                self.local.update(zip(step.results, made, strict=True))
            elif isinstance(step, Reshard):
                self.reshard(step)
            elif isinstance(step, Store):
                instructions.append(Store(*self.held(step)))
            elif isinstance(step, Optimize):
                self.local |= {value: self.new_value(value) for value in step.results}
                weights, gradients, new = map(self.held, (step.weights, step.gradients, step.results))
                instructions.append(Optimize(step.names, weights, gradients, self.local[step.norm], new))
            elif isinstance(step, Begin):
                self.transfers[step.number] = self.transfer(step)
            elif isinstance(step, (Send, Receive)):
                instructions.append(self.between_stages(step))
            else:
                transfer, bucket = self.transfers[step.begin.number]
                instructions += self.stops(step.begin)[1]
                made = bucket.unpack(self.builder) if bucket else [transfer.result]
                self.local.update(zip((reshard.result for reshard in step.begin.reshards), made, strict=True))
            instructions += self.builder.nodes[emitted:]
            if isinstance(step, Begin):
                instructions += self.stops(step)[0]
        outputs = tuple(
            Output(position, self.local[value], self.delivered(value))
            for position, value in self.lowered.outputs.items()
        )
        context = DeviceContext(
            {output.value for output in outputs},
            graph.numerics,
            self.replicated(order),
            self.lowered.on_gpus,
            graph.gradients is not None,
            {self.local[value] for name, value in graph.state_inputs.items() if name in graph.offloaded},
        )
        optimized = tuple(run_passes(passes, instructions, context))
        live = count_readers(optimized, context.outputs)
        constants = {self.local[value]: tensor for value, tensor in graph.constants.items()}
        constants |= self.builder.constants
        return Computation(
            device=self.first + self.device,
            arguments=tuple(
                Argument(position, self.local[value], self.shard(value))
                for position, value in enumerate(graph.arguments)
                if self.local[value] in live
            ),
            state_inputs={name: self.local[value] for name, value in graph.state_inputs.items()},
            constants={value: tensor for value, tensor in constants.items() if value in live},
            instructions=optimized,
            outputs=outputs,
            numerics=graph.numerics,
            offloaded=graph.offloaded,
        )

    def replicated(self, order: Sequence[Step | Begin | End]) -> set[Value]:
        """The operands of the matmuls that have replicas."""
        axes = [at for at, axis in enumerate(self.lowered.mesh.axes) if axis.size > 1]
        matmuls = (step for step in order if isinstance(step, Node) and step.op in FLOPS)
        return {
            value
            for step in matmuls
            if any(self.lowered.layouts[step.result][at] == REPLICATED for at in axes)
            for value in self.held(step.operands)
        }

    def between_stages(self, step: Send | Receive) -> Start | Wait:
        here, peer = self.first + self.device, step.stage * self.lowered.mesh.size + self.device
        if isinstance(step, Receive):
            self.local[step.result] = self.new_value(step.result)
        value = self.local[step.source if isinstance(step, Send) else step.result]
        pieces = overlap(shard_of(value.shape), shard_of(value.shape))
        moves = (Move(peer, value.shape, pieces),) if pieces else ()
        if isinstance(step, Send):
            return Start(Transfer(step.number, "send", (here, peer), value, value, False, moves, ()))
        return Wait(Transfer(step.number, "send", (peer, here), value, value, False, (), moves))

    def held(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self.local[value] for value in values)

    def reshard(self, step: Reshard) -> None:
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
        step, mesh, bucket = begin.reshards[0], self.lowered.mesh, None
        before, after = self.lowered.layouts[step.source], self.lowered.layouts[step.result]
        if len(begin.reshards) == 1:
            source, result = self.local[step.source], self.new_value(step.result)
            moves = _moves(step.source.shape, before, after, mesh, self.device, step.axis, self.first)
        else:
            bucket = Bucket(self.lowered, begin.reshards, self.device)
            source = bucket.pack(self.builder, self.held(reshard.source for reshard in begin.reshards))
            result, moves = bucket.result, bucket.moves(self.first)
        group = self.groups[step.axis]
        kind, sums = kind_of(self.lowered, step), before[step.axis] == PARTIAL
        routing = step.routing and step.routing._replace(ids=self.local[step.routing.ids])
        return Transfer(begin.number, kind, group, source, result, sums, *moves, routing), bucket

    def delivered(self, value: Value) -> tuple:
        """The pieces of an output that this device returns. Of several replicas, only the first returns any."""
        layout = self.lowered.layouts[value]
        if any(index and entry == REPLICATED for entry, index in zip(layout, self.coordinates, strict=True)):
            return ()
        return overlap(self.shard(value), shard_of(value.shape))


@lru_cache(maxsize=4096)
def _moves(
    shape: Shape, before: Layout, after: Layout, mesh: Mesh, device: int, axis: int, first: int
) -> tuple[tuple[Move, ...], tuple[Move, ...]]:
    """What a device sends and what it receives: of each sender's shard, only what the receiver's new one has."""

    def move(peer: int, sender: int, receiver: int) -> Move:
        source = shard_of(shape, before, mesh.coordinates[sender])
        target = shard_of(shape, after, mesh.coordinates[receiver])
        return Move(first + peer, source.shape, overlap(source, target))

    sends = (move(peer, device, peer) for peer in mesh.group(device, axis))
    receives = (move(peer, peer, device) for peer in mesh.group(device, axis))
    return tuple(send for send in sends if send.pieces), tuple(
        receive for receive in receives if receive.pieces
    )


def remove_dead_code(instructions: Sequence[Instruction], context: DeviceContext) -> Sequence[Instruction]:
    """Drop the nodes that have no effect and whose results nothing reads."""
    live, kept = set(context.outputs), []
    for step in reversed(instructions):
        pure = isinstance(step, Node) and step.results and not step.mutates
        if not pure or not live.isdisjoint(writes(step)):
            live.update(reads(step))
            kept.append(step)
    return kept[::-1]
