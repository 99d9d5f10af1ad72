"""Two hosts that share one GPU, with NCCL between them; and a host with GPUs beside one with CPU workers."""

import pytest
import torch

from bits import GOLDEN, trained
from hosts import on_ranks
from test_hosts import alike, infer, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def mixed(rank, function, strategy, devices):
    return function(rank, strategy, devices[rank])


def exactly(rank, strategy, devices):
    return trained("llama", devices, strategy=strategy, inline=False)[0]


def test_generation_over_nccl():
    assert alike(on_ranks(None, (1, 1), infer, "tp"))[0] == ["host0/cuda:0", "host1/cuda:0"]


def test_training_over_nccl_with_a_measured_network(profiled):
    assert alike(on_ranks(None, (2, 2), train, "dp=2,pp=2"))[0] == 4


def test_a_gpu_host_and_a_cpu_host_generate():
    assert alike(on_ranks(None, (1, 1), mixed, infer, "pp", ["cuda:0", "cpu/2"]))[0][1] == "host1/cpu/0"


def test_a_host_with_two_gpu_ranks_and_a_cpu_host_give_the_golden_hash():
    found = on_ranks(None, (1, 1), mixed, exactly, "zero=2", ["cuda:0,cuda:0", "cpu/2"])
    assert alike(found) == GOLDEN["llama, trained"]
