"""The states of recurrent layers. Each running request has a slot, from which a step reads and to which it writes."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from shardwise.ir.graph import Value
from shardwise.kernels.paged import read_slots, write_slots
from shardwise.serve.cache import recurrences, restore_recurrences
from shardwise.serve.sampling import State

Kinds = Mapping[
    str, tuple[tuple[int, ...], torch.dtype]
]  # by name, the shape and the type of one request's state


def kinds_in(cache: Cache) -> Kinds:
    return {name: (tuple(tensor.shape[1:]), tensor.dtype) for name, tensor in recurrences(cache).items()}


def buffers_for(kinds: Kinds, replicas: int, rows: int) -> dict[str, Value]:
    """Slot 0 takes what padding writes."""
    return {
        name: Value((replicas, rows + 1, shape[0], torch.Size(shape[1:]).numel()), dtype)
        for name, (shape, dtype) in kinds.items()
    }


def load(cache: Cache, kinds: Kinds, state: State, slots: Tensor, is_first: Tensor, length: Tensor) -> None:
    """A request's first tokens start from zeros, whatever its slot holds."""
    stored = {
        name: read_slots(state[name], slots).masked_fill(is_first[..., None, None], 0).reshape(-1, *shape)
        for name, (shape, _) in kinds.items()
    }
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, LinearAttentionLayer):
            restore_recurrences(layer, index, stored, length)


def stored(cache: Cache, state: State, slots: Tensor) -> State:
    return {
        name: write_slots(state[name], slots, new.reshape(*slots.shape, *state[name].shape[2:]))
        for name, new in recurrences(cache).items()
    }
