"""Lower an assignment to the steps of each stage."""

from collections import Counter, defaultdict
from dataclasses import replace

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import EXACT, SUM, Node, Value, aten
from shardwise.kernels.exact.norms import BINS, norm_of_bins, square_bins
from shardwise.kernels.paged import read_slots
from shardwise.lowering.program import Optimize
from shardwise.lowering.stage import IN_PLACE, Stage
from shardwise.lowering.steps import Send, Steps
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import PARTIAL, REPLICATED, Layout, largest_fraction
from shardwise.sharding.rule import operand_layout


def lower(assignment: Assignment, cluster: Cluster) -> list[Steps]:
    graph, lowering = assignment.graph, _Lowering(assignment, cluster)
    for value in graph.inputs:
        lowering.pass_on(value)
    for node in graph.nodes:
        lowering.compute(node)
    outputs = lowering.finish()
    return [
        Steps(
            replace(graph, state_inputs=stage.state_inputs),
            assignment.mesh,
            stage.index,
            tuple(stage.steps),
            stage.layouts,
            delivered,
            cluster.link(range(assignment.mesh.size)),
            lowering.sends,
            cluster.islands if cluster.is_hierarchical else (),
            not cluster.is_cpu,
        )
        for stage, delivered in zip(lowering.stages, outputs, strict=True)
    ]


