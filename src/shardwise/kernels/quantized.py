"""Narrow weights: bytes of codes, with a scale and perhaps a zero point for each block.

A matrix has a row for each output. Four-bit codes lie two in a byte along the row, the lower half first. The size of
the blocks follows from the shapes, so each op works on any shard that keeps its blocks whole.
"""

import math

import torch
from torch import Tensor

from shardwise.kernels.library import define
from shardwise.kernels.support import runs_triton

UINT4, UINT8, INT8, FP8, FP4 = "uint4", "uint8", "int8", "fp8", "fp4"  # the kinds of codes
W8A8 = "w8a8"  # FP8 codes, for whose matmuls the activations may be rounded to FP8 too
_MIDDLES = {UINT4: 8, UINT8: 128}  # the zero point of a symmetric weight
_LARGEST_FP8 = 448
# Larger weights are made in pieces, which bounds the float32 temporaries. On a CPU those then stay in its cache.
_ELEMENTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}


def codes_per_byte(kind: str) -> int:
    return 2 if kind in (UINT4, FP4) else 1


def _halves(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _numbers(codes: Tensor, kind: str) -> Tensor:
    """The bits of a narrow float are moved into a float16, so that chips without those types can read them."""
    if kind in (FP8, W8A8):
        bits = (
            codes.view(torch.int8).to(torch.int16) << 7
        )  # that repeats the sign in the highest bit of the exponent
        return (bits & ~0x4000).view(torch.float16).float() * 2.0**8
    if kind == FP4:
        bits = _halves(codes).to(torch.int16)
        return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 2.0**14
    return (_halves(codes) if kind == UINT4 else codes.view(torch.int8) if kind == INT8 else codes).float()


def _dequantized(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, kind: str, dtype: torch.dtype
) -> Tensor:
    """`groups` names each column's block, where the blocks are not stretches. Scales in bytes are powers of two."""
    numbers = _numbers(codes, kind)

    def by_row(part: Tensor) -> Tensor:
        repeats = numbers.shape[-2] // part.shape[-2]
        return part.unsqueeze(-2).expand(*part.shape[:-1], repeats, -1).flatten(-3, -2)

    def by_block(part: Tensor) -> Tensor:
        return (by_row(part) if groups is None else by_row(part).gather(-1, by_row(groups).long()))[..., None]

    factors = (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
    factors = by_block(factors)
    blocks = numbers.unflatten(-1, (factors.shape[-2], -1))
    if zeros is not None or kind in _MIDDLES:
        blocks = blocks - (_MIDDLES[kind] if zeros is None else by_block(zeros.float()))
    return (blocks * factors).flatten(-2).to(dtype)


def _fake_dequantized(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, kind: str, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], codes.shape[-1] * codes_per_byte(kind)), dtype=dtype)


def has_kernels(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None) -> bool:
    """Whether the parts lie as Triton's kernels read them."""
    is_dense = all(part is None or part.is_contiguous() for part in (codes, scales, zeros, groups))
    has_plain_zeros = zeros is None or (zeros.shape == scales.shape and not zeros.is_floating_point())
    is_stack = all(part is None or part.shape[:-2] == codes.shape[:-2] for part in (scales, groups))
    return is_dense and has_plain_zeros and is_stack and codes.ndim <= 3 and codes.numel() > 0


def _dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, kind: str, dtype: torch.dtype
) -> Tensor:
    if runs_triton(codes.new_empty(1, dtype=dtype), codes) and has_kernels(codes, scales, zeros, groups):
        from shardwise.kernels.triton_weights import Matrix, widened

        with torch.cuda.device(codes.device):
            return widened(Matrix(codes, scales, zeros, groups, kind), dtype)

    def fill(out: Tensor, *parts: Tensor | None) -> None:
        for dim in range(out.ndim - 1) if out.numel() > _ELEMENTS_AT_ONCE[out.device.type] else ():
            sizes = (part.shape[dim] for part in parts if part is not None and part.shape[dim] > 1)
            if (count := math.gcd(*sizes)) > 1:
                for start, stop in ((0, count // 2), (count // 2, count)):
                    fill(*(_stretch(part, dim, start, stop, count) for part in (out, *parts)))  # type: ignore[arg-type]
                return
        out.copy_(_dequantized(*parts, kind, torch.float32))  # type: ignore[arg-type,call-arg]

    fill(out := _fake_dequantized(codes, scales, zeros, groups, kind, dtype), codes, scales, zeros, groups)
    return out


def _stretch(part: Tensor | None, dim: int, start: int, stop: int, count: int) -> Tensor | None:
    if part is None or part.shape[dim] == 1:
        return part
    step = part.shape[dim] // count
    return part.narrow(dim, start * step, (stop - start) * step)


dequantize = define(
    "dequantize(Tensor codes, Tensor scales, Tensor? zeros, Tensor? groups, str kind, ScalarType dtype) -> Tensor",
    _dequantize,
    _fake_dequantized,
    _dequantized,
)


def _to_codes(weight: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points, by rounding to the nearest. Each step rounds alike on all devices."""
    blocks = weight.float().unflatten(-1, (-1, block))
    least, most = blocks.amin(-1, True).clamp(max=0), blocks.amax(-1, True).clamp(min=0)
    if kind == UINT4:
        scales = ((most - least) * (1 / 15)).clamp(min=2.0**-100).bfloat16()
        zeros = (-least / scales).round().clamp(0, 15)
        codes = _pack(((blocks / scales).round() + zeros).clamp(0, 15).to(torch.uint8).flatten(-2))
    else:
        limit = 127 if kind == INT8 else _LARGEST_FP8
        scales = (torch.maximum(most, -least) * (1 / limit)).clamp(min=2.0**-100)
        zeros, scaled = torch.zeros_like(scales), (blocks / scales).clamp(-limit, limit).flatten(-2)
        codes = (scaled.round().to(torch.int8) if kind == INT8 else scaled.to(torch.float8_e4m3fn)).view(
            torch.uint8
        )
    return codes, scales[..., 0], zeros[..., 0].to(torch.uint8)


def _pack(fields: Tensor) -> Tensor:
    return fields[..., ::2] | fields[..., 1::2] << 4


def _unpack(words: Tensor, bits: int, is_interleaved: bool) -> Tensor:
    """The fields of 32-bit words, the lowest first. AWQ interleaves them: a word has its even fields, then its odd."""
    fields = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    fields = _halves(fields) if bits == 4 else fields
    return fields.unflatten(-1, (-1, 2, 4)).mT.flatten(-3) if is_interleaved else fields.clone()


to_codes = define(
    "to_codes(Tensor weight, str kind, int block) -> (Tensor, Tensor, Tensor)", _to_codes, _to_codes
)
pack = define("pack(Tensor fields) -> Tensor", _pack, _pack)
unpack = define("unpack(Tensor words, int bits, bool is_interleaved) -> Tensor", _unpack, _unpack)
IN_BLOCKS = (dequantize, to_codes, pack, unpack)
