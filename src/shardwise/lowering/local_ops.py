"""What a node becomes on one device's shards. Most ops stay as they are; these carry sizes or positions."""

from collections.abc import Callable

import torch

from shardwise.graph.builder import Builder, Replacement
from shardwise.graph.ir import Node, Op, Value, aten
from shardwise.kernels.grouped_matmul import grouped_matmul
from shardwise.sharding.shards import Shard, overlap, shard_of

# Takes the node on local shapes, the node on whole shapes, and the shard of the first operand.
LocalForm = Callable[[Builder, Node, Node, Shard], Replacement]


def _slice(builder: Builder, local: Node, whole: Node, shard: Shard) -> Value:
    source, dim, start, stop, step = local.args
    held, size = source.shape[dim], whole.args[0].shape[dim]
    return builder.slice(source, dim, start * held // size, stop * held // size, step)


def _mean(builder: Builder, local: Node, whole: Node, shard: Shard) -> Value:
    """Each device's mean counts by its share of the terms."""
    (mean,) = builder.add(local)
    terms, all_terms = (node.operands[0].numel // node.result.numel for node in (local, whole))
    if terms == all_terms:
        return mean
    return builder.emit(aten.mul.Tensor, mean.shape, mean.dtype, mean, terms / all_terms)


def _embedding(builder: Builder, local: Node, whole: Node, shard: Shard) -> Value | None:
    """Rows that lie elsewhere give zeros. An index outside the whole table still fails, in the first lookup."""
    table, indices = local.operands
    result = local.result
    if not shard.bands[0]:
        return None
    rows = torch.full((shard.whole[0], 1), -1, dtype=torch.int32)
    rows[torch.from_numpy(shard.indices(0)), 0] = torch.arange(table.shape[0], dtype=torch.int32)
    column = (*indices.shape, 1)
    row = builder.emit(aten.embedding.default, column, torch.int32, builder.constant(rows), indices)
    absent = builder.emit(aten.lt.Scalar, column, torch.bool, row, 0)
    row = builder.reshape(builder.emit(aten.clamp_min.default, column, torch.int32, row, 0), indices.shape)
    found = builder.emit(aten.embedding.default, result.shape, result.dtype, table, row)
    return builder.emit(aten.masked_fill.Scalar, result.shape, result.dtype, found, absent, 0)


def _grouped_matmul(builder: Builder, local: Node, whole: Node, shard: Shard) -> Replacement:
    """Each group ends after those of its rows that this device holds."""
    rows, weights, ends = local.operands
    if not shard.bands[0]:
        return None
    held_before = torch.from_numpy(shard.indices(0).searchsorted(range(shard.whole[0] + 1))).to(ends.dtype)
    ends = builder.emit(
        aten.index_select.default, ends.shape, ends.dtype, builder.constant(held_before), 0, ends
    )
    return builder.add(local.on([rows, weights, ends]))


def _convolution(builder: Builder, local: Node, whole: Node, shard: Shard) -> Replacement:
    groups = local.arg("groups")
    return (
        None
        if groups == 1
        else builder.add(local.with_args(groups=groups * shard.shape[1] // shard.whole[1]))
    )


def _dense(builder: Builder, value: Value) -> Value:
    return builder.emit(
        aten.clone.default, value.shape, value.dtype, value, memory_format=torch.contiguous_format
    )


def _group_norm(builder: Builder, local: Node, whole: Node, shard: Shard) -> Replacement:
    # The kernel takes only dense inputs, which `torch.nn.functional` sees to.
    dense, groups = _dense(builder, local.args[0]), local.results[1].shape[1]
    return builder.add(local.with_args(input=dense, N=shard.shape[0], C=shard.shape[1], group=groups))


def _reinterpret(builder: Builder, local: Node, whole: Node, shard: Shard) -> Replacement:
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
    grouped_matmul: _grouped_matmul,
    aten.convolution.default: _convolution,
    aten.native_group_norm.default: _group_norm,
    aten.view.dtype: _reinterpret,
    aten.view_as_complex.default: _reinterpret,
}


def narrowed(builder: Builder, value: Value, have: Shard, want: Shard) -> Value:
    """The part `want` of a value that holds `have`. They differ along one dimension at most."""
    result = Value(want.shape, value.dtype)
    if result.shape == value.shape or not result.numel:
        return value if result.shape == value.shape else builder.full(result, 0)
    dim = next(dim for dim in range(value.ndim) if value.shape[dim] != result.shape[dim])
    size, pieces = value.shape[dim], overlap(have, want)
    start, period, repeat, length = pieces[0].source[dim]
    if len(pieces) == 1 and repeat == 1:
        return builder.slice(value, dim, start, start + length)
    if len(pieces) == 1 and repeat * period == size and start + length <= period:
        folded = builder.reshape(value, (*value.shape[:dim], repeat, period, *value.shape[dim + 1 :]))
        return builder.reshape(builder.slice(folded, dim + 1, start, start + length), result.shape)
    positions = builder.constant(torch.from_numpy(have.indices(dim).searchsorted(want.indices(dim))))
    return builder.emit(aten.index_select.default, result.shape, value.dtype, value, dim, positions)


NO_SHARD = shard_of(())
