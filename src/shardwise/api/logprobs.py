"""`sw.token_logprobs`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.api.distributed import attached_to
from shardwise.api.parallel import Parallel
from shardwise.api.trainer import Trainer
from shardwise.base.errors import Error
from shardwise.capture.modes import THREAD
from shardwise.capture.modules import plain_model
from shardwise.control.models import call_model
from shardwise.hf.logprobs import logprobs_of


def token_logprobs(
    model: nn.Module | Parallel | Trainer, input_ids: Tensor, attention_mask: Tensor | None = None
) -> Tensor:
    """Float32 log-probabilities of (rows, length - 1), in which entry `t` scores token `t + 1`.

    Padding may lie anywhere, and changes no position. Its entries are 0, and so is that of a row's first token.
    """
    _check(input_ids, attention_mask)
    module: Any = model.model if isinstance(model, (Parallel, Trainer)) else plain_model(model)
    if not _may_be_causal(module):
        raise Error(f"{type(module).__name__} is no causal language model; call it with `labels` instead")
    function, arguments = partial(logprobs_of, module), (input_ids.long(), attention_mask)
    if THREAD.scope is None and isinstance(model, (Parallel, Trainer)):
        return model._run_function(function, *arguments)
    if THREAD.scope is None and (attached := attached_to(module, whole=False)):
        return call_model(attached, module, "", arguments, {}, function)
    return function(*arguments)


def _may_be_causal(model: Any) -> bool:
    """Some decoders have `is_decoder` false, and others `is_causal`, so only both together show an encoder."""
    config = getattr(model, "config", None)
    flags = {vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)}
    is_encoder = flags == {False} and not getattr(config, "is_decoder", True)
    generates = not hasattr(model, "can_generate") or model.can_generate()
    return generates and not (is_encoder or getattr(config, "is_encoder_decoder", False))


def _check(ids: Any, mask: Any) -> None:
    if not (isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32) and ids.ndim == 2):
        raise Error("`input_ids` must be a tensor of token ids, with a row for each sequence")
    if not len(ids) or ids.shape[1] < 2:
        raise Error(f"`input_ids` has the shape {tuple(ids.shape)}; give at least one row of two tokens")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        raise Error(f"`attention_mask` must be a tensor of the shape of `input_ids`, {tuple(ids.shape)}")
