"""Predict how the paged engine would serve a model, without its weights and without the devices."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.structure import flatten
from shardwise.capture.trace import following_modules
from shardwise.compiler.compile import capture
from shardwise.compiler.compiled_function import fuses
from shardwise.compiler.compiler import Compiler, Executable
from shardwise.compiler.options import Options
from shardwise.ir.builder import prune
from shardwise.ir.graph import PAGED, Graph, Value
from shardwise.kernels.paged import PAGE_SIZE
from shardwise.planner.cost_model import CostModel
from shardwise.planner.durations import call_seconds
from shardwise.planner.plan import Plan
from shardwise.serve import sizing
from shardwise.serve.batch import Shape
from shardwise.serve.paging import LOGITS, Contents, Paged
from shardwise.serve.programs import Cache, arguments_for
from shardwise.serve.scheduler import pages_for
from shardwise.serve.steps import parameters_of
from shardwise.sharding.shards import shards_on

SAMPLER_PASSES = 3  # over the logits: for the token, for the highest, and for the sum


class Serving(NamedTuple):
    """`plan` is that of a decoding step, without the cache. The fullest device has `cache_bytes` for the `running`
    requests, and `most_requests` would fit."""

    plan: Plan
    running: int
    most_requests: int
    cache_bytes: int
    tokens_per_second: float
    first_token_seconds: float


def forecast(model: Any, options: Options, batch: int, length: int) -> Serving:
    """For `batch` requests at once, or as many as fit, each of which holds `length` tokens."""
    compiler, limits = Compiler(model, options), sizing.ON_CPU if options.cluster.is_cpu else sizing.ON_GPU
    replicas = sizing.replicas_of(compiler)
    try:
        contents = _step(model, options, Cache(1, 2, {}), length)[1]
    except Unsupported as reason:
        raise Error(f"cannot predict this model's generation, since {reason}; leave out --generate") from None

    def planned(rows: int) -> Executable:
        cache = Cache(replicas, rows, dict.fromkeys(contents.windows, 2), contents=contents)
        graph = _step(model, options, cache, length)[0]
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
    most = int(min([*fitting, 2**31]))
    running, depth = min(rows, most), plan.mesh.depth
    # A pipeline has a share of the requests in each stage, and each request gets a token when its share has gone round.
    if running and math.ceil(running / depth) != rows:
        plan = planned(math.ceil(running / depth)).plan
    # The host prepares a step while the last one runs.
    hosts = call_seconds(options.cluster, len(plan.weights))
    logits = SAMPLER_PASSES * running * contents.logits.heads * contents.logits.dtype.itemsize
    sampling = CostModel(devices[-1].speed).streaming_seconds(logits)
    seconds, running = max(plan.predicted_seconds - hosts + sampling, hosts), min(batch, running * replicas)
    prompt = {"input_ids": torch.zeros(1, length, dtype=torch.int64), "use_cache": False}
    prompt |= {"logits_to_keep": 1} if "logits_to_keep" in parameters_of(model) else {}
    graph = capture(model, *flatten(((), prompt), "the prompt"), numerics=options.numerics)
    first = (
        compiler.compile(graph, fused=fuses(graph, options), plan_only=True).plan.predicted_seconds
        if most
        else 0
    )
    held = int(max(needs.values()) * math.ceil(running / replicas))
    work = f"{batch:,} requests of {length:,} tokens"
    plan = replace(plan, job=plan.job.replace("a step of generation of", f"{work} to"))
    return Serving(plan, running, most * replicas, held, running / seconds, first)


def _step(model: Any, options: Options, cache: Cache, length: int) -> tuple[Graph, Contents]:
    """A step of decoding. The graph is priced by the width of its page table, so the cache itself can be tiny."""
    shape, found = Shape(cache.rows, cache.rows, pages_for(length)), list[Contents]()
    state = cache.state()

    def step(twin: Any, *arguments: dict[str, Tensor]) -> list[Tensor]:
        paged = Paged(twin)
        paged.contents = cache.contents
        _, written = paged.step(following_modules(paged.twin), *arguments)
        found.append(paged.contents)
        return [written[name] for name in state]

    examples = tuple(
        {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in part.items()}
        for part in (*arguments_for(cache, shape), state)
    )
    graph = capture(model, *flatten((examples, {}), "the step"), step, numerics=options.numerics)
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
