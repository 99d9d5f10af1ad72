"""Predict how the paged engine would serve a model, without its weights and without the devices."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.structure import flatten
from shardwise.capture.trace import following_modules
from shardwise.compiler.compile import capture
from shardwise.compiler.compiled_function import fuses
from shardwise.compiler.compiler import Compiler
from shardwise.compiler.executable import Executable
from shardwise.compiler.options import Options
from shardwise.ir.builder import prune
from shardwise.ir.graph import PAGED, Graph, Value
from shardwise.kernels.invariant.ops import invariant_paged_attention
from shardwise.kernels.paged import PAGE_SIZE, paged_attention
from shardwise.planner.cost_model import CostModel
from shardwise.planner.durations import call_seconds
from shardwise.planner.plan import Plan
from shardwise.planner.work import Work
from shardwise.serve import sizing
from shardwise.serve.batch import Shape
from shardwise.serve.paging import LOGITS, Contents, Paged
from shardwise.serve.programs import CHUNK, Cache, arguments_for, check_reads
from shardwise.serve.scheduler import pages_for
from shardwise.sharding.shards import shards_on

SAMPLER_PASSES = 3  # over the logits: for the token, for the highest, and for the sum


class Serving(NamedTuple):
    """`plan` is that of a decoding step, without the cache. The fullest device has `cache_bytes` for the `running`
    requests, and `most_requests` would fit, if the devices' memory is known. Where none does, `cache_bytes` is the
    free memory that the engine would need for one."""

    plan: Plan
    running: int
    most_requests: int | None
    cache_bytes: int
    tokens_per_second: float
    first_token_seconds: float


def forecast(model: Any, options: Options, batch: int, length: int) -> Serving:
    """For `batch` requests at once, or as many as fit, each of which holds `length` tokens."""
    compiler, limits = Compiler(model, options), sizing.limits_for(options)
    replicas = sizing.replicas_of(compiler)
    try:
        contents = _step(model, options, Cache(1, 2, {}), length)[1]
    except Unsupported as reason:
        raise Error(f"cannot predict this model's generation, since {reason}; leave out --generate") from None

    def planned(rows: int, chunk: int = 1) -> Executable:
        cache = Cache(replicas, rows, dict.fromkeys(contents.windows, 2), contents=contents)
        graph = _step(model, options, cache, length, chunk)[0]
        return compiler.compile(graph, fused=fuses(graph, options), plan_only=True)

    rows = min(math.ceil(batch / replicas), limits.rows)
    step = planned(rows)
    plan, needs = step.plan, _bytes_of_a_request(step, contents, length)
    assert plan.forecast
    devices, peaks = plan.forecast.cluster.devices, [device.peak_bytes for device in plan.in_mesh_order]
    fitting = (
        sizing.cache_bytes((devices[at].memory or math.inf) - peaks[at], limits, contents) / need
        for at, need in needs.items()
        if need
    )
    most = min(fitting, default=math.inf)
    running, depth = int(min(rows, most)), plan.mesh.depth
    # A pipeline has a share of the requests in each stage, and each request gets a token when its share has gone round.
    if running and math.ceil(running / depth) != rows:
        plan = planned(math.ceil(running / depth)).plan
    # The host prepares a step while the last one runs.
    hosts = call_seconds(options.cluster, len(plan.weights))
    logits = SAMPLER_PASSES * running * contents.logits.heads * contents.logits.dtype.itemsize
    sampling = CostModel(devices[-1].speed).streaming_seconds(logits)
    seconds, running = max(plan.predicted_seconds - hosts + sampling, hosts), min(batch, running * replicas)
    first = _prompt_seconds(planned, contents, length, limits.tokens) if running else 0
    need = max(needs.values())
    held = int(need * math.ceil(running / replicas) or sizing.room_for(need, limits, contents))
    work = f"{batch:,} request{'s' * (batch > 1)} of {length:,} tokens"
    plan = replace(plan, job=plan.job.replace("a step of generation of", f"{work} to"))
    in_all = int(most) * replicas if most < math.inf else None
    return Serving(plan, running, in_all, held, running / seconds, first)


def _prompt_seconds(
    planned: Callable[[int, int], Executable], contents: Contents, length: int, longest: int
) -> float:
    """The engine takes a prompt in chunks. Their steps are priced without the arithmetic of attention, which we add."""
    count, step = math.ceil(length / (CHUNK if contents.states else longest)), None
    with contextlib.suppress(Unsupported):  # some recurrent models go on only by one token
        step = planned(1, math.ceil(length / count))
    if step is None:
        count, step = length, planned(1, 1)
    assert step.plan.forecast
    cluster, axes = step.plan.forecast.cluster, step.plan.mesh.axes
    hosts, prices = call_seconds(cluster, len(step.plan.weights)), CostModel(cluster.devices[0].speed)
    seconds = hosts + count * max(step.plan.predicted_seconds - hosts, hosts)
    parts = math.prod(axis.size for axis in axes if axis.role in ("tp", "ep"))
    for node in step.graph.nodes:
        if node.op in (paged_attention, invariant_paged_attention):
            (query, cache), seen = node.operands[:2], min(length, node.arg("window") or length)
            flops = 2 * query.shape[2] * cache.shape[3] * seen * (length - (seen - 1) / 2) / parts
            seconds += prices.work_seconds(Work("attention", query.dtype, flops, 0, seen))
    return seconds


def _step(model: Any, options: Options, cache: Cache, length: int, chunk: int = 1) -> tuple[Graph, Contents]:
    """A step with `chunk` tokens of each row. It is priced by the width of its page table, so the cache can be tiny."""
    shape, found = Shape(cache.rows * chunk, cache.rows, pages_for(length)), list[Contents]()
    state = cache.state()

    def step(twin: Any, *arguments: dict[str, Tensor]) -> list[Tensor]:
        paged = Paged(twin, options.numerics)
        paged.contents = cache.contents
        _, written = paged.step(following_modules(paged.twin), *arguments)
        found.append(paged.contents)
        return [written[name] for name in state]

    examples = tuple(
        {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in part.items()}
        for part in (*arguments_for(cache, shape), state)
    )
    graph = capture(model, *flatten((examples, {}), "the step"), step, numerics=options.numerics)
    check_reads(graph)
    if graph.updates:
        raise Unsupported("it changes its own buffers")
    names = [PAGED + name for name in state]
    state_inputs = {**graph.state_inputs, **dict(zip(names, graph.arguments[4:], strict=True))}
    updates = dict(zip(names, graph.outputs, strict=True))
    graph = replace(
        graph, arguments=graph.arguments[:2], state_inputs=state_inputs, outputs=(), updates=updates
    )
    return prune(graph), found[0]


def _bytes_of_a_request(step: Executable, contents: Contents, length: int) -> dict[int, float]:
    """For each device, by its position in the mesh."""
    slots = {
        str(index): PAGE_SIZE * pages_for(min(length, layer.window + PAGE_SIZE if layer.window else length))
        for index, layer in enumerate(contents.layers)
    }
    needs = dict.fromkeys(range(step.plan.mesh.size), 0.0)
    for name, value in step.graph.state_inputs.items():
        if name.startswith(PAGED) and name != PAGED + LOGITS:
            for at, shard in shards_on(step.plan.mesh, value.shape, step.layouts[name]).items():
                size = Value(shard.shape, value.dtype).nbytes / value.shape[1]
                needs[at] += size * slots.get(name.removeprefix(PAGED), 1)
    return needs
