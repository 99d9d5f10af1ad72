"""What one device runs: a list of nodes on its shards, and of transfers to start and to wait for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from shardwise.graph.ir import Node, Shape, Value
from shardwise.graph.text import Names, format_node
from shardwise.sharding.shards import Piece, Shard, shard_of


class Move(NamedTuple):
    """The pieces that go to or come from `peer`. `shape` is that of the sender's shard."""

    peer: int
    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def numel(self) -> int:
        return sum(piece.numel for piece in self.pieces)


@dataclass(frozen=True, eq=False)
class Transfer:
    """One device's part in an exchange within `group`. Its moves include the one from itself to itself.

    What arrives is summed if `sums` is set, and otherwise tiles the result. Transfers that are under way at
    the same time have different `slot`s, which a transport may use to keep their buffers apart.
    """

    number: int
    kind: str
    group: tuple[int, ...]
    source: Value
    result: Value
    sums: bool
    sends: tuple[Move, ...]
    receives: tuple[Move, ...]
    slot: int


class Start(NamedTuple):
    transfer: Transfer


class Wait(NamedTuple):
    transfer: Transfer


class Store(NamedTuple):
    """Overwrite a resident."""

    resident: Value
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.resident, self.value

    @property
    def results(self) -> tuple[Value, ...]:
        return ()


class Optimize(NamedTuple):
    """The optimizer's step on these weights, which it may overwrite. `norm` is that of all the gradients.

    A run stops before it until every device is known to have come that far, so a failed step changes no weight.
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


@dataclass(frozen=True)
class Program:
    """Each output comes with the pieces of the whole result that this device is to deliver.

    `groups`, `slots` and `slot_bytes` are equal in all programs of one graph.
    """

    device: int
    arguments: tuple[tuple[Value, Shard], ...]
    residents: Mapping[str, Value]
    constants: Mapping[Value, torch.Tensor]
    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[Value, tuple[Piece, ...]], ...]
    groups: tuple[tuple[int, ...], ...]
    slots: int
    slot_bytes: int

    @property
    def nodes(self) -> list[Node]:
        return [each for each in self.instructions if isinstance(each, Node)]

    @property
    def transfers(self) -> list[Transfer]:
        return [each.transfer for each in self.instructions if isinstance(each, Start)]


def reads(instruction: Instruction) -> tuple[Value, ...]:
    return (instruction.transfer.source,) if isinstance(instruction, (Start, Wait)) else instruction.operands


def writes(instruction: Instruction) -> tuple[Value, ...]:
    if isinstance(instruction, Wait):
        return (instruction.transfer.result,)
    return () if isinstance(instruction, Start) else instruction.results


def roots_of(instructions: Iterable[Instruction]) -> dict[Value, Value]:
    """For each value that shares its memory with an earlier one, the first of them."""
    roots: dict[Value, Value] = {}
    for each in instructions:
        if isinstance(each, Optimize):
            roots |= {new: roots.get(old, old) for new, old in zip(each.results, each.weights, strict=True)}
        elif isinstance(each, Node) and (each.is_view or each.op._schema.is_mutable):
            roots |= dict.fromkeys(each.results, roots.get(each.operands[0], each.operands[0]))
    return roots


def at_optimizer(program: Program) -> tuple[Program, Program | None]:
    """The part before the optimizer's step, whose last outputs are the arguments of the rest."""
    instructions = program.instructions
    at = next((index for index, each in enumerate(instructions) if isinstance(each, Optimize)), None)
    if at is None:
        return program, None
    known = {*program.residents.values(), *program.constants}
    known.update(value for each in instructions[at:] for value in writes(each))
    handed = dict.fromkeys(value for each in instructions[at:] for value in reads(each) if value not in known)
    return (
        replace(
            program,
            instructions=instructions[:at],
            outputs=(*program.outputs, *((each, ()) for each in handed)),
        ),
        replace(
            program,
            arguments=tuple((each, shard_of(each.shape)) for each in handed),
            instructions=instructions[at:],
            outputs=(),
        ),
    )


def format_program(program: Program) -> str:
    names = Names()
    lines = [f"argument {names.typed(value)}" for value, _ in program.arguments]
    lines += [f"resident {names.typed(value)}  # {name}" for name, value in program.residents.items()]
    lines += [f"constant {names.typed(value)}" for value in program.constants]
    for each in program.instructions:
        if isinstance(each, Node):
            lines.append(format_node(each, names))
        elif isinstance(each, Store):
            lines.append(f"store {names[each.value]} in {names[each.resident]}")
        elif isinstance(each, Optimize):
            lines += [
                f"{names[new]} = optimize({names[old]}, {names[gradient]})  # {name}"
                for name, old, gradient, new in zip(*each[:3], each.results, strict=True)
            ]
        elif isinstance(each, Start):
            transfer = each.transfer
            lines.append(
                f"start #{transfer.number} {transfer.kind}({names[transfer.source]}) in {transfer.group}"
            )
        else:
            lines.append(f"{names.typed(each.transfer.result)} = wait #{each.transfer.number}")
    lines.append("return " + ", ".join(names[value] for value, _ in program.outputs))
    return "\n  ".join([f"device {program.device}:", *lines])
