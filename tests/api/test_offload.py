"""What waits in host memory changes no result, and is chosen only where nothing else fits."""

import copy
import gc
from pathlib import Path

import pytest
import torch
import transformers as tf

import shardwise as sw
from models import build, text
from parity import assert_same, eager
from shardwise.base import torch_compat
from shardwise.kernels import fetch as fetching
from shardwise.kernels.fetch import arrived, fetch
from shardwise.runtime import staging
from shardwise.runtime.shard_ops import Named, ShardOp, ShardOps
from steps import assert_same_weights, assert_trains_alike, batch_for, eager_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
CARD = """version = 1
[[hosts]]
name = "desk"
[[hosts.devices]]
kind = "cuda"
count = {count}
memory = "{memory}GiB"
bandwidth = "1TB/s"
flops = {{ float32 = "50T", bfloat16 = "160T" }}
"""


def planned(tmp_path, memory, count=1, **options):
    """A model of 1.1B in float32."""
    (cluster := tmp_path / "desk.toml").write_text(CARD.format(memory=memory, count=count))
    config = tf.LlamaConfig(hidden_size=4096, intermediate_size=8192, num_hidden_layers=6, vocab_size=8192)
    with torch.device("meta"):
        model, ids = tf.LlamaForCausalLM(config), torch.ones(2, 128, dtype=torch.int64, device="cpu")
    return sw.plan(model, {"input_ids": ids, "labels": ids, "use_cache": False}, cluster, **options)


def test_only_what_does_not_fit_is_offloaded(tmp_path):
    roomy, tight, tighter = (planned(tmp_path, memory, train=True) for memory in (24, 16, 9))
    assert not roomy.offload and "offload" not in str(roomy)
    assert 0 < tight.offload.state < 1 and not tight.offload.weights
    assert tighter.offload.state == 1 and tighter.offload.weights
    assert "of any optimizer state, 0% of the weights" in str(tight)
    for plan, memory in ((tight, 16), (tighter, 9)):
        (device,), (whole,) = plan.devices, roomy.devices
        assert device.peak_bytes <= memory * 2**30
        assert (
            device.offloaded_bytes + device.state_bytes + device.parameter_bytes
            == whole.state_bytes + whole.parameter_bytes
        )
        assert plan.predicted_seconds > plan.offload_seconds > 0
    tighter.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == tighter
    assert not planned(tmp_path, 16, 2, train=True).offload


def test_weights_are_offloaded_for_inference_unless_that_is_forbidden(tmp_path):
    plan = planned(tmp_path, 3)
    assert 0 < plan.offload.weights < 1 and plan.devices[0].peak_bytes <= 3 * 2**30
    assert plan.predicted_seconds < plan.offload_seconds + planned(tmp_path, 24).predicted_seconds
    with pytest.raises(sw.Error, match="too little"):
        planned(tmp_path, 3, offload=False)
    with pytest.raises(sw.Error, match="too little"):
        planned(tmp_path, 2, train=True)  # the gradients alone are too large
    with pytest.raises(sw.Error, match="offload='disk' is unknown"):
        planned(tmp_path, 3, offload="disk")


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [
        ("qwen2", "cpu/2", "pp,microbatches=2"),
        ("llama", "cpu/4", "dp=2,tp=2,zero=1"),
        ("gpt2", "cpu/3", "dp,zero=3,recompute=1"),
        ("mixtral", "cpu/2", "ep"),
    ],
)
def test_only_fetches_read_an_offloaded_weight(computations, name, devices, strategy):
    model, batches = build(name), [batch_for(name, 6, length) for length in (7, 7, 9)]
    assert_trains_alike(model, batches, devices, strategy=strategy, offload="weights")
    for computation in (own for own in computations if own.offloaded and own.nodes):
        on_host = {
            computation.state_inputs[key] for key in computation.offloaded & computation.state_inputs.keys()
        }
        assert {node.op for node in computation.nodes if on_host.intersection(node.operands)} == {fetch}
        assert on_host.isdisjoint(transfer.source for transfer in computation.transfers.values())
    ops = [node.op for node in computations[0].nodes if node.op in (fetch, arrived)]
    assert (
        ops[:2] == [fetch, fetch]
        and ops.count(fetch) == ops.count(arrived) > len(computations[0].offloaded) / 2
    )


def test_version_4_of_plans_still_opens():
    model, plan = build("llama"), sw.Plan.load(FIXTURES / "plan-v4.json")
    with sw.parallelize(model, "cpu/2", plan=plan, inline=True) as parallel:
        assert_same(parallel(**text()), eager(model, **text()))
    assert parallel.plan.offload == plan.offload == (1, 1)
    assert parallel.plan.devices[0].offloaded_bytes == plan.devices[0].offloaded_bytes > 0


def test_state_that_an_op_takes_as_its_out_goes_back_to_the_host():
    step = ShardOp(torch.ops.aten.add.out, (Named("gradient"), Named("other")), {"out": Named("momentum")})
    assert ShardOps({}, [step]).written == {"gradient", "momentum"}


