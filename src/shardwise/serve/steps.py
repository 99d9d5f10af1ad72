"""The two functions that are captured: one reads the prompt, and one makes each further token.

Each returns the tokens, on request their log-probabilities and the logits, and the entries of the state that it sets.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.modules import base_model, is_library_code
from shardwise.serve.cache import (
    common_window,
    compressions,
    contents,
    empty_cache,
    filled_cache,
    fixed_cache,
    has_keys,
    is_recurrent,
    recurrences,
    shifting_cache,
)
from shardwise.serve.sampling import Sampler, State, unpacked

Step = tuple[tuple[Tensor, ...], State]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_LOOP = [name for name, item in vars(GenerationMixin).items() if inspect.isfunction(item)]
_OWN_INPUTS = {
    "git": "moves its mask by the tokens of an image",
    "kosmos-2.5": "counts its positions in its own way",
    "xlm": "reads a mask token after its prompt",
}
# Other kinds of `peft` may add tokens, keep a cache of their own, or look at other tokens and rows.
_ADAPTERS_OF_ONE_TOKEN = (
    *(
        "LORA",
        "ADALORA",
        "IA3",
        "LOHA",
        "LOKR",
        "OFT",
        "BOFT",
        "VERA",
        "VBLORA",
        "RANDLORA",
        "HRA",
        "FOURIERFT",
    ),
    *("MISS", "SHIRA", "ROAD", "LN_TUNING", "TRAINABLE_TOKENS"),
)
MEDIA = "media."  # starts the names of the prompt's tensors that go to the model as they are


@dataclass(frozen=True)
class Decoder:
    """`capacity` is the number of tokens that the cache holds. `is_padded` says whether the prompt has a mask.

    If it `is_steered`, the host gives each step the sampler's arrays as `numbers`. Otherwise the state keeps them.
    """

    sampler: Sampler
    capacity: int
    is_padded: bool
    is_steered: bool
    shows_logprobs: bool
    shows_logits: bool

    def prefill(self, model: Any, prompt: State, numbers: State) -> Step:
        """The prompt is filled up on the right to a standard width. `length` counts the tokens before that."""
        ids, mask, last = prompt["ids"], prompt["mask"], (prompt["length"] - 1).view(1)
        cache = empty_cache(model.config)
        media = {name.removeprefix(MEDIA): each for name, each in prompt.items() if name.startswith(MEDIA)}
        positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)
        # With constant positions and no mask, the compiler can prove that attention is plainly causal.
        given = positions if self.is_padded else torch.arange(ids.shape[1]).unsqueeze(0)
        logits = _logits(
            model,
            cache,
            {"position_ids": given, "logits_to_keep": last},
            input_ids=ids,
            attention_mask=mask if self.is_padded else None,
            **media,
        )
        logits = logits if logits.shape[1] == 1 else logits.index_select(1, last)
        is_later = torch.arange(self.capacity) > last
        state = {
            **self._widened(cache),
            "mask": pad(mask, (0, self.capacity - mask.shape[1])).masked_fill(is_later, 1),
            "position": positions.index_select(1, last) + 1,
            "cursor": prompt["length"],
        }
        return self._first(logits, prompt, state, numbers)

    def decode(self, model: Any, state: State, numbers: State) -> Step:
        cache = fixed_cache(state, "own", model.config, self.capacity)
        mask = _windowed(state["mask"], state["cursor"], model) if has_keys(model.config) else None
        optional = {"position_ids": state["position"], "logits_to_keep": 1}
        logits = _logits(model, cache, optional, input_ids=state["token"], attention_mask=mask)
        return self._next(logits, state, numbers, self._kept(cache) | {"position": state["position"] + 1})

    def grown(self, state: State, shapes: Mapping[str, Sequence[int]]) -> Step:
        """The state of a decoder with a smaller cache, filled up to the `shapes` that it has in this one."""
        return (), {name: self._filled(name, state[name], shape) for name, shape in shapes.items()}

    def _filled(self, name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return pad(tensor, _padding(tensor, shape, at_start=False), value=int(name == "mask"))

    def _kept(self, cache: Any) -> State:
        return contents(cache, "own") | recurrences(cache) | compressions(cache, self.capacity)

    def _widened(self, cache: Any) -> State:
        if not (kept := self._kept(cache)):
            raise Unsupported(
                "the model keeps no key-value cache, so `generate` does not support it; call the model"
            )
        cached = contents(cache, "own").items()
        return kept | {name: pad(each, (0, 0, 0, self.capacity - each.shape[2])) for name, each in cached}

    def _first(self, logits: Tensor, prompt: State, state: State, numbers: State) -> Step:
        state = state | unpacked(numbers, logits.shape[2])
        if self.shows_logits:
            state |= {"ends": prompt["ends"], "done": torch.zeros(len(logits), 1, dtype=torch.bool)}
        outputs, changes = self._chosen(logits[:, 0], state, {})
        return outputs, state | changes

    def _next(self, logits: Tensor, state: State, numbers: State, changes: State) -> Step:
        outputs, chosen = self._chosen(logits[:, 0], state, numbers)
        return outputs, changes | chosen | {"cursor": state["cursor"] + 1}

    def _chosen(self, logits: Tensor, state: State, numbers: State) -> Step:
        tokens, logprobs = self.sampler.choose(logits, numbers or state)
        token = tokens[:, :1]
        changes = {"token": token} | ({} if numbers else self.sampler.advance(state, token))
        outputs = (tokens, logprobs) if self.shows_logprobs else (tokens,)
        if not self.shows_logits:
            return outputs, changes
        # A receipt hashes the logits of finished rows too, so it matters what those rows go on with.
        done = state["done"] | (token == state["ends"]).any(1, keepdim=True)
        return (*outputs, logits.float()), changes | {"token": token.masked_fill(done, 0), "done": done}


class ShiftingDecoder(Decoder):
    """For a model that takes the last key to be the latest token's. It sees a prompt that is padded on the left."""

    def prefill(self, model: Any, prompt: State, numbers: State) -> Step:
        outputs, state = super().prefill(model, prompt, numbers)
        origins = torch.arange(self.capacity) - self.capacity + prompt["length"]
        shifted = {
            name: each.index_select(2, origins.clamp(min=0))
            for name, each in state.items()
            if name.startswith("own")
        }
        mask = state["mask"].index_select(1, origins.clamp(min=0)) * (origins >= 0)
        return outputs, state | shifted | {"mask": mask}

    def decode(self, model: Any, state: State, numbers: State) -> Step:
        cache = shifting_cache(state, "own", model.config, self.capacity)
        mask = pad(state["mask"][:, 1:], (0, 1), value=1)
        shown = _windowed(mask, self.capacity - 1, model)
        optional = {"position_ids": state["position"], "logits_to_keep": 1}
        logits = _logits(model, cache, optional, input_ids=state["token"], attention_mask=shown)
        return self._next(
            logits, state, numbers, self._kept(cache) | {"position": state["position"] + 1, "mask": mask}
        )

    def _filled(self, name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return pad(tensor, _padding(tensor, shape, at_start=name.startswith(("own", "mask"))))


class EncoderDecoder(Decoder):
    """The prompt goes to the encoder, and the decoder starts from the token `start`."""

    def prefill(self, model: Any, prompt: State, numbers: State) -> Step:
        ids, mask, start = prompt["ids"], prompt["mask"], prompt["start"]
        cache = EncoderDecoderCache(empty_cache(model.config), empty_cache(model.config))
        encoded = model.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)
        logits = _logits(
            model, cache, {}, encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=start
        )
        state = {
            **self._widened(cache.self_attention_cache),
            **contents(cache.cross_attention_cache, "cross"),
            "encoded": encoded.last_hidden_state,
            "mask": mask,
            "cursor": torch.ones((), dtype=torch.int64),
        }
        return self._first(logits, prompt, state, numbers)

    def decode(self, model: Any, state: State, numbers: State) -> Step:
        own = fixed_cache(state, "own", model.config, self.capacity)
        logits = _logits(
            model,
            EncoderDecoderCache(own, filled_cache(state, "cross", model.config)),
            {},
            encoder_outputs=BaseModelOutput(last_hidden_state=state["encoded"]),
            attention_mask=state["mask"],
            decoder_input_ids=state["token"],
            decoder_attention_mask=torch.ones(state["mask"].shape[0], self.capacity, dtype=torch.int64),
        )
        return self._next(logits, state, numbers, self._kept(own))


