"""The places where PyTorch would pass a handle by. They are patched while any model is distributed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.adoption import make_handle
from shardwise.capture.aliases import adopt_with_aliases
from shardwise.capture.assertions import message_of, require
from shardwise.capture.composites import override_composites
from shardwise.capture.handle import Handle, retarget, tape_of, view_of
from shardwise.capture.links import WATCHED, memory_id, note_unseen_write
from shardwise.capture.modes import THREAD, Patches, isolated
from shardwise.capture.on_host import is_dense
from shardwise.capture.scope import follow_backward
from shardwise.ir.graph import aten

_PLAIN_EXPERTS = ("eager", "auto", "batched_mm")


def _get_data(tensor: Tensor) -> Tensor:
    alias = torch_compat.get_data(tensor)
    if isinstance(alias, Handle):
        view_of(alias).storage.is_unversioned = True
    elif WATCHED:
        note_unseen_write(alias, alias)
    return alias


def _set_data(tensor: Tensor, new: Any) -> None:
    if not isinstance(new, Tensor) or not (
        isinstance(tensor, Handle) or isinstance(new, Handle) or THREAD.scope
    ):
        torch_compat.set_data(tensor, new)
    elif isinstance(tensor, Handle):
        _set_data_of_handle(tensor, new)
    elif not THREAD.scope and _may_become_handle(tensor):
        make_handle(tape_of(new), tensor, view_of(new))
    else:
        scope = THREAD.scope
        if scope and is_dense(tensor):
            scope.write_back(memory_id(tensor))
        if isinstance(new, Handle):
            (new,) = tape_of(new).contents([view_of(new)], tensor.device)
        with isolated():
            torch_compat.set_data(tensor, new)
        if scope and (
            view := scope.tape.weight_mirrors.get(id(tensor)) or scope.tape.mirrors.get(id(tensor))
        ):
            view.storage.link.reload(view.storage)
            view.meta = view.storage.value.meta


def _may_become_handle(plain: Tensor) -> bool:
    """One that a `Parallel` watches stays plain."""
    is_usual = type(plain) in (Tensor, torch.nn.Parameter) and plain.is_leaf and is_dense(plain)
    return is_usual and memory_id(plain) not in WATCHED


def _set_data_of_handle(handle: Tensor, new: Tensor) -> None:
    old, tape = view_of(handle), tape_of(handle)
    if not THREAD.scope and _may_become_handle(new) and new.untyped_storage().resizable():
        with isolated():
            adopt_with_aliases(tape, [new])
    tape.before_replacing(old.storage)
    if isinstance(new, Handle) and tape_of(new) is tape:
        view = view_of(new)
        mine, theirs = old.storage, view.storage
        copying = theirs.value.record
        is_copy = copying and copying.signature.op is aten.clone.default and copying.operands[0] is mine.value
        if is_copy and not (mine.link or mine.before or theirs.weight):
            # As after `model.to(device)`. The old storage gets the copy, which is never made if nothing holds it.
            mine.value, theirs.value = theirs.value, mine.value
            mine.weight, theirs.weight = None, mine.weight
            tape.note_storage(mine)
    else:
        with isolated():
            contents = (
                tape_of(new).contents([view_of(new)])[0] if isinstance(new, Handle) else new.detach().clone()
            )
        view = tape.new_view(
            tape.from_host(contents), view_of(new).device if isinstance(new, Handle) else new.device
        )
    retarget(handle, view)


def _reading_memory(method: Callable[..., Any]) -> Callable[..., Any]:
    """`tolist` and `numpy` of a plain tensor, which pass no dispatcher."""

    def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if THREAD.scope and is_dense(tensor):
            THREAD.scope.tape.has_read = True
            THREAD.scope.write_back(memory_id(tensor))
            if view := THREAD.scope.tape.mirrors.get(id(tensor)):
                view.storage.link.version = None if method.__name__ == "numpy" else view.storage.link.version
            with isolated(keeps_grad_mode=True):
                return read(tensor.cpu(), *args, **kwargs)
        result = method(tensor, *args, **kwargs)
        if WATCHED and hasattr(result, "base"):
            note_unseen_write(tensor, result.base)
        return result

    return read


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    """DLPack gets an alias of a watched tensor, which then lives for as long as the other library has the memory."""

    def exported(tensor: Tensor, **options: Any) -> Any:
        if not (THREAD.scope or tensor.requires_grad) and is_dense(tensor) and memory_id(tensor) in WATCHED:
            note_unseen_write(tensor := tensor.detach(), tensor)
        return export(tensor, **options)

    return exported


def _checking_later(check_all: Callable[..., None]) -> Callable[..., None]:
    """`torch._check_tensor_all`, which libraries use."""

    def check(kind: type, condition: Any, message: Callable[[], str] | None = None) -> None:
        if THREAD.scope and isinstance(condition, Handle):
            tape = tape_of(condition)
            if not tape.is_on_host(tape.current(view_of(condition))):
                return require(condition.all(), message_of(message))
        return check_all(kind, condition, message)

    return check


def _in_calls(replacement: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda usual: lambda *args, **kwargs: (replacement if THREAD.scope else usual)(*args, **kwargs)


def _causal_as_given(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch reads the mask to guess this hint. The mask itself gives the same result."""
    return is_causal is True


def _listed() -> list[tuple[Any, str, Callable[[Any], Any]]]:
    override_composites()
    return [
        (Tensor, "data", lambda _: property(_get_data, _set_data)),
        (Tensor, "tolist", _reading_memory),
        (Tensor, "numpy", _reading_memory),
        (Tensor, "__dlpack__", _exporting),
        (*torch_compat.RUN_BACKWARD, follow_backward),
        (*torch_compat.CHECK_TENSOR_ALL, _checking_later),
        (*torch_compat.DETECT_CAUSAL_MASK, _in_calls(_causal_as_given)),
        # No rule can divide the shortcuts of `torch.nn`'s transformer layers.
        (torch.backends.mha, "get_fastpath_enabled", _in_calls(lambda: False)),
    ]


PATCHES = Patches(_listed)


def count_handles_as_traced() -> None:
    """`transformers` then does not read a mask to pick a shortcut, so one graph serves all masks. Its mixtures take
    grouped matmuls, in place of loops over the experts or over chunks of the tokens."""
    helpers: Any = sys.modules.get("transformers.utils.import_utils")
    if (usual := getattr(helpers, "is_fake_tensor", None)) and usual.__module__ != __name__:
        helpers.is_fake_tensor = lambda tensor: THREAD.scope is not None or usual(tensor)
    if "transformers.integrations.moe" in sys.modules:
        _group_experts()


@functools.cache
def _group_experts() -> None:
    from transformers.integrations import moe

    chosen, always = moe.ALL_EXPERTS_FUNCTIONS.get_interface, _in_calls(lambda *_: True)
    moe.ALL_EXPERTS_FUNCTIONS.get_interface = _in_calls(
        lambda name, default: chosen("grouped_mm" if name in _PLAIN_EXPERTS else name, default)
    )(chosen)
    moe.is_torchdynamo_compiling = always(moe.is_torchdynamo_compiling)
    moe._can_use_grouped_mm = always(moe._can_use_grouped_mm)
