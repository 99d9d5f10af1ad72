"""Predict the numbers of a backward pass from those of its forward pass, where they are a linear function of them.

    (8, 20, 160) -> (160, 19)  and  (8, 30, 240) -> (240, 29),  so  (8, 25, 200) -> (200, 24)

Nothing checks a prediction, so it assumes no relation between the given numbers that the samples have by chance. They
must be a mix of the samples' own, such as half of each above, and the same mix of the samples' results is the answer.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

Numbers = tuple[Any, ...]
MOST_SAMPLES = 24
LEAST_CONFIRMED = 2  # the count of other shares at which a sample must have taken part in a right prediction


class _Columns:
    """`histories` are the distinct ones of the numbers at each place, and `kinds` says which each place has."""

    def __init__(self, samples: Sequence[Numbers]) -> None:
        kinds = dict[tuple[Numbers, type], int]()
        self.kinds = [kinds.setdefault((own, type(own[0])), len(kinds)) for own in zip(*samples, strict=True)]
        self.histories = [history for history, _ in kinds]
        self.places = {kind: place for place, kind in enumerate(self.kinds)}
        self.varying = [kind for kind, own in enumerate(self.histories) if own.count(own[0]) < len(own)]

    def spread(self, varying: Sequence[Any]) -> Numbers:
        """The numbers at all places, from those of the `varying` kinds."""
        distinct = [history[0] for history in self.histories]
        for kind, number in zip(self.varying, varying, strict=True):
            distinct[kind] = type(distinct[kind])(number)
        return tuple(map(distinct.__getitem__, self.kinds))


class Extrapolation:
    """No sample is a mix of the others. One wrong prediction shows that the function is not linear, and ends all."""

    def __init__(self, given: Numbers, found: Numbers) -> None:
        self._samples, self._is_linear = {given: found}, True
        self._given, self._found = _Columns([given]), _Columns([found])
        self._confirmed = [set[Fraction]()]  # for each sample

    def predict(self, given: Numbers) -> Numbers | None:
        if (found := self._samples.get(given)) is not None:
            return found
        # At a size or a factor of 0 or 1, autograd may take another formula.
        if not self._is_linear or any(number in (0, 1) for number in self._varying(given)):
            return None
        if (shares := self._shares(given)) is None:
            return None
        pairs = zip(shares, self._confirmed, strict=True)
        return (
            None
            if any(share and len(seen) < LEAST_CONFIRMED for share, seen in pairs)
            else self._mixed(shares)
        )

    def note(self, given: Numbers, found: Numbers) -> None:
        shares = self._shares(given) if self._is_linear else None
        if shares is not None and self._mixed(shares) == found:
            for share, seen in zip(shares, self._confirmed, strict=True):
                seen.update([share] if share not in (0, 1) and len(seen) < LEAST_CONFIRMED else [])
        elif len(self._samples) < MOST_SAMPLES:
            self._samples[given] = found
            self._confirmed.append(set())
            self._given, self._found = _Columns(list(self._samples)), _Columns(list(self._samples.values()))
            varying = (own.histories[kind] for own in (self._given, self._found) for kind in own.varying)
            self._is_linear &= shares is None and all(_is_real(number) for own in varying for number in own)
        else:
            self._is_linear &= shares is None

    def _varying(self, given: Numbers) -> list[Any]:
        return [given[self._given.places[kind]] for kind in self._given.varying]

    def _shares(self, given: Numbers) -> list[Fraction] | None:
        """The share of each sample in the given numbers, by Gaussian elimination. None means that they are no mix."""
        columns, count, varying = self._given, len(self._samples), self._varying(given)
        if not all(map(_is_real, varying)) or columns.spread(varying) != given:
            return None
        rows = [
            (*columns.histories[kind], number) for kind, number in zip(columns.varying, varying, strict=True)
        ]
        equations = [list(map(Fraction, row)) for row in ((1,) * (count + 1), *rows)]
        solved = list[list[Fraction]]()
        for sample in range(count):
            pivot = equations.pop(next(at for at, equation in enumerate(equations) if equation[sample]))
            pivot = [term / pivot[sample] for term in pivot]
            for equation in (equation for equation in (*equations, *solved) if equation[sample]):
                equation[:] = [
                    term - equation[sample] * own for term, own in zip(equation, pivot, strict=True)
                ]
            solved.append(pivot)
        return None if any(equation[-1] for equation in equations) else [equation[-1] for equation in solved]

    def _mixed(self, shares: Sequence[Fraction]) -> Numbers | None:
        histories = [self._found.histories[kind] for kind in self._found.varying]
        mixed = [
            sum(share * Fraction(own) for share, own in zip(shares, history, strict=True))
            for history in histories
        ]
        are_whole = (
            type(own[0]) is float or number == int(number)
            for own, number in zip(histories, mixed, strict=True)
        )
        return self._found.spread(mixed) if all(are_whole) else None


def _is_real(number: Any) -> bool:
    return type(number) in (int, float) and math.isfinite(number)
