"""The loop of `transformers`, for what neither the paged engine nor the padded one can do."""

import math
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture.modules import base_model, is_library_code, stand_in
from shardwise.control.batches import device_of, plain
from shardwise.control.inference import infer
from shardwise.control.models import Attached
from shardwise.kernels.hashing import draw_seed
from shardwise.serve.request import Completion, Engine, Load, Request
from shardwise.serve.restrictions import Restrictions
from shardwise.serve.sampling import Sampler, deliver
from shardwise.serve.settings import generation_config_of
from shardwise.serve.text import TextStream

_OURS = ("repetition_penalty", "min_length", "min_new_tokens", "max_length", *Restrictions.model_fields)


def has_own_generate(module: Any) -> bool:
    """Whether the user, or a checkpoint's code, has set one on this very object."""
    return not is_library_code(vars(module).get("generate", torch.nn.Module))


def _on_devices(model: Any, attached: Attached, keeps_own: bool = False) -> Any:
    """A stand-in whose loop runs in the caller, and whose calls run on the devices."""

    def placeholder(tensor: Tensor) -> Tensor:
        """The loop makes its tensors where the weights say that they are."""
        return (
            torch.empty((), dtype=tensor.dtype, device=device_of((), attached.device)).expand(tensor.shape)
            if tensor.is_meta
            else tensor
        )

    twin: Any = stand_in(model, placeholder)
    for copy, module in zip(twin.modules(), model.modules(), strict=True):
        if not (keeps_own and has_own_generate(module)):
            vars(copy).pop("generate", None)  # a distributed model's, which would come back here
        torch_compat.share_pre_hooks(copy, module)  # by which `peft` gives its layers a call's adapters
    own, base = base_model(twin), base_model(model)
    pairs = [(own, base), *([(own.get_encoder(), base.get_encoder())] * base.config.is_encoder_decoder)]
    for copy, module in pairs:
        call = module if attached.controller.owns else partial(_called, attached, model, module)
        torch_compat.set_module_call(copy, call)
    return twin


def _called(attached: Attached, model: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return infer(attached, model, args, kwargs, at_once=True, function=function)()


def generate_as_asked(
    model: Any, attached: Attached, arguments: Mapping[str, Any], keeps_own: bool = False
) -> Any:
    """With the settings and the random numbers of `transformers`. A `seed` seeds those, and all ranks draw alike."""
    coordinator, given = attached.controller.coordinator, dict(arguments)
    if (seed := given.pop("seed", None)) is None and coordinator.size > 1:
        seed = coordinator.gather("draws a seed", draw_seed())[0]
    with torch.random.fork_rng(
        [attached.device] * (attached.device.type == "cuda"), enabled=seed is not None
    ):
        try:
            if seed is not None:
                torch.manual_seed(seed)
            return _on_devices(model, attached, keeps_own).generate(**given)
        except (ValueError, TypeError) as error:
            raise Error(f"`generate` cannot follow these arguments: {error}") from error


def complete(
    model: Any, attached: Attached, prompt: list[int], arguments: Mapping[str, Any]
) -> list[Completion]:
    """For settings such as beam search. The tokens are scored by one more pass."""
    ids, has_encoder = (
        torch.tensor([prompt], device=device_of((), attached.device)),
        model.config.is_encoder_decoder,
    )
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "return_dict_in_generate": False}
    greedy = {"do_sample": False, "temperature": None} if arguments.get("temperature") == 0 else {}
    start, found = 1 if has_encoder else len(prompt), []
    for row in plain(generate_as_asked(model, attached, {**arguments, **given, **greedy})):
        count = _count_to_end(model, arguments, row[:start].tolist(), row[start:].tolist())
        new = row[start:][:count].tolist()
        read = row[None, : start + len(new) - 1]
        inputs = {"input_ids": ids, "decoder_input_ids": read} if has_encoder else {"input_ids": read}
        # With a cache, FSMT would let each token see the later ones.
        output = infer(attached, model, (), {**inputs, "use_cache": False}, at_once=True)()
        logits = plain(output.logits)[0, -len(new) :].float().cpu()
        logprobs = logits.log_softmax(1)[range(len(new)), new].tolist()
        found.append(Completion(new, logprobs, "stop" if count else "length"))
    return found


def _count_to_end(model: Any, arguments: Mapping[str, Any], before: list[int], new: list[int]) -> int | None:
    """The new tokens up to an end token or a stop string, after which a row has only filling. None without either."""

    def setting(name: str) -> Any:
        own = getattr(arguments.get("generation_config"), name, None)
        return arguments.get(name, getattr(generation_config_of(model), name) if own is None else own)

    ends, stops = setting("eos_token_id"), setting("stop_strings")
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    stops = [stops] if isinstance(stops, str) else stops
    text = TextStream.watching(arguments["tokenizer"], before, stops) if stops else None
    for count, token in enumerate(new, 1):
        if text:
            text.put(token)
        if token in ends or (text and text.has_stopped):
            return count
    return None


class SerialEngine(Engine):
    """It answers one request after the other, for a model that only this loop can run."""

    longest = math.inf

    def __init__(self, model: Any, attached: Attached) -> None:
        self.model, self.attached, self.waiting, self.running = model, attached, deque[Request](), 0

    @property
    def load(self) -> Load:
        return Load(self.running, len(self.waiting))

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> None:
        if self.waiting and not (request := self.waiting.popleft()).finish_reason:
            self.running = 1
            try:
                _answer(self.model, self.attached, request)
            finally:
                self.running = 0


def _answer(model: Any, attached: Attached, request: Request) -> None:
    """Make all tokens of one request. Its own settings choose them, so those of `transformers` are switched off."""
    controller, config = attached.controller, generation_config_of(model)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        sampler, arrays = Sampler.of({0: request}, 1, logits.shape[1], controller.is_exact)
        given = plain(logits).cpu(), {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.device("cpu"):
            # Only the devices give the same bits everywhere.
            results = (
                _called(attached, model, sampler.choose, *given)
                if controller.is_rewritten
                else sampler.choose(*given)
            )
        deliver({0: request}, *(result.tolist() for result in results))
        return (torch.arange(logits.shape[1], device=logits.device) == request.tokens[-1]).log()[None]

    def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([bool(request.finish_reason)], device=ids.device)

    ids = torch.tensor([request.source or request.tokens], device=device_of((), attached.device))
    settings: dict[str, Any] = {name: None for name in _OURS if getattr(config, name, None) is not None}
    settings |= {"decoder_start_token_id": request.tokens[0]} if request.source else {}
    _on_devices(model, attached).generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[choose],
        stopping_criteria=[has_ended],
        max_new_tokens=request.most,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        eos_token_id=None,
        return_dict_in_generate=False,
        **settings,
    )
