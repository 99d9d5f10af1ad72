"""Replace each op by its exact form, a function made of exact ops. An op without one is refused by name."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.base.errors import Error
from shardwise.capture.decompose import splice, trace
from shardwise.exact import images, matmuls, pointwise, sums
from shardwise.exact.unchanged import COMPARISONS, is_unchanged
from shardwise.ir.builder import Builder, Replacement, rewrite
from shardwise.ir.canonicalize import canonicalize
from shardwise.ir.graph import EXACT, STATE, Graph, Node, Value, aten, map_leaves
from shardwise.kernels.cross_entropy import labelled_score
from shardwise.kernels.exact.fixed_point import canonical
from shardwise.kernels.library import KERNELS
from shardwise.planner.constraints import data_inputs

Form = Callable[..., Any]
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, aten.exp.default)
_COMPLEX = {torch.complex64, torch.float32}
_HALVES = (torch.float16, torch.bfloat16)


def exact(graph: Graph, digits: int) -> Graph:
    """The graph in exact ops. Its results have one bit pattern for zero and one for NaN. The updates of a key-value
    cache are left as they are, so that they can be written in place."""
    if name := next(
        (name for name, gradient in (graph.gradients or {}).items() if gradient.dtype.itemsize > 4), None
    ):
        raise Error(
            f"the optimizer has no exact form for {name}, which is {graph.state_inputs[name].dtype}; use float32"
        )
    shown = {*graph.outputs, *(value for name, value in graph.updates.items() if not name.startswith(STATE))}
    nodes, renamed = list[Node](), dict[Value, Value]()
    for node in (None, *graph.nodes):  # each follows its producer, since the forward pass ends at the loss
        nodes += [node] if node else []
        for value in node.results if node else graph.inputs:
            if value in shown and value.dtype.is_floating_point and value.dtype.itemsize > 1:
                renamed[value] = Value.like(value)
                nodes.append(Node(canonical, (value,), {}, (renamed[value],), node.module if node else ""))
    graph = replace(graph, nodes=tuple(nodes)).with_results(lambda value: renamed.get(value, value))
    return canonicalize(rewrite(graph, Rewriter(digits, EXACT).step(graph, mixtures_in(graph))))


def mixtures_in(graph: Graph) -> set[Value]:
    """The results of the matmuls of a softmax with data, which are attention that the model writes out by hand."""
    data, probabilities, mixtures = data_inputs(graph), set[Value](), set[Value]()
    for node in graph.nodes:
        if not data.isdisjoint(node.operands):
            data.update(node.results)
        keeps = node.is_view or node.op is aten._to_copy.default or torch.Tag.pointwise in node.op.tags
        if node.op in _SOFTMAXES or (keeps and not probabilities.isdisjoint(node.operands)):
            probabilities.update(node.results)
        elif (
            node.op in (aten.mm.default, aten.bmm.default)
            and node.args[0] in probabilities
            and node.args[1] in data
        ):
            mixtures.update(node.results if node.args[0].numel else ())
    return mixtures


class Rewriter:
    """`numerics` is the mode that a refusal names."""

    def __init__(self, digits: int, numerics: str) -> None:
        self.digits, self.numerics, self.expansions = digits, numerics, dict[Hashable, Graph]()

    def step(self, graph: Graph, mixtures: set[Value]) -> Callable[[Builder, Node], Replacement]:
        """The function with which `rewrite` gives a node of this graph its exact form."""
        read = {*graph.results, *(operand for node in graph.nodes for operand in node.operands)}

        def step(builder: Builder, node: Node) -> Replacement:
            if node.op in (aten.embedding.default, labelled_score) and node.result.dtype.is_floating_point:
                # Each number comes from one device, and the others add zeros. `canonical` completes that sum
                # here, so that no other partial sum can be merged into it.
                return builder.emit(canonical, node.result.shape, node.result.dtype, *builder.add(node))
            if node.op is aten._conj.default:  # a lazy conjugate has no view of its parts
                return builder.emit(
                    aten.conj_physical.default, node.result.shape, node.result.dtype, *node.operands
                )
            if node.op is aten._to_copy.default and (cast := _cast(builder, node, self.numerics)):
                return cast
            if node.op is aten.topk.default and node.arg("sorted") and node.results[1] not in read:
                return None  # the values do not depend on how ties are broken
            if node.op in sums.ORDERS:
                return splice(builder, self._expansion(node, False), node)
            if is_unchanged(node) or _is_exact_op(node):
                return None
            return splice(builder, self._expansion(node, not mixtures.isdisjoint(node.results)), node)

        return step

    def _expansion(self, node: Node, is_mixture: bool) -> Graph:
        if (node.signature, is_mixture) not in self.expansions:
            form = self._form(node, is_mixture)
            graph = form and _traced(node, form)
            if not graph:
                raise _refusal(node, self.numerics)
            graph = canonicalize(
                replace(graph, nodes=tuple(replace(inner, module=node.module) for inner in graph.nodes))
            )
            self.expansions[node.signature, is_mixture] = (
                graph if node.op in sums.ORDERS else rewrite(graph, self.step(graph, set()))
            )
        return self.expansions[node.signature, is_mixture]

    def _form(self, node: Node, is_mixture: bool) -> Form | None:
        op, packet = node.op, node.op.overloadpacket
        types = {value.dtype for value in (*node.operands, *node.results)}
        if node.is_custom or any(dtype.is_complex for dtype in types):
            return None if node.is_custom or not types <= _COMPLEX else pointwise.COMPLEX_FORMS.get(packet)
        if op in sums.ORDERS:
            return sums.ORDERS[op]
        if packet is aten.arange:
            return partial(_range, node)
        if packet in COMPARISONS:
            return partial(_compared, packet)
        if op is aten._to_copy.default:
            return None if node.result.dtype.is_floating_point else partial(_truncated, node.result.dtype)
        if torch.float64 in types:
            is_plain = (
                packet in (aten.add, aten.sub, aten.rsub, aten.mul) and node.result.dtype == torch.float64
            )
            return partial(_in_type, torch.float64, pointwise.FORMS[packet], True) if is_plain else None
        if op in matmuls.FORMS:
            matmul: Form = matmuls.mixture if is_mixture else matmuls.FORMS[op]
            return partial(_in_type, torch.float32, partial(matmul, self.digits), False)
        if form := images.FORMS.get(op) or images.FORMS.get(packet):
            return partial(_in_type, torch.float32, partial(form, node.result.shape), False)
        form = pointwise.FORMS.get(packet) or sums.FORMS.get(op) or sums.FORMS.get(packet)
        return form and partial(_in_type, torch.float32, form, packet in pointwise.FORMS)


def _is_exact_op(node: Node) -> bool:
    kernel = KERNELS.get(node.op)
    return kernel is not None and ".kernels.exact." in kernel.__module__


def _refusal(node: Node, numerics: str) -> Error:
    types = {value.dtype for value in (*node.operands, *node.results)}
    odd = [kind for kind in types if kind.is_complex or (kind.is_floating_point and kind.itemsize in (1, 8))]
    what = f"{node.op} on {min(map(str, odd))}" if odd and not node.is_custom else str(node.op)
    remedy = "use float32 or a 16-bit type" if odd and not node.is_custom else "write it with other ops"
    return Error(
        f"{what} in {node.module or 'the model'} has no {numerics} form; {remedy}, or numerics='repeatable'"
    )


def _traced(node: Node, form: Form) -> Graph | None:
    """The form's ops, with results in the node's shapes and types."""
    graph = trace(node, form if node.result.numel else lambda *_, **__: ())
    if graph is None:
        return None
    builder, made = Builder(), graph.outputs or [None] * len(node.results)
    outputs = tuple(
        builder.cast(builder.reshape(result, like.shape), like.dtype)
        if result is not None and like.numel
        else builder.full(like, 0)
        for result, like in zip(made, node.results, strict=True)
    )
    return replace(graph, nodes=(*graph.nodes, *builder.nodes), outputs=outputs)


def _in_type(dtype: torch.dtype, form: Form, with_integers: bool, /, *args: Any, **kwargs: Any) -> Any:
    def widened(leaf: Any) -> Any:
        return (
            leaf.to(dtype)
            if isinstance(leaf, Tensor) and (with_integers or leaf.is_floating_point())
            else leaf
        )

    return form(*map_leaves(widened, args), **map_leaves(widened, kwargs))


def _cast(builder: Builder, node: Node, numerics: str) -> Value | None:
    """Emit a cast, going through float32 to reach a 16-bit float. None for a cast that needs an exact form."""
    source, dtype = node.operands[0], node.result.dtype
    if any(
        kind.is_complex or (kind.is_floating_point and kind.itemsize == 1) for kind in (source.dtype, dtype)
    ):
        raise _refusal(node, numerics)
    if source.dtype.is_floating_point and not (dtype.is_floating_point or dtype == torch.bool):
        made = builder.producers.get(source)
        if made is None or made.op is not aten.nan_to_num.default or made.args[1:] != (0, 0, 0):
            return None
    if dtype in _HALVES and source.dtype not in (*_HALVES, torch.float32):
        source = builder.cast(source, torch.float32)
    return builder.emit(node.op, source.shape, dtype, source, dtype=dtype)


def _truncated(dtype: torch.dtype, x: Tensor, /, **_: Any) -> Tensor:
    """Devices differ on a NaN, and on a number that the type cannot hold."""
    whole = aten.nan_to_num(
        x.to(torch.promote_types(x.dtype, torch.float32)).clamp(-(2.0**62), 2.0**62), 0, 0, 0
    ).long()
    return whole if dtype == torch.int64 else whole.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _compared(packet: Any, x: Tensor, other: Tensor | float) -> Tensor:
    """Both sides are first rounded to their common type, as on a CPU."""
    common = torch.result_type(x, other)
    sides = (side if isinstance(side, Tensor) else torch.full((), side, dtype=common) for side in (x, other))
    return packet(*(side.to(common).to(torch.promote_types(common, torch.float32)) for side in sides))


def _range(node: Node, *_: Any, **__: Any) -> Tensor:
    return torch.arange(node.result.numel).double() * (node.arg("step") or 1) + (node.arg("start") or 0)
