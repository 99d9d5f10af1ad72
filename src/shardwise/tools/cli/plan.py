"""`shardwise plan`."""

import contextlib
import itertools
import json
import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import shardwise
from shardwise.base.errors import Error
from shardwise.distributed.launch import is_first, launch
from shardwise.tools.cli import flags, train_flags

if TYPE_CHECKING:
    from shardwise.tools.comparison import Job, Row

MOST_MEASURED_DEVICES, MOST_MEASURED_BYTES, MOST_MEASURED_SECONDS = 16, 2**32, 5.0


@flags.sharing(flags.Planning, flags.Arithmetic, train_flags.Step)
def plan(
    context: Context,
    model: flags.Model,
    devices: Annotated[
        list[str] | None,
        Option(help="Such as h100:2,4,8, cuda:0-3 or cluster.toml. Repeat it to compare machines."),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="By default the checkpoint's own; with --train, as in training.")
    ] = None,
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    train: flags.Train = False,
    generate: Annotated[bool, Option("--generate", help="Serving in place of a forward pass.")] = False,
    price: Annotated[
        list[float] | None,
        Option(min=0, help="Of one device for an hour. Give one, or one for each --devices."),
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, help="Rows in the batch. By default 1; with --train 8; with --generate 64.")
    ] = None,
    length: Annotated[
        int | None,
        Option(
            min=1,
            help="Tokens in each row. By default 64; with --train, as --data needs, or 1,024; with --generate 2,048.",
        ),
    ] = None,
    out: Annotated[str | None, Option(help="Save the plan here, for --plan.")] = None,
    html: Annotated[str | None, Option(help="Write the plan's report here, as one page.")] = None,
    measure: Annotated[
        bool | None, Option(help="Run with random weights, for the report. By default if that is quick.")
    ] = None,
    autocast: Annotated[
        str | None, Option(help="bfloat16 or none. With --train, by default as in training.")
    ] = None,
    lora: Annotated[int, Option(min=0, help="With --train: only LoRA adapters of this rank train.")] = 0,
    data: Annotated[
        list[str] | None, train_flags.data_flag("With --train: the run's data, for its defaults.")
    ] = None,
    transfer_dtype: flags.TransferDtype = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Show whether a forward pass, a training step or serving fits, and how fast it would be.

    It needs no weights, and no devices.
    """
    from shardwise.cluster.presets import machines_in
    from shardwise.tools.comparison import Job

    given, texts, prices = context.params, devices or ["auto"], [*(price or ())] or [None]
    if len(prices) not in (1, len(texts)) or not all(math.isfinite(own) for own in price or ()):
        raise Error("give --price once, or once for each --devices, as a number")
    pairs = zip(texts, itertools.cycle(prices))
    machines = [(machine, own) for text, own in pairs for machine in machines_in(text) or [text]]
    _check(given, len(machines))
    machine = machines[0][0]
    if len(machines) > 1 or generate or price or (machines_in(machine) and not (as_json or out or html)):
        tries_replicas = generate and given["strategy"] == "auto" and not given["plan"]
        job = Job(partial(_predicted, given), partial(_described, given), _remedies(given))
        return _compare(job, machines, as_json, tries_replicas)
    chosen, empty, inputs, options = _planned(given, machine)
    if out is not None and is_first():
        chosen.save(out)
    if html is not None and is_first():
        chosen.save_html(html, model)
    print(json.dumps(chosen.to_dict()) if as_json else chosen)
    if html is not None and (not launch() and _is_quick(chosen, machine) if measure is None else measure):
        _measure(empty, inputs, machine, chosen, html, transfer_dtype=transfer_dtype, **options)
    return None


def _check(given: Mapping[str, Any], count: int) -> None:
    from shardwise.base.files import check_writable

    for name, what in (("out", "plan"), ("html", "report")):
        if given[name] is not None and (count > 1 or given["generate"] or given["price"]):
            raise Error(
                f"--{name} is for one machine's {what}; leave out --generate, --price and other machines"
            )
        if given[name] is not None and is_first():
            check_writable(given[name], what)
    if given["measure"] and given["html"] is None:
        raise Error("--measure is for the report; add --html FILE")
    if given["generate"] and (given["train"] or given["autocast"] == "bfloat16"):
        raise Error("--generate goes with neither --train nor --autocast; choose its type with --dtype")
    for name in () if given["train"] else ("lora", "lora_targets", "data", "packing"):
        if given[name]:
            raise Error(f"--{name.replace('_', '-')} is for a training step; add --train")
    if given["autocast"] not in (None, "bfloat16", "none"):
        raise Error(f"--autocast {given['autocast']} is unknown; use bfloat16 or none")


def _planned(given: Mapping[str, Any], devices: str) -> tuple["shardwise.Plan", Any, Any, dict[str, Any]]:
    model, inputs, options = _example(given, devices)
    plan = shardwise.plan(model, inputs, devices, train=given["train"], **flags.options(given), **options)
    return plan, model, inputs, options


def _example(given: Mapping[str, Any], devices: str) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its inputs, and the options with which it would run."""
    import torch

    from shardwise.hf.inputs import any_loss, random_inputs

    options, autocast = flags.arithmetic(given), given["autocast"]
    if given["train"]:
        from shardwise.tools.finetune.example import example_step

        chosen = train_flags.given_settings(dict(given)) | {"autocast": autocast and autocast != "none"}
        settings, model, inputs = example_step(chosen, devices, given["data"] or ())
        is_mixed = settings.autocast
        options |= {"master_weights": settings.master_weights, "loss": any_loss}
    else:
        model, is_mixed = _opened(given, devices), autocast == "bfloat16"
        inputs = random_inputs(model, given["batch"] or 1, given["length"] or 64, is_padded=False)
    return model, inputs, options | {"autocast": torch.bfloat16 if is_mixed else None}


