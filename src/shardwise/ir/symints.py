"""Hand sizes to PyTorch as its `SymInt`s, for fake tensors and Inductor, and take back what it makes of them."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from shardwise.base import torch_compat
from shardwise.ir.sizes import Sizes, Symbols, least

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# By the name of a SymPy function. Any other is evaluated on pinned numbers.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    "ToFloat": lambda size: size * 1.0,
    "Min": lambda *sizes: functools.reduce(least, sizes),
    "Max": max,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Not": operator.not_,
}


def is_constant(number: Any) -> bool:
    """PyTorch's symbols for integers are at least 2."""
    return type(number) is int and number < 2


class SymInts:
    """`numbers` has one of PyTorch's symbols for each of the `sizes`, or the size itself if that `is_constant`."""

    def __init__(self, sizes: Sizes) -> None:
        self.shape_env = torch_compat.new_shape_env()
        self.numbers = tuple(map(self.new, sizes))

    def new(self, number: Any) -> Any:
        return number if is_constant(number) else torch_compat.new_symbol(self.shape_env, number)


class Bridge(SymInts):
    """What PyTorch assumes of its symbols becomes guards on ours. It may meet those that `text` names."""

    def __init__(self, symbols: Symbols, text: str) -> None:
        signs = [-1 if type(number) is int and number < -1 else 1 for number in symbols.typical]
        super().__init__(tuple(map(operator.mul, signs, symbols.typical)))
        self._sizes = {
            torch_compat.expression_of(number): -symbols[index] if signs[index] < 0 else symbols[index]
            for index, number in enumerate(self.numbers)
            if isinstance(number, SYMBOLIC)
        }
        self.numbers = tuple(
            -number if sign < 0 else number for sign, number in zip(signs, self.numbers, strict=True)
        )
        for name, number in zip(symbols.names, symbols.typical, strict=True):
            if type(number) is int and re.search(rf"\b{name}\b", text):
                symbols.guard(
                    f"{name} {'>= 2' if number > 1 else '<= -2' if number < -1 else f'== {number}'}"
                )

    def size(self, number: Any) -> Any:
        return self._evaluated(torch_compat.expression_of(number))

    def _evaluated(self, expression: Any) -> Any:
        if expression in self._sizes:
            return self._sizes[expression]
        if not expression.free_symbols:
            return (
                bool(expression)
                if expression.is_Boolean
                else (int if expression.is_Integer else float)(expression)
            )
        name, parts = type(expression).__name__, map(self._evaluated, expression.args)
        if name in ("And", "Or"):
            return all(parts) if name == "And" else any(parts)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*parts)
        numbers = {symbol: self._sizes[symbol].pinned() for symbol in expression.free_symbols}
        return self._evaluated(expression.subs(numbers))

    def take_guards(self) -> None:
        for guard in self.shape_env.guards:
            holds = self._evaluated(guard.expr)
            assert holds, guard.expr
