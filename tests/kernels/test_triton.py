"""The Triton kernels without a GPU: in Triton's interpreter, and compiled for an H100 and for older GPUs."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("triton")

INTERPRETED = """
import torch
from shardwise.kernels.exact import attention
from shardwise.kernels.exact import matmuls as products
from shardwise.kernels.exact.triton_softmax import fused_weights

assert all(products.fused_kernel_agrees(torch.device("cpu"), count) for count in (2, 3, 4))
assert attention.agrees(attention._in_triton, torch.device("cpu"))

query, key, value = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 150, 8), torch.randn(2, 2, 150, 6)
masks = [torch.randn(shape).log().nan_to_num(-torch.inf) for shape in ((2, 1, 5, 150), (1, 4, 1, 150))]
expected = [attention.exact_attention(query, key, value, each, None, 0.4) for each in masks]
attention._weigher = lambda _: fused_weights
for mask, result in zip(masks, expected):
    assert torch.equal(attention.exact_attention(query, key, value, mask, None, 0.4), result)

from shardwise.kernels.triton_sum import fused_sum

wholes = torch.randn(3, 4, 6, 200)
for cut in (lambda x: x, lambda x: x[:, 2:5], lambda x: x[..., 7:90], lambda x: x[:, 1:4, ::2], lambda x: x.mT):
    parts = list(map(cut, wholes))
    fused_sum(parts, out := torch.empty(parts[0].shape))
    assert torch.equal(out, parts[0] + parts[1] + parts[2])

from shardwise.kernels.triton_sum import sum_of_rows

parts, wanted, rows = torch.randn(3, 5, 70), torch.rand(5, 3) < 0.5, torch.tensor([1, 4])
expected = (parts * wanted.T[..., None]).sum(0)
for own in (None, rows):
    sum_of_rows(list(parts), wanted, own, out := torch.empty(5 if own is None else 2, 70))
    torch.testing.assert_close(out, expected if own is None else expected[rows])

from shardwise.kernels.optimizers import Adam, adam_
from shardwise.kernels.triton_adam import fused_adam

for is_decoupled, factor in ((True, torch.tensor(0.5)), (False, None)):
    settings, gradient = Adam(0.01, 0.1, 0.9, 0.99, 1e-6, is_decoupled, 3, 2.0, False), torch.randn(3000).half()
    expected = (found := torch.rand(3, 3000)).clone()
    fused_adam(found[0], gradient, factor, found[1], found[2], settings)
    adam_(list(expected), [gradient, *([] if factor is None else [factor])], settings)
    torch.testing.assert_close(found, expected)

from shardwise.kernels.triton_skinny_gemm import fused_skinny_gemm

for rows, terms, has_bias in ((1, 1100, True), (1, 512, False), (3, 300, True), (16, 512, False), (37, 300, True)):
    left, rights = torch.randn(rows, terms), [torch.randn(each, terms + 5)[:, :terms].T for each in (33, 16, 70)]
    biases = [torch.randn(each.shape[1]) * has_bias for each in rights]
    for found, right, bias in zip(fused_skinny_gemm(left, rights, biases * has_bias), rights, biases):
        torch.testing.assert_close(found, left @ right + bias, atol=1e-3, rtol=0)

import weight_kernels

weight_kernels.check_experts("cpu", torch.float32)
weight_kernels.check_many_rows("cpu", torch.float16)
weight_kernels.check_choices("cpu")
for form in weight_kernels.FORMS:
    weight_kernels.check_narrow("cpu", torch.float16, form)

from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.triton_packed import packed_backward, packed_forward

for causal, rows, keys in ((True, 150, 150), (False, 70, 131)):
    starts = torch.randint(keys + 1, (2, 1, rows, 1)).sort(2).values.int()
    starts = starts.minimum(torch.arange(rows).int()[:, None]) if causal else starts
    operands = torch.randn(2, 4, rows, 24), *torch.randn(2, 2, 2, keys, 24), starts, causal, 0.3
    saved = *attention_forward(*operands), torch.randn(2, 4, rows, 24)
    found = *packed_forward(*operands), *packed_backward(*operands, *saved)
    for one, other in zip(found, (*saved[:2], *attention_backward(*operands, *saved))):
        assert torch.allclose(one, other, atol=1e-4)

from paged import CASES, by_definition, paged_step
from shardwise.kernels.triton_paged import attend_in_triton

for case in CASES:
    expected = by_definition(*(operands := paged_step(*case)))
    attend_in_triton(found := torch.full_like(expected, torch.nan), *operands)
    torch.testing.assert_close(found, expected)
