"""Write a device's shards to safetensors files, and read any shard of a tensor that lies in such files."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardwise.errors import Error, describe
from shardwise.runtime.stored import File
from shardwise.sharding.shards import Shard, copy_pieces, overlap


def file_hash(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: str | os.PathLike[str]) -> None:
    """Have a file's contents, or a folder's names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(path: str, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file(_apart(tensors), path, {"format": "pt"})
        flush(path)
    except KeyError as error:  # from its table of types
        raise Error(f"safetensors files cannot hold {error}; convert that tensor to another type") from error
    except (OSError, SafetensorError, ValueError) as error:
        raise Error(
            f"cannot write {path} ({describe(error)}); free some space, or choose another folder"
        ) from error


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Safetensors takes dense tensors that share no memory."""
    dense, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        dense[key] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return dense


class Part(NamedTuple):
    file: File
    key: str
    shard: Shard


@dataclass(frozen=True)
class Scattered:
    """A tensor whose shards lie in files."""

    parts: Sequence[Part]

    def read(self, shard: Shard, out: Tensor) -> Tensor:
        for file, key, held in self.parts:
            if pieces := overlap(held, shard):
                try:
                    with safe_open(file.locate(), "pt", backend="pread") as opened:
                        copy_pieces(opened.get_tensor(key), out, pieces)
                except (OSError, SafetensorError) as error:
                    raise Error(f"cannot read {file.path} ({describe(error)}); restore the file") from error
        return out
