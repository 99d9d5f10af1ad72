"""Floats as whole numbers of a step, which is a power of two. Sums of those do not depend on their order."""

import functools

import torch
from torch import Tensor

from shardwise.kernels.exact import in_c
from shardwise.kernels.exact.blocks import blockwise
from shardwise.kernels.exact.trust import odd_sample, with_c
from shardwise.kernels.library import define

SUM_BITS = 36
LEAST_EXPONENT = -90  # so that the finest step is a normal float32
_HIGH = 2**31


def bits_for_sum(terms: int) -> int:
    """A sum that could overflow int64 gives up bits."""
    return SUM_BITS if terms <= 2 ** (62 - SUM_BITS) else 62 - int(terms - 1).bit_length()


def power_of_two(exponent: Tensor) -> Tensor:
    """For an int32 from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def _magnitude(source: Tensor, dim: list[int]) -> Tensor:
    return torch.maximum(source.amax(dim, keepdim=True).abs_(), source.amin(dim, keepdim=True).abs_())


def step_of(peak: Tensor, bits: int) -> Tensor:
    """`peak` is at most 127/128 of `2**bits` steps, as signed digits need. NaN if it is not finite."""
    step = ((peak.view(torch.int32) + 2**17) >> 23) & 255
    step = ((step.clamp_(min=LEAST_EXPONENT + 126) + (1 - bits)) << 23).view(torch.float32)
    return torch.where(peak < torch.inf, step, torch.nan)


def inverse(step: Tensor) -> Tensor:
    """Without a division, which a GPU's compiler may approximate."""
    return ((254 << 23) - step.view(torch.int32)).view(torch.float32)


def in_steps(source: Tensor, step: Tensor) -> Tensor:
    """Whole numbers, as float32. They mean nothing where the step is NaN."""
    return (source * inverse(step)).round_()


def _terms(source: Tensor, step: Tensor) -> Tensor:
    """Where the step is NaN, the low bits count the terms that could be +inf, and the high ones -inf."""
    counts = torch.where(source < torch.inf, 0, 1) + torch.where(source > -torch.inf, 0, _HIGH)
    return torch.where(step == step, in_steps(source, step).long(), counts)


def _finite_value(total: Tensor, *steps: Tensor) -> Tensor:
    return functools.reduce(Tensor.mul_, steps, total.double())


def _value(total: Tensor, step: Tensor, other: Tensor | None, shift: int) -> Tensor:
    if other is not None:
        return _finite_value(total, step.double() * 2.0**shift, other).float()
    rises, falls = total % _HIGH > 0, total >= _HIGH
    infinite = torch.where(rises == falls, torch.nan, torch.where(rises, torch.inf, -torch.inf)).float()
    return torch.where(step == step, _finite_value(total, step.double() * 2.0**shift).float(), infinite)


def _is_surely_finite(step: Tensor) -> bool:
    """Always false on a GPU, because reading the step would stall it."""
    return step.is_cpu and not step.isnan().any()


def _to_fixed(source: Tensor, step: Tensor) -> Tensor:
    return blockwise(in_steps if _is_surely_finite(step) else _terms, torch.int64, source, step)


def _from_fixed(total: Tensor, step: Tensor, other: Tensor | None, shift: int) -> Tensor:
    """Scale an integer total back to float32. A sum has one step, and a matmul has one for each operand."""
    if other is None and not _is_surely_finite(step):
        return _value(total, step, other, shift)
    steps = [step.double() * 2.0**shift, *([] if other is None else [other.double()])]
    return blockwise(_finite_value, torch.float32, total, *steps)


def canonical_form(source: Tensor) -> Tensor:
    """Give zeros and NaNs one bit pattern each, since devices disagree on the sign of a zero and the bits of a NaN."""
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[source.itemsize]
    bits = torch.where(source == 0, 0, source.view(kind))
    return torch.where(source != source, _NANS[source.dtype], bits).view(source.dtype)


def _canonical(source: Tensor) -> Tensor:
    return blockwise(canonical_form, source.dtype, source)


_NANS = {
    torch.float16: 0x7E00,
    torch.bfloat16: 0x7FC0,
    torch.float32: 0x7FC0 << 16,
    torch.float64: 0x7FF8 << 48,
}

magnitude = define(
    "magnitude(Tensor source, int[] dim) -> Tensor",
    with_c(_magnitude, in_c.magnitude, lambda: [(odd_sample(), [1])]),
    lambda source, dim: source.sum(dim, keepdim=True),
    lambda source, dim: source.abs().amax(dim, keepdim=True),
)
step_for = define(
    "step_for(Tensor peak, int bits) -> Tensor", step_of, lambda peak, _: torch.empty_like(peak), step_of
)
to_fixed = define(
    "to_fixed(Tensor source, Tensor step) -> Tensor",
    _to_fixed,
    lambda source, _: torch.empty_like(source, dtype=torch.int64),
    _terms,
)
from_fixed = define(
    "from_fixed(Tensor total, Tensor step, Tensor? other, int shift) -> Tensor",
    _from_fixed,
    lambda total, *_: torch.empty_like(total, dtype=torch.float32),
    _value,
)
canonical = define(
    "canonical(Tensor source) -> Tensor",
    with_c(_canonical, in_c.canonical, lambda: [(odd_sample(),)]),
    torch.empty_like,
    canonical_form,
)
