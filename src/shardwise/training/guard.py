"""Refuse to run or save the user's model while newer weights lie on the devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwise.capture.modules import own_tensors
from shardwise.capture.trace import is_capturing
from shardwise.errors import Error


class Guard:
    """A hook on the model, and on each module that has weights. It does nothing on copies of them."""

    __slots__ = ("_guarded", "_handles", "is_stale")  # a snapshot of the model would follow a `__dict__`

    def __init__(self, model: nn.Module | None = None) -> None:
        self.is_stale = False
        modules = (
            [each for each in model.modules() if each is model or any(own_tensors(each))]
            if model is not None
            else []
        )
        self._guarded = set(map(id, modules))
        self._handles = [each.register_forward_pre_hook(self) for each in modules]
        self._handles += [each.register_state_dict_pre_hook(self) for each in modules]

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if id(module) in self._guarded and not is_capturing():
            self._check()

    def __reduce__(self) -> Any:
        self._check()
        return Guard, ()

    def _check(self) -> None:
        if self.is_stale:
            raise Error(
                "the model's weights are stale: the trained ones lie on the devices; "
                "call `trainer.sync()` or close the trainer first, or call the trainer itself"
            )

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        was_stale, self.is_stale = self.is_stale, False
        try:
            yield
        finally:
            self.is_stale = was_stale

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
