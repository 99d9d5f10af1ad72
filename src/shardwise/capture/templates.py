"""Find the symbols of traces that differ only in their sizes.

    (8, 300), (2400, 64), (299,)  and  (8, 512), (4096, 64), (511,)    ->    (8, s0), (8*s0, 64), (s0 - 1,)

A formula is only a guess from a few calls. Each later call is compared with it in full, so a wrong one costs time.
"""

import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

from shardwise.ir.sizes import Sizes, Symbols, resolved

Rows = tuple[tuple[Any, ...], ...]  # all numbers of one trace that may become symbols
History = tuple[Any, ...]  # one of those, in each of several traces
MOST_TRIED = 48  # of the known sizes, in products and sums


class Template:
    """`rows` fit all the samples, the last of which is typical.

    The first `sources` rows are the shapes of the inputs. What first appears in one of the `rounding` rows, such as
    the size of a convolution's result, follows no polynomial.
    """

    def __init__(self, samples: Sequence[Rows], sources: int, rounding: Container[int]) -> None:
        kinds = dict[tuple[Any, ...], int]()  # by a row in each sample, and its types, since 2 equals 2.0
        typed = ((column, *map(type, column[0])) for column in zip(*samples, strict=True))
        self._kinds = [kinds.setdefault(column, len(kinds)) for column in typed]
        firsts = {kind: position for position, kind in reversed(list(enumerate(self._kinds)))}
        places: dict[History, tuple[int, int]] = {}
        for (column, *_), kind in kinds.items():
            for index, history in enumerate(zip(*column, strict=True)):
                if history.count(history[0]) < len(history):
                    places.setdefault(_typed(history), (firsts[kind], index))
        # A formula is a polynomial in symbols that stand for all histories. Few of those are left in the end.
        rank = {
            history: 0 if row < sources else 1 if row in rounding else 2
            for history, (row, _) in places.items()
        }
        ordered = sorted(places, key=lambda history: (rank[history], abs(history[-2])))
        drafts, own = Symbols(tuple(history[-2] for history in ordered)), []
        formulas: dict[History, Any] = {}
        for index, history in enumerate(ordered):
            formulas[history] = (
                None if rank[history] == 1 else next(_formulas(history, formulas, not rank[history]), None)
            )
            if formulas[history] is None:
                formulas[history] = drafts[index]
                # Ops treat 0 and 1 in ways of their own, so those stay numbers.
                own += [index] * (history[-1] is float or history[-2] not in (0, 1))
        self._places = [places[ordered[index]] for index in own]
        self.symbols = Symbols(
            tuple(ordered[index][-2] for index in own), zlib.crc32(repr(samples[-1]).encode())
        )
        renamed = [
            self.symbols[own.index(index)] if index in own else ordered[index][-2]
            for index in range(len(ordered))
        ]
        formulas = {history: resolved(formula, renamed) for history, formula in formulas.items()}
        self._distinct = [
            tuple(formulas.get(_typed(history), history[0]) for history in zip(*column, strict=True))
            for column, *_ in kinds
        ]

    @property
    def rows(self) -> Rows:
        return tuple(map(self._distinct.__getitem__, self._kinds))

    def sizes_in(self, rows: Rows) -> Sizes | None:
        """The numbers for which the template gives these rows, if there are any."""
        sizes = tuple(rows[position][index] for position, index in self._places)
        return sizes if self.rows_at(sizes) == rows else None

    def rows_at(self, sizes: Sizes) -> Rows:
        return tuple(map(resolved(self._distinct, sizes).__getitem__, self._kinds))


def _typed(history: History) -> History:
    return *history, type(history[0])


def _formulas(typed: History, known: Mapping[History, Any], is_source: bool) -> Iterator[Any]:
    """The ways to make a history of known ones, the likeliest first. Each has at most one free number."""
    *history, kind = typed
    whole = [(other[:-1], size) for other, size in known.items() if kind is int is other[-1]]
    pairs = list(combinations_with_replacement(whole[:MOST_TRIED], 2))

    def multiples(others: Sequence[int]) -> list[int]:
        times = {
            number // other if other and not number % other else None
            for number, other in zip(history, others, strict=True)
            if number or other
        }
        return [count for count in times if count and len(times) == 1]

    def offsets(others: Sequence[int]) -> list[int]:
        found = {number - other for number, other in zip(history, others, strict=True)}
        return [offset for offset in found if len(found) == 1 and not (is_source and abs(offset) > 1)]

    for others, size in whole:
        yield from (size + offset for offset in offsets(others))
        yield from (size * count for count in multiples(others))
    for (left, one), (right, other) in pairs:
        yield from (one * other * count for count in multiples(list(map(int.__mul__, left, right))))
    for (left, one), (right, other) in pairs:
        yield from (one + other + offset for offset in offsets(list(map(int.__add__, left, right))))
