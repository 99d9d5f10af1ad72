"""Bring the buffers that a program is bound to up to date, and load the program."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwise.backends.strides import better_transposed
from shardwise.base.errors import Error
from shardwise.base.progress import loading_bar
from shardwise.capture.handle import view_of
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.narrow import narrow_form
from shardwise.compiler.compiled_function import CompiledFunction
from shardwise.compiler.executable import Executable
from shardwise.control import passes, ranks, schedule
from shardwise.control.buffer_store import SMALL_BYTES, BufferRecord
from shardwise.control.contents import await_values, fetched, has_room_for, in_a_file, read
from shardwise.control.narrow import as_held
from shardwise.control.outcomes import Outcome
from shardwise.ir.graph import PAGED, SLOT, aten
from shardwise.ir.narrow import PARTS, owner_of
from shardwise.kernels.portable import dumps
from shardwise.runtime.buffer import Buffer, Source, bytes_in_files, in_batches
from shardwise.runtime.local_executor import LocalExecutor
from shardwise.runtime.shard_ops import Named, ShardOp, ShardOps
from shardwise.runtime.stored import Stored
from shardwise.sharding.layout import Layout
from shardwise.sharding.shards import shard_of, shards_on

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

# The share of a GPU's memory. Larger weights wait for a plan, which may leave some out or refuse them.
MOST_PRELOADED = 0.8
BYTES_PLACED_AT_ONCE = 2**30  # of the host's tensors, each of which is dropped when the devices have it


def prepare(
    controller: "Controller",
    function: CompiledFunction,
    weights: Mapping[str, Lazy],
    others: Collection[Lazy] = (),
) -> None:
    """`weights` has the values that the compiled function is to read by name. It reads `others` in other ways."""
    executable = passes.compiled(controller, function)
    store, quantizers = controller.store, controller.compiler.quantizers
    weights = as_held(weights, function.graph)
    controller.make_room()
    uses_pages = any(name.startswith(PAGED) for name in executable.graph.state_inputs)
    if not (function.follows or uses_pages or controller.is_generating):
        free_pages(controller)
    if function.custom_ops and controller.has_workers:
        _unload_if_kernels_differ(controller, function)
    is_loaded = function in controller.programs.functions
    if not is_loaded:
        controller.assign_devices(executable.plan)
    origins = {
        name: quantizers[name].parameter if name in quantizers else name
        for name in executable.graph.state_inputs
    }
    values = {name: weights[origin] for name, origin in origins.items() if origin in weights}
    assert all(name in values for name in origins if name.endswith(PARTS))
    stale = [name for name, value in values.items() if store.resident.get(name) is not value]
    if not is_loaded:
        stale += [
            name
            for name in executable.graph.state_inputs
            if not name.startswith(SLOT) and not _is_as_planned(store.records.get(name), executable, name)
        ]
    unused = (name for name in store.resident if name not in quantizers and name not in origins)
    dead = [name for name in unused if _is_dead(controller, name)]
    stale, dead = ranks.agree_on_buffers(controller, stale, dead)
    if stale or dead:
        _evict(controller, [*stale, *dead], dead, {*others, *weights.values()})
        _place(controller, executable, {name: values.get(name) for name in stale})
    if function not in controller.programs.functions:

        def load() -> None:
            controller.programs.make_room_for(function)
            fuses = passes.fusing(controller, function)
            programs = executable.programs
            if function.needs and executable.plan.offload.state:
                programs = [replace(program, overlaps_step=True) for program in programs]
            controller.executor.load(function.key, programs, fuses, executable.is_short)
            controller.programs.mark_used(function)

        controller.do(load)
    controller.programs.mark_used(function)


def _is_as_planned(record: BufferRecord | None, executable: Executable, name: str) -> bool:
    value, is_offloaded = executable.graph.state_inputs[name], name in executable.graph.offloaded
    planned = value.shape, value.dtype, executable.layouts[name], is_offloaded
    return record is not None and (*record[:3], record.is_offloaded) == planned


def free_pages(controller: "Controller") -> None:
    if names := controller.store.paged:
        controller.do(lambda: controller.programs.drop_buffers(names))


def _unload_if_kernels_differ(controller: "Controller", function: CompiledFunction) -> None:
    """The workers have copies of the script's own ops, and of the globals that those read."""
    kernels = hashlib.sha256(dumps(function.custom_ops)).digest()
    if ranks.union(controller, "looks at its ops", ["changed"] * (kernels != function.sent_kernels)):
        controller.do(lambda: controller.programs.unload([function]))
    function.sent_kernels = kernels


def _is_dead(controller: "Controller", name: str) -> bool:
    """The parts of a quantized weight also end when something is written to it."""
    weight = controller.store.weights.get(owner := owner_of(name))
    storage = weight.storage() if weight else None
    return storage is None or (owner != name and not narrow_form(storage.value))


