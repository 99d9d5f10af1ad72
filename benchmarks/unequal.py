"""Two devices of which one is three times the other: `auto` against an even split, and the large one alone."""

import argparse
import copy
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from common import llama, medians, print_machine, print_times, tokens
from workloads import Running


def as_if_equal(folder, kind):
    """A cluster file with the same two parts, that gives them equal speeds."""
    speeds = 'flops = { float32 = "1T", bfloat16 = "100T" }\nbandwidth = "500GB/s"\nmemory = "18GiB"\n'
    index = "index = 0\n" * (kind == "cuda")
    parts = (f'[[hosts.devices]]\nkind = "{kind}"\n{index}share = {each}\n{speeds}' for each in (0.75, 0.25))
    (path := Path(folder, "equal.toml")).write_text("[[hosts]]\n" + "".join(parts))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="slices in place of workers")
    parser.add_argument("--train", action="store_true", help="a training step in place of a prefill")
    given = parser.parse_args()
    gpu = given.gpu
    print_machine()
    if gpu:
        model, ids = llama("llama-3.2-1b", torch.bfloat16, num_hidden_layers=4), tokens(2048, 8).cuda()
    else:
        model, ids = llama("small", num_hidden_layers=4), tokens(256, 8)
    devices = "cuda:0/3+1" if gpu else "cpu/3+1"
    title, inputs = ("training", {"labels": ids}) if given.train else ("prefill", {"logits_to_keep": 1})
    with ExitStack() as stack:
        equal = as_if_equal(stack.enter_context(tempfile.TemporaryDirectory()), devices[:4].strip("/"))
        settings = {
            "auto": (devices, {}),
            "even dp": (equal, {"strategy": "dp"}),
            "even tp": (equal, {"strategy": "tp"}),
            "the large part alone": (devices, {"pin": {"*": 0}}),
        }
        inputs = {"input_ids": ids, "use_cache": False, **inputs}
        runs = {
            name: Running(stack, copy.deepcopy(model), inputs, where, **options)
            for name, (where, options) in settings.items()
        }
        results = [each() for each in runs.values()]
        assert max(results) / min(results) < (1.02 if gpu else 1.001), results
        times = medians(runs, 5 if gpu else 2, rounds=5, warm_up=2 if gpu else 1)
        plans = {name: each.object.plan for name, each in runs.items()}
    work = {name: [each.flops for each in plan.devices] for name, plan in plans.items()}
    parts = ", ".join(f"{each[0] / sum(each):.0%}" for each in work.values())
    print_times(f"{title}, {plans['auto'].strategy}; the large part's work: {parts}", times, "auto")


if __name__ == "__main__":
    main()
