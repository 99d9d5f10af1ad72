"""Read a quantized weight as its codes and scales, which are state inputs in its place.

y = mm(x, w)    ->    w = dequantize(w.<codes>, w.<scales>); y = mm(x, w)
"""

from collections.abc import Mapping
from dataclasses import replace

from shardwise.ir.graph import Graph, Node, Value

PARTS = (".<codes>", ".<scales>", ".<zeros>", ".<groups>")  # end the names of the operands of `dequantize`
TRANSPOSED = ".mT"  # comes before those, if the weight has a column for each output


def owner_of(name: str) -> str:
    """The weight of which this state input is a part, or else its own name."""
    return name.rpartition(".<")[0].removesuffix(TRANSPOSED) if name.endswith(PARTS) else name


def pinned_codes(splits: Mapping[str, int | None], graph: Graph) -> dict[str, int | None]:
    """For the codes of each weight that is pinned to a split, the dimension that corresponds to the pinned one."""
    dims = dict[str, int | None]()
    for name, codes in graph.state_inputs.items():
        if name.endswith(PARTS[0]) and owner_of(name) in splits:
            dim, last = splits[owner_of(name)], codes.ndim - 1
            swapped = {last: last - 1, last - 1: last} if name.endswith(TRANSPOSED + PARTS[0]) else {}
            dims[name] = None if dim is None else swapped.get(dim, dim)
    return dims


def dequantizing(graph: Graph, decoders: Mapping[str, Graph]) -> Graph:
    """A weight's decoder runs just before its first reader. Its state inputs are named by what follows the weight's."""
    state_inputs, waiting = dict(graph.state_inputs), dict[Value, list[Node]]()
    for name, decoder in decoders.items():
        renamed = {decoder.outputs[0]: (weight := state_inputs.pop(name))}
        for suffix, part in decoder.state_inputs.items():
            state_inputs[name + suffix] = renamed[part] = Value.like(part)
        waiting[weight] = [
            node.on(
                [renamed[operand] for operand in node.operands],
                [renamed.setdefault(node.result, Value.like(node.result))],
            )
            for node in decoder.nodes
        ]
    nodes = list[Node]()
    for node in graph.nodes:
        for operand in node.operands:
            nodes += (replace(made, module=node.module) for made in waiting.pop(operand, ()))
        nodes.append(node)
    nodes += (made for rest in waiting.values() for made in rest)
    return replace(graph, state_inputs=state_inputs, nodes=tuple(nodes))