def _evict(controller: "Controller", names: Sequence[str], dead: Sequence[str], read: set[Lazy]) -> None:
    """Give another buffer to each value in these buffers that is still needed, and drop the `dead` buffers."""
    store = controller.store
    olds = {
        name: old for name in names if (old := store.resident.get(name)) and old.buffer and old.host is None
    }
    if olds:
        schedule.forget_recipes(controller)
        living = [view_of(handle).storage.value for handle in controller.living_handles()]
        living += [storage.before for storage in controller.written if storage.before]
        needed = {*read, *Trace(living, controller.checks).sources}
        names = ranks.union(
            controller, "keeps old weights", [name for name, old in olds.items() if old in needed]
        )
        copies = {name: store.new_name() for name in names}
        groups = [
            _on_shards(controller, olds[name], aten.clone.default, (Named(name),), new)
            for name, new in copies.items()
        ]
        if groups:
            controller.do(lambda: controller.executor.update(groups, {}))
        for name, new in copies.items():
            store.keep(olds[name], new, olds[name].buffer.layout)
    if dead:
        controller.do(lambda: controller.programs.drop_buffers(dead))


def _on_shards(
    controller: "Controller", like: Lazy, op: object, args: tuple[Named, ...], result: str = ""
) -> ShardOps:
    assert controller.compiler.mesh
    shards = shards_on(controller.compiler.mesh, like.meta.shape, like.buffer.layout)
    return ShardOps(
        {device: shard.shape for device, shard in shards.items()}, [ShardOp(op, args, {}, result)]
    )


def _place(controller: "Controller", executable: Executable, values: Mapping[str, Lazy | None]) -> None:
    """A buffer without a value is filled with zeros."""
    store, quantizers, mesh = controller.store, controller.compiler.quantizers, executable.plan.mesh
    await_values(controller, [value for value in values.values() if value and not value.buffer])
    is_for_inference = (
        controller.has_workers and controller.options.cluster.is_cpu and not executable.optimized
    )
    transposed = list(enumerate(map(better_transposed, executable.programs))) if is_for_inference else []
    buffers, records, on_devices, replaced = list[Buffer](), {}, dict[str, Lazy](), []
    for name, value in values.items():
        state_input, layout = executable.graph.state_inputs[name], executable.layouts[name]
        quantizer, is_offloaded = quantizers.get(name), name in executable.graph.offloaded
        borrows = value is not None and not (
            controller.owns or controller.has_workers or quantizer or value.buffer or is_offloaded
        )
        record = records[name] = BufferRecord(
            state_input.shape, state_input.dtype, layout, borrows, is_offloaded
        )
        is_there = store.records.get(name) == record and not borrows
        if value is not None and value.buffer and not quantizer and not isinstance(value.host, Tensor):
            on_devices[name], source = value, None
        else:
            source = _source(controller, value) if value else None
        replaced += [name] * (not is_there)
        if not is_there or name not in on_devices:
            columns = tuple(at for at, names in transposed if name in names)
            shards = shards_on(mesh, state_input.shape, layout)
            buffers.append(
                Buffer(
                    name,
                    state_input.dtype,
                    shards,
                    source,
                    borrows,
                    columns,
                    quantizer,
                    is_there,
                    is_offloaded,
                )
            )
    for name in replaced:  # in another layout, the old buffer must outlast the copy that is made from it
        if name in on_devices and on_devices[name].buffer.name == name:
            on_devices[name].host = fetched(controller, [on_devices[name]])[0]
            return _place(controller, executable, values)
    if replaced:
        controller.do(lambda: controller.programs.drop_buffers(replaced))
    if controller.may_train and any(values.values()):
        controller.protect()
    for batch in in_batches(buffers, BYTES_PLACED_AT_ONCE):
        placed = {buffer.name: None if buffer.name in on_devices else values[buffer.name] for buffer in batch}
        controller.do(partial(_place_batch, controller, batch, records, placed))
    if on_devices:
        _copy_in(controller, on_devices)
    if controller.owns and controller.has_workers and replaced and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _source(controller: "Controller", value: Lazy) -> Source:
    return value.host if value.host is not None else fetched(controller, [value])[0]


def _place_batch(
    controller: "Controller",
    buffers: Sequence[Buffer],
    records: Mapping[str, BufferRecord],
    values: Mapping[str, Lazy | None],
) -> None:
    store = controller.store
    for buffer in buffers:
        if not buffer.overwrites:
            store.forget(buffer.name)
    controller.executor.place(buffers)
    for buffer in buffers:
        store.records[buffer.name], value = records[buffer.name], values[buffer.name]
        if value is not None and buffer.quantizer:
            store.resident[buffer.name] = value
        elif value is not None:
            store.settle_in(value, buffer.name)
            _drop_host_copy(controller, value)


def _drop_host_copy(controller: "Controller", value: Lazy) -> None:
    if controller.may_train and isinstance(value.host, Tensor) and value.meta.nbytes > SMALL_BYTES:
        value.host = None


