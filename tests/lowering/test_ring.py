"""Ring attention."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import shardwise as sw
from assignments import captured, unsplit
from models import BUILDERS, build, inputs_for
from parity import Apply, assert_divided, assert_same, eager
from shardwise.ir import masks
from shardwise.ir.attention import ATTENTIONS
from shardwise.planner.evaluation import MOST_PACKED
from steps import assert_step_divided, assert_trains_alike, batch_for, loss_for, sgd, trainable

SEQUENCES = [name for name in BUILDERS if name != "resnet"]


class Attention(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        torch.manual_seed(0)
        self.causal, self.projections = causal, nn.Linear(16, 64)

    def forward(self, x, mask=None):
        parts = self.projections(x).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        return scaled_dot_product_attention(*parts, mask, is_causal=self.causal, enable_gqa=True)


def mask_for(kind, length):
    rows, keys = torch.arange(length)[:, None], torch.arange(length)
    padding = (keys >= torch.tensor([0, length // 2])[:, None])[:, None, None]
    if kind == "lowest":  # as `transformers` spells it; eager attends evenly in a row that sees nothing
        return torch.zeros(2, 1, length, length).masked_fill(~(padding & (keys <= rows)), torch.finfo().min)
    return {
        "padding": padding,
        "causal padding": padding & (keys <= rows),
        "window": (keys <= rows) & (keys > rows - 3),
        "documents": (keys <= rows) & (keys // 4 == rows // 4),
        "bias": torch.randn(1, 4, length, length),
    }.get(kind)


@pytest.mark.parametrize(
    "kind", ["causal", "open", "padding", "causal padding", "window", "documents", "bias", "lowest"]
)
@pytest.mark.parametrize(("devices", "length"), [(2, 16), (4, 13), (5, 3)])
def test_masks(kind, devices, length):
    model = Attention(kind == "causal")
    batch = torch.randn(2, length, 16), mask_for(kind, length)
    with sw.parallelize(model, f"cpu/{devices}", strategy="cp", inline=True) as parallel:
        assert_same(parallel(*batch), eager(model, *batch))
        assert_divided(parallel.plan, model, *batch)
    seen = slice(length // 2 if kind == "lowest" else 0, None)
    loss = lambda model, batch: model(*batch)[:, :, seen].sin().mean()  # noqa: E731
    assert_trains_alike(model, [batch], f"cpu/{devices}", strategy="cp", loss=loss)


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.quick_cases(0, 2, 4, 6, 8)
def test_models(name):
    model, inputs = build(name), inputs_for(name)
    with sw.parallelize(model, "cpu/3", strategy="cp", inline=True) as parallel:
        assert_same(parallel(**inputs), eager(model, **inputs))
        assert_divided(parallel.plan, model, **inputs)
    model, batch, loss = trainable(name), batch_for(name, 3, 11), loss_for(name)
    assert_step_divided(
        assert_trains_alike(model, [batch], "cpu/3", strategy="cp", loss=loss), model, batch, loss
    )


@pytest.mark.parametrize(
    ("strategy", "inline"),
    [("cp=2,tp=2", True), ("dp=2,cp=2,zero=3", True), ("cp,recompute=1,microbatches=2", False)],
)
def test_mixes(strategy, inline):
    model, batch = trainable("llama"), batch_for("llama", 4, 8)
    plan = assert_trains_alike(model, [batch] * 2, "cpu/4", strategy=strategy, inline=inline)
    assert_step_divided(plan, model, batch)


def test_bfloat16():
    model, x = Attention(causal=True).bfloat16(), torch.randn(2, 50, 16).bfloat16()
    with sw.parallelize(model, "cpu/6", strategy="cp", inline=True) as parallel:
        assert_same(parallel(x), eager(model, x), 2e-2)


@pytest.mark.parametrize("length", [1024, 1021])
def test_causal_work_is_balanced(length):
    model, operands = (
        Apply(lambda *all: scaled_dot_product_attention(*all, is_causal=True)),
        (torch.empty(1, 2, length, 8),) * 3,
    )
    work = [each.flops for each in sw.plan(model, operands, "cpu/4", strategy="cp").devices]
    assert max(work) < 1.02 * min(work)
    assert sum(work) == sw.plan(model, operands, "cpu").devices[0].flops


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_memory_falls_with_the_device_count(train, masked):
    model, ids = trainable("llama"), torch.zeros(1, 2**17, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False} | (
        {"attention_mask": ids} if masked else {}
    )
    one, *many = (sw.plan(model, batch, f"cpu/{count}", strategy="cp", train=train) for count in (1, 4, 8))
    whole = one.devices[0].peak_bytes - MOST_PACKED
    for plan in many:
        part = max(each.peak_bytes - each.parameter_bytes for each in plan.devices) - MOST_PACKED
        assert 0 < part < 1.5 * whole / len(plan.devices)


@pytest.mark.parametrize(
    ("make", "is_proved"),
    [
        (lambda rows, keys: keys <= rows, True),
        (lambda rows, keys: (rows + 1 > keys) & (keys > rows - 12) & (keys // 12 == rows // 12), True),
        (lambda rows, keys: torch.where(rows >= keys, 0.0, -torch.inf), True),
        (lambda rows, keys: keys < rows + 12, True),
        (lambda rows, keys: keys >= rows, False),
        (lambda rows, keys: keys <= rows + 1, False),
        (lambda rows, keys: keys // 2 <= rows // 2, False),
        (lambda rows, keys: (keys <= rows) & (keys > rows - 11), False),
        (lambda rows, keys: (keys <= rows) & (keys // 11 == rows // 11), False),
        (lambda rows, keys: (keys <= rows) & (keys != 3), False),
        (lambda rows, keys: torch.where(rows >= keys, 0.0, -1.0), False),
    ],
)
def test_a_mask_too_large_to_compute_is_proved_causal(monkeypatch, make, is_proved):
    monkeypatch.setattr(masks, "QUICKLY_COMPUTED", 24)
    monkeypatch.setattr(masks, "LARGEST_COMPUTED", 24)

    def attend(x):
        return scaled_dot_product_attention(x, x, x, make(torch.arange(12)[:, None], torch.arange(12)))

    graph, (x,) = captured(attend, torch.randn(1, 2, 12, 8))
    assert (next(node for node in graph.nodes if node.op in ATTENTIONS).args[3] is None) == is_proved
    assert_same(unsplit(graph, [x])[graph.outputs[0]], attend(x))


def test_a_long_input_needs_no_mask():
    model, inputs = (
        build("llama"),
        {"input_ids": torch.zeros(2, 2**17, dtype=torch.int64), "use_cache": False},
    )
    assert sw.plan(model, inputs, "cpu/4", strategy="cp").devices[0].peak_bytes < 2**30


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention_that_is_spelled_out(dropout):
    found = []
    for devices in ("cpu", "cpu/3"):
        model, batch = trainable("llama"), batch_for("llama", 2, 11)
        model.set_attn_implementation("sdpa" if dropout else "eager")
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = dropout
        with sw.Trainer(model, sgd(model), devices, strategy="cp", seed=0, inline=True) as trainer:
            trainer.step(batch)
        found.append(model.state_dict())
    torch.testing.assert_close(*found)
    assert_step_divided(trainer.plan, model, batch)


def next_token_loss(model, ids):
    logits = model(ids, use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def test_a_next_token_loss_has_all_targets_and_gathers_no_logits():
    model = trainable("llama")
    assert_trains_alike(model, [torch.arange(16).view(2, 8)], "cpu/2", strategy="cp", loss=next_token_loss)
    model.resize_token_embeddings(4000, mean_resizing=False)
    one, four = (
        sw.plan(
            model,
            torch.zeros(1, 16384, dtype=torch.int64),
            devices,
            train=True,
            loss=next_token_loss,
            strategy="cp",
        )
        for devices in ("cpu", "cpu/4")
    )
    assert four.devices[0].peak_bytes < 0.4 * one.devices[0].peak_bytes


def test_each_device_builds_its_own_rows_of_a_triangle():
    def attend(x, padding):
        mask = torch.full((x.shape[2],) * 2, -torch.inf).triu(1) + padding
        return scaled_dot_product_attention(x, x, x, mask)

    operands = torch.randn(1, 1, 1024, 8), torch.randn(1024)
    with sw.parallelize(Apply(attend), "cpu/4", strategy="cp", inline=True) as parallel:
        assert_same(parallel(*operands), attend(*operands))
    assert (
        parallel.plan.devices[0].peak_bytes
        < 0.3 * sw.plan(parallel.model, operands, "cpu").devices[0].peak_bytes
    )
