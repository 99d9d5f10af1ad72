"""What one device runs: computations, made of nodes on its shards and of transfers, and the order of their blocks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from shardwise.ir.graph import FAST, Node, Shape, Value
from shardwise.ir.sizes import Sizes, resolved
from shardwise.ir.text import Names, format_node
from shardwise.sharding.shards import Piece, Shard, pieces_at, shard_of

# The kind of one phase of a hierarchical collective. It may leave gaps in its result, or sum over part of its group.
HIERARCHICAL = "relay"


@dataclass(frozen=True)
class Move:
    """The pieces that go to or come from `peer`. `shape` is that of the sender's shard."""

    peer: int
    shape: Shape
    pieces: tuple[Piece, ...]

    @cached_property
    def numel(self) -> int:
        return sum(piece.numel for piece in self.pieces)

    def resolved(self, sizes: Sizes | None) -> "Move":
        return _resolved_move(self, sizes)


@lru_cache(maxsize=1024)
def _resolved_move(move: Move, sizes: Sizes | None) -> Move:
    return Move(move.peer, resolved(move.shape, sizes), pieces_at(move.pieces, sizes))


class Routing(NamedTuple):
    """`ids` has the experts of each token. The devices' experts begin and end at the `bounds`.

    A device is expected to need this `share` of the tokens.
    """

    ids: Value
    bounds: tuple[int, ...]
    share: float


@dataclass(frozen=True, eq=False)
class Transfer:
    """One device's part in an exchange within `group`. Its moves include the one from itself to itself.

    What arrives is summed if `sums` is set, and otherwise tiles the result. A `send` goes from the first of two
    devices to the second. The sender's computation only starts it, and the receiver's only waits for it.
    With a `routing`, only the tokens that a device's experts need have to travel.
    """

    number: int
    kind: str
    group: tuple[int, ...]
    source: Value
    result: Value
    sums: bool
    sends: tuple[Move, ...]
    receives: tuple[Move, ...]
    routing: Routing | None = None

    @property
    def is_send(self) -> bool:
        return self.kind == "send"

    def resolved(self, sizes: Sizes | None) -> "Transfer":
        source, result, sends, receives = resolved(
            (self.source, self.result, self.sends, self.receives), sizes
        )
        sends, receives = (tuple(move for move in moves if move.pieces) for moves in (sends, receives))
        routing = self.routing and self.routing._replace(ids=self.routing.ids.resolved(sizes))
        return Transfer(
            self.number, self.kind, self.group, source, result, self.sums, sends, receives, routing
        )

    @property
    def is_regular(self) -> bool:
        """Whether its parts are equal, so that it is one of NCCL's own collectives."""
        if self.kind not in ("all_gather", "reduce_scatter"):
            return self.kind == "all_reduce"
        sizes = {move.peer: move.numel for move in (self.sends if self.sums else self.receives)}
        return len({sizes.get(peer, 0) for peer in self.group}) == 1


class Start(NamedTuple):
    transfer: Transfer


class Wait(NamedTuple):
    transfer: Transfer


class Store(NamedTuple):
    """Overwrite a state input."""

    state_input: Value
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.state_input, self.value

    @property
    def results(self) -> tuple[Value, ...]:
        return ()


class Optimize(NamedTuple):
    """The optimizer's step on these weights, which it may overwrite. `norm` is that of all the gradients.

    The planner prices it and what follows it, but no device runs it: the user's optimizer records its own ops.
    """

    names: tuple[str, ...]
    weights: tuple[Value, ...]
    gradients: tuple[Value, ...]
    norm: Value
    results: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.weights, *self.gradients, self.norm)


Instruction = Node | Start | Wait | Store | Optimize


class DeviceContext(NamedTuple):
    """What a pass over one device's instructions knows beside them."""

    outputs: Collection[Value]
    numerics: str = FAST
    replicated: Collection[Value] = ()  # the operands of the matmuls that other devices run too
    is_gpu: bool = False
    trains: bool = False
    offloaded: Collection[Value] = ()


DevicePass = Callable[[Sequence[Instruction], DeviceContext], Sequence[Instruction]]


class Argument(NamedTuple):
    position: int
    value: Value
    shard: Shard


