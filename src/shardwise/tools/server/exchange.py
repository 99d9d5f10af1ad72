"""One client's request, from its body to its last token. All but `prepare` runs on the event loop."""

import asyncio
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from shardwise.hf.chats import ChatEncoder
from shardwise.tools.server.answers import Answer, Json, Speller
from shardwise.tools.server.metrics import Metrics
from shardwise.tools.server.protocol import Body, ChatBody, CompletionBody, Refusal
from shardwise.tools.server.service import Job, Order, Service

LONGEST_TOKEN = 64  # characters on average. A text that must have too many tokens is not tokenized
# With many clients the streams are served less often, each time with several tokens, which leaves Python to the engine.
SECONDS_FOR_A_STREAM = 0.0005


class Exchange:
    def __init__(self, name: str, body: Body, job: Job, answers: Sequence[Answer]) -> None:
        self.body, self.job, self.answers, self.began = body, job, answers, time.perf_counter()
        self.has_news, self.has_begun, self.is_over = asyncio.Event(), False, False
        self.watcher: asyncio.Task[None] | None = None
        is_chat = isinstance(body, ChatBody)
        self.head = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + uuid.uuid4().hex,
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    @property
    def usage(self) -> Json:
        firsts = self.job.requests[:: self.job.order.copies]
        given, made = (
            sum(len(own.source or own.prompt) for own in firsts),
            sum(own.read for own in self.answers),
        )
        counts = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(own.reused for own in firsts)}}

    async def _news(self) -> None:
        await self.has_news.wait()
        self.has_news.clear()
        if self.job.failure:
            raise self.job.failure

    async def whole(self) -> Json:
        while not self.is_over:
            await self._news()
        if self.job.failure:
            raise self.job.failure
        return self.head | {"choices": [answer.part() for answer in self.answers], "usage": self.usage}

    async def chunks(self) -> AsyncIterator[list[Json]]:
        while not all(answer.is_sent for answer in self.answers):
            await self._news()
            if parts := [part for answer in self.answers if (part := answer.part())]:
                yield [self.head | {"choices": [part]} for part in parts]
        if self.body.stream_options.include_usage:
            yield [self.head | {"choices": [], "usage": self.usage}]


class Exchanges:
    """Those that are under way. They go on whether or not their clients read, and end when a client leaves."""

    def __init__(self, service: Service, name: str, tokenizer: Any) -> None:
        self.service, self.name, self.tokenizer = service, name, tokenizer
        self.encoder, self.speller, self.metrics = (
            ChatEncoder(tokenizer),
            Speller(tokenizer, service.grammars.bytes_of),
            Metrics(lambda: service.load),
        )
        self._open = dict[Exchange, None]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_due, self._next_time = False, 0.0
        service.on_progress = self._wake

    def prepare(self, body: Body) -> Exchange:
        schema, opening, most = body.json_schema, "", body.max_tokens
        if isinstance(body, ChatBody):
            forced, most = body.forced_call(), body.max_completion_tokens or most
            schema = schema if forced is None else forced
            is_parsed = body.tools and body.tool_choice == "auto" and schema is None
            if is_parsed and not getattr(self.tokenizer, "response_template", None):
                message = "the model's tokenizer cannot parse tool calls; name the tool in `tool_choice`, or `required`"
                raise Refusal(400, message, param="tools")
            turns = [turn.model_dump(exclude_none=True) for turn in body.messages]
            self._check_size("".join(parts := self.encoder.text(turns, **body.variables())))
            opening = self.encoder.opening(turns, **body.variables()) if is_parsed else ""
            prompts, alternatives = [self.encoder.tokens(parts)], body.top_logprobs * body.logprobs
        else:
            assert isinstance(body, CompletionBody)
            self.service.check_room(len(body.prompt) * body.n)
            prompts, alternatives = list(map(self._tokens, body.prompt)), body.logprobs or 0
        seeds = [secrets.randbits(62) if body.seed is None else body.seed for _ in prompts]
        job = self.service.job_for(
            Order(prompts, seeds, body.n, most, body.settings(), alternatives, schema, body.salt)
        )
        answers = [
            Answer(at, request, body, self.speller, opening) for at, request in enumerate(job.requests)
        ]
        return Exchange(self.name, body, job, answers)

    def _tokens(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        self._check_size(prompt)
        start = self.tokenizer.bos_token_id
        return self.tokenizer.encode(prompt) or ([] if start is None else [start])

    def _check_size(self, text: str) -> None:
        if len(text) > LONGEST_TOKEN * self.service.longest:
            message = (
                f"the prompt has {len(text)} characters, and the context holds {self.service.longest} tokens"
            )
            raise Refusal(400, f"{message}; shorten it", "context_length_exceeded")

    def begin(self, exchange: Exchange, receive: Callable[[], Awaitable[Any]]) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._end(exchange, Refusal(499, "the client has left"))

        self._loop = asyncio.get_running_loop()
        self.service.submit(exchange.job)
        self._open[exchange], exchange.watcher = None, asyncio.create_task(watch())

    def _wake(self) -> None:
        """In the engine's thread."""
        if self._loop and self._open and not (self._is_due or self._loop.is_closed()):
            self._is_due = True
            self._loop.call_soon_threadsafe(self._loop.call_at, self._next_time, self._advance)

    def _advance(self) -> None:
        assert self._loop
        self._is_due, self._next_time = (
            False,
            self._loop.time() + min(0.1, SECONDS_FOR_A_STREAM * len(self._open)),
        )
        for exchange in list(self._open):
            try:
                self._advance_one(exchange)
            except Refusal as refusal:
                self._end(exchange, refusal)
            except Exception as error:
                self._end(exchange, Refusal(500, f"cannot decode the answer ({type(error).__name__})"))

    def _advance_one(self, exchange: Exchange) -> None:
        if exchange.job.failure:
            raise exchange.job.failure
        for answer in exchange.answers:
            if not answer.finish_reason and (
                answer.request.finish_reason or answer.read < len(answer.request.logprobs)
            ):
                answer.advance()
                if answer.finish_reason:
                    self.service.cancel(exchange.job, answer.index)
                if exchange.body.stream:
                    exchange.has_news.set()
                if not exchange.has_begun:
                    exchange.has_begun = True
                    self.metrics.first_token.observe(time.perf_counter() - exchange.began)
        if all(answer.finish_reason for answer in exchange.answers):
            self.metrics.duration.observe(time.perf_counter() - exchange.began)
            self._end(exchange)

    def _end(self, exchange: Exchange, failure: Refusal | None = None) -> None:
        if self._open.pop(exchange, True) is None:
            exchange.is_over, exchange.job.failure, usage = True, failure, exchange.usage
            self.service.forget(exchange.job)
            exchange.has_news.set()
            if exchange.watcher:
                exchange.watcher.cancel()
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            for kind, count in (
                ("prompt", usage["prompt_tokens"]),
                ("cached", cached),
                ("answer", usage["completion_tokens"]),
            ):
                self.metrics.tokens.labels(kind).inc(count)
