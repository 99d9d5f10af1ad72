"""Training on a GPU: whole, in slices, and as NCCL ranks that take turns on it."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import shardwise as sw
from models import BUILDERS, build, text
from shardwise.ir.work import FLOPS
from shardwise.kernels import attention
from shardwise.kernels.attention_gradient import attention_backward, attention_forward
from steps import (
    assert_same_weights,
    assert_step_divided,
    assert_trains_alike,
    batch_for,
    eager_step,
    loss_for,
    sgd,
    trainable,
)
from tests.ir.test_packing import check_kernels, packed
from tests.train.test_precision import check_masters, check_scaling, squares

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("full_precision")]


def on_gpu(batch):
    return {name: each.cuda() for name, each in batch.items()}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-3)


def test_static_steps():
    batches = [{name: own.roll(turn, 0) for name, own in batch_for("llama").items()} for turn in range(8)]
    assert_trains_alike(trainable("llama"), batches, "cuda:0", static=True, clip_norm=0.5, tolerance=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("odd_shapes", [100, 0])
def test_attention_gradients(dtype, odd_shapes, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(attention, "MOST_ODD_SHAPES", odd_shapes)
    monkeypatch.setattr(attention, "_ODD_SHAPES", set())
    for heads, groups, length, keys, width, kind in [
        (8, 2, 128, 128, 64, "causal"),
        (3, 3, 37, 37, 20, "causal"),
        (6, 2, 33, 50, 64, "mask"),
        (4, 4, 1, 9, 8, "open"),
        (4, 1, 70, 70, 256, "causal"),
    ]:
        shapes = [(2, length, heads, width), *[(2, keys, groups, width)] * 2]
        operands = [torch.randn(shape, device="cuda").to(dtype).transpose(1, 2) for shape in shapes]
        mask = None
        if kind == "mask":
            mask = torch.where(torch.rand(2, 1, length, keys, device="cuda") < 0.5, 0, -torch.inf).to(dtype)
            mask[0, 0, 3] = -torch.inf
        wide = [each.double().cpu().requires_grad_() for each in operands]
        expected = scaled_dot_product_attention(
            *wide,
            mask if mask is None else mask.double().cpu(),
            is_causal=kind == "causal",
            scale=0.1,
            enable_gqa=True,
        )
        gradient = torch.randn(expected.shape, device="cuda").to(dtype)
        result, sums = attention_forward(*operands, mask, kind == "causal", 0.1)
        found = result, *attention_backward(*operands, mask, kind == "causal", 0.1, result, sums, gradient)
        found += (attention.attention(*operands, mask, kind == "causal", 0.1),)
        wanted = expected, *torch.autograd.grad(expected, wide, gradient.double().cpu()), expected
        for one, other in zip(found, wanted, strict=True):
            assert (one.double().cpu() - other).norm() < (
                2e-2 if dtype.itemsize == 2 else 1e-5
            ) * other.norm(), (kind, width)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", BUILDERS)
def test_models_on_slices(name):
    """The third step and those after it replay a CUDA graph."""
    strategy = "zero=3" if name == "resnet" else "dp=2,tp=2,zero=3"
    model, batches = trainable(name).cuda(), [on_gpu(batch_for(name, 6))] * 5
    plan = assert_trains_alike(
        model, batches, "cuda:0/4", tolerance=5e-3, strategy=strategy, loss=loss_for(name), clip_norm=1.0
    )
    assert_step_divided(plan, model, batches[0], loss_for(name))


@pytest.mark.parametrize(
    ("devices", "strategy", "make_optimizer"),
    [
        ("cuda:0", "microbatches=3", adamw),
        ("cuda:0/3", "dp,microbatches=2,recompute=1", adamw),
        ("cuda:0/2", "zero=3", lambda model: torch.optim.Adafactor(model.parameters())),
        ("cuda:0/2", "zero=1", lambda model: torch.optim.NAdam(model.parameters(), eps=1e-3)),
        ("cuda:0,cpu", "zero=1", adamw),
    ],
)
def test_alternating_shapes_from_the_host(devices, strategy, make_optimizer):
    batches = [batch_for("qwen2", 6), batch_for("qwen2", 9, 12)] * 4
    assert_trains_alike(
        trainable("qwen2"), batches, devices, make_optimizer, 5e-3, strategy=strategy, clip_norm=0.5
    )


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [("llama", "cuda:0", "dp"), ("gpt2", "cuda:0/2", "tp"), ("mixtral", "cuda:0/2", "zero=3")],
)
def test_fused_under_autocast(name, devices, strategy):
    batch = on_gpu(batch_for(name, 8, 32))
    batch.pop("attention_mask")
    model, slow = trainable(name).cuda(), lambda model: torch.optim.SGD(model.parameters(), 0.01)
    tolerance = 0.4 if name == "mixtral" else 0.1  # rounding sends some tokens to other experts
    assert_trains_alike(
        model, [batch] * 4, devices, slow, tolerance, strategy=strategy, autocast=torch.bfloat16, compile=True
    )


def test_experts_in_bfloat16():
    model, batch = trainable("mixtral", torch.bfloat16).cuda(), on_gpu(batch_for("mixtral", 8, 32))
    expected = eager_step(reference := copy.deepcopy(model), sgd(reference), batch)
    with sw.Trainer(model, torch.optim.SGD(model.parameters(), 0.0), "cuda:0") as trainer:
        for result in map(trainer.step, [batch] * 4):
            assert (float(result), float(result.grad_norm)) == pytest.approx(expected, 0.03)


def test_autocast_widens_what_it_widens_in_eager():
    def loss(model, x):
        y = model(x)
        kinds = (
            y.softmax(1),
            y.pow(2),
            y.sum(),
            y.exp(),
            y.norm(),
            nn.functional.layer_norm(y, [4]),
            y.relu(),
            y.mean(),
        )
        return y.mean(), dict(enumerate(kinds))

    model, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        expected = loss(model, x)[1]
    with sw.Trainer(model, sgd(model), "cuda:0", loss=loss, autocast=torch.bfloat16) as trainer:
        torch.testing.assert_close(trainer.step(x).metrics, expected, rtol=1e-2, atol=1e-2)


def test_dropout_equals_that_of_the_cpu():
    norms = []
    for devices, fused in (("cpu", False), ("cuda:0", True)):
        model = build("gpt2").train()
        with sw.Trainer(model, sgd(model), devices, seed=3, compile=fused) as trainer:
            norms.append([float(trainer.step(batch_for("gpt2")).grad_norm) for _ in range(4)])
    assert norms[1] == pytest.approx(norms[0], 1e-3)


def test_recorded_programs_share_the_memory_of_their_gradients():
    model, sizes = nn.Linear(4096, 4096).cuda(), []
    with sw.Trainer(
        model, torch.optim.SGD(model.parameters(), 0.0), "cuda:0", loss=lambda model, x: model(x).sum()
    ) as trainer:
        for rows in [*range(1, 9), 1, 2]:
            for _ in range(4):
                assert float(trainer.step(torch.ones(rows, 4096)).grad_norm) == pytest.approx(
                    rows * 4096.5, 1e-3
                )
            sizes.append(torch.cuda.memory_reserved())
    assert sizes[7] - sizes[1] < 2 * model.weight.nbytes


@pytest.mark.parametrize(
    ("count", "strategy"), [(2, "dp"), (3, "zero=3,microbatches=2"), (4, "dp=2,tp=2,zero=1")]
)
def test_nccl_and_a_checkpoint_that_moves_to_the_cpu_and_back(tmp_path, count, strategy):
    model, batch, prompt = trainable("qwen2"), batch_for("qwen2", 6), text(2, 5, "left")
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = adamw(reference)
    for number, (devices, own, steps) in enumerate(
        [(["cuda:0"] * count, strategy, 4), ("cpu", "dp", 1), ("cuda:0/2", "tp", 2)]
    ):
        with sw.Trainer(
            model := trainable("qwen2"), adamw(model), devices, strategy=own, clip_norm=1
        ) as trainer:
            if number:
                trainer.load(tmp_path)
            for _ in range(steps):
                assert float(trainer.step(batch)) == pytest.approx(
                    eager_step(reference, optimizer, batch, None, 1)[0], 1e-4
                )
            trainer.save(tmp_path)
            assert torch.equal(*(each.generate(**prompt, max_new_tokens=4) for each in (trainer, reference)))
    assert_same_weights(model.state_dict(), reference.state_dict(), start, 5e-3)


@torch.library.custom_op("shardwise_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise ValueError("negative")
    return x.clone()


positive.register_fake(torch.empty_like)
sw.register_rule(positive, "... -> ...")


def test_nccl_ranks_outlive_a_failed_step():
    model, good = nn.Linear(2, 2), torch.ones(2, 2)
    with sw.Trainer(
        model,
        torch.optim.SGD(model.parameters(), 0.0),
        ["cuda:0"] * 2,
        strategy="zero=3",
        loss=lambda model, x: model(positive(x)).sum(),
    ) as trainer:
        expected = float(trainer.step(good))
        with pytest.raises(sw.Error, match="negative"):
            float(trainer.step(good * torch.tensor([[1], [-1]])))
        assert float(trainer.step(good)) == expected


@pytest.mark.parametrize(("devices", "fuses"), [("cuda:0/2", True), ("cuda:0,cuda:0", False)])
def test_joined_queries_keys_and_values(computations, devices, fuses):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tf.Qwen2ForCausalLM(tf.Qwen2Config(**sizes, head_dim=32, num_hidden_layers=1, vocab_size=64))
    ids, pin = torch.randint(64, (4, 128)), {f"*.{name}_proj.weight": "split(0)" for name in "qkv"}
    options = {"strategy": "tp", "pin": pin, "autocast": torch.bfloat16, "compile": fuses, "inline": fuses}
    batches = [on_gpu({"input_ids": ids, "labels": ids})] * 4
    assert_trains_alike(model.cuda(), batches, devices, tolerance=0.1, **options)
    joined = {
        node.result.shape for computation in computations for node in computation.nodes if node.op in FLOPS
    }
    assert not fuses or {(512, 128), (128, 256)} <= joined


@pytest.mark.parametrize(
    ("dtype", "shape", "groups", "keys", "causal"),
    [
        (torch.bfloat16, (2, 8, 1000, 64), 2, 1000, True),
        (torch.float16, (1, 3, 333, 72), 3, 333, True),
        (torch.bfloat16, (2, 2, 130, 256), 1, 200, False),
        (torch.float32, (2, 4, 2100, 20), 2, 2100, True),
    ],
)
def test_packed_attention(dtype, shape, groups, keys, causal):
    check_kernels("cuda", dtype, shape, groups, keys, causal, 1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("devices", "strategy"), [("cuda:0/3", "cp"), ("cuda:0,cuda:0", "tp")])
def test_packed_records_under_autocast(devices, strategy):
    """The fourth step replays a graph that was recorded with other records."""
    batches = [
        {
            name: item.cuda() if torch.is_tensor(item) else item
            for name, item in packed(seed, 4, 96)[0].items()
        }
        for seed in range(4)
    ]
    model, options = trainable("mistral").cuda(), {"autocast": torch.bfloat16, "inline": False}
    plan = assert_trains_alike(model, batches, devices, tolerance=0.15, strategy=strategy, **options)
    assert strategy in plan.strategy


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.RMSprop])
def test_master_weights(kind):
    check_masters(
        "cuda:0/2",
        lambda model: kind(model.parameters(), 1e-5, weight_decay=0.1),
        "cuda",
        strategy="dp,zero=1",
    )


@pytest.mark.parametrize("devices", ["cuda:0/2", "cuda:0,cuda:0"])
def test_loss_scaling(devices):
    check_scaling(devices, "cuda", strategy="dp,zero=1", loss=squares, autocast=torch.float16)
