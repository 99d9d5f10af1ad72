"""The rule of each op. An op that is not here is decomposed if it can be, and otherwise runs replicated."""

from collections.abc import Hashable
from typing import Any

import torch
from cachetools import FIFOCache

from shardwise.base.errors import Error
from shardwise.ir.graph import Node, Op, aten
from shardwise.ir.sizes import is_exactly
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.cross_entropy import cross_entropy_backward, labelled_score, sum_of_exponentials
from shardwise.kernels.exact.attention import exact_attention, exact_attention_backward
from shardwise.kernels.exact.fixed_point import canonical, from_fixed, magnitude, step_for, to_fixed
from shardwise.kernels.exact.functions import function, power, quotient
from shardwise.kernels.exact.matmuls import (
    digit_matmul,
    expert_digit_matmul,
    expert_digit_outer,
    to_digits,
)
from shardwise.kernels.exact.scatters import add_rows, scatter_sum
from shardwise.kernels.exact.windows import from_windows, to_windows
from shardwise.kernels.experts import expert_matmul, expert_outer, own_rows
from shardwise.kernels.hashing import absorb
from shardwise.kernels.invariant.ops import (
    invariant_attention,
    invariant_matmul,
    invariant_paged_attention,
    key_spans,
)
from shardwise.kernels.packing import record_starts
from shardwise.kernels.paged import paged_attention, read_slots, write_slots
from shardwise.kernels.quantized import IN_BLOCKS
from shardwise.kernels.wide_matmul import wide_matmul
from shardwise.sharding import families
from shardwise.sharding.families import Family, along, blocks, last, line, linear, pointwise, summation
from shardwise.sharding.notation import parse
from shardwise.sharding.rule import Rule

