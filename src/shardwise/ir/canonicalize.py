"""Spell each view, copy and fill in one way, so that few ops carry a shape or depend on strides.

clone(unsqueeze(t(x), 0))    ->    reshape(permute(x, (1, 0)), (1, 3, 2))
"""

from collections.abc import Callable

from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.graph import Graph, Node, Op, Value, aten
from shardwise.ir.sizes import is_exactly


def canonicalize(graph: Graph) -> Graph:
    def step(builder: Builder, node: Node) -> Replacement:
        form = FORMS.get(node.op) or FORMS.get(node.op.overloadpacket)
        return form(builder, node) if form else None

    return rewrite(graph, step)


def _reshape(builder: Builder, node: Node) -> Value:
    return builder.reshape(node.args[0], node.result.shape)


def _permute(builder: Builder, node: Node) -> Value:
    return builder.permute(node.args[0], [dim % node.result.ndim for dim in node.args[1]])


def _transpose(builder: Builder, node: Node) -> Value:
    order = list(range(node.result.ndim))
    first, second = node.args[1:] or (0, -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return builder.permute(node.args[0], order)


def _slice(builder: Builder, node: Node) -> Value:
    source = node.args[0]
    dim = node.arg("dim") % source.ndim
    size, step = source.shape[dim], node.arg("step")
    start = _position(node.arg("start"), size)
    stop = start + node.result.shape[dim]
    if step != 1:
        stop = size if node.arg("end") is None else _position(node.arg("end"), size)
    return builder.slice(source, dim, start, stop, step)


def _position(bound: int | None, size: int) -> int:
    """A slice's bound, counted from the left and within the size."""
    if bound is None:
        return 0
    return max(0, bound + size) if bound < 0 else min(bound, size)


def _select(builder: Builder, node: Node) -> Value:
    source, dim, index = node.args
    index = _position(index, source.shape[dim])
    return builder.reshape(builder.slice(source, dim % source.ndim, index, index + 1), node.result.shape)


def _split(builder: Builder, node: Node) -> list[Value]:
    source = node.args[0]
    dim, start, parts = node.arg("dim") % source.ndim, 0, []
    for result in node.results:
        stop = start + (result.shape[dim] if result.ndim == source.ndim else 1)
        parts.append(builder.reshape(builder.slice(source, dim, start, stop), result.shape))
        start = stop
    return parts


def _cat(builder: Builder, node: Node) -> Value:
    result = node.result
    parts = tuple(builder.cast(part, result.dtype) for part in node.args[0] if part.numel)
    return builder.cat(parts, node.arg("dim") % result.ndim) if parts else builder.full(result, 0)


def _copy(builder: Builder, node: Node) -> Value:
    return builder.expand(builder.cast(node.args[1], node.result.dtype), node.result.shape)


def _put_back(builder: Builder, node: Node) -> Value | None:
    """Writing to a whole tensor through a slice of it, as `x[:] = y` does."""
    source, result = node.args[1], node.result
    return source if (source.shape, source.dtype) == (result.shape, result.dtype) else None


def _unslice(builder: Builder, node: Node) -> Value | None:
    """The gradient of a slice as a concatenation with zeros, whose blocks can be cut."""
    result, dim = node.result, node.arg("dim") % node.result.ndim
    size, before, after = result.shape[dim], result.shape[:dim], result.shape[dim + 1 :]
    if node.op is aten.select_backward.default:
        start, part = _position(node.arg("index"), size), builder.reshape(node.args[0], (*before, 1, *after))
    elif node.arg("step") == 1:
        start, part = _position(node.arg("start"), size), node.args[0]
    else:
        return None
    gaps = (start, size - start - part.shape[dim])
    first, last = (builder.full(Value((*before, gap, *after), result.dtype), 0) for gap in gaps)
    return builder.cat((first, part, last), dim)


def _fill(fill: int | str) -> Callable[[Builder, Node], Value]:
    """A tensor that holds one number: `fill`, or the argument of that name."""
    return lambda builder, node: builder.full(node.result, node.arg(fill) if isinstance(fill, str) else fill)


def _index_put(builder: Builder, node: Node) -> Value | None:
    """`x[mask] = number` as `where`, which can be divided and does not make a GPU wait for the host."""
    target, indices, fill = node.args[:3]
    mask = indices[-1]
    if any(indices[:-1]) or mask is None or mask.dtype.itemsize > 1 or fill.ndim or node.arg("accumulate"):
        return None
    mask = builder.reshape(mask, mask.shape + (1,) * (target.ndim - mask.ndim - len(indices) + 1))
    return builder.emit(
        aten.where.self, target.shape, target.dtype, mask, builder.cast(fill, target.dtype), target
    )


def _bmm(builder: Builder, node: Node) -> Value | None:
    """A batch of matmuls that share their right matrix is one matmul."""
    (batch, rows, inner), result = node.args[0].shape, node.result
    expansion = builder.made_by(node.args[1], aten.expand.default)
    shared = expansion.operands[0] if expansion else node.args[1]
    if not is_exactly(shared.shape[0], 1) or shared.shape[1:] != node.args[1].shape[1:]:
        return None
    left = builder.reshape(node.args[0], (batch * rows, inner))
    right = builder.reshape(shared, (inner, result.shape[2]))
    matmul = builder.emit(aten.mm.default, (batch * rows, result.shape[2]), result.dtype, left, right)
    return builder.reshape(matmul, result.shape)


_GROUPS: list[tuple[list[Op], Callable[[Builder, Node], Replacement]]] = [
    ([aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.reshape], _reshape),
    ([aten.squeeze, aten.unsqueeze, aten.view_copy.default], _reshape),
    ([aten.clone, aten.alias, aten.detach, aten.lift_fresh, aten.lift_fresh_copy], _reshape),
    ([aten.permute], _permute),
    ([aten.t, aten.transpose.int], _transpose),
    ([aten.expand, aten.expand_copy], lambda builder, node: builder.expand(node.args[0], node.result.shape)),
    ([aten.slice.Tensor], _slice),
    ([aten.select.int], _select),
    ([aten.split.Tensor, aten.unsafe_split.Tensor, aten.split_with_sizes, aten.unbind.int], _split),
    ([aten.cat], _cat),
    ([aten._to_copy, aten.to.dtype], lambda builder, node: builder.cast(node.args[0], node.result.dtype)),
    ([aten.copy.default, aten.fill.Tensor], _copy),
    ([aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero], _fill(0)),
    # Every device must hold the same contents, so even an uninitialized tensor is filled.
    ([aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted], _fill(0)),
    ([aten.new_empty, aten.new_empty_strided], _fill(0)),
    ([aten.ones, aten.ones_like, aten.new_ones], _fill(1)),
    ([aten.full, aten.full_like, aten.new_full], _fill("fill_value")),
    ([aten.fill.Scalar], _fill("value")),
    ([aten.scalar_tensor], _fill("s")),
    ([aten.slice_scatter.default], _put_back),
    ([aten.slice_backward.default, aten.select_backward.default], _unslice),
    ([aten.bmm.default], _bmm),
    ([aten.index_put.default], _index_put),
    ([aten._assert_tensor_metadata], lambda builder, node: ()),
]
FORMS = {op: form for ops, form in _GROUPS for op in ops}
