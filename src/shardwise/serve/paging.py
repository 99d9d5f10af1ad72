"""An unmodified `transformers` model as a step over a paged cache.

Each token is a row of the batch, of length 1, so tokens can meet only in attention. The model's attention is replaced
through the library's own interface. A model that uses its cache, its length or its mask in any other way is
`Unsupported`, and takes the loop of `transformers`.
"""

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shardwise.base import torch_compat
from shardwise.base.errors import Unsupported
from shardwise.capture.handle import tape_of, view_of
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.modes import isolated
from shardwise.capture.modules import has_only_library_code, stand_in
from shardwise.hf.lengths import context_length
from shardwise.ir.graph import aten
from shardwise.kernels.paged import paged_attention, write_slots
from shardwise.serve.sampling import State
from shardwise.serve.steps import base_model, cache_name, parameters_of

NAME = "shardwise_paged"
IDS, ROWS, POSITIONS, SLOTS = range(4)  # the lines of a step's `tokens`. Each window has a line of slots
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


class Paged:
    """After a first `step` without a state, `layers` and `logits` say what the state must hold."""

    def __init__(self, model: Any) -> None:
        base = base_model(model)
        self.cache_name = cache_name(model)
        if (
            base.config.is_encoder_decoder
            or not self.cache_name
            or "position_ids" not in parameters_of(model)
        ):
            raise Unsupported("it is no decoder that takes positions")
        if not has_only_library_code(model, torch_compat.forward_hooks):
            raise Unsupported("its Python must run for each token")
        layers = DynamicCache(config=base.config).layers
        if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            raise Unsupported("its cache holds more than keys and values")
        self.context = context_length(base.config)
        self.kept = [self._effective(getattr(layer, "sliding_window", 0)) for layer in layers]
        self.caps_scores = base.config.get_text_config(decoder=True)._attn_implementation != "sdpa"
        self.twin, self.layers, self.logits = (
            _with_our_attention(model),
            list[Layer](),
            Layer(0, 0, 1, torch.float32),
        )

    def _effective(self, window: int | None) -> int:
        return window if window and (self.context is None or window < self.context) else 0

    @property
    def windows(self) -> list[int]:
        return sorted({layer.window for layer in self.layers})

    def step(
        self, twin: Any, given: State, forbidden: State, state: State
    ) -> tuple[tuple[Tensor, ...], State]:
        """`given` has the `tokens` and the page `tables`. The graph must not depend on what is `forbidden`."""
        tokens, (replicas, _, rows, _) = given["tokens"], given["tables"].shape
        step, cache = _Step(self, given, state, rows), DynamicCache()
        cache.layers += [_PassingLayer(step, window, forbidden["length"]) for window in self.kept]
        ids = tokens[:, IDS]
        if LATEST in state:
            ids = torch.where(ids < 0, state[LATEST][:, :, 0, 0].gather(1, (-1 - ids).clamp(min=0)), ids)
        marker = _STEP.set(step)
        try:
            logits = twin(
                input_ids=ids.reshape(-1, 1),
                position_ids=tokens[:, POSITIONS].clamp(min=0).reshape(-1, 1),
                attention_mask=forbidden["mask"],
                **{self.cache_name: cache},
                use_cache=True,
                return_dict=True,
            ).logits
        finally:
            _STEP.reset(marker)
        if not step.layers or len(step.layers) < len(step.updates) or logits.shape[1] != 1:
            raise Unsupported("it attends in its own way")
        logits = (logits if step.has_selected else step.selected(logits)).reshape(replicas, rows, -1, 1)
        found = step.layers, Layer(0, logits.shape[2], 1, logits.dtype)
        if not state:
            self.layers, self.logits = found
            return (logits,), {}
        if found != (self.layers, self.logits):
            raise Unsupported("its cache depends on the batch")
        written = {name: cache for name, cache in step.state.items() if name != LATEST}
        return (), written | {LOGITS: write_slots(state[LOGITS], tokens[:, ROWS].narrow(1, 0, rows), logits)}


class _Step:
    def __init__(self, paged: Paged, given: State, state: Mapping[str, Tensor], rows: int) -> None:
        self.paged, self.given, self.state, self.rows = paged, given, dict(state), rows
        self.updates: list[
            tuple[Tensor, Tensor, int]
        ] = []  # what the model has cached, with the cache's window
        self.attended: list[Tensor] = []  # so that their ids stay theirs
        self.layers, self._indices, self.has_selected = list[Layer](), dict[int, int](), False

    def selected(self, hidden: Tensor) -> Tensor:
        """Only the first tokens need logits."""
        self.has_selected = True
        by_replica = hidden.reshape(len(self.given["tokens"]), -1, *hidden.shape[1:])
        return first_rows(by_replica, self.rows)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, sinks: Tensor | None, *numbers: float
    ) -> Tensor:
        """Several layers may attend to one layer's keys."""
        kept = next(
            (kept for *cached, kept in reversed(self.updates) if _is_made_of((key, value), cached)), None
        )
        tokens, (scale, softcap) = self.given["tokens"], numbers
        if kept not in (0, window) or query.shape[2] != 1 or key.shape[2] != 1:
            raise Unsupported("it attends to other keys than those of its cache")
        self.attended.append(key)
        is_new, shape = id(key) not in self._indices, (len(tokens), tokens.shape[2], -1)
        index = self._indices.setdefault(id(key), len(self.layers))
        layer = Layer(window, key.shape[1], key.shape[3] + value.shape[3], value.dtype)
        self.layers += [layer] * is_new
        if self.layers[index] != layer:
            raise Unsupported("its layers see shared keys through different windows")
        if not self.state:
            return query.new_zeros(len(query), 1, query.shape[1], value.shape[3], dtype=value.dtype)
        kind, name = self.paged.windows.index(window), str(index)
        if is_new:
            entries = torch.cat([key.to(value.dtype), value], 3).reshape(*shape, layer.width)
            self.state[name] = write_slots(self.state[name], tokens[:, SLOTS + kind], entries)
        asked = query.to(value.dtype).reshape(*shape, query.shape[3])
        places = self.given["tables"][:, kind], tokens[:, ROWS], tokens[:, POSITIONS]
        result = paged_attention(asked, self.state[name], *places, sinks, scale, window, softcap)
        return result.reshape(len(query), 1, *result.shape[2:])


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
    others = found.sources.keys() - known
    return is_plain and bool(found.sources.keys() & known) and all(source.weight for source in others)


class _PassingLayer(DynamicLayer):
    is_compileable = True  # or the model would take a single query to need no mask

    def __init__(self, step: _Step, window: int, length: Tensor) -> None:
        super().__init__()
        self.step, self.window, self.length = step, window, length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.step.updates.append((keys, values, self.window))
        return keys, values

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0

    def get_seq_length(self) -> Tensor:
        return self.length.clone()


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
        (softcap or 0.0) * step.paged.caps_scores,
    )
    return step.attend(query, key, value, attention_mask.window, s_aux, *numbers), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
