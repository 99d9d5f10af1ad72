"""Rewrite an element-wise op so that a Python number which changes between calls can be a 0-d tensor.

add(x, y, alpha=0.3)    ->    add(x, mul(y, number))
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.capture.signature import Signature
from shardwise.ir.graph import Node, aten

# Exact numerics have other formulas for a constant in any other op.
BASIC_OPS = ("add", "sub", "rsub", "mul", "div", "full", "masked_fill", "clamp", "clamp_min", "clamp_max")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OTHERS = ("addcmul", "addcdiv", "lerp", "pow", "remainder", "fmod", "floor_divide")


def name_of(signature: Signature) -> str:
    return "" if signature.is_update else signature.op.overloadpacket.__name__.removesuffix("_")


def can_vary(signature: Signature, is_exact: bool) -> bool:
    name = name_of(signature)
    is_known = name in (*BASIC_OPS, *_COMPARISONS) or (name in _OTHERS and not is_exact)
    return is_known and "out" not in signature.kwargs and not signature.results[0].dtype.is_complex


def as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.int64 if type(number) is int else torch.float64, device="cpu")


def with_tensors(
    signature: Signature, operands: Sequence[Tensor], numbers: Sequence[Any], varying: Mapping[int, Tensor]
) -> Tensor:
    """The op's result, where `varying` has tensors for some of its `numbers`."""
    name, result = name_of(signature), signature.results[0]
    if name == "full":
        return varying[0].to(result.dtype).expand(result.shape)
    # PyTorch computes with a number in float32 at least, but compares with it in the tensor's own type.
    dtype = torch.result_type(operands[0], numbers[0]) if name in _COMPARISONS else result.dtype
    if dtype.is_floating_point and name not in _COMPARISONS:
        dtype = torch.promote_types(dtype, torch.float32)
    given = [varying[at].to(dtype) if at in varying else number for at, number in enumerate(numbers)]
    widened = [
        tensor if tensor.dtype == torch.bool and name == "masked_fill" else tensor.to(dtype)
        for tensor in operands
    ]
    args, kwargs = signature.bind(widened, given)
    node = Node(signature.op, args, kwargs, ())
    if name in ("add", "sub", "rsub"):
        first, second = args[:2] if name != "rsub" else args[1::-1]
        alpha = node.arg("alpha")
        second = second * alpha if isinstance(alpha, Tensor) or alpha != 1 else second
        computed = first + second if name == "add" else first - second
    elif name.startswith("addc"):
        scaled = args[1] * node.arg("value")
        computed = args[0] + (scaled * args[2] if name == "addcmul" else scaled / args[2])
    elif name == "lerp":  # PyTorch's form for a tensor takes no symbols
        start, end, weight = args
        computed = torch.where(
            weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
        )
    elif name == "masked_fill":
        computed = torch.where(args[1], args[2], args[0])
    elif name == "clamp":
        bounds = [
            None if bound is None else torch.as_tensor(bound, dtype=dtype)
            for bound in map(node.arg, ("min", "max"))
        ]
        computed = aten.clamp.Tensor(args[0], *bounds)
    else:
        computed = getattr(torch, name)(*args, **kwargs)
    return computed.to(result.dtype)
