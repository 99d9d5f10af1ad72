"""The functions that users call."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.capture.modes import Autocast
from shardwise.capture.structure import flatten
from shardwise.capture.trace import capture
from shardwise.compiler import Compiler
from shardwise.errors import Error
from shardwise.garbage import collecting_rarely
from shardwise.hardware.parse import Devices
from shardwise.options import read_options
from shardwise.parallel import Parallel
from shardwise.placed import PlacedModel, start_engine
from shardwise.planner.plan import Plan


def parallelize(
    model: nn.Module,
    devices: Devices = "auto",
    *,
    strategy: str = "auto",
    numerics: str = "fast",
    memory: str | int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    compile: bool | str = "auto",
    inline: bool = False,
    **options: Any,
) -> Parallel:
    """Put `model` on `devices`. The result is called like the model, and the model is left as it was."""
    chosen = read_options(
        devices,
        True,
        strategy=strategy,
        numerics=numerics,
        memory=memory,
        plan=plan,
        compile=compile,
        inline=inline,
        **options,
    )
    return Parallel(PlacedModel(_plain(model), chosen, {}))


@collecting_rarely()
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    devices: Devices = "auto",
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    model_class: type | None = None,
    **options: Any,
) -> Parallel:
    """Put a Hugging Face checkpoint on `devices`, each of which reads only its own part of the weights."""
    chosen = read_options(devices, True, **options)
    engine = start_engine(chosen)  # workers start while `transformers` is imported
    try:
        from shardwise.pretrained.model import open_pretrained

        model, stored = open_pretrained(name_or_folder, dtype, revision, model_class)
        return Parallel(PlacedModel(model, chosen, stored, engine))
    except BaseException:
        engine.close()
        raise


def plan(
    model: nn.Module,
    example: Any,
    devices: Devices = "auto",
    *,
    train: bool = False,
    loss: Any = None,
    optimizer: Any = None,
    autocast: torch.dtype | None = None,
    **options: Any,
) -> Plan:
    """Plan one call without running it. The model may be on the meta device, and the devices need not exist.

    `example` is a dict of keyword arguments or a tuple of positional ones.
    """
    if train or loss is not None or optimizer is not None:
        raise Error("planning for training is not supported yet; leave out `train`, `loss` and `optimizer`")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise Error(f"autocast={autocast!r} is unknown; use torch.bfloat16 or torch.float16")
    model = _plain(model)
    compiler = Compiler(model, read_options(devices, False, **options))
    if isinstance(example, Mapping):
        arguments: Any = (), dict(example)
    else:
        arguments = tuple(example) if isinstance(example, (tuple, list)) else (example,), {}
    casting = Autocast(compiler.options.cluster.devices[0].place.type, autocast)
    captured = capture(model, *flatten(arguments, "the example"), autocast=casting)
    return compiler.compile(captured.graph, plan_only=True).plan


def _plain(model: Any) -> nn.Module:
    """The model without a `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        hint = "; for a checkpoint use `sw.from_pretrained`" if isinstance(model, (str, os.PathLike)) else ""
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}{hint}")
    model = model._modules.get("_orig_mod") or model
    for path, module in model.named_modules():
        where = path or "the model"
        if isinstance(module, torch.jit.ScriptModule):
            raise Error(f"{where} is a TorchScript module; use the Python module that it was made from")
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise Error(f"{where} is a lazy module without weights; call the model once first")
    return model
