"""The ops that are not recorded as they come. A handler returns `NotImplemented` to take the usual way."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture import on_host
from shardwise.capture.handle import Handle, View, retarget, view_of, wrap
from shardwise.capture.lazy import Lazy
from shardwise.capture.modes import THREAD, isolated, recording
from shardwise.capture.signature import Meta, dense_meta
from shardwise.ir.graph import Op, aten

if TYPE_CHECKING:
    from shardwise.capture.tape import Tape

LARGEST_LITERAL = 4096


def alias_of(source: Tensor, view: View) -> Tensor:
    """A view is an inference tensor if its source is one, whatever the mode."""
    if torch.is_inference_mode_enabled() == source.is_inference():
        return wrap(view)
    with torch.inference_mode(source.is_inference()):
        return wrap(view)


def _view(tape: "Tape", tensor: Tensor) -> View | None:
    if isinstance(tensor, Handle):
        return view_of(tensor)
    return tape.mirror(tensor) if id(tensor) in tape.weight_mirrors or on_host.is_dense(tensor) else None


def _detach(tape: "Tape", op: Op, source: Tensor) -> Any:
    view = _view(tape, source)
    return NotImplemented if view is None else alias_of(source, view)


def _literal(tape: "Tape", op: Op, source: Tensor) -> Tensor:
    """`torch.tensor([1, 2])` is a constant of the graph until it changes. `torch.from_numpy` must share memory."""
    if isinstance(source, Handle) or not (on_host.is_dense(source) and source.untyped_storage().resizable()):
        return source
    with isolated():
        value = tape.from_host(source.cpu())
        if source.numel() <= LARGEST_LITERAL:
            value.literal = repr(value.host.tolist())
    return wrap(tape.new_view(value, THREAD.scope.device if THREAD.scope else source.device))


def _shared(tape: "Tape", value: Lazy, meta: Meta) -> Lazy | None:
    """A copy of a value that lies on the host alone needs no op. Files give their values in any wider type."""
    if value.host is None or value.buffer is not None or THREAD.scope:
        return None
    if value.meta.dtype == meta.dtype:
        return Lazy(meta, None, host=value.host)
    stored = getattr(value.host, "dtype_in_files", None)
    is_exact = stored and torch.promote_types(stored, value.meta.dtype) == value.meta.dtype
    return Lazy(meta, None, host=value.host) if is_exact and meta.dtype.is_floating_point else None


def _clone(tape: "Tape", op: Op, source: Tensor, **options: Any) -> Any:
    device = options.get("device")
    if device is not None and device.type != "cpu" and not THREAD.scope and isinstance(source, Handle):
        with isolated():  # PyTorch's own C++ wants the tensor there
            return op(view_of(source).storage.tape.contents([view_of(source)])[0], **options)
    if THREAD.scope or not isinstance(source, Handle) or view_of(source).storage.tape is not tape:
        return NotImplemented
    view = view_of(source)
    value = tape.apply(op, view, **options)
    return wrap(tape.new_view(_shared(tape, tape.current(view), value.meta) or value, view.device))


def _copy(tape: "Tape", op: Op, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    """The new value does not depend on the old one."""
    if not (isinstance(target, Handle) or THREAD.scope) or not isinstance(source, Tensor):
        return NotImplemented
    into, given = _view(tape, target), _view(tape, source)
    if into is None or given is None:
        return NotImplemented
    tape = into.storage.tape
    value, meta = tape.current(given), into.meta
    if value.meta.shape != meta.shape:
        while len(value.meta.shape) > len(meta.shape) and value.meta.shape[0] == 1:
            value = tape.apply(aten.squeeze.dim, value, 0)
        value = tape.apply(aten.expand.default, value, meta.shape)
    tape.write(into, _shared(tape, value, meta) or tape.apply(aten._to_copy.default, value, dtype=meta.dtype))
    return target


def _as_strided(
    tape: "Tape", op: Op, source: Any, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Any:
    """It counts in the storage's memory, so it is a view of the whole, whichever view it was given."""
    view = _view(tape, source)
    if view is None:
        return NotImplemented
    whole = view.whole
    first = (view.offset if offset is None else offset) - whole.offset
    last = first + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    order = sorted(zip(whole.meta.strides, whole.meta.shape, strict=True), reverse=True)
    packed = dense_meta([count for _, count in order], whole.meta.dtype)
    is_dense = all(
        count == 1 or step == own for (step, count), own in zip(order, packed.strides, strict=True)
    )
    fits = first >= 0 and last * whole.meta.dtype.itemsize < whole.meta.nbytes and 0 not in size
    if not (is_dense and fits and view.meta.dtype == whole.meta.dtype):
        return on_host.run(tape, op, (source, size, stride, offset), {})
    if view is whole and offset == first:
        return NotImplemented
    base = View(whole.storage, whole.meta, whole.device)
    result = _dispatch(tape, op, alias_of(source, base), size, stride, first)
    view_of(result).parent, view_of(result).offset = whole, whole.offset + first
    return alias_of(source, view_of(result))


