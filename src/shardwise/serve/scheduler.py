"""Continuous batching: choose each step's tokens, and give them pages.

Requests are served in the order of their arrival. A long prompt is read in chunks beside the others' decoding. When
the pages run out, the youngest request loses its own, and is read again later.
"""

import hashlib
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwise.kernels.paged import PAGE_SIZE
from shardwise.serve.pages import PagePool
from shardwise.serve.request import Request


class Limits(NamedTuple):
    """The most requests and tokens of one replica in a step. The tokens do not count each request's last.

    With a `chunk`, the model is recurrent. A step then takes either that many tokens of each request, or one.
    """

    rows: int
    tokens: int
    chunk: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def most_held(window: int, limits: Limits) -> int:
    """The tokens for which one request may hold pages in a layer that has a window."""
    return window + limits.tokens + 2 * PAGE_SIZE


@dataclass(eq=False)
class Running:
    """A request that has a `row` in its replica's page table. Its `count` tokens after `computed` are in this step.

    It has pages up to number `held`, and in each pool from `firsts` on. The first `hashes` are those of its full pages.
    """

    request: Request
    row: int
    firsts: list[int]
    hashes: list[bytes]
    computed: int = 0
    held: int = 0
    count: int = 0
    noted: int = 0  # the pages whose hashes the pools have

    @property
    def remaining(self) -> int:
        return len(self.request.tokens) + self.request.under_way - self.computed


