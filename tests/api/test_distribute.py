"""Ordinary scripts with the one added line give what they give without it."""

from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from models import text
from scripts import STRATEGIES, Net, assert_runs_alike
from shardwise.runtime.local_executor import LocalExecutor
from steps import sgd, trainable
from user_scripts import SCRIPTS, step


@pytest.mark.parametrize(
    ("name", "strategy"),
    # The first cases give each script one strategy.
    [
        (name, STRATEGIES[(at + turn) % len(STRATEGIES)])
        for turn in range(len(STRATEGIES))
        for at, name in enumerate(SCRIPTS)
    ],
)
@pytest.mark.quick_cases(*range(len(SCRIPTS)))
def test_a_script(name, strategy):
    assert_runs_alike(SCRIPTS[name], strategy)


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.quick_cases(0, 6)
def test_a_script_on_three_workers(name):
    assert_runs_alike(SCRIPTS[name], "tp", "cpu/3", inline=False)


class Signs(optim.Optimizer):
    """As users write them, with `.data` and a branch on a tensor."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            moment = self.state[weight].setdefault("moment", torch.zeros_like(weight.data))
            moment.mul_(0.9).add_(weight.grad.data)
            if (size := moment.norm()) > 0:
                weight.data.add_((moment / size).tanh(), alpha=-0.1)


OPTIMIZERS = {
    "AdamW": lambda weights: optim.AdamW(weights, 1e-2, eps=1e-4, fused=True),
    "Adam": lambda weights: optim.Adam(weights, torch.tensor(1e-2), eps=1e-4, amsgrad=True, weight_decay=0.1),
    "RMSprop": lambda weights: optim.RMSprop(weights, eps=1e-3, centered=True, momentum=0.5, foreach=True),
    "Adafactor": optim.Adafactor,
    "Adagrad": lambda weights: optim.Adagrad(weights, eps=1e-4),
    "NAdam": lambda weights: optim.NAdam(weights, eps=1e-4),
    "ASGD": optim.ASGD,
    "own": Signs,
}


@pytest.mark.parametrize("strategy", ["dp,zero=1", "tp"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.quick_cases(0, 4, 7, 14)
def test_any_optimizer(name, strategy):
    def training(put):
        optimizer = OPTIMIZERS[name]((model := put(Net())).parameters())
        yield [step(model, optimizer) for _ in range(3)]
        yield model.state_dict(), optimizer.state_dict()["state"]

    assert_runs_alike(training, strategy)


def test_batch_norm_statistics_stay_on_the_devices():
    def training(put):
        optimizer = sgd(model := put(Net(norm=nn.BatchNorm1d)))
        yield [step(model, optimizer) for _ in range(2)]
        with mock.patch.object(LocalExecutor, "place") as place:
            yield step(model, optimizer), model.state_dict()
        assert not place.called

    assert_runs_alike(training, "dp")


def test_autocast():
    def training(put):
        optimizer = sgd(model := put(trainable("llama")))
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(**text(4)).logits
                loss = F.cross_entropy(logits.mT, text(4)["input_ids"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield logits, loss

    assert_runs_alike(training, "dp", tolerance=3e-2)


GENERATION = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "scores": {"return_dict_in_generate": True, "output_scores": True},
    "ngrams": {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 9]]},
    "processor": {"logits_processor": [lambda ids, scores: scores.roll(int(ids[0, -1]), -1)]},
    "allowed": {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 20 + len(ids), 60]},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
}


@pytest.mark.parametrize("name", GENERATION)
@pytest.mark.quick_cases(0, 1)
def test_generate(name):
    def generating(put):
        model = put(trainable("llama").eval())
        output = model.generate(**text(4, side="left"), max_new_tokens=3, **GENERATION[name])
        yield (output.sequences, output.scores) if name == "scores" else output

    assert_runs_alike(generating)


@pytest.mark.quick_cases()
def test_generate_with_an_assistant():
    def generating(put):
        model, assistant = put(trainable("llama").eval()), put(trainable("qwen2").eval())
        yield model.generate(text(1)["input_ids"], max_new_tokens=4, assistant_model=assistant)

    assert_runs_alike(generating)
