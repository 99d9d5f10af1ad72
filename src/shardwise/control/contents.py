"""Bring values to the host, wherever they lie, and hash them."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise.base.errors import Error, describe
from shardwise.capture.interpret import Interpreter
from shardwise.capture.interrupts import wait_for
from shardwise.capture.lazy import Awaited, Lazy, Trace
from shardwise.capture.modes import isolated
from shardwise.cluster.memory import free_bytes
from shardwise.control.buffer_store import SMALL_BYTES, Contents, Elsewhere, OnDevices, contents_of
from shardwise.kernels.memory import host_bytes
from shardwise.sharding.shards import shard_of

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

BYTES_READ_AT_ONCE = 2**27
CPU = torch.device("cpu")
FORKED = (
    "the devices belong to the parent of this forked process; call `.cpu()` on its tensors before the fork"
)
_HASHES = WeakKeyDictionary[Lazy, str]()


def as_failure(error: BaseException) -> Error:
    """A copy without the traceback, whose frames would keep much alive."""
    return (
        type(error)(*error.args)
        if isinstance(error, Error)
        else Error(f"this was not computed ({describe(error)})")
    )


def fail(value: Lazy, error: BaseException) -> None:
    value.record = value.recipe = value.host = value.buffer = None
    value.failure = as_failure(error)


def check(value: Lazy) -> None:
    if value.failure:
        raise as_failure(value.failure)


def on_host(value: Lazy) -> Tensor:
    """The contents of a value that has a `host`. If it is awaited, its work must have succeeded or be about to."""
    return loaded(value.host, value)


def loaded(host: object, value: Lazy) -> Tensor:
    if isinstance(host, Awaited):
        return host.results.result()[host.position]
    return host if isinstance(host, Tensor) else whole(Elsewhere(value.meta.value, host))  # type: ignore[arg-type]


def await_values(controller: "Controller", values: Sequence[Lazy]) -> None:
    for value in values:
        if isinstance(awaited := value.host, Awaited):
            if error := wait_for(awaited.results):
                controller.raise_failure()
                fail(value, error)
            else:
                value.host = awaited.results.result()[awaited.position]
        check(value)


def computed(controller: "Controller", tensors: Sequence[Tensor]) -> list[Lazy]:
    """The values of these tensors, which are then on the host or in buffers of their own."""
    values = [controller.value_of(tensor) for tensor in tensors]
    controller.compute(values)
    await_values(controller, values)
    return values


def locate(controller: "Controller", tensors: Sequence[Tensor]) -> list[Contents]:
    """Where to take the tensors' contents from. Every rank gives the same answer."""
    return [
        contents_of(value) if value.buffer and controller.owns else Elsewhere(value.meta.value, value.host)
        for value in computed(controller, tensors)
    ]


def fetched(controller: "Controller", values: Sequence[Lazy]) -> list[Tensor]:
    """The contents of values that have been computed. Nothing may write to them."""
    await_values(controller, values)
    missing = list(dict.fromkeys(value for value in values if value.host is None))
    found = dict(zip(missing, read(controller, [contents_of(value) for value in missing]), strict=True))
    for value, tensor in found.items():
        value.host = tensor if value.meta.nbytes <= SMALL_BYTES else None
    return [found[value] if value in found else on_host(value) for value in values]


def in_forked_child(values: Sequence[Lazy]) -> list[Tensor]:
    """A data loader's worker can read what follows from the host's memory alone."""
    found = Trace(values)
    for source in found.sources:
        check(source)
        if source.host is None or (isinstance(source.host, Awaited) and not source.host.results.done()):
            raise Error(FORKED)
    needed = [operand for record in found.records for operand in record.operands if operand.record]
    needed = [*values, *(value for value in needed if not value.record.signature.is_view)]  # type: ignore[union-attr]
    with isolated():
        for value, tensor in zip(needed, Interpreter(found, needed)(on_host), strict=True):
            value.host, value.record = tensor, None
    return [value.host for value in values]


def move_to_host(controller: "Controller", value: Lazy) -> None:
    (tensor,) = controller.read([value])
    value.host = tensor.cpu()
    value.buffer = value.buffer if value.buffer and value.buffer.freed is None else None


def read(controller: "Controller", items: Sequence[Contents]) -> Iterator[Tensor]:
    """New tensors on the CPU, a few at a time."""
    start = 0
    while start < len(items):
        stop, size = start, 0
        while stop < len(items) and size < BYTES_READ_AT_ONCE:
            stop, size = stop + 1, size + items[stop].value.nbytes
        found = iter(
            _read_buffers(controller, [item for item in items[start:stop] if isinstance(item, OnDevices)])
        )
        for item in items[start:stop]:
            yield next(found) if isinstance(item, OnDevices) else whole(item)
        start = stop


def _read_buffers(controller: "Controller", items: Sequence[OnDevices]) -> list[Tensor]:
    mesh = controller.compiler.mesh
    wanted = [item.wanted(mesh) for item in items if mesh]
    return controller.do(lambda: controller.executor.read(wanted)) if wanted else []


def whole(contents: Elsewhere) -> Tensor:
    out = torch.empty(contents.value.shape, dtype=contents.value.dtype, device=CPU)
    if isinstance(contents.source, Tensor):
        return out.copy_(contents.source.detach())
    return contents.source.read(shard_of(contents.value.shape), out)


def has_room_for(nbytes: int) -> bool:
    return nbytes <= (free_bytes(CPU) or 2 * nbytes) / 2


def in_a_file(tensor: Tensor) -> Tensor:
    """A copy that the system may page out. The file has no name, so it goes when the tensor does."""
    with tempfile.NamedTemporaryFile(prefix="shardwise-") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, max(1, tensor.nbytes))
        except OSError as error:
            raise Error(
                f"neither memory nor {tempfile.gettempdir()} has room for the values on the devices "
                f"({describe(error)}); save a checkpoint, or set TMPDIR"
            ) from error
        # A slice does not count as shared with other processes, which would have it compared at each call.
        memory = torch.UntypedStorage.from_file(file.name, True, tensor.nbytes)[:]
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory).view(tensor.shape).copy_(tensor)


def tensor_hash(tensor: Tensor) -> str:
    """Checkpoints and receipts store it."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(host_bytes(tensor))
    return digest.hexdigest()


def hashes_of(controller: "Controller", values: Mapping[str, Lazy]) -> dict[str, str]:
    """All ranks call this together. They share out the values that lie in files, so each is read once."""
    await_values(controller, list(values.values()))
    coordinator = controller.coordinator
    in_files = [name for name, value in values.items() if not isinstance(value.host, Tensor | None)]
    own = in_files[coordinator.rank :: coordinator.size]
    others = set(in_files).difference(own)
    for name, value in values.items():
        if name not in others and value not in _HASHES:
            _HASHES[value] = tensor_hash(fetched(controller, [value])[0])
    shares = coordinator.gather("has hashed weights", {name: _HASHES[values[name]] for name in own})
    told = {name: digest for share in shares for name, digest in share.items()}
    return {name: told[name] if name in others else _HASHES[value] for name, value in values.items()}
