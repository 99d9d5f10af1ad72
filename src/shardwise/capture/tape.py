"""The tape on which the ops on handles are recorded. A plain one computes on the host whatever Python reads."""

import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture import dispatch
from shardwise.capture.assertions import NeedsContents, passing_value, require
from shardwise.capture.handle import Handle, Storage, View, view_of
from shardwise.capture.interpret import Interpreter
from shardwise.capture.lazy import SERIALS, UNORDERED, Lazy, Record, Trace
from shardwise.capture.links import Loan, Mirror, memory_id
from shardwise.capture.modes import THREAD, isolated
from shardwise.capture.signature import CPU, Meta, Signature, meta_of
from shardwise.capture.views import written_through
from shardwise.ir.graph import aten
from shardwise.sharding.shards import shard_of

MOST_DRAWS = 2**14  # that a backward pass may want to repeat
MOST_DERIVATIVES = 16


class Tape:
    """`fresh` has the handles that may be pending and `settled` the others. No list here keeps a handle alive."""

    dispatch, apply = dispatch.dispatch, dispatch.apply

    def __init__(self) -> None:
        self.fresh: list[weakref.ref[Tensor]] = []
        self.settled: list[weakref.ref[Tensor]] = []
        self.written = weakref.WeakKeyDictionary[Storage, None]()  # those that have a `before`
        self.lent = weakref.WeakKeyDictionary[Storage, None]()
        self.parts = weakref.WeakSet[Lazy]()  # those that the script has cut out of finished values
        self.checks: list[Record] = []  # the assertions that have not run yet
        # By the id of a plain tensor: the model's weights, and what the latest calls have met.
        self.weight_mirrors: dict[int, View] = {}
        self.mirrors: dict[int, View] = {}
        self.imports = weakref.WeakKeyDictionary[Lazy, Lazy]()  # the values of other tapes
        self.draws = LRUCache[int, tuple[int, Lazy, int]](MOST_DRAWS)  # by ticket: the call, seed and stream
        # The module that was running, from each autograd node's number on.
        self.modules: list[tuple[int, str]] = []
        self.call = self.latest = 0  # the number of the latest call, and the serial of the latest record
        self.has_read = False  # whether that call's Python has seen any contents, or has drawn on the host
        self.is_bridged = False  # whether that call had CUDA's autocast
        self.parameters: set[Lazy] = set()  # those that no `weight` marks as such
        self.made: list[weakref.ref[Tensor]] | None = None  # a list gets the handles that leave `fresh`
        self.derivatives = LRUCache[Hashable, Any](MOST_DERIVATIVES)  # of capture/derivatives.py
        self.may_have_hooks = False  # whether the script has had a node of autograd's graph in its hands
        self.unversioned_write = -1  # a serial from the time of the latest
        self._original: Record | None = None
        self._most_settled = 1024

    def note(self, handle: Tensor) -> None:
        self.fresh.append(weakref.ref(handle))

    def note_storage(self, storage: Storage) -> None:
        """A storage has become pending although nothing wrote to it."""
        self.written[storage] = None

    def record(self, signature: Signature, operands: Sequence[Lazy], numbers: Sequence[Any] = ()) -> Record:
        scope = THREAD.scope
        record = Record(signature, operands, numbers, self.call, scope and scope.module())
        self.latest = record.serial
        if (node := torch_compat.next_autograd_number() - 1) != THREAD.latest_node:
            # Between an in-place op's node and the op itself, autograd may copy the operand, with another node.
            is_original = node == THREAD.latest_node + 2 and signature.op is aten.clone.default
            record.node = None if torch_compat.saving_hooks(True) else node
            THREAD.latest_node, self._original = node, record if is_original else None
        elif self._original and signature.written and self._original.node == node:
            record.node, record.original, self._original = node - 1, self._original, None
        return record

    def new_view(self, value: Lazy, device: torch.device = CPU, meta: Meta | None = None) -> View:
        return View(Storage(self, value), meta or value.meta, device)

    def from_host(self, tensor: Tensor) -> Lazy:
        """Nothing may write to the tensor from now on."""
        return Lazy(meta_of(tensor), None, host=tensor)

    def current(self, view: View) -> Lazy:
        """The view's contents at this moment."""
        storage = view.storage
        if storage.link is not None:
            storage.link.refresh(storage)
        if view.parent is None:
            value = storage.value
        else:
            if view.root is not storage.value:
                node = THREAD.latest_node  # a new node is that of the op which reads the view
                record = storage.tape.record(view.signature, [storage.tape.current(view.parent)])
                THREAD.latest_node, record.node = node, None
                view.root, view.value = storage.value, Lazy(view.meta, record, view.index)
            value = view.value
        if storage.tape is self:
            return value
        if value not in self.imports:
            self.imports[value] = Lazy(value.meta, None, host=storage.tape.read([value])[0])
        return self.imports[value]

    def write(self, view: View, new: Lazy) -> None:
        storage = view.storage
        if storage.is_unversioned:
            self.unversioned_write = next(SERIALS)
        if storage.link is not None and storage.link.is_loan and not storage.link.is_in_use:
            storage.link.refresh(storage)
            storage.link = None
        new = written_through(view, self.current, new, self.apply)
        is_temporary = THREAD.scope and storage.value.record and storage.value.record.is_inside
        if storage.before is None and (storage.link or storage.weight or not is_temporary):
            storage.before, self.written[storage] = storage.value, None
        storage.value, new.weight = new, storage.weight
        if storage.link is not None and not (THREAD.scope and THREAD.scope.defers(storage)):
            self.write_back([storage])

    def write_back(self, storages: Sequence[Storage]) -> None:
        """Bring the plain tensors that these storages are linked to up to date."""
        changed = [storage for storage in storages if storage.value is not storage.link.synced]
        for storage, contents in zip(changed, self.read([storage.value for storage in changed]), strict=True):
            storage.link.write_back(storage, contents)
            self.mark_committed(storage)

    def rebase(self, view: View) -> None:
        """Give a view a storage of its own, so that the larger value which it shows a part of need not be kept."""
        view.storage, view.parent = Storage(self, self.current(view)), None
        del view.root, view.value

    def mark_committed(self, storage: Storage) -> None:
        storage.before = None
        self.written.pop(storage, None)

    def discard_write(self, storage: Storage) -> None:
        if storage.before is not None:
            storage.value = storage.before
        self.mark_committed(storage)

    def mirror(self, plain: Tensor, position: int = UNORDERED) -> View:
        """The view that stands for a plain tensor. Within a call, one tensor has one view."""
        scope, key = THREAD.scope, id(plain)
        view = self.weight_mirrors.get(key) or (self.mirrors.get(key) if scope else None)
        if view is not None and (view.storage.weight or not view.storage.link.has_changed()):
            return view
        if view is not None and view.storage.value is not view.storage.link.synced:
            return view
        if scope:
            scope.write_back(memory_id(plain))
        link = Mirror(plain, position)
        view = View(Storage(self, link.synced), link.synced.meta, plain.device, int(plain.storage_offset()))
        view.storage.link = link
        if scope:
            self.mirrors[key] = view
        if plain.requires_grad and not plain.is_cpu and torch.is_grad_enabled():
            _give_plain_gradients(plain)
        return view

    def expose(self, view: View) -> Tensor:
        """The view as a plain tensor whose writes reach the storage, for code that needs memory."""
        storage, whole = view.storage, view.whole
        if storage.link is None or not storage.link.plain.is_cpu:
            (memory,) = self.contents([whole])
            storage.link, self.lent[storage] = Loan(memory, storage.value), None
        self.write_back([storage])
        with isolated():
            return view.over(storage.link.plain.detach())

    def recall_loans(self) -> None:
        """Forget the copies that no array uses any more."""
        for storage in list(self.lent):
            if storage.link is not None and storage.link.is_loan:
                storage.link.refresh(storage)
                storage.link = storage.link if storage.link.is_in_use else None
            if storage.link is None:
                del self.lent[storage]

    def copied(self, view: View, memo: dict[Any, Any]) -> View:
        """For `copy.deepcopy`, under which the views of one storage stay views of one storage."""
        if view not in memo:
            if view.parent is None:
                twin = self.new_view(
                    self.apply(aten.clone.default, self.current(view)), view.device, view.meta
                )
            else:
                parent = self.copied(view.parent, memo)
                twin = View(parent.storage, view.meta, view.device, view.offset - view.whole.offset)
                twin.parent, twin.signature = parent, view.signature
                twin.index, twin.root = view.index, view.root
            memo[view] = twin
        return memo[view]

    def contents(self, views: Sequence[View], device: torch.device = CPU) -> list[Tensor]:
        """New plain tensors with the views' contents, laid out as in eager unless their elements overlap."""
        tensors = self.read([self.current(view) for view in views])
        with isolated():
            return [
                view.meta.empty(device).copy_(tensor) for tensor, view in zip(tensors, views, strict=True)
            ]

    def read(self, values: Sequence[Lazy]) -> list[Tensor]:
        """The values as tensors on the host, which nothing may write to."""
        if THREAD.scope and not THREAD.scope.may_read:
            raise NeedsContents
        self.has_read |= bool(THREAD.scope and values)
        try:
            return self.fetch(values) if values else []
        except Error as error:
            if THREAD.scope:
                THREAD.scope.refusal = THREAD.scope.refusal or error
            raise

    def fetch(self, values: Sequence[Lazy]) -> list[Tensor]:
        trace = Trace(values)
        if any(source.host is None for source in trace.sources):
            raise NeedsContents
        with isolated():
            return Interpreter(trace, values)(_on_host)

    def has_contents(self, view: View) -> bool:
        """False within a call that is only recorded, for a value that depends on its stand-ins."""
        sources = Trace([self.current(view)]).sources if THREAD.scope else ()
        return all(
            source.buffer
            or source.host is not None
            or (source.failure and not isinstance(source.failure, NeedsContents))
            for source in sources
        )

    def before_replacing(self, storage: Storage) -> None:
        """Called before a handle of this storage is given another."""

    def move_to_host(self, view: View) -> None:
        """Free the devices' memory of a result that the user wants on the CPU."""

    def is_on_host(self, value: Lazy) -> bool:
        """Whether the value follows from the host's data alone, so that reading it ends no graph."""
        sources = Trace([value]).sources
        return all(source.host is not None and not self.is_parameter(source) for source in sources)

    def is_parameter(self, value: Lazy) -> bool:
        return value in self.parameters or (value.weight is not None and value.weight.is_parameter)

    def truth(self, handle: Tensor) -> bool:
        """A branch that only raises stays an assertion in the graph, which then need not end."""
        view = view_of(handle)
        if THREAD.scope and handle.numel() == 1:
            passing = passing_value(sys._getframe(2))
            if passing is not None and not self.is_on_host(self.current(view)):
                require(handle != 0 if passing else handle == 0, "")
                return passing
        (contents,) = self.contents([view])
        with isolated():
            return bool(contents)

    def agreed(self, seed: int) -> int:
        """The seed that all ranks use."""
        return seed

    def end_backward(self, root: Lazy | None, first_serial: int, keeps_graph: bool) -> None:
        """Called after a backward pass that has recorded ops here, with serials from `first_serial` on."""

    def pending_handles(self) -> Iterator[tuple[Tensor, bool]]:
        """The living handles whose storage is pending, each with whether Python holds it, and not only autograd."""
        count, kept, earlier = len(self.fresh), list[weakref.ref[Tensor]](), list[weakref.ref[Tensor]]()
        for reference in self.fresh[:count]:
            handle = reference()
            if isinstance(handle, Handle) and (storage := view_of(handle).storage).tape is self:
                (kept if storage.value.record else earlier).append(reference)
        self.fresh[:count], handle = kept, None
        self.settled += earlier
        if self.made is not None:
            self.made += earlier
        if len(self.settled) > self._most_settled:
            self.settled = list({id(known): known for known in self.settled if known() is not None}.values())
            self._most_settled = 1024 + 2 * len(self.settled)
        for reference in kept:
            is_held = torch_compat.is_held_by_python(reference)
            if (handle := reference()) is not None:
                yield handle, is_held

    def living_handles(self) -> list[Tensor]:
        found = (reference() for reference in (*self.fresh, *self.settled))
        unique = {id(handle): handle for handle in found if isinstance(handle, Handle)}
        return [handle for handle in unique.values() if view_of(handle).storage.tape is self]


def _on_host(value: Lazy) -> Tensor:
    if isinstance(value.host, Tensor):
        return value.host
    return value.host.read(shard_of(value.meta.shape), torch.empty(value.meta.shape, dtype=value.meta.dtype))


def _give_plain_gradients(plain: Tensor) -> None:
    """A handle is no gradient for a GPU's tensor, since PyTorch takes it for one on the CPU."""

    def fetched(gradient: Tensor, device: torch.device = plain.device) -> Tensor:
        is_handle = isinstance(gradient, Handle)
        return (
            view_of(gradient).storage.tape.contents([view_of(gradient)], device)[0] if is_handle else gradient
        )

    if not any(
        getattr(hook, "__code__", None) is fetched.__code__ for hook in torch_compat.gradient_hooks(plain)
    ):
        plain.register_hook(torch.utils.hooks.unserializable_hook(fetched))
