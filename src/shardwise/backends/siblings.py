"""Merge the matmuls that apply weights to the same few rows, such as those for queries, keys and values,
and the writes of one token's keys and values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from shardwise.ir.graph import Node, Value, aten
from shardwise.ir.sizes import is_exactly, typical
from shardwise.kernels.decoding import put_
from shardwise.kernels.invariant.ops import invariant_matmul
from shardwise.kernels.narrow_matmul import narrow_matmul
from shardwise.kernels.skinny_gemm import FEWEST_COLUMNS, MOST_ROWS, skinny_gemm, suits
from shardwise.kernels.support import runs_triton
from shardwise.lowering.program import Instruction

MOST_SIBLINGS = 4


def with_siblings_merged(
    instructions: Sequence[Instruction], held: Mapping[Value, Tensor]
) -> list[Instruction]:
    """A matmul moves up to its first sibling, but never past an instruction that could write to its operands."""
    grouped: list[Instruction | list[Node]] = []
    families: dict[Hashable, list[Node]] = {}
    for instruction in instructions:
        if isinstance(instruction, Node) and (key := _family_of(instruction, held)):
            if key not in families or len(families[key]) == MOST_SIBLINGS:
                families[key] = []
                grouped.append(families[key])
            families[key].append(instruction)
            continue
        if not isinstance(instruction, Node) or instruction.mutates:
            families.clear()
        if grouped and (both := _as_one_write(grouped[-1], instruction, held)):
            grouped[-1] = both
        else:
            grouped.append(instruction)
    return [step for group in grouped for step in (_merged(group) if isinstance(group, list) else [group])]


def _as_one_write(first: object, second: object, held: Mapping[Value, Tensor]) -> Node | None:
    if not (isinstance(first, Node) and isinstance(second, Node)):
        return None
    if not first.op is second.op is aten.index_copy_.default or first.args[1:3] != second.args[1:3]:
        return None
    (_, dim, index, _), targets = first.args, (first.args[0], second.args[0])
    if not all(own in held and held[own].is_contiguous() and runs_triton(held[own]) for own in targets):
        return None
    is_apart = first.result not in second.operands and targets[0] is not targets[1]
    if not (is_apart and is_exactly(index.numel, 1) and targets[0].shape == targets[1].shape != ()):
        return None
    args = targets, dim, index, (first.args[3], second.args[3])
    return Node(put_, args, {}, (first.result, second.result), first.module)


def _family_of(node: Node, held: Mapping[Value, Tensor]) -> Hashable:
    if node.op is invariant_matmul and all(part in held for part in node.operands[1:]):
        return node.op, node.args[0]
    if node.op is narrow_matmul and all(part in held for part in node.operands[1:]):
        forms = tuple((part.dtype, part.shape[1:]) for part in node.operands[1:])
        return node.args[0], tuple(map(len, node.args[1:6])), node.args[6:], forms
    return _is_skinny(node, held) and (node.op, node.operands[-2])


def _is_skinny(node: Node, held: Mapping[Value, Tensor]) -> bool:
    if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *biases, left, right = node.operands
    has_plain_bias = all(bias in held and bias.shape == right.shape[1:] for bias in biases)
    return has_plain_bias and right in held and suits(typical(left.shape[0]), held[right])


def _merged(family: Sequence[Node]) -> Sequence[Instruction]:
    if family[0].op is invariant_matmul:  # side by side, they let the ops between them be fused
        return family
    results = tuple(node.result for node in family)
    if (first := family[0]).op is narrow_matmul:
        lists = (sum(parts, ()) for parts in zip(*(node.args[1:6] for node in family), strict=True))
        return [replace(first, args=(first.args[0], *lists, *first.args[6:]), results=results)]
    rights = tuple(node.operands[-1] for node in family)
    biases = tuple(bias for node in family for bias in node.operands[:-2])
    left = family[0].operands[-2]
    rows = typical(left.shape[0])
    is_narrow = rows > 1 and sum(right.shape[1] for right in rights) < FEWEST_COLUMNS
    if is_narrow or (len(family) == 1 and (rows > MOST_ROWS or left.is_symbolic)):
        return family
    return [Node(skinny_gemm, (left, rights, biases), {}, results, family[0].module)]
