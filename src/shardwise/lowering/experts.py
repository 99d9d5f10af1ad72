"""Expert parallelism: which values lie with their rows' experts, and the routing that one layer's ops share.

Along `ep`, each device has some of the experts, and `expert_matmul` gives a partial sum: zeros in the rows of the
others. An activation function may not be applied to a partial sum, but here only one device has a term for each row. So
it is applied anyway, and the rows of other devices, which no expert reads, are zeroed again before they are summed.

    h = silu(expert_matmul(x, w, ids)); sum(h)    ->    ...; sum(own_rows(h, ids, <this device's experts>))
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import FAST, Graph, Node, Value, aten
from shardwise.ir.work import EXPERT_OPS, FLOPS, LOOKUPS
from shardwise.kernels.experts import choose, expert_matmul, expert_outer, own_rows, route
from shardwise.kernels.narrow_matmul import narrow_expert_matmul
from shardwise.lowering.program import DeviceContext, Instruction, count_readers
from shardwise.lowering.rewriting import Rewriter
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import PARTIAL, REPLICATED, AxisLayout, Split, balanced_cuts, with_axis
from shardwise.sharding.rule import OpStrategy, Place, result_layout
from shardwise.sharding.table import rule_for

MOST_SCORES, MOST_CHOICES = 1024, 16  # for `choose`
_HALVES = (torch.bfloat16, torch.float16)
_VIEWS = (aten.alias.default, aten.reshape.default)


def source_of_ids(node: Node, producers: Mapping[Value, object]) -> Value:
    """The value of which the node's `ids` are a view."""
    ids = node.arg("ids")
    while isinstance(view := producers.get(ids), Node) and view.op in _VIEWS:
        ids = view.operands[0]
    return ids


class Experts:
    """`routed` has, for each value that is valid only on the devices of its rows' experts, the op that routed it.

    `nodes` are those that make such values or take them as they are.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.routed, self.nodes = graph, dict[Value, Node](), list[Node]()
        for node in graph.nodes:
            origins = [self.routed[operand] for operand in node.operands if operand in self.routed]
            if node.op in EXPERT_OPS:
                self.nodes.append(node)
                self.routed |= {node.result: node} if node.op is expert_matmul else {}
            elif origins and len(set(map(self.routing, origins))) == 1 and self.goes_by_rows(node):
                self.nodes.append(node)
                self.routed |= dict.fromkeys(node.results, origins[0])

    def routing(self, node: Node) -> tuple[Value, int]:
        """Equal for ops that send each row to the same device."""
        return source_of_ids(node, self.graph.producers), node.arg("among")

    def goes_by_rows(self, node: Node) -> bool:
        is_light = not (node.op in FLOPS or node.op in LOOKUPS or node.is_custom)
        if not (is_light and node.results and all(result.ndim <= 2 for result in node.results)):
            return False
        tensors = (*node.operands, *node.results)
        slots = [slot for slot, value in enumerate(tensors) if value in self.routed or value in node.results]
        return any(
            all(factor.places[slot] == Place(0) and tensors[slot].shape[0] == factor.size for slot in slots)
            for factor in rule_for(node).factors
        )

    def takes_routed(self, node: Node, value: Value) -> bool:
        if value not in self.routed or node.op not in EXPERT_OPS:
            return value in self.routed
        is_rows = value is not node.arg("ids") and value.shape[0] == node.arg("ids").shape[0]
        return is_rows and self.routing(self.routed[value]) == self.routing(node)

    def strategies(self, shares: Sequence[float]) -> dict[Node, OpStrategy]:
        """Those of `nodes` along an `ep` axis."""
        chosen = {}
        for node in self.nodes:
            operands = [PARTIAL if self.takes_routed(node, value) else REPLICATED for value in node.operands]
            layouts: list[AxisLayout] = [*operands, *[PARTIAL] * len(node.results)]
            if node.op in EXPERT_OPS:
                layouts[-1 if node.arg("count") else 1] = Split(
                    0, 1, balanced_cuts(node.arg("among"), shares)
                )
            chosen[node] = OpStrategy(tuple(layouts[: len(operands)]), tuple(layouts[len(operands) :]))
        return chosen

    def leaving(self) -> list[Value]:
        """The routed values that are read as true partial sums, but are not."""
        inside = set(self.nodes)
        read = {*self.graph.results}
        for node in self.graph.nodes:
            read.update(own for own in node.operands if not (node in inside and self.takes_routed(node, own)))
        return [
            value for value, origin in self.routed.items() if value in read and value is not origin.result
        ]


def zero_foreign_rows(assignment: Assignment, cluster: Cluster) -> Assignment:
    roles, rewriter = [axis.role for axis in assignment.mesh.axes], Rewriter(assignment)
    if "ep" not in roles:
        return assignment
    axis, experts = roles.index("ep"), Experts(assignment.graph)
    chosen, leaving = experts.strategies(assignment.mesh.axes[axis].shares), experts.leaving()
    assert all(assignment.nodes[node][axis] == strategy for node, strategy in chosen.items())
    for node in dict.fromkeys(assignment.graph.producers[value] for value in leaving):
        inner = [Value.like(value) if value in leaving else value for value in node.results]
        rewriter.replacements[node][replace(node, results=tuple(inner))] = assignment.nodes[node]
        for index, (made, value) in enumerate(zip(inner, node.results, strict=True)):
            if made is not value:
                _zero(rewriter, node, index, made, experts.routed[value], axis)
    return rewriter.finished()


def _zero(rewriter: Rewriter, node: Node, index: int, made: Value, origin: Node, axis: int) -> None:
    assignment, count = rewriter.assignment, origin.arg("among")
    layout, own = result_layout(assignment.nodes[node], index), assignment.nodes[origin][axis].operands[1]
    rows = tuple(entry if isinstance(entry, Split) and entry.dim == 0 else REPLICATED for entry in layout)
    args = made, origin.arg("ids"), rewriter.constant(torch.arange(count, device="cpu"))
    operands = layout, rows, with_axis(assignment.mesh.replicated, axis, own)
    rewriter.add(node, Node(own_rows, args, {}, (node.results[index],)), operands, [layout])


def share_routing(instructions: Sequence[Instruction], context: DeviceContext) -> Sequence[Instruction]:
    """On a GPU, sort a layer's rows by expert once for all its matmuls, and choose the experts in one launch."""
    routed = (expert_matmul, expert_outer, narrow_expert_matmul)
    if not (context.is_gpu and any(isinstance(step, Node) and step.op in routed for step in instructions)):
        return instructions
    routings, changed = dict[tuple[Value, int], Value](), list[Instruction]()
    for step in instructions:
        if isinstance(step, Node) and step.op in routed:
            ids, count = key = step.arg("ids"), step.arg("count") or step.args[1].shape[0]
            if key not in routings:
                routings[key] = Value((count + 1 + ids.shape[0],), torch.int32)
                changed.append(Node(route, (ids, count), {}, (routings[key],), step.module))
            step = replace(step, args=(*step.args, routings[key]))
        elif isinstance(step, Node) and context.numerics == FAST and _is_small_choice(step):
            step = replace(step, op=choose, args=step.args[:2], kwargs={})
        changed.append(step)
    return _with_shares(changed, context)


