"""Master weights, loss scaling, and the weights of accumulated batches."""

import copy
import json

import pytest
import torch
from torch import nn

import shardwise as sw
from models import build
from shardwise.capture.handle import view_of
from shardwise.train import precision
from steps import assert_same_weights, assert_step_divided, batch_for, sgd, trainable


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-5)


def with_masters(model, make_optimizer, batches, clip_norm):
    """The recipe of mixed precision in plain PyTorch. Returns the masters."""
    masters = copy.deepcopy(model).float()
    optimizer, pairs = (
        make_optimizer(masters),
        list(zip(model.parameters(), masters.parameters(), strict=True)),
    )
    for batch in batches:
        model.zero_grad()
        model(**batch).loss.backward()
        for weight, master in pairs:
            master.grad = weight.grad.float()
        nn.utils.clip_grad_norm_(masters.parameters(), clip_norm)
        optimizer.step()
        with torch.no_grad():
            for weight, master in pairs:
                weight.copy_(master)
    return masters


def check_masters(devices, make_optimizer, place="cpu", **options):
    model = trainable("llama", torch.bfloat16).to(place)
    batches = [{name: tensor.to(place) for name, tensor in batch_for("llama").items()}] * 4
    first, optimizer = copy.deepcopy(model), make_optimizer(model)
    with sw.Trainer(model, optimizer, devices, master_weights=True, clip_norm=0.5, **options) as trainer:
        for batch in batches:
            trainer.step(batch)
        trainer.sync(optimizer=True)
    expected = with_masters(copy.deepcopy(first), make_optimizer, batches, 0.5)
    for weight, master, start in zip(
        model.parameters(), expected.parameters(), first.parameters(), strict=True
    ):
        found = optimizer.state[weight]["master_weight"]
        assert (found - master).norm() < 0.15 * (master - start).norm()
        assert torch.equal(weight, found.bfloat16())
    assert_step_divided(trainer.plan, first, batches[0])


@pytest.mark.quick_cases(0, 1)
@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [
        (adamw, {"strategy": "dp,zero=1"}),
        (lambda model: torch.optim.SGD(model.parameters(), 1e-2), {"strategy": "tp"}),
        (lambda model: torch.optim.Adafactor(model.parameters(), 1e-4), {"strategy": "tp"}),
        (adamw, {"strategy": "pp,microbatches=2"}),
        (adamw, {"strategy": "dp,zero=3", "numerics": "exact"}),
    ],
)
def test_small_updates_add_up_in_the_masters(make_optimizer, options):
    check_masters("cpu/2", make_optimizer, inline=True, **options)


@pytest.mark.parametrize("clip_norm", [0.01, None])
def test_adam_gives_the_bits_that_an_exchange_with_the_masters_gives(clip_norm):
    def loss(model, batch):
        return model(**batch).loss * model.gain

    runs = []
    for kind in (torch.optim.AdamW, type("Derived", (torch.optim.AdamW,), {})):
        model = trainable("llama", torch.bfloat16)
        model.gain = nn.Parameter(torch.tensor(0.7, dtype=torch.bfloat16))
        optimizer, options = kind(model.parameters()), {"master_weights": True, "clip_norm": clip_norm}
        with sw.Trainer(
            model, optimizer, "cpu/2", loss=loss, strategy="dp,zero=1", inline=True, **options
        ) as trainer:
            for _ in range(3):
                trainer.step(batch_for("llama"))
            trainer.sync(optimizer=True)
        runs.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    build("llama", torch.bfloat16).save_pretrained(folder := tmp_path_factory.mktemp("narrow"))
    return folder


def test_a_checkpoint_that_we_load_gets_masters_which_zero_divides(narrow):
    def held(trainer):
        float(trainer.step(batch_for("llama")))
        buffers = trainer._controller.executor.buffers[0]
        state = [item for own in trainer.optimizer.state.values() for item in own.values() if item.ndim]
        trainer._controller.finish()
        size = sum(buffers[view_of(tensor).storage.value.buffer.name].nbytes for tensor in state)
        assert size == trainer.plan.devices[0].state_bytes
        return size / sum(weight.numel() for weight in trainer.model.parameters())

    def loaded(**options):
        return sw.Trainer.from_pretrained(narrow, adamw, "cpu/2", inline=True, **options)

    built = trainable("llama", torch.bfloat16)
    assert held(loaded(strategy="dp,zero=0")) == 12
    assert held(loaded(strategy="dp,zero=1")) == pytest.approx(6, rel=0.05)
    assert held(loaded(strategy="dp,zero=0", master_weights=False)) == 4
    assert held(sw.Trainer(built, adamw(built), "cpu/2", strategy="dp,zero=0", inline=True)) == 4


@pytest.mark.parametrize("master_weights", [None, False])
def test_a_checkpoint_resumes_as_it_was_trained(narrow, tmp_path, master_weights):
    def start(devices, **options):
        return sw.Trainer.from_pretrained(narrow, adamw, devices, numerics="exact", inline=True, **options)

    batch = batch_for("llama", 2, 4)
    with start("cpu/2", strategy="dp,zero=1", master_weights=master_weights) as first, start("cpu") as second:
        first.step(batch)
        first.save(tmp_path / "first")
        second.load(tmp_path / "first")
        for number, trainer in enumerate((first, second)):
            for _ in range(3):
                trainer.step(batch)
            trainer.save(tmp_path / str(number))
        assert first.weight_hashes() == second.weight_hashes()
    assert (
        "master_weight" in (tmp_path / "1" / "checkpoint.json").read_text().replace("master_weights", "")
    ) == (master_weights is None)


