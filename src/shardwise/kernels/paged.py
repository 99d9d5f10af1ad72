"""Write to a paged cache, and attend to it.

A cache is (replicas, slots, heads, width), where a slot holds one token's key and then its value. A page is `PAGE_SIZE`
adjacent slots. Each row of a page table, (replicas, rows, pages), lists the pages of one sequence.

A step's tokens are a flat list, each with its row and its position. The first tokens are one for each row, in order,
and the others follow by rising row. A token of position -1 is padding: it attends to nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shardwise.kernels.library import define
from shardwise.kernels.support import emulates, has_triton

PAGE_SIZE = 16
WIDEST_IN_TRITON = 256
BYTES_AT_ONCE = 2**25  # of gathered keys, or of scores, without Triton


def _write_(cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    targets, sources = cache.flatten(2), new.contiguous().flatten(2)
    if not (targets.shape[2] * cache.itemsize % 8 or sources.data_ptr() % 8):
        targets, sources = targets.view(torch.int64), sources.view(torch.int64)  # fewer, wider copies
    for replica in range(len(cache)):
        targets[replica].index_copy_(0, slots[replica], sources[replica])
    return cache


write_slots = define(
    "write_slots(Tensor cache, Tensor slots, Tensor new) -> Tensor",
    lambda cache, slots, new: _write_(cache.clone(memory_format=torch.contiguous_format), slots, new),
    lambda cache, slots, new: cache.new_empty(cache.shape),
)
write_slots_ = define(
    "write_slots_(Tensor(a!) cache, Tensor slots, Tensor new) -> Tensor(a!)", _write_, lambda cache, *_: cache
)


read_slots = define(
    "read_slots(Tensor cache, Tensor slots) -> Tensor",
    lambda cache, slots: cache[torch.arange(len(cache), device=cache.device)[:, None], slots],
    lambda cache, slots: cache.new_empty((*slots.shape, *cache.shape[2:])),
)


def _attend(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """A token sees the `window` latest keys, or all if that is 0. A head's sink is one more score, without a value."""
    width = query.shape[3]
    out = query.new_empty((*query.shape[:3], cache.shape[3] - width))
    is_suited = query.is_cuda and query.itemsize <= 4 and max(width, out.shape[3]) <= WIDEST_IN_TRITON
    attend: Callable[..., None] = _attend_plainly
    if is_suited and has_triton(query.device, query.dtype):
        from shardwise.kernels.triton_paged import attend_in_triton as attend
    with torch.cuda.device_of(query):
        for operands in zip(out, query, cache, table, rows, positions, strict=True):
            attend(*operands, sinks, scale, window, softcap)
    return out


def _attend_plainly(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> None:
    out.zero_()
    for tokens in _groups(
        rows.tolist(), positions.tolist(), len(table), window, cache[0].nbytes, query.shape[1]
    ):
        index = torch.tensor(tokens, device=query.device)  # (sequences, tokens of each)
        own = positions[index]
        first = (own[:, :1] - window + 1).clamp(min=0) if window else torch.zeros_like(own[:, :1])
        seen = first + torch.arange(int((own[:, -1:] - first).max()) + 1, device=query.device)
        mask = seen[:, None] <= own[..., None]
        if window:
            mask &= seen[:, None] > own[..., None] - window
        seen = seen.minimum(own[:, -1:])  # other slots may hold infinities, which no mask would hide
        slots = table[rows[index[:, :1]], seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        entries = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        out[index] = _softmax_sum(query[index], entries, mask, sinks, scale, softcap)


def _groups(
    rows: list[int], positions: list[int], count: int, window: int, slot_bytes: int, heads: int
) -> list[list[list[int]]]:
    """Tokens that are computed together: the lone ones of sequences of similar lengths, or a stretch of one prompt."""
    groups, longest = list[list[list[int]]](), 0
    for token in sorted((at for at in range(count) if positions[at] >= 0), key=lambda at: -positions[at]):
        length = min(positions[token] + 1, window or positions[token] + 1)
        if not groups or 2 * length < longest or len(groups[-1]) * longest * slot_bytes > BYTES_AT_ONCE:
            groups.append([])
            longest = length
        groups[-1].append([token])
    stretch = list[int]()
    for token in (at for at in range(count, len(rows)) if positions[at] >= 0):
        is_full = len(stretch) * heads * positions[token] * 4 > BYTES_AT_ONCE
        if not stretch or is_full or rows[stretch[0]] != rows[token]:
            groups.append([stretch := []])
        stretch.append(token)
    return groups


def _softmax_sum(
    query: Tensor, entries: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """The queries of a group of heads stand as one sequence, so that the group's keys are read once."""
    (_, length, heads, width), groups = query.shape, entries.shape[2]
    dtype = torch.float32 if sinks is not None or softcap or emulates(query.device, query.dtype) else None
    dtype = torch.promote_types(query.dtype, dtype or query.dtype)
    folded = query.to(dtype).transpose(1, 2).reshape(len(query), groups, -1, width)
    keys, values = entries.to(dtype).transpose(1, 2).tensor_split([width], 3)
    mask = mask.repeat(1, heads // groups, 1)[:, None]
    if sinks is None and not softcap:
        result = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    else:
        scores = folded @ keys.mT * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(
            ~mask, -torch.inf
        )
        total = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.to(dtype).repeat_interleave(length).view(groups, -1, 1))
        result = (scores - total).exp() @ values
    return result.reshape(len(query), heads, length, -1).transpose(1, 2).to(query.dtype)


paged_attention = define(
    "paged_attention(Tensor query, Tensor cache, Tensor table, Tensor rows, Tensor positions, Tensor? sinks, "
    "float scale, int window, float softcap) -> Tensor",
    _attend,
    lambda query, cache, *_: query.new_empty((*query.shape[:3], cache.shape[3] - query.shape[3])),
)
