"""Random ops as hashes of (seed, op, position), so that all devices agree on every draw.

rand(4)    ->    uniform(seed, [0, arange(4)])
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.capture.assertions import require
from shardwise.ir.graph import Node, Op
from shardwise.kernels.hashing import hash_bits, uniform


class _Draws:
    """The random numbers of one node. `given` has tensors for its operands."""

    def __init__(self, seed: Tensor, given: Node, streams: "itertools.count[int]") -> None:
        self.seed, self.arg, self.result, self.streams = seed, given.arg, given.result, streams

    def _keys(self, shape: tuple[int, ...]) -> list[Tensor]:
        indices = [
            torch.arange(size).view(size, *[1] * (len(shape) - dim - 1)) for dim, size in enumerate(shape)
        ]
        return [torch.full((), next(self.streams)), *indices]

    def uniform(self, shape: tuple[int, ...] | None = None) -> Tensor:
        return uniform(self.seed, self._keys(self.result.shape if shape is None else shape))

    def below_one(self) -> Tensor:
        """Uniform, and still below 1 when it is rounded to the result's type."""
        return self.uniform().clamp(max=1 - torch.finfo(self.result.dtype).eps / 2)

    def normal(self) -> Tensor:
        return torch.sqrt(-2 * torch.log(self.uniform())) * torch.cos(2 * math.pi * self.uniform())

    def integers(self) -> Tensor:
        high, low = (hash_bits(self.seed, self._keys(self.result.shape)) for _ in range(2))
        first = self.arg("low") or 0
        return ((high >> 1) * 2**32 + low) % (self.arg("high") - first) + first

    def dropout(self) -> Any:
        rate = 0.0 if self.arg("train") is False else self.arg("p")
        kept = self.uniform() >= rate
        return (self.arg("input") * kept * (1 / (1 - rate) if rate < 1 else 0.0)).to(self.result.dtype), kept

    def multinomial(self) -> Tensor:
        weights, count = self.arg("self"), self.arg("num_samples")
        if self.arg("replacement"):
            shape = (*weights.shape[:-1], count, weights.shape[-1])
            return (weights.unsqueeze(-2) / -torch.log(self.uniform(shape))).argmax(-1)
        return (weights / -torch.log(self.uniform(weights.shape))).topk(count).indices


_FORMS: dict[str, Callable[[_Draws], Any]] = {
    "rand": _Draws.below_one,
    "uniform": lambda draws: draws.below_one() * (draws.arg("to") - draws.arg("from")) + draws.arg("from"),
    "randn": _Draws.normal,
    "normal": lambda draws: draws.normal() * draws.arg("std") + draws.arg("mean"),
    "bernoulli": lambda draws: draws.uniform() < draws.arg("self" if draws.arg("p") is None else "p"),
    "exponential": lambda draws: -torch.log(draws.uniform()) / draws.arg("lambd"),
    "randint": _Draws.integers,
    "randperm": lambda draws: draws.uniform().argsort(stable=True),
    "multinomial": _Draws.multinomial,
    "native_dropout": _Draws.dropout,
}
_TWO_STREAMS = ("randn", "normal", "randint")


def _name(op: Op) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_functional").removesuffix("_").removesuffix("_like")


def is_hashed(node: Node) -> bool:
    """Any other random op runs on the host, with PyTorch's generator or the one that it was given."""
    return _name(node.op) in _FORMS and node.arg("generator") is None and node.arg("out") is None


def has_valid_settings(node: Node) -> bool:
    """Otherwise the op runs on the host, where PyTorch raises its own error."""
    name, arg = _name(node.op), node.arg
    if name == "multinomial":
        return arg("num_samples") > 0 and arg("self").is_floating_point()
    if name == "uniform":
        return arg("from") <= arg("to")
    if name == "randint":
        return isinstance(arg("high"), Tensor) or (arg("low") or 0) < arg("high")
    return not isinstance(arg("p"), (int, float)) or 0 <= arg("p") <= 1


def require_valid_tensors(node: Node) -> None:
    """The hashes would turn any weights into a draw, also those of a model that has diverged."""
    name, arg = _name(node.op), node.arg
    if name == "multinomial":
        weights = arg("self")
        are_valid = ((weights >= 0) & (weights < math.inf)).all(-1) & (weights > 0).any(-1)
        require(are_valid.all(), "multinomial needs finite weights, none negative and not all 0")
    elif name == "bernoulli" and isinstance(chances := arg("self" if arg("p") is None else "p"), Tensor):
        require(((chances >= 0) & (chances <= 1)).all(), "bernoulli needs probabilities from 0 to 1")
    elif name == "normal" and isinstance(arg("std"), Tensor):
        require((arg("std") >= 0).all(), "normal needs a std of at least 0")


def streams_of(op: Op) -> int:
    return 1 + (_name(op) in _TWO_STREAMS)


def drawn(node: Node, seed: Tensor, stream: int) -> Any:
    """The node's results, from the streams that start at this one."""
    result = _FORMS[_name(node.op)](_Draws(seed, node, itertools.count(stream)))
    return result.to(node.result.dtype) if isinstance(result, Tensor) else result
