"""A step on several devices against the same step in plain PyTorch."""

import copy

import peft
import pytest
import torch

import shardwise as sw
from models import BUILDERS, build
from shardwise.planner import assign
from steps import (
    assert_same_weights,
    assert_step_divided,
    assert_trains_alike,
    batch_for,
    loss_for,
    sgd,
    trainable,
)

STRATEGIES = [
    ("cpu/3", "dp,zero=1"),
    ("cpu/3", "tp"),
    ("cpu/4", "dp=2,tp=2,zero=3"),
    ("cpu/2", "dp,zero=2,microbatches=3,recompute=1"),
]


@pytest.mark.parametrize(("devices", "strategy"), STRATEGIES)
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.quick_cases(0, 11, 22, 33, 4, 15, 26, 37, 8, 19)
def test_models(name, devices, strategy):
    model, batch, loss = trainable(name), batch_for(name, 6), loss_for(name)
    plan = assert_trains_alike(model, [batch, batch], devices, strategy=strategy, loss=loss, clip_norm=1.0)
    assert_step_divided(plan, model, batch, loss)
    # Batch norm needs the whole batch at once.
    assert plan.microbatches == (3 if "microbatches" in strategy and name != "resnet" else 1)


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        ("cpu", "auto"),
        ("cpu/5", "dp"),
        ("cpu/6", "dp=3,tp=2,zero=1,microbatches=2"),
        ("cpu/3+1", "zero=3"),
        ("cpu/4", "auto"),
    ],
)
@pytest.mark.quick_cases(0, 2)
def test_other_devices_and_changing_shapes(devices, strategy):
    batches = [batch_for("qwen2", rows, length) for rows, length in [(7, 6), (1, 6), (4, 9), (7, 6)]]
    assert_trains_alike(trainable("qwen2"), batches, devices, strategy=strategy)


@pytest.mark.parametrize("strategy", ["dp", "tp", "zero=3,microbatches=2"])
def test_lora(strategy):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(trainable("llama"), config), batch_for("llama", 4)
    assert_step_divided(assert_trains_alike(model, [batch] * 2, "cpu/2", strategy=strategy), model, batch)


