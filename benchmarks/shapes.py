"""Training on batches of random lengths: the cost of a new shape, and a whole run against eager and `torch.compile`.

Each contender runs in a process of its own, with empty caches. Its clock starts when the model has been built.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch

import shardwise as sw
from common import CACHES, SHAPES, llama, print_machine, print_times, seconds, tokens

ON_GPU = {
    "shape": "llama-3.2-1b",
    "rows": 8,
    "shortest": 300,
    "longest": 1000,
    "steps": 1000,
    "devices": "cuda:0",
}
ON_CPU = {"shape": "tiny", "rows": 2, "shortest": 60, "longest": 200, "steps": 40, "devices": "cpu/2"}


def train(contender, given):
    """The time and the loss of each step, and for Shardwise the times of new lengths against known ones."""
    is_gpu = given.devices.startswith("cuda")
    device, dtype = ("cuda", torch.bfloat16) if is_gpu else ("cpu", torch.float32)
    model, losses = llama(given.shape, dtype, device).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if contender != "Shardwise":  # cuDNN would prepare each new length, for longer than a step takes
        torch.backends.cuda.enable_cudnn_sdp(False)

    def start():
        nonlocal model
        if contender == "Shardwise":
            model = sw.distribute(model, given.devices)
        elif contender != "eager":
            model = torch.compile(model, dynamic=True)

    def step(length):
        ids = tokens(length, given.rows, SHAPES[given.shape]["vocab_size"]).to(device)
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    lengths = random.Random(0).choices(range(given.shortest, given.longest + 1), k=given.steps)
    times = [seconds(start), *(seconds(partial(step, length)) for length in lengths)]
    if contender != "Shardwise":
        return times, losses, None
    unseen = [length for length in range(given.shortest + 1, given.longest) if length not in lengths]
    pairs = [
        [seconds(partial(step, length)) for _ in range(2)] for length in random.Random(1).sample(unseen, 9)
    ]
    sw.controller(model).close(discard=True)
    return times, losses[: given.steps], statistics.median(new / known for new, known in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (ON_GPU if torch.cuda.is_available() else ON_CPU).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--peers", nargs="*", default=["eager", "torch.compile"])
    given, runs = parser.parse_args(), {}
    print_machine()
    for contender in ("Shardwise", *given.peers):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, dict.fromkeys(CACHES, folder), SHARDWISE_FUSE="later"),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            runs[contender] = times, _, _ = fresh.submit(train, contender, given).result()
        late = statistics.mean(times[-given.steps // 2 :])
        print(f"{contender}: {sum(times):.1f} s in all, and {late * 1e3:.0f} ms for a late step", flush=True)
    for _, losses, _ in runs.values():
        torch.testing.assert_close(losses[:20], runs["Shardwise"][1][:20], rtol=0.02, atol=0)
    lengths = f"{given.rows} rows of {given.shortest} to {given.longest} tokens"
    title = f"{given.shape}, {given.steps} steps of {lengths}, with the start"
    print_times(title, {name: sum(run[0]) for name, run in runs.items()}, "Shardwise")
    warm = {name: statistics.mean(run[0][-given.steps // 2 :]) for name, run in runs.items()}
    print_times("A step of the second half", warm, "Shardwise")
    print(f"\nA new length takes {runs['Shardwise'][2]:.2f}x the time of its second step")
    print("The first steps of Shardwise:", ", ".join(f"{time:.1f} s" for time in runs["Shardwise"][0][:6]))


if __name__ == "__main__":
    main()
