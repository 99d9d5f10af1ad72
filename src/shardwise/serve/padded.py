"""The engine for padded batches, whose rows go in step, each with a contiguous cache."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.base import torch_compat
from shardwise.base.errors import Unsupported
from shardwise.capture.assertions import NeedsContents
from shardwise.capture.autocast import Autocast
from shardwise.capture.modules import has_only_library_code
from shardwise.capture.signature import CPU
from shardwise.control.models import Attached
from shardwise.hf import invariance
from shardwise.hf.lengths import context_length, rounded_up
from shardwise.ir.graph import INVARIANT
from shardwise.planner.search import TooLittleMemory
from shardwise.serve.cache import has_keys, is_recurrent
from shardwise.serve.decoding import Programs, step_by_step
from shardwise.serve.functions import NotRepeatable, refusing_failures
from shardwise.serve.request import Engine, Load, Request
from shardwise.serve.sampling import Sampler, State, deliver
from shardwise.serve.steps import MEDIA, decoder_kind, parameters_of, vocabulary_of

SHORTEST_PROMPT = 16
SMALLEST_CACHE = 256
# An answer that may end early starts with room for this many tokens. Each larger cache is compiled anew.
FIRST_ROOM = 512
MOST_ROWS, MOST_TOKENS = 16, 16384  # of a batch that the engine forms from several requests
# With these settings a token's place in its row counts, so padding on the left would change the answer.
_BY_PLACE = ("attention_chunk_size", "attn_temperature_tuning")


class PaddedBatch(NamedTuple):
    """The requests have the first rows, and get at `most` so many tokens.

    If they `may_end` earlier, the cache starts small. Unless it `may_step`, the batch is refused where the model's
    Python must run for each token.
    """

    requests: Sequence[Request]
    ids: Tensor
    mask: Tensor
    most: int
    may_end: bool = True
    media: Mapping[str, Tensor] = {}
    needs_logprobs: bool = True
    on_logits: Callable[[Tensor], None] | None = None
    may_step: bool = True
    device: torch.device | None = None  # on which the caller had the tokens


class PaddedEngine(Engine):
    """It runs the `given` batch, or forms batches of the requests that wait. A batch runs until its last row ends."""

    longest = math.inf

    def __init__(
        self,
        model: Any,
        attached: Attached,
        autocast: Autocast,
        tokens: int | None,
        given: PaddedBatch | None,
    ) -> None:
        self.model, self.attached, self.autocast = model, attached, autocast
        self.rows, self.tokens = 0 if given else MOST_ROWS, min(tokens or MOST_TOKENS, MOST_TOKENS)
        self.kind, self.context = decoder_kind(model), context_length(model.config)
        self.vocabulary, self.has_encoder = vocabulary_of(model), model.config.is_encoder_decoder
        config = model.config.get_text_config(decoder=True)
        counts_places = "position_ids" not in parameters_of(model) or any(
            getattr(config, name, 0) for name in _BY_PLACE
        )
        self.mixes_lengths = self.has_encoder or not counts_places
        self.waiting, self.running = deque[Request](), list(given.requests if given else ())
        if given is None:
            if is_recurrent(model.config):
                raise Unsupported("its recurrent state would need a program for each length of prompt")
            ids = torch.ones(2, 2, dtype=torch.int64, device=CPU)
            trial = PaddedBatch((), ids, ids.triu() if self.mixes_lengths else ids, 1, may_step=False)
            with refusing_failures("a fixed cache"):
                self._started(trial)
        self._steps = self._started(given) if given else iter(())

    @property
    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting))

    def add(self, request: Request) -> None:
        if request not in self.running:
            self.waiting.append(request)

    def step(self) -> None:
        if not self.running:
            self.waiting = deque(request for request in self.waiting if not request.finish_reason)
            if not self.waiting:
                return
            self.running = self._admitted()
            self._steps = self._started(self._batch_of(self.running))
        try:
            goes_on = next(self._steps, False)
        except TooLittleMemory:
            if min(self.rows, len(self.running)) < 2 or (self.has_encoder and self.running[0].made):
                raise
            self.rows, goes_on = rounded_up(len(self.running), 1) // 2, False
        self.running = [request for request in self.running if not request.finish_reason]
        if not goes_on:  # those that are left are read again, with less padding or fewer neighbours
            self.waiting.extendleft(reversed(self.running))
            self.running = []

    def _admitted(self) -> list[Request]:
        """The oldest request, and as many others that can share its batch as there is room for."""
        kind, taken, length = self._kind_of(self.waiting[0]), list[Request](), 0
        for request in self.waiting:
            longer = max(length, len(request.source) + len(request.tokens) + min(request.most, FIRST_ROOM))
            fits = len(taken) < self.rows and rounded_up(len(taken) + 1, 1) * longer <= self.tokens
            if not taken or (fits and self._kind_of(request) == kind):
                taken, length = [*taken, request], longer
        self.waiting = deque(request for request in self.waiting if request not in taken)
        return taken

    def _kind_of(self, request: Request) -> Hashable:
        """Exact sums are rounded by the count of their terms, which a neighbour's settings must not change."""
        own = request.settings
        terms = own.top_k, own.top_p < 1, request.most_biases(self.vocabulary)
        return self.mixes_lengths or len(request.tokens), self.attached.controller.is_rewritten and terms

    def _batch_of(self, requests: Sequence[Request]) -> PaddedBatch:
        """The last request fills it up to one of a few counts of rows."""
        rows = [request.source or request.tokens for request in requests]
        rows += rows[-1:] * (rounded_up(len(rows), 1) - len(rows))
        ids = torch.full((len(rows), max(map(len, rows))), -1, device=CPU)
        for line, row in zip(ids, rows, strict=True):
            line[slice(len(row)) if self.has_encoder else slice(-len(row), None)] = line.new_tensor(row)
        count = max(request.most - request.made for request in requests)
        if len(rows) > 1 and not self.has_encoder:
            count = min(count, min(self.tokens // len(rows), self.context or self.tokens) - ids.shape[1])
        return PaddedBatch(requests, ids.clamp(min=0), (ids >= 0).long(), count)

    def _started(self, batch: PaddedBatch) -> Iterator[bool]:
        """Record the steps. Each item of the result gives the requests a token."""
        model, attached, autocast = self.model, self.attached, self.autocast
        placed, (rows, width), config = dict(enumerate(batch.requests)), batch.ids.shape, model.config
        is_steered = any(request.is_restricted or request.grammar for request in batch.requests)
        sampling = partial(
            Sampler.of, placed, rows, self.vocabulary, attached.controller.is_exact, is_steered
        )

        def numbers(depth: int) -> list[State]:
            return _grouped({name: torch.from_numpy(own) for name, own in sampling()[1].items()}, rows, depth)

        # Filling would enter a recurrent state, and would fit neither what comes with the tokens nor a user's code.
        is_usual = has_only_library_code(model, torch_compat.forward_hooks)
        may_fill = is_usual and not (batch.media or is_recurrent(config))
        prompt = self._prompt(batch, self.context if may_fill else width)
        length, filled = (1, 1) if self.has_encoder else (width, prompt["ids"].shape[1])
        if (options := attached.controller.options).numerics == INVARIANT:
            invariance.check_length(config, length + batch.most - 1, not options.cluster.is_cpu)
        room = max([FIRST_ROOM, *(request.fewest for request in batch.requests)])
        grows = batch.may_end and has_keys(config) and room < batch.most  # a recurrent state does not
        first, last = length + (room if grows else batch.most), length + batch.most
        flags = not batch.mask.all(), is_steered, batch.needs_logprobs, batch.on_logits is not None
        sampler, sizes = sampling()[0], _capacities(max(SMALLEST_CACHE, filled), first, last)
        decoders = [self.kind(sampler, min(size, self.context or size), *flags) for size in sizes]
        media = {MEDIA + name: tensor for name, tensor in batch.media.items()}
        # Nothing else runs between the tokens, so the libraries' own Python would do the same for each of them.
        if attached.is_static or is_usual:
            depth = 1 if media else attached.controller.compiler.depth  # a row may have any count of images
            prompts = [part | media for part in _grouped(prompt, rows, depth)]
            with contextlib.suppress(NotRepeatable, NeedsContents):
                programs = Programs(
                    model, attached, autocast, decoders, prompts, partial(numbers, depth), length, batch.most
                )
                return _delivered(batch, programs.steps())
        if not batch.may_step:
            raise Unsupported("the model's Python must run for each token")
        given = decoders[-1], self._prompt(batch, width) | media, partial(numbers, 1), batch.most
        return _delivered(batch, step_by_step(model, attached, autocast, *given))

    def _prompt(self, batch: PaddedBatch, most: int | None) -> State:
        """It is filled up on the right to one of a few widths, but not beyond `most`."""
        rows, length = batch.ids.shape
        width = max(SHORTEST_PROMPT, rounded_up(length, 1 if length < 128 else 4))
        extra = 0, max(0, min(width, most or width) - length)
        prompt = {
            "ids": pad(batch.ids, extra),
            "mask": pad(batch.mask, extra),
            "length": batch.ids.new_tensor(length),
        }
        if self.has_encoder:
            starts = [request.tokens[0] for request in batch.requests]
            prompt["start"] = batch.ids.new_tensor(starts + [0] * (rows - len(starts)))[:, None]
        if batch.on_logits:
            prompt["ends"] = batch.ids.new_tensor(
                [own.settings.eos_token_id or [-1] for own in batch.requests]
            )
        return prompt


def _delivered(batch: PaddedBatch, steps: Iterator[list[Any]]) -> Iterator[bool]:
    """`steps` gives, for each token, the outputs of one group of rows after another."""
    placed, width = dict(enumerate(batch.requests)), 1 + batch.needs_logprobs + (batch.on_logits is not None)
    for outputs in steps:
        tokens, *others = ([*itertools.chain(*outputs[at::width])][: len(placed)] for at in range(width))
        if batch.on_logits:
            batch.on_logits(torch.tensor(others[-1], dtype=torch.float32, device=CPU))
        deliver(placed, tokens, others[0] if batch.needs_logprobs else [[math.nan]] * len(placed))
        yield True


def _capacities(smallest: int, first: int, last: int) -> Iterator[int]:
    """The sizes of the cache, in tokens. It starts with room for `first`, and doubles until it has room for `last`."""
    capacity = max(smallest, rounded_up(first, 2))
    while capacity < last:
        yield capacity
        capacity = min(2 * capacity, rounded_up(last, 2))
    yield capacity


def _grouped(tensors: State, count: int, depth: int) -> list[State]:
    """A group of rows for each step of the pipeline, so that all have work. The last row fills up the last group."""
    size = math.ceil(count / depth)
    groups = torch.arange(math.ceil(count / size) * size, device=CPU).clamp(max=count - 1).split(size)
    return [{name: own[rows] if own.ndim else own for name, own in tensors.items()} for rows in groups]
