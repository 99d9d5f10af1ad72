"""A peer that runs on one slice of a GPU."""

import torch

from shardwise.backends.streams import lanes
from shardwise.kernels.blas import own_workspaces, target_multiprocessors


def on_one_slice(function, slices):
    """The function as a CUDA graph on the first of these slices, with the cuBLAS sizing that Shardwise uses."""
    lane, graph = lanes(torch.device("cuda:0"), (1 / slices,) * slices)[0], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    target_multiprocessors(lane.multiprocessors)
    with torch.autograd.set_multithreading_enabled(False):  # the sizing holds for this thread
        with torch.cuda.stream(lane.compute):
            function()
        lane.compute.synchronize()
        with own_workspaces(), torch.cuda.graph(graph, stream=lane.compute):
            result = function()
    target_multiprocessors(0)

    def replay():
        with torch.cuda.stream(lane.compute):
            graph.replay()
        lane.compute.synchronize()
        return result

    replay.function = function  # its tensors must outlive the graph
    return replay
