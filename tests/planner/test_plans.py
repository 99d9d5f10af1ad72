"""What the planner chooses, and plans as files."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from torch import nn

import shardwise as sw
from models import build, text
from parity import Apply, assert_same, eager
from shardwise.planner import evaluation
from shardwise.sharding.layout import REPLICATED
from steps import assert_trains_alike

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan-v1.json"


def large_llama(layers=4):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        return tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, num_hidden_layers=layers)).bfloat16()


def tokens(rows, length):
    return {"input_ids": torch.zeros(rows, length, dtype=torch.int64, device="meta"), "logits_to_keep": 1}


def test_auto_finds_the_megatron_plan_for_devices_that_do_not_exist():
    plan = sw.plan(large_llama(), tokens(1, 1), "cuda:0-3")
    dims = {
        name.split(".")[-2]: each.layout[0].dim
        for name, each in plan.weights.items()
        if "2." in name and "proj" in name
    }
    assert dims == {
        "q_proj": 0,
        "k_proj": 0,
        "v_proj": 0,
        "o_proj": 1,
        "gate_proj": 0,
        "up_proj": 0,
        "down_proj": 1,
    }
    assert plan.strategy == "tp=4"


def test_auto_leaves_small_matmuls_whole():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4096), nn.ReLU(), nn.Linear(4096, 4096))
    plan = sw.plan(model, (torch.zeros(4, 8),), "cpu/2")
    assert plan.weights["0.weight"].layout == (REPLICATED,)
    assert plan.weights["3.weight"].layout != (REPLICATED,)
    assert [each.flops > 0 for each in sw.plan(model[0], (torch.zeros(4, 8),), "cpu/2").devices] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("shape", "dim"), [((4096, 16), 0), ((16, 2**17), 1)])
def test_a_matmul_is_split_along_the_dimension_that_suits_it(shape, dim):
    layer = nn.Linear(shape[1], shape[0], device="meta")
    plan = sw.plan(layer, (torch.zeros(64, shape[1]),), "cpu/2", strategy="tp")
    assert plan.weights["weight"].layout[0].dim == dim


def test_a_transfer_moves_only_what_the_receiver_lacks():
    plan = sw.plan(Apply(lambda x: x.flip(0)), (torch.zeros(7, 10),), "cpu/3", strategy="dp")
    assert [device.sent_bytes for device in plan.devices] == [2 * 3 * 40, 2 * 2 * 40, 2 * 2 * 40]


def test_unequal_devices_get_unequal_shards():
    plan = sw.plan(large_llama(1), tokens(1, 512), "cuda:0/3+1", strategy="tp")
    assert plan.devices[0].flops / plan.devices[1].flops == pytest.approx(3, rel=0.1)


def test_a_memory_cap_is_kept_or_refused():
    model = large_llama()
    plan = sw.plan(model, tokens(8, 128), "cuda:0-3", memory="1.2GiB")
    assert max(device.peak_bytes for device in plan.devices) <= 1.2 * 2**30
    with pytest.raises(sw.Error, match=r"smallest plan needs .* which has 512.0 MiB"):
        sw.plan(model, tokens(8, 128), "cuda:0-3", memory="512MiB")


@pytest.mark.parametrize(
    ("width", "rows", "least", "most"), [(2048, 16, 2.5, 4), (2048, 1, 0, 0.1), (512, 16, 0.2, 0.5)]
)
def test_a_cpu_plan_counts_the_buffers_of_large_matmuls(width, rows, least, most):
    device = sw.plan(nn.Linear(width, width), (torch.zeros(rows, width),), "cpu").devices[0]
    assert least < (device.peak_bytes - device.parameter_bytes) / 2**20 < most


def test_a_saved_plan_serves_other_shapes_and_decoding(tmp_path):
    model, path = build("llama"), tmp_path / "plan.json"
    plan = sw.plan(model, text(), "cpu/4", strategy="dp=2,tp=2")
    plan.save(path)
    assert sw.Plan.load(path) == plan
    with sw.parallelize(model, "cpu/4", plan=path, inline=True) as parallel:
        assert_same(parallel(**text(5, 3)), eager(model, **text(5, 3)))
        inputs = {**text(2, side="left"), "max_new_tokens": 3}
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        assert (parallel.plan.strategy, parallel.plan.weights) == ("dp=2,tp=2", plan.weights)


def stored_model():
    return nn.Sequential(nn.Linear(8, 30), nn.ReLU(), nn.Linear(30, 4))


def test_version_2_still_opens():
    model, path = stored_model(), FIXTURE.with_name("plan-v2.json")
    plan = assert_trains_alike(
        model, [torch.randn(12, 8)], "cpu/3", plan=path, loss=lambda model, x: model(x).mean()
    )
    assert (plan.strategy, plan.weights) == ("dp=3,zero=3,microbatches=2", sw.Plan.load(path).weights)


def test_version_1_still_opens():
    model, x = stored_model(), torch.randn(5, 8)
    with sw.parallelize(model, "cpu/3", plan=FIXTURE, inline=True) as parallel:
        assert_same(parallel(x), eager(model, x))
        assert parallel.plan.weights == sw.Plan.load(FIXTURE).weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "cpu/2"}, "for 3 devices, not 2"),
        ({"strategy": "dp"}, "contradicts"),
        ({"model": nn.Linear(8, 30)}, "other parameters"),
    ],
)
def test_a_plan_for_something_else_is_refused(options, message):
    with pytest.raises(sw.Error, match=message):
        sw.parallelize(**{"model": stored_model(), "devices": "cpu/3", "plan": FIXTURE, **options})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(version=5), "version 5"),
        (lambda data: data.update(zero=9), "zero"),
        (lambda data: data.update(schedule="fast"), "schedule"),
        (lambda data: data["mesh"][0].update(branches=2), "mesh"),
        (lambda data: data["mesh"][0].update(role="pp"), "stages|TypeError"),
        (lambda data: data.pop("mesh"), "mesh"),
        (lambda data: data["weights"]["0.weight"]["layout"][0].update(cuts=[0, 2, 1, 3]), "0.weight"),
        (lambda data: data["weights"]["0.weight"]["layout"][0].update(dim=5), "0.weight"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage, message):
    data = json.loads(json.dumps(sw.Plan.load(FIXTURE).to_dict()))
    damage(data)
    (tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.raises(sw.Error, match=message):
        sw.Plan.load(tmp_path / "plan.json")


def test_workers_of_other_speeds_are_refused_whatever_their_memory(tmp_path):
    def workers(memory, *speeds):
        entries = (f'{{ kind = "cpu", memory = "{memory}", flops.float32 = "{each}T" }}' for each in speeds)
        (path := tmp_path / "workers.toml").write_text(f"[[hosts]]\ndevices = [{', '.join(entries)}]")
        return path

    model, x = nn.Linear(64, 64), (torch.empty(8, 64),)
    plan = sw.plan(model, x, workers("8GiB", 1, 9), strategy="tp")
    assert sw.plan(model, x, workers("16GiB", 1, 9), plan=plan).weights == plan.weights
    with pytest.raises(sw.Error, match="times as fast"):
        sw.plan(model, x, workers("16GiB", 9, 1), plan=plan)


@pytest.mark.parametrize("strategy", ["dp=2,tp=4", "dp,zero=3", "pp=2,dp=4"])
def test_equal_devices_share_a_program_without_changing_the_figures(strategy, monkeypatch, tmp_path):
    def planned(folder):
        monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / folder))
        ids = tokens(8, 512)["input_ids"]
        return sw.plan(
            large_llama(2), {"input_ids": ids, "labels": ids}, "h100:8", train=True, strategy=strategy
        )

    counts, usual = [], evaluation._twins
    monkeypatch.setattr(evaluation, "_twins", lambda *given: counts.append(usual(*given)) or counts[-1])
    shared = planned("shared")
    monkeypatch.setattr(evaluation, "_twins", lambda _, mesh, __: list(range(mesh.size)))
    apart = planned("apart")
    assert len(set(counts[-1])) < 8
    assert (shared.devices, shared.predicted_seconds) == (apart.devices, apart.predicted_seconds)
