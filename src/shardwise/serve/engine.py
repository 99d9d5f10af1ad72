"""Choose the engine behind `generate`, `generate_batch`, `shardwise serve` and `shardwise chat`.

1. The paged engine batches continuously, and computes no padding.
2. The padded engine carries any kind of cache. Its programs take no symbols, which is faster for a few rows.
3. The serial engine runs the loop of `transformers`, around calls of the model.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardwise.base import debug
from shardwise.base.errors import Error, Unsupported
from shardwise.base.garbage import collecting_rarely
from shardwise.capture.autocast import Autocast
from shardwise.control.batches import device_of
from shardwise.control.models import Attached
from shardwise.ir.graph import INVARIANT
from shardwise.serve import sizing
from shardwise.serve.cache import is_recurrent
from shardwise.serve.padded import PaddedBatch, PaddedEngine
from shardwise.serve.paged import open_paged
from shardwise.serve.request import Engine, Request
from shardwise.serve.transformers_loop import SerialEngine

USUAL_CONTEXT = 4096
MOST_PADDED_ROWS = 8
PAGED, PADDED, SERIAL = "paged", "padded", "serial"


@contextlib.contextmanager
def open_engine(
    model: Any,
    attached: Attached,
    lengths: Sequence[int],
    most: int | None = None,
    given: PaddedBatch | None = None,
    may_be_serial: bool = True,
) -> Iterator[Engine]:
    """An engine with room for requests of these lengths, but for at `most` so many tokens in each replica.

    The model must not change meanwhile. If `generate` has `given` a batch, the engine is to get only its requests.
    """
    controller, refusals = attached.controller, dict[str, Unsupported]()
    check_invariant_decoding(model, attached)
    with controller.lock, contextlib.ExitStack() as stack:
        controller.await_ranks()
        attached.begin(model)
        caller = (given and given.device) or device_of((), attached.device)
        autocast = Autocast.of_caller(caller, controller.options.cluster.torch_device)

        def opened(kind: str) -> Engine:
            if kind == SERIAL:
                return SerialEngine(model, attached)
            if controller.is_generating:
                raise Unsupported("another generation is under way on these devices")
            if kind == PADDED:
                return PaddedEngine(model, attached, autocast, most, given)
            with contextlib.ExitStack() as own:
                engine = own.enter_context(open_paged(model, attached, autocast, lengths, most))
                if given and max(lengths) > engine.longest:
                    raise Unsupported("its cache would be too small")
                stack.enter_context(own.pop_all())
            return engine

        for kind in _kinds(model, attached, given, may_be_serial):
            try:
                with collecting_rarely():
                    engine = opened(kind)
                break
            except Unsupported as reason:
                debug.show("plan", f"the {kind} engine is not used, since {reason}".__str__)
                refusals[kind] = reason
        else:
            raise refusals[PADDED]
        with controller.generating():
            yield engine


def _kinds(model: Any, attached: Attached, given: PaddedBatch | None, may_be_serial: bool) -> list[str]:
    """The engines to try, the best first."""
    last, options = [SERIAL] * may_be_serial, attached.controller.options
    if given is None:
        return [PAGED, PADDED, *last]
    if given.media or given.on_logits or not _has_plain_prompts(model, given):
        return [PADDED]
    # On CPUs pages gain only by leaving out the padding, and a recurrent model's prompts take them many steps.
    is_large = len(given.ids) > MOST_PADDED_ROWS and not (options.cluster.is_cpu and given.mask.all())
    prefers_pages = given.requests[0].is_restricted  # a padded batch would wait for the host at each token
    with contextlib.suppress(Unsupported):
        prefers_pages |= (is_large or options.numerics == INVARIANT) and not is_recurrent(model.config)
    return [PAGED, PADDED, *last] if prefers_pages else [PADDED, PAGED, *last]


def _has_plain_prompts(model: Any, given: PaddedBatch) -> bool:
    """Whether each row means what its request's tokens mean without the padding."""
    tokens, known = given.ids[given.mask > 0], model.get_input_embeddings().weight.shape[0]
    is_on_left = given.mask[:, -1].all() and (given.mask.diff() >= 0).all()
    is_in_order = given.mask.any(1).all() if model.config.is_encoder_decoder else is_on_left
    return bool(
        model.main_input_name == "input_ids" and is_in_order and ((tokens >= 0) & (tokens < known)).all()
    )


def run_to_end(engine: Engine, requests: Iterable[Request]) -> None:
    for request in requests:
        engine.add(request)
    while engine.load.running or engine.load.waiting:
        engine.step()


def room_for_conversations(
    attached: Attached, context: int | None, cache_tokens: int | None, count: int | None = None
) -> tuple[list[int], int]:
    """The last arguments of `open_engine` for `count` requests of unknown lengths, or for as many as a step takes."""
    if cache_tokens:
        return [cache_tokens], cache_tokens
    longest = context or USUAL_CONTEXT
    rows = count or sizing.limits_for(attached.controller.options).rows
    return [min(longest, USUAL_CONTEXT)], longest * rows


def check_invariant_decoding(model: Any, attached: Attached) -> None:
    if attached.controller.options.numerics == INVARIANT and is_recurrent(model.config):
        raise Error(
            f"the recurrent state of {type(model).__name__} has no invariant form, since decoding computes it in "
            "another way than a whole prompt does; use numerics='repeatable'"
        )
