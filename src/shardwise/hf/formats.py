"""The formats of quantized checkpoints. A layer's tensors become the recipe of the one weight that they stand for.

A layer's tensors say whether it is quantized, since configs name the others in many ways. Scales for activations or
for the cache are passed over, because those stay in the model's own type.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardwise.base.errors import Error
from shardwise.hf.narrow import Parts, refined, transposed
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Value, aten
from shardwise.kernels.quantized import FP4, FP8, INT8, UINT4, UINT8, W8A8, pack, unpack
from shardwise.runtime.stored import Stored
from shardwise.runtime.tensor_file import FileTensor

Settings = Mapping[str, Any]
_UNSET: tuple[Any, ...] = (None, False, {}, [], "")
_PACKINGS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# By method, the values that a setting may have if it is set. Any other would give the numbers another meaning.
_ALLOWED: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",)},
    "fbgemm_fp8": {},
    "compressed-tensors": {
        "format": (*_PACKINGS, "mixed-precision"),
        "transform_config": (),
        "moe_sparsity_config": (),
    },
    "awq": {
        "bits": (4,),
        **dict.fromkeys(("version", "format"), ("gemm",)),
        "backend": ("auto", "autoawq"),
    },
    "gptq": {
        "bits": (4, 8),
        **dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2")),
        "pack_dtype": ("int32",),
        **dict.fromkeys(("is_marlin_format", "adapter", "rotation"), ()),
    },
    "mxfp4": {},
}
_ALLOWED_IN_GROUP = {
    "format": _PACKINGS,
    "num_bits": (4, 8),
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block"),
}
_IN_BYTES = (torch.float8_e4m3fn, torch.float8_e8m0fnu)
_PASSED_OVER = ("bias", "weight_shape", "input_", "output_", "activation_scale")


def check_settings(settings: Any, name: str) -> None:
    """Refuse a `quantization_config` by the name of what is not supported."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _ALLOWED:
        raise Error(
            f"{name} is quantized ({method or 'unknown'}), which is not supported; use the full weights, or one of "
            + ", ".join(_ALLOWED)
        )
    checks: list[tuple[Settings, Mapping[str, tuple[Any, ...]]]] = [(settings, _ALLOWED[method])]
    checks += [(scheme, _ALLOWED_IN_GROUP) for scheme in schemes_of(settings)]
    sparsity = {"sparsity_config": (settings.get("sparsity_config") or {}).get("format")}
    checks.append((sparsity, {"sparsity_config": ("dense",)}))
    for given, allowed in checks:
        for key, values in allowed.items():
            value = given.get(key)
            if value not in _UNSET and (value.lower() if isinstance(value, str) else value) not in values:
                raise Error(
                    f"{name} is quantized ({method}) with {key}={value!r:.60}, which is not supported; use the "
                    "full weights, or another variant"
                )
    if method == "awq" and not settings.get("zero_point", True):
        raise Error(
            f"{name} is quantized (awq) without zero points, which is not supported; use another variant"
        )


def schemes_of(settings: Settings) -> list[Settings]:
    """Those of compressed-tensors, for weights."""
    groups = (settings.get("config_groups") or {}).values()
    return [
        group["weights"] | {key: group.get(key) for key in ("format", "input_activations")}
        for group in groups
        if group.get("weights")
    ]


