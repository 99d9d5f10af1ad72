"""Which nodes go to Inductor, and which of their results are then never written to memory."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import torch

from shardwise.ir.graph import Node, Value, aten
from shardwise.ir.work import FLOPS, LOOKUPS
from shardwise.kernels.library import FUSIBLE
from shardwise.lowering.program import Computation, Instruction, reads
from shardwise.sharding.table import has_rule

_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
_SCATTERS = {
    aten.index_copy,
    aten.index_add,
    aten.scatter,
    aten.scatter_add,
    aten.index_put,
    aten.embedding_dense_backward,
}
_UNWRITTEN = WeakKeyDictionary[Computation, dict[torch.device, set[Value]]]()


def is_fusible(node: Node, torch_device: torch.device) -> bool:
    # A fused lookup counts a negative token from the end, and on a CPU a bad index ends the process.
    indexes = node.op in LOOKUPS or node.op.overloadpacket in _SCATTERS
    if node.op is aten.embedding.default or (indexes and torch_device.type == "cpu"):
        return False
    if not _COMPLEX.isdisjoint([value.dtype for value in node.operands + node.results]):
        return False
    is_known = node.op in FUSIBLE or (node.op.namespace == "aten" and has_rule(node.op))
    return is_known and not node.mutates


def fused_away(
    instructions: Sequence[Instruction], kept: Iterable[Value], torch_device: torch.device
) -> set[Value]:
    """The results of cheap nodes that only cheap nodes of the same segment read. This guesses what Inductor does."""
    stored, read_in, segment, unwritten = set(kept), dict[Value, int](), 0, set[Value]()
    for step in reversed(instructions):
        if not isinstance(step, Node) or not is_fusible(step, torch_device):
            segment += not isinstance(step, Node) or bool(step.results)
            stored.update(reads(step))
        elif step.op in FLOPS:
            stored.update(step.operands)
        else:
            inner = [
                made for made in step.results if made not in stored and read_in.get(made, segment) == segment
            ]
            if step.is_view and len(inner) < len(step.results):
                stored.update(step.operands)
            unwritten.update(inner)
            for value in step.operands:
                read_in.setdefault(value, segment)
    return unwritten


def unwritten_in(computation: Computation, torch_device: torch.device) -> set[Value]:
    """The same for a computation, which keeps its outputs. Both its time and its memory need the answer."""
    known = _UNWRITTEN.setdefault(computation, {})
    if torch_device not in known:
        outputs = (output.value for output in computation.outputs)
        known[torch_device] = fused_away(computation.instructions, outputs, torch_device)
    return known[torch_device]
