"""Passes that start before the model's Python has run, and static calls, in which it does not run."""

import copy

import peft
import peft.helpers
import pytest
import torch
from torch import nn

import shardwise as sw
from models import build, text
from parity import Apply, assert_same, eager
from scripts import Net, assert_runs_alike, read, rows
from shardwise.control import passes, repeats
from shardwise.runtime.local_executor import LocalExecutor
from steps import batch_for, sgd, trainable
from tests.api.test_random_scripts import actions_of, check_script
from user_scripts import SCRIPTS


@pytest.fixture
def guesses(monkeypatch):
    """Whether each guess was right."""
    outcomes, take, discard = [], repeats.Repeats.take_guess, passes.discard
    monkeypatch.setattr(repeats.Repeats, "has_time", lambda _: True)
    monkeypatch.setattr(passes, "discard", lambda *given: outcomes.append(False) or discard(*given))

    def taking(*given):
        outcomes.extend([True] * bool(guess := take(*given)))
        return guess

    monkeypatch.setattr(repeats.Repeats, "take_guess", taking)
    return outcomes


class Moody(Net):
    is_negative = False

    def forward(self, given):
        return super().forward(given.neg() if self.is_negative else given)


@pytest.mark.parametrize("strategy", ["tp", "dp,zero=1", "pp,microbatches=2"])
def test_a_wrong_guess_changes_nothing(guesses, strategy):
    def training(put):
        optimizer = sgd(model := put(Moody(200, nn.BatchNorm1d)))
        for turn in range(16):
            model.is_negative = turn == 4
            scores = model(rows(100))
            (loss := scores.square().mean() * (2 if turn == 10 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
        yield scores, model.state_dict()

    assert_runs_alike(training, strategy, inline=strategy != "tp")
    assert guesses.count(False) == 2 and guesses.count(True) >= 2


def test_a_length_never_seen_starts_early_too(guesses):
    def training(put):
        optimizer = sgd(model := put(trainable("llama")))
        for length in (20, 18, 19, 17, 21, 16, 22, 15):
            (loss := model(**batch_for("llama", 4, length), use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
        yield model.state_dict()

    assert_runs_alike(training, "tp")
    assert guesses == [True] * 5


@pytest.mark.parametrize("starts_early", [False, True])
@pytest.mark.parametrize("strategy", ["dp,zero=1", "pp,microbatches=2"])
def test_a_loss_that_is_read_before_backward_costs_no_pass(monkeypatch, strategy, starts_early):
    runs, run = [], LocalExecutor.run
    monkeypatch.setattr(repeats.Repeats, "has_time", lambda _: starts_early)
    monkeypatch.setattr(LocalExecutor, "run", lambda *given: runs.append(0) or run(*given))

    def training(put):
        optimizer, counts = sgd(model := put(trainable("llama"))), []
        for turn in range(8):
            batch, runs[:] = {name: part.roll(turn, 0) for name, part in batch_for("llama", 4).items()}, []
            loss = model(**batch).loss
            if torch.isfinite(loss) and turn != 5:
                yield loss.item()
                (loss / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield model.lm_head.weight
            counts.append(len(runs))
        assert counts[4] == counts[1] - 1 or not any(counts)
        batch["labels"][0, 1] = 1000
        with pytest.raises((sw.Error, IndexError), match="out of"):
            model(**batch).loss.item()

    assert_runs_alike(training, strategy)


@pytest.mark.parametrize("starts_early", [False, True])
def test_a_loss_of_a_new_length_that_is_read_before_backward_costs_no_pass(monkeypatch, starts_early):
    runs, run, counts = [], LocalExecutor.run, []
    monkeypatch.setattr(repeats.Repeats, "has_time", lambda _: starts_early)
    monkeypatch.setattr(LocalExecutor, "run", lambda *given: runs.append(0) or run(*given))

    def training(put):
        optimizer = sgd(model := put(trainable("llama")))
        for length in (20, 18, 19, 17, 21, 16, 22, 15):
            runs.clear()
            yield (loss := model(**batch_for("llama", 4, length), use_cache=False).loss).item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(len(runs))
        yield model.state_dict()

    assert_runs_alike(training, "tp")
    assert counts[-4:] == [1] * 4


def test_calls_that_are_waited_for_are_guessed(guesses):
    with sw.parallelize(model := build("llama"), "cpu/2", strategy="tp", inline=True) as parallel:
        for turn in range(6):
            inputs = {name: tensor.roll(turn, 0) for name, tensor in text().items()}
            model.lm_head.weight.data.mul_(2) if turn == 4 else None
            assert_same(parallel(**inputs), eager(model, **inputs))
    assert guesses == [True] * 3


def test_a_guess_that_fails_is_reported_only_if_it_was_right(guesses):
    def picking(x, places, layer):
        return layer(x).gather(1, places.clamp(max=3) if model.clamps else places)

    model, good, bad = Apply(picking, layer=nn.Linear(4, 4)), torch.tensor([[1]]), torch.tensor([[9]])
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp")), torch.no_grad():
        for model.clamps, places in [(False, good)] * 3 + [(True, bad)] + [(False, good)] * 5:
            assert read(model(torch.ones(1, 4), places)).shape == (1, 1)
        with pytest.raises(sw.Error, match="out of bounds"):
            read(model(torch.ones(1, 4), bad))
    assert guesses == [True, False, True, True]


@pytest.mark.parametrize("seed", range(100, 140))
@pytest.mark.quick_cases(1, 2)
def test_random_scripts(guesses, seed):
    steady = [(action, 3) for action in ("step", "read") * 3]
    check_script(seed, [own for action in actions_of(seed)[:8] for own in (*steady, action)])


@pytest.mark.quick_cases()
@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts(guesses, name):
    assert_runs_alike(SCRIPTS[name], "dp,zero=1")


@pytest.mark.parametrize("form", ["parallelize", "distribute"])
def test_a_static_call_runs_no_python_and_sees_new_weights(form):
    twin, calls = copy.deepcopy(model := build("llama")), []
    model.register_forward_pre_hook(lambda *_: calls.append(0))
    placed = getattr(sw, form)(model, "cpu/2", strategy="tp", inline=True, static=True)
    with placed if form == "parallelize" else sw.controller(placed), torch.no_grad():
        for turn, count in enumerate((3, 3, 2, 3, 2)):
            inputs = {name: tensor.roll(turn, 1) for name, tensor in text(count).items()}
            for own in (model, twin):
                own.model.norm.weight.mul_(1.5)
            found, expected = placed(**inputs), twin(**inputs)
            assert_same(read(found.logits), expected.logits)
            assert_same(read(found.past_key_values.layers[1].keys), expected.past_key_values.layers[1].keys)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer: layer(x) / x.max().item(),
        lambda x, layer: layer(x.add_(1)),
        lambda x, layer: layer(x) + layer.bias.add_(1),
        lambda x, layer: (layer(x), x),
    ],
)
def test_a_static_call_that_reads_or_writes_still_runs(function):
    twin = copy.deepcopy(model := Apply(function, layer=nn.Linear(4, 4)))
    with sw.parallelize(model, "cpu/2", inline=True, static=True) as parallel:
        for x in torch.rand(3, 2, 4):
            assert_same(parallel(x.clone()), eager(twin, x.clone()))


def test_a_static_call_draws_new_numbers():
    with sw.parallelize(nn.Sequential(nn.Linear(4, 64), nn.Dropout()), "cpu", static=True) as parallel:
        assert len({tuple(parallel(torch.ones(4)).tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize("use", ["call", "generate"])
def test_a_static_call_follows_the_switches_of_adapters(use):
    config = peft.LoraConfig(init_lora_weights=False, lora_alpha=400, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build("llama"), config)
    model.add_adapter("other", config)
    twin, ids = copy.deepcopy(model.eval()), text(2)["input_ids"]

    def result(own):
        if use == "call":
            return read(own(input_ids=ids).logits)
        return read(own.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False))

    def results(own):
        yield from (result(own), result(own))
        with own.disable_adapter():
            yield result(own)
        with peft.helpers.rescale_adapter_scale(own, -1):
            yield result(own)
        own.set_adapter("other")
        yield result(own)

    with (
        sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True, static=True)),
        torch.no_grad(),
    ):
        expected = list(results(twin))
        torch.testing.assert_close(list(results(model)), expected, atol=1e-3, rtol=1e-3)
    assert not any(torch.equal(expected[0], other) for other in expected[2:])
