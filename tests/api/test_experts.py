"""Mixtures of experts: divided by expert, by batch and in time, they give eager's results."""

import copy
import gc

import peft
import pytest
import torch

import shardwise as sw
from mixtures import FAMILIES, Own, mixture
from models import text
from parity import assert_same, eager
from shardwise.backends.cuda_graphs import CudaGraphReplayer
from shardwise.ir.graph import aten
from shardwise.kernels.experts import expert_matmul, expert_outer
from shardwise.kernels.portable import dumps
from shardwise.lowering import dispatch
from shardwise.runtime import multiproc_executor, peer_memory
from shardwise.runtime.collectives import Collectives
from shardwise.runtime.dispatch import Dispatch, PeerDispatch
from shardwise.runtime.worker import Settings
from shardwise.sharding.layout import Split
from steps import assert_same_weights, assert_trains_alike, batch_for, eager_step, sgd


def assert_divided_by_expert(plan):
    axis = [axis.role for axis in plan.mesh.axes].index("ep")
    layouts = [weight.layout[axis] for weight in plan.weights.values() if len(weight.shape) == 3]
    assert layouts and all(isinstance(layout, Split) and layout.dim == 0 for layout in layouts)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("devices", "strategy"),
    [("cpu/2", "ep"), ("cpu/5", "ep"), ("cpu/4", "ep=2,tp=2"), ("cpu/6", "dp=2,ep=3")],
)
@pytest.mark.quick_cases(0, 5, 9, 14, 22)
def test_a_forward_pass(computations, family, devices, strategy):
    model, inputs = mixture(family), text(4, 9)
    with sw.parallelize(model, devices, strategy=strategy, inline=True) as parallel:
        assert_same(parallel(**inputs), eager(model, **inputs))
        assert (
            max(device.flops for device in parallel.plan.devices)
            < 0.9 * sw.plan(model, inputs, "cpu").devices[0].flops
        )
        assert_divided_by_expert(parallel.plan)
    assert all(node.op is not aten.sort.default for node in computations[0].nodes)
    # No row of an expert's own travels, only sums over a token's choices.
    assert all(48 not in transfer.source.shape for transfer in computations[0].transfers.values())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        ("cpu/3", "ep"),
        ("cpu/4", "ep=2,pp=2,microbatches=3"),
        ("cpu/4", "dp=2,ep=2,zero=3,recompute=1"),
        ("cpu/4", "ep=2,tp=2,microbatches=2"),
        ("cpu/4", "cp=2,ep=2"),
        ("cpu/2", "dp"),
    ],
)
@pytest.mark.quick_cases(3, 7, 14, 22, 35)
def test_training(family, devices, strategy):
    model, batches = mixture(family), [batch_for("", 6, length) for length in (8, 8, 11, 13)]
    plan = assert_trains_alike(model, batches, devices, strategy=strategy)
    whole = sw.plan(model, batches[-1], "cpu", train=True).devices[0].flops
    assert 0 < max(device.flops for device in plan.devices) < 0.75 * whole
    assert (plan.microbatches > 1) == ("microbatches" in strategy)
    if "ep" in strategy:
        assert_divided_by_expert(plan)


@pytest.mark.parametrize("strategy", ["ep=2,pp=2", "dp=2,ep=2,microbatches=2"])
@pytest.mark.quick_cases(1)
def test_the_balance_loss_is_that_of_the_whole_batch(strategy):
    model = mixture("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    assert_divided_by_expert(assert_trains_alike(model, [batch_for("", 6)] * 2, "cpu/4", strategy=strategy))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"favours_first": True},
        {"adding": "argsort"},
        {"adding": "scatter_add"},
        {"adding": "unknown"},
        {"counting": "unknown"},
    ],
    ids=str,
)
def test_a_mixture_written_by_hand(options):
    def loss(model, batch):
        return model(batch["input_ids"]).square().mean()

    model, strategy = Own(**options), "ep,microbatches=2"
    plan = assert_trains_alike(model, [batch_for("", 4)] * 2, "cpu/2", strategy=strategy, loss=loss)
    assert_divided_by_expert(plan)
    assert (plan.microbatches == 2) == ("unknown" not in options.values())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("rows", [1, 10])
