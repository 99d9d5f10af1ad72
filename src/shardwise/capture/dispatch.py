"""Record one op on handles. This runs for every op of every call, so the common case comes first and does little."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwise.capture import on_host, special
from shardwise.capture.handle import VIEW, Handle, Storage, View, wrap
from shardwise.capture.lazy import Lazy, Record
from shardwise.capture.randomness import has_valid_settings, require_valid_tensors
from shardwise.capture.signature import (
    CPU,
    FILLS,
    Number,
    Operand,
    Result,
    Signature,
    dense_meta,
    infer,
    is_element_wise,
    is_fill,
)
from shardwise.ir.graph import Node, Op, aten, map_leaves, tensors_in

if TYPE_CHECKING:
    from shardwise.capture.scope import Scope
    from shardwise.capture.tape import Tape

MOST_SIGNATURES = 2**14
_NEGATIVE_ZERO = object()  # it equals 0.0, so it counts as a type of its own


class _Traits(NamedTuple):
    """What holds for an op whatever its arguments are."""

    op: Op
    special: Callable[..., Any] | None
    has_numbers: bool


class _NotDense(Exception):
    pass


_TRAITS: dict[int, _Traits] = {}  # by the op's id, since an op's own hash is slow
_SIGNATURES: dict[tuple[Any, ...], Signature] = {}


def _traits(op: Op) -> _Traits:
    traits = _TRAITS[id(op)] = _Traits(op, special.handler_of(op), is_element_wise(op) or is_fill(op))
    return traits


def _scan(tape: "Tape", items: Iterable[Any], key: list[Any], views: list[Any], numbers: Any) -> None:
    """Add what decides the signature to `key`, the tensors to `views`, and to `numbers` those that may change."""
    for item in items:
        kind = type(item)
        if kind is Handle:
            views.append(view := item.__dict__[VIEW])
            key.append(view.meta)
        elif kind is int or kind is float:
            key.append(kind if item or kind is int or math.copysign(1, item) > 0 else _NEGATIVE_ZERO)
            (key if numbers is None else numbers).append(item)
        elif kind is list or kind is tuple:
            if item and type(item[0]) is int:
                key.append(tuple(item))
            else:
                key.append(len(item))
                _scan(tape, item, key, views, None)
        elif kind is Lazy or kind is View:
            views.append(item)
            key.append(item.meta)
        elif isinstance(item, Tensor):
            views.append(view := vars(item)[VIEW] if isinstance(item, Handle) else _mirrored(tape, item))
            key.append(view.meta)
        else:
            key.append(item if kind is not torch.device else item.type == "meta")


def _mirrored(tape: "Tape", plain: Tensor) -> View:
    if id(plain) not in tape.weight_mirrors and not on_host.is_dense(plain):
        raise _NotDense
    return tape.mirror(plain)


def _signature(
    tape: "Tape", traits: _Traits, args: Any, kwargs: Any, views: list[Any], numbers: list[Any]
) -> Signature:
    key, lifted = [id(traits), torch.get_default_dtype()], numbers if traits.has_numbers else None
    _scan(tape, args, key, views, lifted)
    if kwargs:
        key += kwargs
        _scan(tape, kwargs.values(), key, views, lifted)
    try:
        return _SIGNATURES[tuple(key)]
    except KeyError:
        pass
    except TypeError:  # an argument that cannot be hashed
        raise _NotDense from None
    operands, positions = iter(range(len(views))), iter(range(len(numbers)))

    def marked(leaf: Any) -> Any:
        is_device = isinstance(leaf, torch.device)
        return (
            Operand(next(operands)) if isinstance(leaf, (Tensor, Lazy, View)) else CPU if is_device else leaf
        )

    def at_top(item: Any) -> Any:
        is_number = traits.has_numbers and type(item) in (int, float)
        return Number(next(positions)) if is_number else map_leaves(marked, item)

    template = tuple(map(at_top, args)), {name: at_top(item) for name, item in (kwargs or {}).items()}
    template[1].pop("pin_memory", None)
    signature = infer(traits.op, *template, tuple(view.meta for view in views), numbers)
    if signs := [at for at, item in enumerate(key) if item is _NEGATIVE_ZERO]:
        vars(signature)["form"] = f"{signature.form} -0.0 at {signs}"
    signature.needs_host |= on_host.wants_meta(kwargs)
    if len(_SIGNATURES) >= MOST_SIGNATURES:
        _SIGNATURES.clear()
    if not (kwargs and kwargs.get("generator")):  # the key would keep it alive
        _SIGNATURES[tuple(key)] = signature
    return signature


def dispatch(tape: "Tape", scope: "Scope | None", op: Op, args: Any, kwargs: Any) -> Any:
    traits = _TRAITS.get(id(op)) or _traits(op)
    if traits.special is not None:
        result = traits.special(tape, op, *args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
    views: list[View] = []
    numbers: list[Any] = []
    try:
        signature = _signature(tape, traits, args, kwargs, views, numbers)
    except _NotDense:
        return on_host.run(tape, op, args, kwargs or {})
    device = scope.device if scope else CPU
    for view in views:
        if view.storage.tape is not tape:
            return _elsewhere(tape, scope, signature, views, op, args, kwargs)
        if not scope and view.device is not CPU and view.device.type == "cuda":
            device = view.device
    if kwargs and not scope and kwargs.get("device") and op is not aten._to_copy.default:
        device = device if kwargs["device"].type == "cpu" else kwargs["device"]
    if not signature.is_simple:
        return _recorded(tape, scope, signature, views, numbers, device, (op, args, kwargs or {}))
    record = tape.record(signature, [tape.current(view) for view in views], numbers)
    if signature.is_view:
        return _viewed(args[0], views[0], record, 0)
    meta = signature.results[0]
    return wrap(View(Storage(tape, Lazy(meta, record, 0)), meta, device))


def _viewed(source: Tensor, parent: View, record: Record, index: int) -> Tensor:
    signature = record.signature
    meta, offset = signature.results[index], parent.offset
    if meta.dtype is not parent.meta.dtype:
        offset = offset * parent.meta.dtype.itemsize // meta.dtype.itemsize
    view = View(parent.storage, meta, parent.device, offset + signature.offsets[index])
    view.parent, view.signature, view.index = parent, signature, index
    view.root, view.value = parent.storage.value, Lazy(meta, record, index)
    if (
        not (record.is_inside or view.root.record or parent.storage.weight)
        and meta.nbytes < parent.meta.nbytes
    ):
        parent.storage.tape.parts.add(view.value)
    return special.alias_of(source, view)


def _elsewhere(
    tape: "Tape",
    scope: "Scope | None",
    signature: Signature,
    views: Sequence[View],
    op: Op,
    args: Any,
    kwargs: Any,
) -> Any:
    """An op on handles of models that share no devices. One tape records it, and reads the others' values."""
    owner = views[signature.written[0] if signature.written else 0].storage.tape
    if not (signature.written or signature.is_view):
        handles = [view for view in views if view.storage.link is None] or views
        owner = scope.tape if scope and not scope.is_backward else handles[-1].storage.tape

    def imported(leaf: Any) -> Any:
        if not isinstance(leaf, Handle) or (view := vars(leaf)[VIEW]).storage.tape is owner:
            return leaf
        return wrap(owner.new_view(owner.current(view), view.device, view.meta))

    if len({views[at].storage.tape for at in signature.written}) > 1:
        return on_host.run(tape, op, args, kwargs or {})
    return dispatch(owner, scope, op, *map_leaves(imported, (args, kwargs or {})))