class Lion(torch.optim.Optimizer):
    """Couples the elements of a tensor, rebinds `.data`, and counts in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for each in group["params"]:
                history = self.state[each].setdefault("history", [])
                history.append(each.grad / (each.grad.norm() + 1e-3))
                each.data = each.data - group["lr"] * sum(history) / group["count"]


def only_matrices(model):
    for each in model.parameters():
        each.requires_grad_(each.ndim == 2)
    return [each for each in model.parameters() if each.ndim == 2]


OPTIMIZERS = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, amsgrad=True),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1),
    "RMSprop": lambda model: torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3, momentum=0.5),
    "NAdam": lambda model: torch.optim.NAdam(model.parameters(), eps=1e-4, foreach=True),
    "Nesterov": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "Muon": lambda model: torch.optim.Muon(only_matrices(model), 0.02),
    "own": lambda model: Lion(model.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.quick_cases(0, 2, 4, 6)
def test_optimizers_on_split_weights(name):
    tolerance = 0.1 if name == "Muon" else 5e-3  # it works in bfloat16
    batches = [batch_for("llama", 8, 32)] * 3
    assert_trains_alike(
        trainable("llama"), batches, "cpu/4", OPTIMIZERS[name], tolerance, strategy="dp=2,tp=2,zero=3"
    )


@pytest.mark.parametrize("strategy", ["tp", "dp,zero=3,microbatches=2"])
def test_autocast(strategy):
    model, batch = trainable("llama"), batch_for("llama", 4)
    plan = assert_trains_alike(
        model, [batch] * 2, "cpu/2", tolerance=0.08, strategy=strategy, autocast=torch.bfloat16
    )
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert (
        plan.devices[0].sent_bytes
        < sw.plan(model, batch, "cpu/2", train=True, strategy=strategy).devices[0].sent_bytes
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype):
    tolerance = 0.4 if dtype == torch.bfloat16 else 1e-5
    batches = [batch_for("gpt2", 4)]
    assert_trains_alike(
        trainable("gpt2", dtype),
        batches,
        "cpu/2",
        lambda model: torch.optim.SGD(model.parameters(), 10),
        tolerance,
        strategy="zero=2",
    )


def test_fused_programs():
    batch = batch_for("llama", 4)
    model = trainable("llama")
    model.model.layers = model.model.layers[:1]
    assert_trains_alike(model, [batch], "cpu/2", strategy="dp", compile=True)


@pytest.mark.parametrize("strategy", ["dp", "zero=1", "zero=2,microbatches=2", "dp=2,tp=2,zero=3"])
@pytest.mark.quick_cases(0, 3)
def test_accumulate(strategy):
    model, batches = trainable("qwen2"), [batch_for("qwen2", rows) for rows in (8, 3, 8)]
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = sgd(reference)
    with sw.Trainer(model, sgd(model), "cpu/4", strategy=strategy, clip_norm=2, inline=True) as trainer:
        for count in (2, 0, 1):
            optimizer.zero_grad()
            for batch, weight in zip(batches[:count], (0.25, 2), strict=False):
                (loss := reference(**batch).loss).mul(weight).backward()
                result = trainer.accumulate(batch, weight)
                assert (float(result), result.grad_norm) == (pytest.approx(loss.item(), 1e-5), None)
            reference(**batches[2]).loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 2)
            optimizer.step()
            torch.testing.assert_close(trainer.step(batches[2]).grad_norm, norm, rtol=1e-4, atol=0)
        assert trainer.steps == 3
    assert_same_weights(model.state_dict(), reference.state_dict(), start)


def test_dropout_differs_by_row_and_step_and_not_by_plan():
    def loss(model, batch):
        output = model(**batch)
        return output.loss, {"logits": output.logits}

    batch = {name: each[:1].repeat(4, 1) for name, each in batch_for("gpt2").items()}
    runs = []
    for devices, strategy, seed in [
        ("cpu", "dp", 1),
        ("cpu/3", "tp,recompute=1", 1),
        ("cpu/2", "zero=3,microbatches=2", 1),
        ("cpu", "dp", 2),
    ]:
        model = build("gpt2").train()
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        with sw.Trainer(
            model, optimizer, devices, strategy=strategy, loss=loss, seed=seed, inline=True
        ) as trainer:
            runs.append([(each.metrics["logits"], each.grad_norm) for each in map(trainer.step, [batch] * 2)])
    (first, _), (second, _) = runs[0]
    assert not torch.allclose(first[0], first[1], atol=0.01) and not torch.allclose(first, second, atol=0.01)
    for other in runs[1:3]:
        torch.testing.assert_close(other, runs[0], rtol=1e-4, atol=1e-5)
    assert not torch.allclose(runs[3][0][0], first, atol=0.01)


def test_a_router_chooses_once_under_recomputation(computations):
    model = trainable("mixtral")
    assert_trains_alike(model, [batch_for("mixtral")], "cpu", strategy="dp,recompute=1")
    ops = [node.op for computation in computations for node in computation.nodes]
    layers = model.config.num_hidden_layers
    assert ops.count(torch.ops.aten.topk.default) == layers < ops.count(torch.ops.aten._softmax.default)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    norms = []
    for checkpoints in (False, True):
        model = build("gpt2").train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with sw.Trainer(model, sgd(model), "cpu", seed=0) as trainer:
            norms.append(trainer.step(batch_for("gpt2")).grad_norm)
    torch.testing.assert_close(*norms)


def test_each_zero_stage_takes_less_memory():
    model, batch = trainable("llama"), batch_for("llama", 8, 2)
    plans = [
        sw.plan(model, batch, "cpu/4", train=True, strategy=f"dp,zero={stage},microbatches=2")
        for stage in range(4)
    ]
    peaks = [plan.devices[0].peak_bytes for plan in plans]
    assert peaks == sorted(set(peaks), reverse=True)
    assert [
        plan.devices[0].parameter_bytes < 0.3 * plans[0].devices[0].parameter_bytes for plan in plans
    ] == [0, 0, 0, 1]


def test_memory_decides_zero_microbatches_and_recomputation():
    model, batch = trainable("llama"), batch_for("llama", 8, 128)
    options = {"train": True, "strategy": "dp"}
    roomy = sw.plan(model, batch, "cpu/2", **options)
    assert (roomy.strategy, roomy.recompute) == ("dp=2", False)
    smallest = (
        sw.plan(model, batch, "cpu/2", train=True, strategy="zero=3,microbatches=4,recompute=1")
        .devices[0]
        .peak_bytes
    )
    half = sw.plan(model, batch, "cpu/2", memory=roomy.devices[0].peak_bytes * 2 // 3, **options)
    assert half.microbatches > 1 and not half.recompute
    plan = assert_trains_alike(
        model, [batch], "cpu/2", torch_adamw, 0.02, strategy="dp", memory=smallest + 1000
    )
    assert plan.zero and plan.recompute and plan.devices[0].peak_bytes <= smallest + 1000
    with pytest.raises(sw.Error, match=r"smallest plan needs \d.* MiB"):
        sw.plan(model, batch, "cpu/2", memory="100KB", **options)


def torch_adamw(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-4)


def programs_of(capsys, monkeypatch, model, batch, strategy):
    monkeypatch.setenv("SHARDWISE_DEBUG", "programs")
    sw.plan(model, batch, "cpu/2", train=True, strategy=strategy)
    return capsys.readouterr().err.splitlines()


def matmuls_during(lines, kind):
    """For each transfer of this kind, how many matmuls run between its start and its wait."""
    counts = []
    for first, line in enumerate(lines):
        if "start #" in line and kind in line:
            last = next(at for at, each in enumerate(lines) if each.endswith(f"wait {line.split()[1]}"))
            counts.append(sum("mm(" in each for each in lines[first:last]))
    return counts


def test_transfers_are_bucketed_and_overlap(capsys, monkeypatch):
    model, batch = trainable("bert"), batch_for("bert", 4)
    reductions = matmuls_during(programs_of(capsys, monkeypatch, model, batch, "dp"), "all_reduce")
    assert len(reductions) < len(list(model.parameters())) / 2
    assert sum(map(bool, reductions)) > len(reductions) / 2
    gathers = matmuls_during(programs_of(capsys, monkeypatch, model, batch, "zero=3"), "all_gather")
    assert sum(map(bool, gathers)) > 0.7 * len(gathers)


def test_cross_entropy_does_not_gather_the_logits():
    model, batch = trainable("llama"), batch_for("llama", 4, 16)
    model.resize_token_embeddings(5003, mean_resizing=False)
    plan = assert_trains_alike(model, [batch], "cpu/2", strategy="tp")
    assert plan.devices[0].sent_bytes < 0.2 * 4 * 16 * 5003 * 4


def test_a_new_length_is_not_searched_again(monkeypatch):
    searches, solve = [], assign.solve
    monkeypatch.setattr(assign, "solve", lambda *arguments: searches.append(0) or solve(*arguments))
    batches = [batch_for("llama", 4, length) for length in (8, 9, 13, 6)]
    plan = assert_trains_alike(model := trainable("llama"), batches, "cpu/2", strategy="tp")
    assert len(searches) == 1
    assert_step_divided(plan, model, batches[1])


def test_a_saved_plan_serves_again(tmp_path):
    model, batch = trainable("llama"), batch_for("llama", 8)
    sw.plan(model, batch, "cpu/4", train=True, strategy="dp=2,tp=2,zero=3,microbatches=2,recompute=1").save(
        tmp_path / "plan"
    )
    plan = assert_trains_alike(model, [batch_for("llama", 4, 5)], "cpu/4", plan=tmp_path / "plan")
    assert (plan.strategy, plan.recompute) == ("dp=2,tp=2,zero=3,microbatches=2", True)
