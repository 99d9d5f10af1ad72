"""Each pass of the capture, on a small graph."""

import torch
from expecttest import assert_expected_inline

from printed import before_and_after, traced
from shardwise.capture.decompose import decompose
from shardwise.ir.canonicalize import canonicalize
from shardwise.ir.check import check_graph
from shardwise.ir.text import format_graph


def test_tracing_leaves_no_mutation():
    graph = traced(lambda x: (x * 2).add_(1), torch.ones(3))
    check_graph(graph)
    assert_expected_inline(
        format_graph(graph),
        """\
argument v0: float32[3]
v1: float32[3] = mul.Tensor(v0, 2)
v2: float32[3] = add.Tensor(v1, 1)
return v2""",
    )


def test_an_op_without_a_rule_is_decomposed():
    assert_expected_inline(
        before_and_after(decompose, traced(torch.any, torch.ones(3))),
        """\
argument v0: float32[3]
v1: bool[] = any(v0)
return v1
=>
argument v0: float32[3]
v1: bool[3] = ne.Scalar(v0, 0)
v2: int64[] = sum(v1)
v3: bool[] = ne.Scalar(v2, 0)
return v3""",
    )


def test_a_draw_becomes_a_hash_of_a_seed():
    graph = canonicalize(traced(torch.rand_like, torch.ones(4)))
    assert_expected_inline(
        format_graph(graph),
        """\
argument v0: float32[4]
argument v1: int64[]
v2: int64[4] = arange(4, device=device(type='cpu'), pin_memory=False, dtype=torch.int64)
v3: int64[] = full((), 0, dtype=torch.int64)
v4: int64[] = bitwise_and.Scalar(v1, 4294967295)
v5: int64[] = __rshift__.Scalar(v1, 32)
v6: int64[] = bitwise_and.Scalar(v5, 4294967295)
v7: int64[] = __rshift__.Scalar(v6, 16)
v8: int64[] = bitwise_xor.Tensor(v6, v7)
v9: int64[] = mul.Tensor(v8, 569420461)
v10: int64[] = bitwise_and.Scalar(v9, 4294967295)
v11: int64[] = __rshift__.Scalar(v10, 15)
v12: int64[] = bitwise_xor.Tensor(v10, v11)
v13: int64[] = mul.Tensor(v12, 1935289751)
v14: int64[] = bitwise_and.Scalar(v13, 4294967295)
v15: int64[] = __rshift__.Scalar(v14, 15)
v16: int64[] = bitwise_xor.Tensor(v14, v15)
v17: int64[] = bitwise_xor.Tensor(v4, v16)
v18: int64[] = __rshift__.Scalar(v17, 16)
v19: int64[] = bitwise_xor.Tensor(v17, v18)
v20: int64[] = mul.Tensor(v19, 569420461)
v21: int64[] = bitwise_and.Scalar(v20, 4294967295)
v22: int64[] = __rshift__.Scalar(v21, 15)
v23: int64[] = bitwise_xor.Tensor(v21, v22)
v24: int64[] = mul.Tensor(v23, 1935289751)
v25: int64[] = bitwise_and.Scalar(v24, 4294967295)
v26: int64[] = __rshift__.Scalar(v25, 15)
v27: int64[] = bitwise_xor.Tensor(v25, v26)
v28: int64[] = shardwise.absorb(v27, v3)
v29: int64[4] = shardwise.absorb(v28, v2)
v30: int64[4] = __rshift__.Scalar(v29, 9)
v31: float32[4] = _to_copy(v30, dtype=torch.float32)
v32: float32[4] = add.Tensor(v31, 0.5)
v33: float32[4] = mul.Tensor(v32, 1.1920928955078125e-07)
v34: float32[4] = clamp(v33, None, 0.9999999403953552)
return v34""",
    )


def test_a_graph_without_draws_gets_no_seed():
    graph = traced(torch.neg, torch.ones(4))
    assert len(graph.arguments) == 1
