"""Plain tensors that share elements become views of one storage, so that a write to one still shows in the others."""

import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from shardwise.base import torch_compat
from shardwise.base.foreign_memory import is_writable_elsewhere
from shardwise.capture.adoption import make_handle
from shardwise.capture.handle import Storage, View, view_of, wrap
from shardwise.capture.links import WATCHED, SharedWithArrays, Watch, memory_id
from shardwise.capture.on_host import is_dense
from shardwise.capture.signature import meta_of
from shardwise.capture.tape import Tape


def aliases_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The other tensors on their memory, such as an earlier `state_dict`. Only a search of the heap can find those.

    Memory that a `Parallel` watches is left out, since that has aliases of its own.
    """
    shared = {(memory_id(tensor), tensor.dtype) for tensor in tensors if torch_compat.has_aliases(tensor)}
    shared, known = {pair for pair in shared if pair[0] not in WATCHED}, set(map(id, tensors))
    return [
        item
        for item in (gc.get_objects() if shared else ())
        if type(item) in (Tensor, nn.Parameter) and id(item) not in known
        if is_dense(item) and item.is_leaf
        if (memory_id(item), item.dtype) in shared
    ]


def _loans(tensors: Sequence[Tensor], aliases: Sequence[Tensor]) -> dict[Tensor, Callable[[], bool]]:
    """The tensors whose memory NumPy or DLPack has, each with a test of whether that is still so."""
    holders = [holder for holder in gc.get_referrers(*aliases) if holder is not aliases] if aliases else []
    # The collector does not know arrays, so a tensor that only an array holds seems to have no holder.
    held = {id(item) for holder in holders for item in gc.get_referents(holder)}
    bases = {id(torch_compat.base_of(tensor)) for tensor in (*tensors, *aliases)}
    lone = [tensor for tensor in tensors if not torch_compat.has_aliases(tensor)]
    loans = {}
    for tensor in (tensor for tensor in (*lone, *aliases) if id(tensor) not in bases):
        if torch_compat.is_shared_in_cpp(tensor) and not tensor.requires_grad:
            loans[tensor] = _while(tensor, torch_compat.is_shared_in_cpp)
    for alias in aliases:
        if id(alias) not in held and id(alias) not in bases and not alias.untyped_storage().resizable():
            loans[alias] = _while(alias, lambda _: True)
    return loans


def _while(tensor: Tensor, holds: Callable[[Tensor], bool]) -> Callable[[], bool]:
    reference = weakref.ref(tensor)
    return lambda: (living := reference()) is not None and holds(living)


def watch_aliases(tensors: Sequence[Tensor]) -> list[Watch]:
    """Start to watch these tensors' other aliases. The watches last only while something holds them."""
    aliases = aliases_of(tensors)
    loans = _loans(tensors, aliases)
    watches = {key: WATCHED.setdefault(key, Watch()) for key in map(memory_id, (*aliases, *loans))}
    for alias in aliases:
        watches[memory_id(alias)].follow(alias)
    for tensor, lasts in loans.items():
        watches[memory_id(tensor)].loans.append(lasts)
    return list(watches.values())


def adopt_with_aliases(tape: Tape, tensors: Sequence[Tensor]) -> None:
    """Make handles of plain tensors, and of all others that overlap them. Arrays keep sharing their memory."""
    aliases = aliases_of(tensors)
    loans = _loans(tensors, aliases)
    lent, aliases = set(map(memory_id, loans)), [alias for alias in aliases if alias not in loans]
    views = _overlapping_views(tape, [*tensors, *aliases])
    for tensor in (*(alias for alias in aliases if id(alias) in views), *tensors):
        make_handle(tape, tensor, views.get(id(tensor)))
    for storage in {view_of(tensor).storage for tensor in tensors}:
        is_lent = memory_id(memory := storage.value.host) in lent
        if is_lent or is_writable_elsewhere(memory):
            storage.link, tape.lent[storage] = SharedWithArrays(memory, is_lent), None
            storage.value = storage.link.synced


def separate(tape: Tape, weights: Sequence[Tensor]) -> bool:
    """Give storages of their own to weights that are all that is left of a flat one, so that each can be divided.

    Returns whether there were any.
    """
    storages = {view_of(weight).storage for weight in weights if view_of(weight).parent}
    sharers, own, found = defaultdict[Storage, list[Tensor]](list), set(map(id, weights)), False
    for handle in tape.living_handles() if storages else ():
        sharers[view_of(handle).storage].append(handle)
    for storage in (storage for storage in storages if not storage.link):
        handles = sorted(sharers[storage], key=Tensor.storage_offset)
        are_apart = all(_end_of(one) <= other.storage_offset() for one, other in itertools.pairwise(handles))
        if are_apart and all(id(handle) in own and view_of(handle).parent for handle in handles):
            for handle in handles:
                tape.rebase(view_of(handle))
                tape.note(handle)
            found = True
    return found


def _overlapping_views(tape: Tape, tensors: Sequence[Tensor]) -> dict[int, View]:
    """By their ids, the views for those of the tensors that overlap."""
    by_memory, views = defaultdict(list), dict[int, View]()
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        by_memory[memory_id(tensor), tensor.dtype].append(tensor)
    for sharers in (sharers for sharers in by_memory.values() if len(sharers) > 1):
        sharers.sort(key=lambda tensor: (tensor.storage_offset(), -tensor.numel()))
        ends = list(itertools.accumulate(map(_end_of, sharers), max))
        starts = [at for at in range(1, len(sharers)) if sharers[at].storage_offset() >= ends[at - 1]]
        for first, stop in itertools.pairwise([0, *starts, len(sharers)]):
            views |= _views_of_group(tape, sharers[first:stop], ends[stop - 1]) if stop - first > 1 else {}
    return views


def _views_of_group(tape: Tape, group: Sequence[Tensor], end: int) -> dict[int, View]:
    """The storage is the first tensor if that covers the others, so that a weight keeps its shape."""
    first, start = group[0].detach(), int(group[0].storage_offset())
    if first.numel() != end - start or _end_of(first) != end:
        first = first.as_strided((end - start,), (1,), start)
    whole, views = wrap(tape.new_view(tape.from_host(first), first.device)), {}
    for tensor in group:
        offset = tensor.storage_offset() - start
        is_whole = meta_of(tensor) is meta_of(first) and not offset
        views[id(tensor)] = view_of(
            whole if is_whole else whole.as_strided(tensor.shape, tensor.stride(), offset)
        )
    return views


def _end_of(tensor: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1
