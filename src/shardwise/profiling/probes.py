"""The ops whose times make a device's curves, at sizes that suit its nominal speed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardwise.cluster.cluster import Device
from shardwise.ir.graph import Node, Op, Value, aten, leaves, map_leaves
from shardwise.ir.work import flops, traffic
from shardwise.kernels.attention import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from shardwise.kernels.skinny_gemm import has_kernel, skinny_gemm
from shardwise.kernels.support import has_triton
from shardwise.planner.cost_model import CostModel
from shardwise.planner.device_traits import traits_of

FLOAT = torch.float32
MOST_REPEATS, FEW_REPEATS = 200, 3
# From this many rows on, a GPU gets wider matrices. Otherwise the rate would show how a few tiles happen to fill it.
LEAST_WIDE_ROWS = 256
EMULATED_SHARE = 1 / 8  # of its speed, that a CPU without kernels for them has in 16-bit matmuls


class Sizes(NamedTuple):
    """How large the probes are on one type of device."""

    lasting: float  # the seconds that a probe should last
    longest: float  # the seconds that one op may be expected to take in a quick profile
    large_bytes: int  # more than any cache holds
    pooling_bytes: int
    images: int  # in a convolution's batch
    matrix_side: int  # of a skinny GEMM's weight
    link_numel: int  # of the tensor that measures a link's bandwidth


SIZES = {
    "cpu": Sizes(0.012, 0.04, 2**26, 2**20, images=2, matrix_side=1024, link_numel=2**19),
    "cuda": Sizes(1.5e-3, 4e-3, 2**28, 2**24, images=32, matrix_side=4096, link_numel=2**23),
}


class Probe(NamedTuple):
    """A point of the curve `name`. `amount` is what its nodes do in all: operations or bytes."""

    name: str
    size: float
    nodes: tuple[Node, ...]
    amount: float


def _node(op: Op, *args: Any, **kwargs: Any) -> Node:
    def on_meta(leaf: Any) -> Any:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, Value) else leaf

    results = op(*map_leaves(on_meta, args), **kwargs)
    tensors = (result for result in leaves(results) if result is not None)
    return Node(op, args, kwargs, tuple(map(Value.like, tensors)))


def _square(side: int, dtype: torch.dtype) -> list[Node]:
    turned = _node(aten.permute.default, Value((side, side), dtype), (1, 0))
    return [turned, _node(aten.mm.default, Value((side, side), dtype), turned.result)]


def _attention(kernel: str, length: int, dtype: torch.dtype, device: Device) -> list[Node]:
    if traits_of(device).is_accelerator:
        shape = max(1, 4096 // length), 16, length, 128
    else:
        shape = max(1, 256 // length), device.threads * (4 if length <= 512 else 1), length, 64
    mask = Value((shape[0], 1, length, length), dtype) if kernel.startswith("masked") else None
    operands = (*(Value(shape, dtype) for _ in range(3)), mask, kernel.startswith("causal"), shape[3] ** -0.5)
    if not kernel.endswith("backward"):
        return [_node(attention, *operands)]
    forward = _node(attention_forward, *operands)
    return [forward, _node(attention_backward, *operands, *forward.results, Value(shape, dtype))]


def _convolution(kernel: str, size: int, dtype: torch.dtype, device: Device) -> list[Node]:
    """As in a residual network: more channels have a smaller image, and a pointwise one widens them."""
    if kernel.startswith("depthwise"):
        channels, made, groups, window = 192, 192, 192, math.isqrt(size)
    else:
        channels, groups = size, 1
        made, window = (4 * size, 1) if kernel.startswith("pointwise") else (size, 3)
    side, rows = min(56, 3584 // channels), SIZES[device.torch_device.type].images
    image = Value((rows, channels, side, side), dtype)
    weight = Value((made, channels // groups, window, window), dtype)
    settings = ((1, 1), (window // 2,) * 2, (1, 1), False, (0, 0), groups)
    if not kernel.endswith("backward"):
        return [_node(aten.convolution.default, image, weight, None, *settings)]
    operands = (Value((rows, made, side, side), dtype), image, weight, None, *settings)
    masks = (True, False, False), (False, True, False)
    return [_node(aten.convolution_backward.default, *operands, mask) for mask in masks]


def _pooling(channels: int) -> list[Node]:
    image = Value((1, channels, 68, 68), FLOAT)  # with its results, 32 KiB a channel
    return [_node(aten.max_pool2d_with_indices.default, image, (3, 3), (2, 2), (1, 1))]


def _adamw(count: int) -> list[Node]:
    tensors = [(Value((count,), FLOAT),) for _ in range(4)]
    numbers = {"lr": 1e-9, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    flags = {"amsgrad": False, "maximize": False}
    return [Node(aten._fused_adamw_.default, (*tensors, (), (Value((), FLOAT),)), numbers | flags, ())]


def probes(name: str, device: Device, is_thorough: bool, most_repeats: int) -> Iterator[Probe]:
    """The probes for a curve such as `square.float32`."""
    kernel, dtype = name.split(".")[0], getattr(torch, name.split(".")[1])
    sizes = SIZES[device.torch_device.type]
    large, longest = sizes.large_bytes, sizes.longest * (4 if is_thorough else 1)
    is_emulated = device.torch_device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if is_emulated and dtype.itemsize == 2 and kernel.endswith(("square", "thin")):
        device = replace(device, speed=device.speed.scaled(EMULATED_SHARE))
    if kernel.endswith("thin"):
        yield from _skinny_gemms(name, dtype, device, longest)
        return
    ladders: dict[str, tuple[tuple[int, ...], Callable[[int], list[Node]]]] = {
        "square": ((16, 64, 128, 256, 512, 1024, 2048, 4096, 8192), lambda side: _square(side, dtype)),
        "attention": ((32, 128, 512, 2048, 8192), lambda size: _attention(kernel, size, dtype, device)),
        "depthwise": ((9, 25, 49), lambda size: _convolution(kernel, size, dtype, device)),
        "convolution": ((16, 64, 256, 512), lambda size: _convolution(kernel, size, dtype, device)),
        "stream": (
            (2**10, 2**16, 2**20, 2**23, large),
            lambda size: [_node(aten.add.Tensor, *(Value((size // 12,), dtype) for _ in range(2)))],
        ),
        "function": (
            (2**10, 2**16, 2**20, 2**23, large // 2),
            lambda size: [_node(aten.silu.default, Value((size // 8 - 64,), dtype))],
        ),
        "pooling": ((sizes.pooling_bytes,), lambda size: _pooling(size // 2**15)),
        "fresh": ((large,), lambda size: [_node(aten.ones_like.default, Value((size // 4,), dtype))]),
        "optimizer": ((2**16, large), lambda size: _adamw(size // 28)),
    }
    points, make = next(ladder for family, ladder in ladders.items() if family in kernel)
    for size in points:
        nodes = make(size)
        setup, timed = (nodes[:-1], nodes[-1:]) if kernel == "square" else ([], nodes)
        seconds = sum(map(CostModel(device.speed).node_seconds, timed))
        if size == points[0] or seconds <= longest:
            repeats = min(most_repeats, math.ceil(sizes.lasting / seconds))
            again = [node for _ in range(repeats) for node in _again(timed)]
            counted = [node for node in timed if node.op is not attention_forward]
            moved = size if kernel in ("fresh", "optimizer") else sum(traffic(timed[0]))
            amount = sum(map(flops, counted)) or moved
            yield Probe(name, size, (*setup, *again), repeats * amount)


def _again(nodes: list[Node]) -> list[Node]:
    """The same work with results of its own, so that each is freed before the next is made."""
    new = {value: Value.like(value) for node in nodes for value in node.results}
    return [
        node.on((new.get(value, value) for value in node.operands), [new[value] for value in node.results])
        for node in nodes
    ]


def _skinny_gemms(name: str, dtype: torch.dtype, device: Device, longest: float) -> Iterator[Probe]:
    """Each probe starts at the weight after the last one's, so that few of its weights are in a cache."""
    sizes, on_gpu = SIZES[device.torch_device.type], traits_of(device).is_accelerator
    shape, longest = (sizes.matrix_side, sizes.matrix_side), longest * (1 + on_gpu)
    count = sizes.large_bytes // Value(shape, dtype).nbytes
    turned, start = [_node(aten.permute.default, Value(shape, dtype), (1, 0)) for _ in range(count)], 0
    for rows in (1, 16, 256, 1024) if name.startswith("lone") else (1, 2, 4, 16, 64, 256, 1024, 4096):
        if on_gpu and rows == LEAST_WIDE_ROWS:
            count, wide = 2, (count // 2 * shape[0], shape[1])
            turned = [_node(aten.permute.default, Value(wide, dtype), (1, 0)) for _ in range(count)]
        left = Value((rows, shape[0]), dtype)
        matmuls = [_node(aten.mm.default, left, weight.result) for weight in turned]
        seconds, amount = CostModel(device.speed).node_seconds(matmuls[0]), flops(matmuls[0])
        # A fused program uses our own kernel here, so the probe does too.
        if on_gpu and rows == 1 and has_kernel(dtype, 1, *shape) and has_triton(device.torch_device, dtype):
            matmuls = [
                Node(skinny_gemm, (left, matmul.operands[1:], ()), {}, matmul.results) for matmul in matmuls
            ]
        # A GPU reads all of them once in less time than a clock on the host can tell.
        wanted = max(count, min(MOST_REPEATS, math.ceil(sizes.lasting / seconds)) * on_gpu)
        if used := min(wanted, int(longest / seconds) or rows == 1):
            indices = [(start + at) % count for at in range(used)]
            nodes = (*(turned[at] for at in indices[:count]), *(_again([matmuls[at]])[0] for at in indices))
            yield Probe(name, rows, nodes, used * amount)
            start += used
