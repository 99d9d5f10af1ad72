"""Peers that run as gloo ranks, each with one thread on a core of its own."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _serve(make, rank, cores, store, pipe):
    os.sched_setaffinity(0, cores[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, len(cores)), rank=rank, world_size=len(cores))
    function = make()
    while True:
        pipe.send(function(*pipe.recv()))


@contextmanager
def ranks(make, cores):
    """A function that calls what `make()` gave on each rank, and returns the list of their results."""
    # The ranks keep freed memory for the next step, as Shardwise's training workers do.
    keeping = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    context = mp.get_context("spawn")
    pipes = [context.Pipe() for _ in cores]

    def run(*arguments):
        for ours, _ in pipes:
            ours.send(arguments)
        return [ours.recv() for ours, _ in pipes]

    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_serve, args=(make, rank, cores, f"{folder}/store", theirs))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            with mock.patch.dict(os.environ, keeping):
                process.start()
            theirs.close()
        try:
            yield run
        finally:
            for process in processes:
                process.kill()
