"""What a program takes of memory and of its links."""

from collections.abc import Iterable

from shardwise.graph.ir import Value
from shardwise.lowering.program import Move, Program, Transfer, reads, roots_of, writes


def peak_bytes(program: Program) -> int:
    """The most bytes of tensors that are alive at once. A kernel's own scratch memory is not counted."""
    inputs = [*(value for value, _ in program.arguments), *program.residents.values(), *program.constants]
    roots = roots_of(program.instructions)
    last_use: dict[Value, int] = {}
    for index, each in enumerate(program.instructions):
        last_use.update({roots.get(value, value): index for value in (*reads(each), *writes(each))})
    for value in (*inputs, *(value for value, _ in program.outputs)):
        last_use.pop(roots.get(value, value), None)
    freed = [0] * len(program.instructions)
    for value, index in last_use.items():
        freed[index] += value.nbytes
    alive = peak = sum(value.nbytes for value in inputs)
    for each, released in zip(program.instructions, freed, strict=True):
        alive += sum(value.nbytes for value in writes(each) if value not in roots)
        peak = max(peak, alive)
        alive -= released
    return peak


def moved_bytes(transfer: Transfer, moves: Iterable[Move], device: int, has_all_reduce: bool) -> int:
    """The bytes of `moves` that cross a link."""
    if has_all_reduce and transfer.kind == "all_reduce":
        return 2 * transfer.source.nbytes * (len(transfer.group) - 1) // len(transfer.group)
    return sum(move.numel for move in moves if move.peer != device) * transfer.source.dtype.itemsize
