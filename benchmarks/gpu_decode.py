"""Decoding at batch 1 on one whole GPU, against `transformers` with a static cache and `torch.compile`."""

import argparse
import statistics
import time
from functools import partial
from types import SimpleNamespace

import torch

import shardwise as sw
from common import llama, medians, print_machine, print_times, seconds, tokens

FEW, MANY = 72, 144  # up to 64 tokens are made while the model is recorded, and arrive together


def worst_shortfall(model, sequence, prompt_length):
    """How far a chosen token's logit lies below the best, by eager PyTorch, in standard deviations.

    Random weights give near ties, so two correct runs soon part. Each is checked on its own tokens.
    """
    with torch.no_grad():
        logits = model(sequence[:, :-1], logits_to_keep=sequence.shape[1] - prompt_length).logits[0].float()
    chosen = logits.gather(1, sequence[0, prompt_length:, None])[:, 0]
    return float(((logits.amax(1) - chosen) / logits.std(1)).max())


def seconds_for_a_token(generate, prompt):
    """Between the arrivals of tokens, which leaves out the work that a call does once."""
    arrivals = []
    streamer = SimpleNamespace(put=lambda _: arrivals.append(time.perf_counter()), end=lambda: None)
    generate(prompt, max_new_tokens=MANY, streamer=streamer)
    return (arrivals[-1] - arrivals[FEW]) / (MANY - FEW)


def seconds_at_the_limit(model):
    """To read all weights but the embeddings, at the higher of the rates at which this GPU sums and copies."""
    numbers = torch.randn(2**29, device="cuda")
    kernels = {"sum": numbers.sum, "copy": lambda: numbers[: 2**28].copy_(numbers[2**28 :])}
    times = medians(
        {name: lambda each=each: [each() for _ in range(20)] for name, each in kernels.items()}, 3
    )
    size = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    return size / (20 * numbers.nbytes / min(times.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-length", type=int, default=100)
    length = parser.parse_args().prompt_length
    print_machine()
    model, ids = llama("llama-3-8b", torch.bfloat16, "cuda"), tokens(length).cuda()
    with sw.parallelize(model, "cuda:0") as parallel:
        static = partial(model.generate, cache_implementation="static", max_cache_len=length + MANY)
        runs = {"Shardwise": parallel.generate, "transformers, static, compiled": static}
        cases = {
            (name, n): partial(run, ids, max_new_tokens=n) for name, run in runs.items() for n in (1, MANY)
        }
        for name in runs:
            first = seconds(cases[name, MANY])
            shortfall = worst_shortfall(model, cases[name, MANY](), length)
            print(f"{name}: first call {first:.0f} s, worst shortfall {shortfall:.2f}", flush=True)
            assert shortfall < 0.5
        times = medians(cases, repeats=2, rounds=2, warm_up=1)
        steps = {
            name: statistics.median(seconds_for_a_token(run, ids) for _ in range(3))
            for name, run in runs.items()
        }
    print_times(f"One token, after a prompt of {length}", steps, "Shardwise")
    limit = seconds_at_the_limit(model)
    print(
        f"Reading the weights takes {limit * 1e3:.2f} ms, which is {limit / steps['Shardwise']:.0%} of our time"
    )
    print_times("A call of one token", {name: times[name, 1] for name in runs}, "Shardwise")
    print_times(f"The whole call, {MANY} tokens", {name: times[name, MANY] for name in runs}, "Shardwise")


if __name__ == "__main__":
    main()
