"""`shardwise serve`."""

import contextlib
from typing import Annotated, Any

from typer import Option

import shardwise
from shardwise.base.errors import Error
from shardwise.distributed.launch import is_first
from shardwise.tools.cli import flags

PORT = 8000


@flags.sharing(flags.Running, flags.Arithmetic)
def serve(
    model: flags.Model,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = PORT,
    api_key: Annotated[
        str | None, Option(envvar="SHARDWISE_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The name by which clients ask for the model. By default MODEL.")
    ] = None,
    cache_tokens: flags.CacheTokens = None,
    max_queue: Annotated[int, Option(min=1, help="The most answers that are running or waiting.")] = 2048,
    devices: flags.Devices = "auto",
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    **shared: Any,
) -> None:
    """Serve a language model over the API of OpenAI."""
    try:
        from shardwise.tools.server import listening
        from shardwise.tools.server.exchange import Exchanges
        from shardwise.tools.server.service import Service
    except ModuleNotFoundError as error:
        raise Error(f"the server needs {error.name}; run `pip install 'shardwise[serve]'`") from error
    from shardwise.hf.inputs import open_tokenizer

    flags.check_text([name or model, api_key or ""], "the name or the API key")
    api_key, options = api_key and api_key.strip(), flags.options(shared) | flags.arithmetic(shared)
    with (
        listening.bound(host, port, api_key) if is_first() else contextlib.nullcontext() as listener,
        shardwise.from_pretrained(
            model, devices, dtype=dtype, revision=revision, quantize=quantize, **options
        ) as parallel,
    ):
        tokenizer = open_tokenizer(model, revision)
        service = Service(parallel.model, parallel._attached, tokenizer, cache_tokens, max_queue)
        listening.serve(Exchanges(service, name or model, tokenizer), listener, api_key)
