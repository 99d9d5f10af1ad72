"""Whether code outside PyTorch can write to the memory that a tensor has from it, as after `torch.from_numpy`.

To Python, such a storage looks like that of a loaded checkpoint, which is too large to compare at each call. Only the
C++ objects tell them apart, so we read a few of their words. Probes first confirm that they are laid out as we expect.
"""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.base import torch_compat

_Words = ctypes.c_size_t * 5
DATA, DELETER, CONTEXT = 2, 3, 4  # the words of a `StorageImpl`
OWNER, FUNCTIONS = 1, slice(3, 5)  # those of the `std::function` that `from_blob` keeps as the context


class _Marks(NamedTuple):
    deleter: int  # of all memory that came through `from_blob`
    releases: list[list[int]]  # the functions that release a Python object


def is_writable_elsewhere(tensor: Tensor) -> bool:
    """Whether another process, another library or a living array may write to the tensor's memory."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return True
    if storage.resizable() or not storage.nbytes():
        return False
    if (marks := _marks()) is None:
        return True
    words = _Words.from_address(torch_compat.storage_id(storage))
    if words[DELETER] != marks.deleter:
        return False
    context = _Words.from_address(words[CONTEXT])
    return context[FUNCTIONS] not in marks.releases or _has_other_holders(context[OWNER])


def _has_other_holders(address: int) -> bool:
    """Follow an array to the object that owns its memory. Each must be held only by the one before it."""
    owner: Any = ctypes.cast(address, ctypes.py_object).value
    unheld = object()
    while sys.getrefcount(owner) == sys.getrefcount(unheld) + 1:
        if not isinstance(owner, np.ndarray):
            return not isinstance(owner, (bytes, bytearray, ctypes.Array))
        if owner.flags.owndata:
            return False
        owner = owner.base
    return True


@functools.cache
def _marks() -> _Marks | None:
    array, buffer = np.zeros(1), bytearray(1)
    with torch_compat.without_dispatch_modes():
        probes = [(array, torch.from_numpy(array)), (buffer, torch.frombuffer(buffer, dtype=torch.uint8))]
    found = [_Words.from_address(torch_compat.storage_id(probe.untyped_storage())) for _, probe in probes]
    if found[0][DATA] != array.ctypes.data or found[0][DELETER] != found[1][DELETER]:
        return None
    contexts = [_Words.from_address(words[CONTEXT]) for words in found]
    releases = [
        context[FUNCTIONS]
        for (owner, _), context in zip(probes, contexts, strict=True)
        if context[OWNER] == id(owner)
    ]
    return _Marks(found[0][DELETER], releases)
