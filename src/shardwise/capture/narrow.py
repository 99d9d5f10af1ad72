"""A quantized weight is an ordinary tensor to the model, and lies on the devices as its codes and scales.

That holds for the value that the checkpoint gave. Whatever is written to the weight later is an ordinary value.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from shardwise.capture.lazy import Lazy
from shardwise.capture.signature import dense_meta
from shardwise.ir.graph import Graph, Value
from shardwise.ir.narrow import PARTS, TRANSPOSED


class Narrow(NamedTuple):
    """`decoder` makes the weight from the `parts`, which are its state inputs. Equal decoders have equal `key`s."""

    decoder: Graph
    parts: Mapping[str, Lazy]
    key: Hashable


def narrow_form(value: Lazy) -> Narrow | None:
    stored = value.host
    nodes = getattr(stored, "decoding", ()) if value.narrow is None else ()  # of a `Stored`
    if nodes and nodes[-1].result.dtype == value.meta.dtype:
        prefix = TRANSPOSED * (len(nodes) > 1)
        named = zip(PARTS, nodes[0].args, strict=False)
        inputs = {prefix + suffix: part for suffix, part in named if isinstance(part, Value)}
        parts = {
            suffix: Lazy(dense_meta(part.shape, part.dtype), None, host=stored.only(part))
            for suffix, part in inputs.items()
        }
        decoder = replace(stored.recipe, state_inputs=inputs, constants={}, nodes=nodes)
        value.narrow = Narrow(decoder, parts, repr([node.signature for node in nodes]))
    return value.narrow
