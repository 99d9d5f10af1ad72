"""`generate`, by the first of three ways that can serve the model and the settings.

1. The paged engine, for more than a few rows, for the settings that restrict tokens, and under invariant numerics.
2. A padded batch. Its programs take no symbols, which is faster for a few rows, and it carries any kind of cache.
3. The loop of `transformers`, around calls of the model.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from shardwise.base import torch_compat
from shardwise.base.errors import DeviceLost, Error, Unsupported
from shardwise.capture.modules import has_only_library_code
from shardwise.control import placing
from shardwise.control.batches import device_of, plain, whole_batch
from shardwise.control.models import Attached
from shardwise.distributed.coordinator import Disagreement
from shardwise.ir.graph import INVARIANT
from shardwise.serve.cache import is_recurrent
from shardwise.serve.engine import check_invariant_decoding, open_engine, run_to_end
from shardwise.serve.padded import agreed, prepare_padded, read_prompt
from shardwise.serve.prompts import Requests, require_language_head
from shardwise.serve.request import Request
from shardwise.serve.settings import checked_settings
from shardwise.serve.steps import base_model
from shardwise.serve.transformers_loop import generate_as_asked

MOST_PADDED_ROWS = 8


def generate(model: Any, attached: Attached, inputs: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    streamer, controller = arguments.pop("streamer", None), attached.controller
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise Error(
            "`streamer` needs the methods `put` and `end`; use one such as `transformers.TextStreamer`"
        )
    with controller.lock, _ending(streamer), contextlib.ExitStack() as stack:
        # The loop of `transformers` draws its own numbers, on the host.
        is_bound = (
            arguments.get("seed") is not None or controller.is_rewritten or hasattr(streamer, "put_logits")
        )
        try:
            run = _prepared(model, attached, inputs, arguments, streamer, stack, True, is_bound)
        except Unsupported:
            if is_bound:
                raise
            if not controller.is_generating:
                with controller.working():
                    placing.free_pages(controller)
            run = partial(_by_transformers, model, attached, inputs, arguments, streamer)
        with controller.generating():
            return run()


def generate_if_ours(model: Any, attached: Attached, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None where a distributed model is to take its own `generate`."""
    is_usual = getattr(type(base_model(model)), "generate", None) is GenerationMixin.generate
    if len(args) > 1 or not is_usual or not has_only_library_code(model, lambda _: []):
        return None
    check_invariant_decoding(model, attached)
    arguments, has_seed = dict(kwargs), "seed" in kwargs
    streamer, inputs = arguments.pop("streamer", None), args[0] if args else arguments.pop("inputs", None)
    with attached.controller.lock, contextlib.ExitStack() as stack:
        attached.controller.finish()
        try:
            run = _prepared(model, attached, inputs, arguments, streamer, stack, has_seed, has_seed)
        except (DeviceLost, Disagreement):
            raise
        except Error:
            return None
        with _ending(streamer), attached.controller.generating():
            return run()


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
    """One of our two ways. Unless it `is_bound` to those, the engine must page. `may_step` is for a padded batch."""
    controller, arguments = attached.controller, dict(arguments)
    controller.await_ranks()
    require_language_head(model)
    check_invariant_decoding(model, attached)
    if controller.is_generating:
        raise Unsupported("`generate` was called from a streamer on the same devices; call it afterwards")
    if inputs is not None and arguments.get("input_ids") is not None:
        raise Error("`generate` got the prompt twice; pass either `inputs` or `input_ids`")
    ids, mask = arguments.pop("input_ids", None), arguments.pop("attention_mask", None)
    given = torch_compat.tree_map_only(Tensor, plain, (ids if inputs is None else inputs, mask))
    ids, mask = whole_batch(given, controller.options)
    by_engine = partial(_prepare_engine, model, attached, ids, mask, arguments, streamer, stack)
    has_many_rows = isinstance(ids, Tensor) and ids.ndim == 2 and len(ids) > MOST_PADDED_ROWS
    is_padded = isinstance(mask, Tensor) and not mask.all()
    # On CPUs the engine gains only by leaving out the padding, and a recurrent model's prompts take it many steps.
    is_better = has_many_rows and (is_padded or not controller.options.cluster.is_cpu)
    if is_better or controller.options.numerics == INVARIANT:
        with contextlib.suppress(Unsupported):
            if not is_recurrent(model.config):
                return by_engine(must_page=True)
    try:
        return prepare_padded(model, attached, ids, mask, dict(arguments), streamer, may_step)
    except Unsupported:
        with contextlib.suppress(Unsupported):
            return by_engine(must_page=not is_bound)
        raise


def _prepare_engine(
    model: Any,
    attached: Attached,
    ids: Any,
    mask: Any,
    arguments: dict[str, Any],
    streamer: Any,
    stack: contextlib.ExitStack,
    must_page: bool,
) -> Callable[[], Tensor]:
    maker = Requests(
        model,
        {name: item for name, item in arguments.items() if name != "tokenizer"},
        arguments.get("tokenizer"),
    )
    if (
        hasattr(streamer, "put_logits")
        or model.main_input_name != "input_ids"
        or (must_page and maker.has_encoder)
    ):
        raise Unsupported("the engine takes only tokens, and gives no logits")
    settings = agreed(attached, checked_settings(maker.settings), arguments)
    torch_device = ids.device if isinstance(ids, Tensor) else device_of((), attached.device)
    ids, mask = read_prompt(ids, mask, settings)
    if not maker.has_encoder and not (mask[:, -1].all() and (mask.diff() >= 0).all()):
        raise Unsupported("the engine takes only rows that are padded on the left")
    length = 1 if maker.has_encoder else ids.shape[1]
    own = {
        "max_new_tokens": settings.most_new_tokens(length, maker.context),
        "min_new_tokens": settings.fewest_new_tokens(length),
        "num_return_sequences": 1,
        "seed": settings.seed,
    } | (
        {"forced_bos_token_id": None}
        if length > 1 and maker.restrictions.forced_bos_token_id is not None
        else {}
    )
    requests = [
        maker.make(tokens[kept > 0], own, row)[0]
        for row, (tokens, kept) in enumerate(zip(ids, mask, strict=True))
    ]
    lengths = [request.start + request.most for request in requests]
    engine = stack.enter_context(open_engine(model, attached, lengths, must_page=must_page))
    if max(lengths) > engine.longest:
        raise Unsupported("the engine's cache is too small")
    start = torch.tensor([request.prompt for request in requests], device="cpu") if maker.has_encoder else ids

    def run() -> Tensor:
        columns = _Columns(requests, settings.pad_token_id or 0, streamer)
        if streamer is not None:
            streamer.put(start)
        run_to_end(engine, requests)
        return torch.cat([start, columns.whole()], 1).to(torch_device)

    return run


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
    model: Any, attached: Attached, inputs: Any, arguments: dict[str, Any], streamer: Any
) -> Any:
    given = arguments | ({} if inputs is None else {"inputs": inputs})
    given |= {} if streamer is None else {"streamer": SimpleNamespace(put=streamer.put, end=lambda: None)}
    if attached.controller.options.per_rank and attached.controller.coordinator.size > 1:
        raise Error("with these settings, `generate` needs the same batch on all ranks; use batches='whole'")
    return generate_as_asked(model, attached, given)
