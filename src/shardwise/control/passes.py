"""Run a trace as a compiled program."""

import math
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from shardwise.backends.background import Fusing
from shardwise.base.progress import waiting_for
from shardwise.capture.lazy import AT_REST, Awaited, Lazy, Record, Trace
from shardwise.capture.signature import dense_meta
from shardwise.compiler.compiled_function import CompiledFunction, fuses
from shardwise.compiler.compiler import Compiler
from shardwise.compiler.executable import Executable
from shardwise.compiler.limits import limits_of
from shardwise.control import offload, placing, ranks, recompiles, schedule
from shardwise.control.argument_checks import ArgumentChecks
from shardwise.control.binding import Bound, bind, broken_guard, with_symbols
from shardwise.control.buffer_store import SMALL_BYTES
from shardwise.control.contents import loaded
from shardwise.control.families import Recorded
from shardwise.control.outcomes import Outcome
from shardwise.ir.accumulate import GRADIENT_SUM
from shardwise.ir.graph import FAST, INVARIANT, SLOT, SUM, Graph, Node, Value, aten
from shardwise.ir.sizes import resolved
from shardwise.ir.work import flops
from shardwise.lowering.program import Window
from shardwise.planner.search import TooLittleMemory
from shardwise.runtime.buffer import Binding, kept_name
from shardwise.sharding.layout import Layout

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

# A pass with this multiple of the work that the layouts were chosen for gets a search of its own.
UNTYPICAL = 4
LEAST_GAIN = 1.15  # for which the weights are moved
FEWEST_OPS_SHOWN = 1000  # a smaller graph is planned too quickly for a spinner


def run_pass(
    controller: "Controller", found: Trace, targets: Sequence[Lazy], delivered: Sequence[Lazy]
) -> None:
    while True:
        bound = bind(controller, found, targets)
        function = function_of(bound, None, CompiledFunction)
        if function.executable and controller.repeats.serve_read(function, bound, targets):
            return schedule.compute(
                controller, [value for value in targets if value.record], delivered=delivered
            )
        if planned(controller, function, bound):
            launch(controller, function, bound, targets, delivered)
            return note_plan(controller, function, bound)


def run_small(
    controller: "Controller", targets: Sequence[Lazy], checks: Collection[Record], delivered: Sequence[Lazy]
) -> None:
    """Run ops that are no pass of a model. Each takes the layouts that its operands have."""
    while True:
        bound = bind(controller, Trace(targets, checks), targets, names_weights=False)
        function = function_of(bound, None, lambda graph: CompiledFunction(graph, follows=True))
        if planned(controller, function, bound):
            return launch(controller, function, bound, targets, delivered)


def reshard(controller: "Controller", values: Mapping[str, Lazy]) -> None:
    """Fill these weights' buffers from values that lie in other layouts."""
    slots = {f"{SLOT}{at}": value for at, value in enumerate(values.values())}
    records = {name: controller.store.records[name] for name in values}
    key = tuple(records.items()), tuple(value.buffer.layout for value in values.values())
    if (function := controller.known.get(key)) is None:
        inputs = {name: value.meta.value for name, value in (*values.items(), *slots.items())}
        nodes = tuple(
            Node(aten.alias.default, (inputs[slot],), {}, (Value.like(inputs[slot]),)) for slot in slots
        )
        graph = Graph(
            (), inputs, {}, nodes, (), {name: node.result for name, node in zip(values, nodes, strict=True)}
        )
        layouts = {name: record.layout for name, record in records.items()} | _layouts(slots)
        function = controller.known[key] = CompiledFunction(graph, slots=layouts, follows=True)
    compiled(controller, function)
    launch(
        controller,
        function,
        Bound(Recorded(function.graph, ArgumentChecks(function.graph)), [], {}, slots),
        [],
    )


def _layouts(slots: Mapping[str, Lazy]) -> dict[str, Layout]:
    return {name: value.buffer.layout for name, value in slots.items()}


