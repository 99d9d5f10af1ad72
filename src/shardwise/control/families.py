"""Traces that differ only in their sizes and numbers are a family, and share a few graphs.

The first shape gets a graph of its own, as does any that keeps coming back. All others get one with symbols.
"""

from collections import deque
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from shardwise.capture.templates import Rows, Template
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control.argument_checks import ArgumentChecks
from shardwise.control.loaded_programs import MOST_LOADED_PROGRAMS
from shardwise.ir.graph import Graph
from shardwise.ir.sizes import Sizes

# A shape recurs if it has had so many of the latest calls. Its own program can fold constants and be a CUDA graph.
RECURRING, LATEST = 16, 48
MOST_SAMPLES = 8
# After so many graphs in a row whose compiling fixed a symbol, and which served one shape, symbols are tried ever
# more rarely: at the 8th new shape, at the 16th, and so on.
MOST_IN_VAIN, FIRST_RETRY = 3, 8


@dataclass(eq=False)
class Recorded:
    """The graph of a trace, and the functions that have been made of it, by variant."""

    graph: Graph
    checks: ArgumentChecks
    functions: dict[Hashable, CompiledFunction] = field(default_factory=dict)
    template: Template | None = None
    family: "Family | None" = None  # if it has a template
    is_shared: bool = False  # whether it has served other sizes than the typical ones

    def function(self, variant: Hashable, make: Callable[[], CompiledFunction]) -> CompiledFunction:
        return self.functions.get(variant) or self.functions.setdefault(variant, make())


class Family:
    """`numbers` are those of the first trace, with its literals. Those at the `varying` places are tensors now.

    The `settings` vary too, but their ops take no tensor there. They are the last of a trace's rows.
    """

    def __init__(self, numbers: Mapping[Any, Sequence[Any]], may_switch: bool) -> None:
        """Unless it `may_switch`, a shape keeps its graph, and so its bits."""
        self.numbers, self.varying = numbers, dict[tuple[Any, int], None]()
        self.settings: list[tuple[int, int]] = []
        self.refusal = ""  # why it has no graphs with symbols
        self._shapes_since_in_vain = 0
        self._static = LRUCache[Hashable, Recorded](MOST_LOADED_PROGRAMS)
        self._symbolic = deque[tuple[Hashable, Recorded]](maxlen=MOST_LOADED_PROGRAMS)
        self._samples: list[Rows] = []
        self._latest = deque[int](maxlen=LATEST if may_switch else 1)

    def note_setting(self, place: tuple[int, int]) -> None:
        if place not in self.settings:
            self.settings.append(place)
            first = self.numbers[place[0]][place[1]]
            self._samples = [(*rows[:-1], (*rows[-1], first)) for rows in self._samples]

    def find(
        self, fixed: Hashable, rows: Rows, broken: Callable[[Recorded, Sizes], str]
    ) -> tuple[Recorded, Sizes] | str:
        """The graph for a trace, with its sizes, or else why those with symbols do not serve."""
        self._latest.append(hash(rows))
        if recorded := self._static.get((fixed, rows)):
            return recorded, ()
        if self._recurs() and self._symbolic:
            return "this shape keeps coming back, so it gets a program of its own"
        reason = ""
        for recorded in [recorded for own, recorded in self._symbolic if own == fixed]:
            assert recorded.template
            if (sizes := recorded.template.sizes_in(rows)) is None:
                reason = "its sizes do not follow the formulas of the earlier ones"
            elif guard := broken(recorded, sizes):
                reason = f"with the sizes {sizes}, it is not true that {guard}"
            else:
                recorded.is_shared |= sizes != recorded.template.symbols.typical
                return recorded, sizes
        return self.refusal or ("its ops need their sizes as numbers" if self._is_in_vain() else reason)

    def _is_in_vain(self) -> bool:
        latest = [recorded for _, recorded in self._symbolic][-MOST_IN_VAIN:]
        in_vain = [r for r in latest if r.template and r.template.symbols.has_pins and not r.is_shared]
        return len(in_vain) == MOST_IN_VAIN

    def _recurs(self) -> bool:
        return self._latest.count(self._latest[-1]) >= RECURRING

    def template_for(self, rows: Rows, sources: int, rounding: Container[int]) -> Template | None:
        """For the trace that `find` has just failed on. None means that it is to have a graph without symbols."""
        self._samples = [*(sample for sample in self._samples if sample != rows), rows]
        del self._samples[1:-MOST_SAMPLES]
        count = self._shapes_since_in_vain = self._shapes_since_in_vain + 1 if self._is_in_vain() else 0
        is_retry = count >= FIRST_RETRY and count.bit_count() == 1  # a power of two
        waits = count > 0 and not is_retry
        is_static = self.refusal or waits or len(self._samples) == 1 or self._recurs()
        template = None if is_static else Template(self._samples, sources, rounding)
        return template if template and template.symbols.typical else None

    def add(self, fixed: Hashable, rows: Rows, recorded: Recorded) -> None:
        if recorded.template:
            recorded.family = self
            self._symbolic.append((fixed, recorded))
        else:
            self._static[fixed, rows] = recorded

    def discard(self, recorded: Recorded) -> None:
        for entry in [entry for entry in self._symbolic if entry[1] is recorded]:
            self._symbolic.remove(entry)

    def refuse_symbols(self, error: Exception) -> None:
        """Without symbols the same error comes again, unless it was theirs."""
        self.refusal = f"it cannot be compiled with symbols ({type(error).__name__}: {error})"
        self._symbolic.clear()
