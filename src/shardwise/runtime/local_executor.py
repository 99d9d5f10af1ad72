"""Holds the buffers and programs of the devices in this process, and runs the programs."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.backends import BACKENDS, backend_for
from shardwise.backends.backend import Shards, Streams
from shardwise.backends.background import Deferral, Fusing
from shardwise.base.errors import DeviceLost, Error, describe
from shardwise.base.progress import loading_bar
from shardwise.cluster.cluster import Device
from shardwise.ir.graph import EXACT, SLOT, SUM, Value
from shardwise.kernels.exact.selftest import check_arithmetic
from shardwise.lowering.program import COMPUTE, Program
from shardwise.runtime.buffer import UNBOUND, Binding, Buffer, bytes_in_files, kept_name
from shardwise.runtime.codegen import Routine, generate
from shardwise.runtime.executor import Executor, Launched
from shardwise.runtime.handover import address_of, commit_of, copy_of, unshared
from shardwise.runtime.in_process import InProcess
from shardwise.runtime.pinned import PinnedMemory
from shardwise.runtime.program_runner import DeviceProgram, ProgramRunner
from shardwise.runtime.recorder import Label, Recorder, Span
from shardwise.runtime.shard_files import file_hash, write_tensors
from shardwise.runtime.shard_ops import ShardOps, run_shard_ops
from shardwise.runtime.staging import Staging
from shardwise.runtime.stored import Stored
from shardwise.runtime.tensor_file import Block, read_blocks
from shardwise.runtime.transport import Transport
from shardwise.sharding.shards import Piece, copy_pieces, overlap, shard_of, take, view_of


class Delivery(NamedTuple):
    """After the event, the copies bring a run's results into its outputs."""

    event: torch.Event | None
    copies: Sequence[Callable[[], None]]


