"""Let a matmul read its quantized weight itself, so that no wide copy is written.

mm(x, permute(dequantize(codes, scales)))    ->    narrow_matmul(x, codes, scales)

On a CPU only the experts gain, of which few are read. Inductor is faster there for the other weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from shardwise.ir.graph import FAST, Node, Value, aten
from shardwise.kernels.experts import expert_matmul
from shardwise.kernels.narrow_matmul import narrow_expert_matmul, narrow_matmul
from shardwise.kernels.quantized import dequantize
from shardwise.lowering.program import DeviceContext, Instruction


def fuse_dequantizing(instructions: Sequence[Instruction], context: DeviceContext) -> Sequence[Instruction]:
    producers = {step.result: step for step in instructions if isinstance(step, Node) and step.results}

    def fused(node: Node) -> Node:
        if node.op is expert_matmul and (decoding := _decoding(node.args[1], producers)):
            return replace(
                node, op=narrow_expert_matmul, args=(node.args[0], *decoding.args[:5], *node.args[2:])
            )
        if not context.is_gpu or node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return node
        *biases, left, right = node.operands
        if any(bias.shape != right.shape[1:] for bias in biases) or not (
            decoding := _decoding(right, producers)
        ):
            return node
        parts = (() if part is None else (part,) for part in decoding.args[:4])
        may_round = context.numerics == FAST and not context.trains
        return replace(
            node, op=narrow_matmul, args=(left, *parts, tuple(biases), decoding.args[4], may_round)
        )

    return [fused(step) if isinstance(step, Node) else step for step in instructions]


def _decoding(weight: Value, producers: Mapping[Value, Node]) -> Node | None:
    """The `dequantize` of which this is the transposition."""
    is_transposed, swap = False, (*range(weight.ndim - 2), weight.ndim - 1, weight.ndim - 2)
    while node := producers.get(weight):
        if node.op is dequantize:
            return node if is_transposed else None
        is_rounding = node.op is aten._to_copy.default and node.operands[0].dtype == torch.float32
        if node.op is aten.permute.default and node.args[1] == swap:
            is_transposed = not is_transposed
        elif not (is_rounding or node.op is aten.alias.default):
            break
        weight = node.operands[0]
    return None
