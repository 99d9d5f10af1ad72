"""Train all weights of the 8B shape on one GPU, with float32 master weights and AdamW, which takes 128 GB."""

import argparse
import statistics
import subprocess

import torch

import shardwise as sw
from common import llama, medians, print_machine, seconds, tokens

# The driver's percentage of the time in which a kernel runs, ten times a second.
SAMPLER = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]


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
        step(), step()
        with subprocess.Popen(
            [*SAMPLER, f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"],
            stdout=subprocess.PIPE,
            text=True,
        ) as sampler:
            try:
                taken = medians({"step": step}, 3, rounds=1, warm_up=0)["step"]
            finally:
                sampler.terminate()
            share = statistics.mean(map(int, sampler.stdout))
        print(f"A step takes {taken:.2f} s: {ids.numel() / taken:,.0f} tokens/s", flush=True)
        print(f"The GPU computes for {share:.0f}% of it", flush=True)
        trainer.close(discard=True)  # or all the state would go to temporary files
    print(f"At most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB were in use on the GPU")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
