"""Apply an adapter of experts to the rows, where the model adds it to the weights as `peft` does.

    expert_matmul(x, w + a @ b)    ->    expert_matmul(x, w) + expert_matmul(expert_matmul(x, a), b)
    expert_outer(x, dy) @ b.mT     ->    expert_outer(x, expert_matmul(dy, b.mT))

Neither the sum nor its gradient is made then, each of which is as large as all experts together.
"""

from typing import Any, NamedTuple

from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.graph import REWRITTEN, Graph, Node, Value, aten
from shardwise.ir.sizes import typical
from shardwise.kernels.experts import expert_matmul, expert_outer

_TRANSPOSED = (0, 2, 1)


class _Origin(NamedTuple):
    """A stack of matrices that is `scale` times the result of `node`, perhaps transposed or in another type."""

    node: Node
    scale: float = 1
    is_transposed: bool = False

    def within(self, outer: "_Origin") -> "_Origin":
        return _Origin(self.node, self.scale * outer.scale, self.is_transposed != outer.is_transposed)


def apply_adapters_to_rows(graph: Graph) -> Graph:
    """Exact and invariant numerics keep the model's own order of rounding."""
    if graph.numerics in REWRITTEN or not any(node.op is expert_matmul for node in graph.nodes):
        return graph

    def step(builder: Builder, node: Node) -> Replacement:
        if node.op is expert_matmul:
            return _matmul_with_sum(builder, node, node.args[1])
        return _product_with_gradient(builder, node) if node.op is aten.bmm.default else None

    return rewrite(graph, step)


def _origin_of(builder: Builder, value: Value, itemsize: int) -> _Origin | None:
    """None if it has been rounded to fewer than `itemsize` bytes on the way, which the model may do on purpose."""
    node = builder.producers.get(value)
    if node is None or not value.dtype.is_floating_point or value.dtype.itemsize < itemsize:
        return None
    is_scaled = node.op in (aten.mul.Tensor, aten.mul.Scalar) and type(node.args[1]) in (int, float)
    is_transposed = node.op is aten.permute.default and tuple(node.args[1]) == _TRANSPOSED
    if not (is_scaled or is_transposed or node.op in (aten._to_copy.default, aten.alias.default)):
        return _Origin(node)
    inner = _origin_of(builder, node.args[0], itemsize)
    return inner and inner.within(_Origin(node, node.args[1] if is_scaled else 1, is_transposed))


def _is_narrow(rank: Any, stack: Value) -> bool:
    return 0 < 2 * typical(rank) <= min(map(typical, stack.shape[1:]))


def _low_rank_terms(builder: Builder, value: Value, itemsize: int) -> list[_Origin] | None:
    """The narrow products of which a value is the sum, if it is one."""
    if (origin := _origin_of(builder, value, itemsize)) is None:
        return None
    node = origin.node
    if node.op is aten.bmm.default:
        return [origin] if _is_narrow(node.args[0].shape[2], value) else None
    if not (_is_plain_sum(node) and node.op is aten.add.Tensor and node.arg("alpha") == 1):
        return None
    first, second = (_low_rank_terms(builder, operand, itemsize) for operand in node.operands)
    return [term.within(origin) for term in (*first, *second)] if first and second else None


def _is_plain_sum(node: Node) -> bool:
    """Whether it adds to its first operand without broadcasting, by a factor that is a number."""
    if node.op is aten.baddbmm.default:
        is_plain = node.arg("beta") == 1 and node.args[0].shape == node.result.shape
    else:
        is_plain = (
            node.op is aten.add.Tensor and [own.shape for own in node.operands] == [node.result.shape] * 2
        )
    return is_plain and type(node.arg("alpha")) in (int, float)


def _matmul_with_sum(builder: Builder, matmul: Node, weights: Value) -> Value | None:
    """The matmul's rows times these weights, if those have terms of low rank."""
    rows, itemsize = matmul.args[0], matmul.result.dtype.itemsize
    total = _origin_of(builder, weights, itemsize)
    if not (total and total.scale == 1 and _is_plain_sum(node := total.node)):
        return None
    if node.op is aten.add.Tensor:
        terms = _low_rank_terms(builder, node.args[1], itemsize)
    else:
        terms = [_Origin(node)] if _is_narrow(node.args[1].shape[2], weights) else None
    if not terms:
        return None
    base = builder.permute(node.args[0], _TRANSPOSED) if total.is_transposed else node.args[0]
    result = _matmul_with_sum(builder, matmul, base) or _times(builder, matmul, rows, base)
    for term in (term.within(total) for term in terms):
        first, second = term.node.operands[-2:]
        if term.is_transposed:
            first, second = builder.permute(second, _TRANSPOSED), builder.permute(first, _TRANSPOSED)
        narrow = _scaled(builder, _times(builder, matmul, rows, first), node.arg("alpha") * term.scale)
        added = _times(builder, matmul, narrow, second)
        result = builder.emit(aten.add.Tensor, result.shape, result.dtype, result, added)
    return result


def _product_with_gradient(builder: Builder, product: Node) -> Value | None:
    """The product of the experts' gradient with a narrow stack, on either side."""
    for side, other in ((0, 1), (1, 0)):
        gradient, stack = _origin_of(builder, product.args[side], 2), product.args[other]
        rank = stack.shape[1 + other]
        if gradient and gradient.node.op is expert_outer and _is_narrow(rank, product.args[side]):
            outer, result = gradient.node, product.result
            rows = list(outer.args[1::-1] if gradient.is_transposed else outer.args[:2])
            stack = builder.permute(stack, _TRANSPOSED) if side else stack
            rows[other] = _times(builder, outer, rows[other], stack)
            narrow = builder.emit(expert_outer, result.shape, outer.result.dtype, *rows, *outer.args[2:])
            return _scaled(builder, builder.cast(narrow, result.dtype), gradient.scale)
    return None


def _times(builder: Builder, routed: Node, rows: Value, weights: Value) -> Value:
    """Each row goes to the expert to which the `routed` op sends it."""
    ids, weights = routed.arg("ids"), builder.cast(weights, rows.dtype)
    shape = ids.shape[0], weights.shape[2]
    return builder.emit(expert_matmul, shape, rows.dtype, rows, weights, ids, routed.arg("among"))


def _scaled(builder: Builder, value: Value, scale: float) -> Value:
    return value if scale == 1 else builder.emit(aten.mul.Tensor, value.shape, value.dtype, value, scale)
