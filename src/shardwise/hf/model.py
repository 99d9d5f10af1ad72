"""Build a checkpoint's model with its parameters on the meta device."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.base.errors import Error, describe
from shardwise.capture.adoption import adopt_stored
from shardwise.capture.patches import PATCHES
from shardwise.capture.tape import Tape
from shardwise.hf.blank import blank_weights
from shardwise.hf.files import CONFIG, INDEX, WEIGHTS, Checkpoint, tensors_beside
from shardwise.hf.formats import Settings, check_settings, decoded
from shardwise.hf.narrow import KINDS, is_conv1d, narrowed
from shardwise.hf.recipes import recipes
from shardwise.runtime.stored import Stored
from shardwise.runtime.tensor_file import FileTensor
from shardwise.sharding.shards import shard_of

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LARGEST_ALLOCATION = 2**28


def open_pretrained(
    name: str | os.PathLike[str],
    dtype: torch.dtype | str,
    revision: str | None,
    model_class: Any,
    quantize: str | None = None,
) -> tuple[nn.Module, dict[Tensor, Stored]]:
    """The model in eval mode with its buffers filled, and where each of its parameters is stored.

    A quantized checkpoint gives the ordinary model. The weights that `quantize` narrows are frozen.
    """
    _check_quantize(quantize)
    checkpoint = Checkpoint(_name_of(name), revision)
    config, quantization = _read_config(_config_file(checkpoint), checkpoint.name)
    entries = checkpoint.tensors()
    with _building(checkpoint.name):
        dtype = _chosen_type(dtype, config, entries)
        model, tensors = _empty_model(config, dtype, model_class), decoded(entries, quantization, dtype)
        if model.can_generate():
            model.generation_config = _read_generation_config(checkpoint)
    return model, _by_parameter(model, _assigned(model, recipes(model, tensors), checkpoint.name), quantize)


def _check_quantize(quantize: str | None) -> None:
    if quantize not in (None, *KINDS):
        raise Error(f"quantize={quantize!r} is unknown; use one of {', '.join(map(repr, KINDS))}")


def _by_parameter(model: nn.Module, stored: dict[str, Stored], quantize: str | None) -> dict[Tensor, Stored]:
    for key, narrow in narrowed(model, stored, quantize).items() if quantize else ():
        stored[key] = narrow
        model.get_parameter(key).requires_grad_(False)
    return {parameter: stored[key] for key, parameter in model.named_parameters() if key in stored}


def open_config(name: str | os.PathLike[str], dtype: torch.dtype | str, revision: str | None) -> nn.Module:
    """The model in eval mode, from its config alone. `name` may also be the path of a JSON file."""
    return _from_config(_name_of(name), dtype, revision)[0]


def open_for_plan(
    name: str | os.PathLike[str], dtype: torch.dtype | str, revision: str | None, quantize: str | None
) -> nn.Module:
    """As `open_config`, but each quantized weight is a handle that knows its parts. No weights are fetched.

    A checkpoint's files say what those parts are. Where they are not at hand, its config has to.
    """
    _check_quantize(quantize)
    model, path, quantization = _from_config(name := _name_of(name), dtype, revision)
    if not (quantization or quantize):
        return model
    with _building(name):
        if entries := tensors_beside(path) if quantization else {}:
            stored = _assigned(model, recipes(model, decoded(entries, quantization, model.dtype)), name)
        else:
            stored = blank_weights(model, quantization)
    sources = _by_parameter(model, stored, quantize).items()
    with PATCHES:
        adopt_stored(Tape(), {weight: source for weight, source in sources if source.decoding})
    return model


def _from_config(
    name: str, dtype: torch.dtype | str, revision: str | None
) -> tuple[Any, str, Settings | None]:
    """Also the config's path, and how the checkpoint is quantized."""
    is_file = name.lower().endswith(".json") and not os.path.isdir(name)
    if is_file and not os.path.isfile(name):
        raise Error(f"there is no file {name}; check the path")
    path = os.path.abspath(name) if is_file else _config_file(Checkpoint(name, revision))
    config, quantization = _read_config(path, name)
    entries = tensors_beside(path) if dtype in ("auto", None) and not config.dtype else {}
    with _building(name), _LargeTensorsOnMeta():
        return _empty_model(config, _chosen_type(dtype, config, entries), None), path, quantization


def load_reference(name: str, dtype: str, revision: str | None) -> Any:
    """The whole model as `transformers` loads it, once its files have passed the checks here."""
    empty: Any
    empty, stored = open_pretrained(name, dtype, revision, None)
    if any(source.is_quantized for source in stored.values()):  # it would need the format's own library
        for weight, source in stored.items():
            contents = source.read(
                shard_of(tuple(weight.shape)), torch.empty_like(weight, device="cpu").detach()
            )
            torch.utils.swap_tensors(weight, nn.Parameter(contents))
        return empty
    transformers.utils.logging.disable_progress_bar()
    return type(empty).from_pretrained(
        name, config=empty.config, dtype=empty.config.dtype, revision=revision, use_safetensors=True
    )


def _name_of(name: str | os.PathLike[str]) -> str:
    if not isinstance(name, (str, os.PathLike)):
        raise Error(f"a checkpoint is a name or a folder, not a {type(name).__name__}; use `sw.parallelize`")
    return os.fspath(name)


