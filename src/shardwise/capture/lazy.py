"""Values that need not have been computed yet, and the recorded ops that would compute them."""

from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Future
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.capture.signature import Meta, Signature

SERIALS = count()
UNORDERED = 2**30
AT_REST = -1  # the `call` of a record that only says how the parts of a finished result fit together


class Record:
    """An op on lazy values. `call` counts the model's calls up to it, and `is_inside` says whether it ran in one.

    `node` is the number of the node that autograd has made for it, if that node has no hooks on what it saves.
    `original` is the copy that autograd has saved of an operand which the op overwrites.
    """

    __slots__ = (
        "call",
        "is_inside",
        "module",
        "node",
        "numbers",
        "operands",
        "original",
        "serial",
        "signature",
    )

    def __init__(
        self,
        signature: Signature,
        operands: Sequence["Lazy"],
        numbers: Sequence[Any],
        call: int,
        module: str | None,
    ) -> None:
        self.signature, self.operands, self.numbers = signature, operands, numbers
        self.serial, self.call, self.module, self.is_inside = next(SERIALS), call, module, module is not None
        self.node: int | None = None
        self.original: Record | None = None


class Awaited(NamedTuple):
    """Result number `position` of work that is under way."""

    results: "Future[list[Tensor]]"
    position: int


class Lazy:
    """The contents of a tensor at one moment, which never change.

    While it has a `record` it is pending, as that record's result number `index`. Otherwise it lies on the `host`, in a
    `buffer` on the devices, or in both places, or `failure` says why it never will. On the host it is a tensor that
    nothing writes to, an `Awaited`, or a description of files.
    """

    __slots__ = (
        "__weakref__",
        "buffer",
        "failure",
        "host",
        "index",
        "literal",
        "meta",
        "narrow",
        "origin",
        "position",
        "recipe",
        "record",
        "weight",
    )

    def __init__(self, meta: Meta, record: Record | None, index: int = 0, host: Any = None) -> None:
        self.meta, self.record, self.index, self.host = meta, record, index, host
        self.position = UNORDERED  # among a call's arguments
        self.buffer: Any = None
        self.failure: BaseException | None = None
        self.recipe: Record | None = None  # what computed it, while a backward pass may want to do so again
        self.weight: Any = None  # the model's tensor that had these contents
        self.narrow: Any = None  # the codes and scales of a quantized weight
        self.origin: Tensor | None = None  # the plain tensor that it is a copy of
        self.literal: str | None = None  # the numbers that Python made it from; as text, -0.0 is not 0.0


class Trace:
    """The pending records that some values need, in their order, and the other values that those start from.

    With `recomputes` it goes on through the values that have a recipe. It does not go through those in `known`,
    nor through the records of the trace `beyond`.
    """

    found: set[Record]

    def __init__(
        self,
        values: Iterable[Lazy],
        checks: Iterable[Record] = (),
        *,
        recomputes: bool = False,
        known: Container[Lazy] = (),
        beyond: "Trace | None" = None,
    ) -> None:
        others = beyond.found if beyond else ()
        self.recomputes, found, sources = recomputes, set(checks), dict[Lazy, None]()
        pending = [*values, *(operand for check in found for operand in check.operands)]
        while pending:
            value = pending.pop()
            record = value.record or (value.recipe if recomputes else None)
            if record is None or value in known or record in others:
                sources[value] = None
            elif record not in found:
                found.add(record)
                pending += record.operands
        self.found, self.sources = found, sources
        self.records = sorted(found, key=attrgetter("serial"))

    def extended(self, values: Iterable[Lazy], checks: Iterable[Record]) -> "Trace":
        """The trace of these too, without walking through this one again."""
        more = Trace(values, checks, recomputes=self.recomputes, beyond=self)
        own = (value for value in more.sources if (value.record or value.recipe) not in self.found)
        more.sources, more.found = self.sources | dict.fromkeys(own), self.found | more.found
        more.records = sorted(dict.fromkeys([*self.records, *more.records]), key=attrgetter("serial"))
        return more

    def reaching(self, values: Container[Lazy]) -> set[Record]:
        """The records that depend on any of these values."""
        reached = set[Record]()
        for record in self.records:
            for operand in record.operands:
                if operand in values or (
                    (operand.record or operand.recipe) in reached and operand not in self.sources
                ):
                    reached.add(record)
                    break
        return reached

    def following(self, records: set[Record]) -> set[Record]:
        """These records, and all that depend on them."""
        reached = set(records)
        for record in self.records if records else ():
            for operand in record.operands:
                if (operand.record or operand.recipe) in reached and operand not in self.sources:
                    reached.add(record)
                    break
        return reached
