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

_HALVES = (torch.bfloat16, torch.float16)
_TYPES = (*_HALVES, torch.float32)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_VIEWS = (aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor)
_KEPT = (read_slots, write_slots, expert_outer, wide_matmul)


def invariant(graph: Graph, digits: int) -> Graph:
    return canonicalize(rewrite(graph, _Rewriter(graph, digits).step))


class _Rewriter:
    """`unrounded` has the float32 source of each 16-bit result of an element-wise op, with that op's module.

    Products, sums and widening casts read that source, as they do once fast numerics have fused them. Only the ops and
    their modules decide this, so every graph of a model rounds in the same places.
    """

    def __init__(self, graph: Graph, digits: int) -> None:
        updates = (value for name, value in graph.updates.items() if not name.startswith(SUM))
        nodes = ancestors(graph.nodes, [*graph.outputs, *updates])
        self.forward = {result for node in nodes for result in node.results}
        self.mixtures, self.additions = mixtures_in(graph), _additions_to_experts(graph)
        self.exact_step = Rewriter(digits, INVARIANT).step(graph, self.mixtures)
        # How much is left of the sorting by expert depends on the sizes, so these modules round everything.
        self.sorting = {node.module for node in graph.nodes if node.op is expert_matmul}
        self.unrounded = dict[Value, tuple[Value, str]]()

    def step(self, builder: Builder, node: Node) -> Replacement:
        if self.forward.isdisjoint(node.results) or node.op in _KEPT or "backward" in node.op.__name__:
            return None
        result, is_cast = node.result, node.op is aten._to_copy.default
        if result.dtype in _TYPES and result not in self.mixtures and (own := _uncut(builder, node)):
            return own
        if node.op in _VIEWS and node.operands[0] in self.unrounded:
            (view,), (source, module) = builder.add(node), self.unrounded[node.operands[0]]
            self.unrounded[view] = (
                builder.add(node.on([source], [Value(view.shape, source.dtype)]))[0],
                module,
            )
            return view
        if node.op in (*_SUMS, aten.mul.Tensor) or (is_cast and result.dtype == torch.float32):
            node = node.on(self.operand(value, node) for value in node.operands)
        made = self.exact_step(builder, node) or builder.add(node)
        first = made if isinstance(made, Value) else made[0]
        cast = builder.made_by(first, aten._to_copy.default) if first.dtype in _HALVES else None
        source = cast.operands[0] if cast else first
        if result in self.additions and source.dtype == torch.float32:
            source = builder.emit(canonical, source.shape, source.dtype, source)
            made = first = builder.cast(source, first.dtype)
        is_element_wise = is_cast or torch.Tag.pointwise in node.op.tags
        if cast and is_element_wise and source.dtype == torch.float32:
            self.unrounded[first] = source, node.module
        return made

    def operand(self, value: Value, reader: Node) -> Value:
        """What goes further than to a module's parent or child may cross into another graph, and so is rounded. A
        cast must be in a child, such as a norm, so that widened logits are those that a sampler gets."""
        source, module = self.unrounded.get(value, (value, reader.module))
        is_near = reader.module and module == reader.module.rpartition(".")[0]
        if reader.op is not aten._to_copy.default:
            is_near = is_near or reader.module in (module, module.rpartition(".")[0])
        return source if is_near and self.sorting.isdisjoint((module, reader.module)) else value


def _additions_to_experts(graph: Graph) -> set[Value]:
    """Under `ep` these may be partial sums, of which two in a row would be added in another order.
    `canonical` completes each."""
    partial, additions = set[Value](), set[Value]()
    for node in graph.nodes:
        is_summed = node.op.overloadpacket is aten.sum and node.result.numel != node.operands[0].numel
        if node.op is expert_matmul or (
            not is_summed and partial.intersection(node.operands) and rule_for(node).linear
        ):
            partial.update(node.results)
            additions.update(node.results if node.op in _SUMS else ())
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