class Output(NamedTuple):
    """`pieces` are those of the whole result that this device is to deliver. Without a position it stays there."""

    position: int | None
    value: Value
    pieces: tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Computation:
    """One device's part of one graph. Its starts and waits, the stops, cut it into blocks."""

    device: int
    arguments: tuple[Argument, ...]
    state_inputs: Mapping[str, Value]
    constants: Mapping[Value, torch.Tensor]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    numerics: str = FAST
    offloaded: frozenset[str] = frozenset()

    @property
    def on_device(self) -> dict[str, Value]:
        """The state inputs that are not offloaded."""
        return {name: value for name, value in self.state_inputs.items() if name not in self.offloaded}

    @property
    def nodes(self) -> list[Node]:
        return [step for step in self.instructions if isinstance(step, Node)]

    @cached_property
    def stops(self) -> list[Start | Wait]:
        return [step for step in self.instructions if isinstance(step, (Start, Wait))]

    @cached_property
    def transfers(self) -> dict[int, Transfer]:
        return {stop.transfer.number: stop.transfer for stop in self.stops}

    @cached_property
    def blocks(self) -> list[list[Instruction]]:
        """Each block but the first begins with a stop."""
        blocks: list[list[Instruction]] = [[]]
        for step in self.instructions:
            if isinstance(step, (Start, Wait)):
                blocks.append([])
            blocks[-1].append(step)
        return blocks


