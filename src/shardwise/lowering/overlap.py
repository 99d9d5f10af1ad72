"""Order a stage's steps so that transfers start early and are waited for late, with small ones in buckets.

a = f(x); b = g(y); c = all_reduce(a)    ->    a = f(x); begin all_reduce(a); b = g(y); c = end
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeGuard

from shardwise.ir.graph import STATE, Node, Value, aten
from shardwise.ir.work import FLOPS
from shardwise.lowering.buckets import bucket_key, held_bytes
from shardwise.lowering.program import Optimize
from shardwise.lowering.steps import Reshard, Send, Step, Steps

# A transfer holds memory from its start, so it is moved up by at most this many steps.
FURTHEST_HOIST = 48
# A weight is gathered this many matmuls before its use, or one more.
MATMULS_AHEAD = 2
# The size from which a transfer travels alone, and that of a full bucket, in units of latency times bandwidth.
LARGE, FULL = 2, 8
FEWEST_BUCKETS = 8  # so that a small model's transfers also overlap its backward pass
BUCKETS_UNDER_WAY = 2


class Begin(NamedTuple):
    """The start of a transfer. Several reshards travel as one bucket."""

    reshards: tuple[Reshard, ...]
    number: int


class End(NamedTuple):
    begin: Begin


def overlap_transfers(lowered: Steps) -> list[Step | Begin | End]:
    lazy = _lazy(lowered)
    steps, starts = _hoisted(lowered, lazy)
    order = _Order(lowered, lazy)
    for index, step in enumerate(steps):
        order.begin(starts.get(index, ()))
        if isinstance(step, (Optimize, Send)):
            if isinstance(step, Optimize) or step.source in order.missing:
                order.flush()
            order.items.append(step)
        elif id(step) in lazy:
            order.defer(step)
        elif _is_transfer(step):
            order.await_(step)
        else:
            order.items.append(step)
    order.flush()
    return order.items


def _is_transfer(step: Step) -> TypeGuard[Reshard]:
    return isinstance(step, Reshard) and step.is_transfer


def _is_heavy(step: Step) -> bool:
    return isinstance(step, Node) and (step.op in FLOPS or step.op is aten.embedding_dense_backward.default)


def _is_view_or_cast(step: Step) -> bool:
    is_unary = len(step.operands) == len(step.results) == 1
    return is_unary and isinstance(step, Node) and (step.is_view or step.op is aten._to_copy.default)


def _lazy(lowered: Steps) -> set[int]:
    """The ids of the training steps that no matmul waits for: mainly those that carry gradients to the optimizer."""
    urgent: set[Value] = set()
    lazy = set()
    for step in reversed(lowered.steps) if lowered.graph.gradients is not None else ():
        is_urgent = _is_heavy(step) or (isinstance(step, Send) and step.is_urgent)
        if is_urgent or not urgent.isdisjoint(step.results):
            urgent.update(step.operands)
        else:
            lazy.add(id(step))
    return lazy


def _hoisted(lowered: Steps, lazy: set[int]) -> tuple[list[Step], dict[int, list[Reshard]]]:
    """The steps, with the views and casts of weights moved up, and the transfers to start before each."""
    heavy = [index for index, step in enumerate(lowered.steps) if _is_heavy(step)]
    chains: dict[Value, tuple[Step, ...]] = {
        value: () for name, value in lowered.graph.state_inputs.items() if not name.startswith(STATE)
    }
    places = {id(step): float(index) for index, step in enumerate(lowered.steps)}
    made: dict[Value, Step] = {}
    wanted: list[tuple[float, Reshard]] = []
    for index, step in enumerate(lowered.steps):
        if _is_transfer(step) and id(step) not in lazy:
            if step.source in chains:
                ahead = bisect_left(heavy, index) - MATMULS_AHEAD
                place = heavy[ahead - ahead % 2] - 0.5 if ahead > 0 else -0.5
                places |= {id(link): min(places[id(link)], place) for link in chains[step.source]}
            else:
                ready = (places[id(made[operand])] for operand in step.operands if operand in made)
                place = max(-1, *ready, index - FURTHEST_HOIST - 1)
            wanted.append((place, step))
        elif _is_view_or_cast(step) and step.operands[0] in chains:
            chains[step.results[0]] = (*chains[step.operands[0]], step)
        made.update(dict.fromkeys(step.results, step))
    steps = sorted(lowered.steps, key=lambda step: places[id(step)])
    rising, starts = [places[id(step)] for step in steps], defaultdict(list)
    for place, reshard in wanted:
        starts[bisect_left(rising, place + 0.25)].append(reshard)
    return steps, starts


class _Order:
    """A lazy step runs as soon as its operands are there, and nothing waits for them until memory demands it."""

    def __init__(self, lowered: Steps, lazy: set[int]) -> None:
        self.lowered, self.lazy = lowered, lazy
        self.items: list[Step | Begin | End] = []
        self.under_way: deque[Begin] = deque()
        self.count = lowered.sends
        self.missing: set[Value] = set()  # the results of deferred steps
        self.waiting: dict[Value, list[Step]] = defaultdict(list)
        self.ready: deque[Step] = deque()
        self.open: dict[Hashable, list[Reshard]] = defaultdict(list)
        unit = lowered.link.latency * lowered.link.bandwidth
        total = self.size([step for step in lowered.steps if _is_transfer(step) and id(step) in lazy])
        self.full = min(FULL * unit, total / FEWEST_BUCKETS)
        self.large = min(LARGE * unit, self.full)

    def size(self, reshards: Sequence[Reshard]) -> float:
        return sum(held_bytes(self.lowered, reshard) for reshard in reshards)

    def key(self, reshard: Reshard) -> Hashable:
        """None for a reshard that travels alone."""
        return (
            bucket_key(self.lowered, reshard)
            if self.size([reshard]) < self.large and not reshard.routing
            else None
        )

    def begin(self, reshards: Sequence[Reshard]) -> None:
        buckets: dict[Hashable, list[Reshard]] = defaultdict(list)
        for reshard in reshards:
            buckets[self.key(reshard) or reshard].append(reshard)
        for bucket in buckets.values():
            self.under_way.append(Begin(tuple(bucket), self.count))
            self.items.append(self.under_way[-1])
            self.count += 1

    def end_oldest(self) -> None:
        done = self.under_way.popleft()
        self.items.append(End(done))
        self.arrived([reshard.result for reshard in done.reshards])

    def await_(self, reshard: Reshard) -> None:
        while any(reshard in begin.reshards for begin in self.under_way):
            self.end_oldest()
        self.advance()

    def arrived(self, values: Sequence[Value]) -> None:
        self.missing.difference_update(values)
        for value in values:
            self.ready += self.waiting.pop(value, ())

    def defer(self, step: Step) -> None:
        self.missing.update(step.results)
        self.ready.append(step)
        self.advance()

    def advance(self) -> None:
        while self.ready:
            step = self.ready.popleft()
            if absent := next((operand for operand in step.operands if operand in self.missing), None):
                self.waiting[absent].append(step)
            elif not _is_transfer(step):
                self.items.append(step)
                self.arrived(step.results)
            else:
                key = self.key(step) or step
                self.open[key].append(step)
                if key is step or self.size(self.open[key]) >= self.full:
                    self.begin(self.open.pop(key))
                    while self.holds_too_much():
                        self.end_oldest()

    def holds_too_much(self) -> bool:
        sizes = [self.size(begin.reshards) for begin in self.under_way if id(begin.reshards[0]) in self.lazy]
        return len(sizes) > BUCKETS_UNDER_WAY and sum(sizes) > BUCKETS_UNDER_WAY * self.full

    def flush(self) -> None:
        while self.open or self.under_way:
            if self.under_way:
                self.end_oldest()
            else:
                for key in list(self.open):
                    self.begin(self.open.pop(key))
            self.advance()
