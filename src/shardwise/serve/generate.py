"""`generate`: make a request of each row, run them on an engine, and put their tokens together.

Settings that no engine has, such as beam search, take the loop of `transformers` as they are.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from shardwise.base import torch_compat
from shardwise.base.errors import DeviceLost, Error, Unsupported
from shardwise.capture.modules import base_model, has_only_library_code
from shardwise.capture.signature import CPU
from shardwise.control import placing
from shardwise.control.batches import device_of, plain, whole_batch
from shardwise.control.models import Attached
from shardwise.distributed.coordinator import Disagreement
from shardwise.serve.engine import check_invariant_decoding, open_engine, run_to_end
from shardwise.serve.media import take_media
from shardwise.serve.padded import PaddedBatch
from shardwise.serve.prompts import Requests, require_language_head
from shardwise.serve.request import Request
from shardwise.serve.restrictions import NOT_IN_TRANSFORMERS
from shardwise.serve.settings import Settings, checked_settings
from shardwise.serve.transformers_loop import generate_as_asked, has_own_generate


def generate(
    model: Any, attached: Attached, inputs: Tensor | None, arguments: dict[str, Any], is_inner: bool = False
) -> Tensor:
    """If it `is_inner`, the call has come through the model's `generate`, and so through any that the user has set."""
    streamer, controller = arguments.pop("streamer", None), attached.controller
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise Error(
            "`streamer` needs the methods `put` and `end`; use one such as `transformers.TextStreamer`"
        )
    with controller.lock, _ending(streamer), contextlib.ExitStack() as stack:
        is_bound = _needs_our_sampler(arguments) or controller.is_rewritten or hasattr(streamer, "put_logits")
        run, is_own = None, not is_inner and any(map(has_own_generate, (model, base_model(model))))
        with contextlib.nullcontext() if is_bound else contextlib.suppress(Unsupported):
            run = (
                None
                if is_own
                else _prepared(model, attached, inputs, arguments, streamer, stack, True, is_bound)
            )
        if run:
            return run()
        if not controller.is_generating:
            with controller.working():
                placing.free_pages(controller)
        with controller.generating():
            return _by_transformers(model, attached, inputs, arguments, streamer, is_own)


