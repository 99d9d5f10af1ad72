"""A conversation in the terminal. The engine stays open, so each turn computes only its new tokens."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.api.parallel import Parallel
from shardwise.base.errors import Error
from shardwise.capture.interrupts import deferring_interrupts
from shardwise.hf.chats import ChatEncoder
from shardwise.serve.engine import open_engine, room_for_conversations, run_to_end
from shardwise.serve.prompts import Requests
from shardwise.serve.request import Engine, Request
from shardwise.serve.text import TextStream

HELP = (
    "Ctrl-C stops an answer, /reset starts again, and Ctrl-D or /exit ends. A line that ends with \\ goes on."
)
# A model's text must not steer the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - set(b"\t\n"))


def converse(
    parallel: Parallel,
    tokenizer: Any,
    system: str | None,
    settings: Mapping[str, Any],
    most: int | None,
    cache_tokens: int | None,
) -> None:
    requests, encoder = Requests.for_conversations(parallel.model, tokenizer), ChatEncoder(tokenizer)
    opening = [] if system is None else [{"role": "system", "content": system}]
    encoder.text([*opening, {"role": "user", "content": "Hello"}])
    requests.make([0], {**settings, "max_new_tokens": 1})
    room, turns = room_for_conversations(parallel._attached, requests.context, cache_tokens, 1), list(opening)
    with open_engine(parallel.model, parallel._attached, *room) as engine:
        longest = requests.longest(engine)
        for message in _messages():
            if message == "/reset":
                turns = list(opening)
                continue
            asked = [*turns, {"role": "user", "content": message}]
            try:
                if len(prompt := encoder.tokens(encoder.text(asked))) >= longest:
                    raise Error(
                        f"that makes {len(prompt)} tokens, and the context holds {longest}; use /reset"
                    )
            except Error as error:
                print(f"error: {error}", file=sys.stderr)
                continue
            (request,) = requests.make(
                prompt, {**settings, "max_new_tokens": min(most or longest, longest - len(prompt))}
            )
            turns = [
                *asked,
                {"role": "assistant", "content": _answer(engine, request, TextStream(tokenizer, ()))},
            ]


def _messages() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        print(HELP, file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` its editing keys)
    lines = list[str]()
    while True:
        try:
            line = input(("... " if lines else "> ") * is_terminal)
        except (EOFError, KeyboardInterrupt):
            return
        lines.append(line.encode(errors="replace").decode().removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines).strip(), []
            if message == "/exit":
                return
            if message:
                yield message


def _answer(engine: Engine, request: Request, text: TextStream) -> str:
    interrupts, times = list[bool](), list[float]()

    def show(_: Request) -> None:
        times.append(time.perf_counter())
        if request.tokens[-1] not in request.settings.eos_token_id:
            text.put(request.tokens[-1])
        if interrupts:
            request.cancel()
        print(text.take(bool(request.finish_reason)).translate(_CONTROLS), end="", flush=True)

    request.listener = show
    with deferring_interrupts(interrupts):
        run_to_end(engine, [request])
        interrupts.clear()
    rate = f", {(len(times) - 1) / (times[-1] - times[0]):.0f} a second" if len(times) > 1 else ""
    ending = {"length": "; cut short", "cancelled": "; stopped"}.get(request.finish_reason, "")
    print(flush=True)
    print(
        f"({request.start} tokens read, {request.reused} of them from the cache; {len(times)} made{rate}{ending})",
        file=sys.stderr,
    )
    return text.text