def _opened(given: Mapping[str, Any], devices: str) -> Any:
    """A card without bfloat16 would emulate it, so by default it is planned for float16."""
    import torch

    from shardwise.cluster.presets import emulates_bfloat16, machines_in, preset_cluster
    from shardwise.hf.model import open_for_plan

    opened = partial(open_for_plan, given["model"], revision=given["revision"], quantize=given["quantize"])
    model: Any = opened(given["dtype"] or "auto")
    may_change = model.dtype == torch.bfloat16 and not given["dtype"] and machines_in(devices)
    return opened("float16") if may_change and emulates_bfloat16(preset_cluster(devices)) else model


def _predicted(given: Mapping[str, Any], devices: str, **changes: Any) -> "Row":
    from shardwise.compiler.options import opening
    from shardwise.serve.forecast import forecast
    from shardwise.tools.comparison import Row

    given = {**given, **changes}
    if not given["generate"]:
        plan, _, inputs, _ = _planned(given, devices)
        first = next(iter(inputs.values()))
        return Row.of(devices, plan, len(first) if first.is_floating_point() else first.numel())
    with opening("plan", devices, False, flags.options(given) | flags.arithmetic(given)) as options:
        model = _opened(given, devices)
        serving = forecast(model, options, *_requests(given, model))
    return Row.of_serving(devices, serving)


def _requests(given: Mapping[str, Any], model: Any) -> tuple[int, int]:
    """Their count and their length."""
    from shardwise.hf.lengths import chosen_length

    return given["batch"] or 64, chosen_length(given["length"], 2048, model.config)


def _described(given: Mapping[str, Any], devices: str) -> str:
    model, inputs, _ = _example(given, devices)
    sizes = _requests(given, model) if given["generate"] else next(iter(inputs.values())).shape
    work = "serving" if given["generate"] else "a training step" if given["train"] else "a call"
    dtype = given["quantize"] or str(model.dtype).removeprefix("torch.")
    return (
        f"tried {work} of {given['model']} on a batch of {' x '.join(f'{size:,}' for size in sizes)}, "
        f"with weights in {dtype}"
    )


def _remedies(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    remedies: list[dict[str, Any]] = [{"lora": 16}] if given["train"] and not given["lora"] else []
    adapters = remedies[0] if remedies else {}
    kinds = {None: ("fp8", "int4"), "int4": ()}.get(given["quantize"], ("int4",))
    remedies += [adapters | {"quantize": kind} for kind in kinds]
    return remedies + [{"offload": "weights"}] * (given["offload"] != "weights")


def _compare(
    job: "Job", machines: Sequence[tuple[str, float | None]], as_json: bool, tries_replicas: bool
) -> None:
    from shardwise.base.progress import waiting_for
    from shardwise.tools.comparison import captions, table, what_would_fit, with_replicas

    rows: list[Row] = []
    for machine, price in machines:
        with waiting_for(f"planning for machine {len(rows) + 1} of {len(machines)}"):
            rows.append(job.on(machine).priced(price))
    if as_json:
        print(json.dumps([row.to_dict() for row in rows]))
        return
    print(table(rows), *captions(job, rows), sep="\n", flush=True)
    for row, (machine, price) in zip(rows, machines, strict=True) if tries_replicas else ():
        with waiting_for(f"planning replicas for {machine}"):
            advice = with_replicas(job, row, price)
        if advice:
            print(advice, flush=True)
    if not any(row.fits in ("yes", "unknown") for row in rows):
        print("The job does not fit in the memory of any of these.", flush=True)
        for remedy in what_would_fit(job, rows):
            print(f"  {remedy}", flush=True)


def _is_quick(chosen: "shardwise.Plan", devices: str) -> bool:
    from shardwise.cluster.parse import parse_cluster
    from shardwise.profiling.profile import exists

    cluster, size = (
        parse_cluster(devices, must_exist=False),
        sum(device.peak_bytes for device in chosen.devices),
    )
    is_here = exists(cluster) and not cluster.is_described and len(cluster.devices) <= MOST_MEASURED_DEVICES
    return is_here and size <= MOST_MEASURED_BYTES and chosen.predicted_seconds <= MOST_MEASURED_SECONDS


def _measure(model: Any, inputs: Any, devices: str, chosen: Any, html: str, **options: Any) -> None:
    """Write the report again, with the timeline of a third call."""
    import torch

    from shardwise.hf.inputs import fill_at_random

    print("running with random weights, for the measured timeline", file=sys.stderr)
    loss, cast = options.pop("loss", None), options.pop("autocast")
    torch.manual_seed(0)
    fill_at_random(model)
    with contextlib.ExitStack() as stack:
        runner: Any
        if loss:
            optimizer = torch.optim.AdamW(
                [weight for weight in model.parameters() if weight.requires_grad], 1e-6
            )
            runner = shardwise.Trainer(
                model, optimizer, devices, plan=chosen, loss=loss, autocast=cast, **options
            )
        else:
            runner = shardwise.controller(shardwise.distribute(model, devices, plan=chosen, **options))
            stack.enter_context(torch.no_grad())
            stack.enter_context(
                torch.autocast(chosen.device_assignment[0].kind, torch.bfloat16, enabled=bool(cast))
            )
        with runner, runner.report(html):
            for _ in range(3):
                float(runner.step(inputs)) if loss else model(**inputs)
