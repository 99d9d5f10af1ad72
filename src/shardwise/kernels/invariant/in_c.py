"""Call kernels/invariant.c, which computes in float32."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.base.errors import Error
from shardwise.kernels.native import native_library

WIDEST_VECTOR = 16


def _call(name: str, *arguments: Any) -> None:
    if (library := native_library()) is None:
        raise Error("numerics='invariant' needs a C compiler on a CPU; install one, or use 'exact'")

    def converted(item: Any) -> Any:
        if isinstance(item, (int, float)):
            return ctypes.c_int64(item) if isinstance(item, int) else ctypes.c_double(item)
        return ctypes.c_void_p(item if item is None else item.data_ptr())

    getattr(library, name)(*map(converted, (*arguments, torch.get_num_threads())))


def _in_vectors(operand: Tensor) -> Tensor:
    if lacking := -operand.shape[-1] % WIDEST_VECTOR:
        operand = pad(operand, (0, lacking))
    return (operand if operand.stride(-1) == 1 else operand.contiguous()).float()


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, columns = _in_vectors(left).contiguous(), _in_vectors(right.T).contiguous()
    out = rows.new_empty(len(rows), len(columns))
    _call("invariant_matmul", out, rows, columns, *out.shape, rows.shape[1])
    return (out if bias is None else out.add_(bias)).to(left.dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spans: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The results and the log-sum-exps. The C function describes the operands."""
    (tokens, heads, _), (count, groups, length, value_width) = query.shape, value.shape
    asked, key, value = _in_vectors(query).contiguous(), _in_vectors(key), _in_vectors(value)
    out, sums = asked.new_empty(tokens, heads, value.shape[3]), asked.new_empty(tokens, heads)
    queries = max(1, tokens // count)
    mask = mask if mask is None else mask.float().expand(count, heads, queries, length)
    strides = [*key.stride()[:3], *value.stride()[:3], *((0,) * 4 if mask is None else mask.stride())]
    tables = spans.long().contiguous(), torch.tensor(strides, device="cpu")
    sizes = tokens, queries, heads, heads // groups, length, asked.shape[2], value.shape[3]
    _call("invariant_attention", out, sums, asked, key, value, mask, *tables, float(scale), *sizes)
    return out[..., :value_width].to(query.dtype), sums
