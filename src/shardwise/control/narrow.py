"""Which buffers hold a model's weights, if some of those are quantized."""

from collections.abc import Hashable, Mapping

from shardwise.capture.lazy import Lazy
from shardwise.capture.narrow import narrow_form
from shardwise.ir.graph import Graph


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
