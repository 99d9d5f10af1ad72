"""Group a program's nodes into segments for Inductor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardwise.backends.segments import Segment, in_segments
from shardwise.ir.graph import Node, Value, aten, leaves
from shardwise.ir.sizes import Size
from shardwise.ir.work import FLOPS
from shardwise.kernels.decoding import STRETCH, long_argmax
from shardwise.kernels.library import FUSIBLE
from shardwise.kernels.support import emulates
from shardwise.lowering.fusing import is_fusible
from shardwise.lowering.program import Instruction, Optimize, Store, reads


def segmented(
    instructions: Sequence[Instruction], outputs: Sequence[Value], torch_device: torch.device
) -> list[Instruction | Segment]:
    if torch_device.type == "cuda":
        instructions = [
            replace(step, op=long_argmax, args=step.args[:1], kwargs={})
            if isinstance(step, Node) and _is_long_argmax(step)
            else step
            for step in instructions
        ]
    instructions = list(_assertions_last(list(_padding_last(instructions)), torch_device))
    return in_segments(
        instructions, outputs, partial(_compiles, torch_device=torch_device), _has_several_cheap_ops
    )


def _is_long_argmax(node: Node) -> bool:
    if node.op is not aten.argmax.default or node.symbols or not node.arg("keepdim"):
        return False
    scores = node.operands[0]
    is_last = scores.ndim > 0 and node.arg("dim") in (-1, scores.ndim - 1)
    return is_last and scores.dtype.is_floating_point and scores.shape[-1] >= 16 * STRETCH


def _compiles(node: Node, torch_device: torch.device) -> bool:
    """Inductor refuses a type that the GPU only emulates."""
    if node.symbols and not all(map(_is_whole_formula, leaves((node.args, node.kwargs)))):
        return False
    types = {value.dtype for value in (*node.operands, *node.results)}
    return is_fusible(node, torch_device) and not any(emulates(torch_device, dtype) for dtype in types)


def _is_whole_formula(leaf: Any) -> bool:
    return type(leaf) is not Size or (type(leaf.typical) is int and "min" not in leaf.source)


def _has_several_cheap_ops(nodes: Sequence[Node]) -> bool:
    """Fusing pays from two ops on. One of our own ops counts as two, since it expands to several of PyTorch's."""
    return sum(1 + (node.op in FUSIBLE) for node in nodes if not node.is_view and node.op not in FLOPS) > 1


def _padding_last(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Move each `full`, and each `cat` of one, down to its reader. Fused with that, it never reaches memory."""
    held: dict[Value, Node] = {}

    def release(values: Sequence[Value]) -> Iterator[Node]:
        for value in values:
            if node := held.pop(value, None):
                yield from release(node.operands)
                yield node

    for step in instructions:
        if isinstance(step, Node) and (
            step.op is aten.full.default or (step.op is aten.cat.default and held.keys() & step.operands)
        ):
            held[step.result] = step
            continue
        may_write = isinstance(step, (Store, Optimize)) or (isinstance(step, Node) and step.mutates)
        yield from release(list(held) if may_write else reads(step))
        yield step
    yield from release(list(held))


def _assertions_last(
    instructions: Sequence[Instruction], torch_device: torch.device
) -> Iterator[Instruction]:
    """An assertion would cut a segment in two, so it follows the segment."""
    held: list[Instruction] = []
    for step in instructions:
        if isinstance(step, Node) and not step.results:
            held.append(step)
            continue
        if not (isinstance(step, Node) and is_fusible(step, torch_device)):
            yield from held
            held.clear()
        yield step
    yield from held
