"""A job that starts again takes its programs from the cache, and no other job does."""

import copy
import os

import pytest
import torch
from torch import nn

import shardwise as sw
from models import build
from shardwise import compiler, program_cache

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


def test_only_the_same_graph_and_options_share_programs(searches):
    functions = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: (a, b),
        lambda a, b: (b, a),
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
