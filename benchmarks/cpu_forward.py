"""A forward pass on one-thread CPU workers, against plain PyTorch and against DTensor with the usual plan."""

import argparse
import os

import torch
import torch.distributed as dist

import shardwise as sw
from common import difference, llama, medians, print_machine, print_times, tokens
from ranks import ranks
from shardwise.hardware.cores import usable_cores


def dtensor():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = parallelize_module(llama("small"), mesh, plan, src_data_rank=None)

    def run(length, wants_logits=False):
        with torch.no_grad():
            logits = model(tokens(length), use_cache=False).logits
            logits = logits.wait() if hasattr(logits, "wait") else logits
        return logits.numpy() if wants_logits and dist.get_rank() == 0 else None

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=min(8, len(usable_cores())))
    count = parser.parse_args().workers
    cores = usable_cores()[:count]
    os.sched_setaffinity(0, [cpu for core in cores for cpu in core])
    print_machine()
    model = llama("small")

    def plain(ids, threads):
        torch.set_num_threads(threads)
        with torch.inference_mode():
            return model(ids, use_cache=False).logits

    with ranks(dtensor, cores) as peer, sw.parallelize(model, f"cpu/{count}", strategy="tp") as parallel:
        for length, repeats in ((1, 15), (256, 3)):
            ids = tokens(length)
            expected = plain(ids, count)
            for logits in (parallel(ids, use_cache=False).logits, torch.from_numpy(peer(length, True)[0])):
                assert difference(logits, expected) < 1e-5
            contenders = {
                "Shardwise": lambda ids=ids: parallel(ids, use_cache=False),
                "DTensor": lambda length=length: peer(length),
                "PyTorch, 1 thread": lambda ids=ids: plain(ids, 1),
                f"PyTorch, {count} threads": lambda ids=ids: plain(ids, count),
            }
            print_times(f"{length} tokens, {count} workers", medians(contenders, repeats), "Shardwise")


if __name__ == "__main__":
    main()
