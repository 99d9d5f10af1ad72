"""Attach a model to a controller: give its tensors their names there, and let the controller see its calls."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.base.garbage import collecting_rarely
from shardwise.capture.adoption import count_writes, make_handle
from shardwise.capture.aliases import adopt_with_aliases, separate, watch_aliases
from shardwise.capture.autocast import Autocast, as_bridged
from shardwise.capture.handle import Handle, Storage, View, view_of
from shardwise.capture.interrupts import guard_interrupts
from shardwise.capture.lazy import Lazy
from shardwise.capture.links import WeightMirror
from shardwise.capture.modes import THREAD
from shardwise.capture.modules import named_tensors
from shardwise.capture.on_host import is_dense
from shardwise.capture.patches import count_handles_as_traced
from shardwise.capture.scope import Scope, calling, tensors_among, with_handles
from shardwise.capture.signature import CPU, meta_of
from shardwise.capture.structure import flatten, require_dense
from shardwise.compiler.compiler import fingerprint
from shardwise.control import releasing, schedule
from shardwise.control.batches import device_of
from shardwise.control.buffer_store import Weight
from shardwise.control.controller import Controller
from shardwise.control.replays import Replayed
from shardwise.exact.tables import portable
from shardwise.hf import invariance
from shardwise.ir.graph import INVARIANT
from shardwise.planner.plan import Plan

_SWITCHES = "_disable_adapters", "_adapters_disabled", "_active_adapter", "active_adapter", "merged_adapters"


class Attached:
    """A model on a controller. It does not keep the model alive. The names of its weights start with `prefix`."""

    def __init__(self, controller: Controller, model: nn.Module) -> None:
        self.controller, self.root = controller, weakref.ref(model)
        # A dropped model's names are used again, and so are its programs.
        taken = {other.prefix for other in controller.models if other.root() is not None}
        prefixes = itertools.chain(
            [""] * (not controller.store.weights), map("model {}:".format, itertools.count(2))
        )
        self.prefix: str = next(prefix for prefix in prefixes if prefix not in taken)
        self.plan: Plan | None = None  # of its latest pass
        self.device = CPU  # that its weights name
        self.is_open, self.is_static = True, controller.options.is_static
        self.origin: tuple[str, str | None] | None = None  # the name and the revision of its checkpoint
        self.controllers = weakref.WeakValueDictionary[int, Any]()  # that `sw.controller` has given out
        self._first_values, self._first_attributes = weakref.WeakSet[Lazy](), dict[str, tuple[int, int]]()
        controller.models.add(self)

    def latest_plan(self) -> Plan | None:
        plan = self.plan or self.controller.plan or self.controller.options.plan
        breaks = tuple(self.controller.breaks)
        return replace(plan, breaks=breaks) if plan and breaks else plan

    def note_start(self, model: nn.Module) -> None:
        """From now on, `has_changed` compares with the model as it is."""
        with self.controller.working():
            schedule.settle(self.controller)
            self.scan(model)
        for name, tensor in named_tensors(model).items():
            if isinstance(tensor, Handle):
                self._first_values.add(view_of(tensor).storage.value)
            elif not tensor.is_inference():
                self._first_attributes[name] = id(tensor), torch_compat.version(tensor)

    def has_changed(self, name: str, tensor: Tensor) -> bool:
        """An attribute that is no parameter or buffer counts only if it was there at the start."""
        if isinstance(tensor, Handle) and view_of(tensor).storage.weight:
            return view_of(tensor).storage.value not in self._first_values
        if name not in self._first_attributes or tensor.requires_grad or tensor.is_inference():
            return False
        return self._first_attributes[name] != (id(tensor), torch_compat.version(tensor))

    def copied(self, twin_of: Callable[[nn.Module], Any]) -> "Attached":
        """The same for a deep copy of the model."""
        root: Any = self.root()
        twin = Attached(self.controller, twin_of(root))
        twin.is_static, twin.origin = self.is_static, self.origin
        for module, path in walk(root, ""):
            if (copy := twin_of(module)) is not None:
                torch_compat.set_module_call(copy, _ModuleCall(twin, copy, path))
        return twin

    def scan(self, module: nn.Module, path: str = "") -> list[tuple[nn.Module, str]]:
        """Bring the controller up to date with the modules and tensors from this one down. Returns the modules."""
        controller, modules = self.controller, walk(module, path)
        tensors: dict[int, tuple[str, Tensor]] = {}
        for part, prefix in modules:
            for name, tensor in torch_compat.own_parameters_and_buffers(part).items():
                if tensor is not None and id(tensor) not in tensors and _is_weight(tensor):
                    tensors[id(tensor)] = f"{prefix}.{name}" if prefix else name, tensor
            if controller.owns and getattr(torch_compat.module_call(part), "attached", None) is not self:
                torch_compat.set_module_call(part, _ModuleCall(self, part, prefix))
        views = self._adopted(tensors) if controller.owns else self._mirrored(tensors, not path)
        unnamed = [
            (name, tensor, view)
            for (name, tensor), view in zip(tensors.values(), views, strict=True)
            if not view.storage.weight
        ]
        if unnamed:
            self._name(unnamed, {view.storage for view in views})
        self.device = views[0].device if views else CPU
        return modules

    def _table(self, name: str, tensor: Tensor) -> Tensor:
        """In exact mode, a table that the model has computed must have the same bits on every host."""
        root = self.root()
        is_table = self.controller.is_exact and not isinstance(tensor, (nn.Parameter, Handle))
        with contextlib.suppress(AttributeError):  # the module has another path by now
            return portable(root, name, tensor) if is_table and root is not None else tensor
        return tensor

    def _adopted(self, tensors: Mapping[int, tuple[str, Tensor]]) -> list[View]:
        controller = self.controller
        new = [
            (name, tensor)
            for name, tensor in tensors.values()
            if not isinstance(tensor, Handle) or view_of(tensor).storage.tape is not controller
        ]
        check_values(new)
        for _, tensor in new if controller.parked else ():
            mirror, view = controller.parked.pop(id(tensor), (None, None))
            if mirror and not isinstance(tensor, Handle) and not mirror.is_outdated():
                make_handle(controller, tensor, view)
            del mirror  # or its watch would hide the tensor's aliases from the search below
        new = [
            pair
            for pair in new
            if not isinstance(pair[1], Handle) or view_of(pair[1]).storage.tape is not controller
        ]
        for name, tensor in new:
            if (table := self._table(name, tensor)) is not tensor:
                make_handle(
                    controller, tensor, controller.new_view(controller.from_host(table), tensor.device)
                )
            elif isinstance(tensor, Handle):
                make_handle(controller, tensor)
        adopt_with_aliases(controller, [tensor for _, tensor in new if not isinstance(tensor, Handle)])
        if separate(
            controller, [tensor for _, tensor in tensors.values() if not view_of(tensor).storage.weight]
        ):
            schedule.settle(controller)
        return [view_of(tensor) for _, tensor in tensors.values()]

    def _mirrored(self, tensors: Mapping[int, tuple[str, Tensor]], is_whole: bool) -> list[View]:
        controller, mirrors = self.controller, self.controller.weight_mirrors
        releasing.take_back([tensor for _, tensor in tensors.values() if isinstance(tensor, Handle)])
        new = [pair for key, pair in tensors.items() if key not in mirrors]
        check_values(new)
        for _, tensor in new:
            count_writes(tensor)
        watches = watch_aliases([tensor for _, tensor in new])
        for key, (name, tensor) in tensors.items():
            view = mirrors.get(key)
            if view is None or view.storage.link.is_outdated():
                check_values([(name, tensor)])
                is_borrowed = not (tensor.is_cpu or controller.has_workers)
                link = WeightMirror(tensor, not isinstance(tensor, nn.Parameter), is_borrowed)
                if not isinstance(tensor, nn.Parameter):
                    link.synced.host = self._table(name, link.synced.host)
                storage = view.storage if view else Storage(controller, link.synced)
                storage.link, storage.value, link.synced.weight = link, link.synced, storage.weight
                mirrors[key] = View(storage, link.synced.meta, tensor.device, int(tensor.storage_offset()))
        del watches  # the links hold them now
        for key in mirrors.keys() - tensors.keys() if is_whole else ():
            del mirrors[key]
        return [mirrors[key] for key in tensors]

    def _name(self, unnamed: list[tuple[str, Tensor, View]], in_use: set[Storage]) -> None:
        """A tensor that has taken another's place takes its name too, so that the programs for it stay valid."""
        controller, weights = self.controller, self.controller.store.weights
        for path, tensor, view in unnamed:
            storage, name = view.storage, self.prefix + path
            while storage.weight is None:
                holder = weights[name].storage() if name in weights else None
                if holder is not None and holder.weight is weights[name] and holder in in_use:
                    name += "'"
                    continue
                if holder is not None and holder.weight is weights[name]:
                    holder.weight = None
                is_parameter = isinstance(tensor, nn.Parameter)
                weights[name] = Weight(name, is_parameter, self, weakref.ref(storage), weakref.ref(tensor))
                storage.weight = storage.value.weight = weights[name]
        controller.compiler.parameters = {name for name, weight in weights.items() if weight.is_parameter}
        if not self.prefix and (root := self.root()) is not None:
            controller.compiler.fingerprint = fingerprint(root)

    def begin(self, module: nn.Module, path: str = "") -> list[tuple[nn.Module, str]]:
        """What comes before each call."""
        guard_interrupts()
        self.controller.without_collections.close()
        with self.controller.working():
            schedule.begin_call(self.controller, module)
            count_handles_as_traced()
            return self.scan(module, path)

    @contextlib.contextmanager
    def calling(
        self, module: nn.Module, path: str, arguments: Any, autocast: Autocast | None = None
    ) -> Iterator[Scope]:
        """Record a call. Without `autocast` it follows the caller's."""
        controller = self.controller
        if controller.options.numerics == INVARIANT:
            invariance.check_call(module, arguments, not controller.options.cluster.is_cpu)
        modules = self.begin(module, path)
        device, autocast = self._setting(arguments, autocast)
        if torch.is_grad_enabled():
            controller.without_collections.enter_context(collecting_rarely())
        with (
            contextlib.nullcontext() if controller.owns else followed(modules),
            calling(controller, device, autocast, arguments) as scope,
        ):
            tensors = [
                tensor
                for tensor in tensors_among(arguments)
                if isinstance(tensor, Handle) or is_dense(tensor)
            ]
            controller.repeats.begin(
                (id(module), module.training, torch.is_grad_enabled(), autocast), tensors
            )
            del tensors
            yield scope

    def _setting(self, arguments: Any, autocast: Autocast | None = None) -> tuple[torch.device, Autocast]:
        """The device that a call's results name, and its autocast."""
        options, device = self.controller.options, device_of(arguments, self.device)
        device = self.device if self.controller.owns and self.device.type == "cuda" else device
        autocast = autocast or Autocast.of_caller(device, options.cluster.torch_device)
        return device, autocast.under(options.numerics)

    def static_key(self, module: nn.Module, arguments: Any, trains: bool = False) -> Hashable:
        """Equal for the calls in which the user has promised the same Python. None if there is no such promise."""
        needs_autograd = torch.is_grad_enabled() and not trains
        if not self.is_static or needs_autograd or self.controller.coordinator.control_group:
            return None
        try:
            tensors, structure = flatten(arguments, "the arguments")
        except Error:
            return None
        are_whole = not any(isinstance(tensor, Handle) and view_of(tensor).parent for tensor in tensors)
        are_plainly_given = list(map(id, tensors)) == list(map(id, tensors_among(arguments)))
        key = id(module), module.training, structure, *map(meta_of, tensors), self._setting(arguments)
        return (key, adapter_switches(module)) if are_whole and are_plainly_given else None

    def note_result(self, key: Hashable, module: nn.Module, arguments: Any, result: Any) -> None:
        """A call that has changed its arguments, as it does a cache, cannot be replayed."""
        if key == self.static_key(module, arguments):
            with self.controller.working():
                self.controller.replays.note_call(key, result)

    def replayed(
        self, key: Hashable, module: nn.Module, path: str, arguments: Any, delivers: Any = None
    ) -> Replayed | None:
        """Start a call that has this `static_key` without its Python, if an earlier one allows that."""
        controller = self.controller
        if key not in controller.replays:
            return None
        self.begin(module, path)
        with controller.working():
            controller.calls_waiting.clear()
            device = self._setting(arguments)[0]
            return controller.replays.start(key, tensors_among(arguments), device, delivers)

    def recording(self, autocast: Autocast) -> contextlib.AbstractContextManager[Scope]:
        """A call that is recorded but not run, after `begin`."""
        return calling(self.controller, CPU, autocast.under(self.controller.options.numerics))

    def detach(self) -> None:
        """Until the next scan, the model's modules do not tell the controller of their calls."""
        root = self.root()
        for module in root.modules() if root is not None else ():
            if getattr(torch_compat.module_call(module), "attached", None) is self:
                torch_compat.set_module_call(module, None)


