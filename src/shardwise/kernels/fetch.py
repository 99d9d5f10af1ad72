"""Copy an offloaded weight to its device on a stream of its own, so that the copy overlaps with computation."""

import functools

import torch
from torch import Tensor

from shardwise.kernels.library import define

MOST_STAGED = 3  # the weights whose offloaded state is on the device at once, during an optimizer's step


@functools.cache
def copy_streams(gpu: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """To the GPU, and from it. The link carries both at once."""
    return torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)


def _fetch(weight: Tensor, device: torch.device | None = None) -> Tensor:
    """The copy's memory belongs to the computing stream, whose earlier kernels may still use it."""
    copy = torch.empty_like(weight, device=device)
    if not copy.is_cuda:
        return copy.copy_(weight)
    inward = copy_streams(copy.device)[0]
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
