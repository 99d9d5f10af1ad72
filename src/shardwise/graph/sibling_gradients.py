"""Under autocast, add the gradients that sibling matmuls give their input before widening them.

Partial sums of that input's gradient then travel once, in 16 bits.
"""

from shardwise.graph.builder import Builder, Replacement, rewrite, widens
from shardwise.graph.ir import Graph, Node, Value, ancestors, aten


def with_siblings_summed(graph: Graph) -> Graph:
    forward = {node.results for node in ancestors(graph.nodes, graph.outputs)}
    sums: set[Value] = set()

    def narrow_product(builder: Builder, value: Value) -> Value | None:
        cast = builder.made_by(value, aten._to_copy.default)
        if cast is None or not widens(cast):
            return None
        (narrow,) = cast.operands
        product = builder.made_by(
            (builder.made_by(narrow, aten.reshape.default) or cast).operands[0], aten.mm.default
        )
        return narrow if product or narrow in sums else None

    def step(builder: Builder, node: Node) -> Replacement:
        if (
            node.op is not aten.add.Tensor
            or len(node.operands) != 2
            or node.kwargs
            or node.results in forward
        ):
            return None
        one, other = (narrow_product(builder, each) for each in node.operands)
        if not (one and other and (one.shape, one.dtype) == (other.shape, other.dtype)):
            return None
        sums.add(total := builder.emit(aten.add.Tensor, one.shape, one.dtype, one, other))
        return builder.cast(total, node.result.dtype)

    has_casts = any(node.op is aten._to_copy.default and widens(node) for node in graph.nodes)
    return rewrite(graph, step) if has_casts else graph
