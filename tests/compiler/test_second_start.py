"""A job that starts again takes its programs from the cache, and no other job does."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from models import build
from shardwise.base.files import read_cached, write_cached
from shardwise.compiler import compiler, program_cache
from shardwise.kernels.native import native_library
from shardwise.planner import plan_cache

pytestmark = pytest.mark.cached_programs
IDS = torch.arange(3, 51).view(4, 12)


@pytest.fixture
def searches(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    found, search = [], compiler.cached_search
    monkeypatch.setattr(compiler, "cached_search", lambda *given: found.append(1) or search(*given))
    return found


def test_generating_and_training_again_search_nothing(searches):
    def job():
        model = build("llama")
        with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
            tokens = parallel.generate(IDS, max_new_tokens=4, do_sample=False)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        with sw.Trainer(model, optimizer, "cpu/2", strategy="pp=2,microbatches=2", inline=True) as trainer:
            losses = [float(trainer.step({"input_ids": IDS, "labels": IDS})) for _ in range(3)]
            return tokens.tolist(), losses, str(trainer.plan)

    first, count = job(), len(searches)
    assert job() == first and len(searches) == count > 0


SHAPES = """
import sys, torch, shardwise as sw
from shardwise.compiler import compiler
searches, search = [], compiler.cached_search
compiler.cached_search = lambda *given: searches.append(1) or search(*given)
for width in map(int, sys.argv[1:]):
    with sw.parallelize(torch.nn.Linear(width, 8), "cpu/2", strategy="tp", inline=True) as parallel:
        for rows in (5, 7):
            parallel(torch.ones(rows, width))
print(len(searches))
"""


def test_other_graphs_with_symbols_and_the_report_of_recompiles_hide_no_program(tmp_path):
    def searches(*widths):
        variables = os.environ | {"SHARDWISE_CACHE": str(tmp_path), "SHARDWISE_DEBUG": "recompiles"}
        return int(subprocess.check_output([sys.executable, "-c", SHAPES, *widths], env=variables))

    assert (searches("4"), searches("6", "4")) == (2, 2)


class Varied(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.one, self.other, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.one(x), self.other(x))


def check(model, **options):
    x = torch.randn(4, 8)
    with sw.parallelize(model, "cpu/2", **{"strategy": "tp", "inline": True} | options) as parallel:
        torch.testing.assert_close(parallel(x), model(x), atol=1e-4, rtol=1e-4)


def test_an_op_that_had_to_be_timed_starts_no_second_search(searches):
    model, x = Varied(lambda a, b: torch.fft.fft(a).real + b), torch.randn(8192, 8)
    for _ in range(2):
        with sw.parallelize(model, "cpu/2", inline=True) as parallel:
            torch.testing.assert_close(parallel(x), model(x), atol=1e-4, rtol=1e-4)
            assert any("fft" in name for name, _ in parallel.plan.forecast.cluster.devices[0].speed.curves)
    assert len(searches) == 1


def test_a_custom_op_is_cached_with_its_rule_and_without_its_kernel(searches):
    for factor, rule, count in [(2, "m n -> m n", 1), (3, "m n -> m n", 1), (3, "m _ -> m _", 2)]:

        @torch.library.custom_op("second_start::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x * factor  # noqa: B023

        scaled.register_fake(torch.empty_like)
        sw.register_rule(scaled, rule)
        check(Varied(lambda a, b, scaled=scaled: scaled(a) + b), inline=False)
        assert len(searches) == count


def test_only_the_same_graph_and_options_share_programs(searches):
    functions = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: (a, b),
        lambda a, b: (b, -a),
        lambda a, b: a * 2 + b,
        lambda a, b: a * 3 + b,
        lambda a, b: a * torch.tensor([1.0, 2.0] * 4) + b,
        lambda a, b: a * torch.tensor([2.0, 1.0] * 4) + b,
    ]
    for each in functions:
        check(Varied(each))
    for options in (
        {"strategy": "dp"},
        {"numerics": "exact"},
        {"memory": "1GiB"},
        {"pin": {"one.weight": "split(1)"}},
    ):
        check(Varied(functions[0]), **options)
    assert len(searches) == 12
    other = copy.deepcopy(Varied(functions[-1]))
    nn.init.normal_(other.one.weight)
    check(other)
    assert len(searches) == 12


def test_a_damaged_or_open_cache_is_not_used_and_a_full_one_is_emptied(searches, tmp_path, monkeypatch):
    check(model := Varied(torch.add))
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + b"damaged\0.")
    check(model)
    os.chmod(entry.parent, 0o777)
    check(model)
    assert len(searches) == 3
    os.chmod(entry.parent, 0o700)
    monkeypatch.setattr(program_cache, "MOST_BYTES", 1.5 * entry.stat().st_size)
    check(Varied(torch.mul))
    assert not entry.exists() and len([*entry.parent.iterdir()]) == 1
    monkeypatch.setattr(program_cache, "MOST_BYTES", 1)
    check(Varied(torch.sub))
    assert len([*entry.parent.iterdir()]) == 1


def test_any_change_to_a_cached_file_is_noticed(tmp_path):
    entry = tmp_path / "entry"
    write_cached(entry, b'{"rate": 1.5}')
    whole = entry.read_bytes()
    assert read_cached(entry) == b'{"rate": 1.5}'
    for damaged in (b"", whole[:13], whole[:-1], whole.replace(b"1.5", b"0.0"), bytes(len(whole)), whole * 2):
        entry.write_bytes(damaged)
        assert read_cached(entry) is None
    assert read_cached(tmp_path) is None and read_cached(tmp_path / "absent") is None


def test_a_damaged_plan_is_searched_again(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(program_cache, "entry_for", lambda *_: None)
    searched, search = [], plan_cache.search
    monkeypatch.setattr(plan_cache, "search", lambda *given: searched.append(1) or search(*given))
    for _ in range(2):
        check(model := Varied(torch.add), strategy="auto")
    (entry,) = (tmp_path / "plans").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole.replace(b'"microbatches": 1', b'"microbatches": 2'))
    check(model, strategy="auto")
    assert len(searched) == 2 and read_cached(entry)


@pytest.mark.skipif(native_library() is None, reason="needs a C compiler")
def test_a_truncated_library_is_built_again(monkeypatch, tmp_path):
    """In another process, since loading such a file ends one with SIGBUS."""
    name, whole = os.path.basename(native_library()._name), Path(native_library()._name).read_bytes()
    (tmp_path / "native").mkdir(0o700)
    (tmp_path / "native" / name).write_bytes(whole[: len(whole) // 2])
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    program = "from shardwise.kernels.native import native_library; assert native_library()"
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert native_library.__wrapped__()
