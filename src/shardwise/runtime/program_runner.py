"""Run the programs of this process's devices: their blocks of computation and their transfers, in order."""

import random
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from shardwise.backends import backend_for
from shardwise.backends.backend import Ballot, Replayer, Shards, Streams
from shardwise.backends.background import Deferral
from shardwise.base.errors import Error, Survived, describe
from shardwise.base.progress import waiting_for
from shardwise.cluster.cluster import Device
from shardwise.cluster.emulation import emulation
from shardwise.ir.graph import Value
from shardwise.ir.sizes import Sizes, resolved
from shardwise.lowering.program import COMPUTE, START, Argument, Program, Start, Window
from shardwise.runtime.codegen import Routine
from shardwise.runtime.recorder import Recorder, labels_of
from shardwise.runtime.transport import Transport
from shardwise.sharding.shards import Piece, pieces_at, take

A_TRANSFER = "a transfer failed"  # starts the message of a failure that a peer may have caused
MOST_SIZES_KEPT = 8  # for which a symbolic program keeps its channels


class ProgramRunner:
    """Runs one loaded program on all devices of this process, which take turns on the calling thread."""

    def __init__(
        self,
        programs: Sequence["DeviceProgram"],
        transport: Transport,
        streams: Streams,
        replayer: Replayer | None,
    ) -> None:
        self.programs, self.transport, self.streams = programs, transport, streams
        self._blank, self._recurs, self.releases_peers = replayer, False, False
        # A recording holds its sizes. Those that do not recur share one replayer, which records nothing.
        self._replayers: dict[Sizes | None, Replayer] = {}
        self._key: Sizes | None = ()
        self.reuses_memory = True  # whether a run may overwrite what an earlier program has left
        self.is_about_to_fuse = False
        self._deferred: tuple[Deferral, Ballot] | None = None

    def defer(self, deferral: Deferral | None, ballot: Ballot) -> None:
        """All ranks switch in the same run, since each of them goes on to vote on recording the program."""
        self._deferred = (deferral, ballot) if deferral else None

    @property
    def replayer(self) -> Replayer | None:
        if self._blank and self._key not in self._replayers:
            self._replayers[self._key] = self._blank.fresh(may_record=self._key is not None)
        return self._replayers.get(self._key)

    @property
    def is_replaying(self) -> bool:
        """Whether its outputs may lie in memory that the executor's next replay reuses."""
        return bool(self.replayer and self.replayer.recording)

    def resize(self, sizes: Sizes, recur: bool) -> None:
        """Prepare a run at these sizes."""
        self._key, self._recurs = (sizes if recur else None) if self.programs[0].symbolic else (), recur
        if recur and self._deferred:
            self._deferred[0].is_patient = False  # a recording would keep the unfused ops for good
        for program in self.programs:
            program.resize(sizes, self.transport, recur)

    def run(self, arguments: Sequence[Tensor], recorder: Recorder | None, releases_peers: bool) -> Shards:
        """The shards of the outputs. With `releases_peers`, a failed op leaves no other worker waiting."""
        self.releases_peers = releases_peers
        if self._deferred and self._deferred[1](int(self._deferred[0].is_ready())):
            self._deferred[0].is_over, self._deferred, self.is_about_to_fuse = True, None, True
            self.streams.synchronize()
            self._replayers.clear()
        if not self.is_about_to_fuse:
            return self._run(arguments, recorder)
        self.is_about_to_fuse = False
        with waiting_for("fusing", is_shown=self.programs[0].index == 0):
            return self._run(arguments, recorder)

    def _run(self, arguments: Sequence[Tensor], recorder: Recorder | None) -> Shards:
        if self.replayer and not recorder and (self._recurs or not self._deferred):
            return self.replayer.run(self, arguments)
        return self.streams.hand_over(self.execute(self.inputs(arguments), recorder))

    def inputs(self, arguments: Sequence[Tensor]) -> Shards:
        """Each device's shards of the whole arguments."""
        return [
            [
                whole
                if whole.shape == value.shape
                and whole.is_cpu
                and whole.device == torch_device
                and whole.is_contiguous()
                else take(whole, shard, torch.empty(value.shape, dtype=value.dtype, device=torch_device))
                for position, value, shard in program.arguments
                for whole, torch_device in [(arguments[position], program.device.torch_device)]
            ]
            for program in self.programs
        ]

    def refill(self, inputs: Shards, arguments: Sequence[Tensor]) -> None:
        """Copy new arguments into the tensors that `inputs` once returned."""
        for program, tensors in zip(self.programs, inputs, strict=True):
            for (position, _, shard), tensor in zip(program.arguments, tensors, strict=True):
                take(arguments[position], shard, tensor)

    def execute(
        self, inputs: Shards, recorder: Recorder | None = None, *, interleave: bool = False
    ) -> Shards:
        """Each device goes on until it needs another, or with `interleave` for one launch at a time.

        `lowering/check.py` has proved that one of them can always go on.
        """
        running = {
            program.index: program.run(shards, recorder, self.releases_peers, interleave)
            for program, shards in zip(self.programs, inputs, strict=True)
        }
        outputs: dict[int, Sequence[Tensor]] = dict.fromkeys(running, ())
        with self.streams.forked():
            while running:
                for index, generator in list(running.items()):
                    self.streams.switch_to(index)
                    try:
                        next(generator)
                    except StopIteration as end:
                        outputs[index] = end.value
                        del running[index]
                    except Survived:
                        self.finish_transfers()
                        raise
            self.finish_transfers()
        return list(outputs.values())

    def finish_transfers(self) -> None:
        """Leave the transport ready for the next run."""
        self.transport.finish()


