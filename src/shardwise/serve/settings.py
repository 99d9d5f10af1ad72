"""The arguments of `generate`, merged with the model's generation config."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from pydantic import BaseModel, Field, ValidationError

from shardwise.base.errors import Error, Unsupported
from shardwise.capture.modules import base_model
from shardwise.kernels.hashing import draw_seed

DEFAULT_NEW_TOKENS, DEFAULT_TOP_K = 20, 50
_HIGHEST = 2**62
# Features that are not supported, with the value that switches each off. Any other is off when it is falsy.
_OFF = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
}
# Settings that change how `transformers` works, or that only an unsupported feature reads.
_WITHOUT_EFFECT = {
    "use_cache",
    "cache_implementation",
    "max_cache_len",
    "compile_config",
    "disable_compile",
    "low_memory",
    "prefill_chunk_size",
    "renormalize_logits",
    "length_penalty",
    "early_stopping",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "target_lookbehind",
    "transformers_version",
    "_from_model_config",
}
_ALSO_KNOWN = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "inputs_embeds",
)


def _number(default: float | None, low: float, high: float = _HIGHEST) -> Any:
    """A field that is a whole number if `low` is one. Its description completes an error message."""
    limits = f"from {low:g}" + (f" to {high:g}" if high < _HIGHEST else "")
    return Field(default, ge=low, le=high, description=f"a {'whole ' * isinstance(low, int)}number {limits}")


class _Numbers(BaseModel, strict=True):
    """The numeric settings. Each default is the value that None stands for."""

    temperature: float = _number(1.0, 1e-30)
    top_k: int = _number(0, 0)
    top_p: float = _number(1.0, 0.0, 1)
    min_p: float = _number(0.0, 0.0, 1)
    repetition_penalty: float = _number(1.0, 1e-30)
    max_new_tokens: int | None = _number(None, 1)
    max_length: int | None = _number(None, 1)
    min_new_tokens: int | None = _number(None, 0)
    min_length: int = _number(0, 0)
    num_return_sequences: int = _number(1, 1)
    bos_token_id: int | None = _number(None, -1)
    pad_token_id: int | None = _number(None, -100)
    decoder_start_token_id: int | None = _number(None, 0)


_SUPPORTED = {"do_sample", "eos_token_id", *_Numbers.model_fields}
ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Settings:
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int
    num_return_sequences: int
    bos_token_id: int | None
    eos_token_id: tuple[int, ...]
    pad_token_id: int | None
    decoder_start_token_id: int | None
    seed: int

    def most_new_tokens(self, length: int, context: int | None) -> int:
        """How many tokens may follow a prompt of this length."""
        if context is not None and length >= context:
            raise _too_long(length, context)
        room = math.inf if context is None else context - length
        if self.max_new_tokens is None:
            if self.max_length is not None and self.max_length <= length:
                raise Error(
                    f"the prompt has {length} tokens and max_length is {self.max_length}; set max_new_tokens"
                )
            return int(min(room, DEFAULT_NEW_TOKENS if self.max_length is None else self.max_length - length))
        if self.max_new_tokens > room:
            raise Error(
                f"the prompt's {length} tokens and max_new_tokens={self.max_new_tokens} pass the model's context "
                f"of {context}; use at most max_new_tokens={room}"
            )
        return self.max_new_tokens

    def decoder_start(self, length: int, context: int | None) -> int:
        """The first token of a decoder whose encoder reads a prompt of this length."""
        start = self.bos_token_id if self.decoder_start_token_id is None else self.decoder_start_token_id
        if start is None:
            raise Error("the model's config has no decoder_start_token_id; pass one")
        if context and length > context:
            raise _too_long(length, context)
        return start

    def fewest_new_tokens(self, length: int) -> int:
        return max(0, self.min_length - length) if self.min_new_tokens is None else self.min_new_tokens


def _too_long(length: int, context: int) -> Error:
    return Error(f"the prompt has {length} tokens, and the model's context holds {context}; shorten it")


def read_settings(model: Any, arguments: Mapping[str, Any]) -> Settings:
    return checked_settings(merged_settings(model, arguments))


def merged_settings(model: Any, arguments: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """The arguments over the generation config. Beside those of `Settings`, only the settings in `also` may be on."""
    merged = with_defaults(model, arguments, also)
    for name in unsupported(merged, also):
        if name in arguments:
            raise Unsupported(f"`generate` does not support the argument {name!r}; leave it out")
        raise Unsupported(
            f"the generation config sets {name}={merged[name]!r}, which `generate` does not support; "
            f"pass {name}=None to switch it off"
        )
    return merged | {"seed": arguments.get("seed")}


def generation_config_of(model: Any) -> Any:
    """Among the wrappers of `peft`, only that of causal language models passes on a config that was set on it."""
    passes_on = any(kind.__name__ == "PeftModelForCausalLM" for kind in type(model).__mro__)
    return getattr(model if passes_on else base_model(model), "generation_config", None)


def with_defaults(model: Any, arguments: Mapping[str, Any], also: Collection[str]) -> dict[str, Any]:
    """The arguments but the seed, with the generation config's value for each setting that they lack."""
    given = {name: value for name, value in arguments.items() if name != "seed"}
    if isinstance(given.get("do_sample"), list | tuple):
        raise Error("`do_sample` takes one value; for a greedy prompt, put 0 in a list of temperatures")
    if not hasattr(given.get("generation_config") or model, "__dict__"):
        raise Error("`generation_config` must be a `GenerationConfig`; pass single settings as arguments")
    of_model = generation_config_of(model)
    configs = [config for config in (of_model, given.pop("generation_config", None)) if config is not None]
    known = {name for config in configs for name in vars(type(config)())} | {*_SUPPORTED, *_ALSO_KNOWN, *also}
    if unknown := sorted(name for name in given.keys() - known if given[name] is not None):
        raise Unsupported(f"`generate` does not support the argument {unknown[0]!r}; leave it out")
    merged = {
        name: value
        for config in configs
        for name, value in vars(config).items()
        if name in known and value is not None
    }
    return {"top_k": DEFAULT_TOP_K} | merged | given


