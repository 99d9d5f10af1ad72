"""Recipes for quantized weights whose files are not there. They have the right parts, all ones, which serves a plan."""

import math
import re
from typing import Any, NamedTuple

import torch

from shardwise.hf.formats import Settings, schemes_of
from shardwise.hf.narrow import Parts, matrices, transposed
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Value, aten
from shardwise.kernels.quantized import FP4, FP8, INT8, UINT4, UINT8, W8A8, codes_per_byte
from shardwise.runtime.stored import Stored


class _Form(NamedTuple):
    """A block's `height` or `width` below 1 stands for the whole dimension."""

    kind: str
    height: int
    width: int
    scales: torch.dtype
    has_zeros: bool = False
    has_groups: bool = False


def _form(settings: Settings, dtype: torch.dtype) -> _Form:
    """Of several schemes, the first."""
    method = settings["quant_method"]
    if method == "mxfp4":
        return _Form(FP4, 1, 32, torch.uint8)
    if method in ("awq", "gptq"):
        kind, is_ordered = UINT8 if settings.get("bits") == 8 else UINT4, bool(settings.get("desc_act"))
        return _Form(kind, 1, settings.get("group_size") or 128, torch.float16, True, is_ordered)
    if method != "compressed-tensors":
        height, width = settings.get("weight_block_size") or (int(method != "fp8"), 0)
        return _Form(W8A8, height, width, torch.float32)
    scheme = schemes_of(settings)[0]
    height, width = scheme.get("block_structure") or (
        int(scheme.get("strategy") != "tensor"),
        scheme.get("group_size") or 0,
    )
    if scheme.get("type") == "float":
        return _Form(W8A8 if scheme["input_activations"] else FP8, height, width, dtype)
    is_ordered = scheme.get("actorder") in ("group", "dynamic", True)
    kind = UINT4 if scheme.get("num_bits") == 4 else INT8
    return _Form(kind, height, width, dtype, not scheme.get("symmetric", True), is_ordered)


def _is_left_out(path: str, settings: Settings) -> bool:
    """Configs name such layers by a part of their path, with stars, or by a regular expression."""
    lists = (settings.get(key) or () for key in ("ignore", "ignored_layers", "modules_to_not_convert"))
    patterns = (
        name[3:] if name.startswith("re:") else rf"(.*\.)?{'.*'.join(map(re.escape, name.split('*')))}(\.|$)"
        for names in lists
        for name in names
    )
    return any(re.match(pattern, path) for pattern in patterns)


def _ones(builder: Builder, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    """Each call gives a value of its own."""
    own = Builder()
    own.emit(aten.full.default, shape, dtype, shape, 1, dtype=dtype)
    builder.nodes += own.nodes
    return own.nodes[0].result


def _stored(builder: Builder, output: Value) -> Stored:
    return Stored(Graph((), {}, {}, tuple(builder.nodes), (output,)), {})


def blank_weights(model: Any, settings: Settings | None) -> dict[str, Stored]:
    """For the matrices of the model's layers, quantized as the config says."""
    recipes = {}
    for key, is_transposed in matrices(model):
        builder, weight = Builder(), model.get_parameter(key)
        is_plain = settings and settings["quant_method"] == "mxfp4" and weight.ndim == 2
        if not settings or is_plain or _is_left_out(key.rpartition(".")[0], settings):
            recipes[key] = _stored(builder, _ones(builder, tuple(weight.shape), weight.dtype))
            continue
        form = _form(settings, weight.dtype)
        *stack, rows, columns = (weight.mT if is_transposed else weight).shape
        blocks = (
            *stack,
            rows // math.gcd(rows, max(0, form.height)),
            columns // math.gcd(columns, max(0, form.width)),
        )
        parts = Parts(
            _ones(builder, (*stack, rows, columns // codes_per_byte(form.kind)), torch.uint8),
            _ones(builder, blocks, form.scales),
            _ones(builder, blocks, torch.uint8) if form.has_zeros else None,
            _ones(builder, (*stack, 1, columns), torch.int32) if form.has_groups else None,
            form.kind,
        )
        output = parts.dequantized(builder, weight.dtype)
        recipes[key] = _stored(builder, transposed(builder, output) if is_transposed else output)
    return recipes
