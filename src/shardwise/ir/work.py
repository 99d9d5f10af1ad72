"""How much arithmetic and memory traffic a node takes."""

import math
from collections.abc import Callable

from shardwise.ir.graph import Node, Op, aten
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.exact.attention import EXACT_ATTENTIONS, exact_attention, exact_attention_backward
from shardwise.kernels.exact.matmuls import (
    digit_matmul,
    expert_digit_matmul,
    expert_digit_outer,
    scaled_matmul,
)
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.kernels.invariant.ops import invariant_attention, invariant_matmul, invariant_paged_attention
from shardwise.kernels.narrow_matmul import narrow_expert_matmul, narrow_matmul
from shardwise.kernels.paged import PAGE_SIZE, paged_attention, read_slots, write_slots, write_slots_
from shardwise.kernels.wide_matmul import add_matmul, wide_matmul


def _matmul(left: int) -> Callable[[Node], int]:
    return lambda node: 2 * node.result.numel * node.args[left].shape[-1]


def rows_of_an_expert(node: Node) -> float:
    """On average."""
    return node.arg("ids").shape[0] / node.arg("among")


def _expert_matmul(node: Node) -> int:
    experts, columns = node.args[1].shape[0], node.result.shape[1]
    return int(2 * experts * rows_of_an_expert(node) * node.args[0].shape[-1] * columns)


def _expert_outer(node: Node) -> int:
    return int(2 * node.result.numel * rows_of_an_expert(node))


def _convolution(node: Node) -> int:
    positions = node.args[0] if node.arg("transposed") else node.result
    return 2 * positions.numel * math.prod(node.args[1].shape[1:])


def _convolution_backward(node: Node) -> int:
    positions = node.args[1] if node.arg("transposed") else node.args[0]
    return 2 * positions.numel * math.prod(node.args[2].shape[1:])


def _attention(with_keys: int, with_values: int) -> Callable[[Node], int]:
    """The arguments count the matmuls that have the keys' head size, and those that have the values'."""

    def count(node: Node) -> int:
        query, key, value = node.args[:3]
        widths = with_keys * key.shape[3] + with_values * value.shape[3]
        rows, keys = query.shape[2], key.shape[2]
        diagonal = min(rows, keys) if node.args[4] else 0
        pairs: float = diagonal * (diagonal + 1) // 2 + (rows - diagonal) * keys
        if diagonal and node.op in (
            *EXACT_ATTENTIONS,
            invariant_attention,
        ):  # its rows may be any part of the sequence
            pairs = rows * (keys + 1) / 2
        return int(2 * math.prod(query.shape[:2]) * pairs * widths)

    return count


FLOPS: dict[Op, Callable[[Node], int]] = {
    **dict.fromkeys(
        [aten.mm.default, aten.bmm.default, aten.mv.default, narrow_matmul, wide_matmul, invariant_matmul],
        _matmul(0),
    ),
    **dict.fromkeys([aten.addmm.default, add_matmul, aten.baddbmm.default], _matmul(1)),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    **dict.fromkeys([expert_matmul, narrow_expert_matmul, expert_digit_matmul], _expert_matmul),
    **dict.fromkeys([expert_outer, expert_digit_outer], _expert_outer),
    **dict.fromkeys([attention, attention_forward, invariant_attention], _attention(1, 1)),
    attention_backward: _attention(3, 2),
    # A matmul of digits counts as the floating-point one that it stands for.
    **dict.fromkeys([digit_matmul, scaled_matmul], _matmul(0)),
    exact_attention: _attention(1, 1),
    exact_attention_backward: _attention(3, 2),
}
EXPERT_OPS = (expert_matmul, expert_outer, expert_digit_matmul, expert_digit_outer)  # those of graphs
LOOKUPS = {aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default}
_CACHE_WRITES = {aten.index_copy.default, aten.index_copy_.default, write_slots, write_slots_}  # in place
TYPICAL_CONTEXT = 512  # the tokens that a row of a paged cache is priced for, if its length varies


def flops(node: Node) -> int:
    """The floating-point operations of a matmul, a convolution or attention; 0 for any other op."""
    return FLOPS[node.op](node.typical) if node.op in FLOPS else 0


def traffic(node: Node) -> list[int]:
    """The bytes that the node reads of each operand, and then writes of each result."""
    sizes = [0 if node.is_view else value.nbytes for value in (*node.operands, *node.results)]
    if node.op in LOOKUPS or node.op is read_slots:
        sizes[0] = min(sizes[0], sizes[-1])
    elif node.op in _CACHE_WRITES:
        sizes[0] = sizes[-1] = 0
    elif node.op in (paged_attention, invariant_paged_attention):
        (cache, table), pages = node.typical.operands[1:3], node.operands[2].shape[2]
        context = pages * PAGE_SIZE if type(pages) is int else TYPICAL_CONTEXT
        context = min(context, node.arg("window") or context)
        sizes[1] = sizes[1] // max(1, cache.shape[1]) * table.shape[1] * context
    elif node.op in (expert_matmul, narrow_expert_matmul, expert_digit_matmul):
        unread = (1 - 1 / node.arg("among")) ** node.typical.result.shape[0]  # the experts that get no row
        sizes = [
            int(size * (1 - unread)) if value.ndim > 2 else size
            for size, value in zip(sizes, (*node.operands, node.result), strict=True)
        ]
    elif node.op is aten.index_add_.default:
        sizes[0] = sizes[-1] = sizes[-2]
    return sizes
