"""Handles: tensors whose contents are lazy values. Autograd runs on them as on any tensor.

To PyTorch's C++ every handle is on the CPU, so a model gives the same ops wherever its tensors say that they are.
"""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.lazy import SERIALS, Lazy
from shardwise.capture.modes import THREAD, isolated
from shardwise.capture.signature import CPU, Meta, Signature
from shardwise.ir.graph import leaves

if TYPE_CHECKING:
    from shardwise.capture.tape import Tape

VIEW = "_shardwise_view"  # the one attribute that a handle has of its own


class Storage:
    """What a tensor shares with its views. A write gives it another value.

    `before` is the value that it had before the writes that are still pending. A `link` keeps it equal to a tensor
    in the host's memory. If it `is_unversioned`, autograd may not notice a write, as it does not through `.data`.
    """

    __slots__ = ("__weakref__", "before", "is_unversioned", "link", "tape", "value", "weight")

    def __init__(self, tape: "Tape", value: Lazy) -> None:
        self.tape, self.value = tape, value
        self.before: Lazy | None = None
        self.link: Any = None
        self.weight: Any = None
        self.is_unversioned = False


class View:
    """A whole storage, or result `index` of a view op on `parent`. `value` is valid while the storage holds `root`."""

    __slots__ = ("device", "index", "meta", "offset", "parent", "root", "signature", "storage", "value")
    signature: Signature
    index: int
    root: Lazy
    value: Lazy

    def __init__(self, storage: Storage, meta: Meta, device: torch.device, offset: int = 0) -> None:
        self.storage, self.meta, self.device, self.offset = storage, meta, device, offset
        self.parent: View | None = None

    @property
    def whole(self) -> "View":
        return self.parent.whole if self.parent else self

    def over(self, memory: Tensor) -> Tensor:
        """This view of a plain tensor that is laid out like the whole storage."""
        if self.parent is None:
            return memory
        whole, meta = self.whole, self.meta
        start = (memory.storage_offset() - whole.offset) * whole.meta.dtype.itemsize // meta.dtype.itemsize
        empty = memory.new_empty(0, dtype=meta.dtype)
        return empty.set_(memory.untyped_storage(), start + self.offset, meta.shape, meta.strides)


def view_of(handle: Tensor) -> View:
    return vars(handle)[VIEW]


def tape_of(handle: Tensor) -> "Tape":
    return view_of(handle).storage.tape


def wrap(view: View) -> "Handle":
    meta = view.meta
    handle = torch_compat.wrapper_tensor(Handle, meta.shape, meta.strides, view.offset, None, meta.dtype)
    handle.__dict__[VIEW] = view
    view.storage.tape.note(handle)
    return handle


def retarget(handle: Tensor, view: View) -> None:
    """Make the handle another view, as an assignment to `.data` does."""
    with isolated(), torch.inference_mode(handle.is_inference()):
        torch_compat.set_data(handle, wrap(view))
    vars(handle)[VIEW], view.storage.is_unversioned = view, True
    view.storage.tape.unversioned_write = next(SERIALS)
    view.storage.tape.note(handle)


def _plain(handle: Tensor) -> Tensor:
    """A copy on the CPU."""
    return tape_of(handle).contents([view_of(handle)])[0]


def _exposed(handle: Tensor) -> Tensor:
    return tape_of(handle).expose(view_of(handle))


def _as_plain(name: str) -> Any:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        contents = _plain(self)
        with isolated():
            return getattr(contents, name)(*args, **kwargs)

    return method


