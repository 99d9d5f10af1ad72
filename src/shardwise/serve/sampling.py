"""Choosing the next token. This code is captured, so it runs on the devices as part of the graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.hashing import uniform
from shardwise.serve.settings import Settings

State = dict[str, Tensor]
FEWEST_CANDIDATES = 64


@dataclass(frozen=True)
class Sampler:
    """Which sampling ops the graph has. Their parameters are state tensors, so changing one compiles nothing."""

    samples: bool
    candidates: int  # at least `top_k`, or 0 without it
    has_top_p: bool
    has_min_p: bool
    penalizes: bool
    delays_end: bool

    @classmethod
    def of(cls, settings: Settings, length: int, is_exact: bool) -> tuple["Sampler", State]:
        top_k = settings.top_k * settings.do_sample
        fewest = settings.fewest_new_tokens(length)
        sampler = cls(
            settings.do_sample,
            candidates_for(top_k, is_exact),
            settings.top_p < 1,
            settings.min_p > 0,
            settings.repetition_penalty != 1,
            fewest > 0,
        )
        fractions = [settings.temperature, settings.top_p, settings.min_p, settings.repetition_penalty]
        counts = [settings.seed, settings.pad_token_id or 0, fewest, top_k, *(settings.eos_token_id or [-1])]
        return sampler, {
            "fractions": torch.tensor([fractions], dtype=torch.float32, device="cpu"),
            "counts": torch.tensor([counts], device="cpu"),
        }

    def first_state(self, prompt: Tensor, vocabulary: int) -> State:
        """Padding in `prompt` is marked by -1, and counts for no penalty."""
        rows = prompt.shape[0]
        state = {"done": torch.zeros(rows, 1, dtype=torch.bool), "made": torch.zeros((), dtype=torch.int64)}
        if self.penalizes:
            columns = prompt.masked_fill(prompt < 0, vocabulary).clamp(max=vocabulary)
            seen = torch.zeros(rows, vocabulary + 1, dtype=torch.bool).scatter(1, columns, True)
            state["seen"] = seen[:, :vocabulary]
        return state

    def advance(self, logits: Tensor, state: State) -> State:
        """What the next token changes in the state. `logits` has a row for each sequence."""
        temperature, top_p, min_p, penalty = state["fractions"][0]
        (seed, pad, fewest, top_k), ends = state["counts"][0, :4], state["counts"][:, 4:]
        scores, tokens = logits.float(), torch.arange(logits.shape[1]).unsqueeze(0)
        if self.penalizes:
            scores = penalized(scores, state["seen"], penalty)
        if self.delays_end:
            scores = scores.masked_fill((tokens == ends.T).any(0) & (state["made"] < fewest), -torch.inf)
        if self.samples:
            limits = top_k, top_p if self.has_top_p else None, min_p if self.has_min_p else None
            scores = truncated(
                (scores - scores.amax(1, keepdim=True)) / temperature, self.candidates, *limits
            )
            scores = with_noise(scores, seed, state["rows"], state["made"], tokens)
        token = torch.where(state["done"], pad, scores.argmax(1, keepdim=True))
        done = state["done"] | (token == ends).any(1, keepdim=True)
        changes = {"token": token, "done": done, "made": state["made"] + 1}
        return changes | ({"seen": state["seen"] | (tokens == token)} if self.penalizes else {})


def truncated(
    scores: Tensor, candidates: int, top_k: Tensor, top_p: Tensor | None, min_p: Tensor | None
) -> Tensor:
    """`scores` have a maximum of zero in each row. Tokens that tie with the last one kept are kept too."""
    if candidates > 0 or top_p is not None:
        are_few = 0 < candidates < scores.shape[1]
        best = scores.topk(candidates).values if are_few else scores.sort(descending=True).values
    if candidates > 0:
        is_kept = torch.arange(best.shape[1]) < top_k
        scores = scores.masked_fill(scores < torch.where(is_kept, best, 0).amin(1, keepdim=True), -torch.inf)
        best = torch.where(is_kept, best, -torch.inf)
    if top_p is not None:
        chances = best.exp() / scores.exp().sum(1, keepdim=True)
        is_needed = chances.cumsum(1) - chances < top_p
        scores = scores.masked_fill(
            scores < torch.where(is_needed, best, 0).amin(1, keepdim=True), -torch.inf
        )
    return scores if min_p is None else scores.masked_fill(scores.exp() < min_p, -torch.inf)


def penalized(scores: Tensor, is_seen: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(is_seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def with_noise(scores: Tensor, seed: Tensor, rows: Tensor, made: Tensor, tokens: Tensor) -> Tensor:
    """The largest score after adding Gumbel noise is a draw from the softmax."""
    return scores - torch.log(-torch.log(uniform(seed, [rows, made, tokens])))


def candidates_for(top_k: int, is_exact: bool) -> int:
    """Exact numerics round a sum by the count of its terms, so there the candidates are just `top_k`."""
    return max(FEWEST_CANDIDATES, 1 << (top_k - 1).bit_length()) if top_k > 0 and not is_exact else top_k
