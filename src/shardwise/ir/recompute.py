"""Activation recomputation: the backward pass computes values again, so the forward pass need not keep them.

    h = tanh(x); ...; g = mul(dy, h)    ->    h = tanh(x); ...; h2 = tanh(alias(x)); g = mul(dy, h2)

A training graph's first output is its loss, and the nodes up to that one are its forward pass.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from shardwise.ir.builder import prune, widens
from shardwise.ir.graph import Graph, Node, Value, aten
from shardwise.ir.work import FLOPS
from shardwise.kernels.cross_entropy import labelled_score
from shardwise.kernels.quantized import dequantize

# These are never recomputed. Other kernels may make their operands the second time, and a difference in the last bit
# could send a token to another expert.
_CHOICES = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)


def passes(graph: Graph) -> tuple[Sequence[Node], Sequence[Node]]:
    """The forward and the backward nodes."""
    if graph.gradients is None:
        return graph.nodes, ()
    last = graph.producers.get(graph.outputs[0])
    count = graph.nodes.index(last) + 1 if last else 0
    return graph.nodes[:count], graph.nodes[count:]


def recomputing(graph: Graph, dropped: Collection[Value]) -> Graph:
    """Each dropped value is made again just before the backward pass first reads it.

    What it is made from is read through an alias, which is a value of its own to the planner. So a dropped
    weight is gathered a second time, and no later pass takes the new nodes for repeats of the old.
    """
    forward, backward = passes(graph)
    nodes, position = list(forward), {node: index for index, node in enumerate(forward)}
    again: dict[Value, Value] = {}

    def repeat(wanted: Sequence[Value]) -> None:
        pending, needed = list(wanted), set()
        while pending:
            value = pending.pop()
            node = graph.producers.get(value)
            if value in again or node in needed:
                continue
            if node in position and value in dropped:
                needed.add(node)
                pending += node.operands
            else:
                again[value] = Value.like(value)
                module = node.module if node else ""
                nodes.append(Node(aten.alias.default, (value,), {}, (again[value],), module))
        for node in sorted(needed, key=position.__getitem__):
            nodes.append(
                node.on((again[operand] for operand in node.operands), [*map(Value.like, node.results)])
            )
            again.update(zip(node.results, nodes[-1].results, strict=True))

    for node in backward:
        if wanted := [operand for operand in node.operands if operand in dropped]:
            repeat(wanted)
            node = node.on(again[operand] if operand in dropped else operand for operand in node.operands)
        nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))


def made_of_weights(graph: Graph, weights: Collection[str]) -> set[Value]:
    """The weights, what quantized ones stand for, and the views and casts of both."""
    values = {value for name, value in graph.state_inputs.items() if name in weights}
    for node in passes(graph)[0]:
        is_derived = node.is_view or node.op is aten._to_copy.default
        if node.op is dequantize or (is_derived and values.issuperset(node.operands)):
            values.update(node.results)
    return values


def chunked_scores(graph: Graph) -> set[Value]:
    """Where cross-entropy is taken of several chunks of one head's logits, those and what is made of them.

    To keep them would undo what the chunks are for.
    """
    by_head = defaultdict[Value, list[set[Value]]](list)
    weights = made_of_weights(graph, graph.state_inputs)
    for loss in (node for node in passes(graph)[0] if node.op is labelled_score):
        pending, chunk, heads = [loss.operands[0]], set[Value](), set[Value]()
        while pending:
            node = graph.producers.get(value := pending.pop())
            if node and value not in chunk and value.numel == loss.operands[0].numel:
                chunk.add(value)
                heads |= weights.intersection(node.operands) if node.op in FLOPS else set()
                pending += () if node.op in FLOPS else node.operands
        for head in heads:
            by_head[head].append(chunk)
    return {value for chunks in by_head.values() if len(chunks) > 1 for chunk in chunks for value in chunk}


def free_when_fused(graph: Graph) -> set[Value]:
    """Element-wise results that a fused backward kernel can get from what it reads anyway, or from less."""
    forward, backward = passes(graph)
    kept = {*graph.inputs, *(operand for node in backward for operand in node.operands)}
    stored: set[Value] = set()  # a matmul or attention needs these in memory
    for node in reversed(graph.nodes):
        if node.op in FLOPS or (node.is_view and not stored.isdisjoint(node.results)):
            stored.update(node.operands)
        if node.is_view and not kept.isdisjoint(node.results):
            kept.update(node.operands)
    dropped: set[Value] = set()
    for node in reversed(forward):
        if len(node.results) != 1 or node.result not in kept or node.result in stored:
            continue
        extra = sum(operand.nbytes for operand in node.operands if operand not in kept)
        is_cheap = torch.Tag.pointwise in node.op.tags and 4 * extra <= node.result.nbytes
        if node.is_view or is_cheap or (node.op is aten._to_copy.default and widens(node)):
            dropped.add(node.result)
            kept.update(node.operands)
    return dropped


def inside_segments(graph: Graph) -> set[Value]:
    """Cut the forward pass where few bytes are alive, and keep only those and the last segment's values."""
    forward, backward = passes(graph)
    varying, roots = set(graph.arguments), dict[Value, Value]()
    born: dict[Value, int] = {}
    dies: dict[Value, int] = {}
    for index, node in enumerate(forward):
        dies |= {roots.get(operand, operand): index for operand in node.operands}
        if not varying.isdisjoint(node.operands):
            varying.update(node.results)
            if node.is_view:
                roots |= dict.fromkeys(node.results, roots.get(node.operands[0], node.operands[0]))
            else:
                born |= dict.fromkeys(node.results, index)
    read_later = {roots.get(operand, operand) for node in backward for operand in node.operands}
    changes, saved = [0] * (len(forward) + 1), [0] * len(forward)
    for value, index in born.items():
        changes[index] += value.nbytes
        changes[dies.get(value, index)] -= value.nbytes
        saved[index] += value.nbytes * (value in read_later)
    cuts = _cheapest_cuts(list(accumulate(changes))[:-1], saved)
    crossing = {
        value for value, index in born.items() if any(index <= cut < dies.get(value, 0) for cut in cuts)
    }
    nodes = forward[: cuts[-1] + 1] if cuts else ()
    repeatable = (node for node in nodes if not node.is_custom and node.op.overloadpacket not in _CHOICES)
    return {result for node in repeatable for result in node.results if result not in crossing}


def _cheapest_cuts(alive: Sequence[int], saved: Sequence[int]) -> list[int]:
    """The nodes after which to cut, for the least sum of the bytes at the cuts and in the largest segment."""
    totals, best, cuts = list(accumulate(saved)), math.inf, list[int]()
    for halvings in range(1, 17) if totals else ():
        limit, start, chosen = totals[-1] / 1.5**halvings, 0, list[int]()
        for index, total in enumerate(totals):
            if total - (totals[start - 1] if start else 0) > limit and index > start:
                # Cut in the segment's later half where the fewest bytes are alive, and as late as possible.
                places = [
                    place for place in range(start, index) if totals[index - 1] - totals[place] <= limit / 2
                ]
                chosen.append(min(places, key=lambda place: (alive[place], -place)))
                start = chosen[-1] + 1
        edges = [0, *(totals[cut] for cut in chosen), totals[-1]]
        size = sum(alive[cut] for cut in chosen) + max(b - a for a, b in pairwise(edges))
        if size < 0.95 * best:
            best, cuts = size, chosen
    return cuts
