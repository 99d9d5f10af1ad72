"""A few programs serve all shapes, with eager's results."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from hosts import on_ranks
from models import build, text
from parity import Apply, assert_same
from scripts import Net, assert_runs_alike, every_strategy, rows
from shardwise.backends import fusion
from shardwise.control import binding, families, passes
from shardwise.control.repeats import Repeats
from shardwise.ir import attention
from steps import assert_step_divided, assert_trains_alike, batch_for, loss_for, sgd, trainable


@pytest.fixture
def graphs(monkeypatch):
    """Those of the passes that were compiled."""
    found, usual = [], passes._compile

    def noting(controller, compiler, function, *others):
        found.extend([function.graph] * (not function.follows))
        return usual(controller, compiler, function, *others)

    monkeypatch.setattr(passes, "_compile", noting)
    return found


def lengths(count, seed=0):
    return random.Random(seed).sample(range(8, 26), count)


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [
        ("llama", "cpu/2", "tp"),
        ("gpt2", "cpu/2", "pp,microbatches=2"),
        ("mixtral", "cpu/3", "cp"),
        ("bert", "cpu/2", "dp,zero=3"),
        *(
            (name, "cpu/3", strategy)
            for name in ("t5", "plain", "mistral")
            for strategy in ("dp", "tp", "cp")
        ),
        ("llama", "cpu/4", "pp=2,cp=2,microbatches=2,recompute=1"),
        ("mixtral", "cpu/4", "dp=2,tp=2"),
    ],
)
@pytest.mark.quick_cases(0, 1, 2)
def test_two_graphs_serve_all_lengths(graphs, name, devices, strategy):
    batches = [batch_for(name, 4, length) for length in (16, 14, *lengths(5))]
    model, loss = trainable(name), loss_for(name)
    plan = assert_trains_alike(model, batches, devices, strategy=strategy, loss=loss)
    assert [bool(graph.symbols) for graph in graphs] == [False, True]
    assert_step_divided(plan, model, batches[1], loss)


@pytest.mark.parametrize("strategy", ["dp,zero=1", "tp", "pp,microbatches=2", "cp"])
@pytest.mark.quick_cases(0)
def test_rows_and_lengths_change_on_workers_until_shards_are_empty(graphs, strategy):
    shapes = [(6, 12), (8, 10), (5, 13), (7, 9), (9, 21), (4, 17), (2, 7), (1, 6), (3, 2), (8, 19)]
    batches = [batch_for("llama", *shape) for shape in shapes]
    assert_trains_alike(trainable("llama"), batches, "cpu/3", strategy=strategy, inline=False)
    assert len(graphs) <= 5


def test_a_loss_that_would_see_padding(graphs):
    model = trainable("llama")
    model.model.norm.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    assert_trains_alike(model, [batch_for("llama", 3, size) for size in lengths(6)], "cpu/2", strategy="cp")
    assert len(graphs) == 2


@pytest.mark.parametrize("strategy", ["dp", "tp"])
@pytest.mark.quick_cases(0)
def test_images_of_any_size(graphs, strategy):
    sizes = [(30, 41), (37, 28), (44, 33), (35, 47), (52, 30), (41, 41)]
    batches = [{"pixel_values": torch.randn(4, 3, *size), "labels": torch.arange(4)} for size in sizes]
    assert_trains_alike(trainable("resnet"), batches, "cpu/2", strategy=strategy, tolerance=1e-2)
    assert len(graphs) <= 3


class Choosy(Net):
    """The number of rows that go on comes from the data."""

    def forward(self, given):
        return super().forward(given[given[:, 0] > -0.3])


@every_strategy
@pytest.mark.quick_cases(0)
def test_sizes_that_come_from_data(graphs, strategy):
    def script(put):
        optimizer = sgd(model := put(Choosy()))
        for _ in range(8):
            (loss := model(rows(40)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss
        yield model.state_dict()

    assert_runs_alike(script, strategy)
    assert len(graphs) <= 3


class Ending(Net):
    def forward(self, given, ending):
        return ending(super().forward(given)).square().mean()


ENDINGS = {
    "a contrastive loss": lambda scores: F.cross_entropy(scores @ scores.T, torch.arange(len(scores))),
    "a filled diagonal": lambda scores: (scores @ scores.T).fill_diagonal_(-1e4).logsumexp(1),
    "a blend": lambda scores: scores.lerp(scores.cos(), len(scores) / 30),
    "a pool over all rows": lambda scores: F.max_pool1d(scores.T[None], len(scores)),
    "a ramp": lambda scores: scores.T * torch.linspace(0, 1, len(scores)),
    "an empty loss": lambda scores: scores + F.mse_loss(scores[:0], scores[:0], reduction="sum"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_ops_that_take_a_size_as_a_setting(graphs, name):
    def script(put):
        model = put(Ending())
        for count in lengths(6):
            (loss := model(rows(count), ENDINGS[name])).backward()
            yield loss, model.first.weight.grad
            model.zero_grad()

    assert_runs_alike(script, "dp,zero=0")
    assert len(graphs) <= 4


def test_an_op_that_needs_its_sizes_ends_the_tries_with_symbols(graphs):
    model = Apply(lambda given, layer: F.unfold(layer(given)[None, None], 3), layer=nn.Linear(130, 20))
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        for count in lengths(7):
            torch.testing.assert_close(parallel(given := rows(count)), model(given))
    assert sum(bool(graph.symbols) for graph in graphs) <= families.MOST_IN_VAIN


def test_symbols_are_tried_again_after_they_were_of_no_use(graphs):
    """The guards of `unfold` pin only the count of rows, which then stays."""

    def function(given, other, layer):
        return F.unfold(layer(given)[None, None], 3).sum() * layer(other)

    model = Apply(function, layer=nn.Linear(130, 20))
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        for length, count in enumerate([5, 6, 7, 8, *[9] * 14], 30):
            given = rows(count), rows(length)
            torch.testing.assert_close(parallel(*given), model(*given), rtol=1e-4, atol=1e-3)
    assert len(graphs) == 4 + families.FIRST_RETRY and graphs[-1].symbols


def test_small_batches_under_a_pipeline_do_not_end_the_use_of_symbols(graphs):
    shapes = [(16, 8), (4, 9), (3, 10), (2, 11), *((16, length) for length in range(12, 16))]
    batches = [batch_for("llama", *shape) for shape in shapes]
    assert_trains_alike(trainable("llama"), batches, "cpu/2", strategy="pp,microbatches=4")
    assert len(graphs) <= 5


def test_a_zeros_sign_and_a_scale_that_is_not_positive():
    def function(given, number, layer):
        heads, causal = layer(given).view(1, 2, 4, 10), torch.ones(4, 4, dtype=torch.bool).tril()
        attended = F.scaled_dot_product_attention(heads, heads, heads, causal, scale=number)
        products, padded = heads.abs() * number, F.pad(heads.abs(), (1, 0), value=number)
        return attended, heads.copysign(number), products.signbit(), padded.signbit()

    for numbers in ((0.0, -0.0, 0.0), (1.0, 0.5, 0.0, -1.0)):
        model = Apply(function, layer=nn.Linear(130, 20))
        with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
            for number in numbers:
                assert_same(parallel(given := rows(4), number), model(given, number))


@pytest.mark.parametrize("static", [False, True])
def test_a_zeros_sign_in_a_tensor(static, monkeypatch):
    def function(given, factor, number, layer):
        (stored := layer(given).abs())[0] = number
        return stored.signbit(), (stored * torch.tensor([number])).signbit(), (stored * factor).signbit()

    monkeypatch.setattr(Repeats, "has_time", lambda _: True)
    model, given = Apply(function, layer=nn.Linear(130, 20)), rows(4)
    with sw.parallelize(model, "cpu/2", strategy="tp", static=static) as parallel, torch.no_grad():
        for number in (0.0, 0.0, 0.0, -0.0, 0.0):
            arguments = given, torch.tensor(number), number
            assert_same(parallel(*arguments), model(*arguments))


def test_a_pass_that_started_early_is_dropped_if_a_zeros_sign_differs(monkeypatch):
    monkeypatch.setattr(Repeats, "has_time", lambda _: True)
    model = Apply(
        lambda given, layer: layer(given).copysign(torch.from_numpy(sign)), layer=nn.Linear(130, 20)
    )
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=False) as parallel, torch.no_grad():
        for number in (0.0, 0.0, 0.0, 0.0, -0.0, 0.0):
            sign, given = np.full(1, number, np.float32), rows(4)
            assert_same(parallel(given), model(given))


SETTINGS = {
    "an index": lambda scores, turn: scores[:, turn % 6],
    "a slice": lambda scores, turn: scores[2 + turn : 12 + turn],
    "a range": lambda scores, turn: scores * torch.arange(turn + 2, turn + 8),
    "a roll": lambda scores, turn: scores.roll(turn + 2, 0) * scores,
    "a slope": lambda scores, turn: F.leaky_relu(scores, 0.1 + turn / 20),
    "a threshold": lambda scores, turn: F.smooth_l1_loss(scores, -scores, beta=0.5 + turn / 10),
    "a lower band": lambda scores, turn: scores.tril(-1 - turn),
    "a quotient": lambda scores, turn: scores * (torch.arange(-12, 12)[:, None] // (turn + 1)),
    "the top few": lambda scores, turn: scores.topk(turn + 2, 0).values,
}


class Set(Net):
    def forward(self, given, setting, turn):
        return setting(super().forward(given), turn).square().mean()


@pytest.mark.parametrize("name", SETTINGS)
def test_numbers_that_change_compile_nothing(graphs, name):
    def script(put):
        model = put(Set())
        for turn in range(1, 9):
            (loss := model(rows(24), SETTINGS[name], turn)).backward()
            yield loss, model.first.weight.grad
            model.zero_grad()

    assert_runs_alike(script, "tp")
    assert len(graphs) <= 3 + (name == "an index")  # the first and the last index leave a part empty


@pytest.mark.parametrize("strategy", ["tp", "cp", "pp"])
@pytest.mark.quick_cases(0)
def test_a_window_that_only_longer_inputs_reach(graphs, strategy):
    """The mask of the first calls is causal, which is no proof for the later ones."""

    class Windowed(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Linear(130, 96), nn.Linear(32, 64)

        def forward(self, given):
            distance = torch.arange(given.shape[1])[:, None] - torch.arange(given.shape[1])
            parts = self.before(given).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(*parts, (distance >= 0) & (distance < 10))
            return self.after(mixed.transpose(1, 2).flatten(2))

    model = Windowed()
    with sw.parallelize(model, "cpu/2", strategy=strategy, inline=True) as parallel:
        for length in (6, 8, 9, 10, 11, 14, 7):
            given = torch.randn(2, length, 130)
            torch.testing.assert_close(parallel(given), model(given))
    flags = [node.args[4] for graph in graphs for node in graph.nodes if node.op in attention.ATTENTIONS]
    assert flags == [True, True, False]


def test_a_cache_that_grows(graphs):
    model, ids = build("llama"), text(2, 6)["input_ids"]
    settings = {"max_new_tokens": 12, "num_beams": 2, "eos_token_id": None}
    expected = model.generate(ids, **settings)
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)):
        assert torch.equal(model.generate(ids, **settings), expected)
    assert len(graphs) <= 5


def test_sampling_settings_compile_nothing(graphs):
    model, ids = build("llama"), text(2, 6)["input_ids"]
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        for top_k, top_p, temperature in [(40, 0.9, 0.7), (5, 0.5, 1.3), (1, 0.8, 2.0)]:
            settings = {"top_k": top_k, "top_p": top_p, "temperature": temperature, "max_new_tokens": 4}
            found = parallel.generate(ids, do_sample=True, **settings)
    assert len(graphs) == 2 and torch.equal(found, model.generate(ids, do_sample=False, max_new_tokens=4))


def test_an_input_beyond_the_context_is_refused_and_the_model_goes_on():
    model = build("gpt2")
    with sw.parallelize(model, "cpu/2", strategy="tp") as parallel:
        parallel(**text(2, 100)), parallel(**text(2, 110))
        with pytest.raises(IndexError, match="longer than the model's context"):
            parallel(**text(2, 130))
        torch.testing.assert_close(
            parallel(**text(2, 120)).logits, model(**text(2, 120)).logits, atol=1e-4, rtol=0
        )


def test_a_batch_that_no_longer_fits_is_cut_up_or_recomputed():
    model = trainable("llama")
    peak = sw.plan(model, batch_for("llama", 8, 40), "cpu/2", train=True, strategy="dp,zero=0").devices[0]
    twin, counts = copy.deepcopy(model), []
    options = {"strategy": "dp,zero=0", "memory": int(1.1 * peak.peak_bytes), "inline": True}
    with sw.Trainer(model, sgd(model), "cpu/2", **options) as trainer:
        for length in (30, 32, 36, 90, 34):
            trainer.step(batch_for("llama", 8, length))
            counts.append(trainer.plan.microbatches + trainer.plan.recompute)
            assert trainer.plan.devices[0].peak_bytes <= options["memory"]
        with pytest.raises(sw.Error, match="too little"):
            trainer.step(batch_for("llama", 8, 2000))
        trainer.step(batch_for("llama", 8, 33))
    assert counts[:3] == [1, 1, 1] and counts[3] > 1 == counts[4]
    assert_trains_alike(twin, [batch_for("llama", 8, length) for length in (30, 32, 36, 90, 34, 33)], "cpu")
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("numerics", ["fast", "repeatable"])
def test_a_shape_that_recurs_gets_its_own_program_unless_its_bits_must_stay(graphs, numerics):
    with sw.parallelize(model := Net(), "cpu/2", strategy="tp", inline=True, numerics=numerics) as parallel:
        for count in (5, *[9] * (families.RECURRING + 3), 7, 9):
            torch.testing.assert_close(parallel(given := rows(count)), model(given))
    assert [bool(graph.symbols) for graph in graphs] == [False, True, *[False] * (numerics == "fast")]


@pytest.mark.falls_back
def test_a_graph_that_fails_with_symbols_runs_without(graphs, monkeypatch, capsys):
    usual = binding.simplified
    monkeypatch.setattr(binding, "simplified", lambda graph: [][0] if graph.symbols else usual(graph))
    monkeypatch.setenv("SHARDWISE_DEBUG", "recompiles")
    with sw.parallelize(model := Net(), "cpu/2", strategy="tp", inline=True) as parallel:
        for count in (5, 6, 7):
            torch.testing.assert_close(parallel(given := rows(count)), model(given))
    assert len(graphs) == 3 and "cannot be compiled with symbols (IndexError" in capsys.readouterr().err


def test_fused_programs_take_any_length(graphs):
    model = nn.Sequential(nn.Linear(130, 64), nn.GELU(), nn.LayerNorm(64))
    with sw.parallelize(model, "cpu/2", strategy="dp", inline=True, compile=True) as parallel:
        for count in (8, 10, 13, 7, 30):
            torch.testing.assert_close(parallel(given := rows(count)), model(given), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 2


def test_a_segment_that_inductor_refuses_with_symbols_runs_unfused(monkeypatch):
    monkeypatch.setattr(fusion.FusedWithSymbols, "_compiled", lambda *_: [][0])
    model = nn.Sequential(nn.Linear(130, 64), nn.GELU(), nn.LayerNorm(64))
    with (
        pytest.warns(match="cannot fuse"),
        sw.parallelize(model, "cpu", inline=True, compile=True) as parallel,
    ):
        for count in (4, 10, 13):
            torch.testing.assert_close(parallel(given := rows(count)), model(given), atol=1e-4, rtol=1e-4)


def train_on_ranks(_, strategy):
    batches = [batch_for("llama", 4 + length % 3, length) for length in (16, 14, *lengths(4))]
    assert_trains_alike(trainable("llama"), batches, "cpu", strategy=strategy, inline=False)


@pytest.mark.xdist_group("hosts")
@pytest.mark.parametrize(("layout", "strategy"), [((1, 1), "cp"), ((2, 2), "tp"), ((2, 1), "dp,zero=3")])
@pytest.mark.quick_cases(0)
def test_on_several_hosts(layout, strategy):
    on_ranks(None, layout, train_on_ranks, strategy)
