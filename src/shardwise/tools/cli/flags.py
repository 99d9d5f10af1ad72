"""The flags that the commands share."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from typer import Argument, Option

from shardwise.base.errors import Error

Model = Annotated[str, Argument(help="A Hugging Face model's name, or a folder.", show_default=False)]
Devices = Annotated[str, Option(help="Such as cpu/4, cuda:0-3, cuda:0/4 or cluster.toml.")]
_NUMERICS = (
    "fast (the default), repeatable (the same bits on every run), invariant (and in any batch) "
    "or exact (and on any devices)."
)
Receipt = Annotated[
    str | None, Option(help="Write the run's hashes here, for `verify`. It implies exact numerics.")
]
Dtype = Annotated[str, Option(help="float32, bfloat16, float16, or auto for the checkpoint's own.")]
Quantize = Annotated[str | None, Option(help="fp8, int8 or int4: narrow the weights as they load.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Timeout = Annotated[float | None, Option(help="Seconds before a silent device or rank is an error.")]
TransferDtype = Annotated[str | None, Option(help="bfloat16: send gradients between hosts in that type.")]
CacheTokens = Annotated[
    int | None, Option(min=16, help="The tokens that the key-value cache holds. By default what fits.")
]
Json = Annotated[bool, Option("--json", help="Print JSON for programs.")]
Batch = Annotated[int, Option(min=1, help="Rows in the example batch.")]
Length = Annotated[int, Option(min=1, help="Tokens in each row.")]
Train = Annotated[bool, Option("--train", help="A training step in place of a forward pass.")]


@dataclass
class Planning:
    strategy: Annotated[str, Option(help="auto, tp, dp, or a list such as dp=2,tp=2,zero=1.")] = "auto"
    memory: Annotated[str | None, Option(help="A cap for each device, such as 20GiB.")] = None
    offload: Annotated[
        str | None,
        Option(help="What waits in host memory: optimizer, weights or none. By default what does not fit."),
    ] = None
    pin: Annotated[
        list[str] | None,
        Option(help="PATTERN=LAYOUT or PATTERN=DEVICES, such as 'lm_head=cuda:1'. Repeat for more."),
    ] = None
    plan: Annotated[str | None, Option(help="A saved plan to follow.")] = None


@dataclass
class Running(Planning):
    compile: Annotated[bool | None, Option(help="Fuse ops with Inductor. By default where it pays.")] = None
    inline: Annotated[bool, Option("--inline", help="Run all devices in this process, for debugging.")] = (
        False
    )
    timeout: Timeout = None


@dataclass
class Arithmetic:
    numerics: Annotated[str | None, Option(help=_NUMERICS)] = None
    digits: Annotated[
        int | None, Option(help="For exact numerics: 2 is fastest, 4 most accurate. By default 3.")
    ] = None


@dataclass
class Sampling:
    temperature: Annotated[float | None, Option(help="0 is greedy. By default the model's own.")] = None
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from this much of the probability.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, repeats are less likely.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeat.")] = None


def sampling(shared: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate` that the flags of `Sampling` give."""
    given = {field.name: shared[field.name] for field in fields(Sampling)}
    settings = {name: value for name, value in given.items() if value is not None}
    if not settings.keys().isdisjoint(("temperature", "top_k", "top_p")):
        settings["do_sample"] = given["temperature"] != 0
    return {name: value for name, value in settings.items() if (name, value) != ("temperature", 0)}


def sharing(*groups: type) -> Callable[[Any], Any]:
    """Give a command a flag for each field of these dataclasses. Their values arrive in its `**shared`."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [flag for group in groups for flag in inspect.signature(group).parameters.values()]
        after_devices = [flag.name for flag in own].index("devices") + 1
        command.__signature__ = inspect.Signature([*own[:after_devices], *shared, *own[after_devices:]])
        return command

    return decorate


def _pins(given: Iterable[str]) -> dict[str, str]:
    pins = {}
    for pin in given:
        pattern, has_sign, target = pin.partition("=")
        if not has_sign:
            raise Error(
                f"--pin {pin} names no layout and no devices; write it like '*.q_proj.weight=split(0)'"
            )
        pins[pattern] = target
    return pins


def options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for `parallelize` or `Trainer` that a command's flags give, apart from the numerics."""
    names = ("strategy", "memory", "plan", "compile", "inline", "timeout", "transfer_dtype")
    chosen = {name: parameters[name] for name in names if name in parameters}
    if chosen.get("compile", False) is None:
        chosen["compile"] = "auto"
    if offload := parameters.get("offload"):
        chosen["offload"] = offload != "none" and offload
    return chosen | {"pin": _pins(parameters["pin"] or ())}


def arithmetic(shared: Mapping[str, Any], receipt: str | None = None) -> dict[str, Any]:
    return {"numerics": numerics(shared["numerics"], receipt), "digits": shared["digits"]}


def numerics(given: str | None, receipt: str | None) -> str:
    if receipt is None:
        return "fast" if given is None else given
    if given not in (None, "exact"):
        raise Error(
            f"a receipt needs exact numerics, which any devices can replay; leave out --numerics {given}"
        )
    return "exact"


def check_receipt(receipt: str | None, quantize: str | None) -> None:
    if receipt is not None and quantize:
        raise Error("a receipt cannot record --quantize; leave one of them out")


def check_text(texts: Iterable[str], what: str) -> None:
    """Python turns the bytes of an argument that are no UTF-8 into lone surrogates."""
    if any("\ud800" <= letter <= "\udfff" for text in texts for letter in text):
        raise Error(f"{what} is not valid UTF-8; convert it first")


def located(model: str) -> str:
    """A name that finds the model from any working folder."""
    return os.path.realpath(model) if os.path.isdir(model) else model
