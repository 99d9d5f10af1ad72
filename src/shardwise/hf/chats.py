"""A conversation as tokens. Only the template can write its special tokens, and a message that names one gets text."""

import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwise.base.errors import Error, describe


class ChatEncoder:
    """An assistant's earlier turn may hold the template's plain markers, such as that around its reasoning."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, template = tokenizer, str(tokenizer.chat_template)
        added = {token: own for token, own in tokenizer.added_tokens_decoder.items() if own.content.strip()}
        special = {token: own.content for token, own in added.items() if own.special}
        markers = special | {token: own.content for token, own in added.items() if own.content in template}
        self._special, self._markers = _any_of(special.values()), _any_of(markers.values())
        self._tokens, self._unknown = markers.keys() - {tokenizer.unk_token_id}, tokenizer.unk_token

    def text(self, messages: Sequence[Mapping[str, Any]], asks: bool = True, **variables: Any) -> list[str]:
        """The prompt, cut within each special token that a message names, so that no part holds the whole."""
        if not self.tokenizer.chat_template:
            raise Error("the model has no chat template; use a chat model, or complete plain text")
        cut = secrets.token_hex(16)

        def escaped(item: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(item, str):
                return pattern.sub(lambda match: match[0] + cut, item)
            if isinstance(item, Mapping):
                return {escaped(name, pattern): escaped(part, pattern) for name, part in item.items()}
            return [escaped(part, pattern) for part in item] if isinstance(item, list) else item

        turns = [
            escaped(turn, self._special if turn["role"] == "assistant" else self._markers)
            for turn in messages
        ]
        try:
            return self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=asks, tokenize=False, **escaped(variables, self._markers)
            ).split(cut)
        except Exception as error:
            raise Error(f"the chat template refuses these messages ({describe(error)})") from error

    def opening(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """What the template writes of the answer itself."""
        whole, before = ("".join(self.text(messages, asks, **variables)) for asks in (True, False))
        return whole[len(os.path.commonprefix([whole, before])) :]  # noqa: RUF071  (they are no paths)

    def tokens(self, parts: Sequence[str]) -> list[int]:
        found = [
            token
            for own in self.tokenizer(list(parts), add_special_tokens=False)["input_ids"]
            for token in own
        ]
        matches = (match for part in parts for match in self._markers.finditer(part))
        if sum(token in self._tokens for token in found) > sum(
            match[1] != self._unknown for match in matches
        ):
            raise Error("a message spells one of the model's special tokens in other letters; reword it")
        return found


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """It matches the first character of each of the tokens, also where they overlap. Group 1 is the token."""
    alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
    return re.compile(f"(?=({alternatives})).", re.DOTALL)
