"""`shardwise train`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Context, Exit, Option

from shardwise.base import progress
from shardwise.base.errors import Error
from shardwise.tools.cli import flags, train_flags
from shardwise.tools.cli.config import read_config
from shardwise.tools.cli.train_flags import data_flag, eval_flag, lora_flag, rate_flag


@flags.sharing(flags.Running, flags.Arithmetic, train_flags.Step)
def train(
    context: Context,
    model: flags.Model,
    data: Annotated[
        list[str],
        data_flag("A JSON, Parquet, CSV, TSV or text file, a pattern, or a dataset's name. Repeat for more."),
    ],
    out: Annotated[
        str | None, Option(help="The folder for metrics, checkpoints and the tuned model.")
    ] = None,
    config: Annotated[
        str | None,
        Option(help="A YAML file with any of these settings.", callback=read_config, is_eager=True),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show the first rows, with the learned tokens marked.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the folder's latest checkpoint.")] = False,
    steps: Annotated[
        int | None, Option(min=1, help="Stop at this step, reading the data again if need be.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Stop after this many passes. Without --steps, 1.")
    ] = None,
    batch: Annotated[
        int | None, data_flag("Rows in a step, on all devices together. By default 8.", min=1, max=2**20)
    ] = None,
    length: Annotated[
        int | None, data_flag("Tokens in each row. By default it suits the data.", min=2, max=2**24)
    ] = None,
    shuffle: Annotated[
        bool | None, data_flag("Take the records in a new order in each epoch, as by default.")
    ] = None,
    lr: Annotated[
        float | None, rate_flag("AdamW's peak rate. By default 5e-5, and 2e-4 for LoRA.", min=0)
    ] = None,
    warmup: Annotated[int | None, rate_flag("Steps in which the rate rises. By default 5%.", min=0)] = None,
    decay: Annotated[
        int | None,
        rate_flag("Steps in which it then falls to a tenth. By default the rest; 0 keeps it.", min=0),
    ] = None,
    weight_decay: Annotated[float | None, rate_flag("By default 0.", min=0)] = None,
    clip_norm: Annotated[float | None, rate_flag("By default 1; 0 is no clipping.", min=0)] = None,
    lora: Annotated[int | None, lora_flag("Train only LoRA adapters of this rank.", min=0)] = None,
    lora_alpha: Annotated[float | None, lora_flag("By default twice the rank.", min=0)] = None,
    eval_data: Annotated[
        list[str] | None, eval_flag("Data to evaluate on, of the same kinds as --data.")
    ] = None,
    eval_split: Annotated[str, eval_flag("Its split, if it is a dataset.")] = "test",
    eval_share: Annotated[
        float | None, eval_flag("Or the share of --data to hold out, such as 0.05.")
    ] = None,
    eval_every: Annotated[
        int | None,
        eval_flag("Steps between evaluations. By default a tenth of the run, and at most 500.", min=1),
    ] = None,
    report_to: Annotated[list[str] | None, eval_flag("tensorboard or wandb. Repeat for both.")] = None,
    autocast: Annotated[
        bool | None, Option(help="Compute in bfloat16, as by default on GPUs that have it.")
    ] = None,
    loss_scaling: Annotated[bool | None, Option(help="Scale the loss in float16, as by default.")] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**62, help="For the order, dropout and adapters. By default 0.")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 100,
    keep: Annotated[int, Option(min=1, help="How many of the latest checkpoints to keep.")] = 2,
    export: Annotated[bool, Option(help="Write the tuned model at the end.")] = True,
    devices: flags.Devices = "auto",
    receipt: flags.Receipt = None,
    dtype: Annotated[
        str | None,
        Option(help="The type of the weights. By default it suits the devices and the checkpoint."),
    ] = None,
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    transfer_dtype: flags.TransferDtype = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Fine-tune a causal language model."""
    from shardwise.compiler.options import coordinator_for
    from shardwise.tools.finetune import preview
    from shardwise.tools.finetune.folder import RunFolder, claimed
    from shardwise.tools.finetune.loop import Limits, Run
    from shardwise.tools.finetune.model import export_run, open_trainer
    from shardwise.tools.finetune.precision import with_types
    from shardwise.tools.finetune.settings import Settings
    from shardwise.tools.finetune.tracking import check_trackers, open_trackers
    from shardwise.tools.receipts.format import check_target
    from shardwise.tools.receipts.training import Recording

    given, epochs = train_flags.given_settings(context.params), epochs or (None if steps else 1)
    options = flags.options(context.params)
    check_trackers(report_to or ())
    if dry_run:
        settings = Settings.of(given, RunFolder(Path(out)).settings(data) if out and resume else None)
        return _show(
            *_read(with_types(settings, devices), data, eval_data or (), eval_split, steps, epochs), as_json
        )
    if out is None:
        raise Error("a run needs a folder; add --out FOLDER")
    coordinator = coordinator_for("shardwise train", options["timeout"], options["inline"])
    with claimed(out, resume, coordinator) as folder, ExitStack() as stack:
        if receipt is not None:
            if folder.owns(receipt):
                raise Error(f"the run needs {receipt} itself; choose another --receipt")
            # This comes after the folder is made, since the receipt may lie in it.
            coordinator.first("checks a path", lambda: check_target(receipt))
        stored = folder.settings(data)
        with coordinator.together():
            settings = Settings.of(given, stored)
            flags.check_receipt(receipt, settings.quantize)
        with coordinator.together():
            dataset, total = _read(
                with_types(settings, devices, coordinator), data, eval_data or (), eval_split, steps, epochs
            )
        settings = dataset.settings
        coordinator.agree(
            "has read the data",
            lambda: {"the data": dataset.digests, "the number of steps": str(total), **asdict(settings)},
            "give all the same files and flags",
        )
        print(preview.summary(dataset, total), file=sys.stderr)
        trainer = stack.enter_context(open_trainer(settings, devices, options))
        every = eval_every or min(500, -(-total // 10))
        run = Run(trainer, dataset, folder, Limits(steps, epochs, save_every, every, keep))
        if receipt is not None:
            run.witness = Recording(receipt, run)
        if resume or folder.is_restart:
            afresh = f"{out} has no checkpoint; starting at step 1"
            print(f"resuming after step {trainer.steps}" if trainer.steps else afresh, file=sys.stderr)
        with coordinator.together():
            names = report_to if report_to and coordinator.is_first else ()
            trackers = open_trackers(stack, names, folder.path, settings, trainer.steps)
        rows = list[dict[str, Any]]()
        with _progress(trainer, total, rows, trackers) as report:
            signal = run.train(report)
        if export and not signal:
            export_run(trainer, settings, folder.path)
        best = folder.best()
    if signal:
        print(f"stopped and saved at step {trainer.steps}; go on with --resume", file=sys.stderr)
        raise Exit(128 + signal)
    _conclude(trainer, folder, rows[-1] if rows else {}, best, export, as_json)


def _read(
    settings: Any,
    sources: Sequence[str],
    eval_sources: Sequence[str],
    eval_split: str,
    steps: int | None,
    epochs: int | None,
) -> tuple[Any, int]:
    """The run's data with all of its settings, and the number of its steps."""
    from shardwise.tools.finetune.data import prepare

    console = progress.console()
    columns = TextColumn("reading the data"), BarColumn(), TextColumn("{task.completed:,} records")
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task("", total=None)
        data = prepare(
            settings, sources, eval_sources, eval_split, lambda done: bar.update(task, completed=done)
        )
        total = data.steps(steps, epochs)
    data.settings = data.settings.scheduled(total)
    return data, total


def _show(data: Any, total: int, as_json: bool) -> None:
    from shardwise.tools.finetune import preview

    if as_json:
        shown = {
            "notes": data.notes,
            "settings": asdict(data.settings),
            "first_rows": preview.first_rows(data),
        }
        print(json.dumps(preview.counts(data, total) | shown))
    else:
        print(preview.marked(data), preview.summary(data, total), sep="\n")


def _conclude(
    trainer: Any, folder: Any, last: dict[str, Any], best: dict[str, Any] | None, export: bool, as_json: bool
) -> None:
    model = str(folder.path / "model") if export else None
    if as_json:
        summary = {"steps": trainer.steps, "loss": last.get("loss"), "eval_loss": last.get("eval_loss")}
        paths = {
            "model": model,
            "metrics": str(folder.metrics),
            "checkpoint": str(folder.checkpoint(trainer.steps)),
            "best_checkpoint": best and str(folder.checkpoint(best["step"])),
        }
        print(json.dumps({**summary, **paths, "plan": trainer.plan.to_dict() if last else None}))
        return
    print(
        f"{trainer.steps} steps"
        + (f", last loss {last['loss']:.4f}" if last else "")
        + (f", held out {last['eval_loss']:.4f}" if "eval_loss" in last else "")
        + (f"; the model is in {model}" if export else "")
    )
    if best and best["step"] != trainer.steps:
        print(
            f"the held-out loss was lowest at step {best['step']}, with {best['eval_loss']:.4f}; "
            f"`shardwise export {folder.path} --best` writes that model"
        )


@contextmanager
def _progress(
    trainer: Any, total: int, latest: list[dict[str, Any]], trackers: Sequence[Any]
) -> Iterator[Any]:
    """A function that shows a step's metrics: as a bar on a terminal, and otherwise as a line."""
    console = progress.console()
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=total, completed=trainer.steps)

        def report(row: dict[str, Any]) -> None:
            if not latest:
                print(trainer.plan, file=sys.stderr)
            latest[:] = [row]
            for track in trackers:
                track(row)
            text = f"loss {row['loss']:.4f}, {row['tokens'] / max(row['seconds'], 1e-4):,.0f} tokens/s"
            text += ", skipped while the loss scale adapts" * ("skipped" in row)
            bar.update(task, completed=row["step"], description=text)
            if "eval_loss" in row:
                text += f", held-out loss {row['eval_loss']:.4f}"
            if "eval_loss" in row or not console.is_terminal:
                print(f"step {row['step']}/{total}: {text}", file=sys.stderr)

        yield report
