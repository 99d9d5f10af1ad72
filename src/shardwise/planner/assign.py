"""Choose an op strategy for each node of a graph on one mesh, an axis at a time."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import IN_FIXED_ORDER, SLOT, SUM, Graph, Node, Value
from shardwise.ir.sizes import resolved, typical
from shardwise.ir.work import EXPERT_OPS
from shardwise.lowering.experts import Experts
from shardwise.lowering.program import DevicePass
from shardwise.lowering.steps import Steps
from shardwise.planner.constraints import (
    batch_splits,
    follow_batch,
    follow_sequence,
    splitting,
    weights_to_split,
)
from shardwise.planner.costs import AxisCosts, shared_traffic
from shardwise.planner.pins import Pins
from shardwise.planner.plan import NO_OFFLOAD, Offload
from shardwise.planner.solver import Choice, solve
from shardwise.planner.units import Unit, candidate_options, tie, units_of
from shardwise.planner.zero import divide_state
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import (
    PARTIAL,
    REPLICATED,
    AxisLayout,
    Layout,
    Mesh,
    Split,
    balanced_cuts,
    largest_fraction,
)
from shardwise.sharding.rule import Cut, OpStrategy, Placement, Rule, operand_layout, result_layout

# A weight is charged as if each call read it this many more times. Its layout must serve later calls too,
# decoding above all, and a replicated weight would make those slow.
WEIGHT_REREADS = 2.0
# A frugal plan pays this many seconds for a byte that a device holds, which outweighs any time.
FRUGAL_SECONDS_PER_BYTE = 1e-7
STRIDED = 1.1  # the cost of a transfer whose parts are not dense within the whole


class Copies(NamedTuple):
    """A call runs the graph `steps` times for each of `groups`, which have their own arguments, outputs and state."""

    groups: int = 1
    steps: int = 1


ONCE = Copies()


class SearchPasses(NamedTuple):
    """The passes that each candidate goes through, by what they rewrite. `compiler/compile.py` lists them."""

    graph: Sequence[Callable[[Graph, Any], Graph]]  # the second argument is an `attempt.Trial`
    assignment: Sequence[Callable[[Assignment, Cluster], Assignment]]
    stage: Sequence[Callable[[Steps, Cluster], Steps]]
    device: Sequence[DevicePass]


@dataclass(frozen=True)
class Problem:
    """`fixed` has the layouts of the state inputs that already lie on the devices. `weights` names the model's
    own state inputs, and `parameters` those of them that are parameters; the others are the state of a batch.

    `optimizer_state` has, for each trained weight, the size of the optimizer's state as a multiple of its own.
    `precedents` has earlier answers for training graphs, which serve again for other shapes; `assign` adds to it.
    """

    graph: Graph
    cluster: Cluster
    weights: frozenset[str]
    parameters: frozenset[str]
    passes: SearchPasses
    fixed: Mapping[str, Layout] = field(default_factory=dict)
    copies: Copies = ONCE
    is_fused: bool = False
    pins: Pins = field(default_factory=Pins)
    zero: int = 0
    optimizer_state: Mapping[str, float] = field(default_factory=dict)
    master_weights: bool = False  # `optimizer_state` counts them
    follows: bool = (
        False  # every state input is fixed, and each op takes its operands' layouts without a search
    )
    precedents: dict[Hashable, list[OpStrategy]] = field(default_factory=dict)
    offload: Offload = NO_OFFLOAD
    may_offload: bool = True  # more than `offload`, if the option is "auto" and nothing else fits


def assign(
    problem: Problem, mesh: Mesh, *, budget: float | None = None, frugal: bool = False
) -> Assignment | None:
    """The fastest assignment whose state inputs take at most `budget` bytes a device; if `frugal`, the smallest."""
    graph, units = problem.graph, units_of(problem.graph)
    pinned = {
        name: problem.pins.layout(name, graph.state_inputs[name].shape, mesh)
        for name in problem.pins.splits.keys() & graph.state_inputs
    }
    problem = replace(problem, fixed={**pinned, **problem.fixed})
    placements: list[Placement] = [()] * len(units)
    for index in range(len(mesh.axes)):
        axis = _Axis(problem, mesh, index, units, placements)
        is_last = index == len(mesh.axes) - 1
        if problem.follows:
            strategies: list[OpStrategy] | None = follow_batch(
                units, axis.given_layouts(""), axis.shares, axis.of_experts or None
            )
        elif mesh.axes[index].role == "dp":
            strategies = axis.by_batch()
        elif mesh.axes[index].role == "cp":
            strategies = axis.by_sequence()
        elif graph.gradients is not None or (has_slots(graph) and budget is None and not frugal):
            strategies = axis.by_precedent()
        else:
            strategies = axis.by_cost(budget if is_last else None, frugal)
        if strategies is None:
            return None
        strategies = [
            strategy if fits(strategy, earlier) else unit.rule.whole()
            for unit, strategy, earlier in zip(units, strategies, placements, strict=True)
        ]
        placements = [(*earlier, strategy) for earlier, strategy in zip(placements, strategies, strict=True)]
    inputs, nodes = len(graph.inputs), len(graph.nodes)
    assignment = Assignment(
        graph,
        mesh,
        dict(zip(graph.inputs, map(result_layout, placements), strict=False)),
        dict(zip(graph.nodes, placements[inputs:], strict=False)),
        tuple(operand_layout(placement, 0) for placement in placements[inputs + nodes :]),
    )
    # Buffers are small, and a model may write to them.
    divisible = problem.parameters | (problem.weights & problem.fixed.keys())
    return divide_state(assignment, problem.zero, divisible, problem.fixed)


def has_slots(graph: Graph) -> bool:
    """Such a graph reads earlier results, as a step of decoding reads its cache, and so comes in many shapes."""
    return any(name.startswith(SLOT) for name in graph.state_inputs)


def fits(strategy: OpStrategy, earlier: Placement) -> bool:
    """Whether the op strategy cuts no factor that an earlier axis has cut."""
    return not any(
        isinstance(new, Split) and isinstance(old, Split) and new.overlaps(old)
        for other in earlier
        for new, old in zip(
            (*strategy.operands, *strategy.results), (*other.operands, *other.results), strict=True
        )
    )


def _has_gaps(value: Value, layout: AxisLayout) -> bool:
    return isinstance(layout, Split) and typical(layout.outer * math.prod(value.shape[: layout.dim])) > 1


class _Axis:
    def __init__(
        self, problem: Problem, mesh: Mesh, index: int, units: list[Unit], earlier: list[Placement]
    ) -> None:
        self.problem, self.mesh, self.index, self.units, self.earlier = problem, mesh, index, units, earlier
        self.shares = mesh.axes[index].shares
        self.names = {value: name for name, value in problem.graph.state_inputs.items()}
        speeds = [problem.cluster.devices[device].speed for device in mesh.group(0, index)]
        is_ep = mesh.axes[index].role == "ep"
        self.of_experts = Experts(problem.graph).strategies(self.shares) if is_ep else {}
        self.costs = AxisCosts(speeds, problem.cluster.link(mesh.group(0, index)))

    @cached_property
    def traffic(self) -> Mapping[Node, list[float]]:
        return shared_traffic(self.problem.graph)

    def given(self, unit: Unit) -> OpStrategy | None:
        """The only op strategy of a unit that has no choice."""
        layout: AxisLayout | None = None
        if unit.node or not unit.results:
            return self.of_experts.get(unit.node) if unit.node else None
        if unit.results[0] in self.problem.graph.constants:
            layout = REPLICATED
        elif self.names.get(unit.results[0]) in self.problem.fixed:
            layout = self.problem.fixed[self.names[unit.results[0]]][self.index]
        return OpStrategy((layout,), (layout,)) if layout else None

    def by_batch(self) -> list[OpStrategy]:
        """Weights are replicated here, whatever ZeRO makes of them later."""
        graph, weights = self.problem.graph, self.problem.weights
        state = [
            value
            for name, value in graph.state_inputs.items()
            if name not in weights and graph.gradients is None
        ]
        inputs = {
            **batch_splits([*graph.arguments, *state], self.shares),
            **self.given_layouts(SLOT),
            **self.sums(),
        }
        return self.unless_given(follow_batch(self.units, inputs, self.shares))

    def given_layouts(self, prefix: str) -> dict[Value, AxisLayout]:
        fixed = self.problem.fixed
        return {
            value: fixed[name][self.index]
            for value, name in self.names.items()
            if name in fixed and name.startswith(prefix)
        }

    def by_sequence(self) -> list[OpStrategy]:
        return self.unless_given(follow_sequence(self.problem.graph, self.units, self.sums(), self.shares))

    def sums(self) -> dict[Value, AxisLayout]:
        return {
            value: PARTIAL for name, value in self.problem.graph.state_inputs.items() if name.startswith(SUM)
        }

    def unless_given(self, strategies: list[OpStrategy]) -> list[OpStrategy]:
        weights = self.problem.weights
        exempt = {value for value, name in self.names.items() if name in weights or name.startswith(SUM)}
        return [
            (exempt.isdisjoint(unit.results) and self.given(unit)) or strategy
            for unit, strategy in zip(self.units, strategies, strict=True)
        ]

    def by_precedent(self) -> list[OpStrategy] | None:
        """The choices of an earlier graph with the same ops and sizes of the same order, or else a search."""
        graph, precedents = self.problem.graph, self.problem.precedents
        ops = tuple(
            (unit.node and unit.node.op, len(unit.operands), len(unit.results)) for unit in self.units
        )
        scale = typical(sum(value.numel for value in graph.arguments)).bit_length()
        keys = [(ops, self.mesh, self.index, scale + step) for step in (0, -1, 1, -2, 2)]
        old = next((precedents[key] for key in keys if key in precedents), None)
        if old is None:
            if (solved := self.by_cost(None, False)) is not None:
                precedents[keys[0]] = resolved(solved, None)
            return solved
        return [
            self.given(unit) or self.resized(unit.rule, strategy, earlier)
            for unit, strategy, earlier in zip(self.units, old, self.earlier, strict=True)
        ]

    def resized(self, rule: Rule, old: OpStrategy, earlier: Placement) -> OpStrategy:
        """The op strategy that cuts the same factor as `old`, in the same ratios if its size allows."""
        if not old.divides:
            return old if old in rule.on_partial_sums() else rule.whole()
        dims = [layout.dim if isinstance(layout, Split) else None for layout in (*old.operands, *old.results)]
        slot = next(slot for slot, dim in enumerate(dims) if dim is not None)
        strategies = [rule.following(slot, (*old.operands, *old.results)[slot])]
        strategies += [
            rule.divided(factor, Cut(1, balanced_cuts(factor.size, self.shares)))
            for factor in rule.factors
            if [place and place.dim for place in factor.places] == dims
        ]
        return next((resized for resized in strategies if resized and fits(resized, earlier)), rule.whole())

    def by_cost(self, budget: float | None, frugal: bool) -> list[OpStrategy] | None:
        units, demands = self.units, self.demands()
        given = [self.given(unit) for unit in units]
        kinds, flows = tie(units, [*zip(map(self.label, units), self.earlier, given, demands, strict=True)])
        members: list[list[int]] = [[] for _ in range(max(kinds, default=-1) + 1)]
        for index, kind in enumerate(kinds):
            members[kind].append(index)
        if not members:
            return []
        firsts = [indices[0] for indices in members]
        seeds = {kind: strategy for kind, first in enumerate(firsts) if (strategy := given[first])}
        candidates = candidate_options(
            [units[first].rule for first in firsts], list(flows), self.shares, seeds
        )
        choices = []
        for kind, (first, strategies) in enumerate(zip(firsts, candidates, strict=True)):
            fitting = (candidate for candidate in strategies if fits(candidate, self.earlier[first]))
            strategies = [seeds[kind]] if kind in seeds else list(fitting)
            if (slot := demands[first]) is not None and self.of_experts:  # even if that is not fair
                by_expert = (own for own in strategies if getattr(own.operands[slot], "dim", None) == 0)
                strategies = list(by_expert) or strategies
            elif slot is not None:
                strategies = splitting(units[first].node, strategies, slot, self.shares)
            choices.append(
                [self.priced(first, strategy, len(members[kind]), frugal) for strategy in strategies]
            )

        gradients = set((self.problem.graph.gradients or {}).values())

        def price(values: list[Value], earlier: Layout, have: AxisLayout, want: AxisLayout) -> float:
            size = values[0].nbytes * largest_fraction(earlier)
            held = size * largest_fraction((want,)) if frugal and have not in (want, REPLICATED) else 0
            seconds = self.costs.convert(size, have, want, values[0] in gradients)
            if (
                seconds
                and have != REPLICATED
                and any(_has_gaps(values[0], layout) for layout in (have, want))
            ):
                seconds *= STRIDED
            return len(values) * seconds + held * FRUGAL_SECONDS_PER_BYTE

        priced = []
        for flow, values in flows.items():
            earlier = result_layout(self.earlier[firsts[flow.producer.kind]], flow.producer.slot)
            priced.append((flow, partial(price, values, earlier)))
        picked = solve(choices, priced, budget, self.problem.graph.numerics not in IN_FIXED_ORDER)
        return picked and [picked[kind] for kind in kinds]

    def label(self, unit: Unit) -> Hashable:
        if unit.node:
            return unit.node.signature
        (value,) = unit.results or unit.operands
        name = value and self.names.get(value)
        return repr(value), len(unit.results), name is None, name in self.problem.weights

    def demands(self) -> list[int | None]:
        """For each unit, the operand that the user's strategy wants split."""
        roles = [axis.role for axis in self.mesh.axes[: self.index + 1]]
        weights = {value for value, name in self.names.items() if name in self.problem.weights}
        demands = {}
        if roles[-1] == "tp":
            demands = weights_to_split(self.problem.graph, weights, except_keys="tp" in roles[:-1])
        elif self.of_experts:
            demands = weights_to_split(self.problem.graph, weights, except_keys=False, only=EXPERT_OPS)
        return [
            demands.get(unit.node or unit.results[0]) if unit.node or unit.results else None
            for unit in self.units
        ]

    def priced(self, index: int, strategy: OpStrategy, count: int, frugal: bool) -> Choice:
        unit, placement = self.units[index], (*self.earlier[index], strategy)
        held = sum(
            value.nbytes * largest_fraction(result_layout(placement, slot))
            for slot, value in enumerate(unit.results)
        )
        byte_price = FRUGAL_SECONDS_PER_BYTE if frugal else 0.0
        if unit.node:
            moved = self.traffic.get(unit.node, ())
            seconds = count * self.costs.compute(unit.node, strategy, self.earlier[index], moved)
            return Choice(strategy, seconds + (0 if unit.node.is_view else held * byte_price))
        if not unit.results or unit.results[0] not in self.names:
            return Choice(strategy, held * byte_price)
        seconds = held * byte_price
        if self.names[unit.results[0]] in self.problem.weights:
            # All splits count alike here, or a slight imbalance would outweigh a transfer.
            size = unit.results[0].nbytes * largest_fraction(result_layout(self.earlier[index]))
            size /= len(self.shares) if strategy.divides else 1
            seconds += size * WEIGHT_REREADS / max(speed.bandwidth for speed in self.costs.speeds)
        return Choice(strategy, count * seconds, count * held)