def _copy_in(controller: "Controller", values: Mapping[str, Lazy]) -> None:
    """Copy values from other buffers into those of these weights. A program gathers those in another layout."""
    store = controller.store
    apart = {
        name: value for name, value in values.items() if value.buffer.layout != store.records[name].layout
    }
    if apart:
        passes.reshard(controller, apart)
    groups = [
        _on_shards(controller, value, aten.copy_.default, (Named(name), Named(value.buffer.name)))
        for name, value in values.items()
        if name not in apart
    ]
    spent = [value.buffer.name for value in values.values() if value.buffer.freed is not None]

    def work() -> None:
        """The old buffers go at once, since the next pass may be queued before the accounts have let go of them."""
        if groups:
            controller.executor.update(groups, {})
        if spent:
            controller.executor.update([], {}, spent)

    controller.make_room()
    with Outcome(controller) as outcome:
        earlier = [(name, value, value.buffer, store.resident.get(name)) for name, value in values.items()]

        def undo(_: BaseException) -> None:
            for name, value, placed, old in earlier:
                if old:
                    store.settle_in(old, name)
                else:
                    store.resident.pop(name, None)
                value.buffer = placed

        outcome.undos.append(undo)
        controller.start(work, outcome.undos)
        for name, value in values.items():
            store.settle_in(value, name)


def refresh_weights(controller: "Controller") -> None:
    """Under ZeRO an optimizer leaves each device a part of each new weight. Gather those while Python goes on."""
    store = controller.store
    latest = {name: storage.value for name, weight in store.weights.items() if (storage := weight.storage())}
    stale = {
        name: value
        for name, value in latest.items()
        if value.buffer
        and value.buffer.freed is not None
        and store.records.get(name, ())[:2] == (value.meta.shape, value.meta.dtype)
    }
    if stale:
        _evict(controller, list(stale), (), set())
        _copy_in(controller, stale)


def place_operands(
    controller: "Controller",
    wanted: Sequence[tuple[Lazy, Layout]],
    contains: Callable[[Layout, Layout], bool],
    offloaded: Collection[Lazy],
) -> dict[Lazy, Lazy]:
    """Put values on the devices in these layouts, unless they lie in one that contains it.

    A value that has another buffer keeps that one, and a copy of it is returned.
    """
    store, mesh = controller.store, controller.compiler.mesh
    missing = [
        (value, layout)
        for value, layout in wanted
        if not (value.buffer and contains(value.buffer.layout, layout))
    ]
    await_values(controller, [value for value, _ in missing])
    buffers, copies = [], {value: Lazy(value.meta, None) for value, _ in missing if value.buffer}
    for value, layout in missing:
        assert mesh
        source = _source(controller, value)
        buffers.append(
            Buffer(
                store.new_name(),
                value.meta.dtype,
                shards_on(mesh, value.meta.shape, layout),
                source,
                is_offloaded=value in offloaded,
            )
        )

    def place() -> None:
        controller.executor.place(buffers)
        for (value, layout), buffer in zip(missing, buffers, strict=True):
            store.keep(copies.get(value, value), buffer.name, layout)
            if value not in copies:
                _drop_host_copy(controller, value)

    if buffers:
        controller.do(place)
    return copies


def evacuate(controller: "Controller") -> None:
    """Bring every value that lies on the devices alone to the host, and empty the devices."""
    store = controller.store
    values = {value.buffer.name: value for value in store.placed if value.buffer and value.host is None}
    names = ranks.union(controller, "moves its weights", list(values))
    records = {name: store.contents(name) for name in names}
    has_room = has_room_for(sum(item.value.nbytes for item in records.values()))
    for name, tensor in zip(names, read(controller, list(records.values())), strict=True):
        if name in values:
            values[name].host = tensor if has_room else in_a_file(tensor)

    def empty() -> None:
        controller.programs.unload(
            list(controller.programs.functions), [*store.records, *store.results, *store.freed]
        )
        store.clear()

    controller.do(empty)


def preload(controller: "Controller") -> None:
    """A lone GPU holds every weight whole, so those in files can load while the first call is recorded."""
    device, *others = controller.options.cluster.devices
    executor, store = controller.executor, controller.store
    if (
        others
        or controller.is_exact
        or controller.compiler.offload.weights
        or not (isinstance(executor, LocalExecutor) and executor.gpu)
    ):
        return
    latest = {name: storage.value for name, weight in store.weights.items() if (storage := weight.storage())}
    values = {name: value for name, value in as_held(latest).items() if isinstance(value.host, Stored)}
    buffers = [
        Buffer(name, value.meta.dtype, {0: shard_of(value.meta.shape)}, value.host)
        for name, value in values.items()
    ]
    room = MOST_PRELOADED * min(filter(None, [device.memory, *controller.compiler.free_bytes()]), default=0)

    def load() -> None:
        """If it fails, the weights are read again when they are needed, and that names the cause."""

        def report(nbytes: int) -> None:
            controller.check_open()
            bar(nbytes)

        with contextlib.suppress(Error, OSError), loading_bar(size) as bar:
            executor.place(buffers, report)
            for name, value in values.items():
                store.records[name] = BufferRecord(value.meta.shape, value.meta.dtype, ())
                store.settle_in(value, name)

    if (size := bytes_in_files(buffers, [0])) <= room:
        controller.preloading = controller.start(load, [])
