"""Answers that follow a JSON schema, through `llguidance`."""

import functools
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np

from shardwise.base.errors import Error, describe
from shardwise.serve.request import Bits

# With free white space, a model may write it for ever.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: Sequence[int]) -> None:
        self.tokenizer, self.vocabulary, self.ends = tokenizer, vocabulary, ends

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        size = max(self.vocabulary, len(self.tokenizer))
        return llguidance.hf.from_tokenizer(self.tokenizer, size, list(self.ends) or None)

    def bytes_of(self, token: int) -> bytes | None:
        try:
            return self._tokens.decode_bytes([token])
        except ValueError:  # the library does not know this kind of tokenizer
            return None

    def of(self, schema: dict[str, Any], count: int) -> list["JsonGrammar"]:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_SPACING)
            matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        except ValueError as error:
            raise Error(f"cannot follow a JSON schema with this model ({describe(error)})") from error
        if matcher.is_error():
            raise Error(f"cannot follow this JSON schema: {matcher.get_error().splitlines()[0][:300]}")
        return [
            JsonGrammar(matcher.deep_copy(), self._tokens.vocab_size, self.vocabulary) for _ in range(count)
        ]


class JsonGrammar:
    def __init__(self, matcher: llguidance.LLMatcher, size: int, vocabulary: int) -> None:
        self.matcher, self.size, self.vocabulary = matcher, size, vocabulary

    @property
    def fault(self) -> str:
        return self.matcher.get_error().partition("\n")[0]

    def allowed(self) -> Bits:
        mask = llguidance.numpy.allocate_token_bitmask(1, self.size)
        llguidance.numpy.fill_next_token_bitmask(self.matcher, mask)
        return mask[0].view(np.uint8)[: -(-self.vocabulary // 8)]

    def advance(self, token: int) -> bool:
        return not self.matcher.consume_token(token) or self.matcher.is_stopped()