def walk(module: nn.Module, path: str) -> list[tuple[nn.Module, str]]:
    """As `named_modules`, in a fraction of its time."""
    found, pending = dict[int, tuple[nn.Module, str]](), [(module, path)]
    while pending:
        module, path = pending.pop()
        if id(module) not in found:
            found[id(module)] = module, path
            for name, child in reversed(torch_compat.children(module).items()):
                if child is not None:
                    pending.append((child, f"{path}.{name}" if path else name))
    return list(found.values())


def adapter_switches(model: nn.Module) -> Hashable:
    """Which of `peft`'s adapters are on, and how strongly. Scripts change that between calls with equal arguments."""
    found = list[Any]()
    for module, _ in walk(model, "") if "peft" in sys.modules else ():
        attributes = vars(module)
        if switches := [attributes[name] for name in _SWITCHES if name in attributes]:
            scaling = attributes.get("scaling")
            factors = scaling.values() if isinstance(scaling, dict) else ()
            found += str(switches), *(factor for factor in factors if isinstance(factor, (int, float)))
    return tuple(found)


def _is_weight(tensor: Tensor) -> bool:
    """A sparse buffer stays on the host, and what `torch.func` has put in is only a wrapper."""
    if type(tensor) is Handle:
        return True
    return (
        isinstance(tensor, nn.Parameter) or tensor.layout == torch.strided
    ) and not torch_compat.is_functorch_wrapper(tensor)


