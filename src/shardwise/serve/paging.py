"""An unmodified `transformers` model as a step over a paged cache.

Each token is a row of the batch, of length 1, so tokens can meet only in attention. The model's attention is replaced
through the library's own interface. A model that uses its cache, its length or its mask in any other way is
`Unsupported`, and takes the loop of `transformers`.

Recurrent layers need a request's tokens in one row. So such a model's step has equally many tokens of each request.
"""

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionAndFullAttentionLayer

from shardwise.base import torch_compat
from shardwise.base.errors import Unsupported
from shardwise.capture.handle import tape_of, view_of
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.modes import isolated
from shardwise.capture.modules import base_model, has_only_library_code, stand_in
from shardwise.hf.lengths import context_length
from shardwise.ir.graph import EXACT, INVARIANT, aten
from shardwise.kernels.paged import paged_attention, write_slots
from shardwise.serve import slots
from shardwise.serve.cache import empty_layers, has_keys, is_recurrent
from shardwise.serve.sampling import State
from shardwise.serve.steps import cache_name, parameters_of, require_usual_loop

NAME = "shardwise_paged"
# The lines of a step's `tokens`. Each window has a line of slots, and `STATES` has those of recurrent layers.
IDS, ROWS, POSITIONS, STATES, SLOTS = range(5)
LOGITS, LATEST = "logits", "latest"
_EXPANDING = (
    aten.mm.default,
    aten.addmm.default,
    aten.reshape.default,
    aten.cat.default,
    aten.slice_scatter.default,
)
_STEP = ContextVar["_Step"]("step")


class Layer(NamedTuple):
    """What one layer keeps of a token. `window` is 0 if it keeps all tokens."""

    window: int
    heads: int
    width: int
    dtype: torch.dtype


class _Visible(NamedTuple):
    """It stands in for a causal mask."""

    window: int


class Contents(NamedTuple):
    """What the state of a step holds."""

    layers: Sequence[Layer] = ()
    states: slots.Kinds = MappingProxyType({})
    logits: Layer = Layer(0, 0, 1, torch.float32)

    @property
    def windows(self) -> list[int]:
        """A model without attention has pages that nothing reads, so that it is scheduled like any other."""
        return sorted({layer.window for layer in self.layers}) or [1]


class Paged:
    """A first `step` without a state finds the `contents`."""

    def __init__(self, model: Any, numerics: str) -> None:
        if numerics == EXACT:
            raise Unsupported("exact arithmetic has no paged attention")
        require_usual_loop(model)
        self.config, self.cache_name = base_model(model).config, cache_name(model)
        self.takes_positions, self.contents = "position_ids" in parameters_of(model), Contents()
        if (
            self.config.is_encoder_decoder
            or not self.cache_name
            or (has_keys(self.config) and not self.takes_positions)
        ):
            raise Unsupported("it is no decoder that takes positions")
        if not has_only_library_code(model, torch_compat.forward_hooks):
            raise Unsupported("its Python must run for each token")
        self.context, self.is_recurrent = context_length(self.config), is_recurrent(self.config)
        layers = DynamicCache(config=self.config).layers
        self.kept = [self._effective(getattr(layer, "sliding_window", 0)) for layer in layers]
        self.attends_eagerly = self.config.get_text_config(decoder=True)._attn_implementation != "sdpa"
        if numerics == INVARIANT and self.attends_eagerly:
            raise Unsupported("its own attention has other bits than paged attention")
        self.twin = _with_our_attention(model)

    def _effective(self, window: int | None) -> int:
        return window if window and (self.context is None or window < self.context) else 0

    def step(
        self, twin: Any, given: State, forbidden: State, state: State
    ) -> tuple[tuple[Tensor, ...], State]:
        """`given` has the `tokens` and the page `tables`. The graph must not depend on what is `forbidden`."""
        tokens, (replicas, _, rows, _) = given["tokens"], given["tables"].shape
        step, cache = _Step(self, given, state, rows), DynamicCache()
        cache.layers += empty_layers(self.config, (_PassingLayer, _PassingHybridLayer, _refuse_summaries))
        for layer, window in zip(cache.layers, self.kept, strict=True):
            layer.step, layer.window, layer.length = step, window, forbidden["length"]
        ids, positions = tokens[:, IDS], tokens[:, POSITIONS].clamp(min=0)
        if LATEST in state:
            ids = torch.where(ids < 0, state[LATEST][:, :, 0, 0].gather(1, (-1 - ids).clamp(min=0)), ids)
        own_slots, is_first = tokens[:, STATES].narrow(1, 0, rows), positions.narrow(1, 0, rows) < step.length
        if state:
            slots.load(cache, self.contents.states, state, own_slots, is_first, forbidden["length"])
        arguments = {
            self.cache_name: cache,
            "attention_mask": None if self.is_recurrent else forbidden["mask"],
        }
        arguments |= {"position_ids": step.as_rows(positions)} if self.takes_positions else {}
        marker = _STEP.set(step)
        try:
            logits = twin(input_ids=step.as_rows(ids), **arguments, use_cache=True, return_dict=True).logits
        finally:
            _STEP.reset(marker)
        logits, states = logits if step.has_selected else step.selected(logits), slots.kinds_in(cache)
        if not (step.layers or states) or len(step.layers) < len(step.updates) or logits.shape[1] != 1:
            raise Unsupported("it attends in its own way")
        logits = logits.reshape(replicas, rows, -1, 1)
        found = Contents(step.layers, states, Layer(0, logits.shape[2], 1, logits.dtype))
        if not state:
            self.contents = found
            return (logits,), {}
        if found != self.contents:
            raise Unsupported("its cache depends on the batch")
        written = {name: new for name, new in step.state.items() if name != LATEST} | slots.stored(
            cache, state, own_slots
        )
        return (), written | {LOGITS: write_slots(state[LOGITS], tokens[:, ROWS].narrow(1, 0, rows), logits)}


