"""Compute on the host what is too small for the devices, or has nothing on them yet."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.base.errors import Error, describe
from shardwise.capture.graphs import GraphWriter
from shardwise.capture.interpret import Interpreter
from shardwise.capture.lazy import Awaited, Lazy, Record, Trace
from shardwise.compiler.compile import apply_numerics, simplified
from shardwise.control.contents import CPU, await_values, fetched, loaded
from shardwise.control.outcomes import Outcome
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import Graph

if TYPE_CHECKING:
    from shardwise.control.controller import Controller


def evaluator(
    controller: "Controller", found: Trace, targets: Sequence[Lazy], hosts: Mapping[Lazy, Any]
) -> Callable[[], list[Tensor]]:
    """A function that computes the targets. `hosts` has what the `host` of each source would be."""
    is_rewritten = controller.is_rewritten and any(map(_rounds, found.records))
    is_rewritten &= not any(record.signature.is_update for record in found.records)
    exact = _exact_form(controller, found, targets) if is_rewritten else None
    interpret = Interpreter(found, targets)

    def work() -> list[Tensor]:
        tensors = [host if isinstance(host, Tensor) else None for host in hosts.values()]
        tensors += [loaded(host, source) for source, host in hosts.items() if isinstance(host, Awaited)]
        gpus = [tensor.device for tensor in tensors if tensor is not None and tensor.is_cuda]
        is_portable = not (controller.is_exact or any(record.signature.is_random for record in found.records))
        try:
            if exact:
                given = (loaded(host, source).cpu() for source, host in hosts.items())
                known = {**exact.constants, **dict(zip(exact.arguments, given, strict=True))}
                return list(map(evaluate(exact.nodes, known).__getitem__, exact.outputs))
            device = gpus[0] if gpus and is_portable else CPU
            return interpret(lambda source: loaded(hosts[source], source), device)
        except RuntimeError as error:
            if any(not record.signature.results for record in found.records):
                raise Error(describe(error).partition(": ")[2]) from error
            raise

    return work


def run_on_host(controller: "Controller", found: Trace, targets: Sequence[Lazy]) -> None:
    """If it needs a result that is under way, it is queued behind that, and the caller does not wait."""
    on_devices = [source for source in found.sources if source.host is None]
    hosts = {source: source.host for source in found.sources}
    hosts |= zip(on_devices, fetched(controller, on_devices), strict=True)
    work = evaluator(controller, found, targets, hosts)
    is_waiting = any(isinstance(host, Awaited) and not host.results.done() for host in hosts.values())
    if is_waiting and controller.is_open and not controller.coordinator.control_group:
        controller.make_room()
        with Outcome(controller) as outcome:
            results = controller.start(work, outcome.undos)
            for position, value in enumerate(targets):
                outcome.on_host(value, Awaited(results, position))
        return
    await_values(controller, list(found.sources))
    with torch.no_grad(), Outcome(controller, work()) as outcome:
        for value, tensor in zip(targets, outcome.results, strict=True):
            outcome.on_host(value, tensor)


def _rounds(record: Record) -> bool:
    signature = record.signature
    moves = signature.is_view or signature.is_fill or signature.op is torch.ops.aten.clone.default
    return not moves and any(meta.dtype.is_floating_point for meta in signature.results)


def _exact_form(controller: "Controller", found: Trace, targets: Sequence[Lazy]) -> Graph | None:
    """Outside a model's call, an op without an exact form runs as it is."""
    options = controller.options
    graph = GraphWriter(found).graph(list(found.sources), {}, targets, options.numerics)
    is_strict = any(record.is_inside for record in found.records)
    with contextlib.nullcontext() if is_strict else contextlib.suppress(Error):
        return apply_numerics(simplified(graph), options.numerics, options.digits)[0]
    return None
