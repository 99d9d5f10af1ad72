"""`shardwise train`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Exit, Option

from shardwise.cli import flags
from shardwise.errors import Error


def train(
    model: flags.Model,
    data: Annotated[
        str, Option(help='Plain text, or JSON Lines with "text" or "messages".', show_default=False)
    ],
    out: Annotated[
        str, Option(help="The folder for metrics, checkpoints and the tuned model.", show_default=False)
    ],
    resume: Annotated[bool, Option("--resume", help="Go on from the folder's latest checkpoint.")] = False,
    steps: Annotated[
        int | None, Option(min=1, help="Stop at this step, reading the data again if need be.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Stop after this many passes. Without --steps, 1.")
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, max=2**20, help="Rows in a step, on all devices together. By default 8.")
    ] = None,
    length: Annotated[
        int | None, Option(min=2, max=2**24, help="Tokens in each row. By default 256.")
    ] = None,
    lr: Annotated[float | None, Option(min=0, help="AdamW's learning rate. By default 5e-5.")] = None,
    warmup: Annotated[
        int | None, Option(min=0, help="Steps in which the rate rises. By default none.")
    ] = None,
    decay: Annotated[
        int | None, Option(min=0, help="Steps in which it then falls to a tenth. By default it stays.")
    ] = None,
    weight_decay: Annotated[float | None, Option(min=0, help="By default 0.")] = None,
    clip_norm: Annotated[float | None, Option(min=0, help="By default 1; 0 is no clipping.")] = None,
    lora: Annotated[int | None, Option(min=0, help="Train only LoRA adapters of this rank.")] = None,
    autocast: Annotated[bool | None, Option(help="Compute in bfloat16.")] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**62, help="For dropout and adapters. By default 0.")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 100,
    keep: Annotated[int, Option(min=1, help="How many of the latest checkpoints to keep.")] = 2,
    export: Annotated[bool, Option(help="Write the tuned model at the end.")] = True,
    devices: flags.Devices = "auto",
    strategy: flags.Strategy = "auto",
    numerics: flags.Numerics = None,
    digits: flags.Digits = None,
    receipt: flags.Receipt = None,
    memory: flags.Memory = None,
    pin: flags.Pin = None,
    plan: flags.PlanFile = None,
    dtype: Annotated[str | None, Option(help="The type of the weights. By default float32.")] = None,
    revision: flags.Revision = None,
    compile: flags.Compile = None,
    inline: flags.Inline = False,
    timeout: flags.Timeout = None,
    transfer_dtype: flags.TransferDtype = None,
    as_json: flags.Json = False,
) -> None:
    """Fine-tune a causal language model."""
    from shardwise.finetune.data import check_start
    from shardwise.finetune.folder import claimed
    from shardwise.finetune.loop import Limits, Run, Settings, export_run, open_trainer
    from shardwise.options import team_for
    from shardwise.receipts.format import check_target
    from shardwise.receipts.training import Recording

    given: dict[str, Any] = {"model": flags.located(model), "revision": revision, "dtype": dtype}
    given |= {"autocast": autocast, "batch": batch, "length": length, "lora": lora, "seed": seed, "lr": lr}
    given |= {"warmup": warmup, "decay": decay, "weight_decay": weight_decay, "clip_norm": clip_norm}
    given |= {
        "numerics": numerics if receipt is None else flags.numerics(numerics, receipt),
        "digits": digits,
    }
    options = flags.running(strategy, memory, pin, plan, compile, inline, timeout)
    options |= {"transfer_dtype": transfer_dtype}
    team = team_for("shardwise train", timeout, inline)
    with team.together():
        check_start(data)
    with claimed(out, resume, team) as folder:
        if receipt is not None:
            if folder.owns(receipt):
                raise Error(f"the run needs {receipt} itself; choose another --receipt")
            team.first("checks a path", lambda: check_target(receipt))  # now, since it may lie in the folder
        settings, rows = Settings.of(given, folder.settings()), list[dict[str, Any]]()
        with open_trainer(settings, devices, options) as trainer:
            run = Run(
                trainer,
                settings,
                data,
                folder,
                Limits(steps, epochs or (None if steps else 1), save_every, keep),
            )
            if receipt is not None:
                run.witness = Recording(receipt, run, data)
            if resume or folder.is_restart:
                print(
                    f"resuming after step {trainer.steps}"
                    if trainer.steps
                    else f"{out} has no checkpoint; starting at step 1",
                    file=sys.stderr,
                )
            with _progress(trainer, steps, rows) as report:
                signal = run.train(report)
            if export and not signal:
                export_run(trainer, settings, folder)
    if signal:
        print(f"stopped and saved at step {trainer.steps}; go on with --resume", file=sys.stderr)
        raise Exit(128 + signal)
    summary = {
        "steps": trainer.steps,
        "loss": rows[-1]["loss"] if rows else None,
        "model": str(folder.path / "model") if export else None,
    }
    if as_json:
        paths = {"metrics": str(folder.metrics), "checkpoint": str(folder.checkpoint(trainer.steps))}
        print(json.dumps({**summary, **paths, "plan": trainer.plan.to_dict() if rows else None}))
    else:
        print(
            f"{trainer.steps} steps"
            + (f", last loss {summary['loss']:.4f}" if rows else "")
            + (f"; the model is in {summary['model']}" if export else "")
        )


@contextmanager
def _progress(trainer: Any, total: int | None, latest: list[dict[str, Any]]) -> Iterator[Any]:
    """A function that shows a step's metrics: as a bar on a terminal, and otherwise as a line."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=total, completed=trainer.steps)

        def report(row: dict[str, Any]) -> None:
            if not latest:
                print(trainer.plan, file=sys.stderr)
            latest[:] = [row]
            text = f"loss {row['loss']:.4f}, {row['tokens'] / max(row['seconds'], 1e-4):,.0f} tokens/s"
            bar.update(task, completed=row["step"], description=text)
            if not console.is_terminal:
                print(f"step {row['step']}{f'/{total}' if total else ''}: {text}", file=sys.stderr)

        yield report
