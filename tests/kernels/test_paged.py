"""Attention to a paged cache, against its definition."""

import pytest
import torch

from paged import CASES, by_definition, paged_step
from shardwise.kernels import paged


def check(case, device, dtype, tolerance, longest=150):
    def moved(item):
        is_tensor = isinstance(item, torch.Tensor)
        return item.to(device, dtype if item.is_floating_point() else item.dtype) if is_tensor else item

    operands = list(map(moved, paged_step(*case, longest)))
    found = paged.paged_attention(*(operand[None] for operand in operands[:5]), *operands[5:])[0]
    torch.testing.assert_close(found, by_definition(*operands), rtol=0, atol=tolerance)


@pytest.mark.parametrize("at_once", [2**12, 2**25])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_plain_code(case, at_once, monkeypatch):
    monkeypatch.setattr(paged, "BYTES_AT_ONCE", at_once)
    check(case, "cpu", torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)], ids=str)
@pytest.mark.parametrize(
    "case", [*CASES, (32, 8, 128, 128, 0, 0.0, False, 9), (8, 4, 256, 256, 512, 50.0, False, 4)], ids=str
)
def test_on_a_gpu(case, dtype, tolerance):
    check(case, "cuda", dtype, tolerance, 1500)