class _Layer:
    """The stored tensors whose keys have one prefix, by what follows it."""

    def __init__(self, prefix: str, entries: Mapping[str, FileTensor], settings: Settings) -> None:
        self.prefix, self.entries, self.settings = prefix, entries, settings
        self.builder, self.taken = Builder(), dict[str, FileTensor]()

    def refusal(self, what: str) -> Error:
        return Error(
            f"{self.prefix}{what} in this {self.settings['quant_method']} checkpoint, which is not supported; "
            "use another variant, or restore its files if they are damaged"
        )

    def take(self, suffix: str, *types: torch.dtype, rank: int | None = 2) -> Value:
        """Without `types` it must hold scales. Narrow floats are taken as their bytes."""
        if (entry := self.entries.get(suffix)) is None:
            raise self.refusal(f"{suffix} is missing")
        value = entry.value
        types = types or (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8)
        if value.dtype not in types or rank not in (None, value.ndim) or not value.numel:
            raise self.refusal(f"{suffix} is {value}")
        return self.viewed(suffix, value.shape, torch.uint8 if value.dtype in _IN_BYTES else value.dtype)

    def matrix(self, suffix: str, *types: torch.dtype) -> Value:
        """Scales or zero points. One for the tensor, or one for each row, becomes a column."""
        value = self.take(suffix, *types, rank=None)
        return value if value.ndim == 2 else self.viewed(suffix, (value.numel, 1), value.dtype)

    def viewed(self, suffix: str, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
        """The same bytes."""
        self.taken[suffix] = replace(self.entries[suffix], value=Value(shape, dtype))
        return self.taken[suffix].value

    def unpacked(self, words: Value, bits: int, is_interleaved: bool = False) -> Value:
        shape = words.shape[0], words.shape[1] * 32 // bits
        return self.builder.emit(unpack, shape, torch.uint8, words, bits, is_interleaved)

    def transposed(self, value: Value) -> Value:
        return transposed(self.builder, value)

    def groups(self, suffix: str, columns: int, count: int, is_ordered: bool) -> Value | None:
        """Each column's block, unless the blocks are equal stretches anyway."""
        if suffix not in self.entries:
            return None
        self.take(suffix, torch.int32, rank=1)
        groups = self.entries[suffix].mapped()
        if len(groups) != columns or groups.max() >= count:
            raise self.refusal(f"{suffix} does not fit the weight")
        is_plain = groups.equal(torch.arange(columns, dtype=torch.int32) // (columns // count or 1))
        if groups.min() < 0 or (is_plain and not is_ordered):
            return None
        return self.viewed(suffix, (1, columns), torch.int32)

    def in_even_blocks(self, parts: Parts, heights: list[int], widths: list[int]) -> Parts:
        """Where the config's size leaves the last block short, all blocks become smaller."""
        if parts.zeros and parts.zeros.shape != parts.scales.shape:
            raise self.refusal("weight has zero points that do not fit its scales")
        for dim, blocks in enumerate([[1, *heights], widths][: 1 if parts.groups else 2]):
            size, count = parts.shape[dim], parts.scales.shape[dim]
            fitting = [block for block in (size, *blocks) if block > 0 and -(-size // block) == count]
            if not fitting:
                raise self.refusal("weight has scales that do not fit the blocks in config.json")
            block = min(fitting, key=lambda block: size % block)
            scales, zeros = (
                part and refined(self.builder, part, dim, size, block, math.gcd(size, block))
                for part in (parts.scales, parts.zeros)
            )
            parts = parts._replace(scales=scales or parts.scales, zeros=zeros)
        return parts

    def stored(self, weight: Value) -> Stored:
        tensors = {self.prefix + suffix: entry for suffix, entry in self.taken.items()}
        inputs = {key: entry.value for key, entry in tensors.items()}
        recipe = Graph((), inputs, self.builder.constants, tuple(self.builder.nodes), (weight,))
        return Stored(recipe, tensors).only(weight)


def _in_bytes(layer: _Layer) -> Parts:
    """FP8 of any method, and compressed-tensors' int8. Despite its name, `weight_scale_inv` is multiplied."""
    settings, schemes = layer.settings, schemes_of(layer.settings)
    codes = layer.take("weight", torch.float8_e4m3fn, *[torch.int8] * bool(schemes))
    float_kind = W8A8 if all(scheme["input_activations"] for scheme in schemes) else FP8
    kind = INT8 if codes.dtype == torch.int8 else float_kind
    names = [name for name in ("weight_scale_inv", "weight_scale", "scale") if name in layer.entries]
    scales = layer.matrix(next(iter(names), "weight_scale"))
    zeros = layer.matrix("weight_zero_point", torch.int8) if "weight_zero_point" in layer.entries else None
    groups = layer.groups("weight_g_idx", codes.shape[1], scales.shape[1], False)
    blocks = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    heights, widths = ([block[dim] for block in blocks if block] for dim in (0, 1))
    parts = Parts(layer.viewed("weight", codes.shape, torch.uint8), scales, zeros, groups, kind)
    return layer.in_even_blocks(parts, heights, widths + _group_sizes(settings))


def _group_sizes(settings: Settings) -> list[int]:
    return [scheme.get("group_size") or 0 for scheme in (settings, *schemes_of(settings))]


def _compressed(layer: _Layer) -> Parts:
    """Codes are packed along the rows, and zero points along the columns. Both have 8 or 128 added."""
    words, schemes = layer.take("weight_packed", torch.int32), schemes_of(layer.settings)
    widths = {scheme.get("num_bits") for scheme in schemes}
    if len(widths) > 1:
        layer.take("weight_shape", torch.int32, torch.int64, rank=1)
        widths = {32 * words.shape[1] / int(layer.entries["weight_shape"].mapped()[-1])}
    if widths not in ({4}, {8}):
        raise layer.refusal("weight_packed has neither 4 nor 8 bits")
    bits, scales = (4 if 4 in widths else 8), layer.matrix("weight_scale")
    zeros = None
    if "weight_zero_point" in layer.entries or not any(scheme.get("symmetric", True) for scheme in schemes):
        zeros = layer.transposed(
            layer.unpacked(layer.transposed(layer.take("weight_zero_point", torch.int32)), bits)
        )
        zeros = layer.builder.slice(zeros, 0, 0, min(zeros.shape[0], words.shape[0]))
    codes = layer.viewed("weight_packed", (words.shape[0], 4 * words.shape[1]), torch.uint8)
    is_ordered = any(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes)
    groups = layer.groups("weight_g_idx", words.shape[1] * 32 // bits, scales.shape[1], is_ordered)
    parts = Parts(codes, scales, zeros, groups, UINT4 if bits == 4 else UINT8)
    return layer.in_even_blocks(parts, [], _group_sizes(layer.settings))


def _awq(layer: _Layer) -> Parts:
    """All tensors have a column for each output, and codes and zero points are packed along the outputs."""
    fields, zeros = (
        layer.transposed(layer.unpacked(layer.take(name, torch.int32), 4, True))
        for name in ("qweight", "qzeros")
    )
    codes = layer.builder.emit(pack, (fields.shape[0], fields.shape[1] // 2), torch.uint8, fields)
    parts = Parts(codes, layer.transposed(layer.take("scales")), zeros, None, UINT4)
    return layer.in_even_blocks(parts, [], _group_sizes(layer.settings))


def _gptq(layer: _Layer) -> Parts:
    """As AWQ, but the codes are packed along the inputs. Version 1 has taken 1 from each zero point, in whole words."""
    words, zeros, settings = (
        layer.take("qweight", torch.int32),
        layer.take("qzeros", torch.int32),
        layer.settings,
    )
    scales = layer.transposed(layer.take("scales"))
    if (bits := 32 * zeros.shape[1] // words.shape[1]) not in (4, 8):
        raise layer.refusal(f"qweight has {bits} bits")
    if str(settings.get("checkpoint_format") or settings.get("format")).lower() != "gptq_v2":
        ones = 0x11111111 if bits == 4 else 0x01010101
        zeros = layer.builder.emit(aten.add.Tensor, zeros.shape, zeros.dtype, zeros, ones)
    is_ordered, columns = bool(settings.get("desc_act")), words.shape[0] * 32 // bits
    if is_ordered:
        layer.take("g_idx", torch.int32, rank=1)
    parts = Parts(
        layer.unpacked(layer.transposed(words), 8),
        scales,
        layer.transposed(layer.unpacked(zeros, bits)),
        layer.groups("g_idx", columns, scales.shape[1], is_ordered),
        UINT4 if bits == 4 else UINT8,
    )
    by_index = [columns // scales.shape[1]] * ("g_idx" in layer.entries)
    return layer.in_even_blocks(parts, [], by_index or _group_sizes(settings))


def _mxfp4(layer: _Layer) -> Parts:
    """A stack of experts. Each block has 16 bytes of codes, and a power of two."""
    blocks, scales = layer.take("blocks", torch.uint8, rank=4), layer.take("scales", torch.uint8, rank=3)
    if blocks.shape != (*scales.shape, 16):
        raise layer.refusal("blocks does not fit its scales")
    codes = layer.viewed("blocks", (*scales.shape[:2], 16 * scales.shape[2]), torch.uint8)
    return Parts(codes, scales, None, None, FP4)


def _uncompressed(layer: _Layer) -> Parts:
    raise layer.refusal("weight has scales but no codes")


def _scaled_activation(layer: _Layer) -> Parts:
    raise layer.refusal("scales divide an activation")


def _stacked(layer: _Layer) -> Parts:
    raise layer.refusal("* are stacks of experts in FP8")


def _reader(method: str, entries: Mapping[str, FileTensor]) -> Callable[[_Layer], Parts] | None:
    if method == "awq" and entries.keys() == {"scales"} and entries["scales"].value.ndim == 1:
        return _scaled_activation
    if any(entry.value.ndim == 3 and entry.value.dtype == torch.float8_e4m3fn for entry in entries.values()):
        return _stacked
    if method == "mxfp4":
        return _mxfp4 if "blocks" in entries else None
    if method in ("awq", "gptq"):
        return (
            None if entries.keys().isdisjoint(("qweight", "scales")) else _awq if method == "awq" else _gptq
        )
    if "weight_packed" in entries:
        return _compressed
    if "weight" in entries and entries["weight"].value.dtype.itemsize == 1:
        return _in_bytes
    return None if entries.keys().isdisjoint(("weight_scale", "weight_scale_inv")) else _uncompressed


def decoded(
    entries: Mapping[str, FileTensor], settings: Settings | None, dtype: torch.dtype
) -> dict[str, Stored]:
    """The tensors of the checkpoint as it would be without quantization."""
    if not settings:
        return {key: Stored.of(key, entry) for key, entry in entries.items()}
    method, layers = settings["quant_method"], defaultdict[str, dict[str, FileTensor]](dict)
    for key, entry in entries.items():
        cut = key.rfind("_" if method == "mxfp4" else ".") + 1
        layers[key[:cut]][key[cut:]] = entry
    tensors = {}
    for prefix, own in layers.items():
        if read := _reader(method, own):
            weight = read(layer := _Layer(prefix, own, settings)).dequantized(layer.builder, dtype)
            if method == "mxfp4":
                tensors[prefix[:-1]] = layer.stored(layer.transposed(weight))
            else:
                tensors[f"{prefix}weight"] = layer.stored(weight)
            own = {suffix: entry for suffix, entry in own.items() if suffix not in layer.taken}
            if unknown := [suffix for suffix in own if not suffix.startswith(_PASSED_OVER)]:
                raise layer.refusal(f"{unknown[0]} has an unknown meaning")
        tensors |= {prefix + suffix: Stored.of(prefix + suffix, entry) for suffix, entry in own.items()}
    return tensors
