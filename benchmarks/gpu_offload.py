"""Train all weights of the 8B shape on one GPU, with float32 master weights and AdamW, which takes 128 GB."""

import argparse

import torch

import shardwise as sw
from common import llama, medians, print_machine, seconds, tokens


def seconds_in_kernels(step):
    """The driver's utilization would count the copies too. All kernels run on one stream, so their times add up."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in events if not event.name.startswith("Memcpy")) / 1e6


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
        taken = medians({"step": step}, 3, rounds=1, warm_up=0)["step"]
        print(f"A step takes {taken:.2f} s: {ids.numel() / taken:,.0f} tokens/s", flush=True)
        computing = seconds_in_kernels(lambda: (step(), step())) / 2
        print(f"Its kernels take {computing:.2f} s, which is {computing / taken:.0%} of it", flush=True)
        trainer.close(discard=True)  # or all the state would go to temporary files
    print(f"At most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB were in use on the GPU")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
