"""One prompt on its way to its result, and what an engine offers for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from shardwise.serve.restrictions import Restrictions
from shardwise.serve.settings import Settings
from shardwise.serve.text import TextStream

Bits = np.ndarray[Any, np.dtype[np.uint8]]  # one for each token, the lowest bit first


@dataclass(frozen=True)
class Completion:
    """The new tokens, with the one that ended them. `logprobs` are the model's own, before any sampling setting."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class Grammar(Protocol):
    def allowed(self) -> Bits:
        """The tokens that may come next."""

    def advance(self, token: int) -> bool:
        """Returns whether the text is complete."""


class Request:
    """`tokens` are the decoder's so far, of which the first `start` were given. An encoder reads `source`.

    Its noise is that of row number `row` in a batch with its seed. `listener` is called after each new token.
    """

    def __init__(
        self, prompt: Sequence[int], settings: Settings, restrictions: Restrictions, most: int, row: int = 0
    ) -> None:
        self.prompt, self.tokens, self.start, self.source = prompt, list(prompt), len(prompt), list[int]()
        self.settings, self.restrictions, self.row = settings, restrictions, row
        self.most, self.fewest = most, settings.fewest_new_tokens(len(prompt))
        self.text: TextStream | None = None
        self.grammar: Grammar | None = None
        self.listener: Callable[[Request], None] | None = None
        self.alternatives = 0  # how many of the likeliest tokens to note in `likeliest`
        self.logprobs, self.likeliest = list[float](), list[list[tuple[int, float]]]()
        self.finish_reason: Any = None
        self.reused = 0  # the prompt's tokens that were in the cache
        self.salt = ""  # it shares pages only with requests that have the same
        self.under_way = 0  # the tokens that the devices are making
        self.is_restricted = restrictions.affect_scores
        self.cutoffs = restrictions.cutoffs if settings.do_sample else ()
        self.reads_history = restrictions.read_history or settings.repetition_penalty != 1
        self._counts = Counter[int]()
        self._seen: Bits | None = None

    @property
    def made(self) -> int:
        """With those under way."""
        return len(self.tokens) - self.start + self.under_way

    @property
    def completion(self) -> Completion:
        return Completion(self.tokens[self.start :], self.logprobs, self.finish_reason)

    def append(self, token: int, logprob: float, likeliest: Iterable[tuple[int, float]] = ()) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.alternatives:
            self.likeliest.append(list(likeliest)[: self.alternatives])
        if self.reads_history:
            self._counts[token] += 1
            if self._seen is not None:
                self._seen[token >> 3] |= 1 << (token & 7)
        has_ended = token in self.settings.eos_token_id
        if self.text and not has_ended:
            self.text.put(token)
            has_ended = self.text.has_stopped
        if has_ended or (self.grammar and self.grammar.advance(token)):
            self.finish_reason = self.finish_reason or "stop"
        elif len(self.logprobs) >= self.most:
            self.finish_reason = self.finish_reason or "length"
        if self.listener:
            self.listener(self)

    def cancel(self) -> None:
        """Any thread may call this. The engine frees the pages at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def biases(self) -> list[tuple[int, float]]:
        return self.restrictions.biases(self.tokens, self._counts) if self.is_restricted else []

    def most_biases(self, vocabulary: int) -> int:
        rules = self.restrictions
        counted = min(self.most, vocabulary) if rules.frequency_penalty or rules.presence_penalty else 0
        return len(rules.logit_bias) + len(rules.sequence_bias) + counted

    def seen(self, vocabulary: int) -> Bits:
        if self._seen is None:
            self._seen = _bits(self.tokens, vocabulary)
        return self._seen

    def allowed(self, vocabulary: int) -> Bits | None:
        """None if every token is."""
        rules, ends, made = self.restrictions, self.settings.eos_token_id, self.made
        if not (self.is_restricted or self.grammar or (ends and made < self.fewest)):
            return None
        if forced := rules.forced(self.start + made, made == self.most - 1):
            return _bits(forced if self.settings.do_sample else [min(forced)], vocabulary)
        is_first = made == (self.start == 1 and rules.forced_bos_token_id is not None)  # of the free tokens
        banned = [
            *rules.banned(self.tokens, self.source or self.prompt, is_first, ends),
            *(ends if made < self.fewest else ()),
        ]
        allowed = ~_bits(banned, vocabulary) if banned else None
        if self.grammar:
            return self.grammar.allowed() if allowed is None else self.grammar.allowed() & allowed
        return allowed


class Load(NamedTuple):
    running: int
    waiting: int
    pages: int = 0
    free_pages: int = 0
    preemptions: int = 0


class Engine(Protocol):
    longest: float  # the most tokens of one request, with its prompt

    @property
    def load(self) -> Load:
        """It has work while any request is running or waiting."""

    def add(self, request: Request) -> None:
        """Its prompt must be shorter than `longest`, which also ends it."""

    def step(self) -> None:
        """Go on with the requests, which get their tokens through `append`."""


def _bits(tokens: Sequence[int], vocabulary: int) -> Bits:
    """Tokens that the model lacks are left out."""
    bits, known = (
        np.zeros(-(-vocabulary // 8), np.uint8),
        np.array([t for t in tokens if 0 <= t < vocabulary], int),
    )
    np.bitwise_or.at(bits, known >> 3, (1 << (known & 7)).astype(np.uint8))
    return bits