RULES: dict[Op, Family] = {
    # Views and copies, as `canonicalize` spells them.
    aten.reshape.default: linear(families.reshape),
    aten.permute.default: linear(families.permute),
    aten.expand.default: linear(pointwise),
    aten.slice.Tensor: linear(blocks),
    aten.cat.default: linear(blocks),
    aten.alias.default: linear(pointwise),
    aten._to_copy.default: families.cast,
    aten.view_as_complex.default: line("... _ -> ..."),
    aten.view_as_real.default: line("... -> ... _"),
    aten.full.default: pointwise,
    aten.arange.default: families.whole,
    aten.arange.start: families.whole,
    aten.arange.start_step: families.whole,
    # Element-wise ops that are linear, or that lack ATen's `pointwise` tag.
    aten.add.Tensor: linear(pointwise, (0, 1)),
    aten.sub.Tensor: linear(pointwise, (0, 1)),
    aten.mul.Tensor: linear(pointwise, (0,), (1,)),
    aten.mul.Scalar: linear(pointwise),
    aten.div.Tensor: linear(pointwise, (0,)),
    aten.div.Scalar: linear(pointwise),
    aten.neg.default: linear(pointwise),
    absorb: pointwise,
    aten.floor_divide.default: pointwise,
    aten.masked_fill.Tensor: pointwise,
    aten.polar.default: pointwise,
    aten.hardswish.default: pointwise,
    aten._prelu_kernel.default: pointwise,
    # Matmuls and the ops like them.
    aten.mm.default: line("m k, k n -> m n"),
    aten.bmm.default: line("b m k, b k n -> b m n"),
    aten.mv.default: line("m k, k -> m"),
    aten.dot.default: line("k, k -> "),
    aten.addmm.default: lambda node: families.einsum(f"{_tail('m n', node)}, m k, k n -> m n", node, bias=0),
    aten.baddbmm.default: lambda node: families.einsum(
        f"{_tail('b m n', node)}, b m k, b k n -> b m n", node, bias=0
    ),
    aten.linalg_solve_triangular.default: line("... _ _, ... _ _ -> ... _ _"),
    aten.convolution.default: families.convolution,
    aten.embedding.default: line("v d, ... -> ... d"),
    record_starts: line("b _ -> b _"),
    expert_matmul: lambda node: families.experts(
        "t _, e _ n, t -> t n" if node.arg("invariant") else "t k, e k n, t -> t n", node
    ),
    own_rows: line("t ..., t, e -> t ..."),
    attention: families.attention,
    read_slots: line("b _ g _, b _ -> b _ g _"),
    write_slots: line("b _ g _, b _, b _ g _ -> b _ g _"),
    paged_attention: families.paged_attention,
    **dict.fromkeys(IN_BLOCKS, families.in_blocks),
    # Reductions.
    aten.sum.default: linear(summation),
    aten.sum.dim_IntList: linear(summation),
    aten.mean.default: linear(summation),
    aten.mean.dim: linear(summation),
    aten.amax.default: families.maximum,
    aten.amin.default: along("dim"),
    aten.max.dim: along("dim"),
    aten.min.dim: along("dim"),
    aten.argmax.default: along("dim"),
    aten.argmin.default: along("dim"),
    aten.any.dim: along("dim"),
    aten.all.dim: along("dim"),
    aten.prod.dim_int: along("dim"),
    aten.var.correction: along("dim"),
    aten.std.correction: along("dim"),
    aten.var_mean.correction: along("dim"),
    aten.logsumexp.default: along("dim"),
    aten.linalg_vector_norm.default: along("dim"),
    # Ops along some dimensions.
    aten._softmax.default: along("dim"),
    aten._safe_softmax.default: along("dim"),
    aten._log_softmax.default: along("dim"),
    aten.cumsum.default: along("dim"),
    aten.cumprod.default: along("dim"),
    aten.sort.default: along("dim"),
    aten.sort.stable: along("dim"),
    aten.topk.default: along("dim"),
    aten.glu.default: along("dim"),
    aten.flip.default: along("dims"),
    aten.roll.default: along("dims"),
    aten.constant_pad_nd.default: along(lambda node: _padded(node.args[1])),
    aten.reflection_pad1d.default: along(last(1)),
    aten.reflection_pad2d.default: along(last(2)),
    aten.replication_pad1d.default: along(last(1)),
    aten.replication_pad2d.default: along(last(2)),
    # Indexing.
    aten.index.Tensor: families.index,
    aten.index_select.default: families.index_select,
    aten.index_copy.default: along("dim", shared=[1]),
    aten.index_add.default: along("dim", shared=[1]),
    aten.gather.default: along("dim"),
    aten.scatter.src: along("dim"),
    aten.scatter.value: along("dim"),
    aten.scatter_add.default: along("dim"),
    aten.slice_scatter.default: along("dim"),
    aten.select_scatter.default: along("dim"),
    # Norms, pools and resampling.
    aten.native_layer_norm.default: along(lambda node: range(-len(node.args[1]), 0), shared=[1, 2]),
    aten.native_group_norm.default: families.group_norm,
    aten._native_batch_norm_legit_no_training.default: families.batch_norm,
    aten.max_pool2d_with_indices.default: along(last(2)),
    aten.max_pool3d_with_indices.default: along(last(3)),
    aten.avg_pool2d.default: along(last(2)),
    aten.avg_pool3d.default: along(last(3)),
    aten._adaptive_avg_pool2d.default: along(last(2)),
    aten.adaptive_max_pool2d.default: along(last(2)),
    aten.upsample_nearest1d.default: along(last(1)),
    aten.upsample_nearest2d.default: along(last(2)),
    aten.upsample_bilinear2d.default: along(last(2)),
    aten.upsample_bicubic2d.default: along(last(2)),
    # Cross-entropy.
    sum_of_exponentials: line("n c, n _ -> n _"),
    labelled_score: line("n c, c, n -> n"),
    cross_entropy_backward: line("n c, c, n, n _, n _, n -> n c"),
    # Gradients.
    attention_forward: families.attention,
    attention_backward: families.attention,
    wide_matmul: line("m k, k n -> m n"),
    expert_outer: lambda node: families.experts("t k, t n, t -> e k n", node),
    aten.convolution_backward.default: families.convolution_backward,
    aten.embedding_dense_backward.default: families.embedding_backward,
    aten.slice_backward.default: along("dim"),
    aten.index_put.default: families.index_put,
    aten._softmax_backward_data.default: along("dim"),
    aten._log_softmax_backward_data.default: along("dim"),
    aten.native_layer_norm_backward.default: along(lambda node: range(-len(node.args[2]), 0), shared=[4, 5]),
    aten.max_pool2d_with_indices_backward.default: along(last(2)),
    aten.max_pool3d_with_indices_backward.default: along(last(3)),
    aten.avg_pool2d_backward.default: along(last(2)),
    aten.avg_pool3d_backward.default: along(last(3)),
    aten._adaptive_avg_pool2d_backward.default: along(last(2)),
    aten.upsample_nearest1d_backward.default: along(last(1)),
    aten.upsample_nearest2d_backward.default: along(last(2)),
    aten.upsample_bilinear2d_backward.default: along(last(2)),
    aten.upsample_bicubic2d_backward.default: along(last(2)),
    # Invariant numerics, which cut no sum.
    invariant_matmul: lambda node: families.einsum(f"m _, _ n{', n' * bool(node.arg('bias'))} -> m n", node),
    key_spans: line("b _ _ _ -> b _ _"),
    invariant_attention: families.invariant_attention,
    invariant_paged_attention: families.paged_attention,
    # Exact arithmetic. Only integers are summed across devices.
    **dict.fromkeys([step_for, to_fixed, from_fixed, canonical, function, power, quotient], pointwise),
    magnitude: families.maximum,
    to_digits: families.digits,
    digit_matmul: line("... m _ k, ... n _ k -> ... m n"),
    expert_digit_matmul: line("m _ k, e n _ k, m -> m n"),
    expert_digit_outer: lambda node: families.experts("m _ t, n _ t, t -> e m n", node),
    exact_attention: families.exact_attention,
    exact_attention_backward: families.exact_attention,
    add_rows: families.embedding_backward,
    scatter_sum: along("dim"),
    to_windows: lambda node: families.einsum(_windows("b c {0} -> b {0} c _", node), node),
    from_windows: lambda node: families.einsum(_windows("b {0} c _ -> b c {0}", node), node),
}

