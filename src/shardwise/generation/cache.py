"""Key-value caches for `transformers` whose tensors are the state of a graph."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shardwise.errors import Error
from shardwise.generation.sampling import State


class _FixedLayer(DynamicLayer):
    """Room for all tokens. The model's own mask hides what lies after `cursor` or outside its window."""

    is_compileable = True  # or the model would take a single query to need no mask

    def __init__(self, keys: Tensor | None, values: Tensor | None, cursor: Tensor, capacity: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, keys is not None
        self.cursor, self.capacity = cursor, capacity

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        self.keys = self.keys.index_copy(2, self.cursor.view(1), keys)
        self.values = self.values.index_copy(2, self.cursor.view(1), values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.cursor.clone()

    def get_max_length(self) -> int:
        return self.capacity


def shifting_cache(state: State, prefix: str, layer_count: int) -> Cache:
    """An ordinary cache whose tokens lie at its end. The first place is given up for the next token."""
    return filled_cache(
        {name: each[:, :, 1:] for name, each in state.items() if name.startswith(prefix)}, prefix, layer_count
    )


def count_layers(config: Any) -> int:
    layers = DynamicCache(config=config).layers
    for layer in layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise Error(
                f"`generate` does not support this model's cache ({type(layer).__name__}); call the model"
            )
    return len(layers)


def empty_cache(layer_count: int) -> Cache:
    """It keeps every token, also for layers that have a window."""
    cache = DynamicCache()
    cache.layers += [DynamicLayer() for _ in range(layer_count)]
    return cache


def contents(cache: Cache, prefix: str) -> State:
    return {
        f"{prefix}.{index}.{kind}": getattr(layer, kind)
        for index, layer in enumerate(cache.layers)
        for kind in ("keys", "values")
        if layer.is_initialized
    }


def _stored(state: State, prefix: str, index: int) -> tuple[Tensor | None, Tensor | None]:
    return state.get(f"{prefix}.{index}.keys"), state.get(f"{prefix}.{index}.values")


def fixed_cache(state: State, prefix: str, layer_count: int, capacity: int) -> Cache:
    layers = [
        _FixedLayer(*_stored(state, prefix, index), state["cursor"], capacity) for index in range(layer_count)
    ]
    return Cache(layers=layers)


def filled_cache(state: State, prefix: str, layer_count: int) -> Cache:
    cache = empty_cache(layer_count)
    for index, layer in enumerate(cache.layers):
        layer.keys, layer.values = _stored(state, prefix, index)
        layer.is_initialized = layer.keys is not None
    return cache
