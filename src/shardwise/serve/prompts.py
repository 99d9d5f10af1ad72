"""`generate_batch`: check prompts and settings, and make requests of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.modules import in_eval_mode
from shardwise.control.batches import plain
from shardwise.control.models import Attached
from shardwise.hf.lengths import context_length
from shardwise.kernels.hashing import draw_seed
from shardwise.serve.engine import open_engine, run_to_end
from shardwise.serve.request import Completion, Engine, Request
from shardwise.serve.restrictions import NOT_IN_TRANSFORMERS, Restrictions
from shardwise.serve.settings import (
    ONLY_FOR_SAMPLING,
    Settings,
    checked_settings,
    generation_config_of,
    merged_settings,
    plain_number,
    unsupported,
    with_defaults,
)
from shardwise.serve.steps import parameters_of
from shardwise.serve.text import TextStream
from shardwise.serve.transformers_loop import complete

PER_PROMPT = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed")
LONGEST_WITHOUT_CONTEXT = 2**20
_SEED_STEP = 0x9E3779B9  # large, so that neighbouring seeds give their prompts no common draws
# A request says how many answers it wants and how long they may be, and the engine how it computes them.
_NOT_IN_CONVERSATIONS = (
    *("num_beams", "num_beam_groups", "diversity_penalty", "num_return_sequences", "max_length", "max_time"),
    *("cache_implementation", "cache_config", "continuous_batching_config", "remove_invalid_values"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "use_mtp"),
)
# A generation config may ask for these, which only change the form of what `generate` returns.
_FORMS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


class Requests:
    """Makes the requests of one model. The `arguments` are defaults, over those of its generation config."""

    def __init__(self, model: Any, arguments: Mapping[str, Any], tokenizer: Any = None) -> None:
        require_language_head(model)
        self.tokenizer, self.has_encoder = tokenizer, model.config.is_encoder_decoder
        self.context, self.settings = (
            context_length(model.config),
            merged_settings(model, arguments, Restrictions.model_fields),
        )
        self.known = model.get_input_embeddings().weight.shape[0]
        self.vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", self.known)
        self.restrictions = Restrictions.of(self.settings, self.vocabulary)

    @classmethod
    def for_conversations(cls, model: Any, tokenizer: Any) -> "Requests":
        """Each answer is one sequence of its own length, and ends at the tokenizer's last token too."""
        config = generation_config_of(model)
        ends = getattr(config, "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        own = {
            "eos_token_id": [token for token in dict.fromkeys(ends) if token is not None],
            "top_k": getattr(config, "top_k", None) or 0,
        }
        own |= dict.fromkeys((*_FORMS, *_NOT_IN_CONVERSATIONS))
        also = Restrictions.model_fields
        if names := unsupported(with_defaults(model, own, also), also):
            raise Error(
                f"the generation config sets {', '.join(names)}, which conversations cannot follow; "
                "remove that from the checkpoint's generation_config.json"
            )
        return cls(model, own, tokenizer)

    def make(self, prompt: Any, own: Mapping[str, Any], first_row: int = 0) -> list[Request]:
        """One for each sequence to return. A temperature of 0 among its `own` settings is greedy."""
        merged, tokens = {**self.settings, **own}, _checked(prompt, self.known)
        is_greedy = own.get("temperature") == 0
        settings = checked_settings(merged | (dict.fromkeys(ONLY_FOR_SAMPLING) if is_greedy else {}))
        settings = replace(settings, do_sample=False) if is_greedy else settings
        is_usual = own.keys().isdisjoint(Restrictions.model_fields)
        rules = self.restrictions if is_usual else Restrictions.of(merged, self.vocabulary)
        length = 1 if self.has_encoder else len(tokens)
        most, count = settings.most_new_tokens(length, self.context), settings.num_return_sequences
        return [
            self.request(tokens, settings, rules, most, first_row * count + copy) for copy in range(count)
        ]

    def request(
        self, tokens: list[int], settings: Settings, rules: Restrictions, most: int, row: int
    ) -> Request:
        source = list[int]()
        if self.has_encoder:
            source, tokens = tokens, [settings.decoder_start(len(tokens), self.context)]
        request = Request(tokens, settings, rules, most, row)
        request.source = source
        if rules.stop_strings:
            if not hasattr(self.tokenizer, "decode"):
                raise Error("stop_strings need the model's tokenizer; pass `tokenizer`")
            request.text = TextStream.watching(self.tokenizer, tokens, rules.stop_strings)
        return request

    def longest(self, engine: Engine) -> int:
        """The most tokens of a request, with its prompt."""
        return int(min(engine.longest, self.context or LONGEST_WITHOUT_CONTEXT))