class _Sized(NamedTuple):
    """What depends on the sizes of a call. `sources` has, for each microbatch, what it sends in each transfer."""

    arguments: Sequence[Argument]
    outputs: Sequence[tuple[Window | None, tuple[Piece, ...]]]
    events: Sequence[tuple[str, int, int, Any]]
    sources: Sequence[Mapping[int, Value]]


def _sized(program: Program, transport: Transport) -> _Sized:
    sizes, starts = program.sizes, (event.serial for event in program.order if event.kind == START)
    channels = dict(zip(starts, transport.channels(program), strict=True))
    outputs = [
        (
            None if output.position is None else resolved(microbatch.windows[output.position], sizes),
            pieces_at(output.pieces, sizes),
        )
        for microbatch in program.microbatches
        for output in program.computations[microbatch.computation].outputs
    ]
    events = [
        (*event[:3], None if event.kind == COMPUTE else channels[event.serial]) for event in program.order
    ]
    sources = [
        {
            stop.transfer.number: stop.transfer.source.resolved(sizes)
            for stop in computation.stops
            if isinstance(stop, Start)
        }
        for computation in program.computations
    ]
    by_microbatch = [sources[microbatch.computation] for microbatch in program.microbatches]
    return _Sized(resolved(program.arguments, sizes), outputs, events, by_microbatch)


class DeviceProgram:
    """One device's program, ready to run. Unless it is symbolic it keeps no instruction, which would hold megabytes."""

    def __init__(
        self, program: Program, routines: Sequence[Routine], transport: Transport, device: Device
    ) -> None:
        self.index, self.device, self.jitter = program.device, device, emulation().jitter
        self.backend = backend_for(device.torch_device)
        computations = [program.computations[microbatch.computation] for microbatch in program.microbatches]
        self.microbatches = [
            (routines[microbatch.computation], len(computation.arguments))
            for microbatch, computation in zip(program.microbatches, computations, strict=True)
        ]
        self.symbolic, self.sizes = program if program.is_symbolic else None, ()
        self._sized = LRUCache[Sizes, _Sized](MOST_SIZES_KEPT)
        self._recurring: dict[Sizes, _Sized] = {}
        if self.symbolic:
            transport.channels(replace(program, order=()))  # all devices create the groups together
        else:
            self.arguments, self.outputs, self.events, self.sources = _sized(program, transport)
        self.labels, self.overlaps_step = labels_of(program), program.overlaps_step
        self.constants = {address for routine in routines for address in routine.constants}

    def resize(self, sizes: Sizes, transport: Transport, recur: bool) -> None:
        if self.symbolic:
            known = self._recurring if recur else self._sized
            if sizes not in known:
                known[sizes] = _sized(self.symbolic.at(sizes), transport)
            self.arguments, self.outputs, self.events, self.sources = known[sizes]
            self.sizes = sizes

    def run(
        self, inputs: Sequence[Tensor], recorder: Recorder | None, releases_peers: bool, interleave: bool
    ) -> Generator[None, None, list[Tensor]]:
        """Pauses while another device of this process must go on first, and with `interleave` after each launch.

        Returns the shards of the outputs.
        """
        remaining, mail = iter(inputs), [dict[int, Any]() for _ in self.microbatches]
        generators = [
            routine.start(mailbox, self.sizes, *islice(remaining, count))
            for (routine, count), mailbox in zip(self.microbatches, mail, strict=True)
        ]
        outputs: list[Sequence[Tensor]] = [()] * len(generators)
        for position, (kind, microbatch, number, channel) in enumerate(self.events):
            while kind != COMPUTE and kind != START and not channel.is_ready():
                yield
            if self.jitter and random.random() < 0.25:
                time.sleep(self.jitter * random.random())
            began = recorder and recorder.timer.now(self.backend)
            try:
                if kind == COMPUTE:
                    while next(generators[microbatch]):
                        if interleave:
                            yield
                elif kind == START:
                    if ~number in mail[microbatch]:
                        channel.route(mail[microbatch].pop(~number))
                    channel.start(mail[microbatch].pop(number, None))
                else:
                    mail[microbatch][number] = channel.wait()
            except StopIteration as end:
                outputs[microbatch] = end.value
            except Exception as error:
                fault = (
                    f"{self.microbatches[microbatch][0].culprit(error)} failed"
                    if kind == COMPUTE
                    else A_TRANSFER
                )
                message = f"{fault} on {self.device.name}: {describe(error)}"
                if releases_peers and kind == COMPUTE:
                    self._send_zeros(position)
                    raise Survived(message) from error
                raise Error(message) from error
            if recorder:
                ended = recorder.timer.now(self.backend)
                recorder.note(self.index, (kind, microbatch, number), self.labels[position], began, ended)
            if interleave:
                yield
        return [shard for shards in outputs for shard in shards]

    def _send_zeros(self, first: int) -> None:
        """After an op has failed, do the remaining transfers, so that the peers end too."""
        for kind, microbatch, number, channel in self.events[first:]:
            if kind == START:
                value = self.sources[microbatch].get(number)
                channel.start(
                    value and torch.zeros(value.shape, dtype=value.dtype, device=self.device.torch_device)
                )
            elif kind != COMPUTE:
                channel.wait()
