"""`shardwise generate`."""

import json
import sys
import time
from typing import Annotated, Any

from typer import Option

import shardwise
from shardwise.base.errors import Error
from shardwise.distributed.launch import is_first
from shardwise.tools.cli import flags

DEFAULT_NEW_TOKENS = 128


class _Watcher:
    """A streamer that notes when each token arrives, and passes it on."""

    def __init__(self, printer: Any) -> None:
        self.printer = printer
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        if self.printer:
            self.printer.put(tokens)

    def end(self) -> None:
        if self.printer and len(self.times) > 1:
            self.printer.end()


@flags.sharing(flags.Sampling, flags.Running, flags.Arithmetic)
def generate(
    model: flags.Model,
    prompt: Annotated[
        list[str] | None, Option(help="The text to answer; repeat it for a batch. By default standard input.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template. By default if there is one.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(help=f"By default {DEFAULT_NEW_TOKENS}, or what the context has room for.")
    ] = None,
    devices: flags.Devices = "auto",
    receipt: flags.Receipt = None,
    dtype: flags.Dtype = "auto",
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Answer a prompt with a language model."""
    started = time.perf_counter()
    settings = flags.sampling(shared)
    flags.check_receipt(receipt, quantize)
    if receipt is not None and is_first():
        from shardwise.tools.receipts.format import check_target

        check_target(receipt)
    options = flags.options(shared) | flags.arithmetic(shared, receipt)
    with shardwise.from_pretrained(
        model, devices, dtype=dtype, revision=revision, quantize=quantize, **options
    ) as parallel:
        from transformers import TextStreamer

        from shardwise.hf.inputs import encode, open_tokenizer
        from shardwise.hf.lengths import context_length

        coordinator = parallel._controller.coordinator
        tokenizer = open_tokenizer(model, revision)
        prompts = prompt or [coordinator.first("reads the prompt", _piped_prompt)]
        flags.check_text([*prompts, system or ""], "a prompt")
        chat = bool(tokenizer.chat_template) if chat is None else chat
        if system is not None and not chat:
            raise Error("--system needs a chat template; leave it out")
        inputs = encode(tokenizer, prompts, system, chat)
        length = 1 if parallel.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        if max_new_tokens is None:
            room = (context_length(parallel.config) or sys.maxsize) - length
            max_new_tokens = max(1, min(DEFAULT_NEW_TOKENS, room))
        streams = len(prompts) == 1 and not as_json
        watcher = _Watcher(streams and TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
        settings["max_new_tokens"] = max_new_tokens
        if receipt is None:
            tokens = parallel.generate(**inputs, **settings, streamer=watcher)
        else:
            from shardwise.tools.receipts.generation import recorded

            origin = {"model": flags.located(model), "revision": revision, "dtype": dtype}
            tokens, made = recorded(parallel, shared["digits"], origin, inputs, settings, watcher)
            made.save(receipt)

    ends = parallel.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    rows = [_up_to_end(row, ends) for row in tokens[:, length:].tolist()]
    texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
    # The steps before the fourth token compile, warm up and record the program that decodes.
    steady = watcher.times[3:]
    rate = sum(len(row[3:]) for row in rows) / (steady[-1] - steady[0]) if len(steady) > 1 else None
    first = watcher.times[1] - started
    if as_json:
        summary = {"texts": texts, "tokens": rows, "tokens_per_second": rate, "seconds_to_first_token": first}
        print(json.dumps({**summary, "plan": parallel.plan.to_dict()}))
        return
    if not streams:
        print(*texts, sep="\n\n", flush=True)
    speed = f", then {rate:.1f} tokens/s" if rate else ""
    print(
        f"\n{parallel.plan}\n{sum(map(len, rows))} tokens: the first after {first:.1f} s{speed}",
        file=sys.stderr,
    )


def _piped_prompt() -> str:
    text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if not text:
        raise Error("there is no prompt; pass --prompt, or pipe text in")
    return text.removesuffix("\n")


def _up_to_end(row: list[int], ends: list[int | None]) -> list[int]:
    return row[: next((index + 1 for index, token in enumerate(row) if token in ends), len(row))]
