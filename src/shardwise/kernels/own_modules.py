"""Find what the kernels of custom ops read in the user's own modules.

A worker imports those modules afresh, so it would miss whatever the script has set in them since.
"""

import contextlib
import dis
import functools
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from shardwise.base.torch_compat import CustomOpDef, OpOverload, OpOverloadPacket
from shardwise.base.users_code import is_users_code
from shardwise.kernels.worker_settings import Place, Unpicklable, pickled

MOST_BYTES = 2**20  # of the script's own globals, which are pickled only to find the code that they hold
DEEPEST = 6
_FILLING = {"__setitem__", "setdefault", "update", "append"}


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
        self._filled, self._written = set[Place](), set[str]()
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
        keys = data.keys or sorted(self._written)
        written = [key for key in keys if key in self._written or not isinstance(key, str)]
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
            self.settings[place] = pickled(item, self._follow, math.inf if is_sent else MOST_BYTES)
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

    It may have `written` to the attributes that it assigns, and under any key that it spells other than to read it.
    """

    names: set[str]
    chains: set[tuple[str, ...]]
    assigned: set[str]
    imported: set[str]
    written: set[str]


@functools.lru_cache(1024)
def _read_code(code: CodeType) -> _Code:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    found = _Code({name for name in names if not name.startswith("__")}, set(), set(), set(), set())
    for at, step in enumerate(steps):
        if step.opname == "STORE_SUBSCR":
            found.names.add("__setitem__")
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            path = takewhile(
                lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), islice(steps, at + 1, None)
            )
            found.chains.add((step.argval, *(later.argval for later in path)))
        elif step.opname in ("LOAD_CONST", "KW_NAMES") and not _is_only_read(steps, at):
            constant = code.co_consts[step.arg or 0]
            keys = constant if isinstance(constant, tuple) else [constant]
            found.written.update(key for key in keys if isinstance(key, str))
        elif step.opname == "STORE_ATTR" and code.co_name != "__init__":
            found.written.add(step.argval)
        elif step.opname == "STORE_GLOBAL":
            found.assigned.add(step.argval)
        elif step.opname.startswith("IMPORT_"):
            found.imported.update(str(step.argval).split("."))
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        pairs = zip(list[Any](found), _read_code(inner), strict=True)
        found = _Code._make(own | more for own, more in pairs)
    return found


def _is_only_read(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether a constant stands as in `x["key"]`, `x.get("key")`, `"key" in x` or `for key in ("a", "b")`."""
    use = next(later for later in islice(steps, at + 1, None) if not later.opname.startswith("LOAD_"))
    return (
        steps[at + 1].opname in ("BINARY_SUBSCR", "GET_ITER")
        or steps[at - 1].argval == "get"
        or use.opname == "CONTAINS_OP"
    )


def _entries_of(item: Any) -> dict[Any, Any]:
    return item if isinstance(item, dict) else dict(enumerate(item)) if isinstance(item, list) else {}
