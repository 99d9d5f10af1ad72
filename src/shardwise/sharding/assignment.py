"""The planner's answer for one graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwise.graph.ir import Graph, Node, Value
from shardwise.sharding.layout import Layout, Mesh
from shardwise.sharding.rule import Placement


@dataclass(frozen=True)
class Assignment:
    """A layout for each input and output of `graph`, none of them partial, and a placement for each node."""

    graph: Graph
    mesh: Mesh
    inputs: Mapping[Value, Layout]
    nodes: Mapping[Node, Placement]
    outputs: tuple[Layout, ...]