def check_values(tensors: list[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if not isinstance(tensor, Handle):
            require_dense(tensor)
            if tensor.is_meta:
                raise Error(
                    f"{name} is on the meta device, so it has no values; load it, or use `sw.from_pretrained`"
                )


class _ModuleCall:
    """What calling a module of a distributed model runs. The outermost such call is the model's call."""

    def __init__(self, attached: Attached, module: nn.Module, path: str) -> None:
        self.attached, self.module, self.path = attached, weakref.ref(module), path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope, module = THREAD.scope, self.module()
        assert module is not None
        if scope is not None and scope.tape is self.attached.controller:
            return scope.run_module(module, self.path, args, kwargs)
        if not self.attached.is_open:
            return torch_compat.call_module(module, *args, **kwargs)
        return call_model(self.attached, module, self.path, args, kwargs)


@torch.compiler.disable
def call_model(
    attached: Attached, module: nn.Module, path: str, args: Any, kwargs: Any, function: Any = None
) -> Any:
    """A `function`, which may call the model several times, is called in the module's place."""
    controller = attached.controller
    if torch.jit.is_tracing():
        raise Error(
            "`torch.jit.trace` cannot follow a distributed model; call `sw.controller(model).close()` first"
        )
    controller.raise_failure()
    key = None if function else attached.static_key(module, (args, kwargs))
    if replayed := attached.replayed(key, module, path, (args, kwargs)):
        return as_bridged(replayed.result) if torch.is_autocast_enabled("cuda") else replayed.result
    with attached.calling(module, path, (args, kwargs)) as scope:
        scope.raises_in_caller = key is None
        given_args, given_kwargs = with_handles((args, kwargs))
        result = (
            function(*given_args, **given_kwargs)
            if function
            else scope.run_module(module, path, given_args, given_kwargs)
        )
        del given_args, given_kwargs
        is_cast = THREAD.is_bridged and torch.is_autocast_enabled("cpu")
        is_last = not torch.is_grad_enabled() or (
            not path and not any(handle.requires_grad for handle, _ in controller.pending_handles())
        )
        if is_last and not torch_compat.is_in_functorch():
            with controller.working():
                schedule.end_call(controller, controller.call, schedule.results_of_call(controller, result))
    if key and not scope.has_drawn:
        attached.note_result(key, module, (args, kwargs), result)
    return as_bridged(result) if is_cast else result


class _Followed:
    def __init__(self, module: nn.Module, path: str) -> None:
        self.module, self.path, self.usual = module, path, torch_compat.module_call(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if THREAD.scope is None:
            return (
                self.usual(*args, **kwargs)
                if self.usual
                else torch_compat.call_module(self.module, *args, **kwargs)
            )
        return THREAD.scope.run_module(self.module, self.path, args, kwargs)


@contextlib.contextmanager
def followed(modules: list[tuple[nn.Module, str]]) -> Iterator[None]:
    """For the length of one call, let the modules of a model that stays eager tell the scope their paths."""
    calls = [
        _Followed(*pair) for pair in modules if not isinstance(torch_compat.module_call(pair[0]), _Followed)
    ]
    for call in calls:
        torch_compat.set_module_call(call.module, call)
    try:
        yield
    finally:
        for call in calls:
            torch_compat.set_module_call(call.module, call.usual)
