"""`shardwise chat`."""

from typing import Annotated, Any

from typer import Option

import shardwise
from shardwise.base.errors import Error
from shardwise.distributed.launch import launch
from shardwise.tools.cli import flags


@flags.sharing(flags.Sampling, flags.Running, flags.Arithmetic)
def chat(
    model: flags.Model,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="For each answer. By default what the context has room for.")
    ] = None,
    cache_tokens: flags.CacheTokens = None,
    devices: flags.Devices = "auto",
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    **shared: Any,
) -> None:
    """Talk with a language model in the terminal."""
    from shardwise.hf.inputs import open_tokenizer
    from shardwise.tools.conversation import converse

    if launch():
        raise Error("a conversation needs one terminal; on several hosts use `shardwise serve`")
    flags.check_text([system or ""], "the system message")
    options = flags.options(shared) | flags.arithmetic(shared)
    with shardwise.from_pretrained(
        model, devices, dtype=dtype, revision=revision, quantize=quantize, **options
    ) as parallel:
        tokenizer = open_tokenizer(model, revision)
        converse(parallel, tokenizer, system, flags.sampling(shared), max_new_tokens, cache_tokens)
