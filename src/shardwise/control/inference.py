"""A call without gradients whose results are plain tensors, as `Parallel` and `Trainer` make it."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.handle import Handle, view_of
from shardwise.capture.interrupts import wait_for
from shardwise.capture.lazy import Awaited, Lazy
from shardwise.capture.links import Guard
from shardwise.capture.modes import naming_the_line
from shardwise.capture.scope import AllAsHandles, with_handles
from shardwise.capture.signature import CPU
from shardwise.capture.structure import flatten
from shardwise.control import releasing, schedule
from shardwise.control.batches import refuse_meta, whole_batch
from shardwise.control.controller import Controller
from shardwise.control.models import Attached

LARGEST_DELIVERED = 2**24  # a larger result stays with the workers, as a handle, until it is read


def infer(
    attached: Attached, model: nn.Module, args: Any, kwargs: Any, at_once: bool, function: Any = None
) -> Callable[[], Any]:
    """Record the call in the caller's thread. The returned function finishes it, in any thread unless `at_once`.

    A `function`, such as a part of the model, is called in the model's place.
    """
    controller = attached.controller
    refuse_meta((args, kwargs), "the arguments")
    args, kwargs = whole_batch((args, kwargs), controller.options)
    is_joined = controller.options.per_rank and controller.coordinator.size > 1
    given = _identity((args, kwargs)) if is_joined else None

    def is_delivered(value: Lazy) -> bool:
        stays = controller.has_workers and controller.coordinator.size == 1
        return not stays or value.meta.nbytes <= LARGEST_DELIVERED

    with controller.lock, torch.inference_mode(False), torch.no_grad():
        key = attached.static_key(model, (args, kwargs)) if at_once and not function else None
        if replayed := attached.replayed(key, model, "", (args, kwargs), is_delivered):
            result, handles, delivered = replayed
            return partial(
                _finished, controller, result, handles, [view_of(h).storage.value for h in handles], delivered
            )

    def start() -> None:
        with controller.working():
            schedule.end_call(controller, call, targets, delivered)

    with (
        controller.lock,
        torch.inference_mode(False),
        torch.no_grad(),
        _undoing_on_failure(attached),
        attached.calling(model, "", (args, kwargs)) as scope,
    ):
        earlier, controller.made = set(map(id, controller.fresh)), []
        is_on_gpu = not controller.owns and attached.device.type == "cuda"
        with naming_the_line(), AllAsHandles() if is_on_gpu else contextlib.nullcontext():
            given_args, given_kwargs = (args, kwargs) if is_on_gpu else with_handles((args, kwargs))
            result = (function or model)(*given_args, **given_kwargs)
        del given_args, given_kwargs
        if scope.device != CPU:
            _name_device(result, scope.device, set())
        is_written = any(storage.weight is None for storage in scope.deferred.values())
        if is_joined and (is_written or _identity((args, kwargs)) != given):
            raise Error(
                "the model changes its arguments, which are joined from all ranks; use batches='whole'"
            )
        with controller.working():
            call, targets = controller.call, schedule.results_of_call(controller, result)
        references = [known for known in (*controller.made, *controller.fresh) if id(known) not in earlier]
        held = (known() for known in references if torch_compat.is_held_by_python(known))
        handles = [handle for handle in held if handle is not None]
        written = {storage.value for storage in scope.deferred.values()}
        delivered = [value for value in targets if is_delivered(value) or value in written]
        if is_started := at_once or bool(written):
            start()
        # Each is a view of the user's own tensor, which the devices may read at any time until the call ends.
        links = [] if is_started else [view.storage.link for view in controller.weight_mirrors.values()]
        guards = [Guard(link) for link in links if not link.is_copied]

    if key and not scope.has_drawn:
        with torch.no_grad():
            attached.note_result(key, model, (args, kwargs), result)

    def finish() -> Any:
        if not is_started:
            with controller.queue.in_background():
                start()
        finished = _finished(controller, result, handles, targets, delivered)
        if any(guard.was_written() for guard in guards):
            raise Error("a weight changed while a submitted call was under way; wait for its future first")
        return finished

    return finish


def _finished(
    controller: Controller,
    result: Any,
    handles: Sequence[Any],
    targets: Sequence[Lazy],
    delivered: Sequence[Lazy],
) -> Any:
    """Wait for the call, and make plain tensors of its handles, apart from those whose values stay on the devices."""
    for awaited in (value.host for value in delivered if isinstance(value.host, Awaited)):
        wait_for(awaited.results)
    with controller.working():
        controller.raise_failure()
        if not delivered:
            controller.finish()
        kept = set(targets).difference(delivered)
        ready = [h for h in handles if isinstance(h, Handle) and view_of(h).storage.value not in kept]
        ready = [handle for handle in ready if not _is_weight(handle)]
        releasing.release(controller, list({id(handle): handle for handle in ready}.values()), set(delivered))
        controller.repeats.is_awaited = True
    return result


def _name_device(item: Any, device: torch.device, seen: set[int]) -> None:
    """An object such as a cache has noted the device of its tensors, which within the call was the CPU."""
    if id(item) in seen or isinstance(item, (torch.Tensor, nn.Module)) or callable(item):
        return
    seen.add(id(item))
    attributes = {} if isinstance(item, ModuleType) else getattr(item, "__dict__", {})
    if isinstance(attributes.get("device"), torch.device) and any(
        isinstance(part, Handle) for part in attributes.values()
    ):
        attributes["device"] = device
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, (list, tuple)) else ()
    for part in (*parts, *attributes.values()):
        _name_device(part, device, seen)


def _is_weight(handle: Any) -> bool:
    weight = view_of(handle).storage.weight
    return weight is not None and weight.tensor() is handle


def _identity(item: Any) -> Any:
    tensors, structure = flatten(item, "the arguments")
    return list(map(id, tensors)), structure


@contextlib.contextmanager
def _undoing_on_failure(attached: Attached) -> Any:
    try:
        yield
    except BaseException:
        schedule.abandon_call(attached.controller)
        raise
    finally:
        attached.controller.made = None
