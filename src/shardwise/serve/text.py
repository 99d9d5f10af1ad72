"""Turn tokens into text as they come."""

from collections.abc import Sequence
from typing import Any

CONTEXT = 4  # earlier tokens, on which the spelling of a token may depend


class TextStream:
    """`text` ends before the first stop string. What might begin one, and half a character, is held back."""

    def __init__(
        self, tokenizer: Any, before: Sequence[int], stops: Sequence[str] = (), shows_special: bool = False
    ) -> None:
        self.tokenizer, self.stops, self.shows_special = tokenizer, stops, shows_special
        self.text, self.has_stopped = "", False
        self._tokens = list(before[-CONTEXT:])
        while self._tokens and self._spelled(self._tokens).startswith("\ufffd"):
            del self._tokens[0]  # half a character would spoil all bytes after it
        self._read, self._taken = len(self._tokens), 0
        self._is_cut = False  # whether the tokens that were read end within a character

    @classmethod
    def watching(cls, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> "TextStream":
        """For the `stop_strings` of `transformers`, which may name special tokens and begin in the prompt."""
        stream = cls(tokenizer, prompt, stops, shows_special=True)
        stream.text = stream._spelled(prompt[-max(map(len, stops)) :])
        return stream

    def put(self, token: int) -> None:
        self._tokens.append(token)
        self._decode(is_final=False)

    def take(self, is_final: bool = False) -> str:
        """The text since the last call."""
        if is_final:
            self._decode(is_final)
        end = len(self.text) - (0 if is_final or self.has_stopped else self._held_back())
        start, self._taken = self._taken, max(end, self._taken)
        return self.text[start : self._taken]

    def _spelled(self, tokens: Sequence[int]) -> str:
        skips = not self.shows_special
        return self.tokenizer.decode(tokens, skip_special_tokens=skips, clean_up_tokenization_spaces=False)

    def _decode(self, is_final: bool) -> None:
        old, new = self._spelled(self._tokens[: self._read]), self._spelled(self._tokens)
        is_cut = new.endswith("\ufffd") and not is_final
        stops = any(stop in self.text[-len(stop) :] + new[len(old) : -1] for stop in self.stops)
        if self.has_stopped or (is_cut and not stops and len(self._tokens) - self._read < 2 * CONTEXT):
            return
        searched = len(self.text)
        # A cut character is spelled as one U+FFFD. It is left out now, and read again when it is whole.
        self.text += new[len(old) - self._is_cut : len(new) - is_cut]
        self._is_cut = is_cut
        if len(new) > len(old):
            del self._tokens[: self._read]
        self._read = len(self._tokens)
        starts = [self.text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.stops]
        if starts := [start for start in starts if start >= 0]:
            self.text, self.has_stopped = self.text[: min(starts)], True

    def _held_back(self) -> int:
        unseen = len(self.text) - self._taken
        sizes = (
            size
            for stop in self.stops
            for size in range(1, min(len(stop) - 1, unseen) + 1)
            if self.text.endswith(stop[:size])
        )
        return max(sizes, default=0)
