"""Which values of an optimizer wait in host memory, and what leaves the devices when a plan offloads more."""

from typing import TYPE_CHECKING

from shardwise.capture.handle import Handle, Storage, view_of
from shardwise.control import ranks
from shardwise.control.contents import fetched

if TYPE_CHECKING:
    from shardwise.control.controller import Controller


def offloaded_state(controller: "Controller") -> list[Storage]:
    offload, storages = controller.compiler.offload, list[Storage]()
    for optimizer in list(controller.optimizers) if offload.state else ():
        for parameter, state in optimizer.state.items():
            weight = view_of(parameter).storage.weight if isinstance(parameter, Handle) else None
            if weight and offload.has_state(weight.name):
                storages += (
                    view_of(item).storage for item in state.values() if isinstance(item, Handle) and item.ndim
                )
    return storages


def make_way(controller: "Controller") -> None:
    """The new program needs the memory before any step or placing would have moved these."""
    store, offload = controller.store, controller.compiler.offload
    controller.do(lambda: controller.programs.unload(list(controller.programs.functions)))
    values = (value for storage in offloaded_state(controller) for value in (storage.value, storage.before))
    names = {value.buffer.name for value in values if value and value.buffer} & store.results.keys()
    if state := ranks.union(controller, "offloads state", sorted(names)):
        controller.do(lambda: controller.executor.move_to_host(state))
    weights = [
        name
        for name, record in store.records.items()
        if name in store.resident and not record.is_offloaded and offload.has_weight(name, len(record.shape))
    ]
    for name in weights:
        if (value := store.resident[name]).buffer and value.host is None:
            value.host = fetched(controller, [value])[0]
    controller.do(lambda: controller.programs.drop_buffers(weights))
