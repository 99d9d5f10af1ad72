"""Give attention back the grouped heads, the causal flag and the packed records that model code expands away.

attention(q, repeat(k), repeat(v), mask=tril(ones), causal=False)  ->  attention(q, k, v, None, causal=True)
"""

from collections import defaultdict

import torch

from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.graph import Graph, Node, Value, ancestors, aten
from shardwise.ir.masks import pattern
from shardwise.ir.packing import Packing, packed_starts, packing
from shardwise.ir.sizes import Sizes, symbols_in
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.exact.attention import EXACT_ATTENTIONS
from shardwise.kernels.invariant.ops import invariant_attention
from shardwise.kernels.packing import is_packed

FUSED_ATTENTIONS = (attention, attention_forward, attention_backward)
ATTENTIONS = (*FUSED_ATTENTIONS, *EXACT_ATTENTIONS, invariant_attention)


def simplify_attention(graph: Graph) -> Graph:
    patterns: dict[Value, str | Value] = {}
    summed = _summed_over_repeats(graph)
    # For the result of each such sum, the gradient that the kernel has summed.
    grouped: dict[Value, Value] = {}

    def step(builder: Builder, node: Node) -> Replacement:
        if node.op not in FUSED_ATTENTIONS:
            if not node.results or node.result not in grouped:
                return None
            return builder.cast(builder.reshape(grouped[node.result], node.result.shape), node.result.dtype)
        query, key, value, mask, causal, scale, *saved = node.args
        short = _unrepeated(builder, key), _unrepeated(builder, value)
        gradients = node.results[1:] if saved else ()
        if short[0].shape[1] == short[1].shape[1] and all(
            gradient in summed and all(total.numel == operand.numel for total in summed[gradient])
            for gradient, operand in zip(gradients, short, strict=False)
        ):
            key, value = short
        if mask is not None and not is_packed(mask):
            # Causal kernels scale the scores after they have hidden some, which only a positive scale keeps hidden.
            mask, causal = _simple_mask(builder, mask, query, key, patterns, scale is None or scale > 0)
        results = tuple(map(Value.like, (query, key, value) if saved else node.results))
        args = (query, key, value, mask, causal, scale, *saved)
        if node.op is attention and is_packed(mask):  # only `attention_forward` takes packed records
            sums = Value(query.shape[:3], torch.promote_types(query.dtype, torch.float32))
            return builder.add(Node(attention_forward, args, {}, (*results, sums), node.module))[0]
        results = builder.add(Node(node.op, args, {}, results, node.module))
        if not saved or results[1].shape == gradients[0].shape:
            return results
        for gradient, result in zip(gradients, results[1:], strict=True):
            grouped.update(dict.fromkeys(summed[gradient], result))
        return results[0], *(builder.full(gradient, 0) for gradient in gradients)  # nothing will read these

    return rewrite(graph, step)


def _summed_over_repeats(graph: Graph) -> dict[Value, list[Value]]:
    """The gradients of keys and values that are only summed over each group's heads, with those sums."""
    readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.results})
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    summed = {}
    for gradient in (
        result for node in graph.nodes if node.op is attention_backward for result in node.results[1:]
    ):
        view, sums = gradient, readers[gradient]
        for op in (aten._to_copy.default, aten.reshape.default):
            if len(sums) == 1 and sums[0] and sums[0].op is op:
                view, sums = sums[0].result, readers[sums[0].result]
        is_grouped = (view.shape[0], *view.shape[-2:]) == (gradient.shape[0], *gradient.shape[2:])
        if is_grouped and all(
            reader and reader.op is aten.sum.dim_IntList and reader.args[1] == (view.ndim - 3,)
            for reader in sums
        ):
            summed[gradient] = [reader.result for reader in sums if reader]
    return summed


def _simple_mask(
    builder: Builder,
    mask: Value,
    query: Value,
    key: Value,
    patterns: dict[Value, str | Value],
    may_be_causal: bool,
) -> tuple[Value | None, bool]:
    """The simplest mask and causal flag that hide the same keys as `mask`."""
    if expansion := builder.made_by(mask, aten.expand.default):
        mask = expansion.operands[0]
    if mask not in patterns:
        found = _analysed(builder, mask)
        patterns[mask] = found if isinstance(found, str) else packed_starts(builder, found)
    known, is_whole = patterns[mask], mask.shape[2:] == (query.shape[2], key.shape[2])
    if known not in ("open", "other") and is_whole and may_be_causal:
        return known if isinstance(known, Value) else None, True
    return None if known == "open" else _additive(builder, mask, query.dtype), False


def _analysed(builder: Builder, mask: Value) -> str | Packing:
    """The proofs compute with numbers. So where sizes vary, a guard does them again for each new call."""

    def analysis(builder: Builder, mask: Value) -> str | Packing:
        kind = pattern(builder, mask)
        return (kind == "other" and packing(builder, mask)) or kind

    own = Builder()
    own.nodes, own.constants = ancestors(builder.nodes, [mask]), builder.constants
    symbols = symbols_in(mask.shape) or next(filter(None, (node.symbols for node in own.nodes)), None)
    if symbols is None:
        return analysis(builder, mask)

    def at(sizes: Sizes) -> str | Packing:
        concrete, renamed = own.at([mask], sizes)
        found, originals = analysis(concrete, renamed[mask]), {new: old for old, new in renamed.items()}
        return found if isinstance(found, str) else found._replace(ids=originals[found.ids])

    if (usual := at(symbols.typical)) != "other":
        kind = usual if isinstance(usual, str) else "packed"
        symbols.tests[f"mask {len(symbols.tests)} is {kind}"] = lambda sizes: at(sizes) == usual
    return usual


def _unrepeated(builder: Builder, heads: Value) -> Value:
    """The groups that `heads` repeats, or `heads` itself."""
    if cast := builder.made_by(heads, aten._to_copy.default):  # autocast casts after the heads are repeated
        groups = _unrepeated(builder, cast.operands[0])
        return heads if groups is cast.operands[0] else builder.cast(groups, heads.dtype)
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


def _additive(builder: Builder, mask: Value, dtype: torch.dtype) -> Value:
    """The kernels take a mask to add. Converting it in the graph lets all layers share the work."""
    if mask.dtype != torch.bool:
        return mask
    shown, hidden = (builder.full(Value((), dtype), fill) for fill in (0.0, -torch.inf))
    return builder.emit(aten.where.self, mask.shape, dtype, mask, shown, hidden)
