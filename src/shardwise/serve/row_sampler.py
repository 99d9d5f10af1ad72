"""Choose the next token of requests that each have their own settings. `choose` is captured and runs on the devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.hf.lengths import rounded_up
from shardwise.serve.request import Request
from shardwise.serve.sampling import candidates_for, penalized, truncated, with_noise

Arrays = dict[str, np.ndarray[Any, Any]]
MOST_ALTERNATIVES, FEWEST_BIASES = 20, 64
_NO_TOP_P = 2.0  # a sum of chances may round to above 1


@dataclass(frozen=True)
class RowSampler:
    """Which ops the graph has. No row's token depends on that, since each op leaves a row without its setting alone."""

    samples: bool
    candidates: int  # at least each `top_k`, or 0 if no row has `top_k` or `top_p`
    has_top_p: bool
    has_min_p: bool
    penalizes: bool
    biases: bool
    masks: bool
    lists_alternatives: bool

    @classmethod
    def of(
        cls, placed: Mapping[int, Request], shape: tuple[int, int], vocabulary: int, is_exact: bool = False
    ) -> tuple["RowSampler", Arrays]:
        """The requests lie at these flat positions among (replicas, rows). Also returns the arguments of `choose`."""
        count, places, requests = shape[0] * shape[1], list(placed), list(placed.values())
        settings = [request.settings for request in requests]
        drawing = [own for own in settings if own.do_sample]
        widths = [min(own.top_k or vocabulary, vocabulary) for own in drawing if own.top_k or own.top_p < 1]
        biases = {place: own for place, request in placed.items() if (own := request.biases())}
        masks = {
            place: bits
            for place, request in placed.items()
            if (bits := request.allowed(vocabulary)) is not None
        }
        sampler = cls(
            bool(drawing),
            min(vocabulary, candidates_for(max(widths, default=0), is_exact)),
            any(own.top_p < 1 for own in drawing),
            any(own.min_p > 0 for own in drawing),
            any(own.repetition_penalty != 1 for own in settings),
            bool(biases),
            bool(masks),
            any(request.alternatives for request in requests),
        )
        arrays: Arrays = {
            "fractions": np.ones((count, 4), np.float32),
            "counts": np.zeros((count, 5), np.int64),
        }
        if drawing or sampler.penalizes:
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
                )
                for request, own in zip(requests, settings, strict=True)
            ]
        if biases:
            arrays |= _bias_arrays(biases, count)
        if sampler.penalizes:
            arrays["seen"] = np.zeros((count, -(-vocabulary // 8)), np.uint8)
            for place, request in placed.items():
                if request.settings.repetition_penalty != 1:
                    arrays["seen"][place] = request.seen(vocabulary)
        if masks:
            arrays["allowed"] = np.full((count, -(-vocabulary // 8)), 255, np.uint8)
            arrays["allowed"][list(masks)] = list(masks.values())
        return sampler, {name: array.reshape(*shape, -1) for name, array in arrays.items()}

    def choose(self, logits: Tensor, given: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """For each row of the logits: its token and then its likeliest ones, and their log-probabilities."""
        own = {name: tensor.flatten(0, 1) for name, tensor in given.items()}
        temperature, top_p, min_p, penalty = (own["fractions"][:, at : at + 1] for at in range(4))
        samples, seed, rows, made, top_k = (own["counts"][:, at : at + 1] for at in range(5))
        scores = raw = logits.float()
        if self.biases:
            scores = scores.scatter_add(1, own["biased"], own["biases"])
        if self.penalizes:
            scores = penalized(scores, _unpacked(own["seen"], raw.shape[1]), penalty)
        if self.masks:  # a forced token counts even if its score is minus infinity
            scores = torch.where(_unpacked(own["allowed"], raw.shape[1]), scores.clamp(min=-1e30), -torch.inf)
        if self.samples:
            drawn = (scores - scores.amax(1, keepdim=True)) / temperature
            if self.candidates:
                kept = truncated(drawn, self.candidates, top_k, top_p if self.has_top_p else None, None)
                drawn = torch.where(top_k > 0, kept, drawn)
            drawn = truncated(drawn, 0, top_k, None, min_p if self.has_min_p else None)
            noisy = with_noise(drawn, seed, rows, made, torch.arange(raw.shape[1]).unsqueeze(0))
            scores = torch.where(samples > 0, noisy, scores)
        tokens = scores.argmax(1, keepdim=True)
        if self.lists_alternatives:
            tokens = torch.cat([tokens, raw.topk(min(MOST_ALTERNATIVES, raw.shape[1])).indices], 1)
        highest = raw.amax(1, keepdim=True)
        return tokens, raw.gather(1, tokens) - highest - (raw - highest).exp().sum(1, keepdim=True).log()


def _bias_arrays(biases: Mapping[int, Sequence[tuple[int, float]]], count: int) -> Arrays:
    width = rounded_up(max(FEWEST_BIASES, *map(len, biases.values())), 1)
    tokens, terms = np.zeros((count, width), np.int64), np.zeros((count, width), np.float32)
    for place, own in biases.items():
        tokens[place, : len(own)], terms[place, : len(own)] = zip(*own, strict=True)
    return {"biased": tokens, "biases": terms}


def _unpacked(bits: Tensor, vocabulary: int) -> Tensor:
    return ((bits.unsqueeze(2) >> torch.arange(8, dtype=torch.uint8)) & 1).flatten(1)[:, :vocabulary] > 0


def deliver(placed: Mapping[int, Request], tokens: Tensor, logprobs: Tensor) -> None:
    """Give the requests what `choose` has returned. One that has ended meanwhile takes nothing."""
    chosen, scores = tokens.tolist(), logprobs.tolist()
    for place, request in placed.items():
        request.under_way -= 1
        if not request.finish_reason:
            own, own_scores = chosen[place], scores[place]
            likeliest = zip(own[1:], own_scores[1:], strict=True) if request.alternatives else ()
            request.append(own[0], own_scores[0], likeliest)