def _dispatch(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Any:
    return tape.dispatch(THREAD.scope, op, args, kwargs)


def _in_place_view(tape: "Tape", op: Op, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if isinstance(target, Handle) and op is aten.set_.source_Tensor and isinstance(args[0], Handle):
        retarget(target, view_of(args[0]))
    elif isinstance(target, Handle) and name in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"):
        functional = getattr(getattr(aten, name[:-1]), torch_compat.overload_name(op))
        retarget(target, view_of(_dispatch(tape, functional, target, *args, **kwargs)))
    elif not (name == "resize_" and tuple(args[0]) == target.shape and not kwargs):
        return on_host.run(tape, op, (target, *args), kwargs)
    return target


def _index(tape: "Tape", op: Op, source: Tensor, indices: Sequence[Any]) -> Any:
    """Only a mask is read, and the elements that it picks stay on the devices."""
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return NotImplemented
    numbers: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            numbers.append(index)
        elif index.shape != source.shape[len(numbers) : len(numbers) + index.ndim] or not index.ndim:
            return on_host.run(tape, op, (source, indices), {})
        else:
            (mask,) = tape.contents([view_of(index) if isinstance(index, Handle) else tape.mirror(index)])
            with isolated():
                places = [column.clone() for column in mask.nonzero().unbind(1)]
            numbers += [wrap(tape.new_view(tape.from_host(column))) for column in places]
    return _dispatch(tape, op, source, numbers)


def _masked_select(tape: "Tape", op: Op, source: Tensor, mask: Tensor) -> Any:
    shape = torch.broadcast_shapes(source.shape, mask.shape) or (1,)
    source, mask = (_dispatch(tape, aten.expand.default, tensor, shape) for tensor in (source, mask))
    return _dispatch(tape, aten.index.Tensor, source, [mask])


def _foreach(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Any:
    """One op for each tensor."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    names = {"norm": "linalg_vector_norm", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}
    names |= {"maximum": "clamp_min", "minimum": "clamp_max"}
    if "out" in kwargs or not hasattr(aten, name := names.get(name, name)):
        return on_host.run(tape, op, args, kwargs)
    results = []
    for at in range(len(next(item for item in args if isinstance(item, (list, tuple))))):
        given = [item[at] if isinstance(item, (list, tuple)) else item for item in args]
        options = dict(kwargs)
        if name.startswith("addc") and len(given) == 4:
            factor = given.pop()
            options["value"] = factor[at].item() if isinstance(factor, Tensor) else factor
        with recording(THREAD.scope):
            results.append(getattr(aten, name)(*given, **options))
    return None if name.endswith("_") else results


def _composite(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Any:
    """Autograd takes these apart, so they arrive only where it is switched off."""
    with recording(THREAD.scope):
        return op.decompose(*args, **kwargs)


def _plainly(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Any:
    with torch_compat.without_python_dispatch():
        return op(*args, **kwargs)


def _on_host(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Any:
    return on_host.run(tape, op, args, kwargs)


def _conj(tape: "Tape", op: Op, source: Any) -> Any:
    """Autograd conjugates Python's numbers too."""
    if isinstance(source, Tensor):
        return _dispatch(tape, aten._conj_physical.default, source)
    with isolated(), torch_compat.below_autograd():
        return torch.full((), source.conjugate(), dtype=torch.complex128)


def _as(other: Op) -> Callable[..., Any]:
    return lambda tape, op, *args: _dispatch(tape, other, *args)


HANDLERS: dict[Op, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.alias.default: _detach,
    aten.lift_fresh.default: _literal,
    aten.clone.default: _clone,
    aten._to_copy.default: _clone,
    aten.copy_.default: _copy,
    aten.as_strided.default: _as_strided,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    aten._conj.default: _conj,
    aten._linalg_check_errors.default: _on_host,  # scripts catch these errors
    aten._neg_view.default: _as(aten.neg.default),
    aten._has_compatible_shallow_copy_type.default: lambda *_: True,
    aten.is_same_size.default: lambda tape, op, one, other: one.shape == other.shape,
    aten.is_pinned.default: lambda *_: False,
    aten.record_stream.default: lambda *_: None,
    aten._efficientzerotensor.default: _plainly,
    aten._has_same_storage_numel.default: _plainly,
}


def handler_of(op: Op) -> Callable[..., Any] | None:
    if op in HANDLERS:
        return HANDLERS[op]
    if op.namespace in ("prim", "profiler"):
        return _plainly
    name = op.overloadpacket.__name__
    if op.namespace in ("c10d", "quantized") or name.lstrip("_").startswith(("fused_", "quantize")):
        return _on_host
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_:
        return _in_place_view
    if name.startswith("_foreach_"):
        return _foreach
    return _composite if torch_compat.is_composite(op) else None
