"""Run an optimizer's step on offloaded shards, beside the forward pass that follows it.

The shards travel to the GPU and back in chunks, on streams of their own. The next training program starts at once,
and before it first touches a buffer, the host waits for the step of that buffer alone. The link carries the state of
the later layers meanwhile. Each gradient is freed as its weight is reached, so memory retraces the backward pass.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels.fetch import rows_in_a_chunk, staging_streams
from shardwise.runtime.handover import address_of
from shardwise.runtime.pinned import PinnedMemory
from shardwise.runtime.shard_ops import NARROW, ShardOps, run_shard_ops


class _UnderWay(NamedTuple):
    """The `tensors` are held until the `events` have passed, so that nothing reuses their memory."""

    number: int
    events: Sequence[torch.cuda.Event]
    tensors: Sequence[Tensor]


class Staging:
    """All waiting is the host's, so what follows a wait may use any stream."""

    def __init__(self, pinned: PinnedMemory) -> None:
        self._pinned, self._numbers, self._turns = pinned, itertools.count(), itertools.count()
        self._under_way = deque[_UnderWay]()
        self._latest: dict[int, int] = {}  # by a buffer's address, the number of the last group that uses it
        self._first_uses: dict[int, int] = {}  # by a buffer's address, its place in the order of first uses

    def select(
        self, groups: Sequence[ShardOps], torch_device: torch.device, buffers: Mapping[str, Tensor]
    ) -> dict[int, ShardOps]:
        """By their ids, the groups that need host memory, in the order in which the next program will want them."""
        places = dict[int, tuple[float, ShardOps]]()
        for group in groups if torch_device.type == "cuda" else ():
            if self._pinned.is_used or group.leaving:
                used = [buffers[name] for name in group.used if name in buffers]
                if group.leaving or any(tensor.is_cpu for tensor in used):
                    own = (self._first_uses.get(address_of(tensor), math.inf) for tensor in used)
                    places[id(group)] = min(own, default=math.inf), group
        return {key: places[key][1] for key in sorted(places, key=lambda key: places[key][0])}

    def start(
        self, group: ShardOps, device: int, gpu: torch.device, buffers: MutableMapping[str, Tensor]
    ) -> None:
        """Queue the ops behind the current stream's work. `buffers` gets their results now, before they are filled."""
        cuts, ops = ([op for op in group.ops if (op.op == NARROW) is is_cut] for is_cut in (True, False))
        run_shard_ops(group._replace(ops=cuts), device, gpu, buffers)
        group, shape = group._replace(ops=ops), group.shapes[device]
        inputs = {name: buffers[name] for name in group.used if name in buffers}
        written, results, events = group.written, dict[str, Tensor](), list[torch.cuda.Event]()
        caller, streams, height = torch.cuda.current_stream(gpu), staging_streams(gpu), rows_in_a_chunk(shape)

        def home(name: str, dtype: torch.dtype) -> Tensor:
            old, leaves = inputs.get(name), name in group.leaving
            if old is not None and (self._pinned.holds(old) or (old.device == gpu and not leaves)):
                return old
            return self._pinned.empty(shape, dtype) if leaves else torch.empty(shape, dtype=dtype, device=gpu)

        for first in range(0, max(1, shape[0]), height):
            rows, stream = slice(first, first + height), streams[next(self._turns) % len(streams)]
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                chunks = {
                    name: (tensor[rows] if tensor.ndim else tensor).to(gpu, non_blocking=True)
                    for name, tensor in inputs.items()
                }
                own = group._replace(shapes={device: (min(height, shape[0] - first), *shape[1:])})
                run_shard_ops(own, device, gpu, chunks)
            if not first:
                results = {name: home(name, chunk.dtype) for name, chunk in chunks.items()}
                stream.wait_stream(caller)  # whose kernels may still be using the new memory
            with torch.cuda.stream(stream):
                for name, result in results.items():
                    if result is not inputs.get(name) or (result.is_cpu and name in written):
                        result[rows].copy_(chunks[name], non_blocking=True)
            events.append(stream.record_event())
            chunks.clear()
        for name in inputs:
            del buffers[name]
        buffers.update(results)
        number, tensors = next(self._numbers), [*inputs.values(), *results.values()]
        self._under_way.append(_UnderWay(number, events[-len(streams) :], tensors))
        self._latest |= dict.fromkeys(map(address_of, tensors), number)

    def wait_for(self, tensors: Iterable[Tensor]) -> None:
        """Until no step reads or writes these buffers. The next step will take them in the order of these calls."""
        addresses = list(map(address_of, tensors))
        for address in addresses:
            self._first_uses.setdefault(address, len(self._first_uses))
        self._wait(max(self._latest.get(address, -1) for address in addresses))

    def finish(self) -> None:
        self._wait(math.inf)
        self._latest.clear()

    def _wait(self, last: float) -> None:
        while self._under_way and self._under_way[0].number <= last:
            for event in self._under_way[0].events:
                event.synchronize()
            self._under_way.popleft()
