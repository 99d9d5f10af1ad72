"""Matmuls on signed 8-bit digits.

An operand is (..., rows, digits, terms). A left one has its most significant digit first and a right one last, so
that all products of digits of one significance make one integer matmul.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.base import torch_compat
from shardwise.kernels.exact import in_c
from shardwise.kernels.exact.blocks import block_elements, blocks
from shardwise.kernels.exact.fixed_point import in_steps, step_of
from shardwise.kernels.exact.trust import is_trusted, sample, with_c
from shardwise.kernels.experts import rows_by_expert
from shardwise.kernels.library import define

MOST_INT32_TERMS = 2**17 - 8
TERMS_IN_FLOAT64 = 2**12  # four digits reach 2**40 for each term
ELEMENTS_IN_TILE = 2**19  # of a result; a smaller matmul is slower, and a larger one leaves a CPU's cache


def bits_for(count: int) -> int:
    return 8 * count - 1


def shift_for(count: int) -> int:
    """The products that are left out are the least significant, so a total counts in units of 2 to this power."""
    return 8 * (count - 1)


def most_terms(count: int) -> int:
    """The longest sum that cannot overflow int64."""
    return 2 ** (48 - shift_for(count))


def _planes(source: Tensor, step: Tensor, count: int, is_right: bool) -> list[Tensor]:
    """In int32, of which the lowest byte counts."""
    whole = in_steps(source, step).int().add_(0x808080 >> 8 * (4 - count))
    planes = [whole ^ 128, *((whole >> 8 * at).bitwise_xor_(128) for at in range(1, count - 1))]
    planes.append(whole >> shift_for(count))
    return planes if is_right else planes[::-1]


def _empty_digits(source: Tensor, step: Tensor, count: int, is_right: bool) -> Tensor:
    return source.new_empty((*source.shape[:-1], count, source.shape[-1]), dtype=torch.int8)


def _digits(source: Tensor, step: Tensor, count: int, is_right: bool) -> Tensor:
    result = _empty_digits(source, step, count, is_right)
    for first, *targets, part, steps in blocks(*result.unbind(-2), source, step):
        for target, plane in zip(
            (first, *targets), _planes(part.contiguous(), steps, count, is_right), strict=True
        ):
            target.copy_(plane)
    return result


def _examples_of_digits() -> Iterator[tuple[Tensor, Tensor, int, bool]]:
    source = sample(5, 523)
    for count, is_right in product((2, 3, 4), (False, True)):
        yield source, step_of(source.abs().amax(1, keepdim=True), bits_for(count)), count, is_right


def _fusible_digits(source: Tensor, step: Tensor, count: int, is_right: bool) -> Tensor:
    planes = _planes(source, step, count, is_right)
    return torch.stack([(((plane + 128) & 255) - 128).to(torch.int8) for plane in planes], -2)


def _int_mm(left: Tensor, right: Tensor) -> Tensor:
    """Both have the terms last. A GPU takes only some sizes."""
    if left.is_cpu:
        return torch_compat.int_mm(left, right.T)
    (rows, terms), columns = left.shape, len(right)
    left = pad(left, (0, -terms % 32, 0, -rows % 32)).contiguous()
    right = pad(right, (0, -terms % 32, 0, -columns % 32)).contiguous()
    return torch_compat.int_mm(left, right.T)[:rows, :columns]


@functools.cache
def has_int8_matmul(torch_device: torch.device) -> bool:
    """Without VNNI a CPU's kernel is slow, or saturates 16-bit sums and returns wrong integers."""
    if torch_device.type == "cpu" and not (torch.backends.mkldnn.is_available() and torch_compat.has_vnni()):
        return False
    extremes = torch.tensor([127, -128, 127, 127, -128, -128, 3], dtype=torch.int8, device=torch_device)
    operand = extremes.repeat(48 * 30).view(48, 210)[:, :193]
    try:
        return all(
            torch.equal(
                _int_mm(operand[:rows], operand).double(), operand[:rows].double() @ operand.double().T
            )
            for rows in (1, 48)
        )
    except RuntimeError:
        return False


