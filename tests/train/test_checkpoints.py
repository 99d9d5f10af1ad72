"""Checkpoints and export."""

import copy
import hashlib
import json
import math
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from models import build
from parity import assert_same, eager
from shardwise.base import json_values
from steps import assert_same_weights, batch_for, eager_step, sgd, trainable
from tests.train.test_training import Lion

FIXTURES = Path(__file__).parents[1] / "fixtures"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)


def trainer_of(model, devices="cpu", strategy="dp", make_optimizer=adamw, **options):
    return sw.Trainer(model, make_optimizer(model), devices, strategy=strategy, **{"inline": True, **options})


@pytest.mark.parametrize(
    ("name", "make_optimizer"),
    [
        ("gpt2", adamw),
        ("resnet", sgd),
        ("llama", lambda model: torch.optim.Adafactor(model.parameters())),
        ("llama", lambda model: Lion(model.parameters())),
    ],
    ids=["dropout", "batch norm", "Adafactor", "own optimizer"],
)
@pytest.mark.quick_cases(0, 2)
def test_resuming_on_other_devices_equals_the_unbroken_run(tmp_path, name, make_optimizer):
    batch, start = batch_for(name, 6), build(name).state_dict()
    first, second = ("zero=3", "zero=1") if name == "resnet" else ("dp=2,tp=2,zero=1", "tp")
    with trainer_of(unbroken := build(name).train(), "cpu/4", first, make_optimizer) as trainer:
        trainer.step(batch), trainer.step(batch)
        trainer.optimizer.param_groups[0]["lr"] /= 2
        trainer.save(tmp_path / "two")
        loss = float(trainer.step(batch))
    for devices, strategy, is_used in [
        ("cpu/3", second, False),
        ("cpu", "dp", False),
        ("cpu/2", "zero=3", True),
    ]:
        with trainer_of(model := build(name).train(), devices, strategy, make_optimizer) as trainer:
            if is_used:
                trainer.step(batch), trainer.accumulate(batch)
            assert trainer.load(tmp_path / "two") is None and trainer.steps == 2
            trainer.save(tmp_path / "two")  # before the state has reached the devices
            assert float(trainer.step(batch)) == pytest.approx(loss, 1e-5)
        assert_same_weights(model.state_dict(), unbroken.state_dict(), start)


