"""Rewrite a graph's forward pass so that a token's bits depend neither on its batch nor on the plan.

    mm(x, w); attention(q, k, v, mask)    ->    invariant_matmul(x, w); invariant_attention(q, k, v, key_spans(mask))

Those ops take nearly all the time. They get kernels and rules that never cut a sum. The other ops take their exact
forms, which no order and no fusion can change. The backward pass stays as it is.
"""

from dataclasses import replace

import torch

from shardwise.base.errors import Error
from shardwise.exact.rewrite import Rewriter, mixtures_in
from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.canonicalize import canonicalize
from shardwise.ir.graph import INVARIANT, SUM, Graph, Node, Value, ancestors, aten
from shardwise.ir.sizes import is_exactly
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_forward
from shardwise.kernels.exact.fixed_point import canonical
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.kernels.invariant.ops import (
    invariant_attention,
    invariant_matmul,
    invariant_paged_attention,
    key_spans,
)
from shardwise.kernels.packing import is_packed
from shardwise.kernels.paged import paged_attention, read_slots, write_slots
from shardwise.kernels.wide_matmul import wide_matmul
from shardwise.sharding.table import rule_for

_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_KEPT = (read_slots, write_slots, expert_outer, wide_matmul)


def invariant(graph: Graph, digits: int) -> Graph:
    wanted = [*graph.outputs, *(value for name, value in graph.updates.items() if not name.startswith(SUM))]
    forward = {result for node in ancestors(graph.nodes, wanted) for result in node.results}
    mixtures, additions = mixtures_in(graph), _additions_to_experts(graph)
    exact_step = Rewriter(digits, INVARIANT).step(graph, mixtures)

    def step(builder: Builder, node: Node) -> Replacement:
        if forward.isdisjoint(node.results) or node.op in _KEPT or "backward" in node.op.__name__:
            return None
        if node.result.dtype in _TYPES and node.result not in mixtures and (own := _uncut(builder, node)):
            return own
        made = exact_step(builder, node)
        if node.result not in additions:
            return made
        assert not isinstance(made, Value)
        return builder.emit(canonical, node.result.shape, node.result.dtype, *(made or builder.add(node)))

    return canonicalize(rewrite(graph, step))


def _additions_to_experts(graph: Graph) -> set[Value]:
    """Under `ep` these may be partial sums, of which two in a row would be added in another order. A float32
    `canonical` completes each."""
    partial, additions = set[Value](), set[Value]()
    for node in graph.nodes:
        is_summed = node.op.overloadpacket is aten.sum and node.result.numel != node.operands[0].numel
        if node.op is expert_matmul or (
            not is_summed and partial.intersection(node.operands) and rule_for(node).linear
        ):
            partial.update(node.results)
            if node.op in (aten.add.Tensor, aten.sub.Tensor) and node.result.dtype == torch.float32:
                additions.add(node.result)
    return additions


def _uncut(builder: Builder, node: Node) -> Replacement:
    op, result = node.op, node.result
    if not all(operand.numel for operand in node.operands):
        return None
    if op in (aten.mm.default, aten.addmm.default) and not node.kwargs:
        *biases, left, right = node.operands
        if not is_exactly(left.shape[1], 1) and all(bias.shape == right.shape[1:] for bias in biases):
            return builder.emit(
                invariant_matmul, result.shape, result.dtype, left, right, next(iter(biases), None)
            )
    if op is expert_matmul:
        return builder.add(replace(node, kwargs={"invariant": True}))
    if op in (attention, attention_forward):
        return _attention(builder, node)
    if op is paged_attention and node.arg("sinks") is None and not node.arg("softcap"):
        return builder.emit(
            invariant_paged_attention, result.shape, result.dtype, *node.args[:5], *node.args[6:8]
        )
    if (
        op is aten.convolution.default
        and result.ndim == 3
        and 1 < node.arg("groups") == node.args[0].shape[1]
    ):
        raise Error(
            f"{op} in {node.module or 'the model'} has no invariant form, since a recurrent layer computes it "
            "in another way when it decodes; use numerics='repeatable'"
        )
    return None


def _attention(builder: Builder, node: Node) -> Replacement:
    query, key, value, mask, causal, scale = node.args
    batch, length = 1 if mask is None else mask.shape[0], query.shape[2]
    hiding = mask or builder.full(Value((1, 1, 1, 1), torch.int32), 0)  # one packed record
    spans = builder.emit(key_spans, (batch, length, 3), torch.int32, hiding, length, key.shape[2], causal)
    args = query, key, value, None if is_packed(mask) else mask, causal, scale, spans
    results = Value.like(node.result), Value(query.shape[:3], torch.float32)
    return builder.add(Node(invariant_attention, args, {}, results, node.module))[: len(node.results)]
