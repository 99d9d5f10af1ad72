"""The checkpoint format: `checkpoint.json`, and the safetensors files that it names. docs/formats.md has it."""

import contextlib
import hashlib
import json
import math
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from itertools import combinations
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, InstanceOf, StrictInt, TypeAdapter, ValidationError, with_config
from safetensors import SafetensorError
from torch import Tensor

from shardwise.base.errors import Damaged, Error, describe
from shardwise.base.json_values import DTYPES, decode, encode
from shardwise.capture.handle import Handle
from shardwise.capture.structure import require_dense
from shardwise.control.buffer_store import Contents, Elsewhere, OnDevices
from shardwise.control.contents import locate, whole
from shardwise.control.controller import Controller
from shardwise.distributed.coordinator import ALONE, GroupCoordinator
from shardwise.distributed.fingerprints import digest
from shardwise.ir.graph import Value
from shardwise.runtime.shard_files import Part, Scattered, file_hash, write_tensors
from shardwise.runtime.tensor_file import File, FileTensor, HeaderEntry, read_header
from shardwise.sharding.shards import Band, Shard, overlap, shard_of
from shardwise.train.optimizers import Group
from shardwise.train.precision import FIRST_SCALE, Precision
from shardwise.train.publishing import publishing

FORMAT = "shardwise-checkpoint"
VERSION = 2
INDEX = "checkpoint.json"
BYTES_PER_FILE = 2**29  # a file's tensors pass through host memory together
_FILE_NAME = re.compile(r"[0-9a-f]{8}-\d+\.safetensors")
Weight = TypeVar("Weight")


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Checkpoint(Generic[Weight]):
    """Its tensors are `Contents`. `frozen` has a hash of each parameter that is not in `weights`."""

    steps: StrictInt
    seed: StrictInt
    draws: StrictInt
    weights: dict[str, Weight]
    frozen: dict[str, str]
    optimizer: str
    groups: list[Group]
    states: dict[str, InstanceOf[dict[Any, Any]]]
    precision: Precision
    extra: Any
    # What `get_extra_state` gives, by its key in a state dict, and the optimizer's own attributes and entries.
    module_states: dict[str, Any] = field(default_factory=dict)
    optimizer_attributes: dict[str, Any] = field(default_factory=dict)
    optimizer_entries: dict[str, Any] = field(default_factory=dict)
    generator: Any = None  # the state of PyTorch's generator, or a list of each rank's if they differ


_FIELDS = {entry.name for entry in fields(Checkpoint)}


def save(checkpoint: Checkpoint[Contents], folder: str | os.PathLike[str], controller: Controller) -> None:
    tensors: list[Contents] = []

    def number_of(item: Any) -> int | None:
        if isinstance(item, Handle):
            (item,) = locate(controller, [item])
        elif isinstance(item, Tensor):
            require_dense(item)
            item = Elsewhere(Value.like(item), item)
        if not isinstance(item, (OnDevices, Elsewhere)):
            return None
        tensors.append(item)
        return len(tensors) - 1

    items = vars(checkpoint) | {"precision": vars(checkpoint.precision)}
    state = {name: encode(item, number_of) for name, item in items.items()}
    coordinator = controller.coordinator
    with publishing(folder, INDEX) if coordinator.is_first else contextlib.nullcontext(Path()) as opened:
        path, stem = coordinator.gather("saves", (str(opened), secrets.token_hex(4)))[0]
        with coordinator.together():
            if not (draft := Path(path)).is_dir():
                raise Error(
                    f"this host cannot see what rank 0 writes in {folder}; use a folder that all hosts share"
                )
        files, listed = _write_tensors(tensors, draft, stem, controller)
        if not coordinator.is_first:
            return
        index = {"format": FORMAT, "version": VERSION, **state, "tensors": listed, "files": files}
        (draft / INDEX).write_text(json.dumps({**index, "sha256": _hash(index)}) + "\n")
    with contextlib.suppress(OSError):
        for old in Path(folder).iterdir():
            if _FILE_NAME.fullmatch(old.name) and old.name not in files:
                old.unlink()


