"""Under `static=True`, a trainer's step that repeats the earlier ones runs no Python and gives the same bits."""

import copy
import random

import numpy as np
import peft
import pytest
import torch
from torch import nn

import shardwise as sw
from models import build
from parity import Apply
from steps import assert_step_divided, assert_trains_alike, batch_for, sgd, trainable


def batches_of(*row_counts):
    return [
        {name: tensor.roll(turn, 0) for name, tensor in batch_for("llama", rows).items()}
        for turn, rows in enumerate(row_counts)
    ]


def steps(trainer, batches):
    return [trainer.step(batch) for batch in batches]


def calls_of_static_run(model, batches, script=steps, **options):
    """How often the model's Python has run. All numbers must be those of a run without the promise."""
    runs, calls = [], []
    for static in (False, True):
        own = copy.deepcopy(model)
        own.register_forward_pre_hook(lambda *_: calls.append(0))
        calls.clear()
        random.seed(0)
        np.random.seed(0)
        optimizer = torch.optim.AdamW(own.parameters(), 0.01)
        with sw.Trainer(own, optimizer, "cpu/2", inline=True, seed=1, static=static, **options) as trainer:
            results = [(own.loss, own.grad_norm, own.metrics) for own in script(trainer, batches)]
        runs.append((results, own.state_dict()))
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)
    return len(calls)


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("strategy", ["tp", "dp", "dp,zero=3", "pp,microbatches=2"])
def test_it_trains_as_eager_does(strategy):
    model, batches = trainable("llama"), batches_of(*[4] * 6)
    plan = assert_trains_alike(model, batches, "cpu/2", strategy=strategy, static=True, clip_norm=0.5)
    assert_step_divided(plan, model, batches[0])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_draws_the_same_masks_and_gives_the_same_metrics(dtype):
    def loss(model, batch):
        output = model(**batch)
        return output.loss, {"largest": output.logits.max()}

    model = build("gpt2", getattr(torch, dtype)).train()
    assert any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    calls = calls_of_static_run(model, batches_of(*[4] * 8), loss=loss, strategy="tp", clip_norm=1.0)
    assert calls == 8 if dtype == "float16" else calls <= 3


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"strategy": "dp,zero=1"}),
        ("llama", {"strategy": "cp", "numerics": "exact"}),
        ("llama", {"strategy": "tp", "numerics": "invariant"}),
        ("mixtral", {"strategy": "ep"}),
    ],
)
def test_adapters_go_back_to_a_checkpoint(tmp_path, name, options):
    def script(trainer, batches):
        results = steps(trainer, batches[:4])
        trainer.save(folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        results += steps(trainer, batches[4:])
        trainer.load(folder)
        return results + steps(trainer, batches[4:])

    adapters = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(build(name), adapters).train()
    assert calls_of_static_run(model, batches_of(*[4] * 6), script, **options) <= 3


def test_it_follows_new_shapes_and_what_happens_between_steps():
    def script(trainer, batches):
        results = steps(trainer, batches[:10])
        with torch.no_grad():
            trainer.model.model.norm.weight.mul_(1.5)
        trainer.optimizer.param_groups[0]["lr"] /= 2
        results += steps(trainer, batches[:2])
        trainer.evaluate(batches[0])
        trainer.accumulate(batches[1])
        results += steps(trainer, batches[:3])
        trainer.model.lm_head.requires_grad_(False)
        return results + steps(trainer, batches[:4])

    batches = batches_of(4, 4, 4, 4, 2, 4, 2, 2, 2, 4)
    assert calls_of_static_run(trainable("llama"), batches, script, strategy="dp") <= 14


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer: layer(x) / x.max().item(),
        lambda x, layer: layer(x) * (1 + (torch.rand([]) < 0.5).item()),
        lambda x, layer: layer(x) * random.choice([1, 1, 1, 2]),
        lambda x, layer: layer(x) * int(np.random.choice([1, 1, 1, 2])),
        lambda x, layer: layer(x.add_(1)),
        lambda x, layer: layer.norm(layer(x)),
    ],
)
def test_a_step_that_reads_writes_or_draws_on_the_host_still_runs(function):
    layer = nn.Linear(4, 4)
    layer.norm = nn.BatchNorm1d(4)
    model, batches = Apply(function, layer=layer).train(), torch.rand(6, 4, 4)
    options = {"loss": lambda model, x: model(x).pow(3).mean()}
    calls = calls_of_static_run(
        model, batches, lambda own, given: steps(own, map(torch.clone, given)), **options
    )
    assert calls == len(batches)


def test_a_bad_token_fails_its_step_and_no_other():
    model, batches = trainable("llama"), batches_of(*[4] * 5)
    with sw.Trainer(model, sgd(model), "cpu/2", strategy="tp", inline=True, static=True) as trainer:
        steps(trainer, batches)
        before = copy.deepcopy(trainer.state_dict())
        with pytest.raises(sw.Error, match=r"index|range"):
            float(trainer.step(batches[0] | {"input_ids": batches[0]["input_ids"] + 10**6}))
        torch.testing.assert_close(trainer.state_dict(), before, rtol=0, atol=0)
        assert float(trainer.step(batches[0])) > 0
        assert trainer.steps == 6
