"""Lower an assignment to steps that all devices share: nodes, and changes of layout between them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise.graph.ir import SUM, Graph, Node, Op, Shape, Value, aten
from shardwise.hardware.cluster import Cluster, Link
from shardwise.lowering.program import Optimize, Store
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import (
    PARTIAL,
    PARTIAL_MAX,
    REPLICATED,
    AxisLayout,
    Layout,
    Mesh,
    Split,
    balanced_cuts,
)
from shardwise.sharding.rule import operand_layout, result_layout
from shardwise.sharding.table import is_registered

_IN_PLACE = {aten.index_copy.default: aten.index_copy_.default, aten.add.Tensor: aten.add_.Tensor}
# Up to this size each device reads and sums all partial sums itself, which saves a second wait.
LARGEST_ONE_STEP_SUM = 2**17


@dataclass(frozen=True, eq=False)
class Convert:
    """The same tensor in a layout that differs along one mesh axis.

    A partial maximum becomes a tensor with one more dimension, which has an element on each device.
    """

    source: Value
    result: Value
    axis: int
    is_transfer: bool

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)


Step = Node | Convert | Store | Optimize


@dataclass(frozen=True)
class Steps:
    """Values have their whole shapes here, and exactly one layout each."""

    graph: Graph
    mesh: Mesh
    steps: tuple[Step, ...]
    layouts: Mapping[Value, Layout]
    outputs: tuple[Value, ...]
    link: Link
    optimized: Mapping[str, Layout]


def lower(assignment: Assignment, cluster: Cluster) -> Steps:
    graph = assignment.graph
    lowering = _Lowering(assignment, cluster)
    readers = Counter(operand for node in graph.nodes for operand in node.operands)
    readers.update(graph.results)
    pending = {graph.residents[name]: value for name, value in graph.updates.items()}
    sums = {value for name, value in graph.residents.items() if name.startswith(SUM)}
    # A resident that nothing reads can be stored at once, which frees its new contents early.
    unread = {
        value: resident
        for resident, value in pending.items()
        if not readers[resident] and graph.gradients is None
    }
    wanting: dict[Value, list[str]] = defaultdict(list)
    for name, value in (graph.gradients or {}).items():
        wanting[value].append(name)
    for node in graph.nodes:
        target = node.operands[0] if node.op in _IN_PLACE and node.operands else None
        is_kept = target is not None and pending.get(target) is node.result
        # A training step must be able to fail without effect, except on its sums.
        may_overwrite = target in sums or (
            is_kept and node.op is not aten.add.Tensor and graph.gradients is None
        )
        if lowering.compute(node, may_overwrite and readers[node.operands[0]] == 1) and is_kept:
            del pending[node.operands[0]]
        for result in node.results:
            if result in unread:
                lowering.store({unread[result]: pending.pop(unread[result])})
            for name in wanting.pop(result, ()):
                lowering.take_gradient(name, result)
    for value, names in wanting.items():
        for name in names:
            lowering.take_gradient(name, value)
    outputs = [lowering.fetch(*each) for each in zip(graph.outputs, assignment.outputs, strict=True)]
    if graph.gradients is not None:
        outputs.append(lowering.optimize(pending))
    else:
        outputs = [lowering.detached(value, pending) for value in outputs]
    lowering.store(pending)
    return Steps(
        graph,
        assignment.mesh,
        tuple(lowering.steps),
        lowering.layouts,
        tuple(outputs),
        cluster.link,
        assignment.optimized,
    )


class _Lowering:
    def __init__(self, assignment: Assignment, cluster: Cluster) -> None:
        self.assignment, self.mesh = assignment, assignment.mesh
        self.has_all_reduce, self.rounds_alike = cluster.is_whole_gpus, cluster.is_uniform
        self.steps: list[Step] = []
        self.layouts = dict(assignment.inputs)
        self.versions = {value: {layout: value} for value, layout in self.layouts.items()}
        self.roots: dict[Value, Value] = {}
        self.computes_alike = cluster.is_uniform and cluster.is_cpu
        self.gradients: dict[str, Value] = {}
        self.norms: dict[Layout, list[Value]] = defaultdict(list)  # of the gradients' shards

    def compute(self, node: Node, in_place: bool) -> bool:
        """Add the node. Returns whether it could overwrite its first operand, as was asked."""
        placement = self.assignment.nodes[node]
        operands = [
            self.fetch(value, operand_layout(placement, slot)) for slot, value in enumerate(node.operands)
        ]
        in_place = in_place and operands[0] is node.operands[0]
        in_place = in_place and result_layout(placement) == self.layouts[operands[0]]
        local = node.on(operands)
        self.steps.append(replace(local, op=_IN_PLACE[node.op]) if in_place else local)
        for index, result in enumerate(node.results):
            layout = self.layouts[result] = result_layout(placement, index)
            if node.is_view or in_place:
                self.roots[result] = self.roots.get(operands[0], operands[0])
            settled = self.agreed(result) if self.may_disagree(node, result) else result
            for axis in (axis for axis, each in enumerate(layout) if each == PARTIAL_MAX):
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
        self.layouts[parts] = (
            *before[:axis],
            Split(value.ndim, 1, tuple(range(size + 1))),
            *before[axis + 1 :],
        )
        self.steps.append(Convert(value, parts, axis, False))
        parts = self.convert(parts, axis, REPLICATED)
        return self.emit(aten.amax.default, value.shape, value.dtype, self.layouts[parts], parts, (-1,))

    def take_gradient(self, name: str, value: Value) -> None:
        """Bring a gradient to the optimizer's layout. Its parts are added in float32 or wider."""
        wanted, (made, *_) = self.assignment.optimized[name], self.versions[value].values()
        wide = torch.promote_types(value.dtype, torch.float32)
        if PARTIAL in self.layouts[made] and wide != value.dtype:
            value = self.cast(made, wide)
        pairs = enumerate(zip(self.layouts[made], wanted, strict=True))
        repeated = [axis for axis, pair in pairs if pair == (REPLICATED, REPLICATED)]
        value = self.fetch(value, wanted)
        # Replicas of a weight would drift apart if each took a gradient that it had rounded in its own way.
        for axis in () if self.computes_alike else repeated:
            value = self.convert(self.convert(value, axis, PARTIAL), axis, REPLICATED)
        value = self.gradients[name] = self.cast(value, self.assignment.graph.residents[name].dtype)
        # It is the squares of these that add up across devices.
        layout = tuple(each if each == REPLICATED else PARTIAL for each in wanted)
        norm = self.emit(aten.linalg_vector_norm.default, (), wide.to_real(), layout, value, dtype=wide)
        self.norms[layout].append(norm)

    def gradient_norm(self) -> Value:
        """One transfer for each mesh axis gives every device the same bits."""
        partial, squares = (PARTIAL,) * len(self.mesh.axes), list[Value]()
        is_double = any(norm.dtype == torch.float64 for norms in self.norms.values() for norm in norms)
        dtype = torch.float64 if is_double else torch.float32
        if not self.norms:
            return self.emit(aten.full.default, (), dtype, self.mesh.replicated, (), 0, dtype=dtype)
        for layout, norms in self.norms.items():
            parts = tuple(self.cast(norm, dtype) for norm in norms)
            stack = self.emit(aten.stack.default, (len(norms),), dtype, layout, parts)
            squares.append(self.fetch(self.emit(aten.dot.default, (), dtype, layout, stack, stack), partial))
        total = squares[0]
        for square in squares[1:]:
            total = self.emit(aten.add.Tensor, (), dtype, partial, total, square)
        self.versions[total] = {partial: total}
        whole = self.fetch(total, self.mesh.replicated)
        return self.emit(aten.sqrt.default, (), dtype, self.mesh.replicated, whole)

    def optimize(self, pending: dict[Value, Value]) -> Value:
        """Add the optimizer's step, and give the gradients' norm. `pending` gains the weights to store."""
        residents, layouts = self.assignment.graph.residents, self.assignment.optimized
        weights = [
            self.fetch(pending.pop(residents[name], residents[name]), layouts[name])
            for name in self.gradients
        ]
        for resident, value in pending.items():
            made = self.assignment.graph.producers.get(value)
            if made is None or made.op is not aten.full.default:  # it may share memory with a weight
                pending[resident] = self.copied(self.fetch(value, self.layouts[resident]))
        norm, results = self.gradient_norm(), tuple(map(Value.like, weights))
        self.steps.append(
            Optimize(tuple(self.gradients), tuple(weights), tuple(self.gradients.values()), norm, results)
        )
        for name, weight, result in zip(self.gradients, weights, results, strict=True):
            self.layouts[result], self.versions[result] = layouts[name], {layouts[name]: result}
            if weight is not residents[name]:
                self.store({residents[name]: result})
        return norm

    def may_disagree(self, node: Node, result: Value) -> bool:
        """Whether replicas could differ by more than rounding: a user's op may draw random numbers, and on
        unlike devices a rounding error can flip a choice, such as the next token or an expert."""
        if node.is_custom:
            return not is_registered(node.op)
        is_choice = not result.dtype.is_floating_point and any(
            each.dtype.is_floating_point for each in node.operands
        )
        return is_choice and not self.rounds_alike

    def agreed(self, value: Value) -> Value:
        """The value as the first of its replicas has it."""
        for axis, layout in enumerate(self.layouts[value]):
            if layout == REPLICATED and self.mesh.axes[axis].size > 1:
                value = self.convert(self.convert(value, axis, PARTIAL), axis, REPLICATED)
        return value

    def fetch(self, value: Value, wanted: Layout) -> Value:
        """The value in the wanted layout, made from the nearest one that exists."""
        versions = self.versions[value]
        while wanted not in versions:
            nearest = min(versions, key=lambda layout: sum(map(_distance, layout, wanted)))
            axis = min(
                (axis for axis in range(len(wanted)) if nearest[axis] != wanted[axis]),
                key=lambda axis: _order(nearest[axis], wanted[axis]),
            )
            step = REPLICATED if wanted[axis] == PARTIAL and nearest[axis] != REPLICATED else wanted[axis]
            converted = self.convert(versions[nearest], axis, step)
            versions[self.layouts[converted]] = converted
        return versions[wanted]

    def convert(self, source: Value, axis: int, wanted: AxisLayout) -> Value:
        before = self.layouts[source]
        if (before[axis], wanted) == (PARTIAL, REPLICATED) and (split := self.split_for_sum(source, axis)):
            return self.convert(self.convert(source, axis, split), axis, REPLICATED)
        result = Value.like(source)
        self.layouts[result] = (*before[:axis], wanted, *before[axis + 1 :])
        self.steps.append(Convert(source, result, axis, before[axis] != REPLICATED))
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
        dim = max(free, key=lambda dim: min(value.shape[dim], 4 * size), default=None)
        return None if dim is None else Split(dim, 1, balanced_cuts(value.shape[dim], [1] * size))

    def detached(self, value: Value, overwritten: Mapping[Value, Value]) -> Value:
        """The value, copied if it shares memory with a resident that is about to be overwritten."""
        return self.copied(value) if self.roots.get(value, value) in overwritten else value

    def copied(self, value: Value) -> Value:
        return self.emit(aten.clone.default, value.shape, value.dtype, self.layouts[value], value)

    def store(self, updates: Mapping[Value, Value]) -> None:
        contents = [self.fetch(value, self.layouts[resident]) for resident, value in updates.items()]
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