def decoder_kind(model: Any) -> type[Decoder]:
    recurs, taken = is_recurrent(model.config), parameters_of(model)
    require_usual_loop(model)
    if not cache_name(model):
        raise Unsupported(
            f"{type(model).__name__} takes no key-value cache, so `generate` does not support it"
        )
    rope = repr(getattr(model.config.get_text_config(), "rope_parameters", None))
    if "dynamic" in rope or "longrope" in rope:
        raise Unsupported(
            "the model's rotary scaling depends on the position, which `generate` does not support"
        )
    if _sees_later_tokens(model):
        raise Unsupported(
            f"{type(model).__name__} attends to later tokens, so it would see a padded batch's filling"
        )
    if recurs and not has_keys(model.config):
        return Decoder
    if model._can_compile_fullgraph:  # how `transformers` says that a model works with a cache of fixed size
        return EncoderDecoder if model.config.is_encoder_decoder else Decoder
    if "position_ids" in taken and not model.config.is_encoder_decoder:
        return ShiftingDecoder
    raise Unsupported(f"{type(model).__name__} needs a cache that grows, so `generate` does not support it")


def require_usual_loop(model: Any) -> None:
    """Our engines make the model's inputs themselves, as `GenerationMixin` would."""
    base = base_model(model)
    if base.config.model_type in _OWN_INPUTS:
        raise Unsupported(f"{type(base).__name__} {_OWN_INPUTS[base.config.model_type]} when it generates")
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type not in _ADAPTERS_OF_ONE_TOKEN or getattr(config, "alora_invocation_tokens", None):
            raise Unsupported(f"its adapter ({type(config).__name__}) may depend on more than one token")
    if not is_library_code(getattr(type(model), "generate", GenerationMixin)):
        raise Unsupported(f"{type(model).__name__} has its own `generate`")
    flags = {vars(module).get("is_causal") for module in base.modules()} - {None}
    if flags == {False} and base.config._attn_implementation == "sdpa" and not base.config.is_encoder_decoder:
        raise Unsupported("none of its layers is causal")
    if not all(is_library_code(kind.update) for kind in (DynamicCache, DynamicLayer)):
        raise Unsupported("the cache of `transformers` is patched")
    for name in _LOOP:
        # A distributed model's `generate` leads here, also through a wrapper of the user's.
        if not is_library_code(getattr(type(base) if name == "generate" else base, name, GenerationMixin)):
            raise Unsupported(f"{type(base).__name__} has its own `{name}`")


