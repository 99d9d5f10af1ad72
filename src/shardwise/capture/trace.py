"""Record one call on a stand-in for the model, and give its graph. Nothing is placed on any device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.autocast import Autocast
from shardwise.capture.graphs import GraphWriter
from shardwise.capture.handle import Handle, tape_of, view_of, wrap
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.modes import THREAD, naming_the_line
from shardwise.capture.modules import named_tensors, stand_in
from shardwise.capture.narrow import narrow_form
from shardwise.capture.patches import PATCHES, count_handles_as_traced
from shardwise.capture.scope import calling
from shardwise.capture.signature import CPU, meta_of
from shardwise.capture.structure import Structure, flatten, require_dense
from shardwise.capture.tape import Tape
from shardwise.ir.graph import FAST, Graph
from shardwise.ir.narrow import dequantizing

Function = Callable[..., Any]  # takes the model and then the call's arguments
Loss = Callable[[Any, Any], Any]


def call_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def default_loss(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise Error("the default loss is `model(**batch).loss`; pass a dict as the batch, or give `loss=`")
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise Error("the model returned no `loss`; put `labels` in the batch, or give `loss=`")
    return loss


def loss_and_metrics(returned: Any) -> tuple[Tensor, dict[Any, Tensor]]:
    """What a loss returned, checked."""
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    value, metrics = returned if is_pair else (returned, {})
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        kind = type(value).__name__
        kind = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else kind
        raise Error(f"the loss must be one floating-point scalar, not {kind}; return its mean")
    if not isinstance(metrics, Mapping) or not all(
        isinstance(metric, (Tensor, int, float)) for metric in metrics.values()
    ):
        raise Error("the loss's second result must be a dict of tensors; return `loss, {name: tensor}`")
    if torch.is_grad_enabled() and not value.requires_grad:
        raise Error("the loss depends on no parameter that requires a gradient; check `loss`")
    return value.reshape(()), {name: torch.as_tensor(metric).detach() for name, metric in metrics.items()}


def following_modules(model: nn.Module) -> nn.Module:
    """Let each module of a stand-in tell the scope its path."""
    for path, module in model.named_modules():

        def call(*args: Any, _module: nn.Module = module, _path: str = path, **kwargs: Any) -> Any:
            return THREAD.scope.run_module(_module, _path, args, kwargs)

        torch_compat.set_module_call(module, call)
    return model


def trace_call(
    model: nn.Module,
    tensors: Sequence[Tensor],
    arguments: Structure,
    function: Function,
    autocast: Autocast,
    numerics: str = FAST,
    trained: Sequence[str] | None = None,
) -> Graph:
    """The graph of `function(model, *args, **kwargs)`, where `arguments.build(tensors)` is `(args, kwargs)`.

    With `trained`, the function is a loss, and the graph has the gradients of the parameters of those names. The
    graph's arguments are the tensors, followed by a seed if it draws random numbers.
    """
    tape, originals = Tape(), named_tensors(model)

    def handle_for(tensor: Tensor) -> Tensor:
        is_ours = isinstance(tensor, Handle)
        host = None if tensor.is_meta else _Fetched(tensor) if is_ours else tensor.detach()
        handle = wrap(tape.new_view(Lazy(meta_of(tensor), None, host=host)))
        if isinstance(tensor, nn.Parameter):
            torch_compat.mark_as_parameter(handle.requires_grad_(tensor.requires_grad))
        return handle

    with PATCHES, torch.inference_mode(False), torch.set_grad_enabled(trained is not None):
        count_handles_as_traced()
        handles = {id(tensor): handle_for(tensor) for tensor in (*originals.values(), *tensors)}
        starts = {key: view_of(handle).storage.value for key, handle in handles.items()}
        tape.parameters = {
            starts[id(tensor)] for tensor in originals.values() if isinstance(tensor, nn.Parameter)
        }
        twin = following_modules(stand_in(model, lambda tensor: handles.get(id(tensor), tensor)))
        args, kwargs = arguments.build([handles[id(tensor)] for tensor in tensors])
        with naming_the_line(), calling(tape, CPU, autocast) as scope:
            returned, gradients = function(twin, *args, **kwargs), dict[str, Any]()
            if trained is not None:
                returned = loss_and_metrics(returned)
                with Autocast().applied():
                    leaves = [handles[id(originals[name])] for name in trained]
                    gradients = dict(
                        zip(trained, torch.autograd.grad(returned[0], leaves, allow_unused=True), strict=True)
                    )
            outputs = [_value(tape, tensor) for tensor in flatten(returned, "what the model returned")[0]]
            gradients = {name: _value(tape, part) for name, part in gradients.items() if part is not None}
            latest = {key: _value(tape, handle) for key, handle in handles.items()}
            scope.discard_writes()
    if trained is not None and not gradients:
        raise Error("the loss depends on none of the optimizer's parameters; check `loss` and the optimizer")
    changed = {key: value for key, value in latest.items() if value is not starts[key]}
    updates = {name: changed[id(tensor)] for name, tensor in originals.items() if id(tensor) in changed}
    outputs += [changed[id(tensor)] for tensor in tensors if id(tensor) in changed]
    found = Trace([*outputs, *gradients.values(), *updates.values()], tape.checks)
    writer, seeds = GraphWriter(found), dict.fromkeys(seed for _, seed, _ in tape.draws.values())
    for source in found.sources.keys() - starts.values() - seeds.keys():
        writer.constants[writer[source]] = source.host.cpu()
    named = {name: starts[id(tensor)] for name, tensor in originals.items()}
    graph = writer.graph([*(starts[id(tensor)] for tensor in tensors), *seeds], named, outputs, numerics)
    graph = replace(
        graph,
        updates={name: writer[value] for name, value in updates.items()},
        gradients=None if trained is None else {name: writer[value] for name, value in gradients.items()},
    )
    forms = {
        name: narrow_form(view_of(tensor).storage.value)
        for name, tensor in originals.items()
        if isinstance(tensor, Handle)
        and name in graph.state_inputs
        and name not in updates
        and name not in gradients
    }
    return dequantizing(graph, {name: form.decoder for name, form in forms.items() if form})


def _value(tape: Tape, tensor: Tensor) -> Lazy:
    require_dense(tensor)
    return tape.current(view_of(tensor) if isinstance(tensor, Handle) else tape.mirror(tensor))


class _Fetched:
    """The contents of another tape's handle, which are read only if the model's Python asks for them."""

    def __init__(self, handle: Tensor) -> None:
        self.handle = handle

    def read(self, *_: Any) -> Tensor:
        return tape_of(self.handle).contents([view_of(self.handle)])[0]