class _Step:
    """The model's batch has rows of this `length`. `updates` has what it has cached, with the cache's window."""

    def __init__(self, paged: Paged, given: State, state: Mapping[str, Tensor], rows: int) -> None:
        self.paged, self.given, self.state, self.rows = paged, given, dict(state), rows
        self.replicas, _, count = given["tokens"].shape
        self.length, self.updates = (
            count // rows if paged.is_recurrent else 1,
            list[tuple[Tensor, Tensor, int]](),
        )
        self.attended: list[Tensor] = []  # so that their ids stay theirs
        self.layers, self._indices, self.has_selected = list[Layer](), dict[int, int](), False

    def as_rows(self, listed: Tensor) -> Tensor:
        """From (replicas, tokens, ...) to the model's (rows, length, ...)."""
        if self.length == 1:
            return listed.reshape(-1, 1, *listed.shape[2:])
        earlier = listed[:, self.rows :].unflatten(1, (self.rows, self.length - 1))
        return torch.cat([earlier, listed[:, : self.rows, None]], 2).flatten(0, 1)

    def as_list(self, heads: Tensor) -> Tensor:
        """From attention's (rows, heads, length, width) to (replicas, tokens, heads, width)."""
        if self.length == 1:
            return heads.reshape(self.replicas, -1, heads.shape[1], heads.shape[3])
        rows = heads.transpose(1, 2).unflatten(0, (self.replicas, self.rows))
        return torch.cat([rows[:, :, -1], rows[:, :, :-1].flatten(1, 2)], 1)

    def selected(self, hidden: Tensor) -> Tensor:
        """Only each request's last token needs logits."""
        self.has_selected, last = True, hidden.narrow(1, hidden.shape[1] - 1, 1)
        if hidden.shape[1] != self.length:
            raise Unsupported("it adds tokens of its own")
        return first_rows(last.reshape(self.replicas, -1, *last.shape[1:]), self.rows)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, sinks: Tensor | None, *numbers: float
    ) -> Tensor:
        """Several layers may attend to one layer's keys."""
        kept = next(
            (kept for *cached, kept in reversed(self.updates) if _is_made_of((key, value), cached)), None
        )
        tokens, (scale, softcap) = self.given["tokens"], numbers
        if kept not in (0, window) or {query.shape[2], key.shape[2]} != {self.length}:
            raise Unsupported("it attends to other keys than those of its cache")
        self.attended.append(key)
        is_new = id(key) not in self._indices
        index = self._indices.setdefault(id(key), len(self.layers))
        layer = Layer(window, key.shape[1], key.shape[3] + value.shape[3], value.dtype)
        self.layers += [layer] * is_new
        if self.layers[index] != layer:
            raise Unsupported("its layers see shared keys through different windows")
        if not self.state:
            return query.new_zeros(len(query), self.length, query.shape[1], value.shape[3], dtype=value.dtype)
        kind, name = self.paged.contents.windows.index(window), str(index)
        if is_new:
            entries = self.as_list(torch.cat([key.to(value.dtype), value], 3))
            self.state[name] = write_slots(self.state[name], tokens[:, SLOTS + kind], entries)
        asked = self.as_list(query.to(value.dtype))
        places = self.given["tables"][:, kind], tokens[:, ROWS], tokens[:, POSITIONS]
        result = paged_attention(asked, self.state[name], *places, sinks, scale, window, softcap)
        return self.as_rows(result)


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """Those of all replicas, as one batch. Unlike a slice, this is recorded alike if they are all its rows."""
    return tensor.narrow(1, 0, count).clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _is_made_of(results: Sequence[Tensor], cached: Sequence[Tensor]) -> bool:
    """Whether the model expands each cached token by itself, as latent attention does, with nothing but weights."""

    def value_of(tensor: Tensor) -> Lazy:
        return tape_of(tensor).current(view_of(tensor))

    known = set(map(value_of, cached))
    found = Trace(map(value_of, results), known=known)
    is_plain = all(
        own.is_view or own.op in _EXPANDING or own.is_element_wise
        for own in (record.signature for record in found.records)
    )
    others, tape = found.sources.keys() - known, tape_of(results[0])
    return (
        is_plain
        and bool(found.sources.keys() & known)
        and all(source.weight or source in tape.parameters for source in others)
    )


