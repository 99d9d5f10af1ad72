"""Send each token only to the devices of its experts, and take only those devices' terms back.

    y = reduce_scatter(experts(all_gather(x), ids))    ->    y = combine(experts(dispatch(x, ids), ids), ids)

A routed gather leaves zeros for the other devices' tokens that a device's experts do not need, and a routed sum leaves
out terms that are zero. So shapes stay as they are, and a transport may always do the whole transfer instead.

The tokens are the rows of the tensor that travels. An element of another value belongs to the token that has the same
place in the flattened order, and all of a token's choices lie together among the `ids`.
"""

import math
from collections import defaultdict
from dataclasses import replace

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import EXACT, Node, Value, aten
from shardwise.ir.sizes import divides, is_exactly, typical
from shardwise.kernels.experts import expert_matmul, expert_outer, own_rows
from shardwise.lowering.experts import source_of_ids
from shardwise.lowering.program import Routing
from shardwise.lowering.steps import Reshard, Step, Steps
from shardwise.sharding.layout import PARTIAL, REPLICATED, AxisLayout, Split, balanced_cuts
from shardwise.sharding.rule import Place
from shardwise.sharding.table import rule_for

MOST_SHARE = 0.8  # where a device needs more of the tokens, NCCL's own collectives are faster
_KEEPING_FINITE = (aten._to_copy.default, aten.mul.Tensor)


def has_routed_transfers(cluster: Cluster) -> bool:
    """CPU workers and slices read each other's memory, so they would gain little."""
    return cluster.is_whole_gpus


def route_tokens(lowered: Steps, cluster: Cluster) -> Steps:
    roles = [axis.role for axis in lowered.mesh.axes]
    if "ep" not in roles or lowered.graph.numerics == EXACT or not has_routed_transfers(cluster):
        return lowered
    router, steps = _Router(lowered, roles.index("ep")), list[Step]()
    held, waiting, made = list[Step](), set[Value](), {*lowered.graph.inputs}
    for step in lowered.steps:
        routing = router.routing(step) if isinstance(step, Reshard) and step.is_transfer else None
        step = replace(step, routing=routing) if isinstance(step, Reshard) and routing else step
        # A gather, and the views of its result, now wait for the ids.
        held.append(step)
        waiting.update(step.results)
        later = list[Step]()
        for own in held:
            is_early = isinstance(own, Reshard) and own.routing and own.routing.ids not in made
            if is_early or not waiting.isdisjoint(own.operands):
                later.append(own)
            else:
                steps.append(own)
                made.update(own.results)
                waiting.difference_update(own.results)
        held = later
    assert not held
    return replace(lowered, steps=tuple(steps))


class _Router:
    def __init__(self, lowered: Steps, axis: int) -> None:
        self.lowered, self.axis, self.outputs = lowered, axis, set(lowered.outputs.values())
        self.producers = {result: step for step in lowered.steps for result in step.results}
        self.readers = defaultdict[Value, list[Step]](list)
        for step in lowered.steps:
            for operand in step.operands:
                self.readers[operand].append(step)

    def routing(self, step: Reshard) -> Routing | None:
        before, after = (self.lowered.layouts[value][step.axis] for value in (step.source, step.result))
        split, value = after if before == PARTIAL else before, step.source
        is_by_tokens = isinstance(split, Split) and split.dim < value.ndim - 1
        if step.axis != self.axis or not (
            is_by_tokens and value.dtype.is_floating_point and value.dtype.itemsize <= 4
        ):
            return None
        tokens = math.prod(value.shape[:-1])
        if before == PARTIAL:
            found = self.makers(value, tokens)
        else:
            found = self.users(step.result, tokens, before) if after == REPLICATED else None
        if not found or len(found) > 1:
            return None
        ((ids, among),) = found
        shares = self.lowered.mesh.axes[self.axis].shares
        cuts, choices = balanced_cuts(among, shares), typical(ids.numel) // typical(tokens)
        share = 1 - (1 - 1 / len(shares)) ** choices
        bounds = tuple(cut * among // cuts[-1] for cut in cuts)
        return Routing(ids, bounds, share) if share <= MOST_SHARE else None

    def key(self, node: Node, tokens: int) -> set[tuple[Value, int]] | None:
        ids = source_of_ids(node, self.producers)
        return {(ids, node.arg("among") or node.arg("experts").numel)} if divides(tokens, ids.numel) else None

    def is_partial(self, value: Value) -> bool:
        return self.lowered.layouts[value][self.axis] == PARTIAL

    def makers(self, value: Value, tokens: int) -> set[tuple[Value, int]] | None:
        """The routings by which this partial sum is zero for the tokens that have no expert on a device."""
        node = self.producers.get(value)
        if not (isinstance(node, Node) and self.is_partial(value)):
            return None
        if node.op in (expert_matmul, own_rows):
            return self.key(node, tokens)
        slots = tuple(slot for slot, operand in enumerate(node.operands) if self.is_partial(operand))
        terms = [node.operands[slot] for slot in slots]
        if slots not in rule_for(node).linear or not all(_keeps_tokens(node, term, tokens) for term in terms):
            return None
        return _union([self.makers(term, tokens) for term in terms])

    def users(self, value: Value, tokens: int, own: AxisLayout) -> set[tuple[Value, int]] | None:
        """The routings by which this value is needed only for the tokens that have an expert on a device,
        and for its `own` part of them."""
        found = list[set[tuple[Value, int]] | None]()
        for node in self.readers[value]:
            is_cut = isinstance(node, Reshard) and node.axis == self.axis and getattr(own, "dim", None) == 0
            if is_cut and self.lowered.layouts[node.results[0]][self.axis] == own:
                continue
            if not isinstance(node, Node):
                return None
            others = [operand for operand in node.operands if self.is_partial(operand)]
            if node.op in (expert_matmul, expert_outer):
                found.append(self.key(node, tokens) if value.ndim == 2 else None)
            elif not ((node.is_view or node.op in _KEEPING_FINITE) and _keeps_tokens(node, value, tokens)):
                return None
            elif others:
                found.append(
                    self.makers(others[0], tokens) if _keeps_tokens(node, others[0], tokens) else None
                )
            else:
                found.append(self.users(node.result, tokens, own))
        return None if value in self.outputs else _union(found)


def _union(found: list[set[tuple[Value, int]] | None]) -> set[tuple[Value, int]] | None:
    return set().union(*filter(None, found)) if None not in found else None


def _keeps_tokens(node: Node, operand: Value, tokens: int) -> bool:
    """Whether each token's part of the result depends only on that token's part of the operand."""
    if node.op is aten.reshape.default:
        return True
    slots = [slot for slot, own in enumerate(node.operands) if own is operand] + [len(node.operands)]
    factors, count = rule_for(node).factors, 1
    for dim, size in enumerate(operand.shape[: node.result.ndim]):
        is_kept = is_exactly(size, 1) or any(
            all(own.places[slot] == Place(dim) for slot in slots) for own in factors
        )
        if not is_kept or size != node.result.shape[dim]:
            return False
        if divides(tokens, count := count * size):
            return True
    return False
