"""Give recipes the form in which a weight can stay narrow: parts, one `dequantize`, and perhaps a transposition."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.base.errors import Error
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, Value, aten
from shardwise.kernels.quantized import INT8, UINT4, W8A8, codes_per_byte, dequantize, to_codes
from shardwise.runtime.stored import Stored

KINDS = {"fp8": W8A8, "int8": INT8, "int4": UINT4}  # by the value of `quantize`
INT4_BLOCK = 32  # the columns that share a scale. The wider kinds have one scale for each row
_ROUTERS = {"gate", "router"}  # a small error in these would send tokens to other experts


class Parts(NamedTuple):
    """The arguments of `dequantize`, without the type."""

    codes: Value
    scales: Value
    zeros: Value | None
    groups: Value | None
    kind: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * codes_per_byte(self.kind))

    def dequantized(self, builder: Builder, dtype: torch.dtype) -> Value:
        return builder.emit(dequantize, self.shape, dtype, *self, dtype)


def transposed(builder: Builder, value: Value) -> Value:
    return builder.permute(value, (*range(value.ndim - 2), value.ndim - 1, value.ndim - 2))


def refined(builder: Builder, part: Value, dim: int, size: int, old_block: int, new_block: int) -> Value:
    """The same scales or zero points for smaller blocks of a weight that has this `size` along `dim`."""
    if old_block == new_block:
        return part
    positions = builder.constant(torch.arange(0, size, new_block, device="cpu") // old_block)
    shape = (*part.shape[:dim], size // new_block, *part.shape[dim + 1 :])
    return builder.emit(aten.index_select.default, shape, part.dtype, part, dim, positions)


def _continuing(stored: Stored) -> Builder:
    builder = Builder()
    builder.constants |= stored.recipe.constants
    builder.nodes += stored.recipe.nodes
    builder.producers |= stored.recipe.producers
    return builder


def _ending_in(stored: Stored, builder: Builder, output: Value) -> Stored:
    recipe = replace(stored.recipe, constants=builder.constants, nodes=tuple(builder.nodes))
    return Stored(recipe, stored.tensors).only(output)


def hoisted(stored: Stored, dtype: torch.dtype) -> Stored:
    """`transformers` stacks and joins the matrices of experts. Do that to their parts, and dequantize last.

    After any other conversion the weight is held as ordinary numbers.
    """
    builder, parts = _continuing(stored), dict[Value, Parts]()
    for node in stored.recipe.nodes:
        if node.op is dequantize:
            parts[node.result] = Parts(*node.args[:5])
        elif (
            node.operands and parts.keys() >= set(node.operands) and (made := _on_parts(builder, node, parts))
        ):
            parts[node.result] = made
    output = stored.recipe.outputs[0]
    last = stored.recipe.producers.get(output)
    if output in parts:
        return _ending_in(stored, builder, parts[output].dequantized(builder, dtype))
    if last and last.op is aten.permute.default and transposed(builder, output) in parts:
        return _ending_in(
            stored, builder, transposed(builder, parts[last.operands[0]].dequantized(builder, dtype))
        )
    return stored


def _on_parts(builder: Builder, node: Node, parts: Mapping[Value, Parts]) -> Parts | None:
    given, shape = [parts[operand] for operand in node.operands], node.result.shape
    *tensors, kinds = zip(*given, strict=True)
    made: list[Any] = []
    if node.op is aten.reshape.default and shape[-2:] == node.operands[0].shape[-2:]:
        made = [part and builder.reshape(part, (*shape[:-2], *part.shape[-2:])) for (part,) in tensors]
    elif node.op is aten.cat.default and node.args[1] < len(shape) - 1 and len(set(kinds)) == 1:
        if any(len({part and (part.shape[-1], part.dtype) for part in alike}) > 1 for alike in tensors):
            return None
        made = [alike[0] and _joined(builder, alike, node.operands, node.args[1]) for alike in tensors]
    return Parts._make([*made, kinds[0]]) if made else None


def _joined(builder: Builder, alike: Sequence[Value], weights: Sequence[Value], dim: int) -> Value:
    """Their blocks first get one height."""
    rows = [weight.shape[-2] for weight in weights]
    heights = [count // part.shape[-2] for count, part in zip(rows, alike, strict=True)]
    evened = [
        refined(builder, part, part.ndim - 2, count, height, math.gcd(*heights))
        for part, count, height in zip(alike, rows, heights, strict=True)
    ]
    return builder.cat(evened, dim)


def narrowed(model: Any, stored: Mapping[str, Stored], wanted: str) -> dict[str, Stored]:
    """New recipes for the matrices of the model's layers, which quantize them as they are read."""
    kind, recipes = KINDS[wanted], {}
    for key, is_transposed in matrices(model):
        if key not in stored or stored[key].is_quantized:
            continue
        builder = _continuing(stored[key])
        weight = stored[key].recipe.outputs[0]
        weight = transposed(builder, weight) if is_transposed else weight
        *rows, columns = weight.shape
        block = math.gcd(columns, INT4_BLOCK) if kind == UINT4 else columns
        if block < 8:
            continue
        blocks = (*rows, columns // block)
        results = (
            Value((*rows, columns // codes_per_byte(kind)), torch.uint8),
            Value(blocks, torch.bfloat16 if kind == UINT4 else torch.float32),
            Value(blocks, torch.uint8),
        )
        codes, scales, zeros = builder.add(Node(to_codes, (weight, kind, block), {}, results))
        parts = Parts(codes, scales, zeros if kind == UINT4 else None, None, kind)
        weight = parts.dequantized(builder, model.get_parameter(key).dtype)
        recipes[key] = _ending_in(
            stored[key], builder, transposed(builder, weight) if is_transposed else weight
        )
    if not recipes:
        raise Error(f"quantize={wanted!r} finds no linear layer that is not quantized already; leave it out")
    return recipes


def matrices(model: Any) -> Iterator[tuple[str, bool]]:
    """Those of linear layers and experts, and whether each has a column for each output. The head stays as it is."""
    head = model.get_output_embeddings()
    body = set((model.base_model if head is None else model).modules())  # a classifier names no head
    for path, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear) or is_conv1d(module)
        if is_linear and module in body and module is not head and _ROUTERS.isdisjoint(path.split(".")):
            yield f"{path}.weight", is_conv1d(module)
        elif hasattr(module, "is_transposed"):  # `transformers` marks its stacks of experts so
            stacks = (key for key, weight in module.named_parameters(path, False) if weight.ndim == 3)
            yield from ((key, module.is_transposed) for key in stacks)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(module).__name__ == "Conv1D"
