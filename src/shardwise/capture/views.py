"""Carry a write to a view back to its storage.

x[1:3] = y    ->    x = slice_scatter(x, y, 0, 1, 3)
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwise.capture.handle import View
from shardwise.capture.lazy import Lazy
from shardwise.capture.modes import isolated
from shardwise.capture.signature import Meta, Operand, meta_of
from shardwise.ir.graph import aten

Apply = Callable[..., Lazy]  # records an op on lazy values, and returns its first result
_RESHAPES = (aten.reshape, aten.squeeze, aten.unsqueeze, aten._reshape_alias)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split)
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


def written_through(view: View, current: Callable[[View], Lazy], new: Lazy, apply: Apply) -> Lazy:
    """The storage's value after the view has been given the value `new`."""
    while parent := view.parent:
        is_expanded = any(
            size > 1 and not step for size, step in zip(parent.meta.shape, parent.meta.strides, strict=True)
        )
        if is_expanded and parent.parent and (whole := view.whole).meta.dtype is view.meta.dtype:
            # The parent's other copies of the written elements would overwrite them again.
            window = view.meta.shape, view.meta.strides, view.offset - whole.offset
            places = apply(aten.as_strided.default, _numbered(whole.meta, apply), *window)
            return _put(current(whole), places, new, apply)
        new, view = _scattered(view, current(parent), new, apply), parent
    return new


def _scattered(view: View, parent: Lazy, new: Lazy, apply: Apply) -> Lazy:
    """The parent's value after the view has been given the value `new`."""
    signature, whole = view.signature, parent.meta
    op, (_, *rest), kwargs = signature.op, signature.args, signature.kwargs
    is_same_size = math.prod(whole.shape) == math.prod(view.meta.shape)
    if op.overloadpacket in _RESHAPES or (op is aten.expand.default and is_same_size):
        return apply(aten.reshape.default, new, whole.shape)
    if op in (aten.t.default, aten.transpose.int):
        return apply(op, new, *rest)
    if op is aten.permute.default:
        order = [dim % len(whole.shape) for dim in rest[0]]
        return apply(op, new, sorted(range(len(order)), key=order.__getitem__))
    if op is aten.slice.Tensor and whole.shape == view.meta.shape:
        return new
    if op in _SCATTERS:
        return apply(_SCATTERS[op], parent, new, *rest, **kwargs)
    if op is aten.unbind.int:
        return apply(aten.select_scatter.default, parent, new, rest[0] if rest else 0, view.index)
    if op.overloadpacket in _SPLITS:
        dim = rest[1] if len(rest) > 1 else kwargs.get("dim", 0)
        start = sum(part.shape[dim] for part in signature.results[: view.index])
        return apply(aten.slice_scatter.default, parent, new, dim, start, start + view.meta.shape[dim])
    if op is aten.view.dtype:
        return apply(op, new, whole.dtype)
    if op in (aten.view_as_real.default, aten.view_as_complex.default):
        inverse = aten.view_as_complex if op is aten.view_as_real.default else aten.view_as_real
        return apply(inverse.default, apply(aten.clone.default, new, memory_format=torch.contiguous_format))
    return _by_index(view, parent, new, apply)


def _by_index(view: View, parent: Lazy, new: Lazy, apply: Apply) -> Lazy:
    """For any other view, the same op on the elements' numbers says where each belongs."""
    signature, numbers = view.signature, _numbered(view.signature.inputs[0], apply)
    args: Any = [numbers if isinstance(item, Operand) else item for item in signature.args]
    return _put(parent, apply(signature.op, *args, **signature.kwargs), new, apply)


def _numbered(like: Meta, apply: Apply) -> Lazy:
    numbers = apply(aten.reshape.default, apply(aten.arange.default, math.prod(like.shape)), like.shape)
    with isolated():  # `as_strided` counts in memory
        numbers.meta = meta_of(like.empty(torch.device("meta"), torch.int64))
    return numbers


def _put(parent: Lazy, places: Lazy, new: Lazy, apply: Apply) -> Lazy:
    flat, places, items = (apply(aten.reshape.default, value, (-1,)) for value in (parent, places, new))
    return apply(
        aten.reshape.default, apply(aten.index_put.default, flat, [places], items), parent.meta.shape
    )
