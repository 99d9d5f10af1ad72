"""Pickle the code of the user's own modules as `cloudpickle` pickles a script's: with the globals that it reads now.

A worker that imported such a module would miss whatever the script has set in it since.
"""

import functools
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from shardwise.base.users_code import is_users_code


def users_module(name: Any) -> ModuleType | None:
    """The module of this name, if it is the user's own, in Python, and not the script."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    attributes = getattr(module, "__dict__", {})
    of_namespace = (f"{folder}/__init__.py" for folder in attributes.get("__path__", ()))
    filename = attributes.get("__file__") or next(of_namespace, "")
    return module if filename.endswith(".py") and is_users_code(filename) else None


@dataclass
class Needs:
    """What one round of pickling finds out for the next. A module is sent with only the `names` that code has."""

    names: set[str] = field(default_factory=set)
    has_modules: bool = False
    has_imports: bool = False


class Pickler(cloudpickle.Pickler):
    """It is the usual one until it is told that the user's code `follows`."""

    def __init__(self, file: IO[bytes], needs: Needs) -> None:
        super().__init__(file)
        self.needs, self.follows = needs, False
        self._homes: dict[int, tuple[str, str]] = {}  # by a global's id, its module and its name

    def reducer_override(self, item: Any) -> Any:
        if not self.follows:
            return super().reducer_override(item)
        if isinstance(item, ModuleType):
            return self._module(item) if users_module(item.__name__) is item else NotImplemented
        if not isinstance(item, (FunctionType, type)):
            if id(item) in self._homes and not _has_copy(item):
                self.needs.has_imports = True
                return _imported, self._homes[id(item)]
            return NotImplemented
        module = users_module(item.__module__)
        if isinstance(item, FunctionType) and (module or item.__module__ == "__main__"):
            self.needs.names.update(_names(item.__code__))
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(item)
        self._note_globals(module)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(item)
        finally:
            cloudpickle.unregister_pickle_by_value(module)

    def _note_globals(self, module: ModuleType) -> None:
        self._homes |= {id(item): (module.__name__, name) for name, item in vars(module).items()}

    def _module(self, module: ModuleType) -> Any:
        self._note_globals(module)
        self.needs.has_modules = True
        read = {name: item for name, item in vars(module).items() if name in self.needs.names}
        return _stand_in, (module.__name__,), read


def _names(code: CodeType) -> Iterator[str]:
    """Texts count too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _has_copy(item: Any) -> bool:
    """A Triton kernel cannot be pickled, and a cached function only by its name."""
    try:
        cloudpickle.dumps(item)
        return not isinstance(item.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL), str)
    except Exception:
        return False


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _stand_in(name: str) -> ModuleType:
    module = ModuleType(name)
    vars(module)["__getattr__"] = functools.partial(_unsent, name)
    return module


def _unsent(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _imported(module, name)