def wide_llama():
    """Its weights take 64 MiB."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 8}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, vocab_size=1000, eos_token_id=None))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ("cuda:0", {"offload": "optimizer"}),
        ("cuda:0", {"offload": "weights", "compile": True}),
        ("cuda:0", {"memory": "160MiB"}),
        ("cuda:0/2", {"offload": "weights", "strategy": "pp,microbatches=2"}),
        ("cuda:0,cuda:0", {"offload": "weights", "strategy": "dp,zero=1"}),
    ],
    ids=str,
)
def test_training_on_a_gpu(devices, options):
    batches = [batch_for("", 4, length) for length in (8, 8, 8, 8, 11)]
    assert assert_trains_alike(wide_llama(), batches, devices, inline=False, clip_norm=1.0, **options).offload


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"offload": "optimizer"},
        {"offload": "weights"},
        {"offload": "optimizer", "strategy": "auto,microbatches=2"},
    ],
    ids=str,
)
def test_the_next_pass_starts_while_the_step_copies_and_waits_for_each_weight(monkeypatch, options):
    """Each chunk's step is delayed on the GPU, so a pass that did not wait would read old weights."""
    left, run_ops, wait_for = [], staging.run_shard_ops, staging.Staging.wait_for

    def noted(self, tensors):
        wait_for(self, tensors)
        left.append(len(self._under_way))

    monkeypatch.setattr(fetching, "CHUNK_ELEMENTS", 100_000)
    monkeypatch.setattr(
        staging, "run_shard_ops", lambda *given: torch.cuda._sleep(5_000_000) or run_ops(*given)
    )
    monkeypatch.setattr(staging.Staging, "wait_for", noted)
    batches = [batch_for("", 4, length) for length in (8, 8, 8, 8, 8, 11)]
    assert_trains_alike(wide_llama(), batches, "cuda:0", inline=False, clip_norm=1.0, **options)
    assert len(set(left)) > 6 * 2


@pytest.mark.gpu
def test_master_weights_wait_on_the_host_and_are_saved_from_there(tmp_path):
    def allocated():
        gc.collect()
        torch_compat.clear_cublas_workspaces()  # each stream has one, which any CUDA graph's recording frees
        return torch.cuda.memory_allocated()

    def trained(steps, resumes=False, **options):
        model, before = wide_llama().bfloat16(), allocated()
        with sw.Trainer(
            model, torch.optim.AdamW(model.parameters(), 1e-3), "cuda:0", master_weights=True, **options
        ) as trainer:
            if resumes:
                trainer.load(tmp_path / "saved")
            for _ in range(steps):
                float(trainer.step(batch_for("", 4)))
            trainer.save(tmp_path / ("other" if resumes or steps > 2 else "saved"))
            held = allocated() - before
        return model.state_dict(), held

    (expected, whole), _ = trained(4, offload=False), trained(2, offload="optimizer")
    found, held = trained(2, resumes=True, offload="optimizer")
    assert_same(found, expected, 1e-2)
    assert held < whole - 150 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adafactor, torch.optim.AdamW])
def test_a_loop_of_ones_own_offloads_more_when_a_batch_needs_it(kind):
    reference, batches = wide_llama(), [batch_for("", 1, length) for length in (8, 8, 8, 400, 8)]
    start, offloads = copy.deepcopy(reference.state_dict()), []
    model = sw.distribute(copy.deepcopy(reference), "cuda:0", memory="200MiB", strategy="auto,recompute=0")
    optimizers = [
        kind(own.parameters(), 1e-4, eps=(None, 1e-3) if kind is torch.optim.Adafactor else 1e-3)
        for own in (model, reference)
    ]
    for batch in batches:
        found = eager_step(model, optimizers[0], batch)
        torch.testing.assert_close(found, eager_step(reference, optimizers[1], batch), rtol=1e-3, atol=0)
        offloads.append(sw.controller(model).plan.offload)
    sw.controller(model).close()
    assert_same_weights(model.state_dict(), reference.state_dict(), start, 2e-2)
    assert offloads[-1] > offloads[0] > (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"memory": "48MiB"}, {"offload": "weights", "quantize": "int4"}], ids=str
)
def test_generation_on_a_gpu(tmp_path, options):
    wide_llama().save_pretrained(tmp_path)
    inputs, found = text(2, 7, "left"), []
    for own in (options, {"quantize": options.get("quantize")}):
        with sw.from_pretrained(tmp_path, "cuda:0", **own) as parallel:
            completions = parallel.generate_batch([[5, 6, 7], [8] * 30], max_new_tokens=9)
            found.append(
                [parallel.generate(**inputs, max_new_tokens=9).tolist(), [one.tokens for one in completions]]
            )
            assert bool(parallel.plan.offload) == (own is options)
    assert found[0] == found[1]
