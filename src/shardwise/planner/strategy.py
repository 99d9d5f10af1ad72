"""The strategy text, and the meshes that it allows."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise.errors import Error
from shardwise.graph.attention import ATTENTIONS
from shardwise.graph.ir import Graph
from shardwise.hardware.cluster import Cluster
from shardwise.sharding.layout import Axis, Mesh

# In the order of the mesh: the axis with the most traffic joins neighbours.
WORDS = ("pp", "branch", "dp", "cp", "tp")
SCHEDULES = ("1f1b", "interleaved", "zero-bubble")
_TACTICS = {"zero": range(4), "microbatches": range(1, 10**9), "recompute": range(2)}


@dataclass(frozen=True)
class Strategy:
    """Each way of giving the named words their numbers; none for `auto`. The planner picks what is None."""

    choices: tuple[tuple[tuple[str, int], ...], ...]
    zero: int | None = None
    microbatches: int | None = None
    recompute: int | None = None
    schedule: str | None = None


def parse_strategy(text: str, device_count: int) -> Strategy:
    usage = "use 'auto', 'tp', 'dp', 'pp', 'branch', 'cp' or a list like 'dp=2,pp=2,zero=1,microbatches=4'"
    numbers: dict[str, int | None] = {}
    items = "".join(str(text).lower().split()).split(",")
    named = [each.removeprefix("schedule=") for each in items if each.startswith("schedule=")]
    schedule = ",".join(named) if named else None
    if schedule is not None and schedule not in SCHEDULES:
        raise Error(f"the strategy {text!r} needs one schedule of {', '.join(SCHEDULES)}; name that")
    for item in (each for each in items if not each.startswith("schedule=")):
        match = re.fullmatch(r"([a-z]+)(?:=(0|[1-9]\d{0,8}))?", item)
        if match and match[1] in _TACTICS:
            if int(match[2] or -1) not in _TACTICS[match[1]]:
                forms = "zero=1, 2 or 3, microbatches=1 or more, and recompute=0 or 1"
                raise Error(f"the strategy {item!r} needs another number; the forms are {forms}")
        elif not match or (match[1] not in WORDS and item != "auto") or match[2] == "0":
            raise Error(f"unknown strategy {item!r}; {usage}")
        if match[1] in numbers:
            raise Error(f"the strategy {text!r} names {match[1]} twice; name it once")
        numbers[match[1]] = int(match[2]) if match[2] else None
    tactics = {word: numbers.pop(word, None) for word in _TACTICS}
    numbers = numbers or {"dp" if tactics["zero"] else "auto": None}
    if tactics["zero"] and numbers.keys().isdisjoint(("dp", "auto")):
        raise Error(f"the strategy {text!r} has zero without dp, whose devices would share the state; add dp")
    if schedule and "pp" not in numbers:
        raise Error(f"the strategy {text!r} has a schedule without pp, whose stages would follow it; add pp")
    if list(numbers) == ["auto"]:
        return Strategy((), tactics["zero"], tactics["microbatches"], tactics["recompute"])
    words = [word for word in (*WORDS, "auto") if word in numbers]
    choices = [
        tuple(zip(words, sizes, strict=True))
        for sizes in _factorizations(device_count, len(words))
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
    return Strategy(best, tactics["zero"], tactics["microbatches"], tactics["recompute"], schedule)


def format_strategy(degrees: Iterable[tuple[str, int]], zero: int = 0, microbatches: int = 1) -> str:
    pairs = sorted(degrees, key=lambda pair: pair[0] != "dp")
    text = ",".join(f"{word}={size}" for word, size in pairs if size > 1) or "dp=1"
    return text + f",zero={zero}" * (zero > 0) + f",microbatches={microbatches}" * (microbatches > 1)


def _factorizations(count: int, parts: int) -> list[tuple[int, ...]]:
    if parts == 1:
        return [(count,)]
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    return [(size, *rest) for size in divisors for rest in _factorizations(count // size, parts - 1)]


def meshes(strategy: Strategy, cluster: Cluster, graph: Graph) -> list[Mesh]:
    """The meshes to try, the simplest first."""
    count = len(cluster.devices)
    choices = list(strategy.choices)
    if not choices and (graph.gradients is not None or strategy.zero):
        grids: list[tuple[tuple[str, int], ...]] = [
            (("dp", rows), ("tp", rest)) for rows, rest in reversed(_factorizations(count, 2))
        ]
        choices = grids[:-1] if strategy.zero and count > 1 else [(), *grids]
    is_free = not choices
    choices = choices or [(), (("auto", count),)]
    # With more devices than key-value groups, a second axis divides each group's heads and repeats the group.
    groups = min((node.args[1].shape[1] for node in graph.nodes if node.op in ATTENTIONS), default=1)
    for *outer, (word, size) in filter(None, list(choices)):
        if word in ("tp", "auto") and 1 < groups < size and size % groups == 0:
            choices.append((*outer, (word, groups), (word, size // groups)))
    if is_free:
        choices += [(("dp", rows), ("auto", rest)) for rows, rest in _factorizations(count, 2)[1:-1][:3]]
    rounds = 2 if strategy.schedule == "interleaved" else 1
    return list(dict.fromkeys(_mesh(choice, cluster, rounds) for choice in choices))


def _mesh(choice: Sequence[tuple[str, int]], cluster: Cluster, rounds: int) -> Mesh:
    depth, branches = (dict(choice).get(word, 1) for word in ("pp", "branch"))
    others = (each for each in choice if each[0] not in ("pp", "branch"))
    axes = [(word, size) for word, size in (("pp", depth * branches), *others) if size > 1]
    grid = Mesh(tuple(Axis(word, (1.0,) * size) for word, size in axes))
    shares = [[0.0] * size for _, size in axes]
    for device, coordinates in zip(cluster.devices, grid.coordinates, strict=False):
        for axis, index in enumerate(coordinates):
            shares[axis][index] += device.speed.flops
    stages = branches, rounds if depth > 1 else 1
    return Mesh(
        tuple(
            Axis(word, tuple(round(each / min(row), 3) for each in row), *(stages if word == "pp" else ()))
            for (word, _), row in zip(axes, shares, strict=True)
        )
    )
