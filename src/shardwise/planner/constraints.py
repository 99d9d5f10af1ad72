"""What the words `dp`, `tp` and `cp` demand of the ops along their axis."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardwise.ir.attention import ATTENTIONS, FUSED_ATTENTIONS
from shardwise.ir.graph import STATE, Graph, Node, Op, Value, aten
from shardwise.ir.sizes import typical
from shardwise.ir.work import FLOPS, LOOKUPS
from shardwise.kernels.cross_entropy import cross_entropy_backward, labelled_score, sum_of_exponentials
from shardwise.kernels.exact.attention import exact_attention_backward
from shardwise.lowering.ring import ring_option
from shardwise.planner.units import Unit
from shardwise.sharding.layout import PARTIAL, REPLICATED, AxisLayout, Split, balanced_cuts, mirrored_cuts
from shardwise.sharding.rule import OpStrategy
from shardwise.sharding.table import is_registered, rule_for

# Under `tp`, no device takes more than this multiple of its fair part of a weight, if that can be avoided.
WORST_BALANCE = 1.5
FEWEST_ACROSS = 8  # elements for each device
_CROSS_ENTROPY = (sum_of_exponentials, labelled_score, cross_entropy_backward)


def batch_size(values: Sequence[Value]) -> int:
    matrices = [value for value in values if value.ndim > 1] or [value for value in values if value.ndim]
    return next((value.shape[0] for value in matrices if value.shape[0] > 1), 1)


def data_inputs(graph: Graph) -> set[Value]:
    """The inputs that belong to a batch: the arguments, and state such as a key-value cache."""
    state = (value for name, value in graph.state_inputs.items() if name.startswith(STATE))
    return {*graph.arguments, *state}


def batch_splits(values: Sequence[Value], shares: Sequence[float]) -> dict[Value, AxisLayout]:
    """The split of each of a call's tensors whose first dimension is the batch."""
    batch = batch_size(values)
    split = Split(0, 1, balanced_cuts(batch, shares))
    return {value: split for value in values if batch > 1 and value.shape[:1] == (batch,)}


def follow_batch(
    units: Sequence[Unit],
    inputs: Mapping[Value, AxisLayout],
    shares: Sequence[float],
    chosen: Mapping[Node, OpStrategy] | None = None,
) -> list[OpStrategy]:
    """Each op that is not `chosen` keeps its operands' split or partial sum if it can, and otherwise runs whole."""
    layouts: dict[Value | None, AxisLayout] = {}
    options, from_batch = [], {value for value, layout in inputs.items() if layout != PARTIAL}
    for unit in units:
        option = chosen.get(unit.node) if chosen and unit.node else None
        if unit.node is None and unit.results:
            layout = inputs.get(unit.results[0], REPLICATED)
            option = OpStrategy((layout,), (layout,))
        elif unit.node and unit.operands and inputs.get(unit.node.operands[0]) == PARTIAL:
            option = next(iter(unit.rule.on_partial_sums()), None)  # it adds to a sum of gradients
        if option is None:
            have = tuple(layouts[value] for value in unit.operands)
            sizes = [value.nbytes if value else 0 for value in unit.operands]
            slots = sorted(range(len(sizes)), key=lambda slot: -sizes[slot])
            option = next(filter(None, (unit.rule.following(slot, have[slot]) for slot in slots)), None)
            if (
                unit.node
                and PARTIAL in have
                and unit.results
                and typical(unit.node.result.numel) <= _largest_operand(unit.node)
            ):
                linear = (strategy for strategy in unit.rule.on_partial_sums() if strategy.operands == have)
                option = option or next(linear, None)
        if unit.node and ((option and option.divides) or not from_batch.isdisjoint(unit.operands)):
            from_batch.update(unit.results)
            option = option or _by_rows(unit, from_batch, shares)
            option = option or (None if chosen is None else _across(unit, layouts, shares))
        options.append(option or unit.rule.whole())
        layouts.update(zip(unit.results, options[-1].results, strict=False))
    return _only_needed_rows(units, options, layouts)


def _largest_operand(node: Node) -> int:
    return max(typical(operand.numel) for operand in node.operands)


