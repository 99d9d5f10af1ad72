"""Let the user add to a model whose weights are still in its checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.errors import Error
from shardwise.runtime.stored import Stored


class _KeepingContents(TorchFunctionMode):
    """An adapter is moved to its layer's device, and on the meta device would lose its first values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.to and result.is_meta and not args[0].is_meta:
            return args[0].to(result.dtype)
        return result


def prepared(
    model: nn.Module, stored: Mapping[Tensor, Stored], prepare: Callable[[Any], Any] | None
) -> tuple[nn.Module, dict[Tensor, Stored]]:
    """What `prepare` makes of the model, and where each of its parameters without contents is stored."""
    if prepare is None:
        return model, dict(stored)
    versions = {tensor: tensor._version for tensor in stored}
    with _KeepingContents():
        result = prepare(model)
    model = model if result is None else result
    if not isinstance(model, nn.Module):
        raise Error(f"`prepare` must return the model or None, not a {type(model).__name__}")
    found = dict(stored)
    for name, tensor in model.named_parameters():
        if tensor in versions and tensor._version != versions[tensor]:
            raise Error(
                f"`prepare` writes to {name}, whose values lie in the checkpoint; assign a new parameter"
            )
        # `peft` trains a copy of each module that is to be saved with the adapter.
        path, is_copy, rest = name.partition(".modules_to_save.")
        original = f"{path}.original_module.{rest.partition('.')[2]}"
        if is_copy and tensor.is_meta and model.get_parameter(original) in stored:
            found[tensor] = stored[model.get_parameter(original)]
    return model, found