def _checked(prompt: Any, known: int) -> list[int]:
    tokens = _listed(prompt)
    are_whole = tokens and all(type(token) is int or isinstance(token, Integral) for token in tokens)
    if not (tokens and are_whole):
        raise Error("a prompt must be a list of token ids, with at least one; use the model's tokenizer")
    if not 0 <= min(tokens) <= max(tokens) < known:
        wrong = next(token for token in tokens if not 0 <= token < known)
        raise Error(f"the model has {known} tokens, so {wrong} is none of them; use its own tokenizer")
    return list(map(int, tokens))


def require_language_head(model: Any) -> None:
    if not hasattr(model, "config") or not getattr(model, "can_generate", bool)():
        raise Error(
            f"{type(model).__name__} cannot generate; use a `transformers` model with a language head"
        )


def _listed(given: Any) -> list[Any] | None:
    if isinstance(given, Tensor | np.ndarray):
        given = (plain(given) if isinstance(given, Tensor) else given).tolist()
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str | bytes) else None


def _refuse_inputs(model: Any, arguments: Mapping[str, Any]) -> None:
    """They would fit no single prompt, and the log-probabilities would leave them out."""
    inputs = {"inputs", "attention_mask", *parameters_of(model)} - {"use_cache"}
    if given := sorted(name for name in inputs - set(_FORMS) if arguments.get(name) is not None):
        raise Error(
            f"`generate_batch` takes no {given[0]!r}; give only each prompt's tokens without padding, or use `generate`"
        ) from None


def generate_batch(
    model: Any, attached: Attached, prompts: Any, arguments: dict[str, Any]
) -> list[Completion]:
    coordinator = attached.controller.coordinator
    attached.controller.await_ranks()
    if (prompts := _listed(prompts)) is None:
        raise Error("`prompts` must be a list that has a list of token ids for each prompt")
    tokenizer = arguments.pop("tokenizer", None)
    lists = {name: values for name in PER_PROMPT if (values := _listed(arguments.get(name))) is not None}
    for name, values in lists.items():
        if len(values) != len(prompts):
            raise Error(
                f"`{name}` has {len(values)} values for {len(prompts)} prompts; give one, or one for each"
            )
    common = dict.fromkeys(_FORMS) | {name: value for name, value in arguments.items() if name not in lists}
    owns = [
        {name: plain_number(values[at]) for name, values in lists.items() if values[at] is not None}
        for at in range(len(prompts))
    ]
    try:
        maker = Requests(model, common, tokenizer)
    except Unsupported:
        if attached.controller.is_exact or any(map(common.get, (*_FORMS, *NOT_IN_TRANSFORMERS))):
            raise
        _refuse_inputs(model, common)
        known = model.get_input_embeddings().weight.shape[0]
        common |= {"tokenizer": tokenizer} if tokenizer else {}
        # Each prompt seeds torch anew, so with one seed for all, equal prompts would get equal answers.
        if isinstance(seed := common.get("seed"), Integral):
            owns = [{"seed": (int(seed) + at * _SEED_STEP) % 2**64} | own for at, own in enumerate(owns)]
        with in_eval_mode(model):
            pairs = zip(prompts, owns, strict=True)
            return [
                found
                for prompt, own in pairs
                for found in complete(model, attached, _checked(prompt, known), common | own)
            ]
    seeds = lists.get("seed", [maker.settings["seed"]])
    if maker.settings.get("do_sample") and None in seeds:
        maker.settings["seed"] = coordinator.gather("draws a seed", draw_seed())[0]
    requests = list[Request]()
    for at, (prompt, own) in enumerate(zip(prompts, owns, strict=True)):
        try:
            requests += maker.make(prompt, own, 0 if "seed" in own else at)
        except Error as error:
            raise Error(f"prompt {at}: {error}") from None
    coordinator.agree(
        "generates",
        lambda: {
            "the prompts": hash(tuple(hash((*own.source, *own.tokens)) for own in requests)),
            "the settings": repr({(own.settings, repr(own.restrictions)): 0 for own in requests}),
        },
        "pass the same arguments on all",
    )
    if requests:
        with (
            in_eval_mode(model),
            open_engine(model, attached, [request.start + request.most for request in requests]) as engine,
        ):
            run_to_end(engine, requests)
    return [request.completion for request in requests]
