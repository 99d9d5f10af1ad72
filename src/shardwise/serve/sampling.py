"""Choose the next token of requests that each have their own settings.

The host writes the settings as arrays with a row for each request, so changing a number compiles nothing. The methods
that take tensors are captured, and run on the devices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.hf.lengths import rounded_up
from shardwise.kernels.hashing import uniform
from shardwise.serve.request import Request
from shardwise.serve.restrictions import CUTOFFS

Arrays = dict[str, np.ndarray[Any, Any]]
State = dict[str, Tensor]
MOST_ALTERNATIVES, FEWEST_BIASES, FEWEST_CANDIDATES = 20, 64, 64
_MADE, _FEWEST, _COUNTS = 3, 5, 6  # two columns of the array `counts`, and its width
_NO_TOP_P = 2.0  # a sum of chances may round to above 1
_LEAST_LOGPROB = -1e3  # its chance is zero, and its product with that is a number


@dataclass(frozen=True)
class Sampler:
    """Which ops the graph has. No row's token depends on that, since each op leaves a row without its setting alone."""

    samples: bool
    candidates: int  # at least each `top_k`, or 0 if no row has `top_k` or `top_p`
    has_top_p: bool
    has_min_p: bool
    cutoffs: tuple[bool, ...]  # for each of `CUTOFFS`, whether any row has it. Empty if no row has any
    penalizes: bool
    biases: bool
    masks: bool
    lists_alternatives: bool

    @classmethod
    def of(
        cls,
        placed: Mapping[int, Request],
        count: int,
        vocabulary: int,
        is_exact: bool = False,
        is_steady: bool = False,
    ) -> tuple["Sampler", Arrays]:
        """The requests lie at these places among `count` rows. Also returns the arguments of `choose`.

        If it `is_steady`, it has all that their restrictions may ever need, so one program serves all their steps.
        """
        places, requests = list(placed), list(placed.values())
        settings = [request.settings for request in requests]
        drawing = [own for own in settings if own.do_sample]
        top_k = max((own.top_k or vocabulary for own in drawing if own.top_k or own.top_p < 1), default=0)
        if top_k and not is_exact:  # exact numerics round a sum by the count of its terms
            top_k = max(FEWEST_CANDIDATES, 1 << (top_k - 1).bit_length())
        unfinished = [(place, request) for place, request in placed.items() if not request.finish_reason]
        biases = {place: own for place, request in unfinished if (own := request.biases())}
        masks = {
            place: bits for place, request in unfinished if (bits := request.allowed(vocabulary)) is not None
        }
        widths = [own.most_biases(vocabulary) for own in requests] if is_steady else map(len, biases.values())
        width = max(widths, default=0)
        cutoffs = {place: own.cutoffs for place, own in placed.items() if any(own.cutoffs)}
        sampler = cls(
            bool(drawing),
            min(vocabulary, top_k),
            any(own.top_p < 1 for own in drawing),
            any(own.min_p > 0 for own in drawing),
            tuple(map(any, zip(*cutoffs.values(), strict=True))),
            any(own.repetition_penalty != 1 for own in settings),
            width > 0,
            is_steady or bool(masks),
            any(request.alternatives for request in requests),
        )
        arrays: Arrays = {
            "fractions": np.ones((count, 4), np.float32),
            "counts": np.zeros((count, _COUNTS), np.int64),
        }
        if drawing or sampler.penalizes or masks:
            arrays["fractions"][places] = [
                (
                    own.temperature,
                    own.top_p if own.top_p < 1 else _NO_TOP_P,
                    own.min_p,
                    own.repetition_penalty,
                )
                for own in settings
            ]
            arrays["counts"][places] = [
                (
                    own.do_sample,
                    own.seed,
                    request.row,
                    request.made,
                    own.top_k or vocabulary * (own.top_p < 1),
                    request.fewest,
                )
                for request, own in zip(requests, settings, strict=True)
            ]
        if cutoffs:
            arrays["cutoffs"] = np.zeros((count, len(CUTOFFS)), np.float32)
            arrays["cutoffs"][list(cutoffs)] = list(cutoffs.values())
        if sampler.biases:
            shape = count, rounded_up(max(FEWEST_BIASES, width), 1)
            arrays["biased"], arrays["biases"] = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
            for place, own in biases.items():
                arrays["biased"][place, : len(own)], arrays["biases"][place, : len(own)] = zip(
                    *own, strict=True
                )
        if sampler.penalizes:
            arrays["seen"] = np.zeros((count, -(-vocabulary // 8)), np.uint8)
            for place, request in placed.items():
                if request.settings.repetition_penalty != 1:
                    arrays["seen"][place] = request.seen(vocabulary)
        if sampler.masks:
            arrays["allowed"] = np.full((count, -(-vocabulary // 8)), 255, np.uint8)
            for place, bits in masks.items():
                arrays["allowed"][place] = bits
        return sampler, arrays

    def choose(self, logits: Tensor, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each row of the logits: its token and then its likeliest ones, and their log-probabilities."""
        own, scores = unpacked(given, logits.shape[1]), (raw := logits.float())
        if self.biases:
            scores = scores.scatter_add(1, own["biased"], own["biases"])
        if self.penalizes:
            penalty = own["fractions"][:, 3:4]
            scores = torch.where(
                own["seen"], torch.where(scores < 0, scores * penalty, scores / penalty), scores
            )
        if self.masks:  # a forced token counts even if its score is minus infinity
            scores = torch.where(own["allowed"], scores.clamp(min=-1e30), -torch.inf)
        tokens = (self._with_noise(scores, own) if self.samples else scores).argmax(1, keepdim=True)
        if self.lists_alternatives:
            tokens = torch.cat([tokens, raw.topk(min(MOST_ALTERNATIVES, raw.shape[1])).indices], 1)
        highest = raw.amax(1, keepdim=True)
        return tokens, raw.gather(1, tokens) - highest - (raw - highest).exp().sum(1, keepdim=True).log()

    def _with_noise(self, scores: Tensor, own: State) -> Tensor:
        """The largest score after adding Gumbel noise is a draw from the softmax."""
        temperature, top_p, min_p = (own["fractions"][:, at : at + 1] for at in range(3))
        samples, seed, rows, made, top_k = (own["counts"][:, at : at + 1] for at in range(_FEWEST))
        drawn = (scores - scores.amax(1, keepdim=True)) / temperature
        if self.candidates:
            drawn = torch.where(top_k > 0, self._truncated(drawn, top_k, top_p), drawn)
        if self.has_min_p:
            drawn = drawn.masked_fill(drawn.exp() < min_p, -torch.inf)
        for at, unlikely in enumerate((_untypical, _below_epsilon, _below_eta) if self.cutoffs else ()):
            if self.cutoffs[at]:
                share, logprobs = (
                    own["cutoffs"][:, at : at + 1],
                    drawn.log_softmax(1).clamp(min=_LEAST_LOGPROB),
                )
                drawn = drawn.masked_fill(unlikely(logprobs, share) & (share > 0), -torch.inf)
        chances = uniform(seed, [rows, made, torch.arange(scores.shape[1]).unsqueeze(0)])
        return torch.where(samples > 0, drawn - torch.log(-torch.log(chances)), scores)

    def _truncated(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """`scores` have a maximum of zero in each row. Tokens that tie with the last one kept are kept too."""
        are_few = self.candidates < scores.shape[1]
        best = scores.topk(self.candidates).values if are_few else scores.sort(descending=True).values
        is_kept = torch.arange(best.shape[1]) < top_k
        scores = scores.masked_fill(scores < torch.where(is_kept, best, 0).amin(1, keepdim=True), -torch.inf)
        if not self.has_top_p:
            return scores
        best = torch.where(is_kept, best, -torch.inf)
        chances = best.exp() / scores.exp().sum(1, keepdim=True)
        is_needed = chances.cumsum(1) - chances < top_p
        return scores.masked_fill(scores < torch.where(is_needed, best, 0).amin(1, keepdim=True), -torch.inf)

    def advance(self, own: State, token: Tensor) -> State:
        """What a token changes in the `unpacked` arrays of requests without restrictions, so they need no host."""
        counts = own["counts"] + (torch.arange(_COUNTS) == _MADE).long()
        changes = {"counts": counts} if self.samples or self.masks else {}
        if self.penalizes:
            changes["seen"] = own["seen"] | (torch.arange(own["seen"].shape[1]).unsqueeze(0) == token)
        if self.masks:
            changes["allowed"] = own["allowed"] | (counts[:, _MADE : _MADE + 1] >= counts[:, _FEWEST:])
        return changes


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(1, keepdim=True)


def _untypical(logprobs: Tensor, typical_p: Tensor) -> Tensor:
    """The typical tokens are those whose surprise is nearest to the entropy, until their chances reach `typical_p`."""
    distances = (logprobs + _entropy(logprobs)).abs()
    nearest, order = distances.sort()
    chances = logprobs.gather(1, order).exp()
    return distances > torch.where(chances.cumsum(1) - chances < typical_p, nearest, 0).amax(1, keepdim=True)


def _below_epsilon(logprobs: Tensor, epsilon: Tensor) -> Tensor:
    return (logprobs.exp() < epsilon) & (logprobs < logprobs.amax(1, keepdim=True))


def _below_eta(logprobs: Tensor, eta: Tensor) -> Tensor:
    return _below_epsilon(logprobs, torch.minimum(eta, eta.sqrt() * (-_entropy(logprobs)).exp()))


def unpacked(given: Mapping[str, Tensor], vocabulary: int) -> State:
    """The arrays, with a boolean in place of each token's bit."""
    return {
        name: ((tensor.unsqueeze(2) >> torch.arange(8, dtype=torch.uint8)) & 1).flatten(1)[:, :vocabulary] > 0
        if name in ("seen", "allowed") and tensor.dtype != torch.bool
        else tensor
        for name, tensor in given.items()
    }


def deliver(
    placed: Mapping[int, Request], tokens: Sequence[list[int]], logprobs: Sequence[list[float]]
) -> None:
    """Give the requests what `choose` has returned. One that has ended meanwhile takes nothing."""
    for place, request in placed.items():
        if not request.finish_reason:
            own, scores = tokens[place], logprobs[place]
            request.append(
                own[0], scores[0], zip(own[1:], scores[1:], strict=True) if request.alternatives else ()
            )
