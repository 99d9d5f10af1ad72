"""The kernels for experts and quantized weights, on a GPU."""

import pytest
import torch

from shardwise.kernels.narrow_matmul import narrow_matmul
from shardwise.kernels.quantized import dequantize

weight_kernels = pytest.importorskip("weight_kernels")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_experts(dtype):
    weight_kernels.check_experts("cuda", dtype)
    weight_kernels.check_many_rows("cuda", dtype)


def test_choices():
    weight_kernels.check_choices("cuda")


@pytest.mark.parametrize("form", weight_kernels.FORMS, ids=str)
def test_quantized_weights(form):
    weight_kernels.check_narrow("cuda", torch.bfloat16, form)


@pytest.mark.parametrize("blocks", [(1, 512), (256, 512), (128, 128)], ids=str)
@pytest.mark.parametrize("may_round", [False, True])
def test_many_rows_are_rounded_to_fp8_only_where_that_is_allowed(blocks, may_round):
    matrix = weight_kernels.random_matrix(("fp8", *blocks, torch.float32, ""), columns=256, terms=512)
    matrix.codes.bitwise_and_(0xF7)  # no NaN
    matrix = weight_kernels.moved(matrix, "cuda")
    left, bias = torch.randn(301, 512).bfloat16().cuda(), torch.randn(256).bfloat16().cuda()
    (found,) = narrow_matmul(left, [matrix.codes], [matrix.scales], [], [], [bias], "w8a8", may_round)
    expected = left.float() @ dequantize(*matrix, torch.float32).T + bias
    error = (found - expected).norm() / expected.norm()
    assert (0.01 < error < 0.04) if may_round else error < 0.005
