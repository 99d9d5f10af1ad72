"""The programs of a paged model: one that computes a step's logits, and those that choose tokens from them.

Their sizes are symbols. The model's Python is recorded once for each size that occurs, which checks the formulas.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.autocast import Autocast
from shardwise.capture.lazy import Lazy
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.control import passes, placing, ranks
from shardwise.control.binding import broken_guard, with_symbols
from shardwise.control.models import Attached
from shardwise.ir.graph import PAGED, Graph, Value
from shardwise.ir.narrow import owner_of
from shardwise.ir.sizes import Sizes
from shardwise.kernels.paged import PAGE_SIZE, read_slots, write_slots
from shardwise.planner.stages import where_operands_lie
from shardwise.runtime.buffer import Binding
from shardwise.runtime.executor import Launched
from shardwise.serve import slots
from shardwise.serve.batch import Batch, Shape
from shardwise.serve.functions import Step, keeping, refusing_failures
from shardwise.serve.paging import LATEST, LOGITS, SLOTS, Contents, Layer, Paged, first_rows
from shardwise.serve.sampling import Arrays, Sampler

# Sizes that differ between these become symbols, and the second is planned for. Primes equal no other size by chance.
FIRST, TYPICAL = Shape(83, 29, 127), Shape(101, 37, 131)
CHUNK = 32  # a recurrent layer loops over its tokens, so a longer chunk would make a long graph


class Sized(NamedTuple):
    function: CompiledFunction
    sizes: Sizes


@dataclass
class Cache:
    """A cache's size, with the programs for it. `pages` has each window's count of pages in one replica.

    If it `feeds`, the devices keep each step's tokens for the next, which can then start before the host has them.
    """

    replicas: int
    rows: int
    pages: Mapping[int, int]
    feeds: bool = False
    contents: Contents = field(default_factory=Contents)
    chunk: int = 0  # for a recurrent model, the tokens of a prompt that one step takes
    leader: CompiledFunction | None = None  # the typical step, whose layouts all others take
    leader_sizes: Sizes = ()  # which hold the model's own numbers too, once those have changed
    sized: dict[Hashable, Sized] = field(default_factory=dict)
    weights: "list[weakref.ref[Lazy]]" = field(default_factory=list)  # with which its contents were computed

    def state(self) -> dict[str, Value]:
        def value(slots: int, layer: Layer) -> Value:
            return Value((self.replicas, slots, layer.heads, layer.width), layer.dtype)

        pages, layers = self.pages, enumerate(self.contents.layers)
        if not pages:
            return {}
        caches = {str(index): value(pages[layer.window] * PAGE_SIZE, layer) for index, layer in layers}
        states = slots.buffers_for(self.contents.states, self.replicas, self.rows)
        return caches | states | self.shared_state()

    def shared_state(self) -> dict[str, Value]:
        """What passes between a step and its sampler."""
        rows, (_, vocabulary, _, dtype) = (
            (self.replicas, max(self.rows, TYPICAL.rows)),
            self.contents.logits,
        )
        latest = {LATEST: Value((*rows, 1, 1), torch.int64)} if self.feeds else {}
        return {LOGITS: Value((*rows, vocabulary, 1), dtype)} | latest


def arguments_for(cache: Cache, shape: Shape) -> tuple[dict[str, Value], dict[str, Value]]:
    """What `Paged.step` is given, and what it must not read."""
    replicas, kinds = cache.replicas, len(cache.pages)
    given = {
        "tokens": Value((replicas, SLOTS + kinds, shape.tokens), torch.int64),
        "tables": Value((replicas, kinds, shape.rows, shape.pages), torch.int32),
    }
    forbidden = {
        "length": Value((), torch.int64),
        "mask": Value((replicas * shape.tokens, 1), torch.int64),
    }
    return given, forbidden


def check_reads(step: Graph) -> None:
    if any(value in step.arguments[2:4] for node in step.nodes for value in node.operands):
        raise Unsupported("it reads the length of its cache, or the mask")


class Programs:
    """They serve while the model does not change."""

    def __init__(self, model: Any, attached: Attached, autocast: Autocast) -> None:
        self.attached, self.controller, self.autocast = attached, attached.controller, autocast
        self.paged, self.cache = Paged(model, self.controller.options.numerics), Cache(1, TYPICAL.rows, {})
        self.weights: Mapping[str, Lazy] = {}
        self._prepared = set[CompiledFunction]()

    def discover(self, replicas: int) -> None:
        """Find out what the model caches.

        The next recording has as many rows. A model that keeps a state of its own for them then reads what this one
        has left, which has no contents, and is refused. With other rows it would silently start that state again.
        """
        self.cache = Cache(replicas, TYPICAL.rows, {})
        self._forward_step(self._example(FIRST, 2))

    def _example(self, shape: Shape, length: int = 1) -> Shape:
        return shape._replace(tokens=shape.rows * length) if self.paged.is_recurrent else shape

    def resumes(self, cache: Cache) -> bool:
        """Go on with an earlier cache, if its programs compute what the model does now."""
        self.cache, self.paged.contents = cache, cache.contents
        try:
            step = self._forward_step(self._example(TYPICAL))
        except Unsupported:
            return False
        self.weights = step.weights
        return cache.leader in step.recorded.functions.values() and step.sizes == cache.leader_sizes

    def plan(self, cache: Cache) -> None:
        """Go on with a new cache."""
        self.cache, cache.contents = cache, self.paged.contents
        self._prepared.clear()
        self.weights = self._forward_step(self._example(FIRST)).weights
        if self.controller.compiler.mesh is None:
            self.controller.planned_flops = (
                math.inf
            )  # no later call may choose layouts that make decoding slow
        cache.leader, cache.leader_sizes = self._sized(partial(self._forward_step, self._example(TYPICAL)))
        if self.paged.is_recurrent:
            cache.chunk = 1
            with contextlib.suppress(Unsupported):  # some models go on from a state only by one token
                self._forward_step(self._example(FIRST, CHUNK))
                cache.chunk = CHUNK

    def _step(self, function: Callable[..., Any], series: Hashable, *arguments: Mapping[str, Value]) -> Step:
        cache = self.cache
        fixed = cache.replicas, cache.rows, cache.feeds, cache.contents.logits, *cache.pages.items()
        series = self.attached.prefix, fixed, series
        return Step.of(function, self.attached, self.paged.twin, self.autocast, *arguments, series=series)

    def _forward_step(self, shape: Shape) -> Step:
        """A lone token is a series of its own, since its matmuls have kernels that take no symbols."""
        given, forbidden = arguments_for(self.cache, shape)
        series = shape.tokens == 1, self.paged.is_recurrent and shape.tokens // shape.rows
        with refusing_failures("a paged cache"):
            step = self._step(self.paged.step, series, given, forbidden, self.cache.state())
        graph = step.recorded.graph
        check_reads(graph)
        if self.cache.pages and sum(node.op is read_slots for node in graph.nodes) != len(
            self.paged.contents.states
        ):
            raise Unsupported("it does not go on from its recurrent states")
        return step

    def _sampling_step(self, sampler: Sampler, given: Mapping[str, Value]) -> Step:
        def choose(_: Any, own: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Any:
            replicas, rows, _ = own["counts"].shape
            logits = first_rows(state[LOGITS], rows)[..., 0]
            tokens, logprobs = sampler.choose(
                logits, {name: item.flatten(0, 1) for name, item in own.items()}
            )
            if LATEST not in state:
                return (tokens, logprobs), {}
            places, chosen = (
                torch.arange(rows).expand(replicas, rows),
                tokens[:, 0].reshape(replicas, rows, 1, 1),
            )
            return (tokens, logprobs), {LATEST: write_slots(state[LATEST], places, chosen)}

        return self._step(choose, sampler, given, self.cache.shared_state())

    def _sampling(self, sampler: Sampler, given: Mapping[str, Value]) -> Step:
        """A new sampler is first compiled for the typical rows, so that one program serves any count."""
        replicas, rows = given["counts"].shape[:2]

        def with_rows(count: int) -> Step:
            shapes = {
                name: Value((replicas, count, *value.shape[2:]), value.dtype) for name, value in given.items()
            }
            return self._sampling_step(sampler, shapes)

        if rows > 1 and sampler not in self.cache.sized:
            with_rows(FIRST.rows)
            self.cache.sized[sampler] = self._sized(partial(with_rows, TYPICAL.rows))
        return with_rows(rows)

    def _sized(self, record: Callable[[], Step]) -> Sized:
        """Compile a step. If that adds a guard which its sizes break, it is recorded again."""
        while True:
            step = record()
            recorded, function = (
                step.recorded,
                step.recorded.function(self.cache.leader, partial(self._function, step)),
            )
            with self.controller.working():
                if not (recorded.template and recorded.family):
                    passes.compiled(self.controller, function)
                    return Sized(function, ())
                with with_symbols(recorded.family, recorded.template):
                    passes.compiled(self.controller, function)
                    if not broken_guard(self.controller, recorded, step.sizes):
                        return Sized(function, step.sizes)

    def _function(self, step: Step) -> CompiledFunction:
        """A sampler stays on the stage that has the logits, so that the first stage can go on to the next step."""
        graph, leader, is_sampler = step.recorded.graph, self.cache.leader, bool(step.outputs)
        names = list(self.cache.shared_state() if is_sampler else self.cache.state())
        state = dict(zip(names, graph.arguments[-len(names) :], strict=True))
        arguments = graph.arguments[: -len(names) if is_sampler else 2]
        prefix = PAGED + self.attached.prefix
        graph = keeping(replace(graph, arguments=arguments), step, state, prefix)
        if is_sampler and leader and leader.executable and leader.executable.plan.mesh.stages.size > 1:
            graph = where_operands_lie(graph, leader.executable.layouts)
        return CompiledFunction(graph, leader)

    def prepare(self, function: CompiledFunction) -> None:
        controller = self.controller
        if function not in self._prepared or function not in controller.programs.functions:
            if self._prepared and not controller.store.paged:
                raise Error(
                    "the weights moved during generation, and its cache is lost; call the model once first"
                )
            if not all(
                owner_of(name) in self.weights or name.startswith(PAGED)
                for name in function.graph.state_inputs
            ):
                raise Error("the model uses other weights for other counts of tokens; use `generate`")
            with controller.working():
                placing.prepare(controller, function, self.weights)
            self._prepared.add(function)
        controller.programs.mark_used(function)

    def _found(self, key: Hashable, record: Callable[[], Step]) -> Sized:
        if key not in self.cache.sized:
            self.cache.sized[key] = self._sized(record)
        self.prepare(self.cache.sized[key].function)
        return self.cache.sized[key]

    def launcher(self, batch: Batch) -> Callable[[], Launched]:
        """Prepare a step. The returned function starts it, and must run as work of the controller."""
        controller, shape = self.controller, (self.cache.replicas, batch.shape.rows)
        forward = self._found(batch.shape, partial(self._forward_step, batch.shape))
        sampler, flat = Sampler.of(batch.sampled, math.prod(shape), self.paged.contents.logits.heads)
        settings = {name: array.reshape(*shape, -1) for name, array in flat.items()}
        values = {name: Value.like(torch.from_numpy(array)) for name, array in settings.items()}
        key = sampler, *(value.shape for value in values.values())
        sampling = self._found(key, partial(self._sampling, sampler, values))
        freed = ranks.agree_on_work(controller, "generates", batch.shape)
        controller.plan = self.attached.plan = passes.compiled(controller, forward.function).plan

        def launch(sized: Sized, arrays: Arrays, freed: Sequence[str] = ()) -> Launched:
            assert sized.function.executable
            results = [value.resolved(sized.sizes) for value in sized.function.executable.outputs]
            arguments, binding = (
                list(map(torch.from_numpy, arrays.values())),
                Binding({}, {}, freed, sized.sizes, True),
            )
            return controller.executor.launch(sized.function.key, arguments, results, binding)

        def start() -> Launched:
            launch(forward, batch.arrays, freed)
            return launch(sampling, settings)

        return start
