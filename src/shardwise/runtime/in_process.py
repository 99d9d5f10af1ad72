"""Transfers between devices whose programs run in one process, in step with each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from shardwise.graph.ir import Node
from shardwise.lowering.program import Optimize, Program, Start, Transfer, Wait, roots_of
from shardwise.runtime.streams import Lane
from shardwise.runtime.transport import Channel, assemble
from shardwise.sharding.shards import copy_pieces


@dataclass
class _Exchange:
    """One transfer of one group, while it is under way."""

    channels: dict[int, "_Channel"] = field(default_factory=dict)
    sources: dict[int, Tensor] = field(default_factory=dict)
    results: dict[int, Tensor] = field(default_factory=dict)
    ready: dict[int, torch.Event] = field(default_factory=dict)
    done: dict[int, torch.Event] = field(default_factory=dict)
    shared: tuple[Tensor, torch.Event] | None = None  # one result for all, and when its memory is free


class InProcess:
    """With `lanes`, copies run on each receiver's transfer stream."""

    def __init__(self, places: Mapping[int, torch.device], lanes: Mapping[int, Lane]) -> None:
        self.places, self.lanes = places, lanes
        self.exchanges: dict[tuple[int, tuple[int, ...]], _Exchange] = {}
        self.lent: dict[int, tuple[Tensor, list[torch.Event]]] = {}

    def channels(self, program: Program) -> list[Channel]:
        lane, channels = self.lanes.get(program.device), list[Channel]()
        work = [each for each in program.instructions if not (isinstance(each, Node) and each.is_view)]
        roots = roots_of(program.instructions)
        steps = [each for each in work if isinstance(each, Optimize)]
        overwritten = {roots.get(value, value) for each in steps for value in each.operands}
        for start, after in pairwise(work):
            if isinstance(start, Start):
                # With nothing to overlap, a second stream would only add the delay of two events.
                is_alone = isinstance(after, Wait) and after.transfer is start.transfer
                own = lane._replace(transfer=lane.compute) if lane and is_alone else lane
                is_shared = start.transfer.kind == "all_gather" and start.transfer.result not in overwritten
                kind = _SharedGather if lane and lane.keeper and is_shared else _Channel
                channels.append(kind(self, program.device, start.transfer, own))
        return channels

    def finish(self) -> None:
        self.exchanges.clear()
        self.lent.clear()


class _Channel:
    def __init__(self, transport: InProcess, device: int, transfer: Transfer, lane: Lane | None) -> None:
        self.transport, self.device, self.transfer = transport, device, transfer
        self.lane = lane
        self.key = transfer.number, transfer.group

    def start(self, source: Tensor) -> None:
        exchange = self.transport.exchanges.setdefault(self.key, _Exchange())
        value, place = self.transfer.result, self.transport.places[self.device]
        exchange.channels[self.device], exchange.sources[self.device] = self, source
        exchange.results[self.device] = torch.empty(value.shape, dtype=value.dtype, device=place)
        if self.lane:
            exchange.ready[self.device] = self.lane.compute.record_event()
        if len(exchange.sources) == len(self.transfer.group):
            for channel in exchange.channels.values():
                channel.receive(exchange)

    def receive(self, exchange: _Exchange) -> None:
        if self.lane is None:
            assemble(self.transfer, exchange.sources, exchange.results[self.device])
            return
        for peer in {self.device, *(move.peer for move in self.transfer.receives)}:
            self.lane.transfer.wait_event(exchange.ready[peer])
        with torch.cuda.stream(self.lane.transfer):
            assemble(self.transfer, exchange.sources, exchange.results[self.device])
        exchange.done[self.device] = self.lane.transfer.record_event()

    def wait(self, source: Tensor) -> Tensor:
        exchange = self.transport.exchanges[self.key]
        if self.lane:
            # A source's memory may be reused only after its readers are done. By the next wait they long are.
            _, readers = self.transport.lent.get(self.device, (None, []))
            for event in (
                *readers,
                *(exchange.done.values() if exchange.shared else [exchange.done[self.device]]),
            ):
                self.lane.compute.wait_event(event)
            self.transport.lent[self.device] = (
                source,
                [exchange.done[move.peer] for move in self.transfer.sends],
            )
        result = exchange.results.pop(self.device)
        if not exchange.results:
            del self.transport.exchanges[self.key]
        return result


class _SharedGather(_Channel):
    """Slices share their memory, so each writes its own part of one result that all of them read."""

    def start(self, source: Tensor) -> None:
        assert self.lane and self.lane.keeper
        exchange = self.transport.exchanges.setdefault(self.key, _Exchange())
        if exchange.shared is None:
            # The allocator reuses memory within a stream. Any slice may have been the last to read it.
            for lane in self.transport.lanes.values():
                self.lane.keeper.wait_stream(lane.compute)
            with torch.cuda.stream(self.lane.keeper):
                exchange.shared = (
                    source.new_empty(self.transfer.result.shape),
                    self.lane.keeper.record_event(),
                )
        result, is_free = exchange.shared
        self.lane.transfer.wait_event(is_free)
        self.lane.transfer.wait_stream(self.lane.compute)
        with torch.cuda.stream(self.lane.transfer):
            for move in self.transfer.receives:
                if move.peer == self.device:
                    copy_pieces(source, result, move.pieces)
        exchange.results[self.device], exchange.done[self.device] = result, self.lane.transfer.record_event()
