"""Ops that save a decoding step on a GPU some microseconds. Each gives the bits of the ops that it replaces."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.kernels.library import define

STRETCH = 1024  # the scores of which one block finds the best


def _put(targets: Sequence[Tensor], dim: int, index: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    """`index_copy_` of one index into dense tensors that are alike, as keys and values are, in one launch."""
    from shardwise.kernels.triton_attention import put_at

    with torch.cuda.device(index.device):
        put_at(targets, dim, index, [source.contiguous() for source in sources])
    return list(targets)


def _in_stretches(scores: Tensor) -> Tensor:
    """Inductor would leave the `argmax` of a whole row to one block."""
    padded = pad(scores, (0, -scores.shape[-1] % STRETCH), value=-torch.inf)
    peaks, places = padded.unflatten(-1, (-1, STRETCH)).max(-1)
    best = peaks.argmax(-1, keepdim=True)
    return best * STRETCH + places.gather(-1, best)


def _argmax(scores: Tensor) -> Tensor:
    return scores.argmax(-1, keepdim=True)


put_ = define(
    "put_(Tensor(a!)[] targets, int dim, Tensor index, Tensor[] sources) -> Tensor[]",
    _put,
    lambda targets, *_: list(targets),
)
long_argmax = define("long_argmax(Tensor scores) -> Tensor", _argmax, _argmax, _in_stretches)
