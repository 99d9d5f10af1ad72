"""The forms in which a program reads a model's weights, and which buffers hold those that are quantized."""

from collections.abc import Hashable, Mapping

from shardwise.capture.lazy import Lazy
from shardwise.capture.narrow import narrow_form
from shardwise.capture.signature import Meta
from shardwise.control.buffer_store import Weight
from shardwise.ir.graph import Graph

Forms = Mapping[str, tuple[Meta, Hashable]]  # by a weight's name, its layout and the key of its narrow form


def narrow_key(value: Lazy) -> Hashable:
    return (form := narrow_form(value)) and form.key


def forms_of(weights: Mapping[str, Lazy], graph: Graph) -> Forms:
    return {
        name: (value.meta, name not in graph.state_inputs and narrow_key(value))
        for name, value in weights.items()
    }


def values_with_forms(weights: Mapping[str, Weight], forms: Forms) -> dict[str, Lazy] | None:
    """Today's values of the weights, if they are computed and still have these forms."""
    values = dict[str, Lazy]()
    for name, (meta, key) in forms.items():
        value = (storage := weights[name].storage()) and storage.value
        if not value or value.record or value.failure or value.meta is not meta:
            return None
        if key and narrow_key(value) != key:
            return None
        values[name] = value
    return values


def as_held(weights: Mapping[str, Lazy], graph: Graph | None = None) -> dict[str, Lazy]:
    """The values of the buffers that hold these weights. A `graph` that trains a quantized weight reads it whole."""
    held = dict[str, Lazy]()
    for name, value in weights.items():
        if (form := narrow_form(value)) and not (graph and name in graph.state_inputs):
            held |= {name + suffix: part for suffix, part in form.parts.items()}
        else:
            held[name] = value
    return held
