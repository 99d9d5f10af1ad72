"""Let a matmul add its result to a sum of gradients itself, which saves writing and reading that result."""

from collections import Counter
from collections.abc import Collection, Sequence

import torch

from shardwise.graph.builder import Builder, widens
from shardwise.graph.ir import Node, Op, Value, aten
from shardwise.kernels.wide_product import add_product, wide_product
from shardwise.lowering.program import Instruction, reads


def adding_products(instructions: Sequence[Instruction], outputs: Collection[Value]) -> list[Instruction]:
    producers = {each.result: each for each in instructions if isinstance(each, Node) and each.results}
    readers = Counter([*outputs, *(value for each in instructions for value in reads(each))])

    def only_for_sum(value: Value, *ops: Op) -> Node | None:
        node = producers.get(value)
        return node if node and node.op in ops and readers[value] == 1 else None

    changed: list[Instruction] = []
    for each in instructions:
        if (
            isinstance(each, Node)
            and each.op is aten.add_.Tensor
            and not each.kwargs
            and len(each.operands) == 2
        ):
            total, term = each.operands
            cast = only_for_sum(term, aten._to_copy.default) if term.dtype == torch.float32 else None
            narrow = cast.operands[0] if cast and widens(cast) else term
            turn = only_for_sum(narrow, aten.permute.default)
            product = only_for_sum(turn.operands[0] if turn else narrow, aten.mm.default, wide_product)
            if product and (total.shape, total.dtype) == (term.shape, term.dtype):
                builder = Builder()
                factors = (
                    [builder.permute(value, (1, 0)) for value in product.operands[::-1]]
                    if turn
                    else product.operands
                )
                changed += [
                    *builder.nodes,
                    Node(add_product, (total, *factors), {}, each.results, product.module),
                ]
                continue
        changed.append(each)
    return changed
