"""A forward pass on one-thread CPU workers, against plain PyTorch and against DTensor with the usual plan."""

import argparse
import os
import tempfile
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import shardwise as sw
from common import difference, llama, medians, print_machine, print_times, tokens
from shardwise.hardware.cores import usable_cores


def dtensor_rank(rank, count, store, cores, pipe):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    os.sched_setaffinity(0, cores)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=rank, world_size=count)
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    model = parallelize_module(
        llama("small"), dist.init_device_mesh("cpu", (count,)), plan, src_data_rank=None
    )
    while True:
        length, wants_logits = pipe.recv()
        with torch.no_grad():
            logits = model(tokens(length), use_cache=False).logits
            logits = logits.wait() if hasattr(logits, "wait") else logits
        pipe.send(logits.numpy() if wants_logits and rank == 0 else None)


@contextmanager
def dtensor(count, cores):
    """A function that runs the model on DTensor ranks, each pinned to a core."""
    context = mp.get_context("spawn")
    pipes = [context.Pipe() for _ in range(count)]

    def run(length, wants_logits=False):
        for ours, _ in pipes:
            ours.send((length, wants_logits))
        logits, *_ = [ours.recv() for ours, _ in pipes]
        return torch.from_numpy(logits) if wants_logits else None

    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=dtensor_rank, args=(rank, count, f"{folder}/store", cores[rank], theirs))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(ranks, pipes, strict=True):
            process.start()
            theirs.close()
        try:
            yield run
        finally:
            for process in ranks:
                process.kill()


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

    with dtensor(count, cores) as peer, sw.parallelize(model, f"cpu/{count}", strategy="tp") as parallel:
        for length, repeats in ((1, 15), (256, 3)):
            ids = tokens(length)
            expected = plain(ids, count)
            for logits in (parallel(ids, use_cache=False).logits, peer(length, wants_logits=True)):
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