def small(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    for number, each in enumerate(model.parameters()):  # the same on every version of torch
        each.data = (torch.arange(each.numel()).view(each.shape) + number).sin()
    return trainer_of(model, loss=lambda model, x: model(x).square().mean(), **options)


BATCH = torch.arange(12.0).view(4, 3).cos()


def test_a_dtype_keeps_its_stored_spelling():
    stored = {"dtype": "torch.bfloat16"}
    assert json_values.encode(torch.bfloat16, lambda _: None) == stored
    assert json_values.decode(stored, lambda _: None) is torch.bfloat16


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {
        "a": [1, (2.5, None), {3: "é"}],
        "b": -math.inf,
        "c": Counter([4, 4]),
        "big": 2**80,
        "tensor": {"tensor": 0},
    }
    tensors = [torch.arange(6).view(2, 3).T, torch.tensor(True), torch.empty(0, 2), torch.ones(2).bfloat16()]
    with small() as trainer:
        trainer.save(tmp_path, [extra, tensors])
        with pytest.raises(sw.Error, match="cannot hold a function"):
            trainer.save(tmp_path, {"f": lambda: 0})
        with pytest.raises(sw.Error, match=r"cannot hold torch\.complex128"):
            trainer.save(tmp_path, torch.ones(2, dtype=torch.complex128))
        found = trainer.load(tmp_path)
    assert repr(found[0]) == repr(extra)
    torch.testing.assert_close(found[1], tensors)


def test_the_first_version_of_the_format_loads():
    with small() as expected, small(devices="cpu/3", strategy="zero=3") as trainer:
        assert trainer.load(FIXTURES / "checkpoint-v1")["note"] == (1, "two")
        expected.step(BATCH), expected.step(BATCH), trainer.step(BATCH)
        assert trainer.steps == 2
        torch.testing.assert_close(trainer.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_of_each_version_keeps_its_loss_scaling():
    """The first version had none. In the second, two steps have overflowed and one has been taken."""
    with small(autocast=torch.float16) as first, small(autocast=torch.float16) as second:
        first.load(FIXTURES / "checkpoint-v1"), second.load(FIXTURES / "checkpoint-v2")
        results = [trainer.step(BATCH) for trainer in (first, second)]
        assert not any(result.skipped for result in results)
        assert float(results[0].grad_norm) == pytest.approx(float(results[1].grad_norm), rel=2e-2)
    with small(autocast=torch.float16, loss_scaling=True) as upgraded:
        upgraded.load(FIXTURES / "checkpoint-v1")
        assert upgraded.step(BATCH).skipped


def edit_index(folder, change, rehash=True):
    index = json.loads((folder / "checkpoint.json").read_text())
    old = index.pop("sha256")
    change(index)
    new = hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
    (folder / "checkpoint.json").write_text(json.dumps({**index, "sha256": new if rehash else old}))


def shard_file(folder):
    return min(folder.glob("*.safetensors"))


def flip_a_bit(folder):
    contents = bytearray(shard_file(folder).read_bytes())
    contents[-1] ^= 1
    shard_file(folder).write_bytes(contents)


DAMAGE = {
    "a flipped bit": (flip_a_bit, r"-0\.safetensors is damaged"),
    "a short file": (lambda folder: shard_file(folder).write_bytes(b"12"), r"-0\.safetensors is damaged"),
    "a missing file": (lambda folder: shard_file(folder).unlink(), r"-0\.safetensors is damaged .*missing"),
    "no index": (lambda folder: (folder / "checkpoint.json").unlink(), "there is no checkpoint.json"),
    "a short index": (
        lambda folder: (folder / "checkpoint.json").write_text('{"format'),
        "checkpoint.json is damaged",
    ),
    "another count": (
        lambda folder: edit_index(folder, lambda index: index.update(steps=7), False),
        "hash is wrong",
    ),
    "a later version": (
        lambda folder: edit_index(folder, lambda index: index.update(version=99)),
        "version 99",
    ),
    "a file outside": (
        lambda folder: edit_index(folder, lambda index: index["files"].update({"../x": ""})),
        r"names \.\./x",
    ),
    "a lost part": (
        lambda folder: edit_index(folder, lambda index: index["tensors"][0]["parts"].pop()),
        "incomplete",
    ),
    "another optimizer": (
        lambda folder: edit_index(folder, lambda index: index.update(optimizer="SGD")),
        "state of SGD",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_before_anything_changes(tmp_path, kind):
    with small(devices="cpu/2", strategy="zero=3") as trainer, small() as expected:
        trainer.step(BATCH), trainer.save(tmp_path), trainer.step(BATCH)
        DAMAGE[kind][0](tmp_path)
        with pytest.raises(sw.Error, match=DAMAGE[kind][1]):
            trainer.load(tmp_path)
        trainer.step(BATCH), [expected.step(BATCH) for _ in range(3)]
        assert trainer.steps == 3
        torch.testing.assert_close(trainer.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def test_another_model_is_refused(tmp_path):
    with small() as trainer:
        trainer.save(tmp_path)
        with torch.no_grad():
            trainer.model[0].bias.add_(1)
        with pytest.raises(sw.Error, match=r"0\.bias was frozen.*changed since"):
            trainer.load(tmp_path)
    for model, message in [
        (nn.Linear(2, 2), "lacks bias"),
        (nn.Sequential(nn.Linear(3, 4)), "which the model lacks"),
    ]:
        with trainer_of(model) as trainer, pytest.raises(sw.Error, match=message):
            trainer.load(tmp_path)


def test_a_weight_that_was_frozen_then_and_is_trained_now_is_named(tmp_path):
    with small() as trainer:
        trainer.save(tmp_path)
        trainer.model[0].bias.requires_grad_(True)
        trainer.step(BATCH)
        with pytest.raises(sw.Error, match=r"0\.bias was frozen when .* new trainer"):
            trainer.load(tmp_path)


@pytest.mark.fresh_workers
def test_a_full_disk_leaves_the_last_checkpoint_and_the_workers(tmp_path):
    before = set(psutil.Process().children())
    with small(devices="cpu/2", strategy="zero=3", inline=False) as trainer:
        trainer.step(BATCH), trainer.save(tmp_path / "run"), trainer.step(BATCH)
        files = sorted(tmp_path.rglob("*"))
        assert len(files) >= 4  # each worker wrote one
        worker = (set(psutil.Process().children()) - before).pop()
        limits = worker.rlimit(resource.RLIMIT_FSIZE)
        worker.rlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        for folder in ("run", "new"):
            with pytest.raises(sw.Error, match="cannot write"):
                trainer.save(tmp_path / folder)
        assert sorted(tmp_path.rglob("*")) == files
        worker.rlimit(resource.RLIMIT_FSIZE, limits)
        expected = float(trainer.step(BATCH))
        trainer.load(tmp_path / "run"), trainer.step(BATCH)
        assert float(trainer.step(BATCH)) == expected


KILLED = """
import os, signal, sys
sys.path[:0] = {path!r}
from tests.train.test_checkpoints import BATCH, small
from shardwise.train import publishing

def killing(function, countdown):
    def counted(*arguments):
        countdown.pop() if countdown else os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return counted

trainer = small(devices="cpu/2", strategy="zero=3")
trainer.step(BATCH), trainer.step(BATCH), trainer.state_dict()
for moment in range(100):
    folder = os.path.join(sys.argv[1], str(moment))
    trainer.save(folder, "old")
    if child := os.fork():
        if not os.waitpid(child, 0)[1]:
            break
        continue
    countdown = [0] * moment
    os.fsync, os.replace, os.unlink = (killing(each, countdown) for each in (os.fsync, os.replace, os.unlink))
    trainer._controller._process, trainer._controller.do = os.getpid(), lambda work: work()
    trainer.save(folder, "new")
    os._exit(0)
"""


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED.format(path=sys.path), tmp_path], check=True, timeout=200)
    with small() as trainer:
        found = [trainer.load(tmp_path / str(moment)) for moment in range(len(list(tmp_path.iterdir())))]
        assert found == sorted(found, reverse=True) and found.count("old") > 5 and found.count("new") > 2
        trainer.save(tmp_path / "5")
    assert all(each.is_file() for each in (tmp_path / "5").iterdir())


def lora(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], **settings))


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}], ids=["plain", "with the head"])
@pytest.mark.quick_cases(0)
def test_lora_from_a_checkpoint_to_an_adapter_and_a_merged_model(tmp_path, settings):
    build("llama").save_pretrained(tmp_path / "base")
    reference, batch = lora(trainable("llama"), **settings), batch_for("llama", 4)
    optimizer = adamw(reference)

    def started(devices, strategy):
        return sw.Trainer.from_pretrained(
            tmp_path / "base",
            adamw,
            devices,
            prepare=lambda model: lora(model, **settings),
            strategy=strategy,
            inline=True,
        )

    with started("cpu/2", "zero=3") as trainer:
        assert float(trainer.step(batch)) == pytest.approx(eager_step(reference, optimizer, batch)[0], 1e-5)
        trainer.save(tmp_path / "run")
    sizes = [
        sum(each.stat().st_size for each in (tmp_path / name).glob("*.safetensors"))
        for name in ("run", "base")
    ]
    assert sizes[0] < sizes[1] * (0.4 if settings else 0.1)
    with started("cpu/3", "tp") as trainer:
        trainer.load(tmp_path / "run")
        trainer.step(batch), eager_step(reference, optimizer, batch)
        trainer.export(tmp_path / "adapter"), trainer.export(tmp_path / "merged", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (merged, peft.PeftModel.from_pretrained(build("llama"), tmp_path / "adapter")):
        assert_same(eager(model, **batch).logits, eager(reference, **batch).logits, 1e-4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    build("llama").save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def resized(model):
    model.resize_token_embeddings(110, mean_resizing=False)
    return model


def prompted(kind, **settings):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **settings)
    return lambda model: peft.get_peft_model(model, config)


ADAPTERS = {
    "prompt": prompted(peft.PromptTuningConfig),
    "prefix": prompted(peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=4),
    "resized": lambda model: lora(resized(model)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_what_peft_would_save(tmp_path, base, kind):
    model = ADAPTERS[kind](transformers.AutoModelForCausalLM.from_pretrained(base))
    with trainer_of(model, "cpu/2") as trainer:
        trainer.step(batch_for("llama", 2)), trainer.export(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    found, expected = (
        load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "theirs")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_export_loses_no_trained_weight(tmp_path):
    model, batch = lora(build("llama"), trainable_token_indices=[3, 4], bias="all"), batch_for("llama", 2)
    batch["input_ids"][:, 0] = 3
    model.get_base_model().model.norm.requires_grad_(True)
    with trainer_of(model) as trainer:
        trainer.step(batch), trainer.export(tmp_path / "merged", merge=True)
        with pytest.raises(sw.Error, match=r"norm\.weight was trained but is no part"):
            trainer.export(tmp_path / "adapter")
        model.get_base_model().more = nn.Linear(1, 1)
        with pytest.raises(sw.Error, match=r"leaves more\.weight"):
            trainer.export(tmp_path / "more", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(eager(merged, **batch).logits, eager(model, **batch).logits, 1e-4)


PREPARATIONS = {
    "a write": lambda model: model.lm_head.weight.data.mul_(0.5),
    "a write to a row": lambda model: model.lm_head.weight.data[0].zero_(),
    "new data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "a read": lambda model: torch.zeros(72).add_(model.model.norm.weight.data),
    "DoRA": lambda model: lora(model, use_dora=True),
    "PiSSA": lambda model: lora(model, init_lora_weights="pissa"),
    "tokens": lambda model: lora(model, trainable_token_indices=[3]),
}


@pytest.mark.parametrize("kind", PREPARATIONS)
def test_prepare_can_use_the_values_of_weights(base, kind):
    def prepare(model):
        torch.manual_seed(0)
        prepared = PREPARATIONS[kind](model)
        return prepared if isinstance(prepared, nn.Module) else model

    reference, batch = prepare(transformers.AutoModelForCausalLM.from_pretrained(base)), batch_for("llama")
    optimizer = sgd(reference)
    with sw.Trainer.from_pretrained(base, sgd, "cpu/2", prepare=prepare, inline=True) as trainer:
        for _ in range(2):
            assert float(trainer.step(batch)) == pytest.approx(
                eager_step(reference, optimizer, batch)[0], 1e-4
            )


def test_adagrad_on_weights_that_are_still_in_their_checkpoint(tmp_path):
    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)

    reference, batch = trainable("llama"), batch_for("llama")
    reference.save_pretrained(tmp_path)
    start = copy.deepcopy(reference.state_dict())
    eager_step(reference, adagrad(reference), batch)
    with sw.Trainer.from_pretrained(tmp_path, adagrad, "cpu/2", strategy="zero=1", inline=True) as trainer:
        trainer.step(batch)
        assert_same_weights(trainer.state_dict(), reference.state_dict(), start)
