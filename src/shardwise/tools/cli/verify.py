"""`shardwise verify`."""

import json
import sys
from typing import Annotated, Any

from rich.progress import Progress
from typer import Argument, Exit, Option

from shardwise.base import progress
from shardwise.base.errors import Error
from shardwise.tools.cli import flags


@flags.sharing(flags.Running)
def verify(
    file: Annotated[str, Argument(help="What --receipt wrote.", show_default=False)],
    model: Annotated[str | None, Option(help="Where the model is. By default where it was.")] = None,
    data: Annotated[
        list[str] | None, Option(help="Where a training run's data is. By default where it was.")
    ] = None,
    devices: flags.Devices = "auto",
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Replay a receipt on any devices, and confirm it or name the first step that differs."""
    from shardwise.tools.receipts.format import TRAIN, Mismatch, Receipt

    receipt = Receipt.load(file)
    if data and receipt.command != TRAIN:
        raise Error("--data is for the receipt of a training run; leave it out")
    if model is not None:
        receipt.model = model
    options = flags.options(shared)
    console, count = progress.console(), len(receipt.steps)
    used_plan, mismatch = None, None
    with Progress(console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("replaying", total=count)

        def report(done: int) -> None:
            bar.update(task, completed=done)

        try:
            if receipt.command == TRAIN:
                from shardwise.tools.receipts import training

                used_plan = training.replay(receipt, data, devices, options, report)
            else:
                from shardwise.tools.receipts import generation

                used_plan = generation.replay(receipt, devices, options, report)
        except Mismatch as error:
            mismatch = error
    if mismatch and (changed := receipt.other_libraries()):
        print(f"the receipt was made with {changed}", file=sys.stderr)
    if as_json:
        summary = {
            "verified": mismatch is None,
            "steps": count,
            "first_differing_step": mismatch and mismatch.step,
            "difference": mismatch and str(mismatch),
        }
        print(json.dumps({**summary, "plan": used_plan and used_plan.to_dict()}))
    elif mismatch:
        print(f"MISMATCH: {mismatch}")
    else:
        print(used_plan, file=sys.stderr)
        print(f"OK: the weights, the inputs and {count} step{'s' * (count > 1)} have the receipt's bits")
    if mismatch:
        raise Exit(1)
