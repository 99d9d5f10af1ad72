"""Lower an assignment to steps that all devices share: nodes, and changes of layout between them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardwise.graph.ir import Graph, Node, Value, aten
from shardwise.hardware.cluster import Cluster
from shardwise.lowering.program import Store
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import PARTIAL, REPLICATED, AxisLayout, Layout, Mesh, Split, balanced_cuts
from shardwise.sharding.rule import operand_layout, result_layout
from shardwise.sharding.table import is_registered

# Up to this size each device reads and sums all partial sums itself, which saves a second wait.
LARGEST_ONE_STEP_SUM = 2**17


@dataclass(frozen=True, eq=False)
class Convert:
    """The same tensor in a layout that differs along one mesh axis."""

    source: Value
    result: Value
    axis: int
    is_transfer: bool


Step = Node | Convert | Store


@dataclass(frozen=True)
class Steps:
    """Values have their whole shapes here, and exactly one layout each."""

    graph: Graph
    mesh: Mesh
    steps: tuple[Step, ...]
    layouts: Mapping[Value, Layout]
    outputs: tuple[Value, ...]


def lower(assignment: Assignment, cluster: Cluster) -> Steps:
    graph = assignment.graph
    lowering = _Lowering(assignment, cluster)
    readers = Counter(operand for node in graph.nodes for operand in node.operands)
    readers.update((*graph.outputs, *graph.updates.values()))
    pending = {graph.residents[name]: value for name, value in graph.updates.items()}
    # A resident that nothing reads can be stored at once, which frees its new contents early.
    unread = {value: resident for resident, value in pending.items() if not readers[resident]}
    for node in graph.nodes:
        target = node.operands[0] if node.op is aten.index_copy.default else None
        in_place = target is not None and pending.get(target) is node.result and readers[target] == 1
        if lowering.compute(node, in_place):
            del pending[node.operands[0]]
        for result in node.results:
            if result in unread:
                lowering.store({unread[result]: pending.pop(unread[result])})
    outputs = [lowering.fetch(*each) for each in zip(graph.outputs, assignment.outputs, strict=True)]
    outputs = [lowering.detached(value, pending) for value in outputs]
    lowering.store(pending)
    return Steps(graph, assignment.mesh, tuple(lowering.steps), lowering.layouts, tuple(outputs))


class _Lowering:
    def __init__(self, assignment: Assignment, cluster: Cluster) -> None:
        self.assignment, self.mesh = assignment, assignment.mesh
        self.has_all_reduce, self.rounds_alike = cluster.is_whole_gpus, cluster.is_uniform
        self.steps: list[Step] = []
        self.layouts = dict(assignment.inputs)
        self.versions = {value: {layout: value} for value, layout in self.layouts.items()}
        self.roots: dict[Value, Value] = {}

    def compute(self, node: Node, in_place: bool) -> bool:
        """Add the node. Returns whether it could overwrite its first operand, as was asked."""
        placement = self.assignment.nodes[node]
        operands = [
            self.fetch(value, operand_layout(placement, slot)) for slot, value in enumerate(node.operands)
        ]
        in_place = in_place and operands[0] is node.operands[0]
        local = node.on(operands)
        self.steps.append(replace(local, op=aten.index_copy_.default) if in_place else local)
        for index, result in enumerate(node.results):
            layout = self.layouts[result] = result_layout(placement, index)
            if node.is_view:
                self.roots[result] = self.roots.get(operands[0], operands[0])
            self.versions[result] = {
                layout: self.agreed(result) if self.may_disagree(node, result) else result
            }
        return in_place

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
        if self.roots.get(value, value) not in overwritten:
            return value
        copy = Value.like(value)
        self.layouts[copy] = self.layouts[value]
        self.steps.append(Node(aten.clone.default, (value,), {}, (copy,)))
        return copy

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
