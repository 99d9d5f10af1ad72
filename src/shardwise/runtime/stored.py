"""A weight that lies in safetensors files, of which each device reads its own shard."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardwise.ir.builder import prune
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import Graph, Node, Value, aten
from shardwise.kernels.quantized import IN_BLOCKS, dequantize
from shardwise.runtime.tensor_file import Block, FileTensor, Indices, picked, read_blocks
from shardwise.sharding.shards import Shard
from shardwise.sharding.table import rule_for

ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**23}  # of a result that is computed as it is read


@dataclass(frozen=True)
class Stored:
    """`recipe` makes the weight from stored tensors, which are its buffers. `tensors` says where each lies."""

    recipe: Graph
    tensors: Mapping[str, FileTensor]

    @classmethod
    def of(cls, key: str, tensor: FileTensor) -> "Stored":
        return cls(Graph((), {key: tensor.value}, {}, (), (tensor.value,)), {key: tensor})

    @property
    def dtype_in_files(self) -> torch.dtype:
        return self.recipe.outputs[0].dtype

    @property
    def is_quantized(self) -> bool:
        return any(node.op is dequantize for node in self.recipe.nodes)

    @cached_property
    def decoding(self) -> tuple[Node, ...]:
        """The `dequantize` in which the recipe ends, and the transposition after that if there is one."""
        last = self.recipe.producers.get(self.recipe.outputs[0])
        views = (last,) if last and last.op is aten.permute.default else ()
        node = self.recipe.producers.get(views[0].operands[0]) if views else last
        return (node, *views) if node and node.op is dequantize else ()

    def only(self, value: Value) -> "Stored":
        """One of the values that the recipe makes on its way."""
        recipe = prune(replace(self.recipe, outputs=(value,)))
        return Stored(recipe, {key: self.tensors[key] for key in recipe.state_inputs})

    def is_mappable(self, dtype: torch.dtype) -> bool:
        """Whether a file holds the weight as it is."""
        return not self.recipe.nodes and len(self.tensors) == 1 and self.dtype_in_files == dtype

    def mapped(self) -> Tensor:
        (tensor,) = self.tensors.values()
        return tensor.mapped()

    def blocks(self, shard: Shard, out: Tensor) -> Iterator[Block]:
        """The reads that fill `out` with this shard."""
        return self._blocks(self.recipe.outputs[0], [shard.indices(dim) for dim in range(out.ndim)], out)

    def read(self, shard: Shard, out: Tensor) -> Tensor:
        read_blocks(self.blocks(shard, out))
        return out

    def viewed(self, views: Graph) -> "Stored":
        """The result of a chain of views of this weight."""
        nodes, latest = list(self.recipe.nodes), self.recipe.outputs[0]
        for node in views.nodes:
            nodes.append(node.on([latest]))
            latest = node.result
        return Stored(replace(self.recipe, nodes=tuple(nodes), outputs=(latest,)), self.tensors)

    def _blocks(self, value: Value, indices: Indices, out: Tensor) -> Iterator[Block]:
        """Follow the recipe backwards from these elements of `value` to the stored ones.

        An op that cannot be followed is computed here and now, from its whole operands.
        """
        node = self.recipe.producers.get(value)
        if not out.numel():
            return
        if value in self.recipe.constants:
            out.copy_(picked(self.recipe.constants[value], indices))
        elif node is None:
            key = next(key for key, buffer in self.recipe.state_inputs.items() if buffer is value)
            yield from self.tensors[key].blocks(indices, out)
        elif node.op is aten.permute.default:
            inverse = np.argsort(node.args[1]).tolist()
            yield from self._blocks(node.args[0], [indices[dim] for dim in inverse], out.permute(inverse))
        elif node.op is aten.slice.Tensor:
            source, dim, start, _, step = node.args
            shifted = [*indices[:dim], start + step * indices[dim], *indices[dim + 1 :]]
            yield from self._blocks(source, shifted, out)
        elif node.op is aten.cat.default:
            parts, dim, start = *node.args, 0
            for part in parts:
                first, last = indices[dim].searchsorted([start, start + part.shape[dim]]).tolist()
                inside = [*indices[:dim], indices[dim][first:last] - start, *indices[dim + 1 :]]
                yield from self._blocks(part, inside, out.narrow(dim, first, last - first))
                start += part.shape[dim]
        elif node.op is aten.reshape.default and _without_ones(node.args[0]) == _without_ones(value):
            kept = iter(wanted for wanted, size in zip(indices, value.shape, strict=True) if size != 1)
            inside = [np.arange(1) if size == 1 else next(kept) for size in node.args[0].shape]
            yield from self._blocks(node.args[0], inside, out.view([len(wanted) for wanted in inside]))
        elif node.op in IN_BLOCKS:
            self._compute(node, value, indices, out)
        else:
            operands = {operand: self._whole(operand) for operand in node.operands}
            out.copy_(picked(evaluate([node], operands)[value], indices))

    def _compute(self, node: Node, value: Value, indices: Indices, out: Tensor) -> None:
        """Run an op of narrow weights on just the blocks that hold these elements, a few rows at a time."""
        factors = {factor.places[-1].dim: factor for factor in rule_for(node).factors if factor.places[-1]}
        dim = next((dim for dim in factors if dim < out.ndim - 1 and out.shape[dim] > 1), None)
        if dim is not None and out.numel() > ELEMENTS_AT_ONCE[out.device.type]:
            half = out.shape[dim] // 2
            for part, rows in zip(out.tensor_split([half], dim), np.split(indices[dim], [half]), strict=True):
                self._compute(node, value, [*indices[:dim], rows, *indices[dim + 1 :]], part)
            return

        def covering(tensor: Value, slot: int) -> list[np.ndarray]:
            wanted = [np.arange(size) for size in tensor.shape]
            for dim, factor in factors.items():
                if factor.places[slot]:
                    blocks = np.unique(indices[dim] // (value.shape[dim] // factor.size))
                    wanted[dim] = wanted[dim].reshape(factor.size, -1)[blocks].ravel()
            return wanted

        operands = {}
        for slot, operand in enumerate(node.operands):
            wanted = covering(operand, slot)
            operands[operand] = out.new_empty(list(map(len, wanted)), dtype=operand.dtype)
            read_blocks(self._blocks(operand, wanted, operands[operand]))
        positions = list(map(np.searchsorted, covering(value, -1), indices))
        out.copy_(picked(evaluate([node], operands)[value], positions))

    def _whole(self, value: Value) -> Tensor:
        out = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        read_blocks(self._blocks(value, [np.arange(size) for size in value.shape], out))
        return out


def _without_ones(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]
