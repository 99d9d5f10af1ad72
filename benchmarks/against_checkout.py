"""This checkout against an earlier one, in one run. Each contender is a process of its own, and they take turns."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import torch

import shardwise as sw
from common import llama, peak_of_workers, print_machine, print_times, seconds, tokens

STEPS, FEW, MANY = 8, 72, 144


def training(form):
    """A step of a 1B model under bfloat16 autocast."""
    ids = tokens(2048, 4).cuda()
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    model = llama("llama-3.2-1b", device="cuda").train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if form.startswith("Trainer"):
        trainer = sw.Trainer(model.cpu(), optimizer, "cuda:0", autocast=torch.bfloat16)
    else:
        sw.distribute(model, "cuda:0")

    def step():
        if form.startswith("Trainer"):
            return trainer.step(batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def timed(reads):
        return seconds(lambda: float([reads(step()) for _ in range(STEPS)][-1])) / STEPS

    losses = [float(step()) for _ in range(4)]
    torch.cuda.empty_cache()
    return losses, lambda: {"": timed(lambda loss: loss), ", each loss read": timed(float)}


def decoding(_):
    model, ids = llama("llama-3-8b", torch.bfloat16, "cuda"), tokens(100).cuda()
    parallel = sw.parallelize(model, "cuda:0")

    def timed(count):
        return seconds(lambda: parallel.generate(ids, max_new_tokens=count))

    first = parallel.generate(ids, max_new_tokens=MANY)[0, 100:101].tolist()
    return first, lambda: {"": (timed(MANY) - timed(FEW)) / (MANY - FEW)}


def one_token(form):
    options = {"static": True} if form == "static" else {}
    parallel, ids = sw.parallelize(llama("small"), "cpu/2", strategy="tp", **options), tokens(1)

    def call():
        return parallel(ids, use_cache=False).logits

    return call()[0, 0, :4].tolist(), lambda: {"": statistics.median(seconds(call) for _ in range(30))}


def memory(strategy):
    """The highest peak of a worker, and what the caller still holds, in GiB."""
    ids, model = tokens(64, 4), llama("small").train()
    trainer = sw.Trainer(model, torch.optim.AdamW(model.parameters()), "cpu/2", strategy=strategy)
    losses = [float(trainer.step({"input_ids": ids, "labels": ids})) for _ in range(4)]
    sizes = {" worker": peak_of_workers() / 2**30, " caller": psutil.Process().memory_info().rss / 2**30}
    return losses, lambda: sizes


# For each work: the earlier checkout's form, and then this one's forms.
WORKS = {
    "training": (training, "Trainer", ["Trainer", "plain loop"]),
    "decoding": (decoding, "generate", ["generate"]),
    "one-token": (one_token, "call", ["call", "static"]),
    "zero-memory": (memory, "dp,zero=3", ["dp,zero=3"]),
    "pipeline-memory": (memory, "pp", ["pp"]),
}


def contend(work, form):
    """Prepare, and then measure once for each line of the input."""
    with contextlib.redirect_stdout(sys.stderr):
        outputs, measure = WORKS[work][0](form)
    print(json.dumps(outputs), flush=True)
    for _ in sys.stdin:
        print(json.dumps(measure()), flush=True)


def start(checkout, work, form):
    path = os.pathsep.join([str(Path(checkout, "src").resolve()), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, __file__, checkout, work, "--form", form]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, **pipes, text=True, env=os.environ | {"PYTHONPATH": path})


def compare(work, earlier, rounds):
    _, before, forms = WORKS[work]
    reference, expected, figures = start(earlier, work, before), None, {}
    for form in forms:  # one at a time, since a GPU has room for only two
        contenders = {f"earlier {before}": reference, form: start(str(Path(__file__).parents[1]), work, form)}
        expected = expected or json.loads(reference.stdout.readline())
        torch.testing.assert_close(
            json.loads(contenders[form].stdout.readline()), expected, rtol=5e-3, atol=0
        )
        for turn, (name, process) in itertools.product(range(1 + rounds), contenders.items()):
            print(file=process.stdin, flush=True)
            for suffix, figure in json.loads(process.stdout.readline()).items():
                figures.setdefault(name + suffix, []).extend([figure] * (turn > 0))
        contenders[form].communicate()
    reference.communicate()
    medians = {name: statistics.median(measured) for name, measured in figures.items()}
    if work.endswith("memory"):
        print(work, {name: f"{size:.2f} GiB" for name, size in medians.items()})
    else:
        print_times(work, medians, f"earlier {before}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", help="the folder of the earlier checkout")
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--form", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.form:
        return contend(*given.works, given.form)
    print_machine()
    for work in given.works:
        compare(work, given.earlier, given.rounds)


if __name__ == "__main__":
    main()
