"""Copy an offloaded weight to its device on a stream of its own, so that the copy overlaps with computation."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.kernels.library import define

# An optimizer's step brings offloaded state to the GPU in chunks of this many elements, and so many at a time. One
# arrives while another leaves, since the link carries both at once.
CHUNK_ELEMENTS, MOST_STAGED = 2**24, 3


def rows_in_a_chunk(shape: Sequence[int]) -> int:
    return max(1, CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))


@functools.cache
def staging_streams(gpu: torch.device) -> list[torch.cuda.Stream]:
    """Their short kernels go before a program's, or the link would wait for those."""
    return [torch.cuda.Stream(gpu, priority=-1) for _ in range(MOST_STAGED)]


@functools.cache
def _fetching_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def _fetch(weight: Tensor, device: torch.device | None = None) -> Tensor:
    """The copy's memory belongs to the computing stream, whose earlier kernels may still use it."""
    copy = torch.empty_like(weight, device=device)
    if not copy.is_cuda:
        return copy.copy_(weight)
    inward = _fetching_stream(copy.device)
    inward.wait_stream(torch.cuda.current_stream(copy.device))
    with torch.cuda.stream(inward):
        copy.copy_(weight, non_blocking=True)
    vars(copy)["arrival"] = inward.record_event()
    return copy


def _arrived(copy: Tensor) -> Tensor:
    if arrival := vars(copy).pop("arrival", None):
        torch.cuda.current_stream(copy.device).wait_event(arrival)
    return copy


fetch = define(
    "fetch(Tensor weight, Device? device=None) -> Tensor", _fetch, lambda weight, _=None: weight.clone()
)
arrived = define("arrived(Tensor(a) copy) -> Tensor(a)", _arrived, _arrived)
