"""Write trained weights as a Hugging Face checkpoint, a few at a time, or as a `peft` adapter."""

import copy
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from shardwise.capture.modules import stand_in
from shardwise.errors import Error
from shardwise.pretrained.files import INDEX, WEIGHTS
from shardwise.runtime.shard_files import write_tensors
from shardwise.training.publishing import publishing
from shardwise.training.weights import Weights

BYTES_PER_FILE = 2**31
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(weights: Weights, folder: str | os.PathLike[str], merge: bool, tokenizer: Any) -> None:
    model: Any = weights.placed.model
    has_adapter = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
    base = model.get_base_model() if has_adapter else model
    if not hasattr(base, "save_pretrained") or not hasattr(base, "config"):
        raise Error(f"{type(base).__name__} is no `transformers` model; save `trainer.state_dict()` instead")
    if hasattr(model, "peft_config") and not has_adapter:
        raise Error(
            "the adapter was added in place; add it with `peft.get_peft_model`, or save `trainer.state_dict()`"
        )
    is_adapter = has_adapter and not merge
    main, other = ("adapter_config.json", "config.json")[:: 1 if is_adapter else -1]
    if isinstance(folder, (str, os.PathLike)) and os.path.exists(os.path.join(folder, other)):
        raise Error(
            f"{folder} already has {other}, which would be confused with this export; choose another folder"
        )
    with publishing(folder, main) as draft:
        if is_adapter:
            _write_adapter(model, weights, draft)
        else:
            _write_model(base, _merged(model, weights) if has_adapter else _own(weights), draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        written = {each.name for each in draft.iterdir()}
    for old in () if is_adapter else Path(folder).iterdir():
        if _WEIGHT_FILE.fullmatch(old.name) and old.name not in written:
            old.unlink()


def _own(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Tied weights come once, under their first key."""
    first: dict[str, str] = {}
    for key, name in weights.keys().items():
        if isinstance(name, str):
            first.setdefault(name, key)
    return ((first[name], tensor) for name, tensor in weights.read(first))


def _write_model(model: Any, tensors: Iterator[tuple[str, Tensor]], draft: Path) -> None:
    homes: dict[str, int] = {}
    pending: dict[str, Tensor] = {}
    count = total = 0

    def write() -> None:
        nonlocal count
        # Other programs know the names and shapes that were published, not those of this `transformers`.
        stored = revert_weight_conversion(model, pending)
        write_tensors(str(draft / str(count)), stored)
        homes.update(dict.fromkeys(stored, count))
        pending.clear()
        count += 1

    # Tensors that are stored as one lie in one layer, so a file ends only between layers.
    for _, layer in groupby(tensors, lambda pair: re.findall(r"\d+", pair[0])[:1]):
        if sum(each.nbytes for each in pending.values()) >= BYTES_PER_FILE:
            write()
        for key, tensor in layer:
            pending[key], total = tensor, total + tensor.nbytes
    write()
    names = (
        [WEIGHTS]
        if count == 1
        else [f"model-{each + 1:05}-of-{count:05}.safetensors" for each in range(count)]
    )
    for number, name in enumerate(names):
        (draft / str(number)).rename(draft / name)
    if count > 1:
        index = {
            "metadata": {"total_size": total},
            "weight_map": {key: names[at] for key, at in homes.items()},
        }
        (draft / INDEX).write_text(json.dumps(index, indent=1))
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.to_json_file(draft / "generation_config.json")


def _write_adapter(model: Any, weights: Weights, draft: Path) -> None:
    """`peft` picks what it wants from a state dict. The frozen weights in it need no contents."""
    tensors, keys = weights.placed.snapshot().tensors, weights.keys()
    marks = [f".{adapter}" for adapter in model.peft_config]
    own = {name for name in tensors if name in weights.changed or any(mark in name for mark in marks)}
    embeddings = {
        id(each.weight)
        for each in (model.get_input_embeddings(), model.get_output_embeddings())
        if hasattr(each, "weight")
    }
    found = dict(
        weights.read([name for name, each in tensors.items() if name in own or id(each) in embeddings])
    )
    state = {key: found.get(name, tensors[name]) for key, name in keys.items() if isinstance(name, str)}
    lost = [
        name
        for name in weights.changed
        if isinstance(tensors[name], nn.Parameter) and not any(mark in name for mark in marks)
    ]
    if lost and all(getattr(each, "bias", "none") == "none" for each in model.peft_config.values()):
        raise Error(f"{min(lost)} was trained but is no part of the adapter; export with `merge=True`")
    with weights.guard.lifted():
        model.save_pretrained(
            str(draft), state_dict=state, save_embedding_layers=_has_adapted_embeddings(model)
        )


def _has_adapted_embeddings(model: Any) -> bool:
    return any(
        hasattr(each, "base_layer") for each in (model.get_input_embeddings(), model.get_output_embeddings())
    )


def _merged(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """`peft` merges each adapted layer, on a copy that alone has its contents."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(each.is_prompt_learning for each in model.peft_config.values()):
        raise Error("a learned prompt cannot be merged into weights; export without `merge`")
    names = {id(tensor): name for name, tensor in weights.placed.snapshot().tensors.items()}
    seen: set[int] = set()

    def filled(tensor: Tensor) -> Tensor:
        if id(tensor) not in names:
            return tensor
        ((_, contents),) = weights.read([names[id(tensor)]])
        return nn.Parameter(contents, False) if isinstance(tensor, nn.Parameter) else contents

    def walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if isinstance(module, BaseTunerLayer) or hasattr(module, "modules_to_save"):
            layer: Any = stand_in(module, filled)
            if any(uses[id(each)] > 1 for each in module.parameters()):
                raise Error(
                    f"{prefix[:-1]} is tied to another weight, which merging would change too; export without `merge`"
                )
            with torch.no_grad():
                while hasattr(layer, "merge") and hasattr(layer, "base_layer"):
                    layer.merge()
                    layer = layer.base_layer
            if hasattr(layer, "modules_to_save"):
                layer = layer.modules_to_save[layer.active_adapters[0]]
            yield from layer.state_dict(prefix=prefix).items()
            return
        buffers = {
            key: each
            for key, each in module._buffers.items()
            if key not in module._non_persistent_buffers_set
        }
        for key, tensor in {**module._parameters, **buffers}.items():
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                yield prefix + key, filled(tensor).detach()
        for key, child in module.named_children():
            yield from walk(child, f"{prefix}{key}.")

    uses = Counter(id(each) for _, each in model.get_base_model().named_parameters(remove_duplicate=False))
    return walk(model.get_base_model(), "")
