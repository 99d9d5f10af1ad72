"""Compile one model's graphs, and remember the mesh and the layouts that their programs must agree on."""

import contextlib
import copy
import hashlib
import math
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.base import debug
from shardwise.base.errors import Error
from shardwise.base.garbage import collecting_rarely
from shardwise.cluster.cluster import USABLE_CAPACITY, Cluster, Device
from shardwise.cluster.presets import emulates_bfloat16
from shardwise.compiler import program_cache
from shardwise.compiler.captions import basis_of, job_of
from shardwise.compiler.compile import SEARCH_PASSES, apply_numerics
from shardwise.compiler.executable import Executable, executable_of, within_memory
from shardwise.compiler.options import Options
from shardwise.exact.weights import pinned_dims
from shardwise.ir.graph import IN_FIXED_ORDER, STATE, SUM, Graph
from shardwise.ir.narrow import PARTS, owner_of, pinned_codes
from shardwise.ir.sizes import typical
from shardwise.ir.text import format_graph
from shardwise.ir.work import FLOPS
from shardwise.planner.assign import ONCE, Copies, Problem
from shardwise.planner.candidates import Freedom
from shardwise.planner.constraints import batch_size
from shardwise.planner.device_assignment import in_order
from shardwise.planner.evaluation import Evaluation, ParallelConfig, evaluate
from shardwise.planner.pins import Pins, read_pins
from shardwise.planner.plan import NO_OFFLOAD, Weight
from shardwise.planner.plan_cache import cached_search, choice_of, followed, search_with_offload
from shardwise.planner.plan_file import plan_from_dict
from shardwise.planner.search import TooLittleMemory
from shardwise.planner.stages import where_operands_lie
from shardwise.profiling.hosts import HostsProfiler
from shardwise.profiling.profile import Profiler
from shardwise.runtime.quantizer import Quantizer
from shardwise.sharding.layout import Layout
from shardwise.sharding.rule import OpStrategy


class OptimizerNeeds(NamedTuple):
    """`state` has the size of the optimizer's state as a multiple of each weight's."""

    state: Mapping[str, float]
    master_weights: bool = False

    def with_masters(self, weights: Mapping[str, Tensor]) -> "OptimizerNeeds":
        """A 16-bit weight then has a float32 copy, and float32 state."""
        state = {
            name: 2 * size + 2 if weights[name].itemsize == 2 else size for name, size in self.state.items()
        }
        return OptimizerNeeds(state, master_weights=True)


def _check_types(graph: Graph, cluster: Cluster) -> None:
    """A card's one speed for 16 bits would be far too high for a type that it emulates."""
    types = (value.dtype for node in graph.nodes if node.op in FLOPS for value in node.operands)
    if emulates_bfloat16(cluster) and torch.bfloat16 in types:
        raise Error(
            f"the {cluster.data_sheet} only emulates bfloat16, which is not predicted; use float16 or float32"
        )


def _usable(cluster: Cluster, trains: bool, only_free: bool) -> Cluster:
    def usable(device: Device) -> Device:
        sizes = filter(None, [device.capacity] * trains + [device.free] * only_free)
        room = min((int(USABLE_CAPACITY * size) for size in sizes), default=device.capacity)
        return replace(device, memory=min(filter(None, [device.memory, room]), default=None), room=room)

    return cluster.with_devices(map(usable, cluster.devices))


def _profiler(options: Options, executor: Callable[[], Any] | None) -> Profiler | HostsProfiler:
    if options.coordinator.control_group:
        return HostsProfiler(options.cluster, options.timeout, options.coordinator, executor)
    return Profiler(options.cluster, options.inline, options.timeout)


