"""What one device runs: a list of nodes on its shards, and of transfers to start and to wait for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.graph.ir import Node, Shape, Value
from shardwise.graph.text import Names, format_node
from shardwise.sharding.shards import Piece, Shard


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


Instruction = Node | Start | Wait | Store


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
    if isinstance(instruction, Node):
        return instruction.operands
    return tuple(instruction) if isinstance(instruction, Store) else (instruction.transfer.source,)


def writes(instruction: Instruction) -> tuple[Value, ...]:
    if isinstance(instruction, Node):
        return instruction.results
    return (instruction.transfer.result,) if isinstance(instruction, Wait) else ()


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
        elif isinstance(each, Start):
            transfer = each.transfer
            lines.append(
                f"start #{transfer.number} {transfer.kind}({names[transfer.source]}) in {transfer.group}"
            )
        else:
            lines.append(f"{names.typed(each.transfer.result)} = wait #{each.transfer.number}")
    lines.append("return " + ", ".join(names[value] for value, _ in program.outputs))
    return "\n  ".join([f"device {program.device}:", *lines])
