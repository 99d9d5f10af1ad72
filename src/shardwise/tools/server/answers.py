"""Turn the tokens of a request into the choices that OpenAI's API gives, whole or in parts."""

import functools
import json
import math
import uuid
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from shardwise.serve.request import Request
from shardwise.serve.text import TextStream
from shardwise.tools.server.protocol import Body, ChatBody, CompletionBody, Refusal

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Speller:
    """A token's text. Some tokenizers drop a first token's space, so it is decoded behind another."""

    def __init__(self, tokenizer: Any, bytes_of: Callable[[int], bytes | None] = lambda _: None) -> None:
        self.bytes_of = bytes_of  # of a token that holds part of a character
        self.tokenizer, self.before = tokenizer, tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.of = functools.cache(self._of)

    def _of(self, token: int) -> str:
        old, new = (
            self.tokenizer.decode(own, clean_up_tokenization_spaces=False)
            for own in (self.before, [*self.before, token])
        )
        return new[len(old) :]


class Answer:
    """`part` gives what is new since its last call, or None. An answer that may call tools comes in one part."""

    def __init__(self, index: int, request: Request, body: Body, speller: Speller, opening: str = "") -> None:
        self.index, self.request, self.body, self.speller, self.opening = (
            index,
            request,
            body,
            speller,
            opening,
        )
        is_chat = isinstance(body, ChatBody)
        self.may_call = isinstance(body, ChatBody) and bool(body.tools) and body.tool_choice != "none"
        before = () if is_chat or request.source else request.prompt
        self.is_parsed = self.may_call and not request.grammar
        self.text = TextStream(speller.tokenizer, before, body.stop, self.is_parsed)
        self.read = self._sent = self._offset = 0  # tokens, tokens, and characters
        self.finish_reason: str | None = None
        self.is_sent, self._starts = (
            False,
            list[int](),
        )  # where each token's text starts. An end token has none

    def advance(self) -> None:
        """The engine's thread goes on meanwhile, so the reason is read before the tokens."""
        request, reason = self.request, self.request.finish_reason
        count = len(request.likeliest if request.alternatives else request.logprobs)
        while self.read < count and not self.text.has_stopped:
            token, self.read = request.tokens[request.start + self.read], self.read + 1
            if token not in request.settings.eos_token_id or self.is_parsed:
                self._starts.append(len(self.text.text))
                self.text.put(token)
        if fault := reason and getattr(request.grammar, "fault", ""):
            raise Refusal(400, f"cannot follow the JSON schema: {fault}", param="response_format")
        self.finish_reason = "stop" if self.text.has_stopped else reason

    def part(self) -> Json | None:
        if self.is_sent or (not self.finish_reason and (self.may_call or self._sent == self.read)):
            return None
        text, self.is_sent = self.text.take(bool(self.finish_reason)), bool(self.finish_reason)
        if not (text or self.is_sent):
            return None
        shown = bisect_left(self._starts, len(self.text.text)) if self.text.has_stopped else len(self._starts)
        tokens, self._sent, body = range(self._sent, shown), self.read, self.body
        choice: Json = {"index": self.index, "finish_reason": self.finish_reason}
        if isinstance(body, CompletionBody):
            return choice | {"text": text, "logprobs": None if body.logprobs is None else self._lists(tokens)}
        assert isinstance(body, ChatBody)
        message = self._with_calls(text, body) if self.may_call else {"content": text}
        if message.get("tool_calls") and self.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if not (body.stream and tokens.start):
            message["role"] = "assistant"
        logprobs = {"content": list(map(self._entry, tokens))} if body.logprobs else None
        return choice | {"delta" if body.stream else "message": message, "logprobs": logprobs}

    def _with_calls(self, text: str, body: ChatBody) -> Json:
        """What cannot be parsed, such as a call that was cut short, is plain content."""
        parsed: Json
        try:
            if body.tool_choice != "auto":
                parsed = {"tool_calls": [{"function": json.loads(text)}]}
            elif self.is_parsed:
                parsed = self.speller.tokenizer.parse_response(
                    text, prefix=self.opening, tools=body.variables()["tools"]
                )
            else:
                parsed = {"content": text}
            calls = [
                _tool_call(at, call["function"]) for at, call in enumerate(parsed.get("tool_calls") or ())
            ]
        except Exception:
            tokens = self.request.tokens[self.request.start :][: self.read]
            return {"content": self.speller.tokenizer.decode(tokens, skip_special_tokens=True)}
        others = {
            "tool_calls": calls if body.parallel_tool_calls else calls[:1],
            "reasoning_content": parsed.get("reasoning_content") or parsed.get("thinking"),
        }
        return {"content": parsed.get("content") or (None if calls else "")} | {
            name: value for name, value in others.items() if value
        }

    def _scored(self, token: int, logprob: float) -> Json:
        text = self.speller.of(token)
        spelled = self.speller.bytes_of(token) if "\ufffd" in text else text.encode()
        return {
            "token": text,
            "logprob": logprob if math.isfinite(logprob) else LEAST_LOGPROB,
            "bytes": None if spelled is None else list(spelled),
        }

    def _entry(self, at: int) -> Json:
        request = self.request
        likeliest = [self._scored(*pair) for pair in (request.likeliest[at] if request.alternatives else ())]
        return self._scored(request.tokens[request.start + at], request.logprobs[at]) | {
            "top_logprobs": likeliest
        }

    def _lists(self, tokens: range) -> Json:
        entries, offsets = list(map(self._entry, tokens)), []
        for entry in entries:
            offsets.append(self._offset)
            spelled = entry["token"].encode() if entry["bytes"] is None else entry["bytes"]
            self._offset += sum(byte >> 6 != 0b10 for byte in spelled)  # those that begin a character
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {own["token"]: own["logprob"] for own in [*entry["top_logprobs"], entry]} for entry in entries
            ],
            "text_offset": offsets,
        }


def _tool_call(index: int, function: Json) -> Json:
    arguments = function.get("arguments", function.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # Mistral's templates take only ids of nine letters and digits.
    return {
        "index": index,
        "id": uuid.uuid4().hex[:9],
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }
