"""The invariant kernels give a result the same bits in any company, and are accurate."""

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from shardwise.kernels.experts import expert_matmul
from shardwise.kernels.invariant.ops import (
    invariant_attention,
    invariant_matmul,
    invariant_paged_attention,
    key_spans,
)
from shardwise.kernels.paged import PAGE_SIZE

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_each_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def assert_near(found, expected):
    assert (found - expected).abs().max() <= TOLERANCES[found.dtype] * expected.abs().max()


@on_each_device
@in_each_type
@pytest.mark.parametrize("terms", [77, 1024])
def test_any_part_of_a_matmul_has_the_bits_of_the_whole(device, dtype, terms):
    torch.manual_seed(0)
    rows, columns = (2100, 4200) if device == "cuda" else (140, 200)
    left, weight = (torch.randn(count, terms, device=device, dtype=dtype) for count in (rows, columns))
    bias = torch.randn(columns, device=device, dtype=dtype)
    whole = invariant_matmul(left, weight.T, bias)
    assert_near(whole, left.double() @ weight.double().T + bias)
    for height, width in ((1, 9), (13, 4096), (64, 2048), (130, 4096), (999, 2001)):
        part = slice(3, 3 + height), slice(16, 16 + width)
        assert torch.equal(invariant_matmul(left[part[0]], weight[part[1]].T, bias[part[1]]), whole[part])
    assert torch.equal(invariant_matmul(left[:70], weight.T.contiguous(), bias), whole[:70])


@on_each_device
@in_each_type
def test_an_experts_row_has_the_same_bits_alone(device, dtype):
    torch.manual_seed(0)
    rows, weights = torch.randn(300, 256).to(device, dtype), torch.randn(3, 96, 256).to(device, dtype).mT
    ids = torch.randint(3, (600,), device=device)
    whole = expert_matmul(rows, weights, ids, 3, invariant=True)
    assert_near(whole, (rows.double().repeat_interleave(2, 0)[:, None] @ weights.double()[ids])[:, 0])
    for count in (1, 40):
        part = expert_matmul(rows[:count], weights, ids[: 2 * count], 3, invariant=True)
        assert torch.equal(part, whole[: 2 * count])


def attended(query, key, value, mask, causal=False):
    spans = key_spans(mask, query.shape[2], key.shape[2], causal)
    return invariant_attention(query, key, value, None if causal else mask, causal, 0.2, spans)


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "heads", "groups", "width", "value_width", "window"),
    [
        (torch.bfloat16, 8, 2, 128, 128, 0),
        (torch.bfloat16, 6, 2, 64, 64, 70),
        (torch.float16, 2, 2, 192, 128, 0),
        (torch.float32, 3, 1, 24, 8, 21),
    ],
)
def test_attention_has_the_same_bits_padded_packed_and_paged(
    device, dtype, heads, groups, width, value_width, window
):
    torch.manual_seed(0)
    length, shift, at = 13 * PAGE_SIZE, 37, torch.arange(13 * PAGE_SIZE, device=device)
    shapes = (heads, width), (groups, width), (groups, value_width)
    query, key, value = operands = [
        torch.randn(1, count, length, size).to(device, dtype) for count, size in shapes
    ]
    starts = (at + 1 - (window or length)).clamp(min=0).int()
    alone, sums = attended(*operands, starts.view(1, 1, -1, 1), causal=True)
    is_seen, wide = (starts[:, None] <= at) & (at <= at[:, None]), [own.double() for own in operands]
    assert_near(alone, scaled_dot_product_attention(*wide, is_seen, scale=0.2, enable_gqa=True))
    scores = wide[0] @ wide[1].repeat_interleave(heads // groups, 1).mT * 0.2
    torch.testing.assert_close(
        sums.double(), scores.where(is_seen, -torch.inf).logsumexp(3), atol=5e-3, rtol=0
    )

    shifted = [pad(own, (0, 0, shift, 0), value=3) for own in operands]
    packed = pad(starts + shift, (shift, 0)).view(1, 1, -1, 1)
    assert torch.equal(attended(*shifted, packed, causal=True)[0][:, :, shift:], alone)
    for hidden in (-torch.inf, torch.finfo(dtype).min):
        mask = torch.where(pad(is_seen, (shift, 0, shift, 0)), 0, hidden).to(dtype)[None, None]
        result = attended(*shifted, mask)[0]
        assert torch.equal(result[:, :, shift:], alone)
        assert result.isfinite().all()

    table = torch.randperm(13, device=device).int()
    cache = torch.empty(13, PAGE_SIZE, groups, width + value_width, device=device, dtype=dtype)
    cache[table] = torch.cat([key, value], 3)[0].transpose(0, 1).unflatten(0, (13, PAGE_SIZE))
    positions = torch.tensor([200, 150, -1, *range(90, 200), *range(141, 150), -1], device=device)
    rows = torch.tensor([0, 1, 2, *[0] * 110, *[1] * 10], device=device)
    given = query[0].transpose(0, 1)[positions], cache.flatten(0, 1), table.repeat(3, 1), rows, positions
    result = invariant_paged_attention(*(own[None] for own in given), 0.2, window)[0]
    assert torch.equal(result[positions >= 0], alone[0].transpose(0, 1)[positions[positions >= 0]])
    assert not result[positions < 0].any()
