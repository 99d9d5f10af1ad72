"""Fuse a graph of ATen ops with Inductor."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.kernels.support import extension_fault, has_triton, starts_early, triton_fault


def fusion_fault(torch_device: torch.device) -> str | None:
    """Why Inductor cannot compile for this device, with the remedy."""
    if torch_device.type != "cuda":
        return extension_fault(os.environ.get("CXX", "g++"))
    if has_triton(torch_device):
        return None
    return triton_fault() or f"{torch_device} is too old for Triton; use a newer GPU"


def fuse(
    graph: torch.fx.Graph, examples: Sequence[Tensor], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The graph as a function of tensors that have the examples' shapes and strides."""
    is_early = options is None and len(examples) > 0 and all(map(_is_small_on_gpu, examples))
    own = (
        OPTIONS | SYMBOLIC_OPTIONS
        if any(isinstance(example, torch.SymInt) for example in examples)
        else OPTIONS
    )
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(),
        torch_compat.early_starts() if is_early else nullcontext(options or {}) as chosen,
    ):
        warnings.simplefilter("ignore")
        return torch_compat.inductor_compile(torch.fx.GraphModule({}, graph), examples, {**own, **chosen})


def _is_small_on_gpu(example: Any) -> bool:
    """Early starts save a microsecond on the GPU, and cost the host more than that outside a CUDA graph."""
    size = example.numel() if isinstance(example, Tensor) else None
    return type(size) is int and size <= LARGEST_EARLY and starts_early(example.device)


LARGEST_EARLY = 2**18  # a row of logits
# A pool of compiling processes would outlive a killed caller, and a segment has few kernels.
OPTIONS: dict[str, Any] = {"compile_threads": 1}
# A sum over a token's 8 experts is then element-wise, and three times as fast.
OPTIONS |= {"unroll_reductions_threshold": 9}
# To choose this kernel for a norm's gradients, Inductor guards on a count of rows that batches often cross.
SYMBOLIC_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
# Without this, the order of a sum is that of whichever kernel was timed fastest.
REPEATABLE_OPTIONS: dict[str, Any] = {"deterministic": True}
EXACT_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # on a GPU it also prevents fused multiply-adds
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
}