def _config_file(checkpoint: Checkpoint) -> str:
    if checkpoint.find("adapter_config.json"):
        raise Error(
            f"{checkpoint.name} holds an adapter; merge it, or load it with `peft` for `sw.parallelize`"
        )
    path = checkpoint.find(CONFIG)
    if path is None and os.path.isdir(checkpoint.name):
        if checkpoint.find("run.json"):
            exported = os.path.join(checkpoint.name, "model")
            step = "" if os.path.isdir(exported) else f"run `shardwise export {checkpoint.name}`, and "
            raise Error(f"{checkpoint.name} is the folder of a training run; {step}give {exported}")
        if checkpoint.find("checkpoint.json"):
            raise Error(
                f"{checkpoint.name} is a trainer's checkpoint; make a model of it with `shardwise export` "
                "or `trainer.export`"
            )
    if path is None:
        raise Error(f"there is no config.json at {checkpoint.name}; check the model's name or folder")
    return path


def _read_config(path: str, name: str) -> tuple[Any, Settings | None]:
    """The config without its `quantization_config`, since what the model saves is not quantized. And that."""
    folder, file = os.path.split(path)
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder if file == CONFIG else path, trust_remote_code=False
        )
    except Exception as error:
        raise Error(
            f"cannot read {path} ({describe(error)}); restore it, or upgrade `transformers`"
        ) from error
    found = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
    if quantization := found[0] or found[1]:
        with _building(name):
            check_settings(quantization, name)
    if getattr(config, "transformers_weights", WEIGHTS) not in (WEIGHTS, INDEX, None):
        raise Error(f"{path} sets transformers_weights, which is not supported; name the file {WEIGHTS}")
    # A config may name kernels on the Hub, which would be fetched and run.
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    config._experts_implementation = None
    config.name_or_path = name
    return config, quantization or None


def _read_generation_config(checkpoint: Checkpoint) -> Any:
    """Older checkpoints keep these settings in config.json."""
    separate = checkpoint.find("generation_config.json")
    folder, file = os.path.split(separate or checkpoint.find(CONFIG) or "")
    return transformers.GenerationConfig.from_pretrained(
        folder, file, **{} if separate else {"_from_model_config": True}
    )


def _chosen_type(dtype: torch.dtype | str, config: Any, entries: Mapping[str, FileTensor]) -> torch.dtype:
    if dtype in ("auto", None):
        stored = (entry.value.dtype for entry in entries.values() if entry.value.dtype in _FLOATS)
        dtype = config.dtype or next(stored, torch.float32)
    chosen = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if chosen not in _FLOATS:
        raise Error(f"dtype={dtype!r} is not supported; use 'auto', 'float32', 'bfloat16' or 'float16'")
    assert isinstance(chosen, torch.dtype)
    return chosen


@contextlib.contextmanager
def _building(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot build the model of {name} ({describe(error)}); check its JSON files") from error


def _empty_model(config: Any, dtype: torch.dtype, model_class: Any) -> Any:
    with _parameters_on_meta():
        model = _build(model_class or _named_class(config), config, dtype).eval()
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for key, parameter in model.named_parameters():
            if re.search(pattern.replace("*", ".*"), key):
                parameter.data = parameter.data.to(kept)
    return model


def _named_class(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _build(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    if hasattr(model_class, "_from_config"):
        return model_class._from_config(config, dtype=dtype)
    return model_class.from_config(config, dtype=dtype, trust_remote_code=False)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, because some, such as rotary tables, are in no checkpoint."""
    thread = threading.current_thread()

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.current_thread() is not thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(emptied)
    with hook, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        yield


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A parameter is allocated before it moves to meta, and one layer's experts can exceed a laptop's memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.randn):
            empty = function(*args, **kwargs | {"device": "meta"})
            if empty.nbytes > _LARGEST_ALLOCATION:
                return empty
        return function(*args, **kwargs)


def _assigned(model: Any, available: Mapping[str, Stored], checkpoint: str) -> dict[str, Stored]:
    """Check that the checkpoint has everything. Tied parameters that are stored separately are untied."""
    names: dict[Tensor, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(key)
    optional = [*(model._keys_to_ignore_on_load_missing or ()), "num_batches_tracked$"]
    stored: dict[str, Stored] = {}
    for tensor, keys in names.items():
        present = [key for key in keys if key in available]
        if not present and (tensor.is_meta or not any(re.search(pattern, keys[0]) for pattern in optional)):
            if (
                tensor.ndim == 3
                and "experts" in keys[0]
                and any(own.is_quantized for own in available.values())
            ):
                raise Error(
                    f"{checkpoint} lacks {keys[0]}, or has it in a quantized layout that is not supported"
                )
            raise Error(f"{checkpoint} lacks {keys[0]}; restore its files, or pass the right `model_class`")
        for key in present:
            value = available[key].recipe.outputs[0]
            if tensor.is_floating_point() and value.dtype not in _FLOATS and tensor.is_meta:
                raise Error(
                    f"{checkpoint} is quantized ({key} is {value.dtype}), but its config.json does not say how; "
                    "restore the files, or use the full weights"
                )
            if available[key].is_quantized and is_conv1d(model.get_submodule(key.rpartition(".")[0])):
                raise Error(
                    f"{checkpoint} has a quantized Conv1D ({key}), which is not supported; use `quantize=`"
                )
            if value.shape != tensor.shape:
                raise Error(
                    f"{key} has the shape {value.shape} in {checkpoint}, and {tuple(tensor.shape)} by its "
                    "config.json; restore the files"
                )
        if not isinstance(tensor, nn.Parameter) and present:
            available[present[0]].read(shard_of(tuple(tensor.shape)), tensor)
        elif present:
            stored |= {key: available.get(key, available[present[0]]) for key in keys}
            for key in present[1:]:
                path, _, name = key.rpartition(".")
                setattr(model.get_submodule(path), name, nn.Parameter(torch.empty_like(tensor)))
    return stored
