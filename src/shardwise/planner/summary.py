"""The few numbers of a graph from which any plan's time and memory can be estimated."""

import statistics
from collections import Counter, defaultdict
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from shardwise.cluster.speed import Speed
from shardwise.ir.accumulate import summing_type
from shardwise.ir.attention import ATTENTIONS
from shardwise.ir.graph import STATE, SUM, Graph, Node, Value
from shardwise.ir.recompute import free_when_fused, inside_segments, passes, recomputing
from shardwise.ir.sizes import typical
from shardwise.ir.work import EXPERT_OPS, FLOPS, LOOKUPS, traffic
from shardwise.lowering.experts import Experts
from shardwise.lowering.fusing import fused_away
from shardwise.lowering.native_ops import is_native
from shardwise.lowering.program import roots_of
from shardwise.planner.anchors import is_heavy
from shardwise.planner.assign import Problem
from shardwise.planner.constraints import batch_size, data_inputs
from shardwise.planner.cost_model import CostModel
from shardwise.planner.device_traits import traits_of
from shardwise.planner.offload import offloaded_weights
from shardwise.planner.work import Work, sides, total_bytes, work_of
from shardwise.sharding.table import has_rule


class _Kind(NamedTuple):
    """Equal ops. `data_bytes` of their bytes scale with the batch. A matmul's `sides` begin with the batch's side."""

    work: Work
    data_bytes: float
    sides: tuple[int, ...]
    is_backward: bool
    is_divisible: bool
    is_routed: bool


class Part(NamedTuple):
    """A device's fractions of the batch's rows, of the sequence, of each weight, of the attention heads, and of the
    experts. `width` includes that of the experts."""

    rows: float = 1.0
    length: float = 1.0
    width: float = 1.0
    heads: float = 1.0
    experts: float = 1.0


class Activations(NamedTuple):
    """Bytes that wait for the backward pass, the most that are alive beside those, and kept casts of weights."""

    saved: float
    passing: float
    casts: float


