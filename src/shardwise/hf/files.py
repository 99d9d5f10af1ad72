"""Find a checkpoint's files, and list the tensors in them."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

import torch
from safetensors import SafetensorError

from shardwise.base.errors import Error, describe
from shardwise.hf.hub import HubModel
from shardwise.ir.graph import Value
from shardwise.runtime.tensor_file import File, FileTensor, read_header

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# A sound checkpoint may lack these.
_OPTIONAL = ("adapter_config.json", "chat_template.json", "generation_config.json", WEIGHTS)
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


@dataclass(frozen=True)
class Checkpoint:
    """`name` is a folder or a model on the Hub, of which only the files that are asked for are fetched."""

    name: str
    revision: str | None

    def find(self, file: str) -> str | None:
        if os.path.isdir(self.name):
            path = os.path.abspath(os.path.join(self.name, file))
            return path if os.path.isfile(path) else None
        if os.path.exists(self.name):
            raise Error(f"{self.name} is a file; give the folder that holds the checkpoint")
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise Error(f"there is no folder {self.name}; check the path")
        return self._hub.fetch(file, is_optional=file in _OPTIONAL)

    def source(self) -> str:
        """What to give `transformers` as the name. Without the Hub it is the cached copy, which saves retries."""
        config = self.find(CONFIG)
        is_cut_off = not os.path.isdir(self.name) and self._hub.refusal
        return os.path.dirname(config) if config and is_cut_off else self.name

    @cached_property
    def _hub(self) -> HubModel:
        return HubModel(self.name, self.revision)

    def tensors(self) -> dict[str, FileTensor]:
        if path := self.find(WEIGHTS):
            return _entries(path)
        index = self.find(INDEX)
        if index is None:
            raise Error(
                f"{self.name} has no {WEIGHTS}; pickled weights are never read, so save it again with "
                "`save_pretrained`"
            )
        homes, tensors = _read_index(index), dict[str, FileTensor]()
        for file in sorted(set(homes.values())):
            path = self.find(file)
            if path is None:
                raise Error(f"{self.name} lacks {file}, which its index names; restore the file")
            tensors |= {key: entry for key, entry in _entries(path).items() if homes.get(key, file) == file}
        return tensors


def tensors_beside(config: str) -> dict[str, FileTensor]:
    """The tensors of the checkpoint that a config lies in, if all its files are sound. Nothing is fetched."""
    folder, file = os.path.split(config)
    try:
        return Checkpoint(folder, None).tensors() if file == CONFIG else {}
    except Error:
        return {}


def _read_index(path: str) -> dict[str, str]:
    try:
        homes = dict(json.loads(Path(path).read_bytes())["weight_map"])
        outside = [
            file for file in homes.values() if PurePath(file).is_absolute() or ".." in PurePath(file).parts
        ]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"cannot read {path} ({describe(error)}); restore the file") from error
    if outside:
        raise Error(f"{path} names {outside[0]}, which is outside its folder; use a sound checkpoint")
    return homes


def _entries(path: str) -> dict[str, FileTensor]:
    try:
        header = read_header(file := File(path))
    except (OSError, SafetensorError) as error:
        raise Error(f"{path} is truncated or damaged ({describe(error)}); fetch it again") from error
    for key, (_, kind, _, _) in header.items():
        if kind not in _TYPES:
            raise Error(
                f"{path} is quantized ({key} is {kind}), which is not supported; use the full weights"
            )
    return {
        key: FileTensor(file, offset, Value(shape, _TYPES[kind]))
        for key, (shape, kind, offset, _) in header.items()
    }