"""


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) >= "2.4.0", reason="the interpreter needs an older NumPy"
)
def test_the_interpreted_kernels_give_the_bits_of_the_plain_code():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # or the kernels would use the instructions of this host's GPU
    assert (
        subprocess.run([sys.executable, "-W", "ignore", "-c", INTERPRETED], env=environment).returncode == 0
    )


def compiled(kernel, types, constants, capability=90, **options):
    import triton
    from triton.backends.compiler import GPUTarget

    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    with mock.patch.object(
        triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: target)
    ):
        return triton.compile(source, target, options)


def assembly(kernel, types, constants, **options):
    return compiled(kernel, types, constants, **options).asm["ptx"]


def test_the_matmul_uses_the_int8_tensor_cores():
    from shardwise.kernels.exact.triton_matmul import _kernel

    types = {"left": "*i8", "right": "*i8", "steps": "*fp32", "others": "*fp32", "out": "*fp32"}
    constants = {"count": 3, "scales": True, "height": 128, "width": 64, "depth": 64, "group": 8}
    assert ".s32.s8.s8" in assembly(_kernel, types, constants, num_warps=4, num_stages=3)


def test_the_softmax_joins_no_roundings_and_keeps_subnormals():
    from shardwise.kernels.exact.triton_softmax import _kernel

    types = dict.fromkeys(("mask", "steps", "own_steps"), "*fp32") | dict.fromkeys(
        ("positions", "totals"), "*i64"
    )
    types |= {"dots": "*fp64", "scale": "fp32", "mask_strides": ("i32",) * 5}
    constants = {"has_mask": True, "has_positions": True, "tile": 512}
    text = assembly(_kernel, types, constants, enable_fp_fusion=False)
    assert "mul.rn.f32" in text and "fma." not in text and ".ftz" not in text


@pytest.mark.parametrize(
    ("capability", "kind", "shared_kibibytes"), [(75, "fp16", 64), (75, "fp32", 64), (86, "bf16", 99)]
)
def test_the_kernels_fit_older_gpus(capability, kind, shared_kibibytes):
    from shardwise.kernels import triton_adam, triton_attention, triton_experts, triton_paged, triton_weights

    types = dict.fromkeys(("left", "right", "out", "query", "key", "value", "mask"), f"*{kind}")
    types |= {"routing": "*i32", "layout": ("i32",) * 9, "repeats": ("i32",) * 2}
    itemsize, kernels = int(kind[2:]) // 8, []
    for rows, codes in ((1, "uint4"), (64, "fp8"), (4096, "wide")):
        tile = triton_weights.tiling(rows, codes, itemsize, shared_kibibytes * 1024)
        options = {name: tile.pop(name) for name in ("num_warps", "num_stages")}
        own = {
            "pointers": (f"*{kind}" if codes == "wide" else "*u8", "*fp32", "*u8", "*i32"),
            "repeats": "i32",
        }
        constants = tile | {
            "slots": 64,
            "tiles": None,
            "by_columns": True,
            "form": (codes, 4096, True, False, 32, 32),
        }
        kernels.append(compiled(triton_experts._matmul, types | own, constants, capability, **options))
    kernels.append(compiled(triton_experts._outer, types, tile, capability, **options))
    numbers = dict.fromkeys(triton_adam._kernel.arg_names[6:-2], "fp32") | {
        "size": "i32",
        "gradient": f"*{kind}",
    }
    numbers |= dict.fromkeys(("weight", "mean", "square", "factor"), "*fp32")
    kernels.append(compiled(triton_adam._kernel, numbers, {"has_factor": True, "block": 2048}, capability))
    types |= {f"{name}_strides": ("i32",) * 4 for name in ("query", "key", "value", "mask")}
    types |= dict.fromkeys(("sums", "peaks", "totals"), "*fp32") | {"scale": "fp32", "rows": "i32"}
    for width in (256 // itemsize, 256):
        sizes = {
            "width": width,
            "padded": width,
            "tile": 64 if width * itemsize <= 256 else 16,
            "most_rows": 16,
        }
        kernels.append(compiled(triton_attention._stretch, types, sizes, capability, num_stages=2))
        is_light, paged = width * itemsize <= 256, triton_paged._attend
        sizes |= dict.fromkeys(("value_width", "padded_values"), width) | {"height": 64 if is_light else 16}
        sizes |= dict.fromkeys(("groups", "repeats", "padded_repeats", "tokens"), 4) | {"page_size": 16}
        sizes |= {"window": 128, "softcap": 30.0, "has_sinks": True, "is_stretched": False}
        own = dict.fromkeys(("cache", "sinks"), f"*{kind}") | {
            "table": "*i32",
            "rows": "*i64",
            "positions": "*i64",
        }
        del sizes["most_rows"]
        kernels.append(compiled(paged, types | own, sizes, capability, num_stages=2))
    assert max(kernel.metadata.shared for kernel in kernels) <= shared_kibibytes * 1024


@pytest.mark.parametrize("width", [64, 128, 256])
def test_packed_attention_fits_a_consumer_gpu(width):
    from shardwise.kernels import triton_packed

    constants = triton_packed.tiling(width) | {"causal": True}
    stages = constants.pop("num_stages")
    for kernel in (triton_packed._forward, triton_packed._of_queries, triton_packed._of_keys):
        tensors = [name.removesuffix("_strides") for name in kernel.arg_names if name.endswith("_strides")]
        types = dict.fromkeys(tensors, "*bf16") | {f"{name}_strides": ("i32",) * 4 for name in tensors}
        types |= {"starts": "*i32", "row_stops": "*i32", "sums": "*fp32", "deltas": "*fp32", "scale": "fp32"}
        assert compiled(kernel, types, constants, 86, num_stages=stages).metadata.shared <= 99 * 1024