def _only_needed_rows(
    units: Sequence[Unit], options: list[OpStrategy], layouts: Mapping[Value | None, AxisLayout]
) -> list[OpStrategy]:
    """Divide the whole ops whose readers all take the same part, as at the start of a backward pass."""
    wanted: dict[Value | None, set[AxisLayout]] = defaultdict(set)
    for unit in (unit for unit in units if unit.node is None and unit.results):
        wanted[unit.operands[0]].add(REPLICATED)
    for index, unit in reversed(list(enumerate(units))):
        rule, parts = unit.rule, wanted[unit.results[0]] if len(unit.results) == 1 else set()
        is_whole = unit.node and len(parts) == 1 and options[index] == rule.whole()
        if is_whole and not any(isinstance(layouts[value], Split) for value in unit.operands):
            options[index] = rule.following(rule.operand_count, *parts) or options[index]
        for value, layout in zip(unit.operands, options[index].operands, strict=True):
            wanted[value].add(layout)
    return options


def _by_rows(unit: Unit, from_batch: set[Value], shares: Sequence[float]) -> OpStrategy | None:
    """Divide a matmul by its rows even after the batch was gathered, as happens to sort it."""
    for factor in unit.rule.factors if unit.node and unit.node.op in FLOPS else ():
        touched = [value for value, place in zip(unit.operands, factor.places, strict=False) if place]
        if factor.places[-1] and touched and from_batch.issuperset(touched):
            return unit.rule.balanced(factor, shares)
    return None


def _across(
    unit: Unit, layouts: Mapping[Value | None, AxisLayout], shares: Sequence[float]
) -> OpStrategy | None:
    """Split a slice of a split sequence along its largest factor, so that next-token logits are not gathered."""
    if not (unit.node and unit.node.op is aten.slice.Tensor and isinstance(layouts[unit.operands[0]], Split)):
        return None
    factors = (factor for factor in unit.rule.factors if None not in factor.places)
    widest = max(factors, key=lambda factor: typical(factor.size), default=None)
    keeps_most = 2 * typical(unit.node.result.numel) > _largest_operand(unit.node)
    if not (widest and keeps_most and typical(widest.size) >= FEWEST_ACROSS * len(shares)):
        return None
    return unit.rule.balanced(widest, shares)


def _takes_weights(node: Node) -> bool:
    is_matmul = node.op in FLOPS and node.op not in ATTENTIONS
    return is_matmul or node.op is aten.embedding.default or is_registered(node.op)


def weights_to_split(
    graph: Graph, weights: set[Value], *, except_keys: bool, only: Collection[Op] = ()
) -> dict[Node | Value, int]:
    """Tensor parallelism: the weights, and the ops that use them, each with the operand that must be split.

    With `except_keys`, the projections of keys and values are left free, so that groups can be repeated. Under `ep`
    it is `only` the experts' ops.
    """
    origins = {weight: weight for weight in weights if weight.ndim > 1}
    exempt = _projections(graph, slice(1, 3)) - _projections(graph, slice(1)) if except_keys else set()
    demands: dict[Node | Value, int] = {}
    unchanging = {*weights, *graph.constants}
    for node in graph.nodes:
        if unchanging.issuperset(node.operands) and not _takes_weights(node):
            # A view of a weight, a cast or a normalization of it counts as the weight. The largest source wins.
            unchanging.update(node.results)
            sources = filter(origins.__contains__, node.operands)
            for source in sorted(sources, key=lambda source: source.nbytes):
                whole = (
                    result
                    for result in node.results
                    if node.is_view or typical(result.numel) >= typical(source.numel)
                )
                origins |= dict.fromkeys(whole, origins[source])
        elif only and node.op not in only:
            continue
        elif node.op in _CROSS_ENTROPY:
            demands[node] = 0
        elif _takes_weights(node) and node not in exempt:
            rule = rule_for(node)
            slots = [
                slot for slot, value in enumerate(node.operands) if value in origins and slot != rule.bias
            ]
            slots = [slot for slot in slots if any(factor.places[slot] for factor in rule.factors)]
            if slots:
                slot = max(slots, key=lambda slot: typical(node.operands[slot].numel))
                demands[node], demands[origins[node.operands[slot]]] = slot, 0
    return demands


def _projections(graph: Graph, operands: slice) -> set[Node]:
    """The matmuls that make these operands of attention."""
    pending = [value for node in graph.nodes if node.op in ATTENTIONS for value in node.args[operands]]
    seen: set[Node] = set()
    while pending:
        node = graph.producers.get(pending.pop())
        if node is not None and node not in seen:
            seen.add(node)
            pending += () if _takes_weights(node) else node.operands
    return set(filter(_takes_weights, seen))


