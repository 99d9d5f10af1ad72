"""The meshes that a strategy allows on a cluster, with each device's share of the work."""

import math
from collections.abc import Iterator, Sequence

from shardwise.cluster.cluster import Cluster
from shardwise.ir.sizes import typical
from shardwise.planner.device_assignment import FAR_SLOWER
from shardwise.planner.strategy import Strategy, factorizations
from shardwise.planner.summary import Part, Summary
from shardwise.sharding.layout import Axis, Mesh

Choice = tuple[tuple[str, int], ...]
MOST_TRIED_SINGLY = 8  # up to this many devices, any number of them may be left out
SHORTEST_RING_BLOCK = 64
# A graph that takes less is bound by launches on any device, so shares follow the rate of large matmuls.
LEAST_TIMED_SECONDS = 0.02
TIGHTENING = 1.15  # to fit shares to unequal memory, guesses of a plan's size grow by this factor


def device_counts(strategy: Strategy, cluster: Cluster) -> list[int]:
    """How many devices to try, the most first. `auto` may leave out the last ones."""
    devices, count = cluster.devices, len(cluster.devices)
    if strategy.choices:
        return [count]
    kinds = [(device.host, device.speed) if count <= 64 else device.speed for device in devices]
    edges = {at for at in range(1, count) if kinds[at] != kinds[at - 1]}
    halves = {2**power for power in range(count.bit_length())}
    few = range(1, count + 1) if count <= MOST_TRIED_SINGLY else ()
    return sorted({count, *edges, *halves, *few}, reverse=True)


def meshes(strategy: Strategy, summary: Summary, cluster: Cluster, count: int, staged: bool) -> list[Mesh]:
    """The meshes of the first `count` devices, simplest first. If `staged`, pipelines of any depth are included."""
    choices = list(strategy.choices or _free_choices(strategy, summary, count, staged))
    # With more devices than key-value groups, a second axis divides each group's heads and repeats the group.
    for *outer, (word, size) in list(choices):
        if word in ("tp", "auto") and 1 < summary.groups < size and size % summary.groups == 0:
            choices.append((*outer, (word, summary.groups), (word, size // summary.groups)))
    rounds = 2 if strategy.schedule == "interleaved" else 1
    weights = list(_weights(summary, cluster, count))
    return list(dict.fromkeys(mesh_of(choice, shares, rounds) for choice in choices for shares in weights))


def _free_choices(strategy: Strategy, summary: Summary, count: int, staged: bool) -> Iterator[Choice]:
    _, usual, chain = summary.grain
    length = min((typical(node.args[0].shape[2]) for node in summary.attentions), default=0)
    # Without a backward pass the integer program is free to choose how it divides each op.
    words = ("pp", "branch", "dp", "cp", "tp" if summary.trains else "auto")
    is_dp = bool(strategy.zero) and count > 1
    most = (
        count if staged else 2 / usual,
        math.ceil(1 / chain - 0.25),
        count if is_dp else summary.rows,
        length // SHORTEST_RING_BLOCK,
        count,
    )
    allowed = [
        sizes
        for sizes in factorizations(count, len(words))
        if all(size <= max(1, limit) for size, limit in zip(sizes, most, strict=True)) and sizes[2] > is_dp
    ]
    for sizes in sorted(allowed, key=lambda sizes: sum(size > 1 for size in sizes)):
        yield tuple(zip(words, sizes, strict=True))
        if 1 < sizes[-1] <= min((node.arg("among") for node in summary.experts.routed.values()), default=0):
            yield tuple(zip((*words[:-1], "ep"), sizes, strict=True))


def _weights(summary: Summary, cluster: Cluster, count: int) -> Iterator[Sequence[float]]:
    """Yield shares in the ratio of the speeds. If memory is in another ratio, yield more that spare small devices."""
    devices = cluster.devices[:count]
    seconds = [sum(summary.seconds(device.speed, Part())) for device in devices]
    is_timed = min(seconds) >= LEAST_TIMED_SECONDS
    paces = [
        1 / time if is_timed else device.speed.flops for device, time in zip(devices, seconds, strict=True)
    ]
    yield paces
    if FAR_SLOWER * paces[0] <= max(paces):  # it is there for the embeddings
        yield [paces[0] ** 2 / max(paces), *paces[1:]]
    limits = [device.memory or math.inf for device in devices]
    need = 1.02 * max(1.0, summary.weights + summary.state + summary.trained + summary.optimizer)
    most = need + sum(summary.activations(False)) if len({*zip(paces, limits, strict=True)}) > 1 else 0
    need *= summary.beyond_tables if paces[0] < max(paces) else 1
    while need < min(sum(limits), TIGHTENING**2 * most):
        yield _filled(paces, [limit / need for limit in limits])
        need *= TIGHTENING if count <= MOST_TRIED_SINGLY else TIGHTENING**3


def _filled(paces: Sequence[float], caps: Sequence[float]) -> list[float]:
    """Fractions in the ratio of `paces`, as far as each stays within its cap."""
    fractions, left, pace = [0.0] * len(paces), 1.0, sum(paces)
    for at in sorted(range(len(paces)), key=lambda at: caps[at] / paces[at]):
        fractions[at] = min(caps[at], left * paces[at] / pace)
        left, pace = left - fractions[at], pace - paces[at]
    return fractions


def mesh_of(choice: Choice, weights: Sequence[float], rounds: int) -> Mesh:
    depth, branches = (dict(choice).get(word, 1) for word in ("pp", "branch"))
    others = (degree for degree in choice if degree[0] not in ("pp", "branch"))
    axes = [(word, size) for word, size in (("pp", depth * branches), *others) if size > 1]
    shares = [[1.0] * size for _, size in axes]
    if len(set(weights)) > 1:
        grid = Mesh(tuple(Axis(word, (1.0,) * size) for word, size in axes))
        shares = [[0.0] * size for _, size in axes]
        for weight, coordinates in zip(weights, grid.coordinates, strict=True):
            for axis, index in enumerate(coordinates):
                shares[axis][index] += weight
    stages = branches, rounds if depth > 1 else 1
    ratios = [tuple(round(share / min(row), 2) for share in row) for row in shares]
    pairs = zip(axes, ratios, strict=True)
    return Mesh(tuple(Axis(word, row, *(stages if word == "pp" else ())) for (word, _), row in pairs))