def unsupported(settings: Mapping[str, Any], also: Collection[str]) -> list[str]:
    """The names of the settings that are on, and that only the loop of `transformers` follows."""
    return [
        name
        for name, value in settings.items()
        if not (name in _SUPPORTED or name in also or (name in _WITHOUT_EFFECT and value != "quantized"))
        and not _is_off(name, value)
    ]


def _is_off(name: str, value: Any) -> bool:
    if value is None or name.endswith("_token_id") or isinstance(value, torch.Tensor):
        return value is None
    return value == _OFF[name] if name in _OFF else not value


def plain_number(value: Any) -> Any:
    """Turn a number of torch or numpy into Python's."""
    value = value.squeeze().tolist() if isinstance(value, torch.Tensor) else value
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else value


def checked_settings(merged: Mapping[str, Any]) -> Settings:
    if isinstance(plain_number(merged.get("decoder_start_token_id")), list):
        raise Unsupported("`decoder_start_token_id` has a token for each row; give one for all")
    samples, ends, seed = bool(merged.get("do_sample")), merged.get("eos_token_id"), merged.get("seed")
    names = _Numbers.model_fields.keys() - (() if samples else ONLY_FOR_SAMPLING)
    given = {name: plain_number(merged[name]) for name in names if merged.get(name) is not None}
    if isinstance(given.get("temperature"), Real) and given["temperature"] == 0:
        raise Error("temperature=0 cannot be sampled from; pass do_sample=False for greedy decoding")
    ends = ends.tolist() if ends is not None and hasattr(ends, "tolist") else ends
    ends = () if ends is None else tuple(ends) if isinstance(ends, (list, tuple)) else (ends,)
    if not all(isinstance(token, Integral) and abs(int(token)) <= _HIGHEST for token in ends):
        raise Error(f"eos_token_id={merged['eos_token_id']!r} is invalid; give a token or a list of tokens")
    if seed is not None and not isinstance(seed, Integral):
        raise Error(f"seed={seed!r} is invalid; give a whole number")
    try:
        numbers = _Numbers(**given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise Error(
            f"{name}={given[name]!r} is invalid; give {_Numbers.model_fields[name].description}"
        ) from None
    if numbers.num_return_sequences > 1 and not samples:
        raise Error("num_return_sequences above 1 needs do_sample=True")
    if numbers.pad_token_id is None and ends:
        numbers.pad_token_id = int(ends[0])
    seed = (draw_seed() if samples else 0) if seed is None else int(seed) % 2**63
    return Settings(do_sample=samples, eos_token_id=tuple(map(int, ends)), seed=seed, **dict(numbers))
