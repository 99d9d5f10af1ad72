"""Find what the kernels of custom ops read in the user's own modules, and repeat it in a worker.

A worker imports those modules afresh, so it would miss whatever the script has set in them since.
"""

import contextlib
import dis
import functools
import importlib
import io
import math
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from shardwise.base.errors import Error
from shardwise.base.torch_compat import CustomOpDef, OpOverload, OpOverloadPacket
from shardwise.base.users_code import is_users_code

MOST_BYTES = (
    2**20
)  # of an object that is sent whole. Of a larger one, only the attributes that are read are sent
DEEPEST = 6
Place = tuple[Any, ...]  # the name of a module, and a path of attributes and keys


def users_module(name: Any) -> ModuleType | None:
    """The module of this name, if it is the user's own, in Python, and not the script."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    attributes = getattr(module, "__dict__", {})
    of_namespace = (f"{folder}/__init__.py" for folder in attributes.get("__path__", ()))
    filename = attributes.get("__file__") or next(of_namespace, "")
    return module if filename.endswith(".py") and is_users_code(filename) else None


class Reads:
    """Any attribute of a reached module, class or object counts as read if reached code has its name.

    `settings` has the pickle of each, or for one that cannot be pickled, the name of its type. The `unpicklable`
    globals are listed by their ids too. The workers need the `modules`, of which there are none if the kernels' own
    functions are all the user's code that is reached.
    """

    def __init__(self, kernels: Collection[Callable[..., Any]]) -> None:
        self.modules, self.unpicklable = set[str](), dict[int, Place]()
        self.settings = dict[Place, bytes | str]()
        self._names, self._assigned, self._followed = set[str](), set[str](), set[int]()
        self._owners, self._entries = dict[Place, Mapping[Any, Any]](), set[Place]()
        for kernel in kernels:
            self._follow_code(kernel)
        done = set[Place]()
        while places := sorted((self._named() | self._entries) - done, key=repr):
            for place in places:
                self._read(place, self._owners[place[:-1]][place[-1]])
            done.update(places)
        for kernel in kernels if self.modules else ():
            self._follow_module(kernel.__module__)
        # What the kernels' own code assigns, such as a flag for a lazy start, is each process's own.
        self.settings = {
            place: data
            for place, data in self.settings.items()
            if place[0] in self.modules and place[1] not in self._assigned
        }

    def _named(self) -> set[Place]:
        return {
            (*owner, name) for owner, items in self._owners.items() for name in self._names & items.keys()
        }

    def _read(self, place: Place, item: Any) -> None:
        self._follow(item)
        is_method = len(place) > 2 and hasattr(type(item), "__get__")
        if is_method or isinstance(item, (ModuleType, CustomOpDef, OpOverload, OpOverloadPacket)):
            return
        is_sent = bool(users_module(place[0]))
        has_parts = len(place) < DEEPEST and not isinstance(item, type)
        is_whole = is_sent and not (has_parts and _is_plain_object(item))
        try:
            self.settings[place] = _pickled(item, self._follow, math.inf if is_whole else MOST_BYTES)
            return
        except _TooLarge:
            pass
        except Exception:
            if is_sent and len(place) == 2:
                self.modules.add(place[0])
                self.unpicklable[id(item)], self.settings[place] = place, type(item).__qualname__
            if is_sent and has_parts and isinstance(item, (dict, list)):
                self._owners[place] = item if isinstance(item, dict) else dict(enumerate(item))
                self._entries.update((*place, key) for key in self._owners[place] if type(key) in (str, int))
                return
        if has_parts:
            self._owners[place] = getattr(item, "__dict__", {})

    def _follow(self, item: Any) -> None:
        if id(item) in self._followed or isinstance(item, (CustomOpDef, OpOverload, OpOverloadPacket)):
            return
        if isinstance(item, ModuleType):
            return self._follow_module(item.__name__)
        if not (callable(item) or hasattr(type(item), "__get__")):
            return self._follow(type(item))
        self._followed.add(id(item))
        inner = [
            *getattr(item, "__dict__", {}).values(),
            getattr(item, "__func__", None),
            getattr(item, "fget", None),
        ]
        if isinstance(item, type):
            if item.__module__ != "__main__" and not users_module(item.__module__):
                return
            self._follow_module(item.__module__)
            if "<" not in item.__qualname__:
                self._owners[item.__module__, *item.__qualname__.split(".")] = vars(item)
            inner += item.__bases__
        elif isinstance(item, FunctionType):
            self._follow_module(item.__globals__.get("__name__"))
            self._follow_code(item)
        else:
            inner.append(type(item))
        for part in inner:
            if callable(part) or hasattr(type(part), "__get__"):
                self._follow(part)

    def _follow_module(self, name: Any) -> None:
        if module := users_module(name):
            self.modules.add(name)
            self._owners[name,] = vars(module)

    def _follow_code(self, function: Any) -> None:
        if not (isinstance(function, FunctionType) and is_users_code(function.__code__.co_filename)):
            return
        self._followed.add(id(function))
        names, assigned, imported = _names_in(function.__code__)
        self._names |= names
        self._assigned |= assigned
        self._owners[str(function.__globals__.get("__name__")),] = function.__globals__
        for name in list(sys.modules) if imported else ():
            if name.rpartition(".")[2] in imported:
                self._follow_module(name)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self._follow(cell.cell_contents)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """Those that it may read, with its texts for `getattr`; the globals that it assigns; and those that it imports."""
    steps = list(dis.get_instructions(code))
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    imported = {
        part for step in steps if step.opname.startswith("IMPORT_") for part in str(step.argval).split(".")
    }
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        for own, more in zip((names, assigned, imported), _names_in(inner), strict=True):
            own.update(more)
    return {name for name in names if not name.startswith("__")}, assigned, imported


class _TooLarge(Exception):
    pass


def _is_plain_object(item: Any) -> bool:
    """Whether all that can be read of it lies in attributes, and only the user's own code reads those."""
    kinds = type(item).__mro__[:-1]
    is_users = all(kind.__module__ == "__main__" or users_module(kind.__module__) for kind in kinds)
    return (is_users or kinds[-1] is SimpleNamespace) and hasattr(item, "__dict__")


