"""Join narrow matmuls that share a large operand or result, such as a device's parts of queries, keys and values.

    q = mm(x, a); k = mm(x, b)    ->    both = mm(x, cat(a, b)); q = slice(both); k = slice(both)

Apart, each passes over that tensor and leaves the chip half idle. Joined, they cost a copy of their small operands.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from shardwise.ir.builder import Builder
from shardwise.ir.graph import EXACT, Node, Value, aten
from shardwise.ir.work import FLOPS, LOOKUPS
from shardwise.kernels.wide_matmul import add_matmul, wide_matmul
from shardwise.lowering.program import DeviceContext, Instruction, Start, Wait, reads, roots_of, writes

# The side along which a matmul is joined is at most this long, and what is shared is this many times as large as
# what is copied.
WIDEST, LEAST_RATIO = 512, 4
SHORTEST_SHARED_SIDE = 256
MOST_COLUMNS = 2**14  # more are a vocabulary, whose logits are made in chunks to save memory
ALIGNMENT = 8  # elements. A GPU's fast kernels need it of each part's address and of the whole's rows
MOST_JOINED, MOST_MOVED = 4, 64  # matmuls, and cheap nodes that make a later one's operands
LONGEST_STAY = 100  # instructions for which one part may keep the whole in memory; about a layer
ROWS, COLUMNS, TERMS = range(3)
Families = Mapping[Node, tuple[int, Sequence[Node]]]  # along what a matmul is joined, and its later siblings


def join_matmuls(instructions: Sequence[Instruction], context: DeviceContext) -> Sequence[Instruction]:
    """Later siblings move up to the first. No transfer moves, so devices may differ in what they join.

    Matmuls that other devices run too stay apart, because all replicas must round alike. Exact numerics join none.
    """
    families = {} if context.numerics == EXACT else _families(instructions, context.replicated)
    return _Joiner(instructions, families).joined() if families else instructions


def _is_narrow(node: Node, along: int) -> bool:
    (rows, terms), columns = node.typical.operands[-2].shape, node.typical.result.shape[1]
    joined, shared = {ROWS: (rows, columns), COLUMNS: (columns, rows), TERMS: (terms, columns)}[along]
    is_large = shared >= max(LEAST_RATIO * joined, SHORTEST_SHARED_SIDE)
    return is_large and columns <= MOST_COLUMNS and 0 < joined <= WIDEST and joined % ALIGNMENT == 0


def _families(instructions: Sequence[Instruction], replicated: Collection[Value]) -> Families:
    roots, epoch = roots_of(instructions), 0
    alike = {roots.get(value, value) for value in replicated}
    totals = {step.operands[0] for step in instructions if isinstance(step, Node) and step.op is add_matmul}
    # A matmul may have been cut so that its first part travels while the next is computed.
    sources = (step.transfer.source for step in instructions if isinstance(step, Start))
    sent = {roots.get(source, source) for source in sources}
    groups = defaultdict[tuple[int, int, Hashable], list[Node]](list)
    for step in instructions:
        if not isinstance(step, Node):  # nothing moves past a store, or into another pipeline action
            epoch += not isinstance(step, (Start, Wait)) or step.transfer.is_send
        elif step.op in (aten.mm.default, aten.addmm.default, wide_matmul, add_matmul) and not step.kwargs:
            *others, left, right = step.operands
            if roots.get(left, left) in alike and roots.get(right, right) in alike:
                continue
            ways: dict[int, Hashable] = {}
            if step.op is add_matmul or step.result in totals:
                ways[TERMS] = roots.get(step.result, step.result), left.dtype
            elif step.result not in sent and all(bias.shape == right.shape[1:] for bias in others):
                ways = {COLUMNS: (step.op, left)} | ({} if others else {ROWS: (step.op, right)})
            for along in (along for along in ways if _is_narrow(step, along)):
                groups[along, epoch, ways[along]].append(step)
    return {
        node: (along, nodes[at + 1 : at + MOST_JOINED])
        for (along, *_), nodes in groups.items()
        for at, node in enumerate(nodes[:-1])
        if node.op is not add_matmul
    }


class _Joiner:
    def __init__(self, instructions: Sequence[Instruction], families: Families) -> None:
        self.instructions, self.families = instructions, families
        self.places = {value: index for index, step in enumerate(instructions) for value in writes(step)}
        roots = roots_of(instructions)
        self.last_reads = {
            roots.get(value, value): index for index, step in enumerate(instructions) for value in reads(step)
        }
        self.done: set[Node] = set()
        # What the forward pass has joined serves the backward pass, whose siblings come in another order.
        self.ranks: dict[Value, int] = {}
        self.wholes: dict[Hashable, Value] = {}

    def joined(self) -> list[Instruction]:
        rewritten = list[Instruction]()
        for index, step in enumerate(self.instructions):
            if not isinstance(step, Node):
                rewritten.append(step)
            elif step not in self.done:
                rewritten += self.with_siblings(step, index) if step in self.families else [step]
        return rewritten

    def with_siblings(self, first: Node, index: int) -> list[Node]:
        (along, siblings), members, moved = self.families[first], [first], list[Node]()
        for sibling in siblings:
            is_free = sibling not in self.done and (
                along != TERMS or sibling.operands[0] is members[-1].result
            )
            if is_free and (needed := self.needed_for(sibling.operands[along == TERMS :], index)) is not None:
                members.append(sibling)
                moved += needed
                self.done.update([*needed, sibling])
        if len(members) == 1:
            return members
        builder, last = Builder(), members[-1]
        builder.module = first.module
        members.sort(key=lambda member: self.rank(member.operands[-2 if along == ROWS else -1]))
        *biases, lefts, rights = zip(
            *(member.operands[along == TERMS and member is not first :] for member in members), strict=True
        )
        operands = [
            *(builder.cat(bias, 0) for bias in biases),
            lefts[0] if along == COLUMNS else self.cat(builder, lefts, int(along == TERMS)),
            rights[0] if along == ROWS else self.cat(builder, rights, int(along == COLUMNS)),
        ]
        if along == TERMS:
            return [*moved, *builder.nodes, first.on(operands, last.results)]
        whole = Value((operands[-2].shape[0], operands[-1].shape[1]), first.result.dtype)
        edges = pairwise(accumulate((member.result.shape[along] for member in members), initial=0))
        parts = [
            replace(member, op=aten.slice.Tensor, args=(whole, along, *edge, 1))
            for member, edge in zip(members, edges, strict=True)
        ]
        kept = self.with_copies(parts, index) if along == COLUMNS else parts
        return [*moved, *builder.nodes, first.on(operands, [whole]), *kept]

    def with_copies(self, parts: Sequence[Node], index: int) -> Iterator[Node]:
        """Copy a part that outlives its siblings, since as a view it would keep the whole result alive."""
        lives = [self.last_reads.get(part.result, len(self.instructions)) - index for part in parts]
        for part, life in zip(parts, lives, strict=True):
            if life > min(lives) + LONGEST_STAY:
                yield (view := part.on(part.operands, [Value.like(part.result)]))
                dense = {"memory_format": torch.contiguous_format}
                part = replace(part, op=aten.clone.default, args=view.results, kwargs=dense)
            yield part

    def needed_for(self, values: Sequence[Value], index: int) -> list[Node] | None:
        """The nodes from `index` on that must run for these values, if they are few and cheap."""
        pending, needed = list(values), dict[int, Node]()
        while pending:
            at = self.places.get(pending.pop(), -1)
            node = self.instructions[at]
            if at < index or at in needed:
                continue
            if not isinstance(node, Node) or node.op in FLOPS or node.op in LOOKUPS:
                return None
            if node.mutates or node.is_custom or len(needed) == MOST_MOVED:
                return None
            if node not in self.done:
                needed[at] = node
                pending += node.operands
        return [needed[at] for at in sorted(needed)]

    def stored(self, value: Value) -> tuple[Value, bool]:
        """The matrix of which this is a view, and whether it is transposed."""
        node = self.instructions[self.places[value]] if value in self.places else None
        if not isinstance(node, Node) or node.op not in (aten.alias.default, aten.permute.default):
            return value, False
        source, is_transposed = self.stored(node.operands[0])
        return source, is_transposed != (node.args[1:] == ((1, 0),))

    def rank(self, value: Value) -> int:
        return self.ranks.get(self.stored(value)[0], len(self.ranks))

    def cat(self, builder: Builder, parts: Sequence[Value], dim: int) -> Value:
        """Concatenate the parts as they lie in memory, so that the copy transposes nothing.

        A later matmul reuses a copy of activations. A copy of weights is not kept.
        """
        stored, transposed = zip(*map(self.stored, parts), strict=True)
        for matrix in stored:
            self.ranks.setdefault(matrix, len(self.ranks))
        if len(set(transposed)) > 1:
            return builder.cat(parts, dim)
        key = stored, dim ^ transposed[0]
        whole = self.wholes.get(key) or builder.cat(*key)
        if self.places.keys() >= set(stored):
            self.wholes[key] = whole
        return builder.permute(whole, (1, 0)) if transposed[0] else whole
