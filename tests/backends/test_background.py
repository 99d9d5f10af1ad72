"""A program runs unfused at once, and is fused when its helpers have finished."""

import pickle
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.backends import background, fusion
from shardwise.control import passes


@pytest.fixture
def fused(monkeypatch):
    """The graphs that Inductor has compiled in this process."""
    found, usual = [], fusion.fuse
    monkeypatch.setattr(passes, "fuses", lambda *_: True)
    monkeypatch.setattr(fusion, "fuse", lambda graph, *given: found.append(graph) or usual(graph, *given))
    monkeypatch.setattr(fusion, "_COMPILED", {})
    monkeypatch.delenv("SHARDWISE_FUSE", raising=False)
    return found


def helpers():
    children, deadline = psutil.Process().children(), time.monotonic() + 10
    # `Popen` may return before the kernel shows the child's command.
    while time.monotonic() < deadline and not all(
        own.status() == "zombie" or own.cmdline() for own in children
    ):
        time.sleep(0.01)
    return [child for child in children if child.status() != "zombie" and background._BOOT in child.cmdline()]


def layers():
    return nn.Sequential(nn.Linear(20, 24), nn.GELU(), nn.LayerNorm(24))


@pytest.mark.parametrize(
    ("counts", "boot"), [((8,), "raise SystemExit(1)"), ((8,), ""), ((8, 9, 10, 11), "")]
)
@pytest.mark.quick_cases(0)
def test_it_switches_between_calls_even_if_the_helper_fails(fused, monkeypatch, counts, boot):
    monkeypatch.setattr(background, "_BOOT", boot or background._BOOT)
    calls, deadline = 0, time.monotonic() + 300
    with sw.parallelize(model := layers(), "cpu/2", strategy="dp", inline=True) as parallel:
        while not fused and time.monotonic() < deadline:
            given = torch.randn(counts[calls % len(counts)], 20)
            torch.testing.assert_close(parallel(given), model(given), atol=1e-4, rtol=1e-4)
            calls += 1
            time.sleep(0.5)
    assert fused and calls > 2


def test_sizes_that_break_a_guard_run_unfused_until_a_helper_has_ended(fused, monkeypatch):
    started, compiled, usual = [], [], fusion.FusedWithSymbols._compiled

    class Helpers:
        def __init__(self, jobs):
            self.are_done = not started
            started.append(self)

    def guarded(self, count, numbers, orders):
        compiled.append(numbers[0])
        function = usual(self, count, numbers, orders)[1]
        return (lambda inputs: (inputs[0] < 12) == (numbers[0] < 12)), function

    monkeypatch.setattr(background, "Helpers", Helpers)
    monkeypatch.setattr(background, "_AT_WORK", set())
    monkeypatch.setattr(fusion.FusedWithSymbols, "_compiled", guarded)
    with sw.parallelize(model := layers(), "cpu", inline=True) as parallel:

        def call(*counts):
            for given in (torch.randn(count, 20) for count in counts):
                torch.testing.assert_close(parallel(given), model(given), atol=1e-4, rtol=1e-4)

        call(8, 9, 10, 11, 13, 14, 15)
        assert (compiled, len(started)) == ([10], 2)
        started[-1].are_done = True
        call(16, 17, 9)
        assert (compiled, len(started)) == ([10, 13], 2)


def test_a_single_call_starts_no_helper_and_closing_ends_them(fused):
    with sw.parallelize(layers(), "cpu", inline=True) as parallel:
        parallel(torch.ones(3, 20))
        assert not helpers()
        parallel(torch.ones(3, 20))
        assert helpers()
    assert not (helpers() or fused)


def test_a_job_loads_whatever_the_script_has_imported_first():
    items = "[torch.contiguous_format, torch.channels_last, torch.strided, torch.bfloat16]"
    dump = "import multiprocessing, sys, torch; from shardwise.kernels.portable import dumps"
    pickled = subprocess.check_output(
        [sys.executable, "-c", f"{dump}; sys.stdout.buffer.write(dumps({items}))"]
    )
    assert b"main__" not in pickled
    assert str(pickle.loads(pickled)) == items


def test_repeatable_numerics_never_switch(fused):
    with sw.parallelize(layers(), "cpu", inline=True, numerics="repeatable") as parallel:
        parallel(torch.ones(3, 20))
        assert fused and not helpers()