def test_masters_can_be_switched_on_and_follow_an_edited_weight(tmp_path):
    model, rows = nn.Linear(4, 4, bias=False).bfloat16(), torch.randn(3, 4).bfloat16()
    options = {"loss": lambda model, rows: model(rows).float().square().mean(), "inline": True}
    with sw.Trainer(model, adamw(model), "cpu/2", **options) as trainer:
        trainer.step(rows)
        trainer.save(tmp_path)
    with sw.Trainer(model, optimizer := adamw(model), "cpu/2", master_weights=True, **options) as trainer:
        trainer.load(tmp_path)
        trainer.step(rows)
        trainer.sync()
        with torch.no_grad():
            model.weight[0] = 7
        trainer.step(rows)
        trainer.sync(optimizer=True)
    assert model.weight[0].tolist() == [7] * 4
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float32


def squares(model, batch):
    return (model(batch["x"]).float() - 1).square().mean() * batch["weight"]


def casting(model, batch):
    with torch.autocast(batch["x"].device.type, torch.float16):
        return squares(model, batch)


def check_scaling(devices, place, **options):
    """Tiny gradients, an overflow in one row of the batch, and a scale that grows again."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 64)).to(place)
    batches = [{"x": torch.randn(64, 16, device=place), "weight": torch.tensor(1e-4)} for _ in range(6)]
    batches[1]["x"][0] *= 1e5
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizers = [torch.optim.SGD(own.parameters(), 300, momentum=0.9) for own in (model, reference)]
    scaler = torch.amp.GradScaler(place, growth_interval=precision.STEPS_TO_GROW)
    with sw.Trainer(model, optimizers[0], devices, clip_norm=1e-5, **options) as trainer:
        for number, batch in enumerate(batches):
            optimizers[1].zero_grad()
            scaler.scale(casting(reference, batch)).backward()
            scaler.unscale_(optimizers[1])
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 1e-5)
            scaler.step(optimizers[1])
            scaler.update()
            result = trainer.step(batch)
            assert result.skipped == (number == 1)
            assert result.skipped or float(result.grad_norm) == pytest.approx(float(norm), rel=5e-3)
            assert trainer._runner.precision.scale == scaler.get_scale()
    assert_same_weights(model.state_dict(), reference.state_dict(), start, 2e-2)
    assert min(device.flops for device in trainer.plan.devices) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "dp,zero=1", "loss": squares, "autocast": torch.float16},
        {"strategy": "pp,microbatches=2", "loss": casting, "inline": True},
        {"strategy": "tp", "loss": squares, "autocast": torch.float16, "numerics": "exact", "inline": True},
    ],
)
def test_float16_trains_as_under_a_grad_scaler(monkeypatch, options):
    monkeypatch.setattr(precision, "STEPS_TO_GROW", 3)
    check_scaling("cpu/2", "cpu", **options)


def test_an_overflow_clears_what_was_accumulated_and_the_scale_is_saved(tmp_path):
    def start():
        torch.manual_seed(0)
        model = nn.Linear(16, 8)
        return sw.Trainer(model, sgd(model), "cpu/2", strategy="dp", loss=casting, inline=True)

    good = {"x": torch.randn(4, 16), "weight": torch.tensor(1e-2)}
    with start() as trainer, start() as resumed, start() as fresh:
        trainer.accumulate({**good, "weight": torch.tensor(1e4)})
        assert trainer.step(good).skipped
        trainer.save(tmp_path)
        resumed.load(tmp_path)
        norms = [float(own.step(good).grad_norm) for own in (trainer, resumed, fresh)]
        assert norms[0] == norms[1] == pytest.approx(norms[2], rel=1e-3)
        assert resumed._runner.precision.scale == 2**15
    assert json.loads((tmp_path / "checkpoint.json").read_text())["version"] == 2


@pytest.mark.quick_cases(0, 1)
@pytest.mark.parametrize(
    "strategy", ["dp=2,tp=2,zero=2", "pp=2,dp=2,microbatches=2", "dp,zero=3", "cp", "auto"]
)
def test_weighted_batches_equal_a_loop_with_accumulation(strategy):
    model = trainable("qwen2")
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer, batches = sgd(reference), [batch_for("qwen2", 4, 7), batch_for("qwen2", 4, 8)]
    with sw.Trainer(model, sgd(model), "cpu/4", strategy=strategy, inline=True) as trainer:
        for ending in ("alone", "weighted", "only"):
            optimizer.zero_grad()
            weights = (0, 0.75) if ending == "only" else (0.25, 0.75)
            losses = [reference(**batch).loss for batch in batches]
            (total := weights[0] * losses[0] + weights[1] * losses[1]).backward()
            optimizer.step()
            if ending != "only":
                trainer.accumulate(batches[0], 0.25)
            if ending == "alone":
                trainer.accumulate(batches[1], 0.75)
                assert float(trainer.step()) == pytest.approx(total.item(), rel=1e-4)
            else:
                assert float(trainer.step(batches[1], 0.75)) == pytest.approx(losses[1].item(), rel=1e-4)
            if strategy != "auto":
                assert_step_divided(trainer.plan, reference, batches[1])
        assert trainer.steps == 3
        with pytest.raises(sw.Error, match="no gradients"):
            trainer.step()
    assert_same_weights(model.state_dict(), reference.state_dict(), start)
