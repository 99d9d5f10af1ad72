"""Random steps over a paged cache, and attention to it by the definition."""

import itertools

import torch

from shardwise.kernels.paged import PAGE_SIZE

# Heads, groups, the keys' and the values' width, window, softcap, whether there are sinks, and the rows.
CASES = [
    (6, 2, 24, 24, 0, 0.0, False, 5),
    (4, 4, 20, 8, 21, 0.0, True, 3),
    (8, 1, 16, 16, 0, 2.0, True, 2),
    (32, 16, 8, 8, 70, 0.0, False, 18),
]


def paged_step(heads, groups, width, value_width, window, softcap, has_sinks, rows, longest=150):
    """The operands for one replica. The last row is padding, and all slots that no token may read are infinite."""
    torch.manual_seed(rows)
    pages, lasts = -(-longest // PAGE_SIZE), torch.randint(longest, (rows - 1,)).tolist()
    table = (torch.randperm(rows * pages) + 1).view(rows, pages).int()
    earlier = [
        range(max(0, last - count), last) for last, count in zip(lasts, itertools.cycle([37, 2, 0, 5]))
    ]
    positions = [*lasts, -1, *itertools.chain(*earlier), -1, -1]
    owners = [*range(rows), *(row for row, own in enumerate(earlier) for _ in own)]
    cache = torch.full(((rows * pages + 1) * PAGE_SIZE, groups, width + value_width), torch.inf)
    for row, (last, own) in enumerate(zip(lasts, earlier, strict=True)):
        slots = _slots(table[row], max(0, own.start - window + 1) if window else 0, last)
        cache[slots] = torch.randn(len(slots), *cache.shape[1:])
    query, sinks = torch.randn(len(positions), heads, width), torch.randn(heads) if has_sinks else None
    places = torch.tensor([*owners, owners[-1], owners[-1]]), torch.tensor(positions)
    return query, cache, table, *places, sinks, 0.3, window, softcap


def _slots(pages, first, last):
    positions = torch.arange(first, last + 1, device=pages.device)
    return pages[positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE


def by_definition(query, cache, table, rows, positions, sinks, scale, window, softcap):
    (_, heads, width), results = query.shape, []
    for asked, row, position in zip(query.double(), rows.tolist(), positions.tolist(), strict=True):
        entries = cache[_slots(table[row], max(0, position - window + 1) if window else 0, position)].double()
        keys, values = entries.repeat_interleave(heads // cache.shape[1], 1).tensor_split([width], 2)
        scores = torch.einsum("hw,khw->kh", asked, keys) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        weights = (scores if sinks is None else torch.cat([scores, sinks[None]])).softmax(0)[: len(keys)]
        results.append(torch.einsum("kh,khw->hw", weights, values))
    return torch.stack(results).to(query.dtype)