def _recorded(
    tape: "Tape",
    scope: "Scope | None",
    signature: Signature,
    views: Sequence[View],
    numbers: list[Any],
    device: torch.device,
    call: tuple[Op, Any, Any],
) -> Any:
    """Any op that writes, draws, fills, or returns other than one tensor."""
    draw = (
        _draw(scope, signature, call) if scope and signature.is_random and not signature.needs_host else None
    )
    tensors = tensors_in(call[1:])
    writes_plain = any(not isinstance(tensors[at], Handle) for at in signature.written) and not scope
    if signature.needs_host or writes_plain or (signature.is_random and not draw):
        return on_host.run(tape, *call)
    if signature.is_fill:
        number = FILLS.get(signature.op, FILLS.get(signature.op.overloadpacket))
        given = numbers[-1] if numbers else signature.args[-1]
        record = _fill(tape, signature, given if number is None else number)
    else:
        operands = [tape.current(view) for view in views[not signature.reads_first :]]
        record = tape.record(signature, [*operands, draw[0]] if draw else operands, numbers)
        numbers += draw[1:] if draw else ()
    count = len(signature.results) - len(signature.written)
    if not signature.results:
        tape.checks.append(record)
    for index, at in enumerate(signature.written, count):
        tape.write(views[at], Lazy(signature.results[index], record, index))
    if signature.is_view:
        results = [_viewed(tensors[0], views[0], record, index) for index in range(count)]
    else:
        values = [Lazy(meta, record, index) for index, meta in enumerate(signature.results[:count])]
        results = [wrap(tape.new_view(value, device)) for value in values]

    def returned(leaf: Any) -> Any:
        return (
            results[leaf.index]
            if type(leaf) is Result
            else tensors[leaf.index]
            if type(leaf) is Operand
            else leaf
        )

    return map_leaves(returned, signature.returned)


def _draw(scope: "Scope", signature: Signature, call: tuple[Op, Any, Any]) -> tuple[Lazy, int] | None:
    node = Node(*call, ())
    draw = scope.draw(signature) if has_valid_settings(node) else None
    if draw and not scope.is_backward:
        with scope:
            require_valid_tensors(node)
    return draw


def _fill(tape: "Tape", signature: Signature, number: Any) -> Record:
    """It does not depend on the tensor that gave it its shape."""
    meta = signature.results[0]
    if (full := signature.expansions.get(type(number))) is None:
        args, results = (meta.shape, Number(0)), (dense_meta(meta.shape, meta.dtype),)
        full = Signature(aten.full.default, args, {"dtype": meta.dtype}, (), results)
        full.is_fill = full.is_element_wise = True
        vars(full)["form"] = full.form + " -0.0" * (str(number) == "-0.0")
        signature.expansions[type(number)] = full
    return tape.record(full, (), [number])


def apply(tape: "Tape", op: Op, *args: Any, **kwargs: Any) -> Lazy:
    """Record an op on lazy values or views that writes to none of them, and return its first result."""
    given: list[Lazy | View] = []
    numbers: list[Any] = []
    signature = _signature(tape, _TRAITS.get(id(op)) or _traits(op), args, kwargs, given, numbers)
    values = [tape.current(item) if isinstance(item, View) else item for item in given]
    assert not (signature.needs_host or signature.written or signature.is_fill), op
    return Lazy(signature.results[0], tape.record(signature, values, numbers), 0)
