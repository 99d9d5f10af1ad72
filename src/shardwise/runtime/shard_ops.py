"""Element-wise ops on buffers of one layout. Each device runs them on its own shards, with nothing to compile.

This is how optimizers step, so they write in place.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.ir.graph import Shape, aten, leaves, map_leaves
from shardwise.kernels.exact.fixed_point import canonical_form
from shardwise.sharding.shards import copy_pieces

NARROW = "narrow"  # in the place of an op, it copies a device's own part out of a larger shard


@dataclass(frozen=True)
class Named:
    """In an op's arguments, the device's shard of this buffer."""

    name: str


class ShardOp(NamedTuple):
    """`result` names the buffer that the op makes, or is empty if it only writes. `dead` buffers are freed after it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: str = ""
    dead: tuple[str, ...] = ()
    is_exact: bool = False


class ShardOps(NamedTuple):
    """`shapes` has the shape of each device's shards. The other devices have no part in these ops.

    The `leaving` buffers wait in host memory afterwards.
    """

    shapes: Mapping[int, Shape]
    ops: Sequence[ShardOp]
    leaving: Sequence[str] = ()

    @property
    def used(self) -> list[str]:
        return _names([(op.args, op.kwargs) for op in self.ops])

    @property
    def written(self) -> set[str]:
        """An op without a result writes to its first argument, or to one that it takes by name, such as `out`."""
        return set(_names([(op.args[0], op.kwargs) for op in self.ops if not op.result]))


def _names(arguments: Any) -> list[str]:
    return [leaf.name for leaf in leaves(arguments) if type(leaf) is Named]


def run_shard_ops(
    group: ShardOps, device: int, torch_device: torch.device, buffers: MutableMapping[str, Tensor]
) -> None:
    def bound(leaf: Any) -> Any:
        return buffers[leaf.name] if type(leaf) is Named else leaf

    for op, args, kwargs, name, dead, is_exact in group.ops:
        if op == NARROW:
            result = bound(args[0]).new_empty(group.shapes[device])
            copy_pieces(bound(args[0]), result, args[1][device])
        elif op is aten.full.default:
            result = torch.full(group.shapes[device], args[1], dtype=kwargs["dtype"], device=torch_device)
        else:
            args, kwargs = map_leaves(bound, (args, kwargs))
            result = op(*args, **kwargs)
        if is_exact and result is not None and result.is_floating_point():
            result.copy_(canonical_form(result))
        if name:
            buffers[name] = result
        for unused in dead:
            del buffers[unused]
