"""A backend plugs into the runtime through `BACKENDS` alone."""

import contextlib

import torch
from torch import nn

import shardwise as sw
from parity import assert_same, eager
from shardwise.backends import BACKENDS
from shardwise.backends.backend import CpuBackend, Streams


class Refilling:
    """Like a replayed graph, it always runs on the same input tensors."""

    inputs, refills = None, 0

    def fresh(self, may_record):
        return self

    def run(self, runner, arguments):
        if self.inputs is None:
            self.inputs = runner.inputs([argument.clone() for argument in arguments])
        else:
            runner.refill(self.inputs, arguments)
            self.refills += 1
        return runner.execute(self.inputs, interleave=True)


class Noting(Streams):
    def __init__(self):
        self.forks, self.refilling = [], Refilling()

    def forked(self):
        self.forks.append([])
        return contextlib.nullcontext()

    def switch_to(self, device):
        self.forks[-1].append(device)

    def replayer(self, programs, ballot, may_record):
        return self.refilling


def test_a_new_backend_orders_and_replays_the_runs(monkeypatch):
    streams = Noting()
    monkeypatch.setitem(BACKENDS, "cpu", type("Toy", (CpuBackend,), {"streams": lambda *_: streams}))
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        for x in torch.randn(3, 6, 8):
            assert_same(parallel(x), eager(model, x))
    assert streams.refilling.refills == 2
    assert [devices[:4] for devices in streams.forks] == [[0, 1, 0, 1]] * 3
