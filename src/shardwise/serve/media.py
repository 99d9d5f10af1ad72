"""The tensors beside the tokens, such as images, that only the prompt's pass reads."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from shardwise.base.errors import Unsupported
from shardwise.capture.modules import base_model
from shardwise.serve.sampling import State
from shardwise.serve.steps import parameters_of

# A model that has its own version of one of these may carry more than its cache from step to step.
_STEPPING = ("generate", "_prepare_position_ids_for_generation", "_update_model_kwargs_for_generation")


def take_media(model: Any, arguments: dict[str, Any]) -> State:
    """Move the media out of `arguments`: the tensors that the model asks for in its first step only."""
    model = base_model(model)
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        raise Unsupported(
            f"{type(model).__name__} starts from `{model.main_input_name}`, and `generate` only from tokens; "
            "call the model for each step"
        )
    names = (parameters_of(model) - {"inputs_embeds"}).intersection(arguments)
    media = {name: arguments[name] for name in sorted(names) if isinstance(arguments[name], Tensor)}
    if not media or model.config.is_encoder_decoder:
        return {}
    ids = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    is_usual = all(getattr(type(model), name, None) is getattr(GenerationMixin, name) for name in _STEPPING)

    def is_given(name: str, *, is_first: bool) -> bool:
        given = model.prepare_inputs_for_generation(ids, is_first_iteration=is_first, use_cache=True, **media)
        return given.get(name) is not None

    for name in media:
        if not is_usual or not is_given(name, is_first=True) or is_given(name, is_first=False):
            raise Unsupported(
                f"`generate` does not support the argument {name!r} for {type(model).__name__}; "
                "leave it out, or call the model for each step"
            )
        del arguments[name]
    return {name: tensor.detach().cpu().contiguous() for name, tensor in media.items()}
