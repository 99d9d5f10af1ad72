"""End a model's time on its devices, so that nothing that was computed there is lost."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from shardwise.base.errors import Error
from shardwise.capture.handle import Handle, View, view_of
from shardwise.control import gradients, placing, releasing, schedule
from shardwise.control.contents import as_failure
from shardwise.control.controller import Controller
from shardwise.control.models import Attached
from shardwise.runtime.stored import Stored

# Beyond this many bytes, quantized weights stay in their files, and are dequantized when something reads them.
MOST_WIDENED = 2**28


def park(attached: Attached, others: Sequence[Tensor] = ()) -> None:
    """Make the model's weights plain tensors, and these others. Its next call on the devices takes them back."""
    controller = attached.controller
    with controller.working():
        controller.finish()
        schedule.settle(controller)
        weights = [
            weight.tensor() for weight in controller.store.weights.values() if weight.model is attached
        ]
        attached.detach()
        releasing.release(
            controller, releasing.with_gradients([h for h in (*weights, *others) if isinstance(h, Handle)])
        )


def close(attached: Attached, keeps_values: bool = True) -> None:
    """A failure of earlier work is raised at the end. After Ctrl-C, closing again goes on where this one stopped."""
    controller, failures = attached.controller, list[Error]()
    others = [model for model in controller.models if model is not attached and model.root() is not None]
    if not attached.is_open:
        return
    # Each stage is tried whatever became of those before it, since the last one saves the weights.
    stages: list[Callable[[], None]] = (
        [partial(_settle, controller), partial(_release, controller, others)] if keeps_values else []
    )
    for stage in (controller.finish, *stages):
        try:
            with controller.working():
                stage()
        except Error as error:
            failures.append(error)
    attached.detach()
    attached.is_open = False
    controller.models.discard(attached)
    controller.parked = {key: pair for key, pair in controller.parked.items() if _owner(pair[1]) in others}
    if not others:
        controller.close()
    if failures:
        raise failures[0]
    if keeps_values and controller.loss_of_weights:
        raise as_failure(controller.loss_of_weights)


def _owner(view: View) -> Attached | None:
    weight = view.storage.weight
    return weight and weight.model


def _settle(controller: Controller) -> None:
    if controller.is_open:
        schedule.settle(controller)
        gradients.settle_sums(controller)
        controller.finish()


def _release(controller: Controller, others: Sequence[Attached]) -> None:
    """The weights of other models stay, with their gradients and the calls that await a backward pass."""
    if controller.is_open and controller.coordinator.control_group and not others and controller.store.placed:
        placing.evacuate(controller)  # the ranks may hold different handles, and so read different values
    handles = releasing.held_handles(controller)
    theirs = {
        id(handle)
        for handle in releasing.with_gradients([h for h in handles if _owner(view_of(h)) in others])
    }
    handles = [handle for handle in handles if id(handle) not in theirs and (handle.is_leaf or not others)]
    narrow = {id(handle): handle for handle in handles if _is_quantized(handle)}
    if sum(handle.nbytes for handle in narrow.values()) > MOST_WIDENED:
        handles = [handle for handle in handles if id(handle) not in narrow]
    releasing.release(controller, handles)


def _is_quantized(handle: Tensor) -> bool:
    stored = view_of(handle).storage.value.host
    return isinstance(stored, Stored) and stored.is_quantized
