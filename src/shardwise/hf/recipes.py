"""How each of a model's tensors is made from the stored ones.

`transformers` renames, stacks and splits tensors as it loads them. Its own conversions are traced here, so
that a device can follow them backwards to the parts that it needs.
"""

import copy
from collections.abc import Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardwise.base.errors import Error, describe
from shardwise.capture.functionalize import functionalize
from shardwise.capture.recorder import Recorder
from shardwise.hf.narrow import hoisted
from shardwise.ir.builder import Builder, rewrite
from shardwise.ir.canonicalize import canonicalize
from shardwise.ir.graph import Graph, Node, Value, aten
from shardwise.runtime.stored import Stored
from shardwise.runtime.tensor_file import FileTensor


def recipes(model: Any, entries: Mapping[str, Stored]) -> dict[str, Stored]:
    """A recipe for each key of the model's state dict that the checkpoint supplies."""
    conversions = get_model_conversion_mapping(model)
    wanted = model.state_dict()
    prefix = model.base_model_prefix
    renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    supplied: dict[str, Stored] = {}
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(entries, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted and pattern is None:
            supplied[name] = entries[key]
        elif name in wanted:
            groups.setdefault(name, {})[key] = pattern
    for name, patterns in groups.items():
        converter = next(rule for rule in converters if next(iter(patterns.values())) in rule.source_patterns)
        try:
            supplied |= _traced(copy.deepcopy(converter), name, patterns, entries, model)
        except Exception as error:
            raise Error(
                f"cannot make {name} from the checkpoint ({describe(error)}); check its files"
            ) from error
    return {
        name: hoisted(stored, wanted[name].dtype) if stored.is_quantized else stored
        for name, stored in supplied.items()
        if name in wanted
    }


def _traced(
    converter: Any, name: str, patterns: Mapping[str, str], entries: Mapping[str, Stored], model: Any
) -> dict[str, Stored]:
    recorder, sources = Recorder(), {key: entries[key].recipe.outputs[0] for key in patterns}
    fakes = {key: recorder.placeholder(value) for key, value in sources.items()}
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, fakes[key])
    with recorder.recording():
        made = converter.convert(name, model=model, config=model.config)
        results = [recorder.value(item[0] if isinstance(item, list) else item) for item in made.values()]
    strides = {sources[key]: fake.stride() for key, fake in fakes.items()}
    strides |= {value: tensor.stride() for value, tensor in recorder.constants.items()}
    nodes, outputs, _ = functionalize(recorder.nodes, strides, results)
    graphs = [
        canonicalize(rewrite(Graph((), sources, recorder.constants, tuple(nodes), (output,)), _unstacked))
        for output in outputs
    ]
    return {target: _after(graph, entries) for target, graph in zip(made, graphs, strict=True)}


def _unstacked(builder: Builder, node: Node) -> Value | None:
    """A stack as a concatenation, which a device can follow back to its own experts."""
    if node.op is not aten.stack.default:
        return None
    dim, shape = node.arg("dim") % node.result.ndim, node.operands[0].shape
    return builder.cat(
        [builder.reshape(part, (*shape[:dim], 1, *shape[dim:])) for part in node.operands], dim
    )


def _after(conversion: Graph, entries: Mapping[str, Stored]) -> Stored:
    """The recipes of the conversion's inputs, and then the conversion."""
    inputs, constants, nodes = dict[str, Value](), dict(conversion.constants), list[Node]()
    tensors = dict[str, FileTensor]()
    for source in map(entries.__getitem__, conversion.state_inputs):
        inputs.update(source.recipe.state_inputs)
        constants.update(source.recipe.constants)
        nodes += source.recipe.nodes
        tensors.update(source.tensors)
    return Stored(Graph((), inputs, constants, (*nodes, *conversion.nodes), conversion.outputs), tensors)
