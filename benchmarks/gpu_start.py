"""From weights on the GPU to the first token, or the first LoRA step: with empty caches, and at a second start.

Each start is a process of its own. Its clock starts when the model has been built.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import peft
import torch

import shardwise as sw
from common import CACHES, SHAPES, llama, print_machine, print_times, seconds, tokens


def start(job, is_distributed, shape):
    """The time to the first result, and that result."""
    is_gpu, results = torch.cuda.is_available(), []
    device, dtype = ("cuda:0", torch.bfloat16) if is_gpu else ("cpu", torch.float32)
    model, ids = llama(shape, dtype, device), tokens(512, 1, SHAPES[shape]["vocab_size"]).to(device)
    if job == "LoRA step":
        model = peft.get_peft_model(model.train(), peft.LoraConfig(r=16, target_modules="all-linear"))

    def first_result():
        if is_distributed:
            sw.distribute(model, device)
        if job == "token":
            return results.append(model.generate(ids[:, :100], max_new_tokens=1)[0, -1].item())
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["params"][-1].sum().item()  # waits for the step
        return results.append(loss.item())

    taken = seconds(first_result)
    if is_distributed:
        sw.controller(model).close(discard=True)
    return taken, results[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3-8b" if torch.cuda.is_available() else "tiny")
    shape = parser.parse_args().shape
    print_machine()
    for job in ("token", "LoRA step"):
        runs = {}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, dict.fromkeys(CACHES, folder), SHARDWISE_FUSE="later"),
        ):
            for name in ("empty caches", "second start", "eager"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    runs[name] = fresh.submit(start, job, name != "eager", shape).result()
        print_times(f"{shape}, the first {job}", {name: run[0] for name, run in runs.items()}, "eager")
        for _, result in runs.values():
            torch.testing.assert_close(result, runs["eager"][1], rtol=0.01, atol=0)


if __name__ == "__main__":
    main()
