"""Drive the engine for the orders that another thread brings. Under `torchrun`, rank 0 passes them to the others."""

import itertools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwise.base.errors import DeviceLost, Error, describe
from shardwise.control.models import Attached
from shardwise.serve.engine import open_engine, room_for_conversations, run_to_end
from shardwise.serve.prompts import Requests
from shardwise.serve.request import Engine, Load, Request
from shardwise.serve.transformers_loop import SerialEngine
from shardwise.tools.server.grammar import Grammars
from shardwise.tools.server.protocol import Refusal

SECONDS_BETWEEN_CHECKS = 1.0  # of idle workers


@dataclass
class Order:
    """What a client wants of the engine, as JSON values. `most` is None to go on until the context is full."""

    prompts: Sequence[Sequence[int]]
    seeds: Sequence[int]
    copies: int
    most: int | None
    settings: dict[str, Any]
    alternatives: int
    schema: dict[str, Any] | None
    salt: str


@dataclass(eq=False)
class Job:
    """An order with its requests, the copies of each prompt together. `failure` ends them all."""

    order: Order
    requests: list[Request]
    number: int = field(default_factory=itertools.count().__next__)
    failure: Refusal | None = None


class Service:
    """`on_progress` is called in the engine's thread, whenever some job has new tokens or has failed."""

    def __init__(
        self, model: Any, attached: Attached, tokenizer: Any, cache_tokens: int | None, most_queued: int
    ) -> None:
        self.model, self.attached, self.coordinator = model, attached, attached.controller.coordinator
        self.requests = Requests.for_conversations(model, tokenizer)
        self.grammars = Grammars(tokenizer, self.requests.vocabulary, self.requests.settings["eos_token_id"])
        self.cache_tokens, self.most_queued = cache_tokens, most_queued
        self.on_progress: Callable[[], None] = lambda: None
        self.load, self.longest, self.fault, self.is_stopping = Load(0, 0), 0, "", False
        self._given_up = weakref.WeakSet[Request]()
        self._inbox = queue.SimpleQueue[Any]()
        self._jobs, self._lock = dict[int, Job](), threading.Lock()

    def job_for(self, order: Order) -> Job:
        requests = list[Request]()
        for prompt, seed in zip(order.prompts, order.seeds, strict=True):
            room = self.longest - (1 if self.requests.has_encoder else len(prompt))
            if len(prompt) >= self.longest or (order.most or 0) > room:
                raise Refusal(
                    400,
                    f"the prompt has {len(prompt)} tokens and the answer may take {order.most or 1}, "
                    f"but the context holds {self.longest}; shorten them",
                    "context_length_exceeded",
                )
            settings = order.settings | {"max_new_tokens": order.most or room, "seed": seed}
            requests += (self.requests.make(prompt, settings, row)[0] for row in range(order.copies))
        grammars = [] if order.schema is None else self.grammars.of(order.schema, len(requests))
        for request, grammar in itertools.zip_longest(requests, grammars):
            request.grammar, request.alternatives, request.salt = grammar, order.alternatives, order.salt
        return Job(order, requests)

    def check_room(self, count: int) -> None:
        if self.fault:
            raise Refusal(503, self.fault)
        if count > self.most_queued:
            raise Refusal(
                400, f"this asks for {count} answers, and the server takes {self.most_queued} at once"
            )
        if count + sum(len(job.requests) for job in list(self._jobs.values())) > self.most_queued:
            raise Refusal(429, "the server's queue is full; try again later", "rate_limit_exceeded")

    def submit(self, job: Job) -> None:
        with self._lock:
            self.check_room(len(job.requests))
            self._jobs[job.number] = job
            self._inbox.put(job)

    def cancel(self, job: Job, index: int) -> None:
        """The ranks must see it in the same step."""
        if self.coordinator.size == 1:
            job.requests[index].cancel()
        elif not job.requests[index].finish_reason:
            self._given_up.add(job.requests[index])
            self._inbox.put((job.number, index))

    def forget(self, job: Job) -> None:
        for index in range(len(job.requests)):
            self.cancel(job, index)
        self._jobs.pop(job.number, None)

    def stop(self) -> None:
        self.is_stopping = True
        self._inbox.put(None)

    def run(self, on_ready: Callable[[], None]) -> None:
        """Until `stop`. A step that fails ends the jobs under way. If the devices are lost, so are all later ones."""
        room = room_for_conversations(self.attached, self.requests.context, self.cache_tokens)
        while not self.is_stopping:
            is_ready = False
            try:
                with open_engine(self.model, self.attached, *room) as engine:
                    self._warm_up(engine)
                    on_ready()
                    is_ready, on_ready = True, lambda: None
                    return self._serve(engine)
            except Exception as error:
                cause = str(error) if isinstance(error, Error) else describe(error)
                is_lost = isinstance(error, DeviceLost) or not is_ready
                self._fail(cause, is_lost)
                if is_lost:
                    raise
                print(f"a step failed: {cause}", file=sys.stderr, flush=True)

    def _warm_up(self, engine: Engine) -> None:
        """So that the first clients wait for no plan."""
        self.longest = self.requests.longest(engine)
        for settings in ({}, {"do_sample": True, "seed": 0}):
            run_to_end(
                engine,
                self.requests.make(
                    [0, 0][: self.longest - 1], {"max_new_tokens": min(2, self.longest - 2), **settings}
                ),
            )
        self.load = engine.load

    def _serve(self, engine: Engine) -> None:
        controller, running, checked = self.attached.controller, dict[int, Job](), time.monotonic()

        def news(is_idle: bool) -> dict[str, Any]:
            items = self._received(SECONDS_BETWEEN_CHECKS if is_idle else 0)
            jobs = {item.number: item for item in items if isinstance(item, Job) and not item.failure}
            running.update(jobs)
            return {
                "orders": [
                    (number, self.coordinator.size > 1 and asdict(job.order)) for number, job in jobs.items()
                ],
                "cancelled": [item for item in items if isinstance(item, tuple)],
                "checks": is_idle and time.monotonic() - checked >= SECONDS_BETWEEN_CHECKS,
                "stops": self.is_stopping,
            }

        def between_tokens(request: Request) -> None:
            """For an engine whose step is a whole answer."""
            controller.await_ranks()
            if self.coordinator.gather("has a token", request in self._given_up)[0]:
                request.cancel()
            self.load = engine.load._replace(waiting=engine.load.waiting + self._inbox.qsize())
            self.on_progress()

        while True:
            controller.await_ranks()
            is_idle = not (self.load.running or self.load.waiting)
            if (found := self.coordinator.first("takes requests", lambda idle=is_idle: news(idle)))["stops"]:  # type: ignore[misc]
                return
            for number, order in found["orders"]:
                running[number] = running.get(number) or self.job_for(Order(**order))
                for request in running[number].requests:
                    request.listener = between_tokens if isinstance(engine, SerialEngine) else None
                    engine.add(request)
            for number, index in found["cancelled"]:
                if number in running:
                    running[number].requests[index].cancel()
            if found["checks"]:
                controller.do(lambda: controller.executor.free_bytes())
                checked = time.monotonic()
            engine.step()
            self.load = engine.load
            self.on_progress()
            for number in [
                number for number, job in running.items() if all(own.finish_reason for own in job.requests)
            ]:
                del running[number]

    def _received(self, seconds: float) -> list[Any]:
        items = []
        try:
            items.append(self._inbox.get(bool(seconds), seconds or None))
            while True:
                items.append(self._inbox.get_nowait())
        except queue.Empty:
            return items

    def _fail(self, cause: str, is_lost: bool) -> None:
        with self._lock:
            self.fault, self.load = (
                f"the model cannot run: {cause}" if is_lost else "",
                self.load._replace(running=0, waiting=0),
            )
            for job in list(self._jobs.values()):
                job.failure = Refusal(503, self.fault) if is_lost else Refusal(500, f"a step failed: {cause}")
        self.on_progress()
