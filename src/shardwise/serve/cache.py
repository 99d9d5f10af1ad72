"""Caches for `transformers` whose tensors are the state of a graph."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from shardwise.base.errors import Unsupported
from shardwise.serve.sampling import State

_ATTENDING = (DynamicLayer, DynamicSlidingWindowLayer)
_HYBRID = (LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer)
_WITHOUT_KEYS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))
# Layers that also keep a summary of each group of tokens, as in DeepSeek-V4. Older `transformers` have none.
_Compressed: Any = getattr(cache_utils, "DynamicCompressedLayer", type("Absent", (DynamicLayer,), {}))
_COMPRESSED = (_Compressed, getattr(cache_utils, "DynamicSlidingWindowCompressedLayer", None))


class _FixedLayer(DynamicLayer):
    """Room for all tokens. The model's own mask hides what lies after `cursor` or outside its window."""

    is_compileable = True  # or the model would take a single query to need no mask
    keys: Tensor
    values: Tensor
    cursor: Tensor
    capacity: int

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys = self.keys.index_copy(2, self.cursor.view(1), keys)
        self.values = self.values.index_copy(2, self.cursor.view(1), values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.cursor.clone()

    def get_max_length(self) -> int:
        return self.capacity


class _FixedHybridLayer(LinearAttentionAndFullAttentionLayer):
    is_compileable = True
    update, get_mask_sizes = _FixedLayer.update, _FixedLayer.get_mask_sizes
    get_seq_length, get_max_length = _FixedLayer.get_seq_length, _FixedLayer.get_max_length


class _CompressedLayer(_Compressed):
    """It notes the size of each stream's groups, from which follows the room that the stream needs."""

    def __init__(self) -> None:
        super().__init__()
        self.group_sizes: dict[str, int] = {}

    def update_compressed_states(
        self, states: Tensor, mask: Tensor, length: int, size: int, name: str, *others: Any
    ) -> Tensor:
        self.group_sizes[name] = size
        return super().update_compressed_states(states, mask, length, size, name, *others)


class _FixedCompressedLayer(_FixedLayer, _CompressedLayer):
    pass


_GROWING = (DynamicLayer, _HYBRID[0], _CompressedLayer)
_FIXED = (_FixedLayer, _FixedHybridLayer, _FixedCompressedLayer)


def empty_layers(config: Any, kinds: tuple[Any, ...] = _GROWING) -> list[Any]:
    """Empty layers. They keep every token, also where the model has a window."""
    attending, hybrid, compressed = kinds

    def like(layer: Any) -> Any:
        if type(layer) in _ATTENDING:
            return attending()
        if type(layer) in _HYBRID:
            return hybrid(number_of_states=layer.number_of_states)
        if type(layer) in _COMPRESSED:
            return compressed()
        if type(layer) in _WITHOUT_KEYS:
            return layer
        raise Unsupported(
            f"`generate` does not support this model's cache ({type(layer).__name__}); call the model"
        )

    return list(map(like, DynamicCache(config=config).layers))


def has_keys(config: Any) -> bool:
    return any(isinstance(each, DynamicLayer) for each in empty_layers(config))


def is_recurrent(config: Any) -> bool:
    """Whether some layer sums its tokens up in a state, from which no mask can take one out again."""
    return any(isinstance(each, (LinearAttentionLayer, _Compressed)) for each in empty_layers(config))


def common_window(config: Any) -> int | None:
    """How many tokens the cache of `transformers` would show to a query, if that is the same in all layers."""
    layers = DynamicCache(config=config).layers
    if getattr(config.get_text_config(decoder=True), "attention_chunk_size", None):
        return None
    windows = {each.sliding_window if type(each) is DynamicSlidingWindowLayer else None for each in layers}
    return windows.pop() if len(windows) == 1 else None


def empty_cache(config: Any) -> Cache:
    cache = DynamicCache()
    cache.layers += empty_layers(config)
    return cache


def contents(cache: Cache, prefix: str) -> State:
    """The keys and values."""
    return {
        f"{prefix}.{index}.{kind}": getattr(layer, kind)
        for index, layer in enumerate(cache.layers)
        for kind in ("keys", "values")
        if isinstance(layer, DynamicLayer) and layer.is_initialized
    }


def recurrences(cache: Cache) -> State:
    """The states of convolutions and recurrences, whose sizes do not depend on the count of tokens."""
    return {
        f"{kind}.{index}.{number}": each
        for index, layer in enumerate(cache.layers)
        for kind in ("conv", "recurrent")
        for number, each in getattr(layer, f"{kind}_states", {}).items()
        if each is not None
    }


def restore_recurrences(layer: Any, index: int, state: State, seen: Tensor) -> None:
    for number in range(layer.number_of_states):
        if (stored := state.get(f"conv.{index}.{number}")) is not None:
            layer.update_conv_state(stored, state_idx=number)
        if (stored := state.get(f"recurrent.{index}.{number}")) is not None:
            layer.update_recurrent_state(stored, state_idx=number)
    layer.cumulative_length_linear = seen.clone()


def compressions(cache: Cache, capacity: int) -> State:
    """The groups' summaries, with room for those of `capacity` tokens, and the tokens of unfinished groups."""
    found = {}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, _CompressedLayer):
            for name, each in layer.compressed_states.items():
                room = math.ceil(capacity / layer.group_sizes[name]) - each.shape[1]
                found[f"groups.{index}.{name}"] = pad(each, (0, 0, 0, room)) if room else each
            found |= {f"tail.{index}.{name}": each for name, each in layer.compression_tails.items()}
    return found


def _under(state: State, prefix: str) -> State:
    """Copies, since a layer writes to them."""
    return {
        name.removeprefix(prefix): each.clone() for name, each in state.items() if name.startswith(prefix)
    }


def _fill(cache: Cache, state: State, prefix: str, seen: Tensor) -> Cache:
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values = (state.get(f"{prefix}.{index}.{kind}") for kind in ("keys", "values"))
            layer.is_initialized = layer.keys is not None
        if isinstance(layer, LinearAttentionLayer):
            restore_recurrences(layer, index, state, seen)
        if isinstance(layer, _CompressedLayer):
            layer.compressed_states = _under(state, f"groups.{index}.")
            layer.compression_tails = _under(state, f"tail.{index}.")
    return cache


def filled_cache(state: State, prefix: str, config: Any) -> Cache:
    return _fill(empty_cache(config), state, prefix, state["cursor"])


def fixed_cache(state: State, prefix: str, config: Any, capacity: int) -> Cache:
    layers = empty_layers(config, _FIXED)
    for layer in layers:
        layer.cursor, layer.capacity = state["cursor"], capacity
    return _fill(Cache(layers=layers), state, prefix, state["cursor"])


def shifting_cache(state: State, prefix: str, config: Any, capacity: int) -> Cache:
    """An ordinary cache whose tokens lie at its end. The first place is given up for the next token."""
    shifted = {name: each[:, :, 1:] for name, each in state.items() if name.startswith(prefix)}
    return _fill(empty_cache(config), state | shifted, prefix, torch.tensor(capacity - 1))
