"""What a node becomes on one device's shards. Most ops stay as they are; these carry sizes or positions."""

from collections.abc import Callable, Sequence

import torch

from shardwise.ir.builder import Builder, Replacement
from shardwise.ir.graph import Node, Op, Value, aten
from shardwise.ir.work import EXPERT_OPS
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.exact.scatters import add_rows
from shardwise.lowering.ring_blocks import block
from shardwise.sharding.layout import PARTIAL_MAX
from shardwise.sharding.shards import Shard
from shardwise.sharding.table import rule_for

# Takes the node on local shapes, the node on whole shapes, and the shards of its operands and then its results.
LocalForm = Callable[[Builder, Node, Node, Sequence[Shard]], Replacement]


def on_shards(
    builder: Builder, node: Node, operands: Sequence[Value], shards: Sequence[Shard]
) -> list[Value]:
    """Add what `node` does on these parts of its operands, and give its parts of the results."""
    builder.module, builder.stage = node.module, node.stage
    shapes = [shard.shape for shard in shards[len(operands) :]]
    local = node.on(
        operands, [Value(shape, whole.dtype) for shape, whole in zip(shapes, node.results, strict=True)]
    )
    if node.op in (attention_forward, attention_backward) and shards[1].bands[2]:
        return block(builder, local, shards)
    if rule_for(node).bias is not None and local.result.numel:
        if node.op is aten.index_put.default and not local.operands[-1].numel:
            return [operands[0]]
        # This device's part of the bias counts even if it has no terms to add it to.
        local = local.on(
            operand if operand.numel else _one_zero_term(builder, operand) for operand in local.operands
        )
    pairs = zip((*node.operands, *node.results), (*local.operands, *local.results), strict=True)
    if any(whole.numel and not part.numel for whole, part in pairs) or (
        node.op in LOCAL_FORMS and not local.result.numel
    ):
        # An empty shard gives an empty result, or adds nothing to a sum or a maximum.
        is_maximum = rule_for(node).partial == PARTIAL_MAX and node.result.dtype.is_floating_point
        return [builder.full(result, -torch.inf if is_maximum else 0) for result in local.results]
    made = LOCAL_FORMS[node.op](builder, local, node, shards) if node.op in LOCAL_FORMS else None
    return [made] if isinstance(made, Value) else list(made or builder.add(local))


def _one_zero_term(builder: Builder, empty: Value) -> Value:
    return builder.full(Value(tuple(size or 1 for size in empty.shape), empty.dtype), 0)


