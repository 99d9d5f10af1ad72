"""Fetch each offloaded weight from the host ahead of its use, and let go of it afterwards.

    a = mm(x, arrived(v)); b = mm(a, arrived(w))    ->    v1 = fetch(v); w1 = fetch(w); a = mm(x, arrived(v1)); ...

A backward pass reads the weight through an alias, which becomes a second fetch.
"""

from collections import deque
from collections.abc import Sequence

from shardwise.ir.graph import Node, Value, aten
from shardwise.kernels.fetch import arrived, fetch
from shardwise.lowering.program import DeviceContext, Instruction, Start, Wait

MOST_AHEAD = 2**30  # bytes, unless one weight is larger


def fetch_offloaded(instructions: Sequence[Instruction], context: DeviceContext) -> Sequence[Instruction]:
    if not context.offloaded:
        return instructions
    window, changed, first = min(MOST_AHEAD, 3 * max(own.nbytes for own in context.offloaded)), [], 0
    # Nothing is fetched for a later action of a pipeline, since other microbatches may run in between.
    for at, step in enumerate(instructions, 1):
        if at == len(instructions) or (isinstance(step, (Start, Wait)) and step.transfer.is_send):
            changed += _with_fetches(instructions[first:at], context, window)
            first = at
    return changed


def _with_fetches(
    instructions: Sequence[Instruction], context: DeviceContext, window: int
) -> list[Instruction]:
    fetches = {
        step: Node(fetch, step.args, {}, (Value.like(step.result),), step.module)
        for step in instructions
        if isinstance(step, Node)
        and step.op in (arrived, aten.alias.default)
        and step.args[0] in context.offloaded
    }
    later, under_way, changed = deque(fetches.values()), 0, list[Instruction]()

    def start_more() -> None:
        nonlocal under_way
        while later and (not under_way or under_way + later[0].result.nbytes <= window):
            under_way += later[0].result.nbytes
            changed.append(later.popleft())

    start_more()
    for step in instructions:
        if isinstance(step, Node) and step in fetches:
            under_way -= step.result.nbytes
            changed.append(Node(arrived, fetches[step].results, {}, step.results, step.module))
            start_more()
        else:
            changed.append(step)
    return changed