def function_of(bound: Bound, variant: Hashable, make: Any) -> CompiledFunction:
    functions = bound.recorded.functions
    if variant not in functions:
        if functions:
            recompiles.note("its gradients are accumulated or weighted in another way")
        functions[variant] = make(bound.recorded.graph)
        functions[variant].slots = _layouts(bound.slots)
    return functions[variant]


def is_fused(controller: "Controller", function: CompiledFunction) -> bool:
    options = controller.options
    return not function.follows and (
        options.compile is True
        or (not function.is_brief and fuses((function.leader or function).graph, options))
    )


def fusing(controller: "Controller", function: CompiledFunction) -> Fusing:
    """To switch changes the rounding, except in an invariant forward pass."""
    options, executable = controller.options, function.executable
    if not is_fused(controller, function):
        return Fusing.NEVER
    may_switch = options.numerics == FAST or (
        options.numerics == INVARIANT and function.graph.gradients is None
    )
    is_deferred = options.compile is None and may_switch and os.environ.get("SHARDWISE_FUSE") != "first"
    return Fusing.LATER if is_deferred and executable and executable.fits_unfused else Fusing.AT_ONCE


def is_current(controller: "Controller", function: CompiledFunction) -> bool:
    executable, compiler = function.executable, controller.compiler
    return bool(
        executable
        and function.compiler is compiler
        and (function.follows or executable.plan.offload == compiler.offload)
    )


def compiled(controller: "Controller", function: CompiledFunction, may_offload: bool = True) -> Executable:
    if not is_current(controller, function):
        if function.executable:
            recompiles.note(
                "the weights have moved, since a larger pass or the first training step was planned afresh"
            )
        controller.await_ranks()
        earlier = controller.compiler.offload
        function.executable = _compile(controller, controller.compiler, function, function.slots, may_offload)
        function.compiler = controller.compiler
        if controller.compiler.offload != earlier:
            offload.make_way(controller)
    assert function.executable
    return function.executable


def _compile(
    controller: "Controller",
    compiler: Compiler,
    function: CompiledFunction,
    slots: Mapping[str, Layout],
    may_offload: bool,
) -> Executable:
    is_long = len(function.graph.nodes) >= FEWEST_OPS_SHOWN and controller.coordinator.is_first
    with waiting_for(f"planning a graph of {len(function.graph.nodes):,} ops", is_long):
        graph, fused = function.graph, is_fused(controller, function)
        ranks.agree_on_graph(controller, graph)
        if function.follows:
            return compiler.follow(graph, slots)
        if function.needs:
            return compiler.compile_step(graph, function.needs, slots, fused=fused, may_offload=may_offload)
        return compiler.compile(
            graph,
            compiled(controller, function.leader, may_offload).layouts if function.leader else slots,
            copies=function.copies,
            fused=fused,
            changing=compiler.parameters if controller.may_train else (),
            may_offload=may_offload,
        )


def planned(controller: "Controller", function: CompiledFunction, bound: Bound) -> bool:
    """Compile a function. False means that the trace must be bound again, since slots or guards have changed."""
    if is_current(controller, function):
        return True
    if not ((template := bound.recorded.template) and (family := bound.recorded.family)):
        return _planned(controller, function)
    try:
        with with_symbols(family, template):
            is_planned = _planned(controller, function)
            if function.executable and not function.follows:
                template.symbols.tests |= limits_of(function.executable, UNTYPICAL)
            return is_planned and not broken_guard(controller, bound.recorded, bound.sizes)
    except TooLittleMemory:
        family.discard(bound.recorded)  # a smaller call may fit
        if bound.sizes == template.symbols.typical:
            raise
    return False


