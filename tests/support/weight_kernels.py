"""Triton's kernels for experts and quantized weights against the plain code, in the interpreter or on a GPU."""

import torch

from parity import assert_same
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.kernels.narrow_matmul import narrow_expert_matmul
from shardwise.kernels.quantized import codes_per_byte, dequantize
from shardwise.kernels.triton_experts import routed_matmul, routed_outer, top_scores
from shardwise.kernels.triton_gemv import gemv, suits_gemv
from shardwise.kernels.triton_weights import Matrix, tiled_matmul, widened

# The kind, the rows and the terms under one scale, the type of the scales, and the other parts.
FORMS = [
    ("uint4", 1, 32, torch.bfloat16, "zeros"),
    ("uint4", 1, 160, torch.float16, ""),
    ("uint4", 1, 8, torch.float16, "zeros groups"),
    ("uint8", 1, 64, torch.float32, "zeros"),
    ("int8", 1, 320, torch.float32, ""),
    ("int8", 1, 16, torch.float32, "zeros"),
    ("fp8", 12, 64, torch.float32, ""),
    ("fp8", 36, 320, torch.bfloat16, ""),
    ("fp4", 1, 32, torch.uint8, ""),
]


def random_matrix(form, *experts, columns=36, terms=320):
    kind, rows, block, dtype, others = form
    codes = torch.randint(256, (*experts, columns, terms // codes_per_byte(kind)), dtype=torch.uint8)
    shape, zeros, groups = (*experts, columns // rows, terms // block), None, None
    scales = (torch.randint(120, 129, shape) if dtype == torch.uint8 else torch.rand(shape) / 50).to(dtype)
    if "zeros" in others:
        zeros = torch.randint(16, shape, dtype=torch.int8 if kind == "int8" else torch.uint8) - 8 * (
            kind == "int8"
        )
    if "groups" in others:
        groups = (torch.rand(*experts, 2, terms).argsort() // block).int()
    return Matrix(codes, scales, zeros, groups, kind)


def moved(matrix, device):
    return Matrix(*(part if part is None else part.to(device) for part in matrix[:4]), matrix.kind)


def assert_near(found, expected, dtype):
    assert_same(found.cpu().float(), expected.float(), 1e-5 if dtype == torch.float32 else 1e-2)


def check_narrow(device, dtype, form):
    torch.manual_seed(0)
    matrices, biases = (
        [random_matrix(form, columns=count) for count in (36, 72)],
        torch.randn(2, 72).to(dtype),
    )
    wides, held = [dequantize(*own, dtype) for own in matrices], [moved(own, device) for own in matrices]
    biases, left = [biases[0, :36], biases[1]], torch.randn(70, 320).to(dtype)
    expected = [left.float() @ wide.float().T + bias for wide, bias in zip(wides, biases, strict=True)]
    rows, biases = left.to(device), [bias.to(device) for bias in biases]
    assert torch.equal(widened(held[0], dtype).cpu(), wides[0])
    for count in (3, 70):
        assert_near(tiled_matmul(rows[:count], held[1], biases[1]), expected[1][:count], dtype)
    if suits_gemv(rows, held[0]):
        assert_near(torch.cat(gemv(rows[:1], held, biases), 1), torch.cat(expected, 1)[:1], dtype)
    stack = random_matrix(form, 3)
    assert torch.equal(widened(moved(stack, device), dtype).cpu(), dequantize(*stack, dtype))
    for count in (2, 20):
        ids = torch.randperm(2 * count) % 4
        found = routed_matmul(rows[:count], moved(stack, device), ids.to(device), 6, None)
        assert_near(found, narrow_expert_matmul(left[:count].float(), *stack, ids, 6), dtype)


def check_experts(device, dtype):
    """The last expert lies elsewhere."""
    torch.manual_seed(0)
    for tokens, choices, experts in ((1, 3, 5), (9, 1, 2), (31, 2, 7), (600, 2, 2)):
        ids, weights = torch.randint(experts + 1, (tokens * choices,)), torch.randn(experts, 67, 70).to(dtype)
        rows, others = torch.randn(tokens, 70).to(dtype), torch.randn(len(ids), 40).to(dtype)
        expected = expert_matmul(rows.float(), weights.mT.float(), ids, experts + 1)
        for laid in (weights, weights.mT.contiguous().mT):
            found = routed_matmul(rows.to(device), Matrix(laid.to(device)), ids.to(device), experts + 1, None)
            assert_near(found, expected, dtype)
        for left in (rows, rows[:, :64]):
            found = routed_outer(left.to(device), others.to(device), ids.to(device), experts, None)
            assert_near(found, expert_outer(left.float(), others.float(), ids, experts, experts + 1), dtype)


def check_many_rows(device, dtype):
    """Aligned matrices, which Hopper's TMA reads. The experts' last tiles are of all heights."""
    torch.manual_seed(0)
    ids = torch.arange(5).repeat_interleave(torch.tensor([300, 0, 64, 193, 43]))[torch.randperm(600)]
    rows, weights = torch.randn(300, 192).to(dtype), torch.randn(4, 328, 192).to(dtype)
    expected = expert_matmul(rows.float(), weights.mT.float(), ids, 5)
    for laid in (weights, weights.mT.contiguous().mT):
        assert_near(
            routed_matmul(rows.to(device), Matrix(laid.to(device)), ids.to(device), 5, None), expected, dtype
        )


def check_choices(device):
    scores = torch.randn(2, 9, 37).round()
    scores[0, 0, 5], scores[0, 1, 3:], scores[0, 2, 7] = torch.nan, -torch.inf, torch.inf
    expected = scores.sort(descending=True, stable=True)
    assert_same(
        [own.cpu() for own in top_scores(scores.to(device), 6)], [own[..., :6] for own in expected], 0
    )
    shares, ids = top_scores(scores.half().to(device), 6, torch.float32)
    assert_same([shares.cpu(), ids.cpu()], [expected[0][..., :6].softmax(-1), expected[1][..., :6]], 1e-5)