class Replica:
    """One copy of the model, with pages of its own. `pages` has the size of each window's pool."""

    def __init__(self, pages: Mapping[int, int], limits: Limits) -> None:
        self.windows, self.pools, self.limits = list(pages), list(map(PagePool, pages.values())), limits
        self.table = np.zeros((len(pages), limits.rows, 1), np.int32)
        self.running: list[Running] = []  # the oldest first
        self._free_rows, self._takes_chunks = list(range(limits.rows)), False

    def continued(self, groups: int, takes_chunks: bool) -> tuple[int, list[Request]]:
        """Give the running requests their tokens for a step. Returns the tokens left, and the preempted requests.

        With several `groups`, a step takes its share of them, and none whose latest token is still under way.
        """
        self._takes_chunks = takes_chunks
        budget, preempted, quota = self.limits.tokens, [], -(-len(self.running) // groups)
        for running in [running for running in self.running if running.request.finish_reason]:
            self._remove(running)
        for running in self.running:
            running.computed, running.count = running.computed + running.count, 0
            if running.computed // PAGE_SIZE > running.noted or self.windows != [0]:
                self._tidy(running)
        for running in self.running:
            request = running.request
            if not quota or request.made >= request.most or (groups > 1 and request.under_way):
                continue
            count = self._count(running, budget)
            quota -= count > 0
            while not (fits := self._grow(running, count)):
                preempted.append((youngest := self.running[-1]).request)
                self._remove(youngest)
                if youngest is running:
                    break
            if fits:
                running.count, budget = count, budget - max(0, count - 1)
        return budget, preempted

    def admit(self, request: Request, hashes: list[bytes], budget: int) -> int | None:
        """Returns the tokens left, or None if the request must wait."""
        if not self._free_rows:
            return None
        length, shared = len(request.tokens), self.shared_pages(request, hashes)
        firsts = [_first_page(window, shared * PAGE_SIZE) for window in self.windows]
        for window, pool, first in zip(self.windows, self.pools, firsts, strict=True):
            new = min(
                pages_for(length) - shared, pages_for(most_held(window, self.limits)) if window else length
            )
            revived = sum(pool.known[digest] in pool.free for digest in hashes[first:shared])
            if len(pool.free) < min(new + revived, pool.size):
                return None
        running = Running(
            request, self._free_rows.pop(), firsts, hashes, shared * PAGE_SIZE, shared, noted=shared
        )
        self._widen(shared)
        for table, pool, first in zip(self.table, self.pools, firsts, strict=True):
            table[running.row, first:shared] = list(map(pool.share, hashes[first:shared]))
        self.running.append(running)
        running.count = self._count(running, budget)
        self._grow(running, running.count)
        # All of a step's writes come before its reads, so another prompt of this step may share these pages.
        self._note(running, running.computed + running.count)
        request.reused = running.computed if length == request.start else request.reused
        return budget - max(0, running.count - 1)

    def _count(self, running: Running, budget: int) -> int:
        if not (chunk := self.limits.chunk):
            return min(running.remaining, budget + 1)
        if not self._takes_chunks:
            return int(running.remaining < chunk or chunk == 1)
        return (
            chunk if running.remaining >= chunk and (budget >= chunk or budget == self.limits.tokens) else 0
        )

    def shared_pages(self, request: Request, hashes: Sequence[bytes]) -> int:
        """The length of the longest prefix that need not be computed. The last token always is, for its logits."""
        if self.limits.chunk:  # the recurrent states of a prefix are not kept
            return 0
        found, streaks = 0, [0] * len(self.pools)
        for count, digest in enumerate(hashes[: (len(request.tokens) - 1) // PAGE_SIZE], 1):
            streaks = [
                (streak + 1) * (digest in pool.known)
                for streak, pool in zip(streaks, self.pools, strict=True)
            ]
            pairs = zip(streaks, self.windows, strict=True)
            if all(count - streak <= _first_page(window, count * PAGE_SIZE) for streak, window in pairs):
                found = count
            elif 0 in self.windows and not streaks[self.windows.index(0)]:
                break
        return found

    def _grow(self, running: Running, count: int) -> bool:
        if (new := pages_for(running.computed + count) - running.held) <= 0:
            return True
        if any(len(pool.free) < new for pool in self.pools):
            return False
        self._widen(running.held + new)
        for table, pool in zip(self.table, self.pools, strict=True):
            table[running.row, running.held : running.held + new] = [pool.take() for _ in range(new)]
        running.held += new
        return True

    def _widen(self, pages: int) -> None:
        if pages > self.table.shape[2]:
            self.table = np.pad(self.table, ((0, 0), (0, 0), (0, pages)))

    def _note(self, running: Running, computed: int) -> None:
        full = min(computed, len(running.request.tokens)) // PAGE_SIZE
        extend_hashes(running.hashes, running.request)
        for table, pool, first in zip(self.table, self.pools, running.firsts, strict=True):
            for at in range(max(first, running.noted), full):
                pool.note(int(table[running.row, at]), running.hashes[at])
        running.noted = max(running.noted, full)

    def _tidy(self, running: Running) -> None:
        """Make its full pages known, and free those that have left their window."""
        if running.computed // PAGE_SIZE > running.noted:
            self._note(running, running.computed)
        for at, window in enumerate(self.windows):
            if (first := _first_page(window, running.computed)) > running.firsts[at]:
                for page in self.table[at, running.row, running.firsts[at] : first].tolist():
                    self.pools[at].release(page)
                running.firsts[at] = first

    def _remove(self, running: Running) -> None:
        """The last pages are freed first, and so reused first, since more prompts share the earlier ones."""
        self._note(running, running.computed + running.count)
        for table, pool, first in zip(self.table, self.pools, running.firsts, strict=True):
            for page in reversed(table[running.row, first : running.held].tolist()):
                pool.release(page)
        self.running.remove(running)
        self._free_rows.append(running.row)


def _first_page(window: int, position: int) -> int:
    """The first that the token at this position attends to."""
    return max(0, position - window + 1) // PAGE_SIZE if window else 0


def extend_hashes(hashes: list[bytes], request: Request) -> list[bytes]:
    tokens, salt = request.tokens, request.salt.encode()
    for start in range(len(hashes) * PAGE_SIZE, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        page = array("q", tokens[start : start + PAGE_SIZE]).tobytes()
        hashes.append(hashlib.blake2b((hashes[-1] if hashes else salt) + page, digest_size=20).digest())
    return hashes


@dataclass
class Scheduler:
    replicas: Sequence[Replica]
    groups: int = 1
    waiting: deque[Request] = field(default_factory=deque)
    preemptions: int = 0
    _takes_chunks: bool = False
    _hashes: tuple[Request, list[bytes]] | None = None  # of the first that waits

    @property
    def running(self) -> int:
        return sum(len(replica.running) for replica in self.replicas)

    def schedule(self) -> list[list[Running]]:
        """For each replica, the requests that have tokens in the next step. Chunks and single tokens take turns."""
        for _ in range(2 if (has_chunks := self.replicas[0].limits.chunk > 1) else 1):
            self._takes_chunks = has_chunks and not self._takes_chunks
            if any(scheduled := self._scheduled()):
                break
        return scheduled

    def _scheduled(self) -> list[list[Running]]:
        budgets = {}
        for replica in self.replicas:
            budget, preempted = replica.continued(self.groups, self._takes_chunks)
            self.waiting.extendleft(preempted)
            self.preemptions += len(preempted)
            if not preempted:
                budgets[replica] = budget
        while self.waiting and (budgets := {replica: left for replica, left in budgets.items() if left}):
            if (request := self.waiting[0]).finish_reason:
                self.waiting.popleft()
                continue
            if request.under_way:
                break
            if not (self._hashes and self._hashes[0] is request):
                self._hashes = request, []
            hashes = extend_hashes(self._hashes[1], request)
            replica = self._best(list(budgets), request, hashes)
            left = replica.admit(request, hashes, budgets[replica])
            budgets[replica] = left or 0
            if left is not None:
                self.waiting.popleft()
                self._hashes = None
        return [[running for running in replica.running if running.count] for replica in self.replicas]

    def _best(self, replicas: Sequence[Replica], request: Request, hashes: Sequence[bytes]) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        return min(
            replicas, key=lambda replica: (len(replica.running), -replica.shared_pages(request, hashes))
        )
