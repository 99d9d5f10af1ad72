"""The engine with a paged cache and continuous batching."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.base.errors import Error
from shardwise.capture.autocast import Autocast
from shardwise.control import placing
from shardwise.control.models import Attached
from shardwise.hf.lengths import rounded_up
from shardwise.ir.graph import REPEATABLE
from shardwise.kernels.paged import PAGE_SIZE
from shardwise.runtime.executor import Launched
from shardwise.serve import sizing
from shardwise.serve.batch import batch_of
from shardwise.serve.programs import Cache, Programs
from shardwise.serve.request import Engine, Load, Request
from shardwise.serve.sampling import deliver
from shardwise.serve.scheduler import Replica, Scheduler

FEWEST_CACHED = 2048  # tokens. A larger cache needs other programs, so small jobs share one size


class _Kept(NamedTuple):
    """What stays of a model's engine between calls."""

    cache: Cache
    replicas: Sequence[Replica]
    asked: int


_KEPT = weakref.WeakKeyDictionary[Attached, _Kept]()


class PagedEngine(Engine):
    """The devices get each step before the last one's tokens are back, unless a request's settings need those.

    A pipeline has a step under way for each stage, each with its share of the requests.
    """

    def __init__(self, programs: Programs, replicas: Sequence[Replica]) -> None:
        controller, self.feeds = programs.controller, programs.cache.feeds
        groups = controller.compiler.depth if controller.has_workers else 1
        self.programs, self.scheduler, self.ahead = (
            programs,
            Scheduler(replicas, groups),
            max(self.feeds, groups - 1),
        )
        self.longest = sizing.longest_request(programs.cache, replicas[0].limits)
        self._under_way = deque[tuple[dict[int, Request], Launched]]()
        self._rows: dict[Request, int] = {}  # in the latest step

    @property
    def load(self) -> Load:
        scheduler = self.scheduler
        pools = [pool for replica in scheduler.replicas for pool in replica.pools]
        pages, free = sum(pool.size for pool in pools), sum(len(pool.free) for pool in pools)
        return Load(scheduler.running, len(scheduler.waiting), pages, free, scheduler.preemptions)

    def add(self, request: Request) -> None:
        if request.start >= self.longest:
            raise Error(
                f"the prompt has {request.start} tokens, and the cache holds {self.longest}; shorten it, or add devices"
            )
        request.most = int(min(request.most, self.longest - request.start))
        self.scheduler.waiting.append(request)

    def step(self) -> None:
        scheduled, start, sampled = self.scheduler.schedule(), None, dict[int, Request]()
        if any(scheduled):
            batch = batch_of(self.scheduler.replicas, scheduled, self._rows)
            start, sampled = self.programs.launcher(batch), batch.sampled
            self._rows = {request: place % batch.shape.rows for place, request in sampled.items()}
        for request in sampled.values():
            request.under_way += 1
        is_awaited = self.feeds and any(
            request.reads_history or request.grammar for request in sampled.values()
        )
        ahead = len(self._under_way) - 1 if start is None else 0 if is_awaited else self.ahead

        def work() -> list[tuple[dict[int, Request], list[Tensor]]]:
            self._under_way += [(sampled, start())] if start else []
            due = [self._under_way.popleft() for _ in range(len(self._under_way) - max(0, ahead))]
            return [(placed, wait()) for placed, wait in due]

        for placed, (tokens, logprobs) in (
            self.programs.controller.do_safely(work) if start or self._under_way else ()
        ):
            for request in placed.values():
                request.under_way -= 1
            deliver(placed, tokens.tolist(), logprobs.tolist())


@contextlib.contextmanager
def open_paged(
    model: Any, attached: Attached, autocast: Autocast, lengths: Sequence[int], most: int | None
) -> Iterator[PagedEngine]:
    """A small cache stays for the next call, until another pass needs the devices."""
    controller, programs = attached.controller, Programs(model, attached, autocast)
    kept, is_small = _with_cache(programs, _KEPT.pop(attached, None), lengths, most)
    engine = PagedEngine(programs, kept.replicas)
    try:
        yield engine
    finally:
        if not is_small and controller.is_open and controller.executor.is_intact:
            with controller.working():
                placing.free_pages(controller)
    if not engine.load.running:
        _KEPT[attached] = kept


def _with_cache(
    programs: Programs, kept: _Kept | None, lengths: Sequence[int], most: int | None
) -> tuple[_Kept, bool]:
    """Also returns whether the cache is small."""
    controller = programs.controller
    limits, count = sizing.limits_for(controller.options), sizing.replicas_of(controller.compiler)
    longest = sorted((length + PAGE_SIZE for length in lengths), reverse=True)[: limits.rows * count]
    wanted = most or rounded_up(max(FEWEST_CACHED, longest[0], sum(longest) // count), 2)
    is_small = True
    if not (kept and _suits(programs, kept, wanted, most) and programs.resumes(kept.cache)):
        cache, is_small = sizing.open_cache(programs, wanted, longest[0])
        kept = _Kept(cache, (), wanted if is_small else 0)
    cache, weights = kept.cache, list(programs.weights.values())
    is_filled = (
        kept.replicas
        and controller.options.numerics != REPEATABLE  # what is reused changes the rounding
        and cache.leader in controller.programs.functions
        and [known() for known in cache.weights] == weights
    )
    cache.weights = list(map(weakref.ref, weights))
    if not all(controller.coordinator.gather("looks at its cache", bool(is_filled))):
        kept = kept._replace(
            replicas=[
                Replica(cache.pages, limits._replace(rows=cache.rows, chunk=cache.chunk))
                for _ in range(count)
            ]
        )
    assert cache.leader
    programs.prepare(cache.leader)
    return kept, is_small


def _suits(programs: Programs, kept: _Kept, wanted: int, most: int | None) -> bool:
    cache, controller = kept.cache, programs.controller
    has_room = kept.asked == most if most else kept.asked >= wanted
    is_current = cache.leader and cache.leader.compiler is controller.compiler
    return bool(has_room and is_current)