class Compiler:
    """The first graph fixes the mesh and the devices' order. The first that uses a weight fixes its layout."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        free_bytes: Callable[[], Sequence[int | None]] | None = None,
        executor: Callable[[], Any] | None = None,
    ) -> None:
        """`free_bytes` gives what each device's chip or host has. It is asked once, before any weight is placed.

        `executor` gives the ranks' workers, if they have been started.
        """
        # A repeatable plan must not depend on anything that is measured.
        measures = options.numerics not in IN_FIXED_ORDER
        self.profiler = _profiler(options, executor) if measures else None
        self.free_bytes = cache((measures and free_bytes) or (lambda: [None] * len(options.cluster.devices)))
        self.quantizers: dict[str, Quantizer] = {}  # by the name of the state input that each makes
        self.options, given = options, options.plan
        # The names of the parameters, and the first model's fingerprint. The controller keeps them up to date.
        self.parameters, self.fingerprint = set(dict(model.named_parameters())), fingerprint(model)
        self.model_name = getattr(model, "name_or_path", "") or type(model).__name__
        self.mesh = given.mesh if given else None
        self.order = [device.number for device in options.cluster.devices]
        self.weights: dict[str, Weight] = dict(given.weights) if given else {}
        self.sums: dict[str, Layout] = {}
        self.parallel_config = (
            ParallelConfig(given.zero, given.microbatches, given.recompute, given.schedule) if given else None
        )
        self.offload = (
            (given.offload if given else NO_OFFLOAD) if options.offload is None else options.offload
        )
        self.most_rows = math.inf if given else 0  # of a batch for which the parallel config was chosen
        self.precedents: dict[Hashable, list[OpStrategy]] = {}
        self.history = ""  # names the graphs from which the precedents come
        self.pins = read_pins(options.pin, model, options.cluster)
        options.coordinator.agree(
            "looks at the model",
            lambda: {
                f"the model's {name}": f"{parameter.dtype} {list(parameter.shape)}"
                for name, parameter in model.named_parameters()
            },
            "build the same model on all",
        )
        if given and given.model != fingerprint(model):
            raise Error("the plan is for a model with other parameters; plan again for this one")

    def afresh(self) -> "Compiler":
        """A compiler for the same model and devices that has fixed nothing yet."""
        fresh = copy.copy(self)
        fresh.mesh, fresh.parallel_config, fresh.most_rows, fresh.history = None, None, 0, ""
        fresh.weights, fresh.sums, fresh.precedents, fresh.quantizers = {}, {}, {}, {}
        fresh.offload = self.options.offload or NO_OFFLOAD
        fresh.order = [device.number for device in self.options.cluster.devices]
        return fresh

    @collecting_rarely()
    def follow(self, graph: Graph, layouts: Mapping[str, Layout]) -> Executable:
        """Lower a graph whose state inputs all have their `layouts`, without a search. It fixes nothing."""
        assert self.mesh
        graph, _ = apply_numerics(graph, self.options.numerics, self.options.digits)
        cluster, nothing = in_order(self.options.cluster, self.order), frozenset[str]()
        graph = where_operands_lie(graph, layouts) if self.mesh.stages.size > 1 else graph
        problem = Problem(graph, cluster, nothing, nothing, SEARCH_PASSES, layouts, follows=True)
        evaluation = evaluate(problem, self.mesh, ParallelConfig())
        assert evaluation
        return executable_of(evaluation, cluster, False, False)

    @collecting_rarely()
    def compile(
        self,
        graph: Graph,
        state: Mapping[str, Layout] | None = None,
        *,
        copies: Copies = ONCE,
        fused: bool = False,
        plan_only: bool = False,
        changing: Collection[str] = (),
        may_offload: bool = True,
    ) -> Executable:
        """`state` has the layouts that another graph gave the state inputs that are not weights.

        In exact mode, the parameters that other graphs are not `changing` are kept as digits.
        """
        frozen = self.parameters - set(changing)
        graph, quantizers = apply_numerics(graph, self.options.numerics, self.options.digits, frozen)
        self.quantizers |= quantizers
        problem = replace(
            self._problem(graph, state or {}, fused, plan_only), copies=copies, may_offload=may_offload
        )
        return self._adopted(self._compiled(problem, plan_only)[0], graph)

    @collecting_rarely()
    def compile_step(
        self,
        graph: Graph,
        optimizer: OptimizerNeeds,
        slots: Mapping[str, Layout] | None = None,
        *,
        fused: bool,
        plan_only: bool = False,
        may_offload: bool = True,
    ) -> Executable:
        """Later steps keep the first one's ZeRO stage. They take more micro-batches where memory demands it, or
        where a larger batch fills a pipeline better."""
        graph, _ = apply_numerics(graph, self.options.numerics, self.options.digits)
        problem = replace(
            self._problem(graph, {**self.sums, **(slots or {})}, fused, plan_only),
            optimizer_state=optimizer.state,
            master_weights=optimizer.master_weights,
            may_offload=may_offload,
        )
        executable, self.parallel_config = self._compiled(problem, plan_only)
        self.most_rows = max(self.most_rows, typical(batch_size(graph.arguments)))
        self.sums |= {name: layout for name, layout in executable.layouts.items() if name.startswith(SUM)}
        return self._adopted(executable, graph)

    @property
    def depth(self) -> int:
        """The steps that the pipeline has, or will at least have."""
        named = (dict(choice).get("pp", 1) for choice in self.options.strategy.choices)
        return self.mesh.depth if self.mesh else min(named, default=1)

    def _pins(self, graph: Graph, parts: Sequence[str]) -> Pins:
        """A parameter's digits follow its pins, and so do the `parts` of a quantized one."""
        pins, made = self.pins, self.quantizers.items()
        homes = {
            name: pins.homes[quantizer.parameter]
            for name, quantizer in made
            if quantizer.parameter in pins.homes
        }
        homes |= {name: pins.homes[owner_of(name)] for name in parts if owner_of(name) in pins.homes}
        splits = pinned_dims(pins.splits, self.quantizers) | pinned_codes(pins.splits, graph)
        return replace(pins, splits={**pins.splits, **splits}, homes={**pins.homes, **homes})

    def _problem(self, graph: Graph, state: Mapping[str, Layout], fused: bool, plan_only: bool) -> Problem:
        debug.show("graph", lambda: format_graph(graph))
        fixed = {
            name: self.weights[name].layout
            for name, value in graph.state_inputs.items()
            if name in self.weights and self.weights[name].shape == value.shape
        }
        parts = [name for name in graph.state_inputs if name.endswith(PARTS)]
        cluster = self.options.cluster
        _check_types(graph, cluster)
        if self.profiler and (plan_only or len(cluster.devices) > 1):  # a lone device has nothing to divide
            cluster = self.profiler.cluster_for(graph)
        free = zip(cluster.devices, self.free_bytes(), strict=True)
        cluster = cluster.with_devices(
            replace(device, free=size and int(size * device.share)) for device, size in free
        )
        return Problem(
            graph,
            in_order(cluster, self.order),
            weights=frozenset(name for name in graph.state_inputs if not name.startswith(STATE)),
            parameters=frozenset([*self.parameters, *self.quantizers, *parts]),
            passes=SEARCH_PASSES,
            fixed={**state, **fixed},
            is_fused=fused,
            pins=self._pins(graph, parts),
            precedents=self.precedents,
            offload=self.offload,
        )

    @property
    def _freedom(self) -> Freedom:
        return Freedom(self.options.strategy, self.mesh, self.parallel_config, self.most_rows)

    def _compiled(self, problem: Problem, plan_only: bool) -> tuple[Executable, ParallelConfig]:
        """Use the program cache, if it has programs for the same problem and about as much free memory."""
        trains, entry, symbols = problem.graph.gradients is not None, None, problem.graph.symbols
        cluster = _usable(problem.cluster, trains, only_free=True)
        if not (
            plan_only or self.options.coordinator.control_group or any(map(debug.shows, ("plan", "programs")))
        ):
            entry = program_cache.entry_for(
                replace(problem, cluster=cluster),
                self._freedom,
                f"{self.history * trains} {problem.may_offload} {self.options.offload}",
            )
        if trains:
            self.history = entry.name if entry else os.urandom(16).hex()
        if entry and (known := program_cache.recall(entry)):
            executable, parallel_config, precedents, guards, has_pins = known
            if fitting := within_memory(executable, cluster):
                self.precedents.update(precedents)
                if symbols:
                    symbols.guards |= guards
                    symbols.has_pins |= has_pins
                return fitting, parallel_config
        evaluation, cluster = self._searched(problem)
        executable = executable_of(evaluation, cluster, plan_only, problem.is_fused)
        if entry:
            program_cache.remember(
                entry,
                (
                    executable,
                    evaluation.parallel_config,
                    self.precedents if trains else {},
                    symbols and symbols.guards,
                    symbols and symbols.has_pins,
                ),
            )
        return executable, evaluation.parallel_config

    def _searched(self, problem: Problem) -> tuple[Evaluation, Cluster]:
        """Rank 0 chooses, since caches and processors differ by host. All ranks lower its choice in the same way."""
        if self.options.coordinator.control_group is None:
            return self._searched_here(problem)

        def choose() -> tuple[dict[str, Any], list[tuple[int | None, int | None]]]:
            evaluation, cluster = self._searched_here(replace(problem, precedents=dict(self.precedents)))
            return choice_of(evaluation).to_dict(), [
                (device.memory, device.room) for device in cluster.devices
            ]

        choice, limits = self.options.coordinator.first("plans", choose)
        devices = zip(problem.cluster.devices, limits, strict=True)
        cluster = problem.cluster.with_devices(
            replace(device, memory=memory, room=room) for device, (memory, room) in devices
        )
        evaluation = followed(replace(problem, cluster=cluster), plan_from_dict(choice))
        told = plan_from_dict(self.options.coordinator.first("has planned", evaluation.plan.to_dict))
        plan = replace(evaluation.plan, devices=told.devices, predicted_seconds=told.predicted_seconds)
        return replace(evaluation, plan=plan), cluster

    def _searched_here(self, problem: Problem) -> tuple[Evaluation, Cluster]:
        """Search within the memory that is free. Failing that, use all memory, since other work may end.

        Failing that too, offload. CPU workers cannot: their memory is the host's.
        """
        freedom, trains = self._freedom, problem.graph.gradients is not None
        *tighter, whole = dict.fromkeys(_usable(problem.cluster, trains, free) for free in (True, False))
        for cluster in tighter:
            with contextlib.suppress(TooLittleMemory):
                return cached_search(replace(problem, cluster=cluster), freedom), cluster
        try:
            return cached_search(replace(problem, cluster=whole), freedom), whole
        except TooLittleMemory as shortage:
            is_gpus = all(device.torch_device.type == "cuda" for device in whole.devices)
            if not (is_gpus and problem.may_offload and self.options.offload is None):
                raise
            cluster = [*tighter, whole][0]
            return search_with_offload(replace(problem, cluster=cluster), freedom, shortage), cluster

    def _adopted(self, executable: Executable, graph: Graph) -> Executable:
        self.mesh, self.order = executable.plan.mesh, executable.plan.order
        self.offload = executable.plan.offload
        self.weights.update(executable.plan.weights)
        given, rivals = self.options.plan, executable.plan.rivals
        flops = [device.flops for device in executable.plan.devices]
        if given and [device.flops for device in given.devices] == flops:
            rivals = given.rivals  # they were for this same call
        plan = replace(executable.plan, weights=dict(self.weights), model=self.fingerprint, rivals=rivals)
        cluster = plan.forecast.cluster if plan.forecast else self.options.cluster
        plan = replace(plan, job=job_of(self.model_name, graph), basis=basis_of(cluster))
        return replace(executable, plan=plan)


def fingerprint(model: nn.Module) -> str:
    """A hash of the parameters' names and shapes."""
    shapes = sorted((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