class _PassingLayer(DynamicLayer):
    is_compileable = True  # or the model would take a single query to need no mask
    step: _Step
    window: int
    length: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.step.updates.append((keys, values, self.window))
        return keys, values

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0

    def get_seq_length(self) -> Tensor:
        return self.length.clone()


class _PassingHybridLayer(LinearAttentionAndFullAttentionLayer):
    is_compileable, update = True, _PassingLayer.update
    get_mask_sizes, get_seq_length = _PassingLayer.get_mask_sizes, _PassingLayer.get_seq_length


def _refuse_summaries() -> None:
    raise Unsupported("its cache sums up groups of tokens")


def _with_our_attention(model: nn.Module) -> nn.Module:
    twin, memo = stand_in(model, lambda tensor: tensor), dict[int, Any]()
    for module in twin.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, memo)
    for config in memo.values():
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = NAME
    if (head := base_model(twin).get_output_embeddings()) is not None:
        usual = head.forward
        head.forward = lambda hidden: usual(_STEP.get().selected(hidden))
    return twin


def _mask(
    mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _Visible | None:
    """None unless it is causal, with at most a window. Its function is tried around the diagonal and the edge."""
    size = local_size or 2**40
    with isolated():
        queries = torch.tensor([0, 1, 7, size - 1, size, size + 1, 3 * size + 5, 100_003]).clamp(max=2**30)[
            :, None
        ]
        keys = (queries - torch.tensor([-2, -1, 0, 1, 2, 65, size - 1, size, size + 1, 2**31])).clamp(min=0)
        zero, expected = torch.tensor(0), (keys <= queries) & (keys > queries - size)
        if use_vmap or not (mask_function(zero, zero, queries, keys) == expected).all():
            return None
    return _Visible(_STEP.get().paged._effective(local_size))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """A model whose own attention is `sdpa` applies no `softcap`."""
    step = _STEP.get()
    has_tensors = any(isinstance(item, Tensor) for name, item in others.items() if name != "cache_position")
    if type(attention_mask) is not _Visible or dropout or has_tensors:
        raise Unsupported("its attention is not plainly causal")
    numbers = (
        float(query.shape[3] ** -0.5 if scaling is None else scaling),
        (softcap or 0.0) * step.paged.attends_eagerly,
    )
    return step.attend(query, key, value, attention_mask.window, s_aux, *numbers), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