class Summary:
    def __init__(self, problem: Problem) -> None:
        graph = self.graph = problem.graph
        self.problem = problem
        self.trains = graph.gradients is not None
        self.rows = typical(batch_size(graph.arguments))
        self.forward, self.backward = passes(graph)
        sizes = {name: value.nbytes for name, value in graph.state_inputs.items()}
        self.weights = sum(sizes[name] for name in problem.weights)
        self.weight_count = len(problem.weights)
        self.state = sum(size for name, size in sizes.items() if name.startswith(STATE))
        gradients = graph.gradients or {}
        trained = [graph.state_inputs[name] for name in gradients]
        self.trained = total_bytes(trained)
        self.sums = sum(weight.numel * summing_type(weight.dtype).itemsize for weight in trained)
        self.optimizer = sum(sizes[name] * problem.optimizer_state.get(name, 0) for name in gradients)
        offloaded = offloaded_weights(problem)
        self.offloaded = sum(sizes[name] for name in offloaded)
        self.offloaded_state = sum(
            sizes[name] * problem.optimizer_state.get(name, 0)
            for name in gradients
            if problem.offload.has_state(name)
        )
        self.data = _varying(graph)
        self.attentions = [node for node in self.forward if node.op in ATTENTIONS]
        self.groups = min((typical(node.args[1].shape[1]) for node in self.attentions), default=1)
        self.heads = min((typical(node.args[0].shape[1]) for node in self.attentions), default=1)
        self.experts = Experts(graph)
        self.keys = sum(value.nbytes for node in self.attentions for value in node.args[1:3])
        replays = any(traits_of(device).replays_graphs for device in problem.cluster.devices)
        self.has_free_views = replays or problem.is_fused
        self.seconds = cache(self._seconds)
        self.activations = cache(self._activations)

    @cached_property
    def _kinds(self) -> Counter[_Kind]:
        unwritten, backward = self._unwritten(self.graph), set(self.backward)
        roots, kinds = roots_of(self.graph.nodes), Counter[_Kind]()
        routed = set(self.experts.nodes)
        is_cheap = self.problem.cluster.devices[0].is_native and not self.trains
        for node in self.graph.nodes:
            values, work = (*node.operands, *node.results), work_of(node)
            if is_cheap and node.op not in FLOPS and is_native(node):
                continue
            sizes = [
                size * (roots.get(value, value) not in unwritten)
                for value, size in zip(values, traffic(node), strict=True)
            ]
            if node.results and unwritten.issuperset(node.results):
                work = work._replace(kernel="view")
            data_bytes = sum(size for value, size in zip(values, sizes, strict=True) if value in self.data)
            work = work._replace(bytes=sum(sizes))
            kinds[
                _Kind(
                    work,
                    data_bytes,
                    self._sides(node, work),
                    node in backward,
                    has_rule(node.op),
                    node in routed,
                )
            ] += 1
        return kinds

    def _unwritten(self, graph: Graph) -> set[Value]:
        torch_device = self.problem.cluster.torch_device
        return fused_away(graph.nodes, graph.results, torch_device) if self.problem.is_fused else set()

    def _sides(self, node: Node, work: Work) -> tuple[int, ...]:
        if work.kernel != "matmul" or (node.result.ndim > 2 and node.op not in EXPERT_OPS):
            return ()
        (rows, terms, columns) = sides(node)
        if node.op in EXPERT_OPS:
            return (terms, rows, columns) if node.arg("count") else (rows, terms, columns)
        (left, right) = (value in self.data for value in node.operands[-2:])
        if left and right and node.result not in self.data:
            return terms, rows, columns
        return (rows, terms, columns) if left else (columns, terms, rows) if right else ()

    def _seconds(self, speed: Speed, part: Part) -> tuple[float, float]:
        """The seconds of the forward and of the backward pass, on a device that has this part of the work."""
        costs, totals = CostModel(speed), [0.0, 0.0]
        view = 0.0 if self.has_free_views else speed.overhead
        for (work, data_bytes, lengths, is_backward, is_divisible, is_routed), count in self._kinds.items():
            data, width, side = part.rows * part.length if data_bytes else 1, part.width, work.side
            whole = part.experts if is_routed else 1  # each device has room for all rows of all experts
            if "attention" in work.kernel:
                width, side = part.heads, side * part.length
            elif lengths:
                side = min(lengths[0] * data, min(lengths[1:]), max(lengths[1:]) * width / whole)
            elif not is_divisible:
                data = width = 1
            size = (data_bytes * data / whole + work.bytes - data_bytes) * width
            scaled = Work(work.kernel, work.dtype, work.flops * data * width, size, max(1, side))
            totals[is_backward] += count * (view if work.kernel == "view" else costs.work_seconds(scaled))
        return totals[0], totals[1]

    @cached_property
    def tp_bytes(self) -> list[int]:
        """The bytes of each collective of `tp` in a forward pass. For matmuls that share an input, it moves that
        input or their results, whichever is smaller."""
        roots, made = roots_of(self.forward), defaultdict[Value, int](int)
        for node in self.forward:
            inputs = [value for value in node.operands if value in self.data]
            if node.op in FLOPS and node.op not in ATTENTIONS and 0 < len(inputs) < len(node.operands):
                made[roots.get(inputs[0], inputs[0])] += node.result.nbytes
        # The experts' last matmul is summed over a token's choices before it travels.
        return [
            min(source.nbytes, size) if source not in self.experts.routed else self._token_bytes(source, size)
            for source, size in made.items()
        ]

    def _token_bytes(self, routed: Value, size: int) -> int:
        first = self.experts.routed[routed]
        return size * typical(first.args[0].shape[0]) // max(1, typical(first.result.shape[0]))

    @property
    def crossing(self) -> float:
        """The bytes that a cut between two stages is likely to send."""
        return statistics.median(self.tp_bytes or [0])

    @cached_property
    def tables(self) -> tuple[int, int]:
        """The bytes of the weights that are only looked up, and of those that are also multiplied."""
        origins = {value: value for value in self.graph.state_inputs.values()}
        looked_up, multiplied = set[Value](), set[Value]()
        for node in self.forward:
            read = {origins[value] for value in node.operands if value in origins}
            looked_up |= read if node.op in LOOKUPS else set()
            multiplied |= read if node.op in FLOPS else set()
            if len(node.operands) == 1 and read:
                origins |= dict.fromkeys(node.results, origins[node.operands[0]])
        tied = total_bytes(looked_up & multiplied)
        return total_bytes(looked_up) - tied, tied

    @property
    def tied(self) -> int:
        """The bytes of tied weights, which a pipeline keeps on two stages."""
        return self.tables[1]

    @property
    def beyond_tables(self) -> float:
        """The fraction of the weights that the later stages hold, if the first has the lookup tables."""
        return max(0.05, 1 - self.tables[0] / max(1, self.weights))

    @cached_property
    def grain(self) -> tuple[float, float, float]:
        """The longest heavy op, a typical one, and the longest chain of them, as fractions of all heavy ops' time."""
        speed, ends, times = self.problem.cluster.devices[0].speed, defaultdict[Value, float](float), []
        for node in self.forward:
            times.append(CostModel(speed).node_seconds(node) if is_heavy(node) else 0)
            start = max((ends[value] for value in node.operands), default=0)
            ends |= dict.fromkeys(node.results, start + times[-1])
        if not (total := sum(times)):
            return 1, 1, 1
        return max(times) / total, sum((time / total) ** 2 for time in times), max(ends.values()) / total

    def _activations(self, recompute: bool) -> Activations:
        graph, dropped = self.graph, set[Value]()
        if self.trains:
            dropped |= free_when_fused(graph) if self.problem.is_fused else set()
            dropped |= inside_segments(graph) if recompute else set()
        graph = recomputing(graph, dropped) if dropped else graph
        roots, boundary = roots_of(graph.nodes), len(passes(graph)[0])
        ignored, data = {*roots, *self._unwritten(graph)}, _varying(graph)
        dies = {roots.get(value, value): at for at, node in enumerate(graph.nodes) for value in node.operands}
        dies |= {roots.get(value, value): len(graph.nodes) for value in graph.outputs}
        kept = {roots.get(value, value) for value in graph.updates.values()}
        changes, saved, casts = [0] * (len(graph.nodes) + 2), 0, 0
        for at, node in enumerate(graph.nodes):
            for value in (value for value in node.results if value not in ignored and value not in kept):
                end = dies.get(value, at)
                if value in data:
                    changes[at] += value.nbytes
                    changes[end + 1] -= value.nbytes
                if self.trains and at < boundary <= end:
                    saved = saved + value.nbytes * (value in data)
                    casts = casts + value.nbytes * (value not in data)
        return Activations(saved, max(accumulate(changes)) - saved, casts)


def _varying(graph: Graph) -> set[Value]:
    """The values that have the batch's rows. Those that serve only the weights' gradients are sums over them."""
    sums = {value for name, value in graph.state_inputs.items() if name.startswith(SUM)}
    varying, rows = data_inputs(graph) - sums, typical(batch_size(graph.arguments))
    for node in graph.nodes:
        # Such as the zeros that fill up the gradient of a slice.
        has_rows = (value.ndim > 2 and typical(value.shape[0]) == rows > 1 for value in node.results)
        is_filling = not node.operands and any(has_rows)
        if is_filling or not varying.isdisjoint(node.operands):
            varying.update(node.results)
    summed = {*(graph.gradients or {}).values()}
    summed.update(value for name, value in graph.updates.items() if name.startswith(SUM))
    for node in reversed(graph.nodes):
        if not summed.isdisjoint(node.results) and node.op not in FLOPS:
            summed.update(
                value for value in node.operands if typical(value.numel) == typical(node.result.numel)
            )
    return varying - summed
