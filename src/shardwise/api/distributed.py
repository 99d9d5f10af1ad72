"""`sw.distribute`, which puts a model on devices in place, and `sw.controller`, which gives their owner."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn, optim

from shardwise.api.frameworks import patch_frameworks
from shardwise.api.marks import mark, unmark
from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.adoption import adopt_stored
from shardwise.capture.interrupts import import_whole
from shardwise.capture.modules import plain_model
from shardwise.cluster.parse import Devices
from shardwise.compiler.options import Options, opening
from shardwise.control import closing, lone_reads, placing, schedule
from shardwise.control.controller import Controller
from shardwise.control.executors import early_executor
from shardwise.control.models import Attached
from shardwise.control.recording import reporting, tracing
from shardwise.planner.plan import Plan
from shardwise.planner.strategy import parse_strategy
from shardwise.runtime.stored import Stored
from shardwise.train import resume
from shardwise.train.precision import MASTER
from shardwise.train.weights import Weights

if TYPE_CHECKING:
    from shardwise.serve.request import Completion

Folder = str | os.PathLike[str]
SECONDS_TO_CLOSE = 10.0
_REMEDY = "call `sw.distribute` again"
_SHARED = weakref.WeakKeyDictionary[Controller, Options]()  # each with the options that it was started with


def distribute(
    model: Any,
    devices: Devices = "auto",
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    model_class: type | None = None,
    quantize: str | None = None,
    **options: Any,
) -> Any:
    """Put `model` on `devices`, in place, and return it. Use it as you would on one device.

    `model` may be a checkpoint's name or folder, which `dtype`, `revision`, `model_class` and `quantize` are for.
    The options are those of `parallelize`.
    """
    is_named = isinstance(model, (str, os.PathLike))
    if not is_named and quantize:
        raise Error("`quantize` narrows weights as they are read; give the checkpoint's name or folder")
    if not is_named and (dtype, revision, model_class) != ("auto", None, None):
        raise Error(
            "`dtype`, `revision` and `model_class` are for a checkpoint's name; use `model.to(dtype)`"
        )
    if (
        not is_named
        and (found := attached_to(plain_model(model), whole=False))
        and found.root() is plain_model(model)
    ):
        raise Error("this model is distributed already; call `sw.controller(model).close()` first")
    with opening("distribute", devices, True, options) as chosen, contextlib.ExitStack() as stack:
        controller, origin, stored = _shared_controller(chosen), None, dict[Tensor, Stored]()
        executor = None if controller else stack.enter_context(early_executor(chosen))
        if is_named:
            import_whole("shardwise.hf.model")
            from shardwise.hf.model import open_pretrained

            origin = os.fspath(model), revision
            model, stored = open_pretrained(model, dtype, revision, model_class, quantize)
        if controller is None:
            controller = Controller(plain_model(model), chosen, executor, owns=True, remedy=_REMEDY)
            _SHARED[controller] = chosen
        attached = attach(controller, plain_model(model), stored, origin)
        attached.is_static = chosen.is_static
        if stored and controller.compiler.mesh is None:
            placing.preload(controller)
    if controller.coordinator is not chosen.coordinator:
        chosen.coordinator.close()
    return model


def attach(
    controller: Controller,
    model: nn.Module,
    stored: Mapping[Tensor, Stored],
    origin: tuple[str, str | None] | None,
) -> Attached:
    attached = Attached(controller, model)
    with controller.working():
        adopt_stored(controller, stored)
        attached.scan(model)
    attached.origin = origin
    attached.note_start(model)
    mark(model, attached)
    patch_frameworks()
    return attached


def _shared_controller(chosen: Options) -> Controller | None:
    """One that has these devices and options. A strategy of `auto` takes whatever the other has chosen."""

    def suits(controller: Controller, first: Options) -> bool:
        strategy = (
            chosen.strategy
            if chosen.strategy != parse_strategy("auto", len(chosen.cluster.devices))
            else first.strategy
        )
        return (
            controller.is_open
            and replace(chosen, coordinator=first.coordinator, strategy=strategy, is_static=first.is_static)
            == first
        )

    found = [
        controller
        for controller, first in _SHARED.items()
        if not (chosen.plan or chosen.pin) and suits(controller, first)
    ]
    if not all(chosen.coordinator.gather("looks for its devices", bool(found))):
        return None
    return found[-1]


def attached_to(model: nn.Module, whole: bool = True) -> Attached | None:
    calls = (torch_compat.module_call(module) for module in (model.modules() if whole else [model]))
    found = (getattr(call, "attached", None) for call in calls)
    return next((attached for attached in found if attached and attached.is_open), None)


def controller(model: nn.Module) -> "ModelController":
    """The object that owns the devices of a model that `distribute` returned."""
    attached = attached_to(model) if isinstance(model, nn.Module) else None
    if attached is None:
        raise Error("this model is not distributed; call `sw.distribute` first")
    model = plain_model(model)
    found = attached.controllers.get(id(model)) or ModelController(attached, model)
    attached.controllers[id(model)] = found
    return found


class ModelController:
    """What a distributed model's own methods do not offer. Under `torchrun`, all ranks must make each call."""

    is_disposable = False  # whether every `close` discards, since nothing will use the model afterwards

    def __init__(self, attached: Attached, model: nn.Module) -> None:
        self.model, self._attached, self._controller = model, attached, attached.controller

    @property
    def plan(self) -> Plan:
        """The plan of the model's latest pass, with its backward pass if it had one."""
        controller = self._controller
        if controller.calls_waiting and controller.is_open and controller.coordinator.size == 1:
            with controller.working():
                schedule.compute_held(controller)
        if (plan := self._attached.latest_plan()) is None:
            raise Error("there is no plan before the first call; call the model, or use `sw.plan`")
        return plan

    @contextlib.contextmanager
    def _calling(self, what: str) -> Iterator[None]:
        controller = self._controller
        controller.await_ranks()
        controller.raise_failure()
        if not self._attached.is_open:
            raise Error(f"this model was closed; {controller.remedy}")
        controller.check_open()
        with self._announcing(what):
            yield
            controller.await_ranks()

    def _announcing(self, what: str) -> contextlib.AbstractContextManager[None]:
        """A rank that calls the model instead announces nothing, so this meets it where it waits."""
        controller = self._controller
        with controller.working():
            lone_reads.attend(controller)
        controller.coordinator.gather(f"calls `{what}`")
        return controller.coordinator.together()

    def _inferring(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._calling(what)

    def _call(self, what: str, work: Callable[[], Any]) -> Any:
        with self._calling(what):
            return work()

    def generate_batch(self, prompts: Sequence[Sequence[int]], **settings: Any) -> "list[Completion]":
        """As `Parallel.generate_batch`, with the latest weights."""
        from shardwise.serve.prompts import generate_batch

        with self._inferring("generate_batch"):
            return generate_batch(self.model, self._attached, prompts, settings)

    def _weights(self) -> Weights:
        return Weights(self._attached, self.model)

    def save(self, folder: Folder, optimizer: optim.Optimizer | None = None, extra: Any = None) -> None:
        """Write a checkpoint. `extra` may hold JSON values and tensors."""
        with self._calling("save"):
            resume.save(self._weights(), optimizer, replace(resume.BLANK, extra=extra), folder)

    def load(self, folder: Folder, optimizer: optim.Optimizer | None = None) -> Any:
        """Resume from a checkpoint of any devices and strategy, and return its `extra`."""
        with self._calling("load"):
            saved = resume.load(self._weights(), optimizer, folder)
        for weight, state in optimizer.state.items() if optimizer else ():
            if state.pop(MASTER, None) is not None:  # only a trainer keeps master weights
                state |= {
                    key: item.to(weight.dtype) for key, item in state.items() if getattr(item, "ndim", 0)
                }
        return saved.extra

    def export(self, folder: Folder, merge: bool = False, tokenizer: Any = None) -> None:
        """Write a Hugging Face checkpoint. Of a `peft` model it writes the adapter, unless that is to be merged.

        The tokenizer is by default that of the checkpoint which the model came from.
        """
        from shardwise.hf.inputs import open_tokenizer
        from shardwise.train.export import export

        origin = self._attached.origin
        if tokenizer is None and origin:
            with contextlib.suppress(Error):
                tokenizer = open_tokenizer(*origin)
        self._call("export", lambda: export(self._weights(), folder, merge, tokenizer, origin))

    def weight_hashes(self) -> dict[str, str]:
        """The SHA-256 of each parameter and stored buffer, by name."""
        return self._call("weight_hashes", lambda: self._weights().hashes())

    def trace(self, path: Folder) -> contextlib.AbstractContextManager[None]:
        """Record the work in a `with` block, and write it as a trace that Perfetto opens."""
        return tracing(self._controller, path, partial(self._call, "trace or report"))

    def report(self, path: Folder) -> contextlib.AbstractContextManager[None]:
        """Record the work in a `with` block, and write the plan's report with the timeline of the last pass."""
        call, title = partial(self._call, "trace or report"), type(self.model).__name__
        return reporting(self._controller, path, call, lambda: self.plan, title)

    def close(self, discard: bool = False) -> None:
        """Make all tensors ordinary again, and end the workers unless another model uses them.

        With `discard`, what lies on the devices alone is not fetched, and is lost.
        """
        self._close(keeps_values=not (discard or self.is_disposable))

    def _close(self, keeps_values: bool) -> None:
        try:
            closing.close(self._attached, keeps_values)
        finally:
            if not self._attached.is_open and (root := self._attached.root()) is not None:
                unmark(root, self._attached)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        coordinator = self._controller.coordinator
        if kind and coordinator.control_group:  # ranks that lack this error may never close
            coordinator.patience = coordinator.timeout = min(coordinator.timeout, SECONDS_TO_CLOSE)
        with contextlib.suppress(Error) if kind else contextlib.nullcontext():  # the first error says more
            self.close()

    def __repr__(self) -> str:
        names = ", ".join(device.name for device in self._controller.options.cluster.devices)
        return f"<{type(self.model).__name__} on {names}>"