def generate_if_ours(model: Any, attached: Attached, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None where a distributed model is to take its own `generate`."""
    is_usual = getattr(type(base_model(model)), "generate", None) is GenerationMixin.generate
    is_bound = _needs_our_sampler(kwargs)
    if len(args) > 1 or not is_usual or not (is_bound or has_only_library_code(model, lambda _: [])):
        return None
    check_invariant_decoding(model, attached)
    arguments = dict(kwargs)
    inputs = args[0] if args else arguments.pop("inputs", None)
    with attached.controller.lock, contextlib.ExitStack() as stack:
        attached.controller.finish()
        if is_bound:
            return generate(model, attached, inputs, arguments, is_inner=True)
        streamer = arguments.pop("streamer", None)
        try:
            run = _prepared(model, attached, inputs, arguments, streamer, stack, False, False)
        except (DeviceLost, Disagreement):
            raise
        except Error:
            return None
        with _ending(streamer):
            return run()


def _needs_our_sampler(arguments: Mapping[str, Any]) -> bool:
    """The loop of `transformers` draws its own numbers, and lacks OpenAI's settings."""
    return any(arguments.get(name) is not None for name in ("seed", *NOT_IN_TRANSFORMERS))


@contextlib.contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    try:
        yield
    finally:
        if streamer is not None:  # also after an error, or a thread that reads the stream would wait forever
            streamer.end()


def _prepared(
    model: Any,
    attached: Attached,
    inputs: Tensor | None,
    arguments: dict[str, Any],
    streamer: Any,
    stack: contextlib.ExitStack,
    may_step: bool,
    is_bound: bool,
) -> Callable[[], Tensor]:
    """Open an engine on the `stack`. The returned function makes the tokens.

    Only a call that `is_bound` to our sampler takes the serial engine. `may_step` is for a padded batch.
    """
    controller, arguments = attached.controller, dict(arguments)
    controller.await_ranks()
    require_language_head(model)
    if controller.is_generating:
        raise Unsupported("`generate` was called from a streamer on the same devices; call it afterwards")
    if inputs is not None and arguments.get("input_ids") is not None:
        raise Error("`generate` got the prompt twice; pass either `inputs` or `input_ids`")
    ids, mask, tokenizer = (
        arguments.pop(name, None) for name in ("input_ids", "attention_mask", "tokenizer")
    )
    given, media = (ids if inputs is None else inputs, mask), take_media(model, arguments)
    (ids, mask), media = (
        whole_batch(torch_compat.tree_map_only(Tensor, plain, part), controller.options)
        for part in (given, media)
    )
    maker = Requests(model, arguments, tokenizer)
    is_uncached = maker.settings.get("use_cache") is False and not is_bound
    if is_uncached and not has_only_library_code(model, torch_compat.forward_hooks):
        raise Unsupported("without a cache, the user's code sees all tokens at each step")
    settings = _agreed(attached, checked_settings(maker.settings), arguments)
    if media and settings.num_return_sequences > 1:
        raise Unsupported(
            f"num_return_sequences cannot repeat `{min(media)}`; repeat the prompt in the batch"
        )
    device = ids.device if isinstance(ids, Tensor) else device_of((), attached.device)
    ids, mask = _read_prompt(ids, mask, settings)
    requests = _requests(maker, ids, mask, settings)
    count, on_logits = requests[0].most, getattr(streamer, "put_logits", None)
    may_end = bool(settings.eos_token_id or maker.restrictions.stop_strings)
    batch = PaddedBatch(requests, ids, mask, count, may_end, media, False, on_logits, may_step, device)
    lengths = [request.start + count for request in requests]
    engine = stack.enter_context(open_engine(model, attached, lengths, None, batch, may_be_serial=is_bound))
    start = ids.new_tensor([request.prompt for request in requests]) if maker.has_encoder else ids

    def run() -> Tensor:
        columns = _Columns(requests, settings.pad_token_id or 0, streamer)
        if streamer is not None:
            streamer.put(start)
        run_to_end(engine, requests)
        return torch.cat([start, columns.whole()], 1).to(device)

    return run


def _agreed(attached: Attached, settings: Settings, arguments: Mapping[str, Any]) -> Settings:
    """The settings with rank 0's seed, once it is clear that all ranks have them."""
    coordinator = attached.controller.coordinator
    if arguments.get("seed") is None:
        settings = replace(settings, seed=coordinator.gather("draws a seed", settings.seed)[0])
    coordinator.agree(
        "generates",
        lambda: {f"`{name}`": repr(value) for name, value in asdict(settings).items()},
        "pass the same arguments on all",
    )
    return settings


def _read_prompt(ids: Any, mask: Any, settings: Settings) -> tuple[Tensor, Tensor]:
    if ids is None and settings.bos_token_id is not None:
        ids = torch.tensor([[settings.bos_token_id]], device=CPU)
    if (
        not isinstance(ids, Tensor)
        or ids.ndim != 2
        or ids.is_floating_point()
        or ids.is_meta
        or not ids.numel()
    ):
        raise Error(
            "`input_ids` must be a tensor of token numbers, shaped (rows, length), with at least one token"
        )
    ids = ids.to(CPU, torch.int64)
    if mask is None:
        is_padding = settings.pad_token_id is not None and settings.pad_token_id not in settings.eos_token_id
        mask = ids != settings.pad_token_id if is_padding else torch.ones_like(ids)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise Error(f"`attention_mask` must be a tensor of the shape of `input_ids`, {tuple(ids.shape)}")
    copies = settings.num_return_sequences
    return ids.repeat_interleave(copies, 0), (mask != 0).to(CPU, torch.int64).repeat_interleave(copies, 0)


def _requests(maker: Requests, ids: Tensor, mask: Tensor, settings: Settings) -> list[Request]:
    """As in `transformers`, the settings that count a prompt's tokens count its padding too."""
    length, rules = 1 if maker.has_encoder else ids.shape[1], maker.restrictions
    if maker.has_encoder:
        settings.decoder_start(ids.shape[1], maker.context)
    most = settings.most_new_tokens(length, maker.context)
    settings = replace(settings, min_new_tokens=settings.fewest_new_tokens(length))
    rules = rules.model_copy(update={"forced_bos_token_id": None}) if length > 1 else rules
    rows = enumerate(zip(ids, mask, strict=True))
    return [
        maker.request(tokens[kept > 0].tolist(), settings, rules, most, row) for row, (tokens, kept) in rows
    ]


class _Columns:
    """The new tokens of a batch. A streamer gets a column once all rows have reached it."""

    def __init__(self, requests: Sequence[Request], pad: int, streamer: Any) -> None:
        self.requests, self.pad, self.streamer, self.streamed, self.reached = requests, pad, streamer, 0, 0
        for request in requests if streamer is not None else ():
            request.listener = self._stream

    def whole(self) -> Tensor:
        rows = [request.tokens[request.start :] for request in self.requests]
        width = max(map(len, rows))
        return torch.tensor([row + [self.pad] * (width - len(row)) for row in rows], device="cpu")

    def _stream(self, latest: Request) -> None:
        self.reached = max(self.reached, len(latest.logprobs))
        while self.streamed < self.reached and all(
            own.finish_reason or len(own.logprobs) > self.streamed for own in reversed(self.requests)
        ):
            column = [own.tokens[own.start + self.streamed :][:1] or [self.pad] for own in self.requests]
            self.streamed += 1
            self.streamer.put(torch.tensor(column, device="cpu")[:, 0])


def _by_transformers(
    model: Any, attached: Attached, inputs: Any, arguments: dict[str, Any], streamer: Any, keeps_own: bool
) -> Any:
    given = arguments | ({} if inputs is None else {"inputs": inputs})
    given |= {} if streamer is None else {"streamer": SimpleNamespace(put=streamer.put, end=lambda: None)}
    if attached.controller.options.per_rank and attached.controller.coordinator.size > 1:
        raise Error("with these settings, `generate` needs the same batch on all ranks; use batches='whole'")
    return generate_as_asked(model, attached, given, keeps_own)
