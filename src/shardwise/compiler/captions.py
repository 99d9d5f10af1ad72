"""The sentences in which a plan says what it is for, and what its predictions rest on."""

from collections import Counter

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import STATE, Graph
from shardwise.ir.narrow import PARTS
from shardwise.ir.sizes import typical
from shardwise.ir.work import FLOPS, flops
from shardwise.kernels.quantized import dequantize


def job_of(model: str, graph: Graph) -> str:
    work = (
        "a step of generation"
        if graph.decodes
        else "a call"
        if graph.gradients is None
        else "a training step"
    )
    return f"planned for {work} of {model}{'' if graph.decodes else _batch(graph)}{_types(graph)}"


def _batch(graph: Graph) -> str:
    if not (value := next((value for value in graph.arguments if value.ndim), None)):
        return ""
    sizes = [f"{typical(size):,}" for size in value.shape]
    is_tokens = value.ndim == 2 and not value.dtype.is_floating_point
    return f" on {' x '.join(sizes)} {'tokens' if is_tokens else 'numbers'}"


def _types(graph: Graph) -> str:
    """The type of most of the weights, and that of most of the arithmetic if it is another."""
    held, computed = Counter[str](), Counter[str]()
    for name, value in graph.state_inputs.items():
        if not (name.startswith(STATE) or name.endswith(PARTS)):
            held[_name(value.dtype)] += typical(value.numel)
    for node in graph.nodes:
        if node.op is dequantize:
            held[node.arg("kind")] += typical(node.result.numel)
        elif node.op in FLOPS:
            computed[_name(node.operands[0].dtype)] += flops(node)
    weights, arithmetic = ([name for name, _ in own.most_common(1)] for own in (held, computed))
    others = [f", computed in {name}" for name in arithmetic if name not in weights]
    return "".join([*(f", with weights in {name}" for name in weights), *others])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def basis_of(cluster: Cluster) -> str:
    is_measured = "stream.float32" in cluster.devices[0].speed.named
    speeds = (
        "the cluster file" if cluster.is_described else "measured speeds" if is_measured else "nominal speeds"
    )
    speeds = f"the data sheet of the {cluster.data_sheet}" if cluster.data_sheet else speeds
    return f"bytes and flops are counted, and times are predictions from {speeds}"
