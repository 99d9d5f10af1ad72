"""Sizes that are known only when a program runs.

A `Size` is a polynomial in symbols, with a typical value. The passes compute with it as with a number. Whatever they
learn of it, by a comparison or by `int`, becomes a guard, and the program serves the calls in which all guards hold.
So a pass that knows nothing of symbols is still right. Where only speed depends on a size, take its `typical` value.
"""

import contextlib
import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any
from weakref import WeakValueDictionary

from cachetools import FIFOCache

Sizes = tuple[Any, ...]  # the number that each symbol stands for in one call
# For each product of factors, its coefficient. A factor is the source of a symbol, or of a term such as `(s0 // 2)`.
Terms = Mapping[tuple[str, ...], int]
SCOPE = {"inf": math.inf, "nan": math.nan}  # what a size's source needs beside the symbols
_SERIALS = Counter[int]()
_LIVING = WeakValueDictionary[Any, "Symbols"]()
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!="}


class Symbols:
    """The symbols of one graph. `guards` has the source of each condition on them, with the line that set it.

    `serial` is unique in a process, and part of the caches' keys. So that other graphs do not change it, it counts
    only those of the same `origin`.
    """

    def __init__(self, typical: Sizes, origin: int = 0, serial: str = "") -> None:
        _SERIALS[origin] += 1
        self.typical, self.serial = typical, serial or f"{origin}.{_SERIALS[origin]}"
        self.names = [f"s{index}" for index in range(len(typical))]
        self.guards: dict[str, str] = {}
        self.tests: dict[str, Callable[[Sizes], bool]] = {}  # guards that are no formula, by what they say
        self.is_open = self.has_pins = False
        self._interned: dict[Any, Size] = {}
        self._verdicts = FIFOCache[Any, str](1024)
        _LIVING[self.serial, repr(typical)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _symbols_of, (self.typical, self.serial)

    def __getitem__(self, index: int) -> Any:
        return self.size({(self.names[index],): 1})

    def size(self, terms: Terms) -> Any:
        """Equal polynomials are one object, and a constant one is an `int`."""
        key = tuple(
            sorted(((factors, count) for factors, count in terms.items() if count), key=_leading_first)
        )
        if not key or not key[0][0]:
            return key[0][1] if key else 0
        if key not in self._interned:
            self._interned[key] = Size(self, dict(key))
        return self._interned[key]

    def function(self, source: str) -> Callable[..., Any]:
        return _compiled(f"lambda {', '.join(self.names)}: {source}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Guards may be added only in such a block, after which the caller must check them."""
        was_open, self.is_open = self.is_open, True
        try:
            yield
        finally:
            self.is_open = was_open

    def guard(self, condition: str) -> None:
        if condition not in self.guards:
            assert self.is_open, f"nothing would check that {condition}"
            frame: Any = sys._getframe(1)
            while frame.f_code.co_filename == __file__:
                frame = frame.f_back
            self.guards[condition] = f"{frame.f_globals['__name__']}:{frame.f_lineno}"

    def broken(self, sizes: Sizes) -> str:
        """The first guard that does not hold for these sizes, or an empty string."""
        if (key := (sizes, len(self.guards), len(self.tests))) not in self._verdicts:
            self._verdicts[key] = self._broken(sizes)
        return self._verdicts[key]

    def _broken(self, sizes: Sizes) -> str:
        for condition, place in self.guards.items():
            if not self.function(condition)(*sizes):
                return f"{condition} ({place})"
        return next((text for text, test in self.tests.items() if not test(sizes)), "")


def _symbols_of(typical: Sizes, serial: str) -> Symbols:
    return _LIVING.get((serial, repr(typical))) or Symbols(typical, serial=serial)


@lru_cache(maxsize=2**13)
def _compiled(source: str) -> Any:
    return eval(source, dict(SCOPE))  # it holds only numbers, operators and the symbols' names


def _leading_first(term: tuple[tuple[str, ...], int]) -> Any:
    return -len(term[0]), term[0]


class Size:
    """It is hashed by its polynomial. A float that changes between calls is one too."""

    __array_ufunc__ = None

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        products = (
            "*".join([str(count)] * (count != 1 or not names) + [*names]) for names, count in terms.items()
        )
        text = " + ".join(products).replace("+ -", "- ")
        self.is_factor = list(map(len, terms)) == [1] and 1 in terms.values()
        self.source = text if self.is_factor else f"({text})"
        self.typical = self.at(symbols.typical)
        self._results: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbols.size, (self.symbols, self.terms)

    def __repr__(self) -> str:
        return f"{self.source}@{self.symbols.serial}"

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return self.symbols.function(self.source)

    def at(self, sizes: Sizes) -> Any:
        return self._function(*sizes)

    def _combined(self, symbol: str, other: Any, is_left: bool) -> Any:
        if type(other) not in (Size, int, float, bool):
            return NotImplemented
        key = symbol, is_left, type(other), id(other) if type(other) is Size else other
        if key not in self._results:
            assert type(other) is not Size or other.symbols is self.symbols
            self._results[key] = _combined(
                self.symbols, symbol, *((self, other) if is_left else (other, self))
            )
        return self._results[key]

    def _holds(self, left: Any, symbol: str, right: Any, function: Callable[[Any, Any], bool]) -> bool:
        holds = function(typical(left), typical(right))
        if type(left - right) is Size:
            # That a size is 0 or 1, as a micro-batch's may be, is one of a few cases.
            self.symbols.has_pins |= (
                holds and symbol == "==" and type(right) is not Size and right not in (0, 1)
            )
            self.symbols.guard(f"{_source(left)} {symbol if holds else _OPPOSITES[symbol]} {_source(right)}")
        return holds

    def __eq__(self, other: object) -> bool:
        """Code that is right for two different sizes is right for equal ones, unless one is empty or broadcasts."""
        if self is other or type(other) not in (Size, int, float):
            return self is other
        if type(other) is Size and other.symbols is not self.symbols:
            return False
        is_special = (
            self.typical < 2 or type(self.typical) is float or typical(other) < 1 + (type(other) is Size)
        )
        return (is_special or self.typical == typical(other)) and self._holds(self, "==", other, operator.eq)

    __hash__ = object.__hash__

    def __lt__(self, other: Any) -> bool:
        return self._holds(self, "<", other, operator.lt)

    def __le__(self, other: Any) -> bool:
        return self._holds(self, "<=", other, operator.le)

    def __gt__(self, other: Any) -> bool:
        return self._holds(other, "<", self, operator.lt)

    def __ge__(self, other: Any) -> bool:
        return self._holds(other, "<=", self, operator.le)

    def __bool__(self) -> bool:
        return self != 0

    def pinned(self) -> Any:
        """The typical value, which then is the only one that the program serves."""
        self.symbols.guard(f"{self.source} == {self.typical!r}")
        self.symbols.has_pins = True
        return self.typical

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __neg__(self) -> Any:
        return self._combined("*", -1, True)


def _define(name: str, symbol: str) -> None:
    setattr(Size, f"__{name}__", lambda size, other: size._combined(symbol, other, True))
    setattr(Size, f"__r{name}__", lambda size, other: size._combined(symbol, other, False))


for _pair in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floordiv": "//",
    "mod": "%",
    "truediv": "/",
    "pow": "**",
}.items():
    _define(*_pair)


def _source(size: Any) -> str:
    return size.source if type(size) is Size else f"({size!r})" if size < 0 else repr(size)


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else {(): int(size)}


def _opaque(symbols: Symbols, left: Any, symbol: str, right: Any) -> Any:
    return symbols.size({(f"({_source(left)} {symbol} {_source(right)})",): 1})


def _combined(symbols: Symbols, symbol: str, left: Any, right: Any) -> Any:
    if symbol == "**" and type(right) is int and right >= 0:
        return math.prod([left] * right)
    if symbol in ("/", "**") or float in (type(typical(left)), type(typical(right))):
        return _opaque(symbols, left, symbol, right)
    total = Counter[tuple[str, ...]]()
    if symbol == "*":
        for (own, count), (others, times) in itertools.product(_terms(left).items(), _terms(right).items()):
            total[tuple(sorted(own + others))] += count * times
    elif symbol in ("+", "-"):
        total.update(_terms(left))
        (total.update if symbol == "+" else total.subtract)(_terms(right))
    elif (whole := quotient(left, right)) is not None:
        return whole if symbol == "//" else 0
    elif type(right) is int:
        multiples = symbols.size({factors: count // right for factors, count in left.terms.items()})
        rest = left - multiples * right
        rest = _opaque(symbols, rest, symbol, right) if type(rest) is Size else rest * (symbol == "%")
        return rest + multiples * (symbol == "//")
    else:
        return _opaque(symbols, left, symbol, right)
    return symbols.size(total)


def quotient(size: Any, divisor: Any) -> Any:
    """`size / divisor` if that is a whole polynomial, and otherwise None. It sets no guard."""
    if type(size) is not Size:
        return 0 if size == 0 else None if type(divisor) is Size or size % divisor else size // divisor
    if type(divisor) is Size and divisor.symbols is not size.symbols:
        return None
    (lead, unit), *_ = _terms(divisor).items()
    total = 0
    while type(size) is Size or size:
        (factors, count), *_ = _terms(size).items()
        if count % unit or Counter(lead) - Counter(factors) or type(size) is not Size:
            return None
        term = size.symbols.size({tuple((Counter(factors) - Counter(lead)).elements()): count // unit})
        total, size = total + term, size - term * divisor
        if type(size) is not Size and type(divisor) is not Size:
            return None if size % divisor else total + size // divisor
    return total


def divides(divisor: Any, size: Any) -> bool:
    """Whether it does so in every call."""
    if type(size) is int and type(divisor) is int:
        return size % divisor == 0
    return quotient(size, divisor) is not None


def gcd(*sizes: Any) -> Any:
    """A divisor of all of them in every call. Of numbers it is the greatest."""
    return reduce(_gcd, sizes) if Size in map(type, sizes) else math.gcd(*sizes)


def _gcd(left: Any, right: Any) -> Any:
    if Size not in (type(left), type(right)):
        return math.gcd(left, right)
    if is_exactly(left, 0) or is_exactly(right, 0):
        return left + right
    symbols = (left if type(left) is Size else right).symbols

    def shared(*sizes: Any) -> Any:
        terms = [term for size in sizes for term in _terms(size).items()]
        factors = reduce(operator.and_, (Counter(factors) for factors, _ in terms))
        return symbols.size({tuple(factors.elements()): math.gcd(*(count for _, count in terms))})

    one, other = left // shared(left), right // shared(right)
    return shared(left, right) * (one if divides(one, other) else other if divides(other, one) else 1)


def lcm(left: Any, right: Any) -> Any:
    return left // gcd(left, right) * right


def least(left: Any, right: Any) -> Any:
    """As `min`, without a guard."""
    difference = left - right
    if type(difference) is not Size:
        return left if difference <= 0 else right
    return difference.symbols.size({(f"min({_source(left)}, {_source(right)})",): 1})


def assume(comparison: bool) -> None:
    """To make the comparison has set its guard. An `assert` would not do so under `python -O`."""
    assert comparison


def is_exactly(size: Any, number: int) -> bool:
    """Whether it is that number in every call."""
    return type(size) is not Size and size == number


def typical(size: Any) -> Any:
    return size.typical if type(size) is Size else size


def symbols_in(item: Any) -> Symbols | None:
    """Those of the first size in nested tuples or lists."""
    for part in item:
        if type(part) is Size:
            return part.symbols
        if isinstance(part, (tuple, list)) and (found := symbols_in(part)):
            return found
    return None


def resolved(item: Any, sizes: Sequence[Any] | None) -> Any:
    """The item with a number for each of its sizes. None stands for the typical ones.

    It looks into tuples, lists and dicts, and asks any object that has a method `resolved`.
    """
    kind = type(item)
    if kind is Size:
        return item.typical if sizes is None else item._function(*sizes)
    if kind is int:
        return item
    if hasattr(kind, "resolved"):
        return item.resolved(sizes)
    if kind is dict:
        return {name: resolved(part, sizes) for name, part in item.items()}
    if kind is tuple or kind is list:
        return kind([resolved(part, sizes) for part in item])
    return kind._make(resolved(part, sizes) for part in item) if hasattr(kind, "_make") else item
