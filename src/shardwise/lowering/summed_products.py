"""Let a matmul add its result to a sum of gradients itself, which saves writing and reading that result."""

from collections import Counter
from collections.abc import Collection, Sequence

from shardwise.graph.builder import Builder
from shardwise.graph.ir import Node, Value, aten
from shardwise.lowering.program import Instruction, reads


def adding_products(instructions: Sequence[Instruction], outputs: Collection[Value]) -> list[Instruction]:
    producers = {each.result: each for each in instructions if isinstance(each, Node) and each.results}
    readers = Counter([*outputs, *(value for each in instructions for value in reads(each))])

    def only_for_sum(value: Value, op: object) -> Node | None:
        node = producers.get(value)
        return node if node and node.op is op and readers[value] == 1 else None

    changed: list[Instruction] = []
    for each in instructions:
        if (
            isinstance(each, Node)
            and each.op is aten.add_.Tensor
            and not each.kwargs
            and len(each.operands) == 2
        ):
            total, term = each.operands
            turn = only_for_sum(term, aten.permute.default)
            product = only_for_sum(turn.operands[0] if turn else term, aten.mm.default)
            if product and (total.shape, total.dtype) == (term.shape, term.dtype):
                builder = Builder()
                factors = (
                    [builder.permute(value, (1, 0)) for value in product.operands[::-1]]
                    if turn
                    else product.operands
                )
                changed += [
                    *builder.nodes,
                    Node(aten.addmm_.default, (total, *factors), {}, each.results, product.module),
                ]
                continue
        changed.append(each)
    return changed
