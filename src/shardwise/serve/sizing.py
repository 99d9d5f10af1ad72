"""Size a paged cache to the work and to the devices' free memory."""

import bisect
import math
from collections.abc import Mapping

from shardwise.base.errors import Error
from shardwise.compiler.compiler import Compiler
from shardwise.compiler.options import Options
from shardwise.control import passes, placing
from shardwise.control.controller import Controller
from shardwise.control.narrow import as_held
from shardwise.ir.graph import PAGED
from shardwise.kernels.paged import PAGE_SIZE
from shardwise.serve.paging import Contents
from shardwise.serve.programs import Cache, Programs
from shardwise.serve.scheduler import Limits, most_held, pages_for
from shardwise.sharding.shards import shards_on

ON_GPU, ON_CPU = Limits(rows=256, tokens=2048), Limits(rows=64, tokens=512)
# The shares of the free memory: that a cache may take without a closer look, and that it takes at least and at most.
SMALL_SHARE, LEAST_SHARE, LARGEST_SHARE = 0.2, 0.4, 0.85
STATES_SHARE = 0.15  # for recurrent states
BYTES_FOR_A_LOGIT = 48  # while tokens are chosen, at worst
LARGEST_ON_CPU = 2**31  # bytes, unless one request needs more. A host's memory has other users


def limits_for(options: Options) -> Limits:
    return ON_CPU if options.cluster.is_cpu else ON_GPU


def feeds(controller: Controller) -> bool:
    """A pipeline's first stage would have to wait for its last. It is given other requests instead."""
    return controller.executor.is_asynchronous and not (
        controller.has_workers and controller.compiler.depth > 1
    )


def replicas_of(compiler: Compiler) -> int:
    if mesh := compiler.mesh:
        return math.prod(axis.size for axis in mesh.axes if axis.role == "dp")
    return max((dict(choice).get("dp", 1) for choice in compiler.options.strategy.choices), default=1)


def pages_of(programs: Programs, tokens: int) -> dict[int, int]:
    """By window, the pages of one replica that hold this many tokens, and the page for padding."""
    limits = limits_for(programs.controller.options)
    most = {
        window: limits.rows * (window + 2 * PAGE_SIZE) + limits.tokens if window else tokens
        for window in programs.paged.contents.windows
    }
    return {window: 1 + pages_for(min(tokens, count)) for window, count in most.items()}


def longest_request(cache: Cache, limits: Limits) -> float:
    """A layer with a window serves any length, once it has pages for one request."""
    sizes = {window: (pages - 1) * PAGE_SIZE for window, pages in cache.pages.items()}
    return min(
        math.inf if window and size >= most_held(window, limits) else size for window, size in sizes.items()
    )


def open_cache(programs: Programs, wanted: int, longest: int) -> tuple[Cache, bool]:
    """A cache for `wanted` tokens in each replica, or for as many as fit. Also returns whether it is small."""
    controller, replicas = programs.controller, replicas_of(programs.controller.compiler)
    programs.discover(replicas)
    limits, layers = limits_for(controller.options), programs.paged.contents.layers

    def opened(tokens: int) -> Cache:
        with controller.working():
            placing.free_pages(controller)
        programs.plan(cache := Cache(replicas, rows, pages_of(programs, tokens), feeds(controller)))
        return cache if cache.feeds == feeds(controller) else opened(tokens)  # the plan has chosen a pipeline

    def size(tokens: int) -> int:
        pages = pages_of(programs, tokens)
        slots = sum(
            pages[layer.window] * layer.heads * layer.width * layer.dtype.itemsize for layer in layers
        )
        return replicas * PAGE_SIZE * slots

    if controller.options.cluster.is_cpu:
        wanted = max(min(longest, wanted), bisect.bisect(range(1, wanted + 1), LARGEST_ON_CPU, key=size))
    weights = () if controller.store.resident else as_held(programs.weights).values()
    missing, rooms = sum(weight.meta.nbytes for weight in weights), _rooms(controller, {})
    rows = _rows(programs, min(rooms.values()) * len(rooms) - missing * replicas, replicas)
    if not layers or size(wanted) <= SMALL_SHARE * (min(rooms.values()) - missing):
        return opened(wanted), True
    # Only the plan says how the weights and the cache are divided, so a cache of one page is planned first.
    probe = opened(PAGE_SIZE)
    assert probe.leader
    programs.prepare(probe.leader)
    executable = passes.compiled(controller, probe.leader)
    peaks = {index: device.peak_bytes for index, device in enumerate(executable.plan.in_mesh_order)}
    rooms, shares = _rooms(controller, peaks), dict.fromkeys(peaks, 0.0)
    for name in (f"{PAGED}{programs.attached.prefix}{index}" for index in range(len(layers))):
        value = executable.graph.state_inputs[name]
        for index, shard in shards_on(executable.plan.mesh, value.shape, executable.layouts[name]).items():
            shares[index] += math.prod(shard.shape) * value.dtype.itemsize / size(PAGE_SIZE)
    budget = min(
        cache_bytes(rooms[index], limits, programs.paged.contents) / share
        for index, share in shares.items()
        if share
    )
    if (tokens := bisect.bisect(range(1, wanted + 1), budget, key=size)) < PAGE_SIZE <= wanted:
        raise Error("the weights leave no memory for a key-value cache; add devices, or use a narrower dtype")
    return opened(tokens), size(tokens) <= budget * SMALL_SHARE / LARGEST_SHARE


def cache_bytes(room: float, limits: Limits, contents: Contents) -> float:
    """The part of a device's free bytes that a cache may take."""
    return max(
        LEAST_SHARE * room, LARGEST_SHARE * room - BYTES_FOR_A_LOGIT * limits.rows * contents.logits.heads
    )


def room_for(size: float, limits: Limits, contents: Contents) -> int:
    """The fewest free bytes of which a cache may take so many."""
    rooms = range(math.ceil(size / LEAST_SHARE) + 1)
    return bisect.bisect_left(rooms, size, key=lambda room: cache_bytes(room, limits, contents))


def _rows(programs: Programs, room: float, replicas: int) -> int:
    """The requests of one replica for whose recurrent states there is room. A step holds a few more copies of them."""
    controller, states = programs.controller, programs.paged.contents.states.values()
    size = replicas * sum(math.prod(shape) * dtype.itemsize for shape, dtype in states)
    room = min(STATES_SHARE * room, LARGEST_ON_CPU / 2 if controller.options.cluster.is_cpu else math.inf)
    count = int(max(1, min(limits_for(controller.options).rows, room / size if size else math.inf)))
    return 1 << count.bit_length() - 1


def _rooms(controller: Controller, peaks: Mapping[int, int]) -> dict[int, float]:
    """The bytes that each device can still take. One with a cap holds its `peaks` already."""
    devices = controller.options.cluster.devices
    free, order = controller.do(lambda: controller.executor.free_bytes()), controller.compiler.order
    by_number = {device.number: device for device in devices}
    rooms = {}
    for index, device in enumerate(map(by_number.__getitem__, order)):
        capped = device.memory - peaks.get(index, 0) if device.memory else math.inf
        rooms[index] = max(0, min(capped, (free[index] or math.inf) * device.share))
    return rooms
