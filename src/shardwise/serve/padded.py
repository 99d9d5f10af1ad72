"""Generate for a padded batch whose rows go in step: prepare the prompt, start decoding, and collect the tokens."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.base import torch_compat
from shardwise.base.errors import Error, Unsupported
from shardwise.capture.assertions import NeedsContents
from shardwise.capture.autocast import Autocast
from shardwise.capture.modules import has_only_library_code
from shardwise.capture.signature import CPU
from shardwise.control.batches import device_of, plain, whole_batch
from shardwise.control.models import Attached
from shardwise.hf.lengths import context_length, rounded_up
from shardwise.serve.cache import has_keys, is_recurrent
from shardwise.serve.decoding import Programs, step_by_step
from shardwise.serve.functions import NotRepeatable
from shardwise.serve.media import take_media
from shardwise.serve.sampling import Sampler, State
from shardwise.serve.settings import Settings, read_settings
from shardwise.serve.steps import MEDIA, decoder_kind

SHORTEST_PROMPT = 16
SMALLEST_CACHE = 256
# An answer that may end early starts with room for this many tokens. Each larger cache is compiled anew.
FIRST_ROOM = 512


def prepare_padded(
    model: Any,
    attached: Attached,
    ids: Any,
    mask: Any,
    arguments: dict[str, Any],
    streamer: Any,
    may_step: bool,
) -> Callable[[], Tensor]:
    """Check the arguments and record the steps. The returned function makes the tokens.

    Where the model's Python must run for each token, it is refused unless it `may_step`.
    """
    controller = attached.controller
    media, settings = take_media(model, arguments), read_settings(model, arguments)
    media = whole_batch(torch_compat.tree_map_only(Tensor, plain, media), controller.options)
    attached.begin(model)
    if media and settings.num_return_sequences > 1:
        raise Unsupported(
            f"num_return_sequences cannot repeat `{min(media)}`; repeat the prompt in the batch"
        )
    settings = agreed(attached, settings, arguments)
    torch_device = ids.device if isinstance(ids, Tensor) else device_of((), attached.device)
    ids, mask = read_prompt(ids, mask, settings)
    context = context_length(model.config)

    rope = repr(getattr(model.config.get_text_config(), "rope_parameters", None))
    if "dynamic" in rope or "longrope" in rope:
        raise Unsupported(
            "the model's rotary scaling depends on the position, which `generate` does not support"
        )
    # Filling would enter a recurrent state, and would not fit what comes with the tokens.
    prompt = _widened(ids, mask, ids.shape[1] if media or is_recurrent(model.config) else context)
    unfilled = _widened(ids, mask, ids.shape[1])
    if has_encoder := model.config.is_encoder_decoder:
        start = settings.decoder_start(ids.shape[1], context)
        ids = prompt["start"] = unfilled["start"] = ids.new_full((len(ids), 1), start)
    count = settings.most_new_tokens(ids.shape[1], context)
    length = ids.shape[1]
    may_end = settings.eos_token_id and has_keys(model.config)  # a recurrent state does not grow
    room = min(count, max(FIRST_ROOM, settings.fewest_new_tokens(length))) if may_end else count
    smallest = max(SMALLEST_CACHE, 0 if has_encoder else prompt["ids"].shape[1])
    capacities = [min(size, context or size) for size in _capacities(smallest, length + room, length + count)]
    sampler, numbers = Sampler.of(settings, length, controller.is_exact)
    shows_logits = hasattr(streamer, "put_logits")
    decoders = [decoder_kind(model)(sampler, size, not mask.all(), shows_logits) for size in capacities]
    depth = 1 if media else controller.compiler.depth  # a row may have any count of images
    parts = _grouped(prompt, numbers, depth)
    media = {MEDIA + name: tensor for name, tensor in media.items()}
    parts[0][0].update(media)
    autocast = Autocast.of_caller(torch_device, controller.options.cluster.torch_device)
    steps: Generator[list[Any]] | None = None
    # Nothing else runs between the tokens, so the libraries' own Python would do the same for each of them.
    if attached.is_static or has_only_library_code(model, torch_compat.forward_hooks):
        with contextlib.suppress(NotRepeatable, NeedsContents):
            steps = Programs(model, attached, autocast, decoders, parts).steps(length, count)
    if steps is None and not may_step:
        raise Unsupported("the model's Python must run for each token")
    if steps is None:
        ((prompt, numbers),) = _grouped(unfilled, numbers, 1)
        steps = step_by_step(model, attached, autocast, decoders[-1], prompt | media, numbers, count)
    return lambda: _collected(steps, ids, streamer, shows_logits).to(torch_device)


def agreed(attached: Attached, settings: Settings, arguments: Mapping[str, Any]) -> Settings:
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


def _collected(steps: Generator[list[Any]], ids: Tensor, streamer: Any, shows_logits: bool) -> Tensor:
    """`steps` gives, for each token, the outputs of one group of rows after another."""
    if streamer is not None:
        streamer.put(ids)
    columns, width = [], 2 + shows_logits
    with contextlib.closing(steps):
        for outputs in steps:
            columns.append([token for group in outputs[::width] for (token,) in group][: len(ids)])
            if shows_logits:
                rows = [*itertools.chain(*outputs[2::width])][: len(ids)]
                streamer.put_logits(torch.tensor(rows, dtype=torch.float32, device=CPU))
            if streamer is not None:
                streamer.put(torch.tensor(columns[-1], device=CPU))
            if all(outputs[1::width]):
                break
    return torch.cat([ids, torch.tensor(columns, device=CPU).T], dim=1)


def _capacities(smallest: int, first: int, last: int) -> Iterator[int]:
    """The sizes of the cache, in tokens. It starts with room for `first`, and doubles until it has room for `last`."""
    capacity = max(smallest, rounded_up(first, 2))
    while capacity < last:
        yield capacity
        capacity = min(2 * capacity, rounded_up(last, 2))
    yield capacity


def _grouped(prompt: State, numbers: State, depth: int) -> list[tuple[State, State]]:
    """A group of rows for each step of the pipeline, so that all have work. The last row fills up the last group."""
    count = len(prompt["ids"])
    size = math.ceil(count / depth)
    groups = torch.arange(math.ceil(count / size) * size, device=CPU).clamp(max=count - 1).split(size)
    return [
        (
            {name: each[rows] if each.ndim else each for name, each in prompt.items()},
            numbers | {"rows": rows[:, None]},
        )
        for rows in groups
    ]


def read_prompt(ids: Any, mask: Any, settings: Settings) -> tuple[Tensor, Tensor]:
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


def _widened(ids: Tensor, mask: Tensor, most: int | None) -> State:
    length = ids.shape[1]
    width = max(SHORTEST_PROMPT, rounded_up(length, 1 if length < 128 else 4))
    extra = max(0, min(width, most or width) - length)
    return {
        "ids": pad(ids, (0, extra)),
        "mask": pad(mask, (0, extra)),
        "length": torch.tensor(length, device=CPU),
    }
