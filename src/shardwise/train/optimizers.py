"""What a trainer must know of the user's optimizer: its groups by name, and how much state it will make."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, optim

from shardwise.base.errors import Error
from shardwise.compiler.compiler import OptimizerNeeds
from shardwise.distributed.fingerprints import digest

Group = dict[str, Any]  # a parameter group, with names in place of its parameters
# How many numbers of state an optimizer keeps for each element. Any other is taken to keep as many as Adam.
_STATE_SIZES: dict[type, Callable[[Group], int]] = {
    optim.SGD: lambda group: int(group["momentum"] != 0),
    optim.Adam: lambda group: 2 + group["amsgrad"],
    optim.RMSprop: lambda group: 1 + group["centered"] + (group["momentum"] > 0),
    **dict.fromkeys([optim.Adagrad, optim.ASGD], lambda group: 1),
    **dict.fromkeys([optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop], lambda group: 2),
    optim.Adafactor: lambda group: 0,
    optim.Muon: lambda group: 1,
}


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise Error(f"the optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Error(
            f"{name} needs a closure, and a step computes the loss once; use `sw.distribute` with a loop of your own"
        )


def named_groups(optimizer: optim.Optimizer, tensors: Mapping[str, Tensor]) -> list[Group]:
    """A copy of the groups as they are now."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    groups = []
    for group in optimizer.param_groups:
        if any(id(weight) not in names for weight in group["params"]):
            raise Error(
                "the optimizer has a parameter that the model lacks; make it from `model.parameters()`"
            )
        settings = {
            key: copy.deepcopy(item) for key, item in group.items() if key not in ("params", "param_names")
        }
        groups.append(
            {**settings, "params": list(dict.fromkeys(names[id(weight)] for weight in group["params"]))}
        )
    return groups


def step_facts(groups: Sequence[Group], clip_norm: float | None) -> dict[str, Any]:
    """What the ranks must agree on at each step."""

    def shown(key: str, item: Any) -> Any:
        if key == "params":
            return digest(item)
        text = repr(item.tolist() if isinstance(item, Tensor) else item)
        return re.sub(" at 0x[0-9a-f]+", "", text)

    return {"`clip_norm`": repr(clip_norm)} | {
        f"`{key}` of group {at}": shown(key, item)
        for at, group in enumerate(groups)
        for key, item in group.items()
    }


def trained_names(groups: Sequence[Group], tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    names = tuple(name for group in groups for name in group["params"] if tensors[name].requires_grad)
    if not names:
        raise Error("none of the optimizer's parameters requires a gradient; unfreeze some")
    return names


def needs_of(optimizer: optim.Optimizer, groups: Sequence[Group]) -> OptimizerNeeds:
    size = next(
        (_STATE_SIZES[kind] for kind in type(optimizer).__mro__ if kind in _STATE_SIZES), lambda group: 2
    )
    return OptimizerNeeds({name: size(group) for group in groups for name in group["params"]})


def own_entries(optimizer: optim.Optimizer) -> dict[str, Any]:
    """What an optimizer of the user's adds to the usual `state_dict`. Its constructor gives it any functions again."""
    entries = optimizer.state_dict().items()
    return {key: item for key, item in entries if key not in ("state", "param_groups") and not callable(item)}


def restore_entries(optimizer: optim.Optimizer, entries: Mapping[str, Any]) -> None:
    """The `state` is empty, or it would be cast. A wrapper goes on sharing it, and the groups, with what it wraps."""
    parts = [part for part in (optimizer, *vars(optimizer).values()) if isinstance(part, optim.Optimizer)]
    shared = [(part.state, part.param_groups) for part in parts]
    optimizer.load_state_dict({**optimizer.state_dict(), **entries})
    for part, (state, groups) in zip(parts, shared, strict=True):
        state.update(part.state)
        part.state, part.param_groups = state, groups


def own_attributes(optimizer: optim.Optimizer) -> dict[str, Any]:
    """The numbers that an optimizer of the user's keeps beside its groups and state, such as a count of steps."""
    items = vars(optimizer).items()
    return {
        key: item for key, item in items if not key.startswith("_") and isinstance(item, (int, float, str))
    }