class ToOwnGpu(cloudpickle.Pickler):
    """A tensor that lies on a GPU is loaded on the worker's own."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.is_cuda:
            torch.save(item, file := io.BytesIO())
            return _load_on_own_gpu, (file.getvalue(),)
        return super().reducer_override(item)


def _load_on_own_gpu(data: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(data), map_location="cuda")


def _pickled(item: Any, follow: Callable[[Any], None] = lambda _: None, most: float = math.inf) -> bytes:
    class Limited(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > most:
                raise _TooLarge
            return super().write(data)

    class Following(ToOwnGpu):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, torch.Tensor) and part.numel() * part.itemsize > most:
                raise _TooLarge
            follow(part)
            return super().reducer_override(part)

    Following(file := Limited()).dump(item)
    return file.getvalue()


def _part(owner: Any, name: Any) -> Any:
    return owner[name] if isinstance(owner, (dict, list)) else getattr(owner, name)


def at(place: Place) -> Any:
    return functools.reduce(_part, place[1:], importlib.import_module(place[0]))


def repeat(settings: Mapping[Place, bytes | str]) -> None:
    """What is equal already stays the same object, for code that compares it with `is`."""
    for place, data in settings.items():
        # The owner may be made only on first use. If the kernel misses a module, it says so itself.
        with contextlib.suppress(ImportError, LookupError, AttributeError):
            owner, own = at(place[:-1]), None
            with contextlib.suppress(Exception):
                item = _part(owner, place[-1])
                own = type(item).__qualname__ if isinstance(data, str) else _pickled(item)
            if own == data:
                continue
            if isinstance(data, str):
                raise Error(
                    f"a custom op reads {'.'.join(place)}, which the script has set to a {data} that cannot be "
                    "pickled; set it when its module is imported, or pass `inline=True`"
                )
            put: Any = operator.setitem if isinstance(owner, (dict, list)) else setattr
            put(owner, place[-1], pickle.loads(data))


def share_globals(copy: Any, places: Iterable[Place]) -> None:
    """Give the copy of a function the very objects that the other functions of its imported module see."""
    own = getattr(copy, "__globals__", {})
    for place in places:
        if len(place) == 2 and place[0] == own.get("__name__") and place[1] in own:
            own[place[1]] = at(place)