@pytest.mark.quick_cases(0, 3)
def test_generation(family, rows):
    model, inputs, settings = (
        mixture(family),
        text(rows, 7, "left"),
        {"max_new_tokens": 6, "do_sample": False},
    )
    with sw.parallelize(model, "cpu/3", strategy="ep") as parallel:
        assert torch.equal(parallel.generate(**inputs, **settings), model.generate(**inputs, **settings))
        assert_divided_by_expert(parallel.plan)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_the_other_forms_in_transformers_are_divided_too(computations, implementation):
    model, inputs = mixture("gpt_oss"), text()
    model.set_experts_implementation(implementation)
    with sw.parallelize(model, "cpu/2", strategy="ep", inline=True) as parallel:
        assert_same(parallel(**inputs), eager(model, **inputs))
    assert sum(node.op is expert_matmul for node in computations[0].nodes) == 4


def with_adapters(family, **sizes):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(mixture(family, **sizes), config)


def assert_no_stack_is_made(nodes, least):
    """Only views have as many elements as all experts of a device."""
    made = [value for node in nodes if not node.is_view for value in node.results]
    assert any(node.op is expert_outer for node in nodes)
    assert not any(value.ndim == 3 and min(value.shape[1:]) >= least for value in made)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        ("cpu/3", "ep"),
        ("cpu/2", "dp,zero=3,microbatches=2"),
        ("cpu/4", "ep=2,tp=2"),
        ("cpu/2", "pp,recompute=1"),
        ("cpu/3", "tp"),
    ],
)
@pytest.mark.quick_cases(0, 3)
def test_adapters_of_experts_are_applied_to_the_rows(computations, family, devices, strategy):
    model, batches = with_adapters(family), [batch_for("", 6, length) for length in (8, 8, 11, 13)]
    plan = assert_trains_alike(model, batches, devices, strategy=strategy)
    whole = sw.plan(model, batches[-1], "cpu", train=True).devices[0].flops
    assert 0 < max(device.flops for device in plan.devices) < 0.75 * whole
    assert_no_stack_is_made(computations[0].nodes, 16)


def test_generation_with_adapters_of_experts():
    model, inputs = with_adapters("qwen3_moe").eval(), {**text(10, 7, "left"), "max_new_tokens": 5}
    with sw.parallelize(model, "cpu/2", strategy="ep") as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))


@pytest.mark.parametrize(
    ("merged", "is_taken_apart"),
    [
        (lambda up, a, b: up + torch.einsum("ire,ero->eio", a, b) * 0.5, True),
        (
            lambda up, a, b: up.add(torch.einsum("ire,ero->eoi", a, b).mT, alpha=3) + a.permute(2, 0, 1) @ b,
            True,
        ),
        (lambda up, a, b: up.mT.baddbmm(b.mT, a.permute(2, 1, 0), alpha=-2).mT, True),
        (lambda up, a, b: up + (a.permute(2, 0, 1) @ b * 2 + (b.mT @ a.permute(2, 1, 0)).mT) * 0.25, True),
        (lambda up, a, b: up.baddbmm(a.permute(2, 0, 1), b, beta=0.5), False),
        (lambda up, a, b: (up + a.permute(2, 0, 1) @ b) * 2, False),
        (lambda up, a, b: (up + a.permute(2, 0, 1) @ b).half().float(), False),
    ],
)
def test_other_ways_to_add_a_term_of_low_rank(computations, merged, is_taken_apart):
    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (
                torch.nn.Parameter(torch.randn(shape) / 4) for shape in ((16, 3, 5), (5, 3, 64))
            )

        def forward(self, up):
            return merged(up, self.a, self.b)

    model = Own().requires_grad_(False)
    torch.nn.utils.parametrize.register_parametrization(model, "up", Adapter())
    options = {"strategy": "ep", "loss": lambda model, batch: model(batch["input_ids"]).square().mean()}
    assert_trains_alike(
        model, [batch_for("", 4)], "cpu/2", tolerance=1e-3 if is_taken_apart else 5e-3, **options
    )
    narrow = [
        node for node in computations[0].nodes if node.op is expert_matmul and node.args[1].shape[1] == 3
    ]
    assert bool(narrow) == is_taken_apart


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cuda:0"])
def test_adapters_of_experts_on_a_gpu(devices):
    model, batches = with_adapters("mixtral", num_hidden_layers=1), [batch_for("", 6, 9)] * 3
    assert_trains_alike(model, batches, devices, inline=False, strategy="ep", compile=False)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.parametrize("count", [4, 1024])