class Handle(Tensor):
    """The methods here are those that do not reach `__torch_dispatch__`, or that must know the handle's device."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_first = args and isinstance(args[0], Handle)
        first = args[0] if is_first else next(x for x in leaves((args, kwargs)) if isinstance(x, Handle))
        return tape_of(first).dispatch(THREAD.scope, op, args, kwargs)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Within a call it is the CPU, so that the model takes no path that only one kind of device has."""
        return CPU if THREAD.scope else view_of(self).device

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Every hook on a tensor that is no leaf, or on a node, is registered through this."""
        node = torch_compat.node_of(self)
        tape_of(self).may_have_hooks |= node is not None
        return node

    def retain_grad(self) -> None:
        tape_of(self).may_have_hooks = True
        Tensor.retain_grad(self)

    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_meta = property(lambda self: self.device.type == "meta")

    def as_subclass(self, cls: type) -> Any:
        """An op on a tensor of another subclass asks for this. Its result stays a handle."""
        return self.view_as(self)

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and type(args[0]) is torch.dtype and not kwargs:
            return Tensor.to(self, args[0])
        copies = kwargs.pop("copy", False)
        device, dtype, _, memory_format = torch_compat.parse_to(*args, **kwargs)
        device = args[0].device if args and isinstance(args[0], Tensor) else device
        how: dict[str, Any] = {"memory_format": memory_format} if memory_format else {}
        cast = Tensor.to(self, dtype or self.dtype, copy=copies, **how)
        return cast if device is None or (THREAD.scope and device.type != "meta") else _moved(cast, device)

    def cuda(self, device: Any = None, *_: Any, **__: Any) -> Tensor:
        return self.to("cuda" if device is None else device)

    def cpu(self, *_: Any, **__: Any) -> Tensor:
        moved = _moved(self, CPU)
        if isinstance(moved, Handle) and not (
            THREAD.scope or self.requires_grad or view_of(self).storage.weight
        ):
            tape_of(moved).move_to_host(view_of(moved))
        return moved

    tolist, item = _as_plain("tolist"), _as_plain("item")
    __float__, __int__, __index__ = _as_plain("__float__"), _as_plain("__int__"), _as_plain("__index__")
    __complex__, pin_memory = _as_plain("__complex__"), _as_plain("pin_memory")

    def __bool__(self) -> bool:
        return tape_of(self).truth(self)

    def __iter__(self) -> Iterator[Tensor]:
        """`torch.tensor` reads a list's items with all dispatch to Python switched off."""
        return iter(_plain(self)) if torch_compat.is_python_dispatch_off() else Tensor.__iter__(self)

    def __format__(self, specification: str) -> str:
        if not tape_of(self).has_contents(view_of(self)):
            return repr(self)
        return object.__format__(self, specification) if self.ndim else format(self.item(), specification)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not tape_of(self).has_contents(
            view_of(self)
        ):  # libraries write their messages before any check fails
            return f"tensor(..., size={tuple(self.shape)})"
        contents, notes = _plain(self), [] if self.is_cpu else [f"device='{self.device}'"]
        if self.requires_grad:
            node = torch_compat.node_of(self)
            notes.append(f"grad_fn=<{type(node).__name__}>" if node else "requires_grad=True")
        with isolated():
            text = ", ".join([repr(contents)[:-1], *notes]) + ")"
        return f"Parameter containing:\n{text}" if isinstance(self, torch.nn.Parameter) else text

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
            )
        memory = _exposed(self)
        with isolated():
            return view_of(self).storage.link.lend(memory.numpy())

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__()

    def data_ptr(self) -> int:
        return _exposed(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _exposed(self).untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved is a plain tensor, so that it loads without Shardwise."""
        memory = _exposed(self)
        with isolated():
            is_parameter = isinstance(self, torch.nn.Parameter)
            plain = torch.nn.Parameter(memory, False) if is_parameter else memory.detach()
            vars(plain).update(attributes_of(self))
            return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(vars(self))
        return alias

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        twin = wrap(tape_of(self).copied(view_of(self), memo)).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            torch_compat.mark_as_parameter(twin)
        else:
            twin.grad = copy.deepcopy(self.grad, memo)
            vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        return twin

    def __setitem__(self, index: Any, value: Any) -> None:
        """`x[mask] = token`, for a learned token. PyTorch's gradient would have a row for each place that is picked."""
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if is_mask and index.shape == self.shape[: index.ndim] and isinstance(value, Tensor):
            inner = self.ndim - index.ndim
            leading = max(0, value.ndim - inner)
            if value.requires_grad and value.dtype == self.dtype and value.shape[:leading].numel() == 1:
                token = value.reshape(value.shape[leading:]).expand(self.shape[index.ndim :])
                self.copy_(torch.where(index[(..., *[None] * inner)], token, self))
                return
        Tensor.__setitem__(self, index, value)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the user has set."""
    return {
        name: item for name, item in vars(tensor).items() if name not in (VIEW, torch_compat.PARAMETER_MARK)
    }


def _moved(handle: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type == "meta" and not handle.is_meta:
        with isolated():
            return torch.empty_strided(handle.shape, handle.stride(), dtype=handle.dtype, device=device)
    if (CPU if device.type == "cpu" else device) == view_of(handle).device:
        return handle
    moved = handle.clone()
    view_of(moved).device = CPU if device.type == "cpu" else device
    return moved
