"""Add a graph's gradients to residents, and have a later step include those."""

from collections.abc import Collection
from dataclasses import replace

import torch

from shardwise.graph.builder import Builder
from shardwise.graph.ir import SUM, Graph, Node, Value, aten

GRADIENT_SUM = f"{SUM}gradient."


def summing_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def add_to(builder: Builder, total: Value, part: Value) -> Value:
    return builder.emit(aten.add.Tensor, total.shape, total.dtype, total, builder.cast(part, total.dtype))


def accumulating(graph: Graph) -> Graph:
    """The graph with one more argument, the weight of its gradients in their sums, and no gradient to apply."""
    weight = Value((), torch.float64)
    added, sums = _added(graph, graph.gradients or (), weight)
    totals = {GRADIENT_SUM + name: each for name, each in (added.gradients or {}).items()}
    arguments, residents = (*graph.arguments, weight), {**graph.residents, **sums}
    return replace(
        added, arguments=arguments, residents=residents, updates={**graph.updates, **totals}, gradients={}
    )


def with_accumulated(graph: Graph, weights: dict[str, Value]) -> Graph:
    """The graph with the sums of these weights' gradients added to its own, and cleared."""
    graph = replace(graph, residents={**weights, **graph.residents})
    added, sums = _added(graph, weights, None)
    builder = Builder()
    zeros = {name: builder.full(each, 0) for name, each in sums.items()}
    nodes, residents = (*added.nodes, *builder.nodes), {**graph.residents, **sums}
    return replace(added, nodes=nodes, residents=residents, updates={**graph.updates, **zeros})


def _added(graph: Graph, names: Collection[str], weight: Value | None) -> tuple[Graph, dict[str, Value]]:
    """Each gradient is added as soon as it is made, which frees it."""
    gradients, sums = dict(graph.gradients or {}), dict[str, Value]()
    after: dict[Node | None, list[Node]] = {}
    for name in names:
        shape, dtype = graph.residents[name].shape, summing_type(graph.residents[name].dtype)
        total = sums[GRADIENT_SUM + name] = Value(shape, dtype)
        if part := gradients.get(name):
            builder, made = Builder(), graph.producers.get(part)
            if weight:
                part = builder.emit(
                    aten.mul.Tensor, shape, dtype, builder.cast(part, dtype), builder.cast(weight, dtype)
                )
            total = add_to(builder, total, part)
            after.setdefault(made, []).extend(builder.nodes)
        gradients[name] = total
    nodes = [each for node in graph.nodes for each in (node, *after.get(node, ()))]
    return replace(graph, nodes=(*nodes, *after.get(None, ())), gradients=gradients), sums