class _Lowering:
    """Each stage's steps follow the graph's order, and a value is sent as soon as it is made."""

    def __init__(self, assignment: Assignment, cluster: Cluster) -> None:
        graph = assignment.graph
        self.assignment, self.graph, self.sends = assignment, graph, 0
        self.stages = [Stage(assignment, cluster, index) for index in range(assignment.stage_count)]
        self.is_exact = graph.numerics == EXACT
        self.computes_alike = self.is_exact or (cluster.is_uniform and cluster.is_cpu)
        self.readers = Counter(
            [*graph.results, *(operand for node in graph.nodes for operand in node.operands)]
        )
        self.pending = {graph.state_inputs[name]: value for name, value in graph.updates.items()}
        self.written = {graph.state_inputs[name] for name in graph.written}
        self.sums = {value for name, value in graph.state_inputs.items() if name.startswith(SUM)}
        # A state input that nothing reads can be stored at once, which frees its new contents early.
        self.unread = {
            value: state_input
            for state_input, value in self.pending.items()
            if not self.readers[state_input] and graph.gradients is None
        }
        self.wanting: dict[Value, list[str]] = defaultdict(list)
        for name, value in (graph.gradients or {}).items():
            self.wanting[value].append(name)
        self.gradients: dict[str, tuple[Stage, Value]] = {}
        # For each stage, the norms of its gradients' shards.
        self.norms: list[dict[Layout, list[Value]]] = [defaultdict(list) for _ in self.stages]
        self.needs = self.first_needs() if len(self.stages) > 1 else {}

    def first_needs(self) -> dict[Value, dict[int, Layout]]:
        """For each value, the stages that read it, and the layout in which each first does."""
        assignment, graph, needs = self.assignment, self.graph, defaultdict[Value, dict[int, Layout]](dict)
        for node in graph.nodes:
            for slot, value in enumerate(node.operands):
                for stage in assignment.stages_of(node):
                    needs[value].setdefault(stage, operand_layout(assignment.nodes[node], slot))
        for state_input, value in self.pending.items():
            for stage in assignment.stages_of(state_input):
                needs[value].setdefault(stage, assignment.inputs[state_input])
        return needs

    def holder(self, value: Value) -> Stage:
        """A stage that has the value without receiving it."""
        return self.stages[self.assignment.stages_of(self.graph.producers.get(value, value))[0]]

    def homes(self, state_input: Value) -> list[Stage]:
        return [self.stages[index] for index in self.assignment.stages_of(state_input)]

    def send(
        self, value: Value, source: Value, sender: Stage, receiver: Stage, is_urgent: bool = True
    ) -> None:
        """`source` is the sender's version of `value`."""
        if sender.roots.get(source, source) in self.written:  # it could change while it travels
            source = sender.copied(source)
        sender.steps.append(Send(self.sends, source, receiver.index, is_urgent))
        receiver.expect(value, self.sends, sender.index, sender.layouts[source])
        self.sends += 1

    def pass_on(self, value: Value) -> None:
        """Give a new value to the other stages that read it, and to the optimizer."""
        sender = self.holder(value)
        for index, wanted in self.needs.get(value, {}).items():
            if value not in self.stages[index].versions:
                have = sender.layouts[sender.first_version(value)]
                is_smaller = PARTIAL not in wanted and largest_fraction(wanted) <= largest_fraction(have)
                self.send(
                    value, sender.fetch(value, wanted if is_smaller else have), sender, self.stages[index]
                )
        for name in self.wanting.pop(value, ()):
            self.take_gradient(sender, name, value)

    def compute(self, node: Node) -> None:
        stages, graph = self.assignment.stages_of(node), self.graph
        if node.op is read_slots:  # it copies, and what is written back comes from that copy
            self.readers[node.operands[0]] -= 1
        target = node.operands[0] if node.op in IN_PLACE and node.operands else None
        is_kept = target is not None and self.pending.get(target) is node.result
        # A training step must be able to fail without effect, except on its sums.
        may_overwrite = target in self.sums or (
            is_kept and node.op is not aten.add.Tensor and graph.gradients is None
        )
        in_place = bool(
            target
            and may_overwrite
            and self.readers[target] == 1
            and self.assignment.stages_of(target) == stages
        )
        overwritten = [self.stages[index].compute(node, in_place) for index in stages]
        if all(overwritten) and is_kept:
            del self.pending[node.operands[0]]
        for result in node.results:
            self.pass_on(result)
            if (state_input := self.unread.get(result)) and self.assignment.stages_of(state_input) == stages:
                for stage in self.homes(state_input):
                    stage.store({state_input: result})
                del self.pending[state_input]

    def finish(self) -> list[dict[int, Value]]:
        """Add the optimizer's step and the stores, and give each stage's outputs."""
        graph, outputs = self.graph, [dict[int, Value]() for _ in self.stages]
        for position, (value, layout) in enumerate(zip(graph.outputs, self.assignment.outputs, strict=True)):
            output = (stage := self.holder(value)).fetch(value, layout)
            is_safe = graph.gradients is not None  # stores wait until the outputs are delivered
            outputs[stage.index][position] = output if is_safe else stage.detached(output, self.pending)
        pending = [
            {old: new for old, new in self.pending.items() if old in stage.layouts} for stage in self.stages
        ]
        if graph.gradients is not None:
            gradients = self.at_homes()
            norms = self.gradient_norms()
            outputs[0][len(graph.outputs)] = norms[0]
            for stage in self.stages:
                self.optimize(stage, gradients[stage.index], norms[stage.index], pending[stage.index])
        for stage, updates in zip(self.stages, pending, strict=True):
            stage.store(updates)
        return outputs

    def take_gradient(self, stage: Stage, name: str, value: Value) -> None:
        """Bring a gradient to the optimizer's layout. Its parts are added in float32 or wider."""
        wanted, made = self.assignment.optimized[name], stage.first_version(value)
        wide = torch.promote_types(value.dtype, torch.float32)
        if PARTIAL in stage.layouts[made] and wide != value.dtype:
            value = stage.cast(made, wide)
        pairs = enumerate(zip(stage.layouts[made], wanted, strict=True))
        repeated = [axis for axis, pair in pairs if pair == (REPLICATED, REPLICATED)]
        value = stage.fetch(value, wanted)
        # Replicas of a weight would drift apart if each took a gradient that it had rounded in its own way.
        for axis in () if self.computes_alike else repeated:
            value = stage.reshard(stage.reshard(value, axis, PARTIAL), axis, REPLICATED)
        value = stage.cast(value, self.graph.state_inputs[name].dtype)
        self.gradients[name] = stage, value
        # The squares of the shards' norms add up across devices, so the norm counts as a partial sum.
        layout = tuple(entry if entry == REPLICATED else PARTIAL for entry in wanted)
        if self.is_exact:
            norm = stage.emit(square_bins, (BINS,), torch.int64, layout, value)
        else:
            norm = stage.emit(aten.linalg_vector_norm.default, (), wide.to_real(), layout, value, dtype=wide)
        self.norms[stage.index][layout].append(norm)

    def moved(self, source: Value, sender: Stage, receiver: Stage) -> Value:
        """Send a value at the end of a step. That is not urgent, since all stages then wait for each other anyway."""
        if sender is receiver:
            return source
        self.send(value := Value.like(source), source, sender, receiver, is_urgent=False)
        return receiver.first_version(value)

    def at_homes(self) -> list[dict[str, Value]]:
        """Each stage's gradients. All copies of a tied weight get the same bits."""
        by_stage = [dict[str, Value]() for _ in self.stages]
        for name, (stage, value) in self.gradients.items():
            for home in self.homes(self.graph.state_inputs[name]):
                by_stage[home.index][name] = self.moved(value, stage, home)
        return by_stage

    def gradient_norms(self) -> list[Value]:
        """The norm on each stage. One transfer for each mesh axis gives every device the same bits."""
        first, mesh = self.stages[0], self.assignment.mesh
        types = {norm.dtype for by_layout in self.norms for norms in by_layout.values() for norm in norms}
        dtype = torch.float64 if torch.float64 in types else torch.float32
        partial = (PARTIAL,) * len(mesh.axes)
        if not types:
            return [
                stage.emit(aten.full.default, (), dtype, mesh.replicated, (), 0, dtype=dtype)
                for stage in self.stages
            ]

        def added(stage: Stage, terms: list[Value], layout: Layout) -> Value:
            total = terms[0]
            for term in terms[1:]:
                total = stage.emit(aten.add.Tensor, total.shape, total.dtype, layout, total, term)
            stage.versions[total] = {layout: total}
            return stage.fetch(total, mesh.replicated)

        def squared(stage: Stage, norms: list[Value], layout: Layout) -> Value:
            if self.is_exact:
                stack = stage.emit(aten.stack.default, (len(norms), BINS), torch.int64, layout, tuple(norms))
                return stage.emit(aten.sum.dim_IntList, (BINS,), torch.int64, layout, stack, (0,))
            parts = tuple(stage.cast(norm, dtype) for norm in norms)
            stack = stage.emit(aten.stack.default, (len(norms),), dtype, layout, parts)
            return stage.emit(aten.dot.default, (), dtype, layout, stack, stack)

        totals = []
        for stage, by_layout in zip(self.stages, self.norms, strict=True):
            if squares := [
                stage.fetch(squared(stage, by_layout[layout], layout), partial) for layout in by_layout
            ]:
                totals.append(self.moved(added(stage, squares, partial), stage, first))
        root = norm_of_bins if self.is_exact else aten.sqrt.default
        norm = first.emit(root, (), dtype, mesh.replicated, added(first, totals, mesh.replicated))
        return [self.moved(norm, first, stage) for stage in self.stages]

    def optimize(
        self, stage: Stage, gradients: dict[str, Value], norm: Value, pending: dict[Value, Value]
    ) -> None:
        """Add the optimizer's step and the stores of its weights. All that the stage receives comes before it.

        No op may read an offloaded weight here. Its gradient has the same shards, and stands in for it.
        """
        state_inputs, layouts = self.graph.state_inputs, self.assignment.optimized
        weights = [
            gradient
            if name in self.graph.offloaded
            else stage.fetch(pending.pop(state_inputs[name], state_inputs[name]), layouts[name])
            for name, gradient in gradients.items()
        ]
        for state_input, value in pending.items():
            made = self.graph.producers.get(value)
            if made is None or made.op is not aten.full.default:  # it may share memory with a weight
                pending[state_input] = stage.copied(stage.fetch(value, stage.layouts[state_input]))
        for value in list(stage.expected):
            stage.first_version(value)
        results = tuple(map(Value.like, weights))
        stage.steps.append(
            Optimize(tuple(gradients), tuple(weights), tuple(gradients.values()), norm, results)
        )
        for name, weight, result in zip(gradients, weights, results, strict=True):
            stage.layouts[result], stage.versions[result] = layouts[name], {layouts[name]: result}
            if weight is not state_inputs[name] and name not in self.graph.offloaded:
                stage.store({state_inputs[name]: result})
