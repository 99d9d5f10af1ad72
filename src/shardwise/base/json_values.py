"""Encode Python values as JSON that decodes to the same values. Unlike a pickle, it can build no other objects."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwise.base.errors import Error

_SEQUENCES = {"tuple": tuple, "set": set}
DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
_ARRAY_TYPES = {dtype.name: dtype for dtype in map(np.dtype, "?bBhHiIqQefd")}


def encode(item: Any, number_of: Callable[[Any], int | None]) -> Any:
    """A value that JSON lacks becomes an object with one key that names its kind, such as `{"tuple": [1, 2]}`.

    `number_of` returns the index under which a tensor is stored, and None for anything else.
    """
    if isinstance(item, np.generic):
        item = item.item()
    if item is None or isinstance(item, (int, str)):
        return item
    if isinstance(item, float):
        return item if math.isfinite(item) else {"float": repr(item)}
    if (number := number_of(item)) is not None:
        return {"tensor": number}
    if isinstance(item, dict):
        pairs = [[encode(key, number_of), encode(part, number_of)] for key, part in item.items()]
        return {"counter" if isinstance(item, Counter) else "dict": pairs}
    if isinstance(item, torch.dtype):
        return {"dtype": str(item)}
    if type(item) is np.ndarray and item.dtype.name in _ARRAY_TYPES:
        return {"array": encode([item.ravel().tolist(), item.dtype.name, list(item.shape)], number_of)}
    if isinstance(item, deque):
        return {"deque": encode([list(item), item.maxlen], number_of)}
    if isinstance(item, (list, tuple, set)):
        parts = [encode(part, number_of) for part in item]
        return next(({name: parts} for name, kind in _SEQUENCES.items() if isinstance(item, kind)), parts)
    raise Error(
        f"a checkpoint cannot hold a {type(item).__name__}; use numbers, text, lists, dicts and tensors"
    )


def decode(item: Any, tensor: Callable[[int], Any]) -> Any:
    if isinstance(item, list):
        return [decode(part, tensor) for part in item]
    if not isinstance(item, dict):
        return item
    ((kind, contents),) = item.items()
    if kind in ("float", "tensor"):
        return float(contents) if kind == "float" else tensor(contents)
    parts = decode(contents, tensor)
    if kind == "dtype":
        return DTYPES[parts.removeprefix("torch.")]
    if kind == "array":
        numbers, dtype, shape = parts
        return np.array(numbers, _ARRAY_TYPES[dtype]).reshape(shape)
    if kind in ("dict", "counter"):
        return dict(parts) if kind == "dict" else Counter(dict(parts))
    return deque(*parts) if kind == "deque" else _SEQUENCES[kind](parts)
