"""The loop of `transformers`, for what neither the paged engine nor the padded loop can do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.capture.modules import stand_in
from shardwise.control.batches import device_of, plain
from shardwise.control.inference import infer
from shardwise.control.models import Attached
from shardwise.serve.request import Request
from shardwise.serve.restrictions import Restrictions
from shardwise.serve.row_sampler import RowSampler, deliver
from shardwise.serve.steps import base_model

_OURS = ("repetition_penalty", "min_length", "min_new_tokens", "max_length", *Restrictions.model_fields)


def generate_by_transformers(model: Any, attached: Attached, *args: Any, **kwargs: Any) -> Any:
    """The loop runs in the caller, and the model on its devices."""

    def placeholder(tensor: Tensor) -> Tensor:
        """The loop makes its tensors where the weights say that they are."""
        return (
            torch.empty((), dtype=tensor.dtype, device=device_of((), attached.device)).expand(tensor.shape)
            if tensor.is_meta
            else tensor
        )

    twin: Any = stand_in(model, placeholder)
    for module in twin.modules():
        vars(module).pop("generate", None)  # a distributed model's, which would come back here
    own, base = base_model(twin), base_model(model)
    pairs = [(own, base), *([(own.get_encoder(), base.get_encoder())] * base.config.is_encoder_decoder)]
    for copy, module in pairs:
        call = module if attached.controller.owns else partial(_called, attached, model, module)
        torch_compat.set_module_call(copy, call)
    return twin.generate(*args, **kwargs)


def _called(attached: Attached, model: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return infer(attached, model, args, kwargs, at_once=True, function=function)()


def answer(model: Any, attached: Attached, request: Request) -> None:
    """Make all tokens of one request. Its own settings choose them, so those of `transformers` are switched off."""
    controller, config = attached.controller, model.generation_config

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        sampler, arrays = RowSampler.of({0: request}, (1, 1), logits.shape[1], controller.is_exact)
        given = plain(logits).cpu(), {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.device("cpu"):
            # Only the devices give the same bits everywhere.
            results = (
                _called(attached, model, sampler.choose, *given)
                if controller.is_exact
                else sampler.choose(*given)
            )
        request.under_way += 1
        deliver({0: request}, *results)
        return (torch.arange(logits.shape[1], device=logits.device) == request.tokens[-1]).log()[None]

    def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(request.finish_reason)], device=ids.device)

    ids = torch.tensor([request.source or request.tokens], device=device_of((), attached.device))
    settings: dict[str, Any] = {name: None for name in _OURS if getattr(config, name, None) is not None}
    settings |= {"decoder_start_token_id": request.tokens[0]} if request.source else {}
    generate_by_transformers(
        model,
        attached,
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[choose],
        stopping_criteria=[has_ended],
        max_new_tokens=request.most,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        eos_token_id=None,
        **settings,
    )