def splitting(
    node: Node | None, options: Sequence[OpStrategy], slot: int, shares: Sequence[float]
) -> list[OpStrategy]:
    """The options that split an operand fairly; failing that, at all; failing that, all options."""

    def imbalance(option: OpStrategy) -> float:
        split = option.operands[slot]
        assert isinstance(split, Split)
        return split.imbalance(shares)

    divided = [option for option in options if isinstance(option.operands[slot], Split)]
    if node and node.op in _CROSS_ENTROPY:  # by classes, as the head leaves its scores
        divided = [option for option in divided if getattr(option.operands[0], "dim", None) == 1]
    limit = max(WORST_BALANCE, min(map(imbalance, divided), default=0))
    return [option for option in divided if imbalance(option) <= limit] or list(options)


def follow_sequence(
    graph: Graph, units: Sequence[Unit], sums: Mapping[Value, AxisLayout], shares: Sequence[float]
) -> list[OpStrategy]:
    """Under `cp`, attention is divided by position, and the other ops follow it.

    Without attention as one op, the sequence is dimension 1 of the longest arguments.
    """

    def split(value: Value, dim: int) -> Split:
        return Split(dim, 1, mirrored_cuts(value.shape[dim], shares), mirrored=True)

    def by_position(node: Node) -> OpStrategy:
        """Exact and invariant attention read all keys. The exact gradient is divided by heads or by rows."""
        if node.op in FUSED_ATTENTIONS:
            return ring_option(node, split(node.args[0], 2), split(node.args[1], 2))
        rule = rule_for(node)
        widest = max(rule.factors, key=lambda factor: typical(factor.size), default=None)
        other = rule.balanced(widest, shares) if widest else rule.whole()
        return rule.following(0, split(node.args[0], 2)) or other

    rings = {
        node: by_position(node)
        for node in graph.nodes
        # A decoding step has no arguments, and its cache is whole on every device.
        if graph.arguments
        and node.op in ATTENTIONS
        and node.args[0].shape[2] > 1
        and node.args[1].shape[2] > 1
    }
    if not rings:
        length = max((value.shape[1] for value in graph.arguments if value.ndim > 1), key=typical, default=1)
        longest = (value for value in graph.arguments if length > 1 and value.shape[1:2] == (length,))
        inputs = {value: split(value, 1) for value in longest}
        return follow_batch(units, {**inputs, **sums}, shares, {})
    options = follow_batch(units, sums, shares, _leading_to(graph, units, rings))
    wanted: dict[Value | None, set[AxisLayout]] = {}
    for unit, option in zip(units, options, strict=True):
        for value, layout in zip(unit.operands, option.operands, strict=True):
            wanted.setdefault(value, set()).add(layout)
    for index, value in enumerate(graph.arguments):  # each device takes only the part that it reads
        layout, *others = wanted.get(value) or [REPLICATED]
        if isinstance(layout, Split) and not others:
            options[index] = OpStrategy((layout,), (layout,))
    return options


def _leading_to(
    graph: Graph, units: Sequence[Unit], rings: Mapping[Node, OpStrategy]
) -> dict[Node, OpStrategy]:
    """The options with which the nodes before attention make just what it reads.

    What is made of the arguments alone, such as a mask, is left out: its parts may be read in several ways.
    """
    data, active = data_inputs(graph), set[Value]()
    for node in graph.nodes:
        if not data.isdisjoint(node.operands):
            data.update(node.results)
            reads_weights = (
                node.op in LOOKUPS and node.operands[0] not in data and node.result.dtype.is_floating_point
            )
            if node.op in FLOPS or reads_weights or not active.isdisjoint(node.operands):
                active.update(node.results)
    chosen, wanted = dict(rings), dict[Value | None, AxisLayout]()
    for unit in reversed(units):
        if unit.node and not active.isdisjoint(unit.results):
            results = enumerate(unit.results, unit.rule.operand_count)
            options = (unit.rule.following(slot, wanted[value]) for slot, value in results if value in wanted)
            option = chosen.get(unit.node) or next(filter(None, options), None)
            if option and unit.node.op is not exact_attention_backward:
                chosen[unit.node] = option
                pairs = zip(unit.operands, option.operands, strict=True)
                wanted |= {value: layout for value, layout in pairs if isinstance(layout, Split)}
    return {**chosen, **rings}