def _planned(controller: "Controller", function: CompiledFunction) -> bool:
    """If other layouts suit a pass much better, move the weights."""
    old = controller.compiler
    if function.follows:
        return bool(compiled(controller, function))
    controller.await_ranks()
    work, trains = float(sum(map(flops, function.graph.nodes))), function.needs is not None
    is_first_step = trains and old.parallel_config is None
    is_free = old.mesh and not controller.options.plan and len(controller.options.cluster.devices) > 1
    is_free = is_free and (trains or old.parallel_config is None)
    is_untypical = work > UNTYPICAL * controller.planned_flops
    if not old.mesh or is_untypical or is_first_step:
        controller.planned_flops = work
    seconds = math.inf
    if not (is_free and is_first_step):
        try:  # if the weights may move, other layouts may fit without offload
            seconds = compiled(controller, function, may_offload=not is_free).plan.predicted_seconds
        except TooLittleMemory:
            if not is_free:
                raise
        if not (is_free and (is_untypical or seconds == math.inf)):
            return True
    fresh = old.afresh()
    executable = _compile(controller, fresh, function, {}, True)
    if controller.coordinator.gather(
        "compares plans", LEAST_GAIN * executable.plan.predicted_seconds > seconds
    )[0]:
        return True
    return _switch(controller, fresh, function, executable)


def _switch(
    controller: "Controller", fresh: Compiler, function: CompiledFunction, executable: Executable
) -> bool:
    old, records = controller.compiler, controller.store.records
    controller.settle_sums()
    is_alike = (fresh.mesh, fresh.order, fresh.offload) == (old.mesh, old.order, old.offload) and all(
        records[name].layout == weight.layout for name, weight in fresh.weights.items() if name in records
    )
    if is_alike:
        fresh.weights, fresh.quantizers = old.weights | fresh.weights, old.quantizers | fresh.quantizers
        scratch = [name for name in records if name.startswith(SUM)]
        controller.do(lambda: controller.programs.unload(list(controller.programs.functions)))
        controller.do(lambda: controller.programs.drop_buffers(scratch))
    else:
        placing.evacuate(controller)
    controller.compiler = fresh
    function.executable, function.compiler = (None, None) if function.slots else (executable, fresh)
    return not function.slots


def note_plan(controller: "Controller", function: CompiledFunction, bound: Bound) -> None:
    assert function.executable
    controller.plan = function.executable.plan
    for model in {value.weight.model for value in bound.weights.values() if value.weight}:
        model.plan = controller.plan


class Run(NamedTuple):
    """`work` runs a program, and leaves the outputs at the positions in `kept` in buffers of those names."""

    work: Callable[[], list[Tensor]]
    kept: Mapping[int, str]
    parts: Sequence[tuple[Window, Value, Layout]]  # how those lie


def check_arguments(controller: "Controller", bound: Bound) -> None:
    """The inputs of workers pass through the host anyway, so even those on a GPU are read."""
    tensors = [source.host if isinstance(source.host, Tensor) else None for source in bound.arguments]
    bound.recorded.checks(tensors, controller.has_workers, bound.sizes)


def new_run(controller: "Controller", function: CompiledFunction, bound: Bound, stays: Sequence[int]) -> Run:
    """The program must be loaded, with its weights in place. The run must be the next work that starts."""
    executable, hosts = function.executable, [(source.host, source) for source in bound.arguments]
    assert executable
    if stays:
        controller.protect()
    kept = {at: controller.store.new_name() for at in stays}
    slots = {name: value.buffer.name for name, value in bound.slots.items()}
    binding = Binding(slots, kept, ranks.agree_on_work(controller, "runs", sorted(kept)), bound.sizes)
    shapes = [
        Value((0,), value.dtype) if at in kept else value.resolved(bound.sizes)
        for at, value in enumerate(executable.outputs)
    ]
    torch_device, executor = controller.host_device, controller.executor
    if spoiled := sorted(controller.spoiled):
        controller.do(lambda: executor.clear_sums(spoiled))
        controller.spoiled.clear()
    controller.make_room()

    def work() -> list[Tensor]:
        arguments = executable.arguments([loaded(*host) for host in hosts], bound.sizes)
        return executor.run(function.key, arguments, shapes, torch_device, binding)

    return Run(
        work, kept, resolved([part for part in executable.kept if part[0].position in kept], bound.sizes)
    )


