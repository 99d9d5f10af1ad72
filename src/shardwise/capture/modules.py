"""A module tree's tensors, and a stand-in for the tree to trace."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.base.users_code import is_users_code

_LIBRARIES = ("torch.", "transformers.", "peft.", "shardwise.")


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, without those of children."""
    for name, item in chain(torch_compat.own_parameters_and_buffers(module).items(), vars(module).items()):
        if isinstance(item, Tensor):
            yield name, item


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor of the model once, under the first of its names."""
    by_id: dict[int, tuple[str, Tensor]] = {}
    for path, module in model.named_modules():
        for name, tensor in own_tensors(module):
            by_id.setdefault(id(tensor), (f"{path}.{name}".lstrip("."), tensor))
    return dict(by_id.values())


def stand_in(model: nn.Module, convert: Callable[[Tensor], Tensor] | None = None) -> nn.Module:
    """A copy of the module tree, so that `forward` cannot change the user's model.

    With `convert`, its tensors are converted, and the containers that may hold them are copied too.
    """
    copies = {id(module): torch_compat.shallow_copy(module) for module in model.modules()}

    def copied(item: Any) -> Any:
        if isinstance(item, Tensor):
            return convert(item) if convert else item
        if isinstance(item, types.MethodType) and id(item.__self__) in copies:
            return types.MethodType(item.__func__, copies[id(item.__self__)])
        if type(item) is functools.partial:
            return functools.partial(copied(item.func), *copied(item.args), **copied(item.keywords))
        if type(item) in (list, tuple, set):
            return type(item)(map(copied, item))
        if isinstance(item, dict) and type(item).__module__ in ("builtins", "collections"):
            twin = item.copy()
            dict.update(twin, {key: copied(part) for key, part in item.items()})
            return twin
        return copies.get(id(item), item)

    for twin in copies.values():
        torch_compat.set_module_call(twin, None)
        attributes = vars(twin) if convert else torch_compat.children(twin)
        # Most attributes are empty registries of hooks, which are copies already.
        own = [name for name, item in attributes.items() if name not in torch_compat.REGISTRIES or item]
        attributes.update({name: copied(attributes[name]) for name in own})
    return copies[id(model)]


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])
        for module, is_training in modes:
            vars(module)["training"] = is_training


def has_only_library_code(model: nn.Module, hooks: Callable[[nn.Module], list[Any]]) -> bool:
    """Whether no module, no function of one, and none of these kinds of hook is the user's own."""
    code, modules = list[Any](torch_compat.global_forward_hooks()), list(model.modules())
    for module in modules:
        code += type(module), module.forward, vars(module).get("_loss_function"), *hooks(module)
    kinds = [kind for kind in set(map(type, modules)) if kind.__module__.startswith("transformers.models.")]
    layers = [module for module in modules if not hasattr(type(module), "from_pretrained")]
    owners = *layers, *kinds, *{sys.modules[kind.__module__] for kind in kinds}
    code += (nn.functional.scaled_dot_product_attention, *_attention_functions(modules)) if kinds else ()
    is_patched = any(_is_patch(item) for owner in owners for item in vars(owner).values())
    return not is_patched and all(is_library_code(item) for item in code if item is not None)


def _attention_functions(modules: Iterable[nn.Module]) -> list[Any]:
    """Those of `transformers`' registries that the modules' configs choose."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    names = {getattr(vars(module).get("config"), "_attn_implementation", None) for module in modules}
    return [
        table.get(name) for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) for name in names
    ]


def is_library_code(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith(_LIBRARIES) and not _is_patch(item)


def _is_patch(item: Any) -> bool:
    """Whether it is a function of the user's. `functools.wraps` gives one the module's name, but not its globals."""
    function = item.__func__ if type(item) is types.MethodType else item
    function = function.func if type(function) is functools.partial else function
    return (
        type(function) is types.FunctionType
        and not str(function.__globals__.get("__name__")).startswith(_LIBRARIES)
        and is_users_code(function.__code__.co_filename)
    )


def plain_model(model: Any) -> nn.Module:
    """The model without a `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        hint = "; for a checkpoint use `sw.from_pretrained`" if isinstance(model, (str, os.PathLike)) else ""
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}{hint}")
    model = torch_compat.without_compile_wrapper(model)
    for path, module in model.named_modules():
        where = path or "the model"
        if isinstance(module, torch.jit.ScriptModule):
            raise Error(f"{where} is a TorchScript module; use the Python module that it was made from")
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise Error(f"{where} is a lazy module without weights; call the model once first")
    return model


def base_model(model: Any) -> Any:
    """The model within a wrapper of `peft`, which passes all arguments on to it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
