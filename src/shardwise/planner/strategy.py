"""Parse and format strategies such as `dp=2,pp=2,zero=1`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.base.errors import Error

# In the order of the mesh: the axis with the most traffic joins neighbours.
WORDS = ("pp", "branch", "dp", "cp", "ep", "tp")
SCHEDULES = ("1f1b", "interleaved", "zero-bubble")
_RANGES = {"zero": range(4), "microbatches": range(1, 10**9), "recompute": range(2)}


@dataclass(frozen=True)
class Strategy:
    """`choices` lists each way to give the named axes their sizes, none for `auto`. The planner picks what is None."""

    choices: tuple[tuple[tuple[str, int], ...], ...]
    zero: int | None = None
    microbatches: int | None = None
    recompute: int | None = None
    schedule: str | None = None


def parse_strategy(text: str, device_count: int) -> Strategy:
    usage = (
        "use 'auto', 'tp', 'dp', 'pp', 'ep', 'branch', 'cp' or a list like 'dp=2,pp=2,zero=1,microbatches=4'"
    )
    numbers: dict[str, int | None] = {}
    items = "".join(str(text).lower().split()).split(",")
    named = [item.removeprefix("schedule=") for item in items if item.startswith("schedule=")]
    schedule = ",".join(named) if named else None
    if schedule is not None and schedule not in SCHEDULES:
        raise Error(f"the strategy {text!r} needs one schedule of {', '.join(SCHEDULES)}; name that")
    for item in (item for item in items if not item.startswith("schedule=")):
        match = re.fullmatch(r"([a-z]+)(?:=(0|[1-9]\d{0,8}))?", item)
        if match and match[1] in _RANGES:
            if int(match[2] or -1) not in _RANGES[match[1]]:
                forms = "zero=1, 2 or 3, microbatches=1 or more, and recompute=0 or 1"
                raise Error(f"the strategy {item!r} needs another number; the forms are {forms}")
        elif not match or (match[1] not in WORDS and item != "auto") or match[2] == "0":
            raise Error(f"unknown strategy {item!r}; {usage}")
        if match[1] in numbers:
            raise Error(f"the strategy {text!r} names {match[1]} twice; name it once")
        numbers[match[1]] = int(match[2]) if match[2] else None
    zero, microbatches, recompute = (numbers.pop(word, None) for word in _RANGES)
    numbers = numbers or {"dp" if zero else "auto": None}
    if zero and numbers.keys().isdisjoint(("dp", "auto")):
        raise Error(f"the strategy {text!r} has zero without dp, whose devices would share the state; add dp")
    if schedule and "pp" not in numbers:
        raise Error(f"the strategy {text!r} has a schedule without pp, whose stages would follow it; add pp")
    if list(numbers) == ["auto"]:
        return Strategy((), zero, microbatches, recompute)
    words = [word for word in (*WORDS, "auto") if word in numbers]
    choices = [
        tuple(zip(words, sizes, strict=True))
        for sizes in factorizations(device_count, len(words))
        if all(numbers[word] in (None, size) for word, size in zip(words, sizes, strict=True))
    ]
    if not choices:
        product = math.prod(filter(None, numbers.values()))
        raise Error(
            f"the strategy {text!r} does not fit {device_count} devices: its numbers multiply to {product}; "
            "change them or the devices"
        )
    # A word that is named should divide something, if the device count allows it.
    used = [sum(size > 1 for word, size in choice if word != "auto") for choice in choices]
    best = tuple(choice for choice, count in zip(choices, used, strict=True) if count == max(used))
    return Strategy(best, zero, microbatches, recompute, schedule)


def format_strategy(degrees: Iterable[tuple[str, int]], zero: int = 0, microbatches: int = 1) -> str:
    pairs = sorted(degrees, key=lambda pair: pair[0] != "dp")
    text = ",".join(f"{word}={size}" for word, size in pairs if size > 1) or "dp=1"
    return text + f",zero={zero}" * (zero > 0) + f",microbatches={microbatches}" * (microbatches > 1)


def factorizations(count: int, parts: int) -> list[tuple[int, ...]]:
    if parts == 1:
        return [(count,)]
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    return [(size, *rest) for size in divisors for rest in factorizations(count // size, parts - 1)]
