"""A weight that lies in safetensors files, of which each device reads its own shard."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwise.errors import Error, describe
from shardwise.graph.evaluate import evaluate
from shardwise.graph.ir import Graph, Value, aten
from shardwise.sharding.shards import Shard

BYTES_PER_READ = 2**21
SAMPLED = 1024


class File:
    """A file that the caller holds open, so that it can still be read after it was deleted or replaced."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.path, self._held, self._stamp = path, f"/proc/{os.getpid()}/fd/{descriptor}", _stamp(descriptor)

    def locate(self) -> str:
        for path in (self.path, self._held):
            with contextlib.suppress(OSError):
                if _stamp(path) == self._stamp:
                    return path
        raise Error(f"{self.path} has changed since it was opened; load it again")


def _stamp(file: str | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Stored:
    """`recipe` makes the weight from stored tensors, which are its residents. `files` says where each lies."""

    recipe: Graph
    files: Mapping[str, File]

    def read(self, shard: Shard, out: Tensor) -> Tensor:
        self._fill(self.recipe.outputs[0], [shard.indices(dim) for dim in range(out.ndim)], out)
        return out

    def sample(self) -> Tensor:
        """A few elements from the middle."""
        value = self.recipe.outputs[0]
        counts = [min(size, SAMPLED if dim == value.ndim - 1 else 1) for dim, size in enumerate(value.shape)]
        indices = [
            (size - count) // 2 + np.arange(count) for size, count in zip(value.shape, counts, strict=True)
        ]
        self._fill(value, indices, out := torch.empty(counts, dtype=value.dtype, device="cpu"))
        return out

    def viewed(self, views: Graph) -> "Stored":
        """The result of a chain of views of this weight."""
        nodes, latest = list(self.recipe.nodes), self.recipe.outputs[0]
        for node in views.nodes:
            nodes.append(node.on([latest]))
            latest = node.result
        return Stored(replace(self.recipe, nodes=tuple(nodes), outputs=(latest,)), self.files)

    def _fill(self, value: Value, indices: Sequence[np.ndarray], out: Tensor) -> None:
        """Write the value's elements at these rising indices. Stacking and transposing never make a whole."""
        node = self.recipe.producers.get(value)
        if not out.numel():
            return
        if value in self.recipe.constants:
            out.copy_(picked(self.recipe.constants[value], indices))
        elif node is None:
            self._read(
                next(key for key, each in self.recipe.residents.items() if each is value), indices, out
            )
        elif node.op is aten.permute.default:
            inverse = np.argsort(node.args[1]).tolist()
            self._fill(node.args[0], [indices[dim] for dim in inverse], out.permute(inverse))
        elif node.op is aten.slice.Tensor:
            source, dim, start, _, step = node.args
            self._fill(source, [*indices[:dim], start + step * indices[dim], *indices[dim + 1 :]], out)
        elif node.op is aten.cat.default:
            parts, dim, start = *node.args, 0
            for part in parts:
                first, last = indices[dim].searchsorted([start, start + part.shape[dim]]).tolist()
                inside = [*indices[:dim], indices[dim][first:last] - start, *indices[dim + 1 :]]
                self._fill(part, inside, out.narrow(dim, first, last - first))
                start += part.shape[dim]
        elif node.op is aten.reshape.default and _without_ones(node.args[0]) == _without_ones(value):
            kept = iter(each for each, size in zip(indices, value.shape, strict=True) if size != 1)
            inside = [np.arange(1) if size == 1 else next(kept) for size in node.args[0].shape]
            self._fill(node.args[0], inside, out.view([len(each) for each in inside]))
        else:
            operands = {
                each: torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in node.operands
            }
            for each, tensor in operands.items():
                self._fill(each, [np.arange(size) for size in each.shape], tensor)
            out.copy_(picked(evaluate([node], operands)[value], indices))

    def _read(self, key: str, indices: Sequence[np.ndarray], out: Tensor) -> None:
        value = self.recipe.residents[key]
        try:
            # A mapped file's pages would count as this process's memory.
            with safe_open(self.files[key].locate(), "pt", backend="pread") as file:
                if not indices:
                    out.copy_(file.get_tensor(key))
                    return
                stored, rows = file.get_slice(key), indices[0]
                step = max(1, BYTES_PER_READ * value.shape[0] // value.nbytes)
                for start in range(int(rows[0]), int(rows[-1]) + 1, step):
                    first, last = rows.searchsorted([start, start + step]).tolist()
                    if first < last:
                        wanted = [rows[first:last], *indices[1:]]
                        block = stored[tuple(slice(int(each[0]), int(each[-1]) + 1) for each in wanted)]
                        out[first:last].copy_(picked(block, [each - each[0] for each in wanted]))
        except (OSError, SafetensorError) as error:
            raise Error(
                f"cannot read {key} from {self.files[key].path} ({describe(error)}); restore the file"
            ) from error


def _without_ones(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def picked(tensor: Tensor, indices: Sequence[np.ndarray]) -> Tensor:
    for dim, each in enumerate(indices):
        if len(each) < tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.from_numpy(each).to(tensor.device))
    return tensor
