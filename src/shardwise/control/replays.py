"""Under `static=True`, start the pass that an equal call has recorded, without running the model's Python."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.capture.handle import Handle, view_of, wrap
from shardwise.capture.lazy import Lazy
from shardwise.capture.signature import Meta
from shardwise.capture.structure import Structure, flatten
from shardwise.control import backward, passes
from shardwise.control.loaded_programs import MOST_LOADED_PROGRAMS
from shardwise.control.repeats import Usual, is_same

if TYPE_CHECKING:
    from shardwise.control.controller import Controller


class _Replay(NamedTuple):
    """The call's result is `structure`, with the outputs at these `positions` as its tensors.

    A training pass also gives the `gradients` of some weights, which are listed by their names.
    """

    usual: Usual
    structure: Structure
    positions: list[int]
    gradients: Mapping[str, Meta]
    is_confirmed: bool = True


class Replayed(NamedTuple):
    """`handles` are those in the `result`."""

    result: Any
    handles: list[Tensor]
    delivered: list[Lazy]


class Replays:
    def __init__(self, controller: "Controller") -> None:
        self.controller = controller
        self._known = LRUCache[Hashable, _Replay](MOST_LOADED_PROGRAMS)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._known and self._known[key].is_confirmed

    def note_call(self, key: Hashable, result: Any) -> None:
        """After a call without gradients."""
        if replay := self._latest(result, {}):
            self._known[key] = replay

    def note_training(self, key: Hashable, result: Any, trained: Sequence[Tensor], seed: Lazy) -> None:
        """After a backward pass. A first step often differs from the later ones, so two in a row must be the same.

        The `seed` of its random numbers will follow the call's tensors.
        """
        earlier, metas = self._known.pop(key, None), dict[str, Meta]()
        for tensor in (tensor for tensor in trained if tensor.grad is not None):
            weight = view_of(tensor).storage.weight if isinstance(tensor, Handle) else None
            view = view_of(tensor.grad) if isinstance(tensor.grad, Handle) else None
            if not (weight and view and (buffer := view.storage.value.buffer) and buffer.is_gradient):
                return
            metas[weight.name] = view.meta
        if not (metas and (replay := self._latest(result, metas))):
            return
        usual = replace(
            replay.usual, arguments=[-1 if own is seed else own for own in replay.usual.arguments]
        )
        if usual.function.graph.updates or metas.keys() != set(usual.function.graph.gradients or ()):
            return
        is_confirmed = bool(earlier and _are_same(earlier.usual, usual))
        self._known[key] = replay._replace(usual=usual, is_confirmed=is_confirmed)

    def _latest(self, result: Any, metas: Mapping[str, Meta]) -> _Replay | None:
        """The latest pass can be replayed if all that it has computed is in its result, or is a gradient."""
        followed = self.controller.repeats.take_followed()
        try:
            tensors, structure = flatten(result, "the result")
        except Error:
            return None
        if not (followed and all(map(_is_whole, tensors))):
            return None
        usual, outputs = followed
        own = [id(view_of(tensor).storage.value) for tensor in tensors]
        # A training pass begins with its loss and ends with the norm of its gradients. Its results may be aliases.
        if {outputs[0], *own} != set(outputs[:-1]) if metas else sorted(own) != sorted(outputs):
            return None
        return _Replay(usual, structure, list(map(outputs.index, own)), metas)

    def start(
        self,
        key: Hashable,
        tensors: Sequence[Tensor],
        device: torch.device,
        delivers: Callable[[Lazy], bool] | None = None,
    ) -> Replayed | None:
        """None means that the weights or their places have changed in a way that needs a recording."""
        controller, replay = self.controller, self._known[key]
        if not (bound := controller.repeats.take_up(replay.usual, tensors)):
            return None
        function, outputs = replay.usual.function, [Lazy(meta, None) for meta in replay.usual.outputs]
        delivered = [value for value in outputs if delivers and delivers(value)]
        if replay.gradients:
            backward.run_again(controller, function, bound, outputs, replay.gradients)
        else:
            passes.launch(controller, function, bound, outputs, delivered)
        passes.note_plan(controller, function, bound)
        handles: list[Tensor] = [wrap(controller.new_view(outputs[at], device)) for at in replay.positions]
        return Replayed(replay.structure.build(handles), handles, delivered)


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is a handle that shows all of its storage, as that lies."""
    view = view_of(tensor) if isinstance(tensor, Handle) else None
    return view is not None and (not view.parent or view.meta is view.storage.value.meta)


def _are_same(one: Usual, other: Usual) -> bool:
    return (one.function, one.sizes) == (other.function, other.sizes) and all(
        is_same(first, second) if isinstance(first, Lazy) and isinstance(second, Lazy) else first == second
        for first, second in zip(one.arguments, other.arguments, strict=True)
    )