def _hash(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def _write_tensors(
    tensors: Sequence[Contents], draft: Path, stem: str, controller: Controller
) -> tuple[dict[str, str], list[Any]]:
    """Returns the files' hashes, and the index's entry for each tensor. New names replace no earlier file."""
    mesh, listed = controller.compiler.mesh, []
    writers: dict[str, int | None] = {}  # the device that writes each file, or None for this process
    contents: dict[str, dict[str, Any]] = defaultdict(dict)
    latest: dict[int | None, tuple[str, int]] = {}
    for number, tensor in enumerate(tensors):
        shards: Mapping[Any, Shard] = {None: shard_of(tensor.value.shape)}
        if isinstance(tensor, OnDevices) and mesh:
            shards = tensor.wanted(mesh, number).shards
        parts = []
        for writer, shard in shards.items():
            if count := math.prod(shard.shape):
                file, size = latest.get(writer, ("", BYTES_PER_FILE))
                if size >= BYTES_PER_FILE:
                    file, size = f"{stem}-{len(writers)}.safetensors", 0
                writers[file], latest[writer] = writer, (file, size + count * tensor.value.dtype.itemsize)
                contents[file][str(number)] = tensor.name if isinstance(tensor, OnDevices) else tensor
                parts.append({"file": file, "bands": [[band[:4] for band in dim] for dim in shard.bands]})
        listed.append(
            {
                "shape": tensor.value.shape,
                "dtype": str(tensor.value.dtype).removeprefix("torch."),
                "parts": parts,
            }
        )
    by_devices = {
        str(draft / file): (writer, contents[file]) for file, writer in writers.items() if writer is not None
    }
    by_devices = controller.coordinator.gather("names the files", by_devices)[
        0
    ]  # only rank 0's `extra` is kept
    hashes = controller.do(lambda: controller.executor.write(by_devices)) if by_devices else {}
    if not controller.coordinator.is_first:
        return {}, []
    for file in (file for file, writer in writers.items() if writer is None):
        write_tensors(str(draft / file), {key: whole(tensor) for key, tensor in contents[file].items()})
        hashes[str(draft / file)] = file_hash(draft / file)
    return {file: hashes[str(draft / file)] for file in writers}, listed


def load(folder: str | os.PathLike[str], coordinator: GroupCoordinator = ALONE) -> Checkpoint[Elsewhere]:
    """Every byte is checked here, by one of the ranks. The files are held open until the devices have read them."""
    if not isinstance(folder, (str, os.PathLike)) or not os.path.isfile(path := os.path.join(folder, INDEX)):
        raise Error(f"there is no {INDEX} in {folder}; give a folder that `trainer.save` wrote")
    with _reading(path):
        index = json.loads(Path(path).read_bytes())
        _require(index["format"] == FORMAT, "it is another kind of file")
        if index["version"] not in (1, VERSION):
            raise Error(f"{path} has version {index['version']!r}, not {VERSION}; upgrade Shardwise")
        for name in index["files"]:
            _require(_FILE_NAME.fullmatch(name), f"it names {name}, which is not one of its folder's files")
        _require(index.pop("sha256") == _hash(index), "its hash is wrong")
        coordinator.agree(
            "loads", lambda: {"the checkpoint": digest([_hash(index)])}, "give all the same folder"
        )
        hashes = [
            sha256 if at % coordinator.size == coordinator.rank else None
            for at, sha256 in enumerate(index["files"].values())
        ]
        _require(all(isinstance(sha256, str) for sha256 in index["files"].values()), "a hash is invalid")
        with ThreadPoolExecutor(8) as threads:
            paths = [os.path.abspath(os.path.join(folder, name)) for name in index["files"]]
            files = dict(zip(index["files"], threads.map(_opened, paths, hashes), strict=True))
        tensors = [_scattered(str(number), entry, files) for number, entry in enumerate(index["tensors"])]
        if index["version"] == 1:  # those had neither master weights nor loss scaling
            index["precision"] = encode(vars(Precision(False, False, FIRST_SCALE, 0)), lambda _: None)
        items = {name: decode(index[name], tensors.__getitem__) for name in index.keys() & _FIELDS}
        saved = TypeAdapter(Checkpoint[InstanceOf[Elsewhere]]).validate_python(items)
        names = (name for group in saved.groups for name in group["params"])
        _require(all(isinstance(name, str) for name in names), "a group is invalid")
    return saved


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        fault = describe(error)
        if isinstance(error, ValidationError):
            fault = f"{'.'.join(map(str, error.errors()[0]['loc']))} is invalid"
        raise Damaged(f"{path} is damaged ({fault}); restore it, or load an earlier checkpoint") from error


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _opened(path: str, expected: str | None) -> tuple[File, dict[str, HeaderEntry]]:
    with _reading(path):
        _require(os.path.isfile(path), "it is missing")
        file = File(path)
        _require(expected is None or file_hash(file.locate()) == expected, "its hash is wrong")
        return file, read_header(file)


def _scattered(
    key: str, entry: Mapping[str, Any], files: Mapping[str, tuple[File, dict[str, HeaderEntry]]]
) -> Elsewhere:
    _require(entry["dtype"] in DTYPES, f"tensor {key} has no type")
    value, parts = Value(tuple(entry["shape"]), DTYPES[entry["dtype"]]), []
    stored = sum(math.prod(files[part["file"]][1][key].shape) for part in entry["parts"])
    _require(
        stored == value.numel and all(type(size) is int and size >= 0 for size in value.shape),
        f"tensor {key} is incomplete",
    )
    for part in entry["parts"]:
        shard = Shard(value.shape, tuple(tuple(Band(*band[:4]) for band in dim) for dim in part["bands"]))
        file, header = files[part["file"]]
        shape, _, offset, nbytes = header[key]
        held = Value(shape, value.dtype)
        _require(
            len(shard.bands) == value.ndim and shard.shape == shape and nbytes == held.nbytes,
            f"tensor {key} has a wrong part",
        )
        parts.append(Part(FileTensor(file, offset, held), shard))
    pairs = combinations(parts, 2) if len(parts) <= 16 else ()  # the hash alone vouches for many parts
    _require(
        not any(overlap(one.shard, other.shard) for one, other in pairs), f"tensor {key} has a part twice"
    )
    return Elsewhere(value, Scattered(parts))