class Window(NamedTuple):
    """Where a microbatch's output lies in the call's output number `position`: all of it, or (dim, start, length)."""

    position: int
    part: tuple[int, int, int] | None = None

    def of(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return outputs[self.position].narrow(*self.part) if self.part else outputs[self.position]


class Microbatch(NamedTuple):
    """One microbatch's pass through a computation. It takes the call's arguments from `first_argument` on."""

    computation: int
    first_argument: int = 0
    windows: tuple[Window, ...] = ()


COMPUTE, START, WAIT = "compute", "start", "wait"


class Event(NamedTuple):
    """Compute the microbatch's block `number`, or start or wait for its transfer `number`.

    `serial` is a transfer's place in the one order in which all devices start theirs. A transport may keep what
    is sent in the `span` bytes at `offset` in a buffer of the sender's, with a header.
    """

    kind: str
    microbatch: int
    number: int
    serial: int = 0
    offset: int = 0
    span: int = 0


@dataclass(frozen=True)
class Program:
    """`microbatches`, `groups`, `far_pairs` and `buffer_bytes` are equal on all devices.

    `far_pairs` are the groups of the sends between stages that are not neighbours, which are few and mostly small.
    `ending` is the part from the optimizer's step on. `demands` has the bytes that each symbolic transfer of any device
    needs, with its span. A symbolic program is given the `sizes` of a call by `at`. One that `decodes` is
    queued, so it may start on a device while others still run another such program. One that `overlaps_step`
    starts while the optimizer's previous step is still copying offloaded state (`runtime/staging.py`).
    """

    device: int
    computations: tuple[Computation, ...]
    microbatches: tuple[Microbatch, ...]
    order: tuple[Event, ...]
    groups: tuple[tuple[int, ...], ...] = ()
    buffer_bytes: int = 0
    ending: "Program | None" = None
    far_pairs: frozenset[tuple[int, ...]] = frozenset()
    is_symbolic: bool = False
    demands: tuple[tuple[int, int], ...] = ()
    sizes: Sizes = ()
    stretch: int = 1
    decodes: bool = False
    overlaps_step: bool = False

    def at(self, sizes: Sizes) -> "Program":
        """All spans are stretched alike, so that those which lay apart still do."""
        stretch = max((-(-resolved(needed, sizes) // span) for needed, span in self.demands), default=1)
        return replace(self, sizes=sizes, stretch=stretch, buffer_bytes=stretch * self.buffer_bytes)

    @property
    def communicators(self) -> list[tuple[int, ...]]:
        """The groups that get a NCCL communicator of their own. Each takes time to set up, and much memory."""
        return [group for group in self.groups if group not in self.far_pairs]

    @property
    def numerics(self) -> str:
        return self.computations[0].numerics

    @property
    def parts(self) -> "list[Program]":
        return [self, self.ending] if self.ending else [self]

    @property
    def arguments(self) -> list[Argument]:
        """The arguments of all microbatches, with their positions among the call's arguments."""
        return [
            argument._replace(position=microbatch.first_argument + argument.position)
            for microbatch in self.microbatches
            for argument in self.computations[microbatch.computation].arguments
        ]

    @property
    def starts(self) -> list[tuple[Event, Transfer]]:
        starts = [(event, self.transfer(event)) for event in self.order if event.kind == START]
        if not self.sizes:
            return starts
        return [
            (event._replace(offset=event.offset * self.stretch), transfer.resolved(self.sizes))
            for event, transfer in starts
        ]

    def transfer(self, event: Event) -> Transfer:
        return self.computations[self.microbatches[event.microbatch].computation].transfers[event.number]


def reads(instruction: Instruction) -> tuple[Value, ...]:
    if isinstance(instruction, Wait) and instruction.transfer.is_send:
        return ()
    if isinstance(instruction, Start) and (routing := instruction.transfer.routing):
        return instruction.transfer.source, routing.ids
    return (instruction.transfer.source,) if isinstance(instruction, (Start, Wait)) else instruction.operands


def writes(instruction: Instruction) -> tuple[Value, ...]:
    if isinstance(instruction, Wait):
        return (instruction.transfer.result,)
    return () if isinstance(instruction, Start) else instruction.results


def count_readers(instructions: Iterable[Instruction], outputs: Iterable[Value]) -> Counter[Value]:
    return Counter([*outputs, *(value for step in instructions for value in reads(step))])


def roots_of(instructions: Iterable[Instruction]) -> dict[Value, Value]:
    """For each value that shares its memory with an earlier one, the first of them."""
    roots: dict[Value, Value] = {}
    for step in instructions:
        if isinstance(step, Optimize):
            roots |= {new: roots.get(old, old) for new, old in zip(step.results, step.weights, strict=True)}
        elif isinstance(step, Node) and (step.is_view or step.mutates):
            roots |= dict.fromkeys(step.results, roots.get(step.operands[0], step.operands[0]))
    return roots


def at_optimizer(computation: Computation) -> tuple[Computation, Computation | None]:
    """The part before the optimizer's step, whose last outputs are the arguments of the rest."""
    instructions = computation.instructions
    at = next((index for index, step in enumerate(instructions) if isinstance(step, Optimize)), None)
    if at is None:
        return computation, None
    known = {*computation.state_inputs.values(), *computation.constants}
    known.update(value for step in instructions[at:] for value in writes(step))
    handed = dict.fromkeys(value for step in instructions[at:] for value in reads(step) if value not in known)
    outputs = (*computation.outputs, *(Output(None, value, ()) for value in handed))
    arguments = tuple(
        Argument(position, value, shard_of(value.shape)) for position, value in enumerate(handed)
    )
    return (
        replace(computation, instructions=instructions[:at], outputs=outputs),
        replace(computation, arguments=arguments, instructions=instructions[at:], outputs=()),
    )


def format_program(program: Program) -> str:
    computations = (computation for part in program.parts for computation in part.computations)
    lines = [line for computation in computations for line in _format_computation(computation)]
    if (count := len(program.microbatches)) > 1:
        blocks = (f"({event.microbatch}, {event.number})" for event in program.order if event.kind == COMPUTE)
        lines.append(f"of {count} microbatches, the last takes the second computation.")
        lines.append(f"The order of (microbatch, block): {' '.join(blocks)}")
    return "\n  ".join([f"device {program.device}:", *lines])


def _format_computation(computation: Computation) -> list[str]:
    names = Names()
    lines = [f"argument {names.typed(argument.value)}" for argument in computation.arguments]
    lines += [f"state {names.typed(value)}  # {name}" for name, value in computation.state_inputs.items()]
    lines += [f"constant {names.typed(value)}" for value in computation.constants]
    for step in computation.instructions:
        if isinstance(step, Node):
            lines.append(format_node(step, names))
        elif isinstance(step, Store):
            lines.append(f"store {names[step.value]} in {names[step.state_input]}")
        elif isinstance(step, Optimize):
            lines += [
                f"{names[new]} = optimize({names[old]}, {names[gradient]})  # {name}"
                for name, old, gradient, new in zip(*step[:3], step.results, strict=True)
            ]
        elif isinstance(step, Start):
            transfer = step.transfer
            lines.append(
                f"start #{transfer.number} {transfer.kind}({names[transfer.source]}) in {transfer.group}"
                + (f" routed by {names[transfer.routing.ids]}" if transfer.routing else "")
            )
        else:
            lines.append(f"{names.typed(step.transfer.result)} = wait #{step.transfer.number}")
    return [*lines, "return " + ", ".join(names[output.value] for output in computation.outputs)]
