"""Capture one call of a model as a graph."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.capture.decompose import decompose
from shardwise.capture.functionalize import functionalize
from shardwise.capture.modules import named_tensors, own_tensors, revision, stand_in
from shardwise.capture.randomness import hash_randomness, is_random
from shardwise.capture.recorder import Recorder, model_line
from shardwise.capture.structure import Structure, flatten
from shardwise.capture.substitutes import whole_attention
from shardwise.capture.torch_nn import plain_layers, zero_padding_as_eager_does
from shardwise.errors import Error, describe
from shardwise.graph.attention import simplify_attention
from shardwise.graph.canonicalize import canonicalize
from shardwise.graph.check import check_graph
from shardwise.graph.ir import Graph, Value, ancestors

Function = Callable[..., Any]  # takes the model and then the call's arguments
LARGEST_INSPECTED_BUFFER = 2**24
_ONE_CAPTURE = threading.RLock()  # capturing changes process-wide settings of torch


@dataclass(frozen=True)
class Capture:
    """A graph, and how its flat outputs become the call's result and its effects on the arguments.

    `result` is the structure of (what was returned, {position or keyword: the argument as it was left}).
    `sources` says for each tensor in it which graph output it is, or as `~n`, that it is tensor argument n.
    The last outputs are the new contents of the tensor arguments `written`.
    """

    graph: Graph
    result: Structure
    sources: tuple[int, ...]
    written: tuple[int, ...]
    needs_seed: bool
    baked: tuple[
        tuple[Tensor, tuple[int, ...]], ...
    ]  # tensors whose contents are in the graph, and their revisions

    @property
    def is_current(self) -> bool:
        return all(revision(tensor) == seen for tensor, seen in self.baked)


def call_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def capture(
    model: nn.Module,
    tensors: Sequence[Tensor],
    arguments: Structure,
    function: Function = call_forward,
    autocast: torch.dtype | None = None,
) -> Capture:
    """Trace `function(model, *args, **kwargs)`, where `arguments.build(tensors)` is `(args, kwargs)`."""
    recorder = Recorder()
    originals = named_tensors(model)
    fakes = {name: recorder.stand_in(tensor) for name, tensor in originals.items()}
    residents = {name: recorder.value(fake) for name, fake in fakes.items()}
    recorder.buffers = {residents[name]: each for name, each in originals.items() if _is_inspectable(each)}
    twin = stand_in(model, lambda tensor: recorder.fake(tensor) if recorder.knows(tensor) else tensor)
    with _ONE_CAPTURE:
        zero_padding_as_eager_does(twin)
    _follow_modules(twin, recorder.modules)
    given = [recorder.placeholder(Value.like(tensor), tensor.stride()) for tensor in tensors]
    inputs = tuple(map(recorder.value, given))
    strides = {recorder.value(fake): fake.stride() for fake in (*given, *fakes.values())}
    slots = _tensor_slots(twin)

    args, kwargs = arguments.build(given)
    named = {**dict(enumerate(args)), **kwargs}
    before = {key: _snapshot(item) for key, item in named.items()}
    with _tracing(recorder, autocast):
        returned = function(twin, *args, **kwargs)
    changed = {key: item for key, item in named.items() if _snapshot(item) != before[key]}
    results, structure = flatten((returned, changed), "what the model returned")
    position = {id(fake): ~index for index, fake in enumerate(given)}
    computed = [tensor for tensor in results if id(tensor) not in position]
    position.update({id(tensor): index for index, tensor in enumerate(computed)})

    names = {id(fake): name for name, fake in fakes.items()}
    reassigned, remembered = {}, {}
    for path, now in _tensor_slots(twin).items():
        was = slots.get(path)
        if was is not None and now is not was and (was.shape, was.dtype) == (now.shape, now.dtype):
            reassigned[names[id(was)]] = recorder.value(now)
        elif now is not was:
            remembered[path] = recorder.value(now)
    wanted = [*map(recorder.value, computed), *reassigned.values()]
    recorded = list(recorder.nodes)
    if remembered:
        _refuse_memory(recorder, remembered, inputs, lambda: function(twin, *args, **kwargs), autocast)

    strides |= {value: tensor.stride() for value, tensor in recorder.constants.items()}
    nodes, outputs, written = functionalize(recorded, strides, wanted)
    if not written.keys().isdisjoint(recorder.borrowed):
        raise Error("the model writes to a tensor outside it; register that tensor as a buffer")
    # A reassigned tensor that the call does not read is only a record of the call, and is not kept.
    read = {operand for node in nodes for operand in node.operands} | set(outputs)
    updates = {name: written[value] for name, value in residents.items() if value in written}
    updates |= {
        n: new for n, new in zip(reassigned, outputs[len(computed) :], strict=True) if residents[n] in read
    }
    if updates and recorder.branched_on_buffers:
        raise Error(
            f"data-dependent control flow: {recorder.branched_on_buffers} reads a buffer, and the model "
            f"changes {next(iter(updates))}; use `torch.where`"
        )
    mutated = tuple(index for index, value in enumerate(inputs) if value in written)
    outputs = [*outputs[: len(computed)], *(written[inputs[index]] for index in mutated)]
    graph = Graph(inputs, residents, recorder.constants, tuple(nodes), tuple(outputs), updates)
    needs_seed = any(map(is_random, nodes))
    baked = [
        *recorder.borrowed.values(),
        *(recorder.buffers.values() if recorder.branched_on_buffers else ()),
    ]
    return Capture(
        _simplified(hash_randomness(graph) if needs_seed else graph),
        structure,
        tuple(position[id(tensor)] for tensor in results),
        mutated,
        needs_seed,
        tuple((tensor, revision(tensor)) for tensor in baked),
    )


def _simplified(graph: Graph) -> Graph:
    graph = simplify_attention(canonicalize(decompose(graph)))
    check_graph(graph)
    return graph


def _is_inspectable(tensor: Tensor) -> bool:
    return (
        not (isinstance(tensor, nn.Parameter) or tensor.is_meta)
        and tensor.numel() <= LARGEST_INSPECTED_BUFFER
    )


def _snapshot(argument: Any) -> tuple[list[int], Structure]:
    tensors, structure = flatten(argument, "an argument")
    return list(map(id, tensors)), structure


def _tensor_slots(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module)
    }


def _follow_modules(model: nn.Module, stack: list[str]) -> None:
    """Keep the path of the running module on top of `stack`."""

    def leave(*_: Any) -> None:
        stack.pop()

    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: stack.append(path), prepend=True)
        module.register_forward_hook(leave, always_call=True)


def _refuse_memory(
    recorder: Recorder,
    remembered: dict[str, Value],
    inputs: tuple[Value, ...],
    call: Callable[[], Any],
    autocast: torch.dtype | None,
) -> None:
    """New tensor attributes are dropped, which is wrong if a later call would read an earlier one's data."""
    first_call = len(recorder.nodes)
    with _tracing(recorder, autocast):
        call()
    read = {operand for node in recorder.nodes[first_call:] for operand in node.operands}
    for path, value in remembered.items():
        sources = {operand for node in ancestors(recorder.nodes, [value]) for operand in node.operands}
        if value in read and not sources.isdisjoint(inputs):
            raise Error(
                f"the model keeps {path} from one call for the next; make it a buffer of a fixed shape"
            )


@contextlib.contextmanager
def _tracing(recorder: Recorder, autocast: torch.dtype | None) -> Iterator[None]:
    """Record, and report any failure with the line of the model that caused it."""
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints each exception that it passes on
    casting = torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False)
    with _ONE_CAPTURE:
        disabled, log.disabled = log.disabled, True
        try:
            with whole_attention(), plain_layers(), casting, recorder.recording():
                yield
        except Exception as error:
            cause = (
                str(error)
                if isinstance(error, Error)
                else f"the model failed on these inputs: {describe(error)}"
            )
            raise Error(f"{model_line(traceback.extract_tb(error.__traceback__))}: {cause}") from error
        finally:
            log.disabled = disabled
