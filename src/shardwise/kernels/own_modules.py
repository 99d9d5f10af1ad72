"""Find what the kernels of custom ops read in the user's own modules, and repeat it in a worker.

A worker imports those modules afresh, so it would miss whatever the script has set in them since.
"""

import contextlib
import dis
import functools
import importlib
import io
import math
import mmap
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from shardwise.base.errors import Error
from shardwise.base.torch_compat import CustomOpDef, OpOverload, OpOverloadPacket
from shardwise.base.users_code import is_users_code

MOST_BYTES = 2**20  # of the script's own globals, which are pickled only to find the code that they hold
DEEPEST = 6
_FILLING = {"__setitem__", "setdefault", "update", "append"}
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


def users_module(name: Any) -> ModuleType | None:
    """The module of this name, if it is the user's own, in Python, and not the script."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    attributes = getattr(module, "__dict__", {})
    of_namespace = (f"{folder}/__init__.py" for folder in attributes.get("__path__", ()))
    filename = attributes.get("__file__") or next(of_namespace, "")
    return module if filename.endswith(".py") and is_users_code(filename) else None


class Reads:
    """A global is read if reached code names it, alone or after its module. Any attribute of a reached class or
    object, or of a module that is passed around, counts as read if reached code has its name.

    The `unpicklable` globals among the `settings` are listed by their ids. The workers need the `modules`, of which
    there are none if the kernels' own functions are all the user's code that is reached.
    """

    def __init__(self, kernels: Collection[Callable[..., Any]]) -> None:
        self.modules, self.unpicklable = set[str](), dict[int, Place]()
        self.settings = dict[Place, bytes | Unpicklable]()
        self._names, self._assigned, self._followed = set[str](), set[str](), set[int]()
        self._owners, self._items = dict[Place, Mapping[str, Any]](), dict[Place, Any]()
        self._filled, self._read_keys, self._written = set[Place](), set[str](), set[str]()
        for kernel in kernels:
            self._follow_code(kernel)
        done = set[Place]()
        while places := sorted((items := self._named() | self._items).keys() - done, key=repr):
            for place in places:
                self._read(place, items[place])
            done.update(places)
        for kernel in kernels if self.modules else ():
            self._need(kernel.__module__)
        # What the kernels' own code assigns, such as a flag for a lazy start, is each process's own.
        self.settings = {
            place: data if isinstance(data, bytes) else self._with_writes(place, data)
            for place, data in self.settings.items()
            if place[0] in self.modules and place[1] not in self._assigned
        }

    def _with_writes(self, place: Place, data: Unpicklable) -> Unpicklable:
        only_read = self._read_keys - self._written
        written = [key for key in data.keys if key not in only_read] if data.keys else sorted(self._written)
        return data._replace(is_lazy=place[:2] in self._filled, written=written)

    def _named(self) -> dict[Place, Any]:
        owners = self._owners.items()
        return {(*owner, name): items[name] for owner, items in owners for name in self._names & items.keys()}

    def _read(self, place: Place, item: Any) -> None:
        self._follow(item)
        is_method = len(place) > 2 and hasattr(type(item), "__get__")
        if is_method or isinstance(item, (ModuleType, CustomOpDef, OpOverload, OpOverloadPacket)):
            return
        is_sent, entries = bool(users_module(place[0])), _entries_of(item)
        with contextlib.suppress(Exception):
            self.settings[place] = _pickled(item, self._follow, math.inf if is_sent else MOST_BYTES)
            return
        if is_sent:
            self.modules.add(place[0])
            self.settings[place] = Unpicklable(type(item).__qualname__, list(entries) or None)
            self.unpicklable |= {id(item): place} if len(place) == 2 else {}
        if len(place) < DEEPEST and is_sent and entries:
            self._items |= {(*place, key): entry for key, entry in entries.items()}
        elif len(place) < DEEPEST and not isinstance(item, type):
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
            self._need(item.__module__)
            if "<" not in item.__qualname__:
                self._owners[item.__module__, *item.__qualname__.split(".")] = vars(item)
            inner += item.__bases__
        elif isinstance(item, FunctionType):
            self._need(item.__globals__.get("__name__"))
            self._follow_code(item)
        else:
            inner.append(type(item))
        for part in inner:
            if callable(part) or hasattr(type(part), "__get__"):
                self._follow(part)

    def _need(self, name: Any) -> None:
        self.modules.update([name] if users_module(name) else ())

    def _follow_module(self, name: Any) -> None:
        if module := users_module(name):
            self.modules.add(name)
            self._owners[name,] = vars(module)

    def _follow_code(self, function: Any) -> None:
        if not (isinstance(function, FunctionType) and is_users_code(function.__code__.co_filename)):
            return
        self._followed.add(id(function))
        code, home = _read_code(function.__code__), str(function.__globals__.get("__name__"))
        self._names |= code.names
        self._assigned |= code.assigned
        self._read_keys |= code.read_keys
        self._written |= code.written
        if not code.names.isdisjoint(("globals", "eval")):
            self._owners[home,] = function.__globals__
        for name, *path in code.chains:
            owner, items = home, function.__globals__
            while path and isinstance(module := items.get(name), ModuleType):
                owner, items, name = module.__name__, vars(module), path.pop(0)
                self._need(owner)
            if name in items and (owner in (home, "__main__") or users_module(owner)):
                self._items[owner, name] = items[name]
                self._filled.update([(owner, name)] * (not code.names.isdisjoint(_FILLING)))
        for name in list(sys.modules) if code.imported else ():
            if name.rpartition(".")[2] in code.imported:
                self._follow_module(name)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self._follow(cell.cell_contents)


class _Code(NamedTuple):
    """`names` are all that it may read, with its texts for `getattr`. A chain is a global with its attributes.

    `read_keys` are the texts in `x["key"]` and `x.get("key")`. It may have `written` to any other, or to attributes.
    """

    names: set[str]
    chains: set[tuple[str, ...]]
    assigned: set[str]
    imported: set[str]
    read_keys: set[str]
    written: set[str]


@functools.lru_cache(1024)
def _read_code(code: CodeType) -> _Code:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    found = _Code({name for name in names if not name.startswith("__")}, set(), set(), set(), set(), set())
    for at, step in enumerate(steps):
        if step.opname == "STORE_SUBSCR":
            found.names.add("__setitem__")
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            path = takewhile(
                lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), islice(steps, at + 1, None)
            )
            found.chains.add((step.argval, *(later.argval for later in path)))
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            is_read = steps[at + 1].opname == "BINARY_SUBSCR" or steps[at - 1].argval == "get"
            (found.read_keys if is_read else found.written).add(step.argval)
        elif step.opname == "STORE_ATTR" and code.co_name != "__init__":
            found.written.add(step.argval)
        elif step.opname == "STORE_GLOBAL":
            found.assigned.add(step.argval)
        elif step.opname.startswith("IMPORT_"):
            found.imported.update(str(step.argval).split("."))
    for keywords in (constant for constant in code.co_consts if isinstance(constant, tuple)):
        found.written.update(name for name in keywords if isinstance(name, str))
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        pairs = zip(list[Any](found), _read_code(inner), strict=True)
        found = _Code._make(own | more for own, more in pairs)
    return found


def _entries_of(item: Any) -> dict[Any, Any]:
    return item if isinstance(item, dict) else dict(enumerate(item)) if isinstance(item, list) else {}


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


def _pickled(item: Any, follow: Callable[[Any], None] = lambda _: None, most: float = math.inf) -> bytes:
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


def repeat(settings: Settings) -> None:
    """What is equal already stays the same object, for code that compares it with `is`."""
    apart = set[Place]()  # the places at which this worker keeps what it has, with all that lies in it
    for place, data in settings.items():
        if isinstance(data, Unpicklable) and not _lies_in(place, apart) and not _has_own(place, data):
            owner = settings.get(place[:-1])
            is_entry = isinstance(owner, Unpicklable) and owner.keys is not None
            if len(place) == 2 or (len(place) == 3 and is_entry and not data.is_lazy):
                raise Error(
                    f"a custom op reads {'.'.join(map(str, place))}, which the script has set to a {data.kind} that "
                    "cannot be pickled; set it when its module is imported, or pass `inline=True`"
                )
            apart.update([place], ((*place[:-1], key) for key in getattr(owner, "written", ())))
    for place, data in settings.items():
        with contextlib.suppress(ImportError):  # if the kernel needs that module, it says so itself
            if _lies_in(place, apart):
                continue
            if isinstance(data, bytes):
                _put(place, data)
            elif not any(other[:-1] == place for other in apart):
                _keep_only(at(place), data.keys)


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
        if _pickled(_part(owner, name)) == data:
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
