"""Have the devices run pending element-wise ops on their shards, in place where the old contents are not needed.

The ops that share tensors form a group, and all of a group's tensors take one layout. That is the gradient's, if
there is one, which is how ZeRO comes to divide an optimizer's state.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwise.capture.lazy import Lazy, Record, Trace
from shardwise.capture.numbers import name_of
from shardwise.capture.signature import Number
from shardwise.control import host_ops, offload, placing, ranks, schedule
from shardwise.control.buffer_store import RESULT, Placed
from shardwise.control.contents import fetched, loaded
from shardwise.control.outcomes import Outcome
from shardwise.ir.graph import aten
from shardwise.runtime.shard_ops import NARROW, Named, ShardOp, ShardOps
from shardwise.sharding.layout import REPLICATED, Layout, Split, stages_of, within_stage
from shardwise.sharding.shards import overlap, shards_on

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

# These round alike on every device, if they have no `alpha` and divide by no number.
_EXACT_OPS = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "clamp",
    "clone",
    "full",
    "where",
    "eq",
    aten._to_copy.__name__,
)


def _is_local(record: Record, controller: "Controller") -> bool:
    signature, is_exact = (
        record.signature,
        controller.is_exact or (controller.is_rewritten and record.is_inside),
    )
    if not (signature.is_element_wise and is_exact) or signature.is_update:
        return signature.is_element_wise
    name = name_of(signature)
    divides_by_number = name == "div" and type(signature.args[1]) is Number
    return name in _EXACT_OPS and "alpha" not in signature.kwargs and not divides_by_number


def needed_first(controller: "Controller", found: Trace, targets: Sequence[Lazy]) -> list[Lazy]:
    """The values to compute in another way, so that only element-wise ops are left."""
    whole, read = set[Record](), dict.fromkeys(targets)
    for record in reversed(found.records):
        if record in whole or not _is_local(record, controller):
            whole.add(record)
            whole.update(operand.record for operand in record.operands if operand.record)
        else:
            read |= dict.fromkeys(record.operands)
    return [value for value in read if value.record in whole]


def _key(value: Lazy) -> Hashable:
    return (value.record, value.index) if value.record else value


def _groups(found: Trace) -> list[list[Record]]:
    """The records that are connected by tensors with dimensions."""
    parents: dict[Any, Any] = {}

    def root(item: Any) -> Any:
        while parents.setdefault(item, item) is not item:
            parents[item] = item = parents[parents[item]]
        return item

    records = [record for record in found.records if record.signature.results[0].shape]
    for record in records:
        for operand in record.operands:
            if operand.meta.shape:
                parents[root(operand.record or operand)] = root(record)
    groups = defaultdict(list)
    for record in records:
        groups[root(record)].append(record)
    return list(groups.values())


def _sources(records: Sequence[Record]) -> list[Lazy]:
    operands = (operand for record in records for operand in record.operands)
    return list(dict.fromkeys(operand for operand in operands if operand.meta.shape and not operand.record))


def _layout(sources: Sequence[Lazy]) -> Layout | None:
    def preference(placed: Placed) -> tuple[bool, int]:
        return placed.is_gradient, sum(isinstance(part, Split) for part in placed.layout)

    buffers = [source.buffer for source in sources if source.buffer]
    return max(buffers, key=preference).layout if buffers else None


def _contains(layout: Layout, wanted: Layout) -> bool:
    """Whether each device has the shard that it would have in the wanted layout."""
    if layout == wanted:
        return True
    pairs = zip(within_stage(layout), within_stage(wanted), strict=True)
    return set(stages_of(layout)) >= set(stages_of(wanted)) and all(
        have in (want, REPLICATED) for have, want in pairs
    )


def run_on_shards(controller: "Controller", targets: Sequence[Lazy], commits: bool) -> None:
    """With `commits`, nothing but these values needs the earlier contents of the storages that they are written to."""
    groups, elsewhere, whole = list[tuple[list[Record], Layout]](), set[Record](), set[Record]()
    for records in _groups(Trace(targets)):
        layout = _layout(sources := _sources(records))
        fits = layout is not None and all(
            source.host is not None or _contains(source.buffer.layout, layout) for source in sources
        )
        if layout is None:
            elsewhere.update(records)
        elif fits or any(record.signature.is_update for record in records):
            groups.append((records, layout))
        else:
            whole.update(records)
    if on_host := [value for value in targets if value.record in elsewhere or not value.meta.shape]:
        host_ops.run_on_host(controller, Trace(on_host), on_host)
    if apart := [value for value in targets if value.record in whole]:
        schedule.compute_whole(controller, apart, ())
    if groups:
        _Writer(controller, [value for value in targets if value.record], commits).run(groups)


class _Writer:
    """`names` has the buffer of each value, by its `_key`. `free` has those that nothing needs after these ops."""

    def __init__(self, controller: "Controller", targets: Sequence[Lazy], commits: bool) -> None:
        self.controller, self.store, self.found = controller, controller.store, Trace(targets)
        self.targets = {_key(value): value for value in targets}
        self.names: dict[Hashable, str] = {}
        self.readers = Counter(_key(operand) for record in self.found.records for operand in record.operands)
        storages = [
            storage for storage in controller.written if commits and _key(storage.value) in self.targets
        ]
        self.earlier = {_key(storage.value): storage.before for storage in storages if not storage.link}
        self.free = {
            value for value in self.earlier.values() if value and value.buffer and not value.buffer.is_sum
        }
        self.overwritten: dict[str, Lazy] = {}
        self.temporaries: set[str] = set()
        self.layouts: dict[Hashable, Layout] = {}
        self.ops: list[ShardOp] = []

    def run(self, groups: Sequence[tuple[list[Record], Layout]]) -> None:
        controller, mesh = self.controller, self.controller.compiler.mesh
        assert mesh
        controller.protect()
        scalars = [source for source in self.found.sources if not source.meta.shape]
        fetched(controller, [source for source in scalars if source.host is None])
        storages = offload.offloaded_state(controller)
        state = {value for storage in storages for value in (storage.value, storage.before) if value}
        copies = placing.place_operands(
            controller,
            [(source, layout) for records, layout in groups for source in _sources(records)],
            _contains,
            state,
        )
        numbers = {self._name(source): (source.host, source) for source in scalars}
        for record in self.found.records:
            if not record.signature.results[0].shape:
                self._add(record, ())
        shared, written = self.ops, [ShardOps(dict.fromkeys(range(mesh.size), ()), self.ops)]
        kept = list(self.temporaries.difference(numbers))
        for records, layout in groups:
            shards, self.ops = shards_on(mesh, records[0].signature.results[0].shape, layout), []
            for source in _sources(records):
                self._bring(copies.get(source, source), source, layout, shards)
            for record in records:
                self._add(record, layout)
            made = ((record, index) for record in records for index in range(len(record.signature.results)))
            leaving = (
                tuple(self.names[key] for key in made if self.targets.get(key) in state) if state else ()
            )
            written.append(
                ShardOps({device: shard.shape for device, shard in shards.items()}, self.ops, leaving)
            )
        freed = ranks.agree_on_work(controller, "updates weights", len(self.found.records))
        controller.make_room()

        def work() -> None:
            given: dict[str, Tensor] = {name: loaded(*source) for name, source in numbers.items()}
            controller.executor.update(written if shared else written[1:], given, freed)

        with Outcome(controller) as outcome:
            controller.start(work, outcome.undos)
            self.store.freed += kept
            self._enter(outcome)

    def _name(self, value: Lazy) -> str:
        return self._new(_key(value))

    def _new(self, key: Hashable) -> str:
        name = self.names[key] = self.store.new_name()
        self.temporaries.add(name)
        return name

    def _bring(self, holder: Lazy, source: Lazy, layout: Layout, shards: Any) -> None:
        """`holder` has the source's contents in a buffer from which each device can take its own shard."""
        mesh, placed = self.controller.compiler.mesh, holder.buffer
        if placed.layout == layout and holder is source:
            self.names[source] = placed.name
            return
        assert mesh
        held = shards_on(mesh, source.meta.shape, placed.layout)
        pieces = {device: overlap(held[device], shard) for device, shard in shards.items()}
        self.ops.append(ShardOp(NARROW, (Named(placed.name), pieces), {}, self._name(source)))

    def _is_spare(self, value: Lazy) -> bool:
        """Whether the op that is being added is the last to need the value's buffer."""
        key = _key(value)
        is_ours = (
            self.names[key] in self.temporaries or self.names[key] in self.overwritten or value in self.free
        )
        return is_ours and not self.readers[key] and key not in self.targets

    def _add(self, record: Record, layout: Layout) -> None:
        signature, keys = record.signature, [_key(operand) for operand in record.operands]
        self.readers.subtract(keys)
        names, result = [self.names[key] for key in keys], ""
        for index, at in enumerate(signature.written):
            operand = record.operands[at]
            if (layout or operand.meta.shape) and self._is_spare(operand):
                self.names[record, index] = names[at]
                if names[at] not in self.temporaries:
                    self.overwritten.setdefault(names[at], operand)
            else:
                self.ops.append(
                    ShardOp(aten.clone.default, (Named(names[at]),), {}, self._new((record, index)))
                )
                names[at] = self.names[record, index]
        args, kwargs = signature.bind(list(map(Named, names)), record.numbers)
        kwargs.pop("device", None)
        op, home = signature.op, None if signature.written else self._home((record, 0), layout)
        if home and op in (aten._to_copy.default, aten.clone.default):
            op, args, kwargs = aten.copy_.default, (Named(home), args[0]), {}
            self.names[record, 0], home = home, None
        elif not signature.written:
            result = self._new((record, 0))
        made = {self.names[record, index] for index in range(len(signature.results))}
        shaped = [operand for operand in record.operands if operand.meta.shape]
        dead = {
            self.names[_key(value)] for value in shaped if self._is_spare(value)
        } & self.temporaries - made
        rounds = self.controller.is_exact and op is not aten.clone.default
        self.ops.append(ShardOp(op, args, kwargs, result, tuple(sorted(dead)), rounds))
        if home:
            self.ops.append(ShardOp(aten.copy_.default, (Named(home), Named(result)), {}, "", (result,)))
            self.names[record, 0] = home
        self.layouts |= {(record, index): layout for index in range(len(signature.results))}
        unread = [(record, index) for index in range(len(signature.results)) if signature.results[0].shape]
        unread = [key for key in unread if not self.readers[key] and key not in self.targets]
        if gone := tuple(self.names[key] for key in unread if self.names[key] in self.temporaries):
            self.ops[-1] = self.ops[-1]._replace(dead=(*self.ops[-1].dead, *gone))

    def _home(self, key: Hashable, layout: Layout) -> str | None:
        """The buffer that held the storage's earlier value, if the new one can go straight there."""
        old, new = self.earlier.get(key), self.targets.get(key)
        if old is None or new is None or old not in self.free or self.readers[old] or not new.meta.shape:
            return None
        fits = (old.buffer.layout, old.meta.shape, old.meta.dtype) == (layout, new.meta.shape, new.meta.dtype)
        if not fits or old.buffer.name in self.overwritten:
            return None
        self.overwritten[old.buffer.name] = old
        return old.buffer.name

    def _enter(self, outcome: Outcome) -> None:
        store = self.store
        moved = {name: (old, old.buffer) for name, old in self.overwritten.items()}
        holders = {self.names[key]: (key, value) for key, value in self.targets.items()}
        for name, (old, _) in moved.items():
            old.buffer = None
            if not name.startswith(RESULT):
                store.resident.pop(name, None)
        for name, (key, value) in holders.items():
            if name not in moved:
                outcome.on_devices(value, name, self.layouts[key])
                continue
            outcome.enter(value).buffer = moved[name][1]
            store.placed.add(value)
            if not name.startswith(RESULT):
                store.resident[name] = value
        # A gradient's buffer must be free for the next pass while this work is still under way.
        restored = {name: pair for name, pair in moved.items() if not pair[1].is_gradient}

        def undo(_: BaseException) -> None:
            for name, (old, placed) in restored.items():
                old.buffer = placed
                if not name.startswith(RESULT):
                    store.resident[name] = old

        outcome.undos.append(undo)
