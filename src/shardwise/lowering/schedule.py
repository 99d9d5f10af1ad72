"""One order for all devices, in which transfers start early and are waited for late.

Every device starts transfers in the same order and waits for them in that order, so none can deadlock.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from shardwise.graph.ir import Node, Value
from shardwise.lowering.program import Store
from shardwise.lowering.steps import Convert, Step, Steps

# A transfer holds memory from its start, so it is moved up by at most this many steps.
FURTHEST_HOIST = 48


class Begin(NamedTuple):
    convert: Convert
    number: int
    slot: int


class End(NamedTuple):
    convert: Convert


def schedule(lowered: Steps) -> list[Step | Begin | End]:
    ready: dict[Value, int] = {}
    starts: dict[int, list[Convert]] = defaultdict(list)
    for index, step in enumerate(lowered.steps):
        if isinstance(step, Convert) and step.is_transfer:
            starts[max(ready.get(step.source, 0), index - FURTHEST_HOIST)].append(step)
        results = (
            step.results if isinstance(step, Node) else () if isinstance(step, Store) else (step.result,)
        )
        ready.update(dict.fromkeys(results, index + 1))

    order: list[Step | Begin | End] = []
    under_way: deque[Begin] = deque()
    # A spare slot lets a device start its next transfer while a slower one still reads the last.
    free, slots, count = deque([0, 1]), 2, 0
    for index, step in enumerate(lowered.steps):
        for convert in starts.get(index, ()):
            if not free:
                free.append(slots)
                slots += 1
            under_way.append(Begin(convert, count, free.popleft()))
            order.append(under_way[-1])
            count += 1
        if not (isinstance(step, Convert) and step.is_transfer):
            order.append(step)
        while any(each.convert is step for each in under_way):
            done = under_way.popleft()
            order.append(End(done.convert))
            free.append(done.slot)
    return order
