"""The families of rules that the table is written in. Each gives a function from a node to its rule."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

import torch

from shardwise.ir.builder import widens
from shardwise.ir.graph import Node, Value
from shardwise.ir.sizes import divides, gcd, lcm, typical
from shardwise.sharding.layout import PARTIAL_MAX
from shardwise.sharding.notation import read_factors
from shardwise.sharding.rule import Factor, Place, Rule

Family = Callable[[Node], Rule]
Dims = str | Callable[[Node], Iterable[int]]  # an argument's name, or a function that gives the dimensions


def _rule(node: Node, factors: Iterable[Factor] = ()) -> Rule:
    has_work = all(operand.numel for operand in node.operands)
    divisible = tuple(factor for factor in factors if has_work and typical(factor.size) > 1)
    return Rule(len(node.operands), len(node.results), divisible)


def _tensors(node: Node) -> tuple[Value, ...]:
    return (*node.operands, *node.results)


def whole(node: Node) -> Rule:
    """The op cannot be divided."""
    return _rule(node)


def einsum(line: str, node: Node, *, bias: int | None = None) -> Rule:
    shapes = ([value.shape for value in values] for values in (node.operands, node.results))
    return replace(_rule(node, read_factors(line, *shapes)), bias=bias)


def line(text: str, *, bias: int | None = None) -> Family:
    """The rule in the notation of `shardwise.sharding.notation`."""
    return lambda node: einsum(text, node, bias=bias)


def linear(family: Family, *operand_sets: tuple[int, ...]) -> Family:
    """Partial sums pass through each given set of operands; by default through all of them together."""

    def rule(node: Node) -> Rule:
        count = len(node.operands)
        sets = [
            slots
            for slots in operand_sets or [tuple(range(count))]
            if max(slots) < count and all(node.operands[slot].dtype == node.result.dtype for slot in slots)
        ]
        return replace(family(node), linear=tuple(sets) if node.result.dtype != torch.bool else ())

    return rule


def cast(node: Node) -> Rule:
    return replace(pointwise(node), linear=((0,),) if widens(node) else ())


def dims_of(node: Node, dims: Dims) -> set[int]:
    """The dimensions meant, counted from the left. An argument that names none means all."""
    rank = node.operands[0].ndim
    given = node.arg(dims) if isinstance(dims, str) else list(dims(node))
    given = [given] if isinstance(given, int) else given
    if isinstance(dims, str) and not given:
        return set(range(rank))
    return {dim % rank for dim in given} if rank else set()


def last(count: int) -> Dims:
    return lambda node: range(-count, 0)


def pointwise(node: Node) -> Rule:
    factors = (
        Factor(size, tuple(_broadcast(tensor, from_right, size) for tensor in _tensors(node)))
        for from_right, size in enumerate(node.result.shape, -node.result.ndim)
    )
    return _rule(node, factors)


def _broadcast(tensor: Value, from_right: int, size: int) -> Place | None:
    dim = tensor.ndim + from_right
    return Place(dim) if dim >= 0 and tensor.shape[dim] == size else None


def along(dims: Dims, *, shared: Sequence[int] = ()) -> Family:
    """The op works along `dims`, and treats each index of the other dimensions by itself.

    Operands whose number is in `shared` are needed whole. Results may lack `dims`, as a reduction's do.
    """

    def rule(node: Node) -> Rule:
        first, fixed = node.operands[0], dims_of(node, dims)
        factors = []
        for kept, dim in enumerate(dim for dim in range(first.ndim) if dim not in fixed):
            places: list[Place | None] = []
            for slot, tensor in enumerate(_tensors(node)):
                position = dim if tensor.ndim == first.ndim else kept
                if slot in shared and slot < len(node.operands):
                    places.append(None)
                elif position < tensor.ndim and tensor.shape[position] == first.shape[dim]:
                    places.append(Place(position))
                else:
                    break
            else:
                factors.append(Factor(first.shape[dim], tuple(places)))
        return _rule(node, factors)

    return rule


def summation(node: Node) -> Rule:
    """A sum or a mean. The lowering turns a divided mean into a sum over the whole count."""
    source, dims = node.operands[0], dims_of(node, "dim")
    # A part of a sum may overflow float16 where the whole does not.
    divisible = node.result.dtype not in (torch.bool, torch.float16)
    summed = [Factor(source.shape[dim], (Place(dim), None)) for dim in sorted(dims) if divisible]
    return _rule(node, [*along("dim")(node).factors, *summed])


def maximum(node: Node) -> Rule:
    is_float = node.result.dtype.is_floating_point  # an empty shard gives minus infinity
    source, dims = node.operands[0], dims_of(node, "dim") if is_float else ()
    reduced = [Factor(source.shape[dim], (Place(dim), None)) for dim in sorted(dims)]
    return replace(_rule(node, [*along("dim")(node).factors, *reduced]), partial=PARTIAL_MAX)


def reshape(node: Node) -> Rule:
    """A factor is a stretch of the flattened tensor's digits that lies in one dimension on both sides."""
    before, after = node.operands[0].shape, node.result.shape
    factors = []
    for old in range(len(before) if node.result.numel else 0):
        for new in range(len(after)):
            outers = math.prod(before[:old]), math.prod(after[:new])
            start, stop = lcm(*outers), gcd(outers[0] * before[old], outers[1] * after[new])
            if divides(start, stop):
                places = Place(old, start // outers[0]), Place(new, start // outers[1])
                factors.append(Factor(stop // start, places))
    return _rule(node, factors)


def permute(node: Node) -> Rule:
    order = node.args[1]
    factors = (Factor(node.result.shape[new], (Place(old), Place(new))) for new, old in enumerate(order))
    return _rule(node, factors)


def blocks(node: Node) -> Rule:
    """A slice or a concatenation. It moves whole blocks along its dimension, so each block can be cut."""
    dim = node.arg("dim") % node.result.ndim
    sizes = [tensor.shape[dim] for tensor in _tensors(node)]
    block = (
        gcd(*sizes, 0 if node.arg("start") is None else node.arg("start"))
        if node.arg("step") in (None, 1) and all(sizes)
        else 1
    )
    inside = Factor(block, tuple(Place(dim, size // block) for size in sizes))
    return _rule(node, [*along("dim")(node).factors, inside])


def in_blocks(node: Node) -> Rule:
    """An op of narrow weights. Its tensors have one rank, and each dimension can be cut between blocks."""
    tensors, factors = _tensors(node), []
    for dim in range(tensors[0].ndim):
        # An operand of size 1 is shared, apart from the first. With groups, any column may take any scale.
        is_shared = [
            0 < slot < len(node.operands) and own.shape[dim] == 1 for slot, own in enumerate(tensors)
        ]
        if node.arg("groups") and dim == tensors[0].ndim - 1:
            is_shared[1:-2] = [True] * (len(tensors) - 3)
        size = math.gcd(
            *(own.shape[dim] for own, shared in zip(tensors, is_shared, strict=True) if not shared)
        )
        factors.append(Factor(size, tuple(None if shared else Place(dim) for shared in is_shared)))
    return _rule(node, factors)


def _indexing(source: Value, indices: Sequence[Value | None]) -> tuple[str, str] | None:
    """The terms of `source` and of `source[indices]`, where None in `indices` keeps a dimension."""
    indexed = [dim for dim, tensor in enumerate(indices) if tensor is not None]
    if any(tensor.dtype.itemsize == 1 for tensor in indices if tensor):
        return None  # a mask
    names = ["_" if dim in indexed else f"d{dim}" for dim in range(source.ndim)]
    kept = [name for name in names if name != "_"]
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    return " ".join(names), " ".join([*kept[:at], "...", *kept[at:]])


def index(node: Node) -> Rule:
    if not (terms := _indexing(*node.args)):
        return whole(node)
    return einsum(f"{terms[0]}{', ...' * (len(node.operands) - 1)} -> {terms[1]}", node)


def index_put(node: Node) -> Rule:
    """The gradient of indexing, which adds one value for each index."""
    target, indices, values = node.args[:3]
    terms, given = _indexing(target, indices), [tensor.shape for tensor in indices if tensor]
    if not (terms and node.arg("accumulate") and target.dtype.is_floating_point):
        return whole(node)
    names = terms[1].split()
    sizes = [_broadcast_shape(given) if name == "..." else [target.shape[int(name[1:])]] for name in names]
    if values.shape != tuple(size for shape in sizes for size in shape):
        return whole(node)
    rule = einsum(f"{terms[0]}{', ...' * len(given)}, {terms[1]} -> {terms[0]}", node, bias=0)
    return replace(rule, linear=((0, len(given) + 1),))


def _broadcast_shape(shapes: Sequence[Sequence[int]]) -> list[int]:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((size for size in column if size != 1), 1) for column in columns][::-1]


def experts(text: str, node: Node) -> Rule:
    """Rows are cut between tokens, since an operand may have one row for all of a token's choices."""
    rows, shapes = node.arg("ids").shape[0], [value.shape for value in _tensors(node)]
    by_token = [slot for slot in (0, 1) if len(shapes[slot]) == 2 and shapes[slot][0] != rows]
    tokens = shapes[by_token[0]][0] if by_token else rows
    # The rule is read as if each token had one choice.
    shapes = [
        (tokens, *shape[1:]) if term.split()[0] == "t" else shape
        for shape, term in zip(shapes, re.split(",|->", text), strict=True)
    ]
    factors = read_factors(text, shapes[:3], shapes[3:])
    of_result = [Factor(node.arg("count"), (None, None, None, Place(0)))] if node.arg("count") else []
    return _rule(node, [*factors, *of_result])


def embedding_backward(node: Node) -> Rule:
    if node.arg("scale_grad_by_freq"):
        return einsum(f"{'_ ' * node.args[1].ndim}d, {'_ ' * node.args[1].ndim} -> _ d", node)
    rows = Factor(node.result.shape[0], (None, None, Place(0)))
    return _rule(node, [*einsum("... d, ... -> _ d", node).factors, rows])


def index_select(node: Node) -> Rule:
    source, dim, positions = node.args
    chosen = [Factor(positions.numel, (None, Place(0), Place(dim % source.ndim)))] if source.ndim else []
    return _rule(node, [*along("dim", shared=[1])(node).factors, *chosen])


def convolution(node: Node) -> Rule:
    space = " _" * (node.result.ndim - 2)
    groups, has_bias = node.arg("groups"), node.arg("bias") is not None
    source = node.operands[0]
    if groups > 1:
        channels = (Place(1), Place(0), *[Place(0)] * has_bias, Place(1))
        batch = (Place(0), None, *[None] * has_bias, Place(0))
        return _rule(node, [Factor(source.shape[0], batch), Factor(groups, channels)])
    weight_dims = "i o" if node.arg("transposed") else "o i"
    text = f"b i{space}, {weight_dims}{space}{', o' * has_bias} -> b o{space}"
    return einsum(text, node, bias=2 if has_bias else None)


def convolution_backward(node: Node) -> Rule:
    """It gives the gradient of either the input or the weight."""
    space, groups, of_input = " _" * (node.result.ndim - 2), node.arg("groups"), node.arg("output_mask")[0]
    if groups > 1:
        channels = (Place(1), Place(1), Place(0), Place(1 if of_input else 0))
        batch = (Place(0), Place(0), None, Place(0) if of_input else None)
        return _rule(node, [Factor(node.operands[0].shape[0], batch), Factor(groups, channels)])
    weight = "i o" if node.arg("transposed") else "o i"
    return einsum(f"b o{space}, b i{space}, {weight}{space} -> {'b i' if of_input else weight}{space}", node)


def batch_norm(node: Node) -> Rule:
    """With running statistics; the saved statistics are empty."""
    return einsum(f"b c ...{', c' * (len(node.operands) - 1)} -> b c ..., _, _", node)


def group_norm(node: Node) -> Rule:
    source, scales = node.operands[0], len(node.operands) - 1
    batch = Factor(source.shape[0], (Place(0), *[None] * scales, Place(0), Place(0), Place(0)))
    groups = Factor(node.arg("group"), (Place(1), *[Place(0)] * scales, Place(1), Place(1), Place(1)))
    return _rule(node, [batch, groups])


def attention(node: Node) -> Rule:
    """Forward or backward. The gradients of keys and values are sums over the queries that share them."""
    query, key, _, mask, causal, _, *saved = node.args
    groups, heads = key.shape[1], query.shape[1]

    def factor(size: int, place: Place, in_keys: bool) -> Factor:
        keys = place if in_keys else None
        masks = [] if mask is None else [place if mask.shape[place.dim] > 1 else None]
        results = [place, keys, keys] if saved else [place] * len(node.results)
        return Factor(size, (place, keys, keys, *masks, *[place] * len(saved), *results))

    factors = [
        factor(query.shape[0], Place(0), True),
        factor(groups, Place(1), True),
        factor(heads // groups, Place(1, groups), False),
    ]
    return _rule(node, factors if causal else [*factors, factor(query.shape[2], Place(2), False)])


def paged_attention(node: Node) -> Rule:
    query, cache = node.args[:2]
    groups, has_sinks = cache.shape[2], node.arg("sinks") is not None

    def of_heads(size: int, outer: int, in_cache: Place | None) -> Factor:
        sinks = [Place(0, outer)] * has_sinks
        return Factor(size, (Place(2, outer), in_cache, None, None, None, *sinks, Place(2, outer)))

    replicas = Factor(query.shape[0], (*[Place(0)] * 5, *[None] * has_sinks, Place(0)))
    return _rule(
        node, [replicas, of_heads(groups, 1, Place(2)), of_heads(query.shape[2] // groups, groups, None)]
    )


def invariant_attention(node: Node) -> Rule:
    """Each query has its own span of keys, so the queries can be cut too."""
    heads, masks = "b (g h) t", ", b (g h) t _" * (node.arg("mask") is not None)
    text = f"{heads} _, b g _ _, b g _ _{masks}, b t _ -> {heads} _, {heads}"
    return einsum(text if node.args[1].shape[1] > 1 else text.replace("(g h)", "h"), node)


def digits(node: Node) -> Rule:
    """Element-wise, with one more dimension in the result before the last."""
    rows = " ".join(f"d{dim}" for dim in range(node.operands[0].ndim - 1))
    return einsum(f"{rows} k, {rows} k -> {rows} _ k", node)


def exact_attention(node: Node) -> Rule:
    """Forward or backward. The latter sums over the queries, so their positions stay together."""
    _, _, _, mask, positions, _, *gradient = node.args
    rows = "_" if gradient else "t"
    heads = f"b (g h) {rows} _"
    masks = [] if mask is None else [heads]
    operands = [heads, *["b g _ _"] * 2, *masks, *[rows] * (positions is not None), *[heads] * len(gradient)]
    text = f"{', '.join(operands)} -> {', '.join([heads] * len(node.results))}"
    return einsum(text if node.args[1].shape[1] > 1 else text.replace("(g h)", "h"), node)
