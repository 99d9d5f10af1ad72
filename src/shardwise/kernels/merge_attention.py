"""Join the attention over two sets of keys into that over both."""

import torch
from torch import Tensor

from shardwise.kernels.library import define

# A mask this low leaves nothing of the scores, so attention is even over all keys.
ABSORBING = -1e7


def _merged(
    result: Tensor, sums: Tensor, other: Tensor, other_sums: Tensor, share: Tensor
) -> tuple[Tensor, Tensor]:
    """`sums` are log-sum-exps, and `share` is the other set's part of the keys. The result has the sums' type."""
    is_even = (sums == other_sums) & (sums < ABSORBING)
    weight = torch.where(is_even, share.to(sums.dtype), (other_sums - sums).sigmoid()).unsqueeze(3)
    return torch.addcmul(result * (1 - weight), other, weight), torch.logaddexp(sums, other_sums)


merge_attention = define(
    "merge_attention(Tensor result, Tensor sums, Tensor other, Tensor other_sums, Tensor share) -> (Tensor, Tensor)",
    _merged,
    lambda result, sums, *_: (torch.empty_like(result, dtype=sums.dtype), torch.empty_like(sums)),
    _merged,
)
