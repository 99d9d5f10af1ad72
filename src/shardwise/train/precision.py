"""What keeps training in 16 bits accurate: master weights, and loss scaling for float16."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import Field, StrictBool, StrictFloat, StrictInt
from torch import Tensor, optim

from shardwise.capture.adoption import make_handle
from shardwise.capture.handle import Handle, view_of
from shardwise.capture.lazy import Lazy

MASTER = "master_weight"  # its key in a weight's state
_NARROW = (torch.bfloat16, torch.float16)
# The defaults of `torch.amp.GradScaler`.
FIRST_SCALE, STEPS_TO_GROW = 2.0**16, 2000
# The scale needs bounds, since a loss that is not finite overflows at any scale, and a float32 one never does.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 2.0**40


@dataclass(frozen=True)
class Precision:
    """A checkpoint keeps it. `good_steps` have been taken since `scale` last changed."""

    master_weights: StrictBool
    loss_scaling: StrictBool
    scale: Annotated[StrictFloat, Field(gt=0, lt=math.inf)]
    good_steps: StrictInt

    def after(self, norm: float) -> "Precision":
        """The precision for the step after one whose scaled gradients had this norm."""
        if not math.isfinite(norm):
            return replace(self, scale=max(SMALLEST_SCALE, self.scale / 2), good_steps=0)
        if self.good_steps + 1 < STEPS_TO_GROW:
            return replace(self, good_steps=self.good_steps + 1)
        return replace(self, scale=min(LARGEST_SCALE, self.scale * 2), good_steps=0)


class Masters:
    """Float32 copies of 16-bit weights, which the optimizer updates in their place.

    A bfloat16 number has 8 bits, so an update below a 256th of a weight would otherwise be rounded away. Each copy is
    an entry of its weight's state, and so is divided, saved and loaded with that.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._rounded = weakref.WeakSet[Lazy]()  # the weights' values that were made from their masters

    @contextlib.contextmanager
    def in_place(
        self, weights: Sequence[Tensor], is_wanted: bool, is_scaled: bool
    ) -> Iterator[dict[int, Tensor]]:
        """Within the block, each 16-bit weight is its master, and has a float32 gradient.

        To exchange them takes longer than the step itself. So the block gets the masters that Adam's kernel can take
        as they are, by their weights' ids, and those weights stay.
        """
        narrow: list[Tensor] = [
            weight for weight in weights if isinstance(weight, Handle) and weight.dtype in _NARROW
        ]
        if not is_wanted:
            for weight in narrow:
                if (state := self.optimizer.state.get(weight, {})).pop(MASTER, None) is not None:
                    _convert(state, torch.float32, weight.dtype)
            yield {}
            return
        swapped: list[tuple[Tensor, Tensor, Any]] = []
        kept: list[tuple[Tensor, Tensor]] = []
        is_adam = type(self.optimizer) in (optim.Adam, optim.AdamW) and not is_scaled
        try:
            for weight in narrow:
                gradient, master = weight.grad, self._master(weight)
                is_whole = isinstance(gradient, Handle) and gradient.ndim and not view_of(gradient).parent
                if is_adam and is_whole and master is self.optimizer.state.get(weight, {}).get(MASTER):
                    kept.append((weight, master))
                    continue
                swapped.append((weight, weight.data, self.optimizer.state.get(weight, {}).pop(MASTER, None)))
                weight.grad, weight.data = None, master
                weight.grad = gradient.float()  # type: ignore[union-attr]
            yield {id(weight): master for weight, master in kept}
            swapped = [(weight, own, weight.data) for weight, own, _ in swapped]
            for own, master in (*kept, *(row[1:] for row in swapped)):
                own.copy_(master)
                self._rounded.add(view_of(own).storage.value)
        finally:
            for weight, own, master in swapped:
                weight.grad, weight.data = None, own
                if master is not None:
                    self.optimizer.state[weight][MASTER] = master

    def _master(self, weight: Tensor) -> Tensor:
        state = self.optimizer.state.get(weight, {})
        _convert(state, weight.dtype, torch.float32)
        master = state.get(MASTER)
        if master is None or master.dtype != torch.float32:  # `load_state_dict` narrows all of a state
            return weight.detach().float()
        if not isinstance(master, Handle):
            make_handle(view_of(weight).storage.tape, master)
        if view_of(weight).storage.value in self._rounded:
            return master
        # Elements that the user has changed override the master.
        return torch.where(master.to(weight.dtype) == weight, master, weight.detach().float())


def _convert(state: dict[str, Any], old: torch.dtype, new: torch.dtype) -> None:
    for key, item in state.items():
        if isinstance(item, Tensor) and item.dtype == old and key not in ("step", MASTER):
            state[key] = item.to(new)
