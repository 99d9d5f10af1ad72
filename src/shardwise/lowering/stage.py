"""The steps of one stage, as they are added. It makes each value in whatever layout is asked for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import EXACT, IN_FIXED_ORDER, Node, Op, Shape, Value, aten
from shardwise.ir.sizes import typical
from shardwise.kernels.fetch import arrived
from shardwise.kernels.paged import write_slots, write_slots_
from shardwise.lowering.program import Store
from shardwise.lowering.steps import Receive, Reshard, Step
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import (
    PARTIAL,
    PARTIAL_MAX,
    REPLICATED,
    AxisLayout,
    Layout,
    Split,
    balanced_cuts,
)
from shardwise.sharding.rule import operand_layout, result_layout
from shardwise.sharding.table import is_registered

IN_PLACE = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.add.Tensor: aten.add_.Tensor,
    write_slots: write_slots_,
}
# Up to this size each device reads and sums all partial sums itself, which saves a second wait.
LARGEST_ONE_STEP_SUM = 2**17


def has_all_reduce(cluster: Cluster, numerics: str) -> bool:
    """NCCL's all-reduce adds in an order of its own, so repeatable numerics do without it."""
    return cluster.is_whole_gpus and numerics not in IN_FIXED_ORDER


class Stage:
    def __init__(self, assignment: Assignment, cluster: Cluster, index: int) -> None:
        self.assignment, self.mesh, self.index = assignment, assignment.mesh, index
        self.has_all_reduce = has_all_reduce(cluster, assignment.graph.numerics)
        self.rounds_alike = cluster.is_uniform or assignment.graph.numerics == EXACT
        self.steps: list[Step] = []
        named = assignment.graph.state_inputs
        self.state_inputs = {
            name: value for name, value in named.items() if index in assignment.stages_of(value)
        }
        lacks = {*named.values()} - {*self.state_inputs.values()}
        self.layouts = {value: layout for value, layout in assignment.inputs.items() if value not in lacks}
        self.versions = {value: {layout: value} for value, layout in self.layouts.items()}
        self.roots: dict[Value, Value] = {}
        self.expected: dict[Value, Receive] = {}  # what other stages have sent, until its first use
        self.offloaded = {named[name] for name in assignment.graph.offloaded if name in self.state_inputs}

    def expect(self, value: Value, number: int, sender: int, layout: Layout) -> None:
        result = Value.like(value)
        self.expected[value] = Receive(number, result, sender)
        self.layouts[result], self.versions[value] = layout, {layout: result}
        self.versions[result] = {layout: result}

    def first_version(self, value: Value) -> Value:
        if value in self.expected:
            self.steps.append(self.expected.pop(value))
        elif value in self.offloaded and value in self.versions[value].values():
            layout = self.layouts[value]
            self.versions[value] = {layout: self.emit(arrived, value.shape, value.dtype, layout, value)}
        return next(iter(self.versions[value].values()))

    def compute(self, node: Node, in_place: bool) -> bool:
        """Add the node. Returns whether it could overwrite its first operand, as was asked."""
        if node.op is aten.alias.default and node.operands[0] in self.offloaded:  # it is fetched again
            layout = self.layouts[node.result] = self.layouts[node.operands[0]]
            self.steps.append(node)
            self.versions[node.result] = {layout: node.result}
            return False
        placement = self.assignment.nodes[node]
        operands = [
            self.fetch(value, operand_layout(placement, slot)) for slot, value in enumerate(node.operands)
        ]
        in_place = in_place and operands[0] is node.operands[0]
        in_place = in_place and result_layout(placement) == self.layouts[operands[0]]
        local = node.on(operands)
        self.steps.append(replace(local, op=IN_PLACE[node.op]) if in_place else local)
        for index, result in enumerate(node.results):
            layout = self.layouts[result] = result_layout(placement, index)
            if node.is_view or in_place:
                self.roots[result] = self.roots.get(operands[0], operands[0])
            settled = self.agreed(result) if self.may_disagree(node, result) else result
            for axis in (axis for axis, entry in enumerate(layout) if entry == PARTIAL_MAX):
                settled = self.greatest(settled, axis)
            self.versions[result] = {self.layouts[settled]: settled}
        return in_place

    def emit(
        self, op: Op, shape: Shape, dtype: torch.dtype, layout: Layout, /, *args: Any, **kwargs: Any
    ) -> Value:
        result = Value(shape, dtype)
        self.steps.append(Node(op, args, kwargs, (result,)))
        self.layouts[result], self.versions[result] = layout, {layout: result}
        return result

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype == value.dtype:
            return value
        return self.emit(aten._to_copy.default, value.shape, dtype, self.layouts[value], value, dtype=dtype)

    def greatest(self, value: Value, axis: int) -> Value:
        """A partial maximum, made whole. It is small, so each device gathers all parts."""
        before, size = self.layouts[value], self.mesh.axes[axis].size
        parts = Value((*value.shape, size), value.dtype)
        one_per_device = Split(value.ndim, 1, tuple(range(size + 1)))
        self.layouts[parts] = (*before[:axis], one_per_device, *before[axis + 1 :])
        self.steps.append(Reshard(value, parts, axis, False))
        parts = self.reshard(parts, axis, REPLICATED)
        return self.emit(aten.amax.default, value.shape, value.dtype, self.layouts[parts], parts, (-1,))

    def may_disagree(self, node: Node, result: Value) -> bool:
        """Whether replicas could differ by more than rounding: a user's op may draw random numbers, and on
        unlike devices a rounding error can flip a choice, such as the next token or an expert."""
        if node.is_custom:
            return not is_registered(node.op)
        is_choice = not result.dtype.is_floating_point and any(
            operand.dtype.is_floating_point for operand in node.operands
        )
        return is_choice and not self.rounds_alike

    def agreed(self, value: Value) -> Value:
        """The value as the first of its replicas has it."""
        for axis, layout in enumerate(self.layouts[value]):
            if layout == REPLICATED and self.mesh.axes[axis].size > 1:
                value = self.reshard(self.reshard(value, axis, PARTIAL), axis, REPLICATED)
        return value

    def fetch(self, value: Value, wanted: Layout) -> Value:
        """The value in the wanted layout, made from the nearest one that exists."""
        self.first_version(value)
        versions = self.versions[value]
        while wanted not in versions:
            nearest = min(versions, key=lambda layout: sum(map(_distance, layout, wanted)))
            if nearest == wanted:  # by a guard, although their formulas differ
                return versions[nearest]
            axis = min(
                (axis for axis in range(len(wanted)) if nearest[axis] != wanted[axis]),
                key=lambda axis: _order(nearest[axis], wanted[axis]),
            )
            step = REPLICATED if wanted[axis] == PARTIAL and nearest[axis] != REPLICATED else wanted[axis]
            resharded = self.reshard(versions[nearest], axis, step)
            versions[self.layouts[resharded]] = resharded
        return versions[wanted]

    def reshard(self, source: Value, axis: int, wanted: AxisLayout) -> Value:
        before = self.layouts[source]
        if (before[axis], wanted) == (PARTIAL, REPLICATED) and (split := self.split_for_sum(source, axis)):
            return self.reshard(self.reshard(source, axis, split), axis, REPLICATED)
        result = Value.like(source)
        self.layouts[result] = (*before[:axis], wanted, *before[axis + 1 :])
        self.steps.append(Reshard(source, result, axis, before[axis] != REPLICATED))
        if before[axis] == REPLICATED:
            self.roots[result] = self.roots.get(source, source)
        return result

    def split_for_sum(self, value: Value, axis: int) -> Split | None:
        """How to share the work of a large sum, where the transport has no all-reduce of its own."""
        size = self.mesh.axes[axis].size
        if self.has_all_reduce or size == 2 or value.nbytes <= LARGEST_ONE_STEP_SUM:
            return None
        taken = {layout.dim for layout in self.layouts[value] if isinstance(layout, Split)}
        free = [dim for dim in range(value.ndim) if dim not in taken]
        dim = max(free, key=lambda dim: min(typical(value.shape[dim]), 4 * size), default=None)
        return None if dim is None else Split(dim, 1, balanced_cuts(value.shape[dim], [1] * size))

    def detached(self, value: Value, overwritten: Mapping[Value, Value]) -> Value:
        """The value, copied if it shares memory with a state input that is about to be overwritten."""
        return self.copied(value) if self.roots.get(value, value) in overwritten else value

    def copied(self, value: Value) -> Value:
        return self.emit(aten.clone.default, value.shape, value.dtype, self.layouts[value], value)

    def store(self, updates: Mapping[Value, Value]) -> None:
        contents = [self.fetch(value, self.layouts[state_input]) for state_input, value in updates.items()]
        self.steps += map(Store, updates, [self.detached(value, updates) for value in contents])


def _distance(have: AxisLayout, want: AxisLayout) -> int:
    if have == want:
        return 0
    return 1 if have == REPLICATED else 10 if isinstance(have, Split) else 20


def _order(have: AxisLayout, want: AxisLayout) -> int:
    """Shrink a tensor before sending it, and grow it last."""
    if want == PARTIAL:
        return 4
    if isinstance(want, Split):
        return 0 if have == REPLICATED else 1
    return 2 if have == PARTIAL else 3
