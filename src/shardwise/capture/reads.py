"""What a function's code reads, such as `settings.weights["kl"]`, from its bytecode."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# Each instruction that matters is one letter. Any other ends a path, so that more is taken as read, never less.
_LETTERS = {
    "LOAD_GLOBAL": "g",
    "LOAD_DEREF": "v",
    "IMPORT_NAME": "m",
    "LOAD_ATTR": "a",
    "LOAD_METHOD": "a",
    "LOAD_CONST": "c",
    "LOAD_SMALL_INT": "c",
    "BINARY_SUBSCR": "i",
    "STORE_ATTR": "A",
    "STORE_SUBSCR": "I",
}
_OPERATORS = {"[]": "i", "+=": "+"}
_APPENDS = ("append", "appendleft", "extend")
_WRITE = "A|cI|c\\+|w"  # assigning, counting up and appending use nothing of what was there
_PATH = re.compile(f"[gvm]((?:a|ci)*+)(?!{_WRITE})")
_NAME = re.compile(f"a(?!{_WRITE})|c")
_PLAIN_GETATTR = re.compile(r"g[gv]a*cc?\.")  # with a constant for a name
_BY_NAME = ("getattr", "vars", "asdict", "astuple")
_SCOPES = {"g": "global", "v": "variable", "m": "module"}


class Path(NamedTuple):
    """From a name in a `scope`, through `steps`: each an attribute's name, or an item's key as a 1-tuple."""

    scope: str
    name: str
    steps: tuple[Any, ...]


class Reads(NamedTuple):
    """`names` has all that may be an attribute's name, whatever object it is of, unless code `computes_names`."""

    paths: tuple[Path, ...]
    names: frozenset[str]
    computes_names: bool


@functools.lru_cache(4096)
def reads_of(code: CodeType) -> Reads:
    letters, arguments = zip(*_instructions(code), strict=True)
    text, paths = "".join(letters), []
    for match in _PATH.finditer(text):
        places = (at for at in range(*match.span(1)) if text[at] != "i")
        steps = tuple(arguments[at] if text[at] == "a" else (arguments[at],) for at in places)
        paths.append(Path(_SCOPES[match[0][0]], arguments[match.start()], steps))
    found = (arguments[match.start()] for match in _NAME.finditer(text))
    names = {each for each in found if isinstance(each, str) and each.isidentifier()}
    computes_names = any(
        letter in "ga" and arguments[at] in _BY_NAME and not _PLAIN_GETATTR.match(text, at)
        for at, letter in enumerate(text)
    )
    for inner in (reads_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        paths += inner.paths
        names |= inner.names
        computes_names |= inner.computes_names
    return Reads(tuple(dict.fromkeys(paths)), frozenset(names), computes_names)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        if "LOAD_FAST" in each.opname:  # one instruction may stand for two
            yield from (
                ("v", name) for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])
            )
        elif each.opname == "BINARY_OP":
            yield _OPERATORS.get(each.argrepr, "."), None
        elif each.opname not in ("COPY", "EXTENDED_ARG"):
            letter = _LETTERS.get(each.opname, ".")
            yield "w" if letter == "a" and each.argval in _APPENDS else letter, each.argval
