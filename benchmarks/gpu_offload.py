"""Train all weights of the 8B shape on one GPU, with float32 master weights and AdamW, which takes 128 GB."""

import argparse
import time

import torch

import shardwise as sw
from common import llama, medians, print_machine, seconds, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8, help="of 2,048 tokens")
    ids, losses = tokens(2048, parser.parse_args().rows), []
    print_machine()
    model = llama("llama-3-8b", torch.bfloat16, "cuda").train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with sw.Trainer(
        model, optimizer, "cuda:0", master_weights=True, memory="71GiB"
    ) as trainer:  # what a step may use of an H100

        def step():
            losses.append(float(trainer.step({"input_ids": ids, "labels": ids, "use_cache": False})))

        print(f"The first step takes {seconds(step):.0f} s\n{trainer.plan}", flush=True)
        taken = medians({"step": step}, 2, rounds=1, warm_up=2)["step"]
        print(f"A step takes {taken:.2f} s: {ids.numel() / taken:,.0f} tokens/s", flush=True)
        # Once the optimizer has finished, a step returns as soon as the forward and the backward pass are done.
        time.sleep(taken)
        start = time.perf_counter()
        step()
        print(f"The passes keep the GPU computing for {(time.perf_counter() - start) / taken:.0%} of it")
    print(f"At most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB were in use on the GPU")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
