"""Gather the state of a training run into a checkpoint, and resume a run from one."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise.base.errors import Error
from shardwise.base.torch_compat import tree_leaves, tree_map_only
from shardwise.capture.handle import Handle, view_of, wrap
from shardwise.capture.lazy import Lazy
from shardwise.capture.signature import dense_meta
from shardwise.control.buffer_store import Elsewhere
from shardwise.control.contents import computed, whole
from shardwise.distributed.coordinator import GroupCoordinator
from shardwise.train import checkpoint
from shardwise.train.checkpoint import Checkpoint
from shardwise.train.optimizers import named_groups, own_attributes, own_entries, restore_entries
from shardwise.train.precision import FIRST_SCALE, Precision
from shardwise.train.weights import Weights

Folder = str | os.PathLike[str]
_KERNEL_CHOICES = ("params", "fused", "foreach", "capturable")  # a checkpoint does not decide these
_EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` gives
# Of a run that no trainer drives.
BLANK = Checkpoint[Any](0, 0, 0, {}, {}, "", [], {}, Precision(False, True, FIRST_SCALE, 0), None)


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    usual, modules = nn.Module.get_extra_state, model.named_modules()
    return {
        f"{path}.{_EXTRA_STATE}".lstrip("."): part
        for path, part in modules
        if type(part).get_extra_state is not usual
    }


def save(weights: Weights, optimizer: optim.Optimizer | None, run: Checkpoint[Any], folder: Folder) -> None:
    """`run` has the counts, the precision and the `extra` of the checkpoint."""
    tensors, controller = weights.tensors(), weights.controller
    trained = [
        name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and tensor.requires_grad
    ]
    if optimizer is not None:
        groups = named_groups(optimizer, tensors)
        trained = [name for group in groups for name in group["params"] if tensors[name].requires_grad]
        states = {
            name: dict(state) for name, tensor in tensors.items() if (state := optimizer.state.get(tensor))
        }
        computed(controller, [leaf for leaf in tree_leaves(states) if isinstance(leaf, Handle)])
        run = replace(
            run,
            optimizer=type(optimizer).__name__,
            groups=groups,
            states=states,
            optimizer_attributes=own_attributes(optimizer),
            optimizer_entries=own_entries(optimizer),
        )
    stored, frozen = weights.for_checkpoint(trained)
    module_states = {
        key: module.get_extra_state() for key, module in _with_extra_state(weights.model).items()
    }
    generator = _generator_states(controller.coordinator)
    run = replace(run, weights=stored, frozen=frozen, module_states=module_states, generator=generator)
    checkpoint.save(run, folder, controller)


def _generator_states(coordinator: GroupCoordinator) -> Tensor | list[Tensor]:
    texts = coordinator.gather("saves its generator", torch.get_rng_state().numpy().tobytes().hex())
    states = [torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for text in texts]
    return states[0] if len(set(texts)) == 1 else states


def _restore_generator(saved: Tensor | list[Tensor] | None, coordinator: GroupCoordinator) -> None:
    """Ranks that were seeded apart go on drawing apart. Another count of them keeps the seeds that it has now."""
    if isinstance(saved, list):
        saved = saved[coordinator.rank] if len(saved) == coordinator.size else None
    if saved is not None:
        torch.set_rng_state(saved)


def load(weights: Weights, optimizer: optim.Optimizer | None, folder: Folder) -> Checkpoint[Elsewhere]:
    """Returns the checkpoint with its `extra` read. Nothing changes until every rank has found that it fits."""
    tensors, coordinator = weights.tensors(), weights.controller.coordinator
    saved = checkpoint.load(folder, coordinator)
    weights.check_fit(saved.weights, saved.frozen, folder)
    if optimizer is not None:
        _check_optimizer(optimizer, saved, tensors, folder)
    small = saved.groups, saved.extra, saved.module_states, saved.optimizer_entries, saved.generator
    groups, extra, module_states, entries, generator = tree_map_only(Elsewhere, whole, small)
    states = {name: _state_of(tensors[name], state) for name, state in saved.states.items() if optimizer}
    coordinator.gather("can load")
    weights.restore(saved.weights)
    for key, module in _with_extra_state(weights.model).items():
        if key in module_states:
            module.set_extra_state(module_states[key])
    if optimizer is not None:
        optimizer.state.clear()
        if entries:
            restore_entries(optimizer, entries)
        optimizer.state.update({tensors[name]: state for name, state in states.items()})
        vars(optimizer).update(
            {
                key: item
                for key, item in saved.optimizer_attributes.items()
                if key in own_attributes(optimizer)
            }
        )
        for group, settings in zip(optimizer.param_groups, groups, strict=True):
            group.update({key: item for key, item in settings.items() if key not in _KERNEL_CHOICES})
    _restore_generator(generator, coordinator)
    return replace(saved, extra=extra)


def _check_optimizer(
    optimizer: optim.Optimizer, saved: Checkpoint[Elsewhere], tensors: Mapping[str, Tensor], folder: Folder
) -> None:
    current, kind = named_groups(optimizer, tensors), type(optimizer).__name__
    if not saved.optimizer:
        raise Error(f"the checkpoint {folder} was saved without an optimizer; load it without one")
    if saved.optimizer != kind:
        raise Error(
            f"the checkpoint {folder} has the state of {saved.optimizer}, not of {kind}; use that optimizer"
        )
    if [set(group["params"]) for group in saved.groups] != [set(group["params"]) for group in current]:
        raise Error(
            f"the checkpoint {folder} has other parameter groups; make the optimizer as it was made then"
        )
    for name, state in saved.states.items():
        shapes = {leaf.value.shape for leaf in tree_leaves(state) if isinstance(leaf, Elsewhere)}
        is_element_wise = isinstance(optimizer, (optim.SGD, optim.Adam))
        if name not in tensors or (is_element_wise and not shapes <= {(), tuple(tensors[name].shape)}):
            raise Error(
                f"the optimizer's state for {name} has another shape than that weight; use a new optimizer"
            )


def _state_of(weight: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors with dimensions become handles, so that each device reads only its own part of them."""

    def tensor(contents: Elsewhere) -> Tensor:
        if not (contents.value.ndim and isinstance(weight, Handle)):
            return whole(contents).to(weight.device if contents.value.ndim else "cpu")
        tape, meta = view_of(weight).storage.tape, dense_meta(contents.value.shape, contents.value.dtype)
        return wrap(tape.new_view(Lazy(meta, None, host=contents.source), weight.device))

    with torch.inference_mode(False):
        return tree_map_only(Elsewhere, tensor, dict(state))
