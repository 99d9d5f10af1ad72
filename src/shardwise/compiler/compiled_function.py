"""A graph that a model's devices are to run, and whether to fuse it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from shardwise.compiler.compiler import Compiler, OptimizerNeeds
from shardwise.compiler.executable import Executable
from shardwise.compiler.options import Options
from shardwise.ir.graph import Graph, Op, Value
from shardwise.ir.work import flops
from shardwise.planner.assign import ONCE, Copies
from shardwise.sharding.layout import Layout

STEPS_IN_BURST = 16
# With fewer bytes of weights and less arithmetic, `compile="auto"` expects fusion to cost more than it saves.
SMALLEST_FUSED_MODEL, LEAST_FUSED_WORK = 2**28, 2e12


@dataclass(eq=False)
class CompiledFunction:
    """A graph, compiled when it is first needed. It takes the layouts of its state from `leader`.

    `slots` has the layouts of its slots, and a graph with gradients has `needs`. One that `follows` is no pass of a
    model, so its ops take their operands' layouts without a search.
    """

    graph: Graph
    leader: "CompiledFunction | None" = None
    copies: Copies = ONCE
    is_brief: bool = False  # too little of the time is spent in it for fusion to pay
    slots: Mapping[str, Layout] = field(default_factory=dict)
    needs: OptimizerNeeds | None = None
    follows: bool = False
    executable: Executable | None = None
    compiler: Compiler | None = None  # that made it
    sent_kernels: bytes = b""  # its custom ops, as the workers have them
    key: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def burst(self) -> "CompiledFunction":
        """Several steps in one program. A group's next step begins while the other groups are on their way."""
        return CompiledFunction(self.graph, self, self.copies._replace(steps=STEPS_IN_BURST))

    @cached_property
    def custom_ops(self) -> list[Op]:
        return list(dict.fromkeys(node.op for node in self.graph.nodes if node.is_custom))

    @property
    def state_inputs(self) -> Mapping[str, Value]:
        return (self.executable or self).graph.state_inputs


def fuses(graph: Graph, options: Options) -> bool:
    if options.compile is not None:
        return options.compile
    torch_devices = {device.torch_device for device in options.cluster.devices}
    size = sum(value.nbytes for value in graph.state_inputs.values())
    is_large = size >= SMALLEST_FUSED_MODEL or sum(map(flops, graph.nodes)) >= LEAST_FUSED_WORK
    return is_large and all(device.type == "cuda" for device in torch_devices)
