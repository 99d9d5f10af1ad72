"""A matmul and attention that never cut a sum, so that no result depends on the batch or on the plan."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.kernels.attention import fake_attention, in_float32
from shardwise.kernels.invariant import in_c
from shardwise.kernels.library import define
from shardwise.kernels.packing import is_packed
from shardwise.kernels.paged import PAGE_SIZE
from shardwise.kernels.support import emulates, has_triton, triton_fault

HIDING = 1e4  # a key whose mask is this far below the row's highest has no weight


def _require_triton(gpu: torch.device) -> None:
    if not has_triton(gpu):
        raise Error(f"numerics='invariant' needs Triton, but {triton_fault() or f'{gpu} is too old for it'}")


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.is_cpu:
        return in_c.matmul(left, right, bias)
    if emulates(left.device, left.dtype):
        return matmul(*in_float32(left, right, bias)).bfloat16()
    _require_triton(left.device)
    from shardwise.kernels.invariant.triton_matmul import uncut_matmul

    with torch.cuda.device(left.device):
        return uncut_matmul(left, right, bias)


def _spans(mask: Tensor, queries: int, keys: int, causal: bool) -> Tensor:
    """For each query: the key at which its sequence begins, and the first and the last key that it sees.

    A window hides the beginning. In a square mask that is then the latest row which is its own first key.
    """
    rows = torch.arange(queries, dtype=torch.int32, device=mask.device)
    if is_packed(mask):
        first = mask[:, 0, :, 0].expand(-1, queries)
        last = (rows.clamp(max=keys - 1) if causal else torch.full_like(rows, keys - 1)).expand_as(first)
    else:
        is_seen = ((mask >= mask.amax(3, keepdim=True) - HIDING) & (mask > -torch.inf) | mask.isnan()).any(1)
        is_seen = is_seen.expand(-1, -1, keys).byte()
        first = is_seen.argmax(2).expand(-1, queries)
        last = torch.where(is_seen.any(2) > 0, keys - 1 - is_seen.flip(2).argmax(2), -1).expand_as(first)
    origin = first
    if queries == keys:
        origin = torch.where(first == rows, rows, 0).cummax(1).values.gather(1, first.long())
    return torch.stack([origin.int(), first.int(), last.int()], 2)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, spans: Tensor
) -> tuple[Tensor, Tensor]:
    """As `attention_forward`, for the keys within each query's span. `causal` only tells the planner the cost."""
    (batch, _, length, _), spans = query.shape, spans.expand(len(query), -1, -1)
    if query.is_cpu:
        sequences = torch.arange(batch, device="cpu").view(-1, 1, 1).expand(-1, length, 1)
        spans = torch.cat([sequences, spans[..., 1:]], 2).flatten(0, 1)
        result, sums = in_c.attend(query.transpose(1, 2).flatten(0, 1), key, value, mask, spans, scale)
        result, sums = (own.unflatten(0, (batch, length)).transpose(1, 2) for own in (result, sums))
        return result, sums
    if emulates(query.device, query.dtype):
        result, sums = _attention(*in_float32(query, key, value, mask, causal, scale, spans))
        return result.bfloat16(), sums
    _require_triton(query.device)
    from shardwise.kernels.invariant.triton_attention import attend

    with torch.cuda.device(query.device):
        return attend(query, key, value, mask, spans, scale)


def _paged_attention(
    query: Tensor, cache: Tensor, table: Tensor, rows: Tensor, positions: Tensor, scale: float, window: int
) -> Tensor:
    """As `paged_attention`."""
    if emulates(query.device, query.dtype):
        return _paged_attention(query.float(), cache, table, rows, positions, scale, window).bfloat16()
    out = _empty_result(query, cache)
    attend: Callable[..., None] = _attend_to_gathered
    if query.is_cuda:
        _require_triton(query.device)
        from shardwise.kernels.invariant.triton_attention import attend_to_pages as attend
    with torch.cuda.device_of(query):
        for operands in zip(out, query, cache, table, rows, positions, strict=True):
            attend(*operands, scale, window)
    return out


def _attend_to_gathered(
    out: Tensor, query: Tensor, cache: Tensor, table: Tensor, rows: Tensor, positions: Tensor, *numbers: float
) -> None:
    """Each row's pages are copied side by side, without those that its tokens do not see."""
    (scale, window), rows = numbers, rows.clamp(0, len(table) - 1)
    first = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
    pages = torch.zeros(len(table), dtype=torch.int64, device="cpu")
    stops = pages.scatter_reduce(0, rows, positions // PAGE_SIZE + 1, "amax")
    starts = stops.scatter_reduce(0, rows, first.where(positions >= 0, 2**40) // PAGE_SIZE, "amin")
    at = torch.arange(table.shape[1], device="cpu")
    entries = cache.unflatten(0, (-1, PAGE_SIZE)).index_select(
        0, table[(starts[:, None] <= at) & (at < stops[:, None])]
    )
    if not len(entries):
        out.zero_()
        return
    shifts = ((stops - starts).cumsum(0) - stops)[rows] * PAGE_SIZE
    spans = torch.stack([torch.zeros_like(rows), first + shifts, positions + shifts], 1)
    keys, values = entries.flatten(0, 1).transpose(0, 1)[None].tensor_split([query.shape[2]], 3)
    out.copy_(in_c.attend(query, keys, values, None, spans, scale)[0])


def _empty_result(query: Tensor, cache: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:3], cache.shape[3] - query.shape[3]))


invariant_matmul = define(
    "invariant_matmul(Tensor left, Tensor right, Tensor? bias) -> Tensor",
    matmul,
    lambda left, right, _: left.new_empty(left.shape[0], right.shape[1]),
)
key_spans = define(
    "key_spans(Tensor mask, int queries, int keys, bool causal) -> Tensor",
    _spans,
    lambda mask, queries, *_: mask.new_empty((mask.shape[0], queries, 3), dtype=torch.int32),
)
invariant_attention = define(
    "invariant_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale, "
    "Tensor spans) -> (Tensor, Tensor)",
    _attention,
    lambda query, *others: (
        fake_attention(query, *others[:5]),
        query.new_empty(query.shape[:3], dtype=torch.float32),
    ),
)
invariant_paged_attention = define(
    "invariant_paged_attention(Tensor query, Tensor cache, Tensor table, Tensor rows, Tensor positions, "
    "float scale, int window) -> Tensor",
    _paged_attention,
    _empty_result,
)
