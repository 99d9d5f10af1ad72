"""Run nodes one by one."""

from collections.abc import Iterable

import torch

from shardwise.graph.ir import Node, Value, leaves


def evaluate(nodes: Iterable[Node], tensors: dict[Value, torch.Tensor]) -> dict[Value, torch.Tensor]:
    """Add the results of `nodes` to `tensors`, which holds their inputs."""
    for node in nodes:
        args, kwargs = node.bind(tensors[operand] for operand in node.operands)
        results = [leaf for leaf in leaves(node.op(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
        tensors.update(zip(node.results, results, strict=True))
    return tensors