_REGISTERED: dict[Op, Family] = {}
REGISTERED_LINES: dict[Op, str] = {}  # as the user wrote them
_RULE_OF_SIGNATURE: FIFOCache[Hashable, Rule] = FIFOCache(2**14)


def _tail(names: str, node: Node) -> str:
    """The last of `names`, as many as the first operand has dimensions."""
    return " ".join(names.split()[::-1][: node.operands[0].ndim][::-1])


def _windows(text: str, node: Node) -> str:
    return text.format("_ " * len(node.arg("kernel")))


def _padded(amounts: tuple[int, ...]) -> list[int]:
    return [-1 - index // 2 for index, amount in enumerate(amounts) if not is_exactly(amount, 0)]


def _family(op: Op) -> Family | None:
    family = _REGISTERED.get(op) or RULES.get(op)
    if family is None and op.namespace == "aten" and torch.Tag.pointwise in op.tags:
        return pointwise
    return family


def has_rule(op: Op) -> bool:
    return _family(op) is not None


def is_registered(op: Op) -> bool:
    return op in _REGISTERED


def rule_for(node: Node) -> Rule:
    if (rule := _RULE_OF_SIGNATURE.get(node.signature)) is None:
        try:
            rule = _RULE_OF_SIGNATURE[node.signature] = (_family(node.op) or families.whole)(node)
        except Error as error:
            raise Error(f"{node.op}: {error}; correct it in `sw.register_rule`") from None
    return rule


def register_rule(op: Any, rule: str) -> None:
    """Teach the compiler how `op` may be divided, with a line such as `"m k, k n -> m n"`.

    `op` is the result of `torch.library.custom_op`, a member of `torch.ops`, or a name like `"lib::op"`.
    The line has a term for each tensor argument and result; docs/interface.md gives the notation.
    """
    if isinstance(op, str):
        namespace, _, name = op.replace("::", ".").partition(".")
        op = getattr(getattr(torch.ops, namespace), name, op)
    overload = getattr(op, "_opoverload", None) or getattr(op, "default", op)
    if not hasattr(overload, "_schema"):
        raise Error(f"{op!r} is not a PyTorch op; define it with `torch.library.custom_op` first")
    if not isinstance(rule, str):
        raise Error(f"a rule is a line of text like 'm k, k n -> m n', not {rule!r}")
    parse(rule)
    _REGISTERED[overload], REGISTERED_LINES[overload] = line(rule), rule
    _RULE_OF_SIGNATURE.clear()
