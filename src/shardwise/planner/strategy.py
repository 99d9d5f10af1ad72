"""The strategy text, and the meshes that it allows."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.errors import Error
from shardwise.graph.ir import Graph
from shardwise.hardware.cluster import Cluster
from shardwise.kernels.attention import attention
from shardwise.sharding.layout import Axis, Mesh

WORDS = ("dp", "tp")  # in the order of the mesh: the axis with the most traffic joins neighbours
PLANNED_WORDS = ("zero", "pp", "microbatches", "branch", "cp")


@dataclass(frozen=True)
class Strategy:
    """Each way of giving the named words their numbers; none for `auto`."""

    choices: tuple[tuple[tuple[str, int], ...], ...]


def parse_strategy(text: str, device_count: int) -> Strategy:
    usage = "use 'auto', 'tp', 'dp' or a list like 'dp=2,tp=2'"
    numbers: dict[str, int | None] = {}
    for item in "".join(str(text).lower().split()).split(","):
        match = re.fullmatch(r"([a-z]+)(?:=([1-9]\d{0,8}))?", item)
        if match and match[1] in PLANNED_WORDS:
            raise Error(f"the strategy {match[1]!r} is not supported yet; {usage}")
        if not match or (match[1] not in WORDS and item != "auto"):
            raise Error(f"unknown strategy {item!r}; {usage}")
        if match[1] in numbers:
            raise Error(f"the strategy {text!r} names {match[1]} twice; name it once")
        numbers[match[1]] = int(match[2]) if match[2] else None
    if list(numbers) == ["auto"]:
        return Strategy(())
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
    return Strategy(tuple(choice for choice, count in zip(choices, used, strict=True) if count == max(used)))


def format_strategy(degrees: Iterable[tuple[str, int]]) -> str:
    return ",".join(f"{word}={size}" for word, size in degrees if size > 1) or "dp=1"


def _factorizations(count: int, parts: int) -> list[tuple[int, ...]]:
    if parts == 1:
        return [(count,)]
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    return [(size, *rest) for size in divisors for rest in _factorizations(count // size, parts - 1)]


def meshes(strategy: Strategy, cluster: Cluster, graph: Graph) -> list[Mesh]:
    """The meshes to try, the simplest first."""
    count = len(cluster.devices)
    choices = list(strategy.choices) or [(), (("auto", count),)]
    # With more devices than key-value groups, a second axis divides each group's heads and repeats the group.
    groups = min((node.args[1].shape[1] for node in graph.nodes if node.op is attention), default=1)
    for *outer, (word, size) in filter(None, list(choices)):
        if word != "dp" and 1 < groups < size and size % groups == 0:
            choices.append((*outer, (word, groups), (word, size // groups)))
    if not strategy.choices:
        choices += [(("dp", rows), ("auto", rest)) for rows, rest in _factorizations(count, 2)[1:-1][:3]]
    return [_mesh([(word, size) for word, size in choice if size > 1], cluster) for choice in choices]


def _mesh(axes: list[tuple[str, int]], cluster: Cluster) -> Mesh:
    grid = Mesh(tuple(Axis(word, (1.0,) * size) for word, size in axes))
    shares = [[0.0] * size for _, size in axes]
    for device, coordinates in zip(cluster.devices, grid.coordinates, strict=False):
        for axis, index in enumerate(coordinates):
            shares[axis][index] += device.speed.flops
    return Mesh(
        tuple(
            Axis(word, tuple(round(each / min(row), 3) for each in row))
            for (word, _), row in zip(axes, shares, strict=True)
        )
    )
