"""The steps that all devices of a stage share: nodes, changes of layout, and sends to other stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from shardwise.cluster.speed import Link
from shardwise.ir.graph import Graph, Node, Value
from shardwise.lowering.program import Optimize, Routing, Store
from shardwise.sharding.layout import Layout, Mesh


@dataclass(frozen=True, eq=False)
class Reshard:
    """The same tensor in a layout that differs along one mesh axis.

    A partial maximum becomes a tensor with one more dimension, which has an element on each device.
    """

    source: Value
    result: Value
    axis: int
    is_transfer: bool
    routing: Routing | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source, self.routing.ids) if self.routing else (self.source,)

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class Send:
    """Each device gives its shard to its peer in `stage`. Only the optimizer waits for one that is not urgent."""

    number: int
    source: Value
    stage: int
    is_urgent: bool
    results: ClassVar[tuple[Value, ...]] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Receive:
    number: int
    result: Value
    stage: int
    operands: ClassVar[tuple[Value, ...]] = ()

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.result,)


Step = Node | Reshard | Send | Receive | Store | Optimize


@dataclass(frozen=True)
class Steps:
    """Values have their whole shapes here, and exactly one layout each.

    `graph` has only this stage's state inputs. `outputs` has, by position, those that it delivers. The sends between
    stages have the numbers below `sends`. `islands` has each device's island. It is empty if no collective is
    hierarchical.
    """

    graph: Graph
    mesh: Mesh
    stage: int
    steps: tuple[Step, ...]
    layouts: Mapping[Value, Layout]
    outputs: Mapping[int, Value]
    link: Link
    sends: int
    islands: tuple[int, ...] = ()
    on_gpus: bool = False
