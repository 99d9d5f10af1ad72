"""Run the headline benchmarks that this machine allows, keep their figures, and draw the README's chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import torch

from chart import draw
from common import TABLES_VARIABLE
from shardwise.cluster.cores import usable_cores

ROOT = Path(__file__).resolve().parents[1]


class Row(NamedTuple):
    """`title` is a pattern for a table. Each of `peers` is one for its contenders, and the fastest match counts."""

    label: str
    title: str
    peers: tuple[str, ...]
    ours: str | None = None  # if not the one that the table names


class Run(NamedTuple):
    command: str
    rows: list[Row]
    cores: int = 1
    gpus: int = 0
    gibibytes: int = 0  # of each GPU


RUNS = {
    "finetuning": Run(
        "gpu_finetune.py",
        [
            Row(
                "Fine-tuning a 1B shape on mixed lengths",
                "8,192 *",
                ("Trainer, packed, *", "Trainer, padded"),
            )
        ],
        gpus=1,
        gibibytes=75,
    ),
    "random-lengths": Run(
        "shapes.py",
        [
            Row(
                "A plain loop on random lengths, with its start",
                "*, with the start",
                ("eager", "torch.compile"),
            )
        ],
        gpus=1,
        gibibytes=44,
    ),
    "many-prompts": Run(
        "gpu_batches.py mixed",
        [Row("128 prompts of mixed lengths on a 1B shape", "mixed", ("transformers, *",))],
        gpus=1,
        gibibytes=22,
    ),
    "decoding": Run(
        "gpu_decode.py",
        [
            Row("Decoding one row of an 8B shape, a token", "One token*", ("transformers*",)),
            Row("The same, a whole call of 144 tokens", "The whole call*", ("transformers*",)),
        ],
        gpus=1,
        gibibytes=22,
    ),
    "loading": Run(
        "loading.py",
        [Row("Loading 16 GB from disk", "* cold", ("transformers",))],
        gpus=1,
        gibibytes=44,
    ),
    "start": Run(
        "gpu_start.py",
        [
            Row("The first token of an 8B shape, with empty caches", "* token", ("eager",), "empty caches"),
            Row("Its first LoRA step, with empty caches", "* LoRA step", ("eager",), "empty caches"),
        ],
        gpus=1,
        gibibytes=44,
    ),
    "cpu-training": Run(
        "cpu_training.py",
        [Row("Training a small Llama on CPU workers", "*", ("PyTorch, *", "DDP", "FSDP2"))],
        cores=2,
    ),
    "several-gpus": Run(
        "several_gpus.py",
        [
            Row("Prefill of a Llama-3-8B shape on several GPUs", "Prefill, *", ("DTensor, *",)),
            Row("Training a Llama-1B shape on several GPUs", "Training, *", ("FSDP2",)),
            Row("Training a stack of layers on several GPUs", "Pipeline, *", ("pipelining, *",)),
        ],
        gpus=2,
        gibibytes=75,
    ),
}


def lack(run):
    """What the run needs and this machine does not have, if anything."""
    cores, gpus = len(usable_cores()), torch.cuda.device_count()
    if cores < run.cores:
        return f"{run.cores} cores, and there is {cores}"
    if gpus < run.gpus:
        return f"{'a GPU' if run.gpus == 1 else f'{run.gpus} GPUs'}, and PyTorch sees {gpus}"
    sizes = (torch.cuda.get_device_properties(at).total_memory / 2**30 for at in range(run.gpus))
    if (size := min(sizes, default=0)) < run.gibibytes:
        return f"{run.gibibytes} GiB on a GPU, and it has {size:.0f}"
    return None


def recorded(run):
    """The script's exit status, and the tables that it printed."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, *f"benchmarks/{run.command}".split()]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {TABLES_VARIABLE: file.name})
        return done.returncode, [json.loads(line) for line in file]


def matching(names, pattern):
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    raise LookupError(f"none of {list(names)} matches {pattern!r}")


def figures_of(row, run, tables):
    by_title = {each["title"]: each for each in tables}
    table = by_title[matching(by_title, row.title)[0]]
    seconds = table["seconds"]
    names = [
        min(matching(seconds, each), key=seconds.get) for each in (row.ours or table["ours"], *row.peers)
    ]
    if min(seconds[name] for name in names) <= 0:
        raise LookupError(f"noise made a difference of two times negative in {table['title']!r}")
    gpus = f"{torch.cuda.device_count()} of {table['gpu']}" if run.gpus > 1 else table["gpu"]
    return {
        **{key: table[key] for key in ("title", "command", "software")},
        "hardware": gpus if run.gpus else table["cpu"],
        "ours": names[0],
        "seconds": {name: float(f"{seconds[name]:.4g}") for name in names},
    }


def measure(run, figures):
    """Replace the figures of each row that the run gives, and return what went wrong."""
    status, tables = recorded(run)
    problems = [f"{run.command} ended with status {status}"] if status else []
    for row in run.rows:
        try:
            figures[row.label] = figures_of(row, run, tables)
        except LookupError as error:
            problems.append(f"no new figure for {row.label!r}: {error}")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    choice.add_argument("--draw-only", action="store_true")
    parser.add_argument(
        "--figures", type=Path, default=ROOT / "docs/speed.json", help="the chart goes beside it"
    )
    given, problems = parser.parse_args(), []
    figures = json.loads(given.figures.read_text()) if given.figures.exists() else {}
    labels = [row.label for run in RUNS.values() for row in run.rows]
    for name in () if given.draw_only else given.only:
        if lacking := lack(RUNS[name]):
            print(f"\n== {name} is skipped: it needs {lacking}", flush=True)
            continue
        print(f"\n== {name}: {RUNS[name].command}", flush=True)
        problems += measure(RUNS[name], figures)
        figures = {label: figures[label] for label in labels if label in figures}
        given.figures.write_text(json.dumps(figures, indent=2) + "\n")
    if figures:
        draw(figures, chart := given.figures.with_suffix(".svg"))
        print(f"\nDrew {os.path.relpath(chart)}")
    else:
        problems.append(f"{given.figures} has no figures to draw")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
