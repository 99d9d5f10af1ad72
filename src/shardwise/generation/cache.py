"""Caches for `transformers` whose tensors are the state of a graph."""

from typing import Any

import torch
from torch import Tensor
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

from shardwise.errors import Error
from shardwise.generation.sampling import State

_ATTENDING = (DynamicLayer, DynamicSlidingWindowLayer)
_HYBRID = (LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer)
_WITHOUT_KEYS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))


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


def _layers(config: Any, attending: type = DynamicLayer, hybrid: type = _HYBRID[0]) -> list[Any]:
    """Empty layers. They keep every token, also where the model has a window."""

    def like(layer: Any) -> Any:
        if type(layer) in _ATTENDING:
            return attending()
        if type(layer) in _HYBRID:
            return hybrid(number_of_states=layer.number_of_states)
        if type(layer) in _WITHOUT_KEYS:
            return layer
        raise Error(
            f"`generate` does not support this model's cache ({type(layer).__name__}); call the model"
        )

    return list(map(like, DynamicCache(config=config).layers))


def has_keys(config: Any) -> bool:
    return any(isinstance(each, DynamicLayer) for each in _layers(config))


def is_recurrent(config: Any) -> bool:
    """Whether some layer sums its tokens up in a state, from which no mask can take one out again."""
    return any(isinstance(each, LinearAttentionLayer) for each in _layers(config))


def empty_cache(config: Any) -> Cache:
    cache = DynamicCache()
    cache.layers += _layers(config)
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


def _fill(cache: Cache, state: State, prefix: str, seen: Tensor) -> Cache:
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values = (state.get(f"{prefix}.{index}.{kind}") for kind in ("keys", "values"))
            layer.is_initialized = layer.keys is not None
        if isinstance(layer, LinearAttentionLayer):
            for number in range(layer.number_of_states):
                if (stored := state.get(f"conv.{index}.{number}")) is not None:
                    layer.update_conv_state(stored, state_idx=number)
                if (stored := state.get(f"recurrent.{index}.{number}")) is not None:
                    layer.update_recurrent_state(stored, state_idx=number)
            layer.cumulative_length_linear = seen.clone()
    return cache


def filled_cache(state: State, prefix: str, config: Any) -> Cache:
    return _fill(empty_cache(config), state, prefix, state["cursor"])


def fixed_cache(state: State, prefix: str, config: Any, capacity: int) -> Cache:
    layers = _layers(config, _FixedLayer, _FixedHybridLayer)
    for layer in layers:
        layer.cursor, layer.capacity = state["cursor"], capacity
    return _fill(Cache(layers=layers), state, prefix, state["cursor"])


def shifting_cache(state: State, prefix: str, config: Any, capacity: int) -> Cache:
    """An ordinary cache whose tokens lie at its end. The first place is given up for the next token."""
    shifted = {name: each[:, :, 1:] for name, each in state.items() if name.startswith(prefix)}
    return _fill(empty_cache(config), state | shifted, prefix, torch.tensor(capacity - 1))