def discard(controller: "Controller", function: CompiledFunction, run: Run) -> None:
    """Take back a run whose results nobody has entered."""
    controller.store.freed += (kept_name(run.kept[window.position], window) for window, _, _ in run.parts)
    controller.spoiled.update(_sums_of(function))


def _sums_of(function: CompiledFunction) -> list[str]:
    """After a run that was not committed, they hold the sum of some of the microbatches."""
    return [name for name in function.state_inputs if name.startswith(SUM)]


def adds_to_sums(function: CompiledFunction) -> bool:
    """Whether it takes part in accumulating gradients over several calls."""
    return any(name.startswith(GRADIENT_SUM) for name in function.graph.state_inputs)


def launch(
    controller: "Controller",
    function: CompiledFunction,
    bound: Bound,
    outputs: Sequence[Lazy],
    delivered: Sequence[Lazy] = (),
    enter: Any = None,
) -> None:
    """Queue one run. Small outputs come to the host, as do the `delivered` ones, and the others stay on the devices.

    For a training program, `enter(outcome, prefix)` enters the gradients, whose buffers' names start with the prefix.
    """
    wanted, repeats = set(delivered), controller.repeats
    stays = [
        at for at, value in enumerate(outputs) if value.meta.nbytes > SMALL_BYTES and value not in wanted
    ]
    if guess := repeats.take_guess(function, bound, stays):
        run = guess.run
    else:
        check_arguments(controller, bound)
        placing.prepare(controller, function, bound.weights, bound.slots.values())
        run = new_run(controller, function, bound, stays)
    if not function.follows:
        repeats.note(function, bound, outputs, stays)
    kept, prefix, executor = (
        run.kept,
        f"{controller.store.new_name()}." if enter else None,
        controller.executor,
    )
    guessed = guess and guess.results

    def work() -> list[Tensor]:
        if (results := guessed.result() if guessed else None) is None:
            if guessed:  # it has failed, which this run then reports
                executor.clear_sums(_sums_of(function))
            results = run.work()
        if function.needs:
            executor.commit(function.key, prefix)
        return results

    outcome = Outcome(controller)
    outcome.undos.append(lambda _: controller.spoiled.update(_sums_of(function)))
    results = controller.start(work, outcome.undos, waits=True) if wanted else None
    with outcome:
        results = results or controller.start(work, outcome.undos)
        if not (function.follows or results.done()):
            controller.queue.passes.append(results)
        for position, value in enumerate(outputs):
            if position in kept:
                _enter_kept(
                    outcome,
                    value,
                    kept[position],
                    [part for part in run.parts if part[0].position == position],
                )
            elif _is_missing(value):
                outcome.on_host(value, Awaited(results, position))
        if enter:
            enter(outcome, prefix)


def _is_missing(value: Lazy) -> bool:
    return value.host is None and value.buffer is None


def _enter_kept(outcome: Outcome, value: Lazy, name: str, parts: Sequence[tuple[Any, Value, Layout]]) -> None:
    """An output that comes in microbatches is their concatenation, which is made only if something needs it."""
    window, _, layout = parts[0]
    if not _is_missing(value):
        outcome.controller.store.freed += (kept_name(name, part[0]) for part in parts)
    elif window.part is None:
        outcome.on_devices(value, name, layout)
    else:
        pieces = [Lazy(dense_meta(shape.shape, shape.dtype), None) for _, shape, _ in parts]
        for piece, (own, _, layout) in zip(pieces, parts, strict=True):
            outcome.on_devices(piece, kept_name(name, own), layout)
        record = outcome.controller.apply(aten.cat.default, pieces, window.part[0]).record
        assert record
        value.record, value.index, record.call, record.is_inside = record, 0, AT_REST, False
