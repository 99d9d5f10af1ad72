"""The pipeline from a graph to programs, and the layouts that one model's programs must agree on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from shardwise import debug
from shardwise.errors import Error
from shardwise.garbage import collecting_rarely
from shardwise.graph.ir import Graph
from shardwise.graph.text import format_graph
from shardwise.lowering.check import check_transfers
from shardwise.lowering.localize import localize
from shardwise.lowering.program import Program, format_program
from shardwise.options import Options
from shardwise.planner.assign import Problem
from shardwise.planner.plan import Plan, Weight
from shardwise.planner.search import search
from shardwise.planner.strategy import meshes
from shardwise.sharding.layout import Layout, Mesh

STATE = "<state>."  # starts the name of each resident that is not the model's own


@dataclass(frozen=True)
class Executable:
    plan: Plan
    programs: Sequence[Program]
    layouts: Mapping[str, Layout]  # of the residents


@collecting_rarely()
def compile_graph(problem: Problem, candidates: Sequence[Mesh], *, plan_only: bool = False) -> Executable:
    debug.show("graph", lambda: format_graph(problem.graph))
    outcome = search(problem, candidates)
    plan, steps = outcome.plan, outcome.steps
    debug.show("plan", lambda: _format_plan(plan))
    programs = [] if plan_only else localize(steps, range(plan.mesh.size))
    debug.show("programs", lambda: "\n".join(map(format_program, programs or localize(steps, [0]))))
    if programs:
        check_transfers(programs)
    layouts = {name: steps.layouts[value] for name, value in problem.graph.residents.items()}
    return Executable(plan, programs, layouts)


def _format_plan(plan: Plan) -> str:
    layouts = (
        f"{name}: {', '.join(map(str, each.layout)) or 'whole'}" for name, each in plan.weights.items()
    )
    return "\n".join([str(plan), *layouts])


class Compiler:
    """The first graph fixes the mesh, and the first graph that uses a weight fixes its layout."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options, given = model, options, options.plan
        self.mesh = given and given.mesh
        self.weights: dict[str, Weight] = dict(given.weights) if given else {}
        if given and given.model != fingerprint(model):
            raise Error("the plan is for a model with other parameters; plan again for this one")

    def compile(
        self,
        graph: Graph,
        state: Mapping[str, Layout] | None = None,
        *,
        replicate_outputs: bool = False,
        plan_only: bool = False,
    ) -> Executable:
        """`state` has the layouts that another graph gave the residents that are not weights."""
        cluster = self.options.cluster
        fixed = {
            name: self.weights[name].layout
            for name, value in graph.residents.items()
            if name in self.weights and self.weights[name].shape == value.shape
        }
        problem = Problem(
            graph,
            cluster,
            weights=frozenset(name for name in graph.residents if not name.startswith(STATE)),
            parameters=frozenset(name for name, _ in self.model.named_parameters()),
            fixed={**(state or {}), **fixed},
            replicate_outputs=replicate_outputs,
        )
        candidates = [self.mesh] if self.mesh else meshes(self.options.strategy, cluster, graph)
        executable = compile_graph(problem, candidates, plan_only=plan_only)
        self.mesh = executable.plan.mesh
        self.weights.update(executable.plan.weights)
        plan = replace(executable.plan, weights=dict(self.weights), model=fingerprint(self.model))
        return replace(executable, plan=plan)


def fingerprint(model: nn.Module) -> str:
    """A hash of the parameters' names and shapes."""
    shapes = sorted((name, tuple(each.shape)) for name, each in model.named_parameters())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