def _slice(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Value:
    source, dim, start, stop, step = local.args
    held, size = source.shape[dim], whole.args[0].shape[dim]
    return builder.slice(source, dim, start * held // size, stop * held // size, step)


def _mean(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Value:
    """Each device's mean counts by its share of the terms."""
    (mean,) = builder.add(local)
    terms, all_terms = (node.operands[0].numel // node.result.numel for node in (local, whole))
    if terms == all_terms:
        return mean
    return builder.emit(aten.mul.Tensor, mean.shape, mean.dtype, mean, terms / all_terms)


def _embedding(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Value | None:
    """Rows that lie elsewhere give zeros. An index outside the whole table still fails, in the first lookup."""
    table, indices = local.operands
    result, shard = local.result, shards[0]
    if not shard.bands[0]:
        return None
    rows = torch.full((int(shard.whole[0]), 1), -1, dtype=torch.int32)
    rows[torch.from_numpy(shard.indices(0)), 0] = torch.arange(int(table.shape[0]), dtype=torch.int32)
    column = (*indices.shape, 1)
    row = builder.emit(aten.embedding.default, column, torch.int32, builder.constant(rows), indices)
    absent = builder.emit(aten.lt.Scalar, column, torch.bool, row, 0)
    row = builder.reshape(builder.emit(aten.clamp_min.default, column, torch.int32, row, 0), indices.shape)
    looked_up = builder.emit(aten.embedding.default, result.shape, result.dtype, table, row)
    return builder.emit(aten.masked_fill.Scalar, result.shape, result.dtype, looked_up, absent, 0)


def _embedding_backward(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    """The gradients of rows that lie elsewhere go to one more row, which is left out."""
    (gradient, indices), (count, width), shard = local.operands, local.result.shape, shards[-1]
    if not shard.bands[0]:
        return None
    count = int(count)
    rows = torch.full((int(shard.whole[0]), 1), count)
    rows[torch.from_numpy(shard.indices(0)), 0] = torch.arange(count)
    if local.arg("padding_idx") >= 0:
        rows[local.arg("padding_idx")] = count
    row = builder.emit(
        aten.embedding.default, (*indices.shape, 1), rows.dtype, builder.constant(rows), indices
    )
    arguments = gradient, builder.reshape(row, indices.shape), count + 1, count, False
    return builder.slice(
        builder.emit(local.op, (count + 1, width), local.result.dtype, *arguments), 0, 0, count
    )


def _of_experts(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    """Experts get this device's numbers, and those that lie elsewhere the one after the last."""
    (left, right, ids), among, is_outer = local.operands, local.arg("among"), bool(local.arg("count"))
    shard = shards[-1 if is_outer else 1]
    if not shard.bands[0]:
        return None
    count = int(shard.shape[0])
    numbers = torch.full((among + 1,), count)
    numbers[torch.from_numpy(shard.indices(0))] = torch.arange(count)
    # The ops of a layer share the table, and so their ids and the sort.
    table = next((value for value, known in builder.constants.items() if _is_same(known, numbers)), None)
    ids = builder.emit(aten.clamp.default, ids.shape, ids.dtype, ids, 0, among)
    ids = builder.emit(
        aten.index_select.default, ids.shape, numbers.dtype, table or builder.constant(numbers), 0, ids
    )
    local = local.on([left, right, ids])
    return builder.add(local.with_args(count=count) if is_outer else local)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)


def _convolution(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    groups = local.arg("groups")
    if groups == 1:
        return None
    return builder.add(local.with_args(groups=groups * shards[0].shape[1] // shards[0].whole[1]))


def _dense(builder: Builder, value: Value) -> Value:
    return builder.emit(
        aten.clone.default, value.shape, value.dtype, value, memory_format=torch.contiguous_format
    )


def _group_norm(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    # The kernel takes only dense inputs, which `torch.nn.functional` sees to.
    dense, (rows, channels, *_) = (
        local.on(_dense(builder, operand) for operand in local.operands),
        shards[0].shape,
    )
    return builder.add(dense.with_args(N=rows, C=channels, group=local.results[1].shape[1]))


def _layer_norm_backward(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    """The CPU's kernel reads its statistics as if they were dense."""
    return builder.add(
        local.with_args(**{name: _dense(builder, local.arg(name)) for name in ("mean", "rstd")})
    )


def _upsample_backward(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    return builder.add(local.with_args(input_size=local.result.shape))


def _reinterpret(builder: Builder, local: Node, whole: Node, shards: Sequence[Shard]) -> Replacement:
    """Reading memory as another type needs the dense layout that the model's own tensor had."""
    return builder.add(local.on([_dense(builder, local.args[0])]))


LOCAL_FORMS: dict[Op, LocalForm] = {
    aten.reshape.default: lambda builder, local, *_: builder.reshape(local.args[0], local.result.shape),
    aten.expand.default: lambda builder, local, *_: builder.expand(local.args[0], local.result.shape),
    aten.full.default: lambda builder, local, *_: builder.full(local.result, local.arg("fill_value")),
    aten.slice.Tensor: _slice,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.embedding.default: _embedding,
    aten.embedding_dense_backward.default: _embedding_backward,
    **dict.fromkeys(EXPERT_OPS, _of_experts),
    add_rows: _embedding_backward,
    aten.convolution_backward.default: _convolution,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.slice_backward.default: lambda builder, local, *_: builder.add(
        local.with_args(input_sizes=local.result.shape)
    ),
    aten.upsample_nearest1d_backward.default: _upsample_backward,
    aten.upsample_nearest2d_backward.default: _upsample_backward,
    aten.upsample_bilinear2d_backward.default: _upsample_backward,
    aten.upsample_bicubic2d_backward.default: _upsample_backward,
    aten.convolution.default: _convolution,
    aten.native_group_norm.default: _group_norm,
    aten.view.dtype: _reinterpret,
    aten.view_as_complex.default: _reinterpret,
}
