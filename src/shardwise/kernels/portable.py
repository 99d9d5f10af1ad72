"""Pickle programs for a local worker, with the ops that the user's script defines."""

import contextlib
import functools
import importlib
import inspect
import io
import sys
from collections.abc import Callable, Collection, Mapping
from types import FunctionType
from typing import Any

import torch

import shardwise.kernels.attention_gradient
import shardwise.kernels.cross_entropy
import shardwise.kernels.exact.selftest
import shardwise.kernels.fetch
import shardwise.kernels.hashing
import shardwise.kernels.narrow_matmul
import shardwise.kernels.wide_matmul  # noqa: F401
from shardwise.base import torch_compat
from shardwise.base.errors import Error, describe
from shardwise.base.torch_compat import OPDEFS, CustomOpDef, OpOverload, OpOverloadPacket
from shardwise.kernels import own_modules, worker_settings

_LIBRARIES: dict[str, torch.library.Library] = {}
_KERNELS: dict[tuple[OpOverload, str | None], Callable[..., Any]] = {}
_APPLIED: dict[str, worker_settings.AppliedSettings] = {}  # by the op's path
_DISPATCH_KEYS = {None: "CompositeExplicitAutograd", "cpu": "CPU", "cuda": "CUDA"}


def dumps(item: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(item)
    except Exception as error:
        raise Error(
            f"cannot send a custom op to the workers ({describe(error)}); "
            "let it use only objects that can be pickled, or pass `inline=True`"
        ) from error
    return file.getvalue()


def dumps_by_name(item: Any) -> bytes:
    """For a process that has defined the ops itself, and must use its own kernels."""
    file = io.BytesIO()
    _NamingPickler(file).dump(item)
    return file.getvalue()


class _Pickler(worker_settings.WorkerPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._imported: dict[int, worker_settings.Place] = {}  # by id, the workers' own globals

    def reducer_override(self, item: Any) -> Any:
        if id(item) in self._imported:
            return worker_settings.at, (self._imported[id(item)],)
        # `pickle` would look for it in any module that has imported torch, such as the user's script.
        if isinstance(item, torch.memory_format):
            return getattr, (torch, str(item).removeprefix("torch."))
        if isinstance(item, CustomOpDef):
            return _same, (torch_compat.overload_of(item),)
        if isinstance(item, OpOverloadPacket):
            return getattr, (getattr(item, item.overloads()[0]), "overloadpacket")
        if not isinstance(item, OpOverload):
            return super().reducer_override(item)
        if definition := OPDEFS.get(item.name()):
            # The kernels follow as state, because they may refer to the op.
            kernels = kernels_of(definition)
            homes = {torch_compat.module_of(definition), *(kernel.__module__ for kernel in kernels.values())}
            reads = own_modules.Reads(_kernels_in(homes))
            self._imported |= reads.unpicklable
            arguments = (
                str(item),
                str(torch_compat.schema(item)),
                sorted(reads.modules & homes),
                reads.settings,
            )
            kernels = {kind: self._with_stand_ins(kernel) for kind, kernel in kernels.items()}
            return _define, arguments, (kernels, list(reads.settings)), None, None, _implement
        is_builtin = item.namespace in ("aten", "prims", "shardwise")
        return _find, (str(item), *(((), ()) if is_builtin else _origins(item)))

    def _with_stand_ins(self, kernel: Any) -> Any:
        """`reducer_override` never sees a dict or a list, so a copy of the kernel has other globals in their place."""
        own = getattr(kernel, "__globals__", {})
        stand_ins = {
            name: _Imported(self._imported[id(item)])
            for name, item in own.items()
            if type(item) in (dict, list) and id(item) in self._imported
        }
        if not (stand_ins and isinstance(kernel, FunctionType)):
            return kernel
        copy = FunctionType(kernel.__code__, own | stand_ins, None, kernel.__defaults__, kernel.__closure__)
        copy.__kwdefaults__, copy.__dict__ = kernel.__kwdefaults__, kernel.__dict__
        return copy


class _Imported:
    """It is loaded as the worker's own object at that place."""

    def __init__(self, place: worker_settings.Place) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return worker_settings.at, (self.place,)


class _Rerunning(functools.partial[Any]):
    """A kernel inside `AppliedSettings.run`. A worker sends on only the kernel."""


class _NamingPickler(_Pickler):
    def reducer_override(self, item: Any) -> Any:
        return (
            (_find, (str(item), (), ())) if isinstance(item, OpOverload) else super().reducer_override(item)
        )


def kernels_of(definition: CustomOpDef) -> dict[str | None, Callable[..., Any]]:
    """The user's functions, by the kind of device."""
    return {kind: _unwrapped(kernel) for kind, kernel in torch_compat.backend_functions(definition).items()}


def _kernels_in(modules: Collection[str]) -> list[Callable[..., Any]]:
    """Whether the workers import a module must be decided for all its ops, since that defines them all."""
    definitions = (own for own in list(OPDEFS.values()) if torch_compat.module_of(own) in modules)
    return [kernel for definition in definitions for kernel in kernels_of(definition).values()]


@functools.lru_cache(256)
def _unwrapped(kernel: Callable[..., Any]) -> Callable[..., Any]:
    while "fn" not in (variables := inspect.getclosurevars(kernel).nonlocals) or "self" not in variables:
        kernel = kernel.__wrapped__  # type: ignore[attr-defined]
    found = variables["fn"]
    return found.args[0] if isinstance(found, _Rerunning) else found


def _origins(op: OpOverload) -> tuple[list[str], list[str]]:
    """The modules and shared libraries that may have registered the op."""
    sites = torch_compat.dispatch_dump(op.name())
    modules = [
        name
        for name, module in list(sys.modules.items())
        if name == op.namespace or f"at {getattr(module, '__dict__', {}).get('__file__')}:" in sites
    ]
    return [name for name in modules if name != "__main__"], sorted(torch.ops.loaded_libraries)


def _same(op: OpOverload) -> OpOverload:
    return op


def _lookup(path: str) -> Any:
    namespace, name, overload = path.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def _find(path: str, modules: list[str], libraries: list[str]) -> OpOverload:
    for load, names in ((importlib.import_module, modules), (torch.ops.load_library, libraries)):
        for name in names:
            if _lookup(path) is None:
                with contextlib.suppress(ImportError, OSError):
                    load(name)
    if _lookup(path) is None:
        raise Error(
            f"the workers cannot find the op {path}; define it with `torch.library.custom_op` "
            "or in a module that they can import, or pass `inline=True`"
        )
    return _lookup(path)


def _define(path: str, schema: str, homes: list[str], settings: worker_settings.Settings) -> OpOverload:
    """The modules in `homes` may define the op, and could not be imported once it exists."""
    for name in homes:
        importlib.import_module(name)
    _APPLIED[path] = worker_settings.AppliedSettings(settings)
    if path in _LIBRARIES and str(torch_compat.schema(_lookup(path))) != schema:
        torch_compat.destroy(_LIBRARIES.pop(path))
    if _lookup(path) is None:
        _LIBRARIES[path] = torch.library.Library(path.split(".")[0], "FRAGMENT")
        _LIBRARIES[path].define(schema.partition("::")[2])
    return _lookup(path)


def _implement(op: OpOverload, state: tuple[Mapping[str | None, Any], list[worker_settings.Place]]) -> None:
    """The op may have been defined again, as when a notebook's cell is run twice."""
    kernels, places = state
    for kernel in kernels.values():
        worker_settings.share_globals(kernel, places)
    if (applied := _APPLIED[str(op)]).deferred:
        kernels = {kind: _Rerunning(applied.run, kernel) for kind, kernel in kernels.items()}
    if library := _LIBRARIES.get(str(op)):
        for kind, key in _DISPATCH_KEYS.items():
            if kind in kernels and (op, kind) not in _KERNELS:
                library.impl(op, functools.partial(_run_latest, (op, kind)), key)
        _KERNELS.update({(op, kind): kernel for kind, kernel in kernels.items()})
    elif definition := OPDEFS.get(op.name()):
        for kind, kernel in kernels.items():
            definition.register_kernel(kind, kernel)


def _run_latest(key: tuple[OpOverload, str | None], /, *args: Any, **kwargs: Any) -> Any:
    return _KERNELS[key](*args, **kwargs)