class LocalExecutor(Executor):
    """Without a `transport` to other processes, `devices` are all the devices there are."""

    is_intact = True  # a failed run leaves the buffers where they are
    # Where transfers pass through the host, a GPU cannot replay them.
    is_host_bound = False

    def __init__(self, devices: Mapping[int, Device], transport: Transport | None = None) -> None:
        torch_devices = {index: device.torch_device for index, device in devices.items()}
        torch_device, *others = set(torch_devices.values())
        shares = {index: device.share for index, device in devices.items()}
        self.streams = Streams() if others else backend_for(torch_device).streams(shares)
        self.gpu = torch_device if self.streams.is_asynchronous else None  # if all devices are on one
        self.devices, self.transport = devices, transport or InProcess(torch_devices, self.streams)
        self.buffers: dict[int, dict[str, Tensor]] = {index: {} for index in devices}
        self.runners: dict[int, ProgramRunner] = {}
        self.slots: dict[int, dict[str, Tensor]] = {index: {} for index in devices}  # during a run
        self.commits: dict[int, list[tuple[Routine, Sequence[str], Sequence[str]]]] = {}
        self.ending_inputs: Shards = ()  # what the latest run left for its commit
        # Gradients whose memory the next program may reuse, and the sums that it expects to be zero.
        self.lent: set[tuple[int, int]] = set()  # each as its device and its address
        self.uncleared: dict[int, Tensor] = {}  # by address
        self.is_protected, self._argument_addresses = False, set[int]()
        self.recorder: Recorder | None = None
        self.pinned = PinnedMemory()
        self.staging, self.has_borrowed = Staging(self.pinned), False

    @property
    def is_asynchronous(self) -> bool:
        return self.streams.is_asynchronous

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(self, method)(*arguments)]

    def place(self, buffers: Sequence[Buffer], report: Callable[[int], None] | None = None) -> None:
        """`report` is told the bytes that come from files, as they arrive. Without it, a progress bar shows them."""
        with self._running(), loading_bar(0 if report else bytes_in_files(buffers, self.devices)) as bar:
            self._await_copies()
            shards = [
                (buffer, index) for buffer in buffers for index in self.devices.keys() & buffer.shards.keys()
            ]
            # An offloaded shard is made on its device, where recipes are fast, and leaves before the next is made.
            for buffer, index in (pair for pair in shards if pair[0].is_offloaded):
                read_blocks(self._placed(buffer, index), report or bar)
                self.buffers[index][buffer.name] = self.pinned.moved(self.buffers[index][buffer.name])
            blocks = (block for pair in shards if not pair[0].is_offloaded for block in self._placed(*pair))
            read_blocks(blocks, report or bar)

    def _await_copies(self) -> None:
        """Before the host touches pinned memory, from which programs may still be fetching."""
        for device in self.devices.values() if self.pinned.is_used else ():
            backend_for(device.torch_device).synchronize()

    def _placed(self, buffer: Buffer, index: int) -> Iterator[Block]:
        """Give a device its shard. Yields the reads from files that are still to fill it."""
        source, shard, torch_device = buffer.source, buffer.shards[index], self.devices[index].torch_device
        old = self.buffers[index].pop(buffer.name, None) if buffer.overwrites else None
        self.buffers[index].pop(buffer.name, None)
        may_borrow = buffer.borrow and isinstance(source, Tensor) and source.device == torch_device
        tensor = view_of(source.detach(), shard) if may_borrow else None  # type: ignore[union-attr]
        self.has_borrowed |= tensor is not None
        if tensor is None:
            tensor = torch.empty(shard.shape, dtype=buffer.dtype, device=torch_device) if old is None else old
            tensor = (
                tensor.view(shard.shape[::-1]).T if index in buffer.transposed_on and old is None else tensor
            )
            self.buffers[index][buffer.name] = tensor
            if buffer.quantizer and isinstance(source, (Tensor, Stored)):
                buffer.quantizer.fill(source, shard, tensor)
            elif isinstance(source, Tensor):
                take(source, shard, tensor)
            elif source:
                yield from source.blocks(shard, tensor)
            else:
                tensor.zero_()
        self.buffers[index][buffer.name] = tensor

    def load(self, key: int, programs: Sequence[Program], fuse: Fusing, is_short: bool = False) -> None:
        """It ignores `is_short`, because the allocator of the caller's process is not ours to tune."""
        routines, commits = list[list[Routine]](), []
        deferral = Deferral() if fuse == Fusing.LATER else None
        with self._running():
            for program in programs:
                device = self.devices[program.device]
                where = self.buffers[program.device], self.slots[program.device], device.torch_device
                if program.numerics == EXACT:
                    check_arithmetic(device.torch_device)
                native = device.is_native and not program.ending
                before_use = self._before_use if program.overlaps_step else None
                routines.append(
                    [
                        generate(part, *where, bool(fuse), native, deferral, before_use)
                        for part in program.computations
                    ]
                )
                if program.ending:
                    computation, names, cleared = commit_of(program)
                    commits.append((generate(computation, *where, False), names, cleared))
            self.runners[key], self.commits[key] = self._runner(programs, routines), commits
            self.runners[key].defer(deferral, self.transport.ballot(programs[0]))
            self.runners[key].is_about_to_fuse = fuse == Fusing.AT_ONCE

    def connect(self, program: Program) -> None:
        """For a device that has no part in the program. It must create each process group too, so that names agree."""
        self.transport.channels(program)

    def _runner(self, programs: Sequence[Program], routines: Sequence[Sequence[Routine]]) -> ProgramRunner:
        loaded = [
            DeviceProgram(program, code, self.transport, self.devices[program.device])
            for program, code in zip(programs, routines, strict=True)
        ]
        names = [name for program in programs for part in program.computations for name in part.state_inputs]
        # A CUDA graph holds addresses, and a slot has another in each run.
        has_slots = any(name.startswith(SLOT) for name in names)
        may_record = not (self.is_host_bound or has_slots or programs[0].overlaps_step)
        replayer = self.streams.replayer(programs, self.transport.ballot(programs[0]), may_record)
        runner = ProgramRunner(loaded, self.transport, self.streams, replayer)
        runner.reuses_memory = (may_record and not programs[0].is_symbolic) or any(
            name.startswith(SUM) for name in names
        )
        return runner

    def protect(self) -> None:
        self.is_protected = True

    def free_bytes(self) -> dict[int, int | None]:
        self.staging.finish()
        return {
            index: backend_for(device.torch_device).free_bytes() for index, device in self.devices.items()
        }

    def start_recording(self) -> None:
        with self._running():
            self.recorder = Recorder(self.streams.timer())

    def stop_recording(self) -> list[Span]:
        recorder, self.recorder = self.recorder, None
        return recorder.spans() if recorder else []

    def unload(self, keys: Sequence[int], names: Sequence[str] = ()) -> None:
        self._free(names)
        if keys:
            with self._running():
                self._reclaim()
        self.streams.synchronize()
        for key in keys:
            self.runners.pop(key, None)
            self.commits.pop(key, None)
        self._await_copies()
        self.staging.finish()
        self.pinned.release()

    def _free(self, names: Sequence[str]) -> None:
        for tensors in self.buffers.values():
            for name in names:
                tensors.pop(name, None)

    def _before_use(self, *tensors: Tensor) -> None:
        """Wait for these buffers' step, and zero those that are spent sums. Other programs do so at their start."""
        self.staging.wait_for(tensors)
        for address in self.uncleared.keys() & map(address_of, tensors):
            self.uncleared.pop(address).zero_()

    def _reclaim(self, clears_sums: bool = True) -> None:
        """Copy the gradients that are still wanted out of the programs' memory. Most are gone by now."""
        lent, self.lent = self.lent, set()
        for index, tensors in self.buffers.items() if lent else ():
            for name, tensor in tensors.items():
                if not name.startswith(SUM) and (index, tensor.data_ptr()) in lent:
                    self.staging.wait_for([tensor])
                    tensors[name] = copy_of(tensor)
        while self.uncleared and clears_sums:
            self.uncleared.popitem()[1].zero_()

    def clear_sums(self, names: Collection[str]) -> None:
        sums = (tensors[name] for tensors in self.buffers.values() for name in names if name in tensors)
        self.uncleared |= {address_of(tensor): tensor for tensor in sums}

    def run(
        self,
        key: int,
        arguments: Sequence[Tensor],
        results: Sequence[Value],
        torch_device: torch.device,
        binding: Binding = UNBOUND,
    ) -> list[Tensor]:
        outputs = [torch.empty(value.shape, dtype=value.dtype, device=torch_device) for value in results]
        self.run_into(key, arguments, outputs, binding)
        return outputs

    def launch(
        self, key: int, arguments: Sequence[Tensor], results: Sequence[Value], binding: Binding = UNBOUND
    ) -> Launched:
        outputs = [torch.empty(value.shape, dtype=value.dtype, device="cpu") for value in results]
        delivery = self.launch_into(key, arguments, outputs, binding)

        def wait() -> list[Tensor]:
            self.finish(delivery)
            return outputs

        return wait

    def launch_into(
        self, key: int, arguments: Sequence[Tensor], outputs: Sequence[Tensor], binding: Binding
    ) -> Delivery:
        """The pieces are in the outputs after `finish`. Copies go through pinned memory, or they would wait."""
        copies = list[Callable[[], None]]()

        def fetch(shard: Tensor, whole: Tensor, pieces: tuple[Piece, ...]) -> None:
            copies.append(partial(copy_pieces, shard.to("cpu", non_blocking=True), whole, pieces))

        if self.gpu is None:
            self.run_into(key, arguments, outputs, binding)
            return Delivery(None, ())
        with self._running():
            arguments = [tensor.pin_memory().to(self.gpu, non_blocking=True) for tensor in arguments]
        self.run_into(key, arguments, outputs, binding, fetch)
        return Delivery(self.streams.record_event(), copies)

    def finish(self, delivery: Delivery) -> None:
        with self._running():
            if delivery.event:
                delivery.event.synchronize()
            for copy in delivery.copies:
                copy()

    def run_into(
        self,
        key: int,
        arguments: Sequence[Tensor],
        outputs: Sequence[Tensor],
        binding: Binding,
        deliver: Callable[[Tensor, Tensor, tuple[Piece, ...]], None] = copy_pieces,
    ) -> None:
        """Run on whole arguments, and write this process's pieces of the whole outputs."""
        self._free(binding.freed)
        runner, self.ending_inputs = self.runners[key], ()
        overlaps_step = runner.programs[0].overlaps_step and not binding.slots
        with self._running(awaits_step=not overlaps_step):
            if runner.reuses_memory or binding.recur:
                self._reclaim(clears_sums=not overlaps_step)
            for index, tensors in self.buffers.items():
                held = (pair for pair in binding.slots.items() if pair[1] in tensors)
                self.slots[index].clear()
                self.slots[index] |= {
                    slot: tensors[name].to(self.devices[index].torch_device).contiguous()
                    for slot, name in held
                }
            runner.resize(binding.sizes, binding.recur)
            releases_peers = self.is_protected and not isinstance(self.transport, InProcess)
            results = runner.run(arguments, self.recorder, releases_peers)
            if overlaps_step:  # for the buffers that no step has used
                self.staging.finish()
                self._reclaim(clears_sums=runner.reuses_memory)
            ending_inputs, kept = [list[Tensor]() for _ in results], dict[tuple[int, str], Tensor]()
            for program, shards, left in zip(runner.programs, results, ending_inputs, strict=True):
                for (window, pieces), shard in zip(program.outputs, shards, strict=True):
                    if not window:
                        left.append(shard)
                    elif name := binding.kept.get(window.position):
                        kept[program.index, kept_name(name, window)] = shard
                    elif pieces:
                        deliver(shard, window.of(outputs), pieces)
            self._keep(kept, runner, [*arguments, *(shard for left in ending_inputs for shard in left)])
            self.ending_inputs, self._argument_addresses = ending_inputs, set(map(address_of, arguments))
            for slots in () if self.commits[key] else self.slots.values():
                slots.clear()

    def _foreign(self, runner: ProgramRunner) -> set[int]:
        """The addresses of the memory that a program's result must not go on sharing."""
        held = (
            tensor
            for tensors in (*self.buffers.values(), *self.slots.values())
            for tensor in tensors.values()
        )
        return {
            *map(address_of, held),
            *(address for program in runner.programs for address in program.constants),
        }

    def _keep(
        self, kept: Mapping[tuple[int, str], Tensor], runner: ProgramRunner, others: Sequence[Tensor]
    ) -> None:
        if not kept:
            return
        foreign = self._foreign(runner).union(map(address_of, others))
        for (index, name), shard in zip(kept, unshared(list(kept.values()), foreign), strict=True):
            is_part = shard.untyped_storage().nbytes() > shard.nbytes
            is_copied = is_part or (runner.is_replaying and shard is kept[index, name])
            self.buffers[index][name] = copy_of(shard) if is_copied else shard

    def commit(self, key: int, prefix: str | None) -> None:
        inputs, self.ending_inputs = self.ending_inputs, ()
        if not self.commits.get(key):
            return
        runner, gradients = self.runners[key], dict[tuple[int, str], Tensor]()
        with self._running():
            sums = dict[int, Tensor]()
            for program, shards, (routine, names, cleared) in zip(
                runner.programs, inputs, self.commits[key], strict=True
            ):
                gradients |= {
                    (program.index, name): shard
                    for name, shard in zip(names, routine.finish(program.sizes, *shards), strict=True)
                }
                own = (self.buffers[program.index][name] for name in cleared)
                sums |= {address_of(tensor): tensor for tensor in own}
            self.uncleared |= sums
            foreign = (self._foreign(runner) | self._argument_addresses).difference(sums) if prefix else set()
            for (index, name), shard in (
                zip(gradients, unshared(list(gradients.values()), foreign), strict=True) if prefix else ()
            ):
                self.buffers[index][f"{prefix}{name}"] = shard
                if shard is gradients[index, name] and (runner.is_replaying or address_of(shard) in sums):
                    self.lent.add((index, shard.data_ptr()))
        for slots in self.slots.values():
            slots.clear()

    def update(
        self, groups: Sequence[ShardOps], numbers: Mapping[str, Tensor], freed: Sequence[str] = ()
    ) -> None:
        self._free(freed)
        with self._running():
            for index, device in self.devices.items():
                buffers, backend = self.buffers[index], backend_for(device.torch_device)
                began = self.recorder and self.recorder.timer.now(backend)
                buffers |= {name: number.to(device.torch_device) for name, number in numbers.items()}
                own = [group for group in groups if index in group.shapes]
                staged = self.staging.select(own, device.torch_device, buffers)
                for group in (group for group in own if id(group) not in staged):
                    run_shard_ops(group, index, device.torch_device, buffers)
                for group in staged.values():
                    self.staging.start(group, index, device.torch_device, buffers)
                if self.recorder or self.has_borrowed:  # the caller may write to what is borrowed at any time
                    self.staging.finish()
                if self.recorder and own:
                    ended = self.recorder.timer.now(backend)
                    self.recorder.note(index, (COMPUTE, 0, 0), Label("optimizer"), began, ended)
        self._free(list(numbers))

    def move_to_host(self, names: Sequence[str]) -> None:
        with self._running():
            for tensors in self.buffers.values():
                tensors |= {name: self.pinned.moved(tensors[name]) for name in names if name in tensors}

    def read(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        outputs = [torch.empty(buffer.value.shape, dtype=buffer.dtype, device="cpu") for buffer in buffers]
        self.read_into(buffers, outputs)
        return outputs

    def read_into(self, buffers: Sequence[Buffer], outputs: Sequence[Tensor]) -> None:
        """Write this process's pieces of the whole outputs."""
        with self._running():
            self._await_copies()
            for buffer, whole in zip(buffers, outputs, strict=True):
                for index in self.devices.keys() & buffer.shards.keys():
                    pieces = overlap(buffer.shards[index], shard_of(buffer.value.shape))
                    copy_pieces(self.buffers[index][buffer.name], whole, pieces)

    def write(self, files: Mapping[str, tuple[int, Mapping[str, str]]]) -> dict[str, str]:
        local = {path: (index, names) for path, (index, names) in files.items() if index in self.devices}
        with self._running():
            self._await_copies()
            for path, (index, names) in local.items():
                write_tensors(path, {key: self.buffers[index][name] for key, name in names.items()})
        return {path: file_hash(path) for path in local}

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a failed kernel makes every later CUDA call fail
            self.unload(())
        for held in (self.runners, self.commits, self.buffers, self.lent, self.uncleared):
            held.clear()
        self.ending_inputs = ()
        self.streams.close()
        self.pinned.release(is_closing=True)

    @contextlib.contextmanager
    def _running(self, awaits_step: bool = True) -> Iterator[None]:
        """Turn off the caller's autograd and autocast, order this work after the last, and explain GPU failures."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            for kind in BACKENDS:
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(self.streams.ordered())
            try:
                if awaits_step:
                    self.staging.finish()
                yield
            except BaseException as error:
                if isinstance(self.transport, InProcess):
                    self.transport.finish()
                # A fetch may still write to memory that is about to be freed.
                with contextlib.suppress(RuntimeError):
                    self._await_copies()
                if isinstance(error, torch.OutOfMemoryError):
                    raise Error(f"{describe(error)}; add devices, or use a smaller batch") from error
                if isinstance(error, torch.AcceleratorError):
                    raise DeviceLost(
                        f"the GPU failed ({describe(error)}); check the inputs, and restart Python"
                    ) from error
                raise