def _with_shares(instructions: Sequence[Instruction], context: DeviceContext) -> list[Instruction]:
    """Let `choose` compute the experts' shares, since each small kernel costs a decoding step a microsecond.

    best, ids = choose(softmax(x)); best / sum(best)    ->    shares, ids = choose(x, shares=dtype)
    """
    nodes = [step for step in instructions if isinstance(step, Node)]
    makers = {value: node for node in nodes for value in node.results}
    casts = {node.args[0]: node for node in nodes if node.op is aten._to_copy.default}
    readers, changed = count_readers(instructions, context.outputs), dict[Instruction, Node | None]()
    for division in (node for node in nodes if node.op is aten.div.Tensor):
        best, choice, total = division.args[0], makers.get(division.args[0]), makers.get(division.args[1])
        if not (choice and choice.op is choose and best.dtype == torch.float32 and readers[best] == 2):
            continue
        softmax, last = makers.get(choice.args[0]), ((-1,), (best.ndim - 1,))
        if not (softmax and softmax.op is aten._softmax.default and softmax.args[1:2] in last):
            continue
        is_sum = (
            total and total.op is aten.sum.dim_IntList and total.args in [(best, dims, True) for dims in last]
        )
        if not (total and is_sum and readers[total.result] == 1):
            continue
        scores, cast = softmax.args[0], casts.get(division.result)
        if (widening := makers.get(scores)) and widening.op is aten._to_copy.default:
            scores = widening.args[0] if widening.args[0].dtype in _HALVES else scores
        final = cast if cast and cast.result.dtype in _HALVES and readers[division.result] == 1 else division
        args, results = (scores, choice.args[1], final.result.dtype), (final.result, choice.results[1])
        changed |= {
            total: None,
            division: None,
            final: None,
            choice: replace(choice, args=args, results=results),
        }
    return [step for old in instructions if (step := changed.get(old, old) if isinstance(old, Node) else old)]


def _is_small_choice(node: Node) -> bool:
    if node.op is not aten.topk.default or not node.result.ndim or not node.arg("largest"):
        return False
    count, width = node.args[1], node.args[0].shape[-1]
    is_last = node.arg("dim") in (-1, node.result.ndim - 1)
    return (
        is_last and type(count) is type(width) is int and 0 < count <= MOST_CHOICES and width <= MOST_SCORES
    )
