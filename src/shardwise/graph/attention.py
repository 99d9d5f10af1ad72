"""Give attention back the grouped heads and the causal flag that model code expands away."""

from functools import partial

import torch

from shardwise.graph.builder import Builder, Replacement, rewrite
from shardwise.graph.evaluate import constant_contents
from shardwise.graph.ir import Graph, Node, Value, aten
from shardwise.kernels.attention import attention

LARGEST_INSPECTED_MASK = 2**26


def simplify_attention(graph: Graph) -> Graph:
    return rewrite(graph, partial(_simplify, patterns={}))


def _simplify(builder: Builder, node: Node, patterns: dict[Value, str]) -> Replacement:
    if node.op is not attention:
        return None
    query, key, value, mask, causal, scale = node.args
    short_key, short_value = _unrepeated(builder, key), _unrepeated(builder, value)
    if short_key.shape[1] == short_value.shape[1]:
        key, value = short_key, short_value
    if mask is not None:
        if expansion := builder.made_by(mask, aten.expand.default):
            mask = expansion.operands[0]
        if mask not in patterns:
            patterns[mask] = _pattern(builder, mask)
        if patterns[mask] == "causal" and mask.shape[2:] == (query.shape[2], key.shape[2]):
            mask, causal = None, True
        elif patterns[mask] == "open":
            mask = None
        else:
            mask = _additive(builder, mask, query.dtype)
    return builder.emit(attention, node.result.shape, query.dtype, query, key, value, mask, causal, scale)


def _unrepeated(builder: Builder, heads: Value) -> Value:
    """The groups that `heads` repeats, or `heads` itself."""
    batch, count, length, width = heads.shape
    merge = builder.made_by(heads, aten.reshape.default)
    expansion = builder.made_by(merge.operands[0] if merge else heads, aten.expand.default)
    if expansion is None:
        return heads
    groups = expansion.operands[0]
    grouped = (batch, groups.shape[1], length, width) if groups.ndim > 1 else None
    repeated = grouped and groups.shape in ((*grouped[:2], 1, length, width), (batch, 1, length, width))
    if grouped and repeated and expansion.result.shape[-2:] == (length, width):
        leading = expansion.result.shape[:2]
        if leading == ((batch, count) if groups.ndim == 4 else grouped[:2]):
            return builder.reshape(groups, grouped)
    return heads


def _pattern(builder: Builder, mask: Value) -> str:
    """`open` or `causal` if the mask is provably that in every call, else `other`."""
    is_small = mask.numel <= LARGEST_INSPECTED_MASK
    tensor = constant_contents(builder.nodes, builder.constants, mask) if is_small else None
    if tensor is None:
        return "other"
    visible = tensor if tensor.dtype == torch.bool else tensor == 0
    if visible.all():
        return "open"
    if tensor.dtype != torch.bool and not (visible | tensor.isneginf()).all():
        return "other"
    return "causal" if torch.equal(visible, torch.ones_like(visible).tril()) else "other"


def _additive(builder: Builder, mask: Value, dtype: torch.dtype) -> Value:
    """The kernels take a mask to add. Converting it in the graph lets all layers share the work."""
    if mask.dtype != torch.bool:
        return mask
    shown, hidden = (builder.full(Value((), dtype), fill) for fill in (0.0, -torch.inf))
    return builder.emit(aten.where.self, mask.shape, dtype, mask, shown, hidden)
