"""The functions that users call."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.api.parallel import Parallel
from shardwise.base.errors import Error
from shardwise.base.garbage import collecting_rarely
from shardwise.capture.adoption import adopt_stored
from shardwise.capture.autocast import Autocast, check_autocast
from shardwise.capture.interrupts import import_whole
from shardwise.capture.modules import named_tensors, plain_model
from shardwise.capture.structure import flatten
from shardwise.capture.trace import default_loss
from shardwise.cluster.parse import Devices
from shardwise.compiler.compile import capture
from shardwise.compiler.compiled_function import fuses
from shardwise.compiler.compiler import Compiler, OptimizerNeeds
from shardwise.compiler.options import Options, opening
from shardwise.control import placing
from shardwise.control.batches import whole_batch
from shardwise.control.controller import Controller
from shardwise.control.executors import early_executor
from shardwise.control.models import Attached, check_values
from shardwise.planner.plan import Plan
from shardwise.runtime.executor import Executor
from shardwise.train.optimizers import check_optimizer, named_groups, needs_of, trained_names

_REMEDY = "call `sw.parallelize` again"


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
    """Put `model` on `devices`. The result is called like the model, and the model itself stays eager."""
    options |= {"strategy": strategy, "numerics": numerics, "memory": memory, "plan": plan}
    with opening("parallelize", devices, True, options | {"compile": compile, "inline": inline}) as chosen:
        return open_parallel(plain_model(model), chosen)


def open_parallel(model: nn.Module, chosen: Options, executor: Executor | None = None) -> Parallel:
    check_values(list(model.named_parameters()))  # before any worker starts
    controller = Controller(model, chosen, executor, owns=False, remedy=_REMEDY)
    parallel = Parallel(Attached(controller, model), model)
    if executor is None:
        weakref.finalize(parallel, _close_if_unused, controller).atexit = False
    return parallel


def _close_if_unused(controller: Controller) -> None:
    """While a result still lies on the devices, they are left to the garbage collector."""
    if controller.is_open and controller.coordinator.size == 1 and not controller.living_handles():
        controller.close()


@collecting_rarely()
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    devices: Devices = "auto",
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    model_class: type | None = None,
    quantize: str | None = None,
    **options: Any,
) -> Parallel:
    """Put a Hugging Face checkpoint on `devices`, each of which reads only its own part of the weights."""
    with opening("from_pretrained", devices, True, options) as chosen, early_executor(chosen) as executor:
        import_whole("shardwise.hf.model")
        from shardwise.hf.model import open_pretrained

        model, stored = open_pretrained(name_or_folder, dtype, revision, model_class, quantize)
        controller = Controller(model, chosen, executor, owns=True, remedy=_REMEDY)
        attached, controller.may_train = Attached(controller, model), False
        with controller.working():
            adopt_stored(controller, stored, torch.device("meta"))
            attached.scan(model)
        placing.preload(controller)
        return Parallel(attached, model)


def plan(
    model: nn.Module | str | os.PathLike[str],
    example: Any,
    devices: Devices = "auto",
    *,
    train: bool = False,
    loss: Any = None,
    optimizer: Any = None,
    autocast: torch.dtype | None = None,
    master_weights: bool | None = None,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    quantize: str | None = None,
    **options: Any,
) -> Plan:
    """Plan one call without running it. The model may be on the meta device, and the devices need not exist.

    For a checkpoint's name or folder, no weight is read; `dtype`, `revision` and `quantize` are for that case.

    `example` is a dict of keyword arguments or a tuple of positional ones. With `train` it is the batch, and the
    plan is that of a step of `optimizer`: by default AdamW with float32 state, on all trainable parameters.
    """
    if not train and (loss is not None or optimizer is not None):
        raise Error("`loss` and `optimizer` are for a training step; pass `train=True`, or leave them out")
    check_autocast(autocast)
    if isinstance(model, (str, os.PathLike)):
        from shardwise.hf.model import open_for_plan

        model = open_for_plan(model, dtype, revision, quantize).train(train)
    elif (dtype, revision, quantize) != ("auto", None, None):
        raise Error(
            "`dtype`, `revision` and `quantize` are for a checkpoint; pass its name, or leave them out"
        )
    with opening("plan", devices, False, options) as chosen:
        example, model = whole_batch(example, chosen), plain_model(model)
        compiler = Compiler(model, chosen)
        casting = Autocast(chosen.cluster.torch_device.type, autocast).under(chosen.numerics)
        if train:
            trained, needs = _optimized(model, optimizer, master_weights is None)
            if master_weights:
                needs = needs.with_masters(named_tensors(model))
            batch = flatten(((example,), {}), "the batch")
            graph = capture(model, *batch, loss or default_loss, casting, chosen.numerics, trained)
            return compiler.compile_step(graph, needs, fused=fuses(graph, chosen), plan_only=True).plan
        if isinstance(example, Mapping):
            arguments: Any = (), dict(example)
        else:
            arguments = tuple(example) if isinstance(example, (tuple, list)) else (example,), {}
        graph = capture(model, *flatten(arguments, "the example"), autocast=casting, numerics=chosen.numerics)
        return compiler.compile(graph, fused=fuses(graph, chosen), plan_only=True).plan


def _optimized(
    model: nn.Module, optimizer: Any, has_float32_state: bool
) -> tuple[tuple[str, ...], OptimizerNeeds]:
    tensors = named_tensors(model)
    if optimizer is None:
        state = {
            name: 2 * max(1, 4 / weight.itemsize if has_float32_state else 1)
            for name, weight in model.named_parameters()
        }
        return trained_names([{"params": list(state)}], tensors), OptimizerNeeds(state)
    check_optimizer(optimizer)
    groups = named_groups(optimizer, tensors)
    return trained_names(groups, tensors), needs_of(optimizer, groups)
