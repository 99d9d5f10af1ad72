"""On a GPU, a router's softmax and the division by the sum of its best scores become part of `choose`."""

import pytest
import torch

from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import Node, Value, aten
from shardwise.kernels.experts import choose
from shardwise.lowering.experts import _with_shares
from shardwise.lowering.localize import remove_dead_code
from shardwise.lowering.program import DeviceContext


@pytest.mark.parametrize("keeps_best", [False, True])
def test_the_shares_take_one_op_unless_their_parts_are_read(keeps_best):
    logits, wide, chances = Value((5, 16), torch.bfloat16), *(Value((5, 16), torch.float32) for _ in range(2))
    best, ids, total = Value((5, 4), torch.float32), Value((5, 4), torch.int64), Value((5, 1), torch.float32)
    shares, narrow = Value.like(best), Value((5, 4), torch.bfloat16)
    nodes = [
        Node(aten._to_copy.default, (logits,), {"dtype": torch.float32}, (wide,)),
        Node(aten._softmax.default, (wide, -1, False), {}, (chances,)),
        Node(choose, (chances, 4), {}, (best, ids)),
        Node(aten.sum.dim_IntList, (best, (-1,), True), {}, (total,)),
        Node(aten.div.Tensor, (best, total), {}, (shares,)),
        Node(aten._to_copy.default, (shares,), {"dtype": torch.bfloat16}, (narrow,)),
    ]
    context = DeviceContext([narrow, ids, *[best] * keeps_best])
    changed = remove_dead_code(_with_shares(nodes, context), context)
    assert len(changed) == (len(nodes) if keeps_best else 1)
    found = dict(expected := {logits: (torch.rand(5, 16).argsort() / 4).bfloat16()})
    evaluate(nodes, expected)
    evaluate(changed, found)
    for value in context.outputs:
        torch.testing.assert_close(found[value], expected[value])
