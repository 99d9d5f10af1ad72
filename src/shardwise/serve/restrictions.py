"""The settings that favour, penalize or forbid single tokens. They mean what they do in `transformers` and OpenAI."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from shardwise.base.errors import Error

Token = Annotated[int, Field(ge=0)]
Tokens = Annotated[tuple[Token, ...], Field(min_length=1)]
Bias = Annotated[float, Field(le=1e30)]  # minus infinity forbids, and NaN fails the comparison
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0)]  # of the chances. From 1 on, it cuts nothing off

CUTOFFS = ("typical_p", "epsilon_cutoff", "eta_cutoff")  # which the devices work out, without the host
NOT_IN_TRANSFORMERS = ("frequency_penalty", "presence_penalty", "logit_bias")


class Restrictions(BaseModel, frozen=True):
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[Token, Bias] = {}
    sequence_bias: tuple[tuple[Tokens, Bias], ...] = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    no_repeat_ngram_size: Token = 0
    encoder_no_repeat_ngram_size: Token = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: Token | None = None
    forced_eos_token_id: tuple[Token, ...] = ()
    typical_p: Annotated[float, Field(gt=0)] = 1.0
    epsilon_cutoff: Share = 0.0
    eta_cutoff: Share = 0.0
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()

    @field_validator("sequence_bias", "forced_eos_token_id", "stop_strings", mode="before")
    @classmethod
    def _as_sequence(cls, given: Any) -> Any:
        return (
            list(given.items())
            if isinstance(given, dict)
            else [given]
            if isinstance(given, int | str)
            else given
        )

    @classmethod
    def of(cls, settings: Mapping[str, Any], vocabulary: int) -> "Restrictions":
        given = {name: settings.get(name) for name in cls.model_fields}
        given |= {
            name: value.tolist()
            for name, value in given.items()
            if value is not None and hasattr(value, "tolist")
        }
        try:
            rules = cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise Error(f"{fault['loc'][0]} is invalid at {fault['input']!r:.80}: {fault['msg']}") from None
        named = {
            "logit_bias": rules.logit_bias,
            "sequence_bias": [token for tokens, _ in rules.sequence_bias for token in tokens],
            "bad_words_ids": [token for tokens in rules.bad_words_ids for token in tokens],
            "forced_bos_token_id": [rules.forced_bos_token_id or 0],
            "forced_eos_token_id": rules.forced_eos_token_id,
        }
        for name, tokens in named.items():
            if (largest := max(tokens, default=0)) >= vocabulary:
                raise Error(
                    f"{name} has the token {largest}, and the model has only {vocabulary}; leave it out"
                )
        return rules

    @property
    def affect_scores(self) -> bool:
        fields, given = type(self).model_fields, self.model_fields_set - {"stop_strings", *CUTOFFS}
        return any(getattr(self, name) != fields[name].default for name in given)

    @property
    def cutoffs(self) -> tuple[float, ...]:
        """In the order of `CUTOFFS`, with 0 for one that is off."""
        return tuple(share * (share < 1) for share in (self.typical_p, self.epsilon_cutoff, self.eta_cutoff))

    @property
    def read_history(self) -> bool:
        """Whether they depend on which tokens have been made, beyond their count."""
        sequences = (*self.bad_words_ids, *(tokens for tokens, _ in self.sequence_bias))
        are_counted = self.frequency_penalty or self.presence_penalty
        return bool(are_counted or self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size) or any(
            len(tokens) > 1 for tokens in sequences
        )

    def biases(self, tokens: Sequence[int], counts: Counter[int]) -> list[tuple[int, float]]:
        """What to add to the scores of the token after these. `counts` are those of the new tokens."""
        found = [*self.logit_bias.items()]
        found += [
            (own[-1], bias) for own, bias in dict(self.sequence_bias).items() if _ends_with(tokens, own[:-1])
        ]
        if self.frequency_penalty or self.presence_penalty:
            found += [
                (token, -self.frequency_penalty * count - self.presence_penalty)
                for token, count in counts.items()
            ]
        return found

    def forced(self, length: int, is_last: bool) -> Sequence[int]:
        """The tokens among which the one after `length` others must be, or none if it is free."""
        if is_last and self.forced_eos_token_id:
            return self.forced_eos_token_id
        return [self.forced_bos_token_id] if length == 1 and self.forced_bos_token_id is not None else ()

    def banned(
        self, tokens: Sequence[int], prompt: Sequence[int], is_first: bool, ends: Iterable[int]
    ) -> Iterator[int]:
        yield from self.suppress_tokens
        yield from self.begin_suppress_tokens if is_first else ()
        words = (word for word in self.bad_words_ids if len(word) > 1 or word[0] not in ends)
        yield from (word[-1] for word in words if _ends_with(tokens, word[:-1]))
        for size, text in ((self.no_repeat_ngram_size, tokens), (self.encoder_no_repeat_ngram_size, prompt)):
            if 0 < size <= len(tokens) + 1:
                latest, starts = tokens[len(tokens) - size + 1 :], range(len(text) - size + 1)
                yield from (text[at + size - 1] for at in starts if text[at : at + size - 1] == latest)


def _ends_with(tokens: Sequence[int], ending: tuple[int, ...]) -> bool:
    return not ending or tuple(tokens[-len(ending) :]) == ending
