"""A model whose weights lie on the devices, and the programs that are loaded there."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.capture.snapshot import Snapshot
from shardwise.compiler import STATE, Compiler, Executable
from shardwise.errors import DeviceLost, Error
from shardwise.graph.ir import Graph
from shardwise.kernels.inductor import has_compiler
from shardwise.options import Options
from shardwise.planner.plan import Plan
from shardwise.runtime.engine import Engine, Resident
from shardwise.runtime.pool import Pool
from shardwise.runtime.stored import Stored
from shardwise.runtime.strides import better_transposed
from shardwise.sharding.layout import Layout
from shardwise.sharding.shards import shard_of

MOST_LOADED_PROGRAMS = 32
# With fewer bytes of weights, `compile="auto"` expects fusion to cost more time than it saves.
SMALLEST_FUSED_MODEL = 2**28


@dataclass(eq=False)
class Task:
    """A graph, compiled when it is first needed. It takes the layouts of its state from `leader`."""

    graph: Graph
    leader: "Task | None" = None
    replicate_outputs: bool = False
    is_brief: bool = False  # too little of the time is spent in it for fusion to pay
    branch: str = ""  # the source line, if any, that read the host's copy of a buffer
    executable: Executable | None = None
    key: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class _Held:
    """What a resident on the devices was made from."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    revision: tuple[Any, ...] | None
    is_borrowed: bool = field(compare=False)


def start_engine(options: Options) -> Engine | Pool:
    cluster = options.cluster
    if len(cluster.devices) > 1 and (cluster.is_cpu or cluster.is_whole_gpus) and not options.inline:
        return Pool(cluster, options.timeout)
    return Engine(dict(enumerate(cluster.devices)))