def _sees_later_tokens(model: Any) -> bool:
    """A few causal models say that they are no decoder. Their attention, or their fixed cache, tells them apart."""
    config = model.config.get_text_config(decoder=True)
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        return True
    flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    is_causal = any(flags) if flags else model._can_compile_fullgraph
    return not (is_causal or model.config.is_encoder_decoder or getattr(model.config, "is_decoder", True))


def parameters_of(model: Any) -> set[str]:
    return set(inspect.signature(base_model(model).forward).parameters)


def vocabulary_of(model: Any) -> int:
    """At least the width of the logits."""
    head, config = base_model(model).get_output_embeddings(), model.config.get_text_config(decoder=True)
    return max(getattr(config, "vocab_size", 0), head.weight.shape[0] if hasattr(head, "weight") else 0)


def cache_name(model: Any) -> str:
    """The argument that takes the cache, or an empty string."""
    taken = parameters_of(model)
    return next((name for name in _CACHE_NAMES if name in taken), "")


def _windowed(mask: Tensor, latest: Tensor | int, model: Any) -> Tensor:
    """Some models leave it to the cache to forget what lies outside their window."""
    window = common_window(model.config)
    if window is None or window >= mask.shape[1]:
        return mask
    return mask.masked_fill(torch.arange(mask.shape[1]) <= latest - window, 0)


def _padding(tensor: Tensor, shape: Sequence[int], *, at_start: bool) -> list[int]:
    """What `pad` takes to give the tensor that shape."""
    extras = [wanted - size for size, wanted in zip(tensor.shape, shape, strict=True)]
    return [width for extra in reversed(extras) for width in ((extra, 0) if at_start else (0, extra))]


def _logits(model: Any, cache: Any, optional: dict[str, Any], **arguments: Any) -> Tensor:
    """Call the model, with those of the `optional` arguments that it takes."""
    taken = parameters_of(model)
    arguments |= {key: value for key, value in optional.items() if key in taken and value is not None}
    output = model(**arguments, **{cache_name(model): cache}, use_cache=True, return_dict=True)
    if not hasattr(output, "logits"):
        raise Error("the model returns no logits; `generate` needs one with a language modelling head")
    return output.logits
