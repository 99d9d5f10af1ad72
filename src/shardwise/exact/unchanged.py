"""The ops that need no exact form: they move, compare or choose numbers, or round once as IEEE 754 says."""

import torch

from shardwise.ir.graph import Node, aten
from shardwise.kernels.quantized import dequantize

_MOVE_NAMES = """
    clone full cat stack complex index index_select index_copy gather take flip roll repeat tril triu eye where
    masked_fill masked_scatter slice_scatter select_scatter diagonal_scatter slice_backward diagonal_backward
    narrow_copy diagonal_copy permute_copy unbind_copy unfold_copy im2col pixel_shuffle pixel_unshuffle constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d neg
    conj_physical _conj_physical _efficientzerotensor
"""
_CHOICE_NAMES = """
    abs sign sgn floor ceil trunc frac fmod relu threshold threshold_backward hardtanh hardtanh_backward hardshrink
    hardshrink_backward softshrink_backward heaviside clamp clamp_min clamp_max maximum minimum fmax fmin nan_to_num
    isnan isinf isposinf isneginf isin logical_and logical_or logical_not logical_xor amax amin aminmax max min argmax
    argmin any all searchsorted bucketize _assert_async max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d
"""
_MOVES = {getattr(aten, name) for name in _MOVE_NAMES.split()}
_CHOICES = {*_MOVES, *(getattr(aten, name) for name in _CHOICE_NAMES.split())}
_CHOICES |= {aten.round.default, aten.scatter.src, aten.scatter.value}
_ONE_ROUNDING = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_WIDE = ({torch.float32}, {torch.float64})


def is_unchanged(node: Node) -> bool:
    op = node.op
    packet = node.op.overloadpacket
    types = {value.dtype for value in (*node.operands, *node.results)}
    if node.is_custom or any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in types):
        return False
    if any(dtype.is_complex for dtype in types):
        return (
            node.is_view
            or packet in _MOVES
            or (op in (aten.add.Tensor, aten.sub.Tensor) and node.arg("alpha") == 1)
        )
    if not any(dtype.is_floating_point for dtype in types):
        return True
    if op is dequantize:
        return True
    if op in _ONE_ROUNDING:
        return types in _WIDE and node.arg("alpha") in (None, 1)
    if packet in COMPARISONS:
        return {operand.dtype for operand in node.operands} in _WIDE
    if op is aten.scatter_reduce.two:
        return node.arg("reduce") in ("amax", "amin")
    if op is aten.index_put.default:
        return not node.arg("accumulate")
    return op in _CHOICES or packet in _CHOICES or (node.is_view and op is not aten.view.dtype)
