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
from shardwise.runtime.stored import Stored


class Narrow(NamedTuple):
    """`decoder` makes the weight from the `parts`, which are its state inputs. Equal decoders have equal `key`s."""

    decoder: Graph
    parts: Mapping[str, Lazy]
    key: Hashable


def narrow_form(value: Lazy) -> Narrow | None:
    stored = value.host
    is_new = value.narrow is None and isinstance(stored, Stored)
    if is_new and (nodes := stored.decoding) and nodes[-1].result.dtype == value.meta.dtype:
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


def narrow_key(value: Lazy) -> Hashable:
    return (form := narrow_form(value)) and form.key


def as_held(weights: Mapping[str, Lazy], graph: Graph | None = None) -> dict[str, Lazy]:
    """The values of the buffers that hold these weights. A `graph` that trains a quantized weight reads it whole."""
    held = dict[str, Lazy]()
    for name, value in weights.items():
        if (form := narrow_form(value)) and not (graph and name in graph.state_inputs):
            held |= {name + suffix: part for suffix, part in form.parts.items()}
        else:
            held[name] = value
    return held
