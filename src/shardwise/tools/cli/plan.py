"""`shardwise plan`."""

import contextlib
import json
import sys
from typing import Annotated, Any

from typer import Context, Option

import shardwise
from shardwise.base.errors import Error
from shardwise.distributed.launch import is_first, launch
from shardwise.tools.cli import flags, train_flags

MOST_MEASURED_DEVICES, MOST_MEASURED_BYTES, MOST_MEASURED_SECONDS = 16, 2**32, 5.0


@flags.sharing(flags.Planning, flags.Arithmetic, train_flags.Step)
def plan(
    context: Context,
    model: flags.Model,
    devices: flags.Devices = "auto",
    dtype: Annotated[
        str | None, Option(help="By default the checkpoint's own; with --train, as in training.")
    ] = None,
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    train: flags.Train = False,
    batch: Annotated[
        int | None, Option(min=1, help="Rows in the batch. By default 1; with --train, 8.")
    ] = None,
    length: Annotated[
        int | None,
        Option(min=1, help="Tokens in each row. By default 64; with --train, as --data needs, or 1,024."),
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
    """Show how a forward pass or a training step would be divided. It needs no weights, and no devices."""
    import torch

    from shardwise.base.files import check_writable
    from shardwise.hf.inputs import any_loss, random_inputs
    from shardwise.hf.model import open_for_plan

    for path, what in ((out, "plan"), (html, "report")):
        if path is not None and is_first():
            check_writable(path, what)
    if measure and html is None:
        raise Error("--measure is for the report; add --html FILE")
    for name in () if train else ("lora", "data", "packing"):
        if context.params[name]:
            raise Error(f"--{name} is for a training step; add --train")
    if autocast not in (None, "bfloat16", "none"):
        raise Error(f"--autocast {autocast} is unknown; use bfloat16 or none")
    arithmetic, options = flags.arithmetic(shared), flags.options(context.params)
    precision: dict[str, Any] = {}
    if train:
        from shardwise.tools.finetune.example import example_step

        given = train_flags.given_settings(context.params) | {"autocast": autocast and autocast != "none"}
        settings, empty, inputs = example_step(given, devices, data or ())
        is_mixed, precision = settings.autocast, {"master_weights": settings.master_weights}
    else:
        empty, is_mixed = open_for_plan(model, dtype or "auto", revision, quantize), autocast == "bfloat16"
        inputs = random_inputs(empty, batch or 1, length or 64, is_padded=False)
    loss, cast = any_loss if train else None, torch.bfloat16 if is_mixed else None
    chosen = shardwise.plan(
        empty, inputs, devices, train=train, loss=loss, autocast=cast, **options, **arithmetic, **precision
    )
    if out is not None and is_first():
        chosen.save(out)
    if html is not None and is_first():
        chosen.save_html(html, model)
    print(json.dumps(chosen.to_dict()) if as_json else chosen)
    if html is not None and (not launch() and _is_quick(chosen, devices) if measure is None else measure):
        _measure(
            empty,
            inputs,
            devices,
            chosen,
            loss,
            cast,
            html,
            transfer_dtype=transfer_dtype,
            **arithmetic,
            **precision,
        )


def _is_quick(chosen: "shardwise.Plan", devices: str) -> bool:
    from shardwise.cluster.parse import parse_cluster
    from shardwise.profiling.profile import exists

    cluster, size = (
        parse_cluster(devices, must_exist=False),
        sum(device.peak_bytes for device in chosen.devices),
    )
    is_here = exists(cluster) and not cluster.is_described and len(cluster.devices) <= MOST_MEASURED_DEVICES
    return is_here and size <= MOST_MEASURED_BYTES and chosen.predicted_seconds <= MOST_MEASURED_SECONDS


def _measure(
    model: Any, inputs: Any, devices: str, chosen: Any, loss: Any, cast: Any, html: str, **options: Any
) -> None:
    """Write the report again, with the timeline of a third call."""
    import torch

    from shardwise.hf.inputs import fill_at_random

    print("running with random weights, for the measured timeline", file=sys.stderr)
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
