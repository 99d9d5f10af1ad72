"""The tape of the models on one set of devices. It owns those devices, and runs there what has been recorded."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from shardwise.base.errors import DeviceLost, Error
from shardwise.capture.handle import Handle, Storage, View, view_of
from shardwise.capture.interrupts import stop_guarding, wait_for
from shardwise.capture.lazy import Lazy, Record
from shardwise.capture.links import WeightMirror
from shardwise.capture.modes import THREAD, isolated
from shardwise.capture.patches import PATCHES
from shardwise.capture.scope import TAPES
from shardwise.capture.tape import Tape
from shardwise.cluster.memory import free_bytes
from shardwise.compiler.compiler import Compiler
from shardwise.compiler.options import Options
from shardwise.control import backward, contents, gradients, optimizers, schedule
from shardwise.control.buffer_store import BufferStore
from shardwise.control.executors import start_executor
from shardwise.control.loaded_programs import MOST_LOADED_PROGRAMS, MOST_SMALL_PROGRAMS, LoadedPrograms
from shardwise.control.recompiles import Recompiles
from shardwise.control.repeats import Repeats
from shardwise.control.replays import Replays
from shardwise.control.work_queue import Undo, WorkQueue, mark_as_earlier
from shardwise.ir.graph import EXACT, REWRITTEN
from shardwise.planner.device_assignment import in_order
from shardwise.planner.plan import Plan
from shardwise.runtime.executor import Executor
from shardwise.runtime.local_executor import LocalExecutor

Item = TypeVar("Item")
_NEEDED_BY_OTHERS: set["Controller"] = set()  # another rank may still read what this one has dropped


class Controller(Tape):
    """If it `owns` its models, their tensors are handles. Otherwise they stay plain, and the devices have copies.

    `remedy` says how to go on after it has been closed or has lost its devices.
    """

    def __init__(
        self, model: nn.Module, options: Options, executor: Executor | None = None, *, owns: bool, remedy: str
    ) -> None:
        super().__init__()
        self.options, self.coordinator, self.owns, self.remedy = options, options.coordinator, owns, remedy
        self.is_exact, self.may_train = options.numerics == EXACT, owns
        self.is_rewritten = options.numerics in REWRITTEN
        weak = weakref.proxy(self)  # a cycle would keep the workers of a dropped model alive
        self.compiler = Compiler(model, options, lambda: weak._free_bytes(), lambda: weak.executor)
        self.store, self.queue, self.lock = BufferStore(), WorkQueue(), threading.RLock()
        self.executor = executor or start_executor(options)
        self.programs = LoadedPrograms(self.executor, self.store)
        self.known = LRUCache[Hashable, Any](2 * MOST_LOADED_PROGRAMS + MOST_SMALL_PROGRAMS)  # by trace
        self.optimizers = weakref.WeakSet[torch.optim.Optimizer]()  # those that have begun a step
        self.models = weakref.WeakSet[Any]()
        self.repeats, self.replays, self.recompiles = Repeats(weak), Replays(weak), Recompiles()
        self.plan: Plan | None = None  # of the latest pass
        self.planned_flops = 0.0  # of the largest pass for which the layouts were chosen
        self.breaks: dict[str, None] = {}  # the lines that have ended a graph since the latest call began
        self.recipes = weakref.WeakSet[Lazy]()
        self.rechecks: list[Record] = []  # the assertions that go with those recipes
        self.calls_waiting = Counter[int]()  # how often each module was called since the latest backward pass
        self.undos: list[Undo] = []  # of the writes that are pending
        self.failed_calls: dict[int, BaseException] = {}  # until what they left pending has been failed too
        self.spoiled: set[str] = set()  # the sums that must be zeroed before the next run
        # By their ids, the weights that are plain tensors for the time being, each with what it was as a handle.
        self.parked: dict[int, tuple[WeightMirror, View]] = {}
        self.hint: backward.Hint | None = None  # what a trainer knows of its backward pass
        self.masters: dict[int, Tensor] = {}  # by a weight's id, what Adam is to update in its place
        self.is_holding = False  # whether an optimizer's step is to stay pending
        self.preloading: Future[Any] | None = None
        self.is_recording = self.is_generating = self._is_protected = False
        # From a call with gradients to the end of its step. A collection would make the step's records count as old,
        # and so bring on a full one every few steps, although they are about to be freed.
        self.without_collections = contextlib.ExitStack()
        weakref.finalize(self, self.without_collections.close)
        self._process = os.getpid()
        self._refusal: Error | None = None
        self.loss_of_weights: DeviceLost | None = None
        with contextlib.ExitStack() as patches:
            patches.enter_context(PATCHES)
            patches.enter_context(optimizers.PATCHES)
            self._unpatch = weakref.finalize(self, patches.pop_all().close)
        TAPES.add(self)
        if owns and self.coordinator.control_group:
            _NEEDED_BY_OTHERS.add(self)

    @property
    def has_workers(self) -> bool:
        return not isinstance(self.executor, LocalExecutor)

    @property
    def host_device(self) -> torch.device:
        """Where results arrive. Those of a GPU in this process stay on it, so that the host need not wait."""
        return getattr(self.executor, "gpu", None) or torch.device("cpu")

    def _free_bytes(self) -> list[int | None]:
        """The free memory of each device's chip or host. Weights that a device can take over count as free."""
        devices, reusable = self.options.cluster.devices, Counter[torch.device]()
        if self.options.cluster.is_cpu:  # asking the workers would wait for their start
            sizes = self.coordinator.gather("looks at its memory", free_bytes(devices[0].torch_device))
            free = {at: sizes[self.coordinator.leader_of(device.host)] for at, device in enumerate(devices)}
        else:
            free = self.do(lambda: self.executor.free_bytes())
        for weight in () if self.has_workers else self.store.weights.values():
            if (storage := weight.storage()) and isinstance(host := storage.value.host, Tensor):
                reusable[host.device] += host.nbytes
        return [
            (size := free[at]) and size + reusable[device.torch_device] for at, device in enumerate(devices)
        ]

    def fetch(self, values: Sequence[Lazy]) -> list[Tensor]:
        if os.getpid() != self._process:
            return contents.in_forked_child(values)
        self.repeats.is_awaited |= THREAD.scope is None
        return schedule.fetch(self, values)

    def value_of(self, tensor: Tensor) -> Lazy:
        """For a plain tensor it is valid only until that is next written to."""
        if isinstance(tensor, Handle):
            return self.current(view_of(tensor))
        view = self.weight_mirrors.get(id(tensor))
        return self.current(view) if view else self.from_host(tensor.detach())

    def compute(self, values: Sequence[Lazy]) -> None:
        with self.working():
            if any(value.buffer and value.buffer.is_sum for value in values):
                self.settle_sums()
            schedule.compute(self, [value for value in values if value.record])

    def settle_sums(self) -> None:
        gradients.settle_sums(self)

    def before_replacing(self, storage: Storage) -> None:
        if storage.weight and storage.weight.name in self.store.summed:
            with self.working():
                self.settle_sums()

    def move_to_host(self, view: View) -> None:
        with self.working():
            if not self.coordinator.control_group:  # the other ranks would still have it on the devices
                contents.move_to_host(self, view.storage.value)

    def end_backward(self, root: Lazy | None, first_serial: int, keeps_graph: bool) -> None:
        with self.working():
            backward.end_backward(self, root, first_serial, keeps_graph)

    def agreed(self, seed: int) -> int:
        self.await_ranks()
        return self.coordinator.gather("draws a seed", seed)[0]

    def await_ranks(self) -> None:
        """The ranks must issue their collectives in one order, so the caller's wait for those of the queue."""
        if self.coordinator.control_group:
            self.finish()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds all work that the caller's thread does on the accounts here."""
        if os.getpid() != self._process:
            raise Error(contents.FORKED)
        with self.lock, isolated():
            yield

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Within the block a cache is in use, although a streamer may run other passes."""
        outer, self.is_generating = self.is_generating, True
        try:
            yield
        finally:
            self.is_generating = outer

    def start(self, work: Callable[[], Item], undos: list[Undo], waits: bool = False) -> "Future[Item]":
        """Queue work on the executor. `make_room` must come first. `waits` says that the caller will wait for it."""

        def on_devices() -> Item:
            with self.coordinator.sharing_errors():
                return work()

        self.repeats.drop_guess()
        # Ctrl-C in the caller's thread would end the workers, which is welcome where nothing can be lost.
        return self.queue.start(on_devices, undos, waits and not self._is_protected)

    def make_room(self) -> None:
        """Wait until more work may be queued. It raises what has failed, and replaces workers that have ended."""
        self.queue.make_room()
        self.raise_failure()
        self.check_open()
        if self.preloading:
            preloading, self.preloading = self.preloading, None
            wait_for(preloading)
        if not self.executor.is_intact:
            self.finish()
            self._restart()

    def do(self, work: Callable[[], Item]) -> Item:
        """Do work on the executor, after all that is under way."""
        self.finish()
        self.make_room()
        future = self.start(work, [], waits=True)
        if failure := wait_for(future):
            with contextlib.suppress(type(failure)):
                self.raise_failure()
            mark_as_earlier(failure, False)
            if isinstance(failure, DeviceLost) and not isinstance(self._refusal, DeviceLost):
                self.check_open()
        return future.result()

    def do_safely(self, work: Callable[[], Item]) -> Item:
        """As `do`, but always on the queue's thread, where Ctrl-C cannot end the workers."""
        with self.queue.in_background():
            return self.do(work)

    def finish(self) -> None:
        self.queue.drain()
        self.raise_failure()

    def raise_failure(self) -> None:
        if not self.queue.has_failed():
            return
        with self.working():
            schedule.cancel_step(self)
            if (failure := self.queue.take_failure()) is None:
                return
            schedule.recover(self)
        mark_as_earlier(failure, True)
        if isinstance(failure, DeviceLost):
            self.check_open()  # closing from another thread ends the workers too
            self._refusal = DeviceLost(*failure.args)
            self.loss_of_weights = self.lose_buffers(str(failure).partition("; ")[0])
        raise failure

    def protect(self) -> None:
        """The devices are about to hold the only copy of a value."""
        if not self._is_protected:
            self.do(self.executor.protect)
            self._is_protected = True

    def assign_devices(self, plan: Plan) -> None:
        """The plan that fixes the mesh may want the devices in another order. Nothing lies on them by then."""
        if plan.order != [device.number for device in self.options.cluster.devices]:
            assert not self.store.records
            self.finish()
            self.options = replace(self.options, cluster=in_order(self.options.cluster, plan.order))
            self._restart()

    def _restart(self) -> None:
        """Replace the executor. New workers can take over unless the old ones held the only copy of a weight."""
        lost = self.lose_buffers("an earlier failure ended the workers")
        if lost:
            self._refusal = self.loss_of_weights = lost
            raise lost
        self.executor.close()
        self.executor, self._is_protected = start_executor(self.options), False
        self.programs = LoadedPrograms(self.executor, self.store)
        if self.is_recording:
            self.executor.start_recording()

    def lose_buffers(self, cause: str) -> DeviceLost | None:
        """Mark the values that lay on the devices alone as lost. Returns an error if weights are among them."""
        lost = [value for value in self.store.placed if value.buffer and value.host is None]
        names = sorted(name for value in lost if (name := self.store.claim(value)))
        what = f"{names[0]} is" if names else "the values on them are"
        error = DeviceLost(f"{cause}, and {what} lost; {self.remedy}")
        for value in lost:
            value.failure = error
        self.store.clear()
        return error if names else None

    @property
    def is_open(self) -> bool:
        return self._refusal is None

    def check_open(self) -> None:
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)

    def close(self) -> None:
        """End the workers. Whatever lies on the devices alone is lost."""
        cause = str(self._refusal) if isinstance(self._refusal, DeviceLost) else "the devices were closed"
        self._refusal = Error(f"this model was closed; {self.remedy}")
        if not self.has_workers and not self.queue.is_own_thread:
            self.queue.drain()
        _NEEDED_BY_OTHERS.discard(self)
        stop_guarding()
        self.without_collections.close()
        self.queue.close()
        self.repeats, self.replays = Repeats(weakref.proxy(self)), Replays(weakref.proxy(self))
        self.executor.close()
        self.coordinator.close()
        self.lose_buffers(cause.partition("; ")[0])
        for account in (
            self.programs.functions,
            self.known,
            self.weight_mirrors,
            self.mirrors,
            self.checks,
            self.parked,
        ):
            account.clear()
        if not any(isinstance(handle, nn.Parameter) for handle in self.living_handles()):
            self._unpatch()
