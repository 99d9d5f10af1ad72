"""The two attributes that a distributed model gets. A deep copy has its own, and a pickled model has neither."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.control.models import Attached


def mark(model: nn.Module, attached: Attached) -> None:
    vars(model)[torch_compat.DDP_PROBE] = _Distributed(attached)
    if hasattr(model, "can_generate") and isinstance(vars(model).get("generate"), _Generate | None):
        vars(model)["generate"] = _Generate(model)


def unmark(model: nn.Module, attached: Attached) -> None:
    if getattr(vars(model).get(torch_compat.DDP_PROBE), "attached", None) is attached:
        del vars(model)[torch_compat.DDP_PROBE]
        if isinstance(vars(model).get("generate"), _Generate):
            del vars(model)["generate"]


class _Distributed:
    """It lies in the attribute that DDP reads first, and so can refuse that."""

    def __init__(self, attached: Attached) -> None:
        self.attached = attached

    def __iter__(self) -> Iterator[str]:
        if not self.attached.is_open:
            return iter(())
        raise Error(
            "DistributedDataParallel cannot wrap a distributed model, which already uses all its devices; "
            "remove the wrapper, and run a training framework as one process, without a launcher"
        )

    def __reduce__(self) -> Any:
        return tuple, ()

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """The model's modules have been copied by now, though they are not yet the copy's attributes."""
        root = self.attached.root()
        if id(root) not in memo or not self.attached.is_open:
            return ()
        return _Distributed(self.attached.copied(lambda module: memo.get(id(module))))


class _Generate:
    """Our loop where that gives the tokens of `transformers`, and otherwise its own."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from shardwise.serve.generate import generate_if_ours

        model: Any = self._model()
        attached = getattr(torch_compat.module_call(model), "attached", None)
        tokens = generate_if_ours(model, attached, args, kwargs) if attached and attached.is_open else None
        return self.__wrapped__(*args, **kwargs) if tokens is None else tokens

    @property
    def __wrapped__(self) -> Any:
        return type(model := self._model()).generate.__get__(model)  # type: ignore[union-attr]

    def __reduce__(self) -> Any:
        return getattr, (self._model(), "generate")

    def __deepcopy__(self, memo: dict[Any, Any]) -> "_Generate":
        model: Any = self._model()
        return _Generate(memo.get(id(model), model))
