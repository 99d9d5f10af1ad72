"""Prove that an attention mask is `open` or `causal` in every call. Any other is `other`.

A small mask is computed. A larger one is first taken apart into comparisons of a number for each row with one for each
key, and computed only if that proves nothing.
"""

import torch
from torch import Tensor

from shardwise.ir.builder import Builder
from shardwise.ir.evaluate import constant_contents
from shardwise.ir.graph import Node, Value, aten

QUICKLY_COMPUTED, LARGEST_COMPUTED = 2**16, 2**26
CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)
_VIEWS = (aten.expand.default, aten.reshape.default, aten.alias.default)
# Each comparison is written as `sign * left <= sign * right`, or with `<` if it is strict.
ORDERS = {
    aten.le.Tensor: (1, False),
    aten.lt.Tensor: (1, True),
    aten.ge.Tensor: (-1, False),
    aten.gt.Tensor: (-1, True),
}


def pattern(builder: Builder, mask: Value) -> str:
    node = builder.producers.get(mask)
    kind = _of_parts(builder, mask, node) if node and mask.numel > QUICKLY_COMPUTED else "other"
    return _of_contents(_contents(builder, mask)) if kind == "other" else kind


def _of_parts(builder: Builder, mask: Value, node: Node) -> str:
    if node.op in CONJUNCTIONS and all(operand.dtype == torch.bool for operand in node.operands):
        kinds = {_broadcast(builder, operand, mask) for operand in node.operands}
        return next(kind for kind in ("other", "causal", "open") if kind in kinds)
    if node.op is aten.expand.default or (
        node.op in _VIEWS and node.operands[0].shape[-2:] == mask.shape[-2:]
    ):
        return _broadcast(builder, node.operands[0], mask)
    if node.op is aten.where.self and mask.dtype.is_floating_point:
        shown, hidden = (_contents(builder, operand) for operand in node.operands[1:])
        if shown is not None and hidden is not None and not shown.any() and hidden.isneginf().all():
            return _broadcast(builder, node.operands[0], mask)
    return _of_comparison(builder, node) if node.op in (*ORDERS, aten.eq.Tensor) else "other"


def _broadcast(builder: Builder, part: Value, whole: Value) -> str:
    kind = pattern(builder, part)
    return "other" if kind == "causal" and part.shape[-2:] != whole.shape[-2:] else kind


def _contents(builder: Builder, value: Value) -> Tensor | None:
    is_small = value.numel <= LARGEST_COMPUTED
    return constant_contents(builder.nodes, builder.constants, value) if is_small else None


def _of_contents(mask: Tensor | None) -> str:
    if mask is None:
        return "other"
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return "open"
    if mask.ndim < 2 or (mask.dtype != torch.bool and not (visible | mask.isneginf()).all()):
        return "other"
    return "causal" if torch.equal(visible, torch.ones_like(visible).tril()) else "other"


def _of_comparison(builder: Builder, node: Node) -> str:
    sides = [_contents(builder, operand) for operand in node.operands]
    if len(sides) != 2 or any(side is None or side.dtype not in (torch.int32, torch.int64) for side in sides):
        return "other"
    (sign, is_strict), length = ORDERS.get(node.op, (1, False)), node.result.shape[-1]
    keys, rows = torch.atleast_2d(*sides)
    if keys.shape[-2] > 1:
        keys, rows, sign = rows, keys, -sign
    if (keys.shape[-2:], rows.shape[-2:]) != ((1, length), (length, 1)):
        return "other"
    # From here on, a row sees a key if the key's number is at most the row's.
    keys = sign * keys.long()
    rows = sign * rows.long().mT - int(is_strict)
    if node.op is aten.eq.Tensor:
        return "open" if ((keys == keys[..., :1]) & (rows == keys)).all() else "other"
    if (keys.amax(-1, keepdim=True) <= rows).all():
        return "open"
    least_later = keys.flip(-1).cummin(-1).values.flip(-1)[..., 1:]
    is_causal = (keys.cummax(-1).values <= rows).all() and (least_later > rows[..., :-1]).all()
    return "causal" if is_causal else "other"