class PlacedModel:
    """Not thread-safe, except for `snapshot`. `stored` supplies the weights that are on the meta device."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        stored: Mapping[Tensor, Stored],
        engine: Engine | Pool | None = None,
    ) -> None:
        self.model, self.options, self.stored = model, options, stored
        self._process = os.getpid()
        self._versions = {tensor: tensor._version for tensor in stored}
        self.compiler = Compiler(model, options)
        self.plan: Plan | None = None
        self._snapshot = Snapshot(model)
        for name, tensor in self._snapshot.tensors.items():
            if isinstance(tensor, nn.Parameter):
                self._source(name, tensor)
        self._refusal: Error | None = None
        self._adopt(engine or start_engine(options))

    def _adopt(self, engine: Engine | Pool) -> None:
        self.engine = engine
        self._held: dict[str, _Held] = {}
        self._written: set[str] = set()  # the model's residents that a call has changed
        self._loaded: dict[Task, Snapshot] = {}  # least recently used first

    @property
    def has_workers(self) -> bool:
        return isinstance(self.engine, Pool)

    def snapshot(self) -> Snapshot:
        """The model as it is now."""
        if not self._snapshot.is_current():
            self._snapshot = Snapshot(self.model)
        return self._snapshot

    def run(
        self, task: Task, snapshot: Snapshot, arguments: Sequence[Tensor], place: torch.device
    ) -> list[Tensor]:
        with self._using(task, snapshot):
            return self.engine.run(task.key, arguments, task.graph.outputs, place)

    def repeat(self, task: Task, snapshot: Snapshot, count: int) -> Generator[list[Any]]:
        with self._using(task, snapshot):
            yield from self.engine.repeat(task.key, count)

    def close(self) -> None:
        self._refusal = Error("this model was closed; call `sw.parallelize` again")
        self.engine.close()
        self._loaded.clear()

    def check_open(self) -> None:
        if os.getpid() != self._process and self.has_workers:
            raise Error("the workers belong to the parent of this forked process; call `sw.parallelize` here")
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)

    @contextlib.contextmanager
    def _using(self, task: Task, snapshot: Snapshot) -> Iterator[None]:
        self.check_open()
        try:
            if not self.engine.is_intact:
                self._restart()
            if task.branch and self._written:
                raise Error(
                    f"data-dependent control flow: {task.branch} reads a buffer, and an earlier call changed "
                    f"{min(self._written)} on the devices; use `torch.where`"
                )
            executable = self._compiled(task)
            if self._loaded.get(task) is not snapshot:
                self._load(task, executable, snapshot)
            self._loaded.pop(task, None)
            self._loaded[task] = snapshot
            self.plan = executable.plan
            if task.graph.updates:
                self._written.update(name for name in task.graph.updates if not name.startswith(STATE))
            yield
        except DeviceLost as error:
            self.check_open()  # closing from another thread ends the workers too
            self._refusal = DeviceLost(*error.args)
            raise

    def _restart(self) -> None:
        """An error or Ctrl-C ended the workers. New ones can take over unless the old held the only copy."""
        if self._written:
            raise DeviceLost(
                f"an earlier failure ended the workers, and their changes to {min(self._written)} are lost; "
                "call `sw.parallelize` again"
            )
        self._adopt(start_engine(self.options))

    def _compiled(self, task: Task) -> Executable:
        if task.executable is None:
            state = self._compiled(task.leader).layouts if task.leader else None
            task.executable = self.compiler.compile(
                task.graph, state, replicate_outputs=task.replicate_outputs
            )
        return task.executable

    def _load(self, task: Task, executable: Executable, snapshot: Snapshot) -> None:
        """Bring the task's residents up to date, and load its programs if they are not there."""
        graph, mesh = task.graph, executable.plan.mesh
        new: dict[str, _Held] = {}
        for name, value in graph.residents.items():
            is_written = name in graph.updates
            held = _Held(
                value.shape,
                value.dtype,
                executable.layouts[name],
                snapshot.revisions.get(name),
                is_borrowed=not is_written and not self.has_workers,
            )
            if self._held.get(name) != held or (is_written and self._held[name].is_borrowed):
                new[name] = held
        on_cpu_workers = new and self.has_workers and self.options.cluster.is_cpu
        transposed = [better_transposed(each) for each in executable.programs] if on_cpu_workers else []
        residents = [
            Resident(
                name,
                held.dtype,
                [shard_of(held.shape, held.layout, coordinates) for coordinates in mesh.coordinates],
                None if name.startswith(STATE) else self._source(name, snapshot.tensors[name]),
                held.is_borrowed,
                tuple(device for device, names in enumerate(transposed) if name in names),
            )
            for name, held in new.items()
        ]
        stale = [each for each in self._loaded if not new.keys().isdisjoint(each.graph.residents)]
        if not stale and task not in self._loaded and len(self._loaded) == MOST_LOADED_PROGRAMS:
            stale = [next(iter(self._loaded))]
        replaced = [name for name in new if name in self._held]
        for each in stale:
            del self._loaded[each]
        for name in replaced:
            del self._held[name]
        self._written -= new.keys()
        if stale or replaced:
            self.engine.unload([each.key for each in stale], replaced)
        self.engine.place(residents)
        self._held |= new
        if task not in self._loaded:
            self.engine.load(task.key, executable.programs, self._fuses(task))

    def _source(self, name: str, tensor: Tensor) -> Tensor | Stored:
        if not tensor.is_meta:
            return tensor
        if tensor not in self.stored:
            raise Error(
                f"{name} is on the meta device, so it has no values; load it, or use `sw.from_pretrained`"
            )
        if (
            tensor._version != self._versions[tensor]
            or tensor.shape != self.stored[tensor].recipe.outputs[0].shape
        ):
            raise Error(f"{name} was changed, but its values lie in the checkpoint; assign a new parameter")
        return self.stored[tensor]

    def _fuses(self, task: Task) -> bool:
        if self.options.compile is not None:
            return self.options.compile
        places = {device.place for device in self.options.cluster.devices}
        size = 0 if task.is_brief else sum(value.nbytes for value in task.graph.residents.values())
        return size >= SMALLEST_FUSED_MODEL and all(
            each.type == "cuda" and has_compiler(each) for each in places
        )
