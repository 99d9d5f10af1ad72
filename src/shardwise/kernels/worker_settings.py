"""Apply in a worker the values that the script has set in the user's own modules."""

import contextlib
import functools
import importlib
import io
import math
import mmap
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from shardwise.base.errors import Error

Place = tuple[Any, ...]  # the name of a module, and a path of attributes and keys


class Unpicklable(NamedTuple):
    """A worker must have its own of this `kind`. Its parts are settings, and a dict or a list has these `keys`.

    If it `is_lazy`, the kernels' code may fill it on first use. Until a worker's copy is filled, that keeps the parts
    which the code may have `written`, such as a flag beside a library.
    """

    kind: str
    keys: list[Any] | None
    is_lazy: bool = False
    written: Collection[Any] = ()


Settings = Mapping[Place, bytes | Unpicklable]


class WorkerPickler(cloudpickle.Pickler):
    """A tensor that lies on a GPU is loaded on the worker's own, and a file that is mapped whole is mapped again."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is np.memmap and item.mode == "r" and isinstance(item.base, mmap.mmap):
            return np.memmap, (
                item.filename,
                item.dtype,
                "r",
                item.offset,
                item.shape,
                "CF"[np.isfortran(item)],
            )
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.is_cuda:
            torch.save(item, file := io.BytesIO())
            return _load_on_own_gpu, (file.getvalue(),)
        return super().reducer_override(item)


def _load_on_own_gpu(data: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(data), map_location="cuda")


def pickled(item: Any, follow: Callable[[Any], None] = lambda _: None, most: float = math.inf) -> bytes:
    class Limited(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > most:
                raise OverflowError
            return super().write(data)

    class Following(WorkerPickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, torch.Tensor) and part.numel() * part.itemsize > most:
                raise OverflowError
            follow(part)
            return super().reducer_override(part)

    Following(file := Limited()).dump(item)
    return file.getvalue()


def _part(owner: Any, name: Any) -> Any:
    return owner[name] if isinstance(owner, (dict, list)) else getattr(owner, name)


def at(place: Place) -> Any:
    return functools.reduce(_part, place[1:], importlib.import_module(place[0]))


class AppliedSettings:
    """The script's settings, applied in this worker. Those that are `deferred` wait until a kernel has loaded
    what cannot be pickled."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._apply()

    def _apply(self) -> None:
        """What is equal already stays the same object, for code that compares it with `is`."""
        self.deferred = _deferred_places(self._settings)
        for place, data in self._settings.items():
            with contextlib.suppress(ImportError):  # if the kernel needs that module, it says so itself
                if _lies_in(place, self.deferred):
                    continue
                if isinstance(data, bytes):
                    _put(place, data)
                elif not any(other[:-1] == place for other in self.deferred):
                    _keep_only(at(place), data.keys)

    def run(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A run that fills what the worker lacked has not seen all the settings, so the kernel runs again.

        That is safe, since an op that writes to its arguments never reaches a worker.
        """
        result = kernel(*args, **kwargs)
        if self.deferred and _deferred_places(self._settings) != self.deferred:
            self._apply()
            return kernel(*args, **kwargs)
        return result


def _deferred_places(settings: Settings) -> set[Place]:
    """Where this worker keeps its own values for now: an object that it has yet to make, and the flags beside it."""
    deferred = set[Place]()
    for place, data in settings.items():
        if isinstance(data, Unpicklable) and not _lies_in(place, deferred) and not _has_own(place, data):
            owner = settings.get(place[:-1])
            is_entry = isinstance(owner, Unpicklable) and owner.keys is not None
            if len(place) == 2 or (len(place) == 3 and is_entry and not data.is_lazy):
                raise Error(
                    f"a custom op reads {'.'.join(map(str, place))}, which the script has set to a {data.kind} that "
                    "cannot be pickled; set it when its module is imported, or pass `inline=True`"
                )
            deferred.update([place], ((*place[:-1], key) for key in getattr(owner, "written", ())))
    return deferred


def _lies_in(place: Place, others: Collection[Place]) -> bool:
    return any(place[:length] in others for length in range(2, len(place) + 1))


def _has_own(place: Place, expected: Unpicklable) -> bool:
    try:
        return type(at(place)).__qualname__ == expected.kind
    except (ImportError, LookupError, AttributeError) as error:
        return isinstance(error, ImportError)


def _keep_only(container: Any, keys: list[Any] | None) -> None:
    if isinstance(container, list) and keys:
        container[:] = [*container, *[None] * len(keys)][: len(keys)]
    elif keys:
        for key in container.keys() - keys:
            del container[key]


def _put(place: Place, data: bytes) -> None:
    owner, name = at(place[:-1]), place[-1]
    with contextlib.suppress(Exception):
        if pickled(_part(owner, name)) == data:
            return
    if isinstance(owner, type):
        setattr(owner, name, pickle.loads(data))
    else:  # a frozen dataclass would refuse `setattr`
        (owner if isinstance(owner, (dict, list)) else vars(owner))[name] = pickle.loads(data)


def share_globals(copy: Any, places: Iterable[Place]) -> None:
    """Give the copy of a function the very objects that the other functions of its imported module see."""
    own = getattr(copy, "__globals__", {})
    for place in places:
        if len(place) == 2 and place[0] == own.get("__name__") and place[1] in own:
            own[place[1]] = at(place)