def in_float64(left: Tensor, right: Tensor) -> Tensor:
    """Each digit of the left meets as many leading digits of the right as count for it. No sum is rounded."""
    total = torch.zeros((*left.shape[:-2], right.shape[-3]), dtype=torch.int64, device=left.device)
    for one, other in zip(left.split(TERMS_IN_FLOAT64, -1), right.split(TERMS_IN_FLOAT64, -1), strict=True):
        leading = other.to(torch.float64, memory_format=torch.contiguous_format)
        for at in reversed(range(left.shape[-2] - 1)):
            leading[..., at, :] += 256 * leading[..., at + 1, :]
        total += (one.double().flatten(-2) @ leading.flatten(-2).mT).long()
    return total


def _in_int8(left: Tensor, right: Tensor) -> list[Tensor]:
    """The totals by significance, the highest first."""
    _, count, terms = left.shape
    if terms > (most := MOST_INT32_TERMS // count):
        pairs = zip(left.split(most, 2), right.split(most, 2), strict=True)
        return [functools.reduce(torch.add, (_joined(_in_int8(*pair)) for pair in pairs))]
    left, right = left.contiguous().flatten(1), right.contiguous().flatten(1)
    return [_int_mm(left[:, :width], right[:, -width:]) for width in range(terms, (count + 1) * terms, terms)]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(
        lambda total, part: part.long().add_(total, alpha=256), parts[1:], parts[0].long()
    )


def _scaled(target: Tensor, parts: Sequence[Tensor], step: Tensor, other: Tensor) -> Tensor:
    return target.copy_(_joined(parts).double().mul_(step).mul_(other))


def _examples_of_scaling() -> Iterator[tuple[Any, ...]]:
    parts = (sample(4, 5, 523).tanh() * 2**30.9).int()
    step, other = (2 ** sample(*shape).tanh().mul_(9).round_().double() for shape in ((5, 1), (1, 523)))
    for count in (2, 3, 4):
        yield sample(5, 600)[:, :523], parts[:count].unbind(), *torch.broadcast_tensors(step, other)


_scale_into = with_c(_scaled, in_c.scaled, _examples_of_scaling)


def _tiles(left: Tensor, right: Tensor) -> Iterator[tuple[tuple[slice | int, ...], list[Tensor]]]:
    """Where in the result each tile lies, and the parts of its totals."""
    rows, columns, terms = left.shape[-3], right.shape[-3], left.shape[-1]
    most = max(ELEMENTS_IN_TILE, 8 * block_elements(left))
    is_int8 = terms > 1 and has_int8_matmul(left.device)
    if left.ndim == 4 and (not is_int8 or rows * columns * terms < 2**21):
        step = max(1, most // max(rows * columns, (rows + columns) * left.shape[-2] * terms))
        for part in (slice(start, start + step) for start in range(0, len(left), step)):
            yield (part, slice(None), slice(None)), [in_float64(left[part], right[part])]
    elif left.ndim == 4:
        for index, pair in enumerate(zip(left, right, strict=True)):
            yield from (((index, *where), parts) for where, parts in _tiles(*pair))
    else:
        height = min(rows, max(512 if left.is_cpu else 8192, most // columns))
        width = most // height if is_int8 else max(64, min(most // height, most // terms))
        for across in (slice(start, start + width) for start in range(0, columns, width)):
            for down in (slice(start, start + height) for start in range(0, rows, height)):
                pair = left[down], right[across]
                yield (down, across), _in_int8(*pair) if is_int8 else [in_float64(*pair)]


def _empty_matmul(left: Tensor, right: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return left.new_empty((*left.shape[:-2], right.shape[-3]), dtype=dtype)


def fused_kernel_agrees(torch_device: torch.device, count: int) -> bool:
    from shardwise.kernels.exact.triton_matmul import fused_matmul

    generator = torch.Generator().manual_seed(0)
    digits = torch.randint(-128, 128, (2, 150, count, 208), generator=generator, device="cpu").to(torch.int8)
    step, totals = (2 ** (torch.arange(150, device="cpu") % 9)).float(), in_float64(*digits)
    scaled = (totals.double() * 2 ** shift_for(count) * step[:, None] * step).float()
    left, right, step = (tensor.to(torch_device) for tensor in (*digits, step))
    return all(
        torch.equal(fused_matmul(left[:rows], right).cpu(), totals[:rows])
        and torch.equal(fused_matmul(left[:rows], right, step[:rows, None], step[None]).cpu(), scaled[:rows])
        for rows in (3, 150)
    )


@functools.cache
def _has_fused_kernel(torch_device: torch.device, count: int) -> bool:
    return torch_device.type == "cuda" and is_trusted(
        torch_device, "matmul", lambda: fused_kernel_agrees(torch_device, count)
    )


def _is_fused(left: Tensor) -> bool:
    return left.shape[-2] * left.shape[-1] <= MOST_INT32_TERMS and _has_fused_kernel(
        left.device, left.shape[-2]
    )


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if _is_fused(left):
        from shardwise.kernels.exact.triton_matmul import fused_matmul

        return fused_matmul(left, right)
    result = _empty_matmul(left, right)
    for where, parts in _tiles(left, right):
        result[where] = _joined(parts)
    return result


def _scaled_matmul(left: Tensor, right: Tensor, step: Tensor, other: Tensor) -> Tensor:
    if _is_fused(left):
        from shardwise.kernels.exact.triton_matmul import fused_matmul

        return fused_matmul(left, right, step, other)
    result = _empty_matmul(left, right, torch.float32)
    step = (step.double() * 2.0 ** shift_for(left.shape[-2])).expand(result.shape)
    other = other.double().expand(result.shape)
    for where, parts in _tiles(left, right):
        _scale_into(result[where], parts, step[where], other[where])
    return result


def _of_experts(left: Tensor, right: Tensor, ids: Tensor, among: int) -> Tensor:
    result = _empty_matmul(left, right).zero_()
    for expert, rows in rows_by_expert(ids, len(right)):
        result[rows] = _matmul(left[rows], right[expert])
    return result


def _outer(left: Tensor, right: Tensor, ids: Tensor, count: int, among: int) -> Tensor:
    """One matmul for each expert's terms."""
    result = _empty_outer(left, right, ids, count, among).zero_()
    for expert, rows in rows_by_expert(ids, count):
        result[expert] = _matmul(left[..., rows], right[..., rows])
    return result


def _empty_outer(left: Tensor, right: Tensor, ids: Tensor, count: int, among: int) -> Tensor:
    return left.new_empty((count, left.shape[0], right.shape[0]), dtype=torch.int64)


to_digits = define(
    "to_digits(Tensor source, Tensor step, int count, bool is_right) -> Tensor",
    with_c(_digits, in_c.digits, _examples_of_digits),
    _empty_digits,
    _fusible_digits,
)
digit_matmul = define("digit_matmul(Tensor left, Tensor right) -> Tensor", _matmul, _empty_matmul)
# `from_fixed` of a `digit_matmul`, without its integers in memory.
scaled_matmul = define(
    "scaled_matmul(Tensor left, Tensor right, Tensor step, Tensor other) -> Tensor",
    _scaled_matmul,
    lambda left, right, *_: _empty_matmul(left, right, torch.float32),
)
expert_digit_matmul = define(
    "expert_digit_matmul(Tensor left, Tensor right, Tensor ids, int among) -> Tensor",
    _of_experts,
    lambda left, right, *_: _empty_matmul(left, right),
)
expert_digit_outer = define(
    "expert_digit_outer(Tensor left, Tensor right, Tensor ids, int count, int among) -> Tensor",
    _outer,
    _empty_outer,
)
MATMULS = (digit_matmul, scaled_matmul, expert_digit_matmul, expert_digit_outer)
