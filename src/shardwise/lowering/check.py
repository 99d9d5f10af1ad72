"""Prove, before a run, that the programs' transfers match and cannot deadlock."""

import math
from collections.abc import Sequence

from shardwise.lowering.program import Program, Start, Wait


def check_transfers(programs: Sequence[Program]) -> None:
    orders = [
        [
            (type(each), each.transfer.number)
            for each in program.instructions
            if isinstance(each, (Start, Wait))
        ]
        for program in programs
    ]
    assert all(order == orders[0] for order in orders), "devices order their transfers differently"
    started, waited = ([number for kind, number in orders[0] if kind is each] for each in (Start, Wait))
    assert started == waited == list(range(len(started))), (
        "transfers are not waited for in the order they start"
    )
    slots = [transfer.slot for transfer in programs[0].transfers]
    busy: set[int] = set()
    for kind, number in orders[0]:
        assert (slots[number] in busy) == (kind is Wait), f"transfer {number} has no slot of its own"
        busy ^= {slots[number]}

    for parts in zip(*(program.transfers for program in programs), strict=True):
        sent = {(device, move.peer): move[1:] for device, part in enumerate(parts) for move in part.sends}
        received = {
            (move.peer, device): move[1:] for device, part in enumerate(parts) for move in part.receives
        }
        assert sent == received, f"the sends and receives of transfer {parts[0].number} differ"
        for part in parts:
            expected = math.prod(part.result.shape) * (len(part.group) if part.sums else 1)
            assert sum(move.numel for move in part.receives) == expected, (
                f"transfer {part.number} leaves a gap"
            )