def test_the_kernels_take_an_adapters_narrow_factors(count, rank):
    """Many rows take the kernel with TMA, and few the one without sorting."""
    torch.manual_seed(0)
    ids, rows = torch.randint(7, (count,)), torch.randn(count // 2, 128).bfloat16()
    first, second = (
        torch.randn(6, rank, 128).bfloat16(),
        torch.randn(256, rank, 6).bfloat16().permute(2, 1, 0),
    )

    def results(ids, rows, first, second):
        narrow = expert_matmul(rows, first.mT, ids, 6)
        wide = expert_matmul(narrow, second, ids, 6)
        outers = expert_outer(narrow, rows, ids, 6, 6), expert_outer(wide, narrow, ids, 6, 6)
        return narrow, wide, expert_matmul(wide, second.mT, ids, 6), *outers

    found = results(ids.cuda(), rows.cuda(), first.cuda(), second.cuda())
    for own, expected in zip(found, results(ids, rows.float(), first.float(), second.float()), strict=True):
        assert (own.cpu() - expected).norm() < 0.02 * expected.norm()


def test_a_large_batch_is_not_summed_in_chunks():
    model = mixture("mixtral").to("meta")
    ids = torch.ones(4096, 512, dtype=torch.int64)
    assert (
        sw.plan(model, {"input_ids": ids, "labels": ids}, "cpu/2", train=True, strategy="dp")
        .devices[0]
        .sent_bytes
        < 2**20
    )


def test_each_expert_finds_its_place_on_other_devices(tmp_path):
    model, batch = mixture("mixtral"), batch_for("", 4)
    with sw.Trainer(
        first := copy.deepcopy(model), sgd(first), "cpu/2", strategy="ep", inline=True
    ) as trainer:
        trainer.step(batch)
        trainer.save(tmp_path / "saved")
        trainer.step(batch)
    for devices in ("cpu/3", "cpu"):
        with sw.Trainer(
            later := copy.deepcopy(model), sgd(later), devices, strategy="ep", inline=True
        ) as trainer:
            trainer.load(tmp_path / "saved")
            trainer.step(batch)
        assert_same(later.state_dict(), first.state_dict())


def test_exact_numerics_give_the_bits_of_one_device():
    found = []
    for devices, strategy in (("cpu", "auto"), ("cpu/4", "dp=2,ep=2")):
        model = mixture("gpt_oss", num_hidden_layers=1)
        with sw.Trainer(
            model, sgd(model), devices, strategy=strategy, numerics="exact", inline=True
        ) as trainer:
            trainer.step(batch_for("", 4))
        found.append(model.state_dict())
    assert_divided_by_expert(trainer.plan)
    assert_same(*found, 0)


def channel_kinds():
    """For a worker."""
    return {type(item).__name__ for item in gc.get_objects() if type(item) in (Dispatch, PeerDispatch)}


def has_cuda_graph():
    """For a worker."""
    return any(item.recording for item in gc.get_objects() if type(item) is CudaGraphReplayer)


def as_if_on_other_hosts():
    """For a worker."""
    for transport in (item for item in gc.get_objects() if type(item) is Collectives):
        transport.neighbours = ()


def assert_tokens_are_routed(family, devices, strategy, channel, **sizes):
    """Narrow attention and long rows make the planner divide the rest of the model by batch."""
    model = mixture(family, num_hidden_layers=1, **sizes)
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer, options = (
        sgd(reference),
        {"strategy": strategy, "pin": {"*self_attn*": "replicated"}, "compile": False},
    )
    with sw.Trainer(model, sgd(model), devices, **options) as trainer:
        executor = trainer._controller.executor
        if channel == "Dispatch":
            executor._ask(
                [("apply", dumps((as_if_on_other_hosts, ())), Settings.current())] * executor.count, 120
            )
        was_recorded = False
        for rows, length in ((12, 200), (12, 200), (12, 200), (12, 190), (13, 180)):
            found, expected = (
                trainer.step(batch := batch_for("", rows, length)),
                eager_step(reference, optimizer, batch),
            )
            torch.testing.assert_close((float(found), float(found.grad_norm)), expected, rtol=1e-3, atol=0)
            was_recorded |= executor.apply(has_cuda_graph)
        kinds = executor.apply(channel_kinds)
        assert channel in kinds if channel else not kinds
        assert was_recorded or channel == "Dispatch"  # so the host never waited
    assert_same_weights(model.state_dict(), reference.state_dict(), start, 1e-2)


@pytest.mark.parametrize(
    ("family", "devices", "strategy"),
    [
        ("mixtral", "cpu/3", "ep"),
        ("gpt_oss", "cpu/4", "ep"),
        ("mixtral", "cpu/6", "dp=2,ep=3"),
        ("qwen2_moe", "cpu/4", "ep"),
    ],
)
@pytest.mark.quick_cases(0)
def test_tokens_travel_only_to_their_experts(monkeypatch, family, devices, strategy):
    monkeypatch.setattr(dispatch, "has_routed_transfers", lambda *_: True)
    monkeypatch.setattr(multiproc_executor, "HAS_SHARED_SEMAPHORES", False)  # so gloo takes the place of NCCL
    assert_tokens_are_routed(family, devices, strategy, "Dispatch")


@pytest.mark.gpu
@pytest.mark.parametrize("channel", ["PeerDispatch", "Dispatch", None])
def test_tokens_are_routed_between_gpus(monkeypatch, channel):
    """Without peer memory, one host's GPUs do the whole transfers."""
    monkeypatch.setenv(peer_memory.SHARED_GPUS, "1")
    monkeypatch.setenv("SHARDWISE_PEER_MEMORY", "1" if channel else "0")
    assert_tokens_are_routed("mixtral", "cuda:0,cuda:0,cuda:0", "ep", channel, hidden_size=256)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "devices", "strategy", "compile"),
    [
        ("qwen3_moe", "cuda:0", "auto", True),
        ("gpt_oss", "cuda:0/2", "ep", False),
        ("mixtral", "cuda:0,cuda:0,cuda:0", "ep", False),
        ("deepseek_v3", "cuda:0,cuda:0,cuda:0,cuda:0", "dp=2,ep=2", False),
    ],
)
def test_on_a_gpu(family, devices, strategy, compile):
    model, options = mixture(family), {"strategy": strategy, "compile": compile}
    inputs, settings = text(2, 7, "left"), {"max_new_tokens": 6, "do_sample": False}
    with sw.parallelize(model, devices, **options) as parallel:
        assert torch.equal(
            parallel.generate(**inputs, **settings).cpu(), model.generate(**inputs, **settings)
        )
    plan = assert_trains_alike(model, [batch_for("", 6, 9)] * 3, devices, inline=False, **options)
    if strategy != "auto":
        assert_divided_by_expert(plan)
