"""Describe an op as the work that `CostModel` prices: a kind of kernel, its flops and its bytes."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch

from shardwise.ir.attention import ATTENTIONS
from shardwise.ir.graph import Node, Op, Value, aten, leaves
from shardwise.ir.work import FLOPS, flops, rows_of_an_expert, traffic
from shardwise.kernels.attention_gradient import attention_backward
from shardwise.kernels.exact.attention import EXACT_ATTENTIONS, exact_attention_backward
from shardwise.kernels.exact.matmuls import MATMULS
from shardwise.kernels.experts import choose, route
from shardwise.kernels.narrow_matmul import MOST_ROWS, narrow_expert_matmul, narrow_matmul
from shardwise.kernels.quantized import W8A8
from shardwise.sharding.table import has_rule

EXACT_ATTENTION_COST = 6  # against float32: float64 matmuls, and a softmax that is not fused with them
# Ops with these in their names compute more for each byte than an addition does.
_FUNCTIONS = re.compile(
    "exp(?!and)|log|tanh|sigmoid|[ie]lu|erf|softmax|norm|sin|cos|upsample|entropy|hash|index|scatter|max|min|var"
    "|function|power|digits|fixed"
)


class Work(NamedTuple):
    """`side` is the size by which the kernel's curve is read: for a matmul, its shortest side."""

    kernel: str
    dtype: torch.dtype
    flops: float
    bytes: float
    side: float = 0


@cache
def _kernel(op: Op) -> str:
    if op in ATTENTIONS:
        return "attention_backward" if op in (attention_backward, exact_attention_backward) else "attention"
    if op in (aten.convolution.default, aten.convolution_backward.default):
        return op.overloadpacket.__name__
    if op in FLOPS:
        return "matmul"
    if op.is_view:
        return "view"
    if op in (choose, route):
        return "function"
    if op.namespace not in ("aten", "prims", "shardwise") or not has_rule(op):
        return "unknown"
    if "pool" in op.overloadpacket.__name__:
        return "pooling" if "max" in op.overloadpacket.__name__ else "function"
    return "function" if _FUNCTIONS.search(op.overloadpacket.__name__) else "stream"


def is_unknown(node: Node) -> bool:
    return bool(node.results) and _kernel(node.op) == "unknown"


def timed_name(node: Node) -> str:
    """The name of the curve that is measured for an unknown op. The curve is read at the bytes of the op's tensors."""
    settings = [
        leaf for leaf in leaves((node.typical.args, node.typical.kwargs)) if not isinstance(leaf, Value)
    ]
    return f"{node.op}{settings}.{node.result.dtype}"


def sides(node: Node) -> tuple[int, int, int]:
    """A matmul's rows, terms and columns."""
    node = node.typical
    shape = (1, *node.result.shape, 1) if node.result.ndim == 1 else node.result.shape
    rows, columns = shape[-2:]
    if node.arg("among"):  # those of one expert
        own = max(1, round(rows_of_an_expert(node)))
        return (rows, own, columns) if node.arg("count") else (own, node.args[0].shape[-1], columns)
    return rows, flops(node) // max(1, 2 * node.result.numel), columns


def work_of(node: Node) -> Work:
    node = node.typical
    kernel, size = _kernel(node.op), sum(traffic(node))
    if node.op not in FLOPS:
        name = timed_name(node) if is_unknown(node) else kernel
        # These compute 16-bit numbers as float32, the type that their probes use.
        if kernel in ("function", "pooling"):
            pairs = zip(traffic(node), (*node.operands, *node.results), strict=True)
            size = sum(moved * (1 + (value.dtype.itemsize == 2)) for moved, value in pairs)
        return Work(name, node.result.dtype if node.results else torch.float32, 0, size)
    if kernel == "matmul":
        side = min(sides(node))
    elif node.op in ATTENTIONS:
        side = min(node.args[0].shape[2], node.args[1].shape[2])
        kernel = ("causal_" if node.args[4] else "" if node.args[3] is None else "masked_") + kernel
    else:
        weight = node.args[1 + (kernel != "convolution")].shape
        window = math.prod(weight[2:])
        if weight[1] == 1 < node.arg("groups"):
            kernel, side = f"depthwise_{kernel}", window
        else:
            kernel, side = "pointwise_" * (window == 1) + kernel, min(weight[:2])
    return Work(kernel, *arithmetic(node), size, side)


def arithmetic(node: Node) -> tuple[torch.dtype, float]:
    """The type and the number of the operations that would take as long as the node's."""
    if node.op in MATMULS:
        count = node.operands[0].shape[-2]
        return torch.int8, flops(node) * count * (count + 1) / 2
    if node.op in EXACT_ATTENTIONS:
        return torch.float32, flops(node) * EXACT_ATTENTION_COST
    if node.op in (narrow_matmul, narrow_expert_matmul):
        return node.result.dtype, flops(node)
    return node.operands[1].dtype, flops(node)  # the first operand may be a sum


def is_in_fp8(node: Node) -> bool:
    """Whether it rounds its rows to FP8, on a GPU that has that type."""
    may_round = node.op is narrow_matmul and node.arg("may_round") and node.arg("kind") == W8A8
    return may_round and sides(node)[0] > MOST_ROWS


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)
