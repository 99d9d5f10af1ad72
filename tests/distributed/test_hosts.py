"""Ranks on several hosts: one plan, one result, and an error wherever they disagree."""

import copy
import json
import math
import os
import statistics
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers as tf
from torch import nn

import shardwise as sw
from completions import assert_completes_alike, prompts_of
from hosts import ON_HOSTS, command, on_ranks
from models import VOCABULARY, build, inputs_for, text
from namespaces import Network, sent_bytes
from parity import Apply, assert_divided, assert_same, eager
from shardwise.cluster.parse import parse_cluster
from shardwise.serve import padded
from steps import assert_step_divided, assert_trains_alike, batch_for, eager_step, sgd, trainable

pytestmark = ON_HOSTS


@pytest.fixture(scope="module")
def network():
    with Network(3) as made:
        yield made


def alike(results):
    assert results[1:] == results[:-1]
    return results[0]


def infer(rank, strategy, devices="auto"):
    model, inputs, prompt = build("llama"), inputs_for("llama"), text(3, 6, "left")
    torch.manual_seed(rank)
    with sw.parallelize(model, devices, strategy=strategy) as parallel:
        assert_same(found := parallel(**inputs), eager(model, **inputs))
        plan = parallel.plan
        if len({each.kind for each in plan.device_assignment}) == 1:
            assert_divided(plan, model, **inputs)
        assert sum(each.flops > 0 for each in plan.devices) > 1
        futures = [parallel.submit(**inputs) for _ in range(2)]
        assert all(torch.equal(each.result().logits, found.logits) for each in futures)
        greedy = {"max_new_tokens": 36, "do_sample": False}
        assert torch.equal(parallel.generate(**prompt, **greedy), model.generate(**prompt, **greedy))
        sampled = parallel.generate(**prompt, max_new_tokens=5, do_sample=True)
    return [each.name for each in plan.devices], plan.to_dict(), found.logits.tolist(), sampled.tolist()


@pytest.mark.parametrize(("layout", "strategy"), [((2, 1), "tp"), ((1, 1), "pp")])
@pytest.mark.quick_cases(0)
def test_inference_and_generation(network, layout, strategy):
    names, *_ = alike(on_ranks(network, layout, infer, strategy))
    assert (
        names
        == {(2, 1): ["host0/cpu/0", "host0/cpu/1", "host1/cpu"], (1, 1): ["host0/cpu", "host1/cpu"]}[layout]
    )


def grow(rank, strategy, devices="auto", **options):
    """The cache of `generate` doubles twice."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padded, "SMALLEST_CACHE", 8)
        patch.setattr(padded, "FIRST_ROOM", 4)
        model = build("llama")
        settings = {
            **text(3, 6, "left"),
            "max_new_tokens": 50,
            "eos_token_id": VOCABULARY,
            "repetition_penalty": 3.0,
        }
        settings["attention_mask"].fill_(1)
        with sw.parallelize(model, devices, strategy=strategy, **options) as parallel:
            assert torch.equal(parallel.generate(**settings), model.generate(**settings))


@pytest.mark.quick_cases()
def test_a_cache_grows_on_several_hosts(network):
    on_ranks(network, (1, 1), grow, "pp")


def complete(rank, strategy):
    model, prompts = build("llama"), prompts_of(3, 40, 9, 21, 1)
    with sw.parallelize(model, strategy=strategy) as parallel:
        found = assert_completes_alike(parallel, model, prompts, [9, 2, 14, 5, 7], repetition_penalty=3.0)
        assert parallel._controller.store.paged and all(device.flops for device in parallel.plan.devices)
    return [completion.tokens for completion in found]


@pytest.mark.parametrize(("layout", "strategy"), [((2, 1), "tp"), ((1, 1), "pp"), ((1, 1), "dp")])
@pytest.mark.quick_cases()
def test_the_paged_engine_on_several_hosts(network, layout, strategy):
    alike(on_ranks(network, layout, complete, strategy))


def train(rank, strategy, devices="auto"):
    model, batches = trainable("llama"), [batch_for("llama", 8), batch_for("llama", 5)]
    plan = assert_trains_alike(model, batches, devices, strategy=strategy, inline=False, clip_norm=0.5)
    assert_step_divided(plan, model, batches[-1])
    return len(plan.devices), [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize(
    ("layout", "devices", "strategy", "count"),
    [((2, 2), "auto", "dp=2,pp=2", 4), ((1, 1), "cpu/2", "cp", 4), ((2,), "cpu", "zero=3", 2)],
)
@pytest.mark.quick_cases(0)
def test_training(network, layout, devices, strategy, count):
    assert alike(on_ranks(network, layout, train, strategy, devices))[0] == count


def per_rank(rank, folder):
    rows = (slice(0, 3), slice(3, 3), slice(3, 7))[rank]
    model, whole = trainable("llama"), batch_for("llama", 7)
    own, reference = {name: each[rows] for name, each in whole.items()}, copy.deepcopy(model)
    optimizer = sgd(reference)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with sw.Trainer(model, sgd(model), strategy="zero=1", batches="per_rank") as trainer:
        with trainer.trace(Path(folder, "trace.json")):
            assert float(trainer.step(own)) == pytest.approx(eager_step(reference, optimizer, whole)[0], 1e-5)
        trainer.save(Path(folder, "saved"), extra={"rank": torch.tensor(rank)})
        trainer.sync()
        if rank == 0:  # this changes the config, and so one rank's capture
            model.save_pretrained(Path(folder, "by hand"))
        trainer.step(own)
        assert trainer.load(Path(folder, "saved")) == {"rank": 0}
        assert float(trainer.step(own)) == pytest.approx(eager_step(reference, optimizer, whole)[0], 1e-5)
        assert_same(trainer(own["input_ids"]).logits, eager(reference, whole["input_ids"]).logits, 1e-4)
        with pytest.raises(sw.Error, match=r"rank 2 disagree on tensor 0.*pad them"):
            trainer.step({name: each[:, : 7 - (rank == 2)] for name, each in own.items()})
        trainer.export(Path(folder, "model"))
    exported = tf.AutoModelForCausalLM.from_pretrained(Path(folder, "model"))
    assert_same(exported.state_dict(), model.state_dict(), 0)


def test_batches_per_rank_with_checkpoints_and_export(network, tmp_path):
    on_ranks(network, (2, 1), per_rank, tmp_path)
    assert "host1/cpu" in (tmp_path / "trace.json").read_text()
    model = trainable("llama")
    with sw.Trainer(model, sgd(model), "cpu", inline=True) as trainer:
        trainer.load(tmp_path / "saved")
    assert trainer.steps == 1


def linear(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.0))


def squares(model, batch):
    return model(batch).square().mean()


def disagree(rank, folder):
    x = torch.arange(24.0).view(6, 4)

    def refused(pattern):
        return pytest.raises(sw.Error, match=pattern)

    with refused("option `strategy`.*'tp' against 'dp'"):
        sw.parallelize(linear(), strategy=("tp", "dp")[rank])
    with refused("rank 1: .*nonsense"):
        sw.parallelize(linear(), numerics=("fast", "nonsense")[rank])
    with refused(r"the model's 0.weight.*\[4, 4\] against.*\[5, 4\]"):
        sw.parallelize(linear(width=4 + rank))
    with (
        refused("version 0.1.0 of Shardwise, and rank 1 has version 9"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(sw, "__version__", (sw.__version__, "9")[rank])
        sw.parallelize(linear())
    with refused("values of 0.weight.*one seed"), sw.parallelize(linear(rank), strategy="dp") as parallel:
        parallel(x)
    with refused("what the model computes"), sw.parallelize(Apply(lambda x: x * (2 + rank))) as parallel:
        parallel(x)
    with (
        refused("constant 0"),
        sw.parallelize(Apply(lambda x: x + torch.tensor([1.0, 2, 3, rank]))) as parallel,
    ):
        parallel(x)

    for values in ([2e6, 3e6][rank], 1.0), (1e6, [0.5, 0.9][rank]):
        scaled = Apply(lambda x, held: x * held.scale[0] + held.scale[1], held=nn.Module())
        scaled.parts["held"].register_buffer("scale", torch.tensor(values))
        with refused("values of parts.held.scale"), sw.parallelize(scaled, timeout=math.inf) as parallel:
            parallel(x)
    with sw.parallelize(Apply(lambda x: x.mul_(2)), batches="per_rank") as parallel:
        with refused("changes its arguments"):
            parallel(x.clone())
        with refused("rank 0: cannot write the trace"), parallel.trace("/proc/nothing/trace.json"):
            pass

    model, reference = linear(), linear()
    with sw.Trainer(model, optimizer := sgd(model), loss=squares, strategy="dp") as trainer:
        with refused("the batch; pass the same"):
            float(trainer.step(x + rank))
        with refused("shapes of the batch"):
            trainer.step(x[rank:])
        with refused("rank 0 calls `step`, and rank 1 calls `evaluate`"):
            (trainer.step, trainer.evaluate)[rank](x)
        optimizer.param_groups[0]["lr"] *= 1 + rank
        with refused("`lr` of group 0"):
            trainer.step(x)
        optimizer.param_groups[0]["lr"] /= 1 + rank
        with refused("the batch"):  # also where no rank reads the result
            trainer.step(x + rank)
        assert float(trainer.step(x)) == pytest.approx(eager_step(reference, sgd(reference), x, squares)[0])
        with refused("rank 0: cannot write"):
            trainer.save("/proc/nothing")
        trainer.save(Path(folder, "saved"))
        with refused("rank 1: there is no checkpoint.json"):
            trainer.load(Path(folder, ("saved", "other")[rank]))
        assert trainer.steps == 1

    model = linear()
    with refused("`step`.*`close`"), sw.Trainer(model, sgd(model), loss=squares) as trainer:
        for _ in range(2 - rank):
            trainer.step(x)
    assert_same(model.state_dict(), reference.state_dict())  # the trained weights came back all the same

    with sw.parallelize(linear()) as parallel, refused("rank 1 has ended"):
        parallel(x)
        if rank:
            raise sw.Error("rank 1 has ended")
        parallel(x)


def test_ranks_that_disagree_get_an_error_and_can_go_on(network, tmp_path):
    on_ranks(network, (1, 1), disagree, tmp_path)


WARM_START = """
import torch, shardwise as sw
torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4))), torch.randn(6, 4)
optimizer = torch.optim.AdamW(model.parameters())
model(x).sum().backward()
optimizer.step()
expected = model(x).square().mean().item()
trainer = sw.Trainer(model, optimizer, loss=lambda model, x: model(x).square().mean(), batches="per_rank")
assert abs(float(trainer.step(x.chunk(2)[torch.distributed.get_rank()])) - expected) < 1e-6
"""


def test_a_plain_script_with_a_process_group_and_other_hash_seeds(network):
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": network.addresses[0],
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    shared |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        network.start(
            host,
            [sys.executable, "-c", WARM_START],
            env=os.environ | shared | dict.fromkeys(("RANK", "GROUP_RANK", "PYTHONHASHSEED"), str(host)),
        )
        for host in range(2)
    ]
    assert [each.wait(240) for each in ranks] == [0, 0]


def failing_op(rank):
    model = Apply(lambda x, at, mix: mix(x).gather(1, at), mix=linear())
    x, good = torch.ones(4, 4), torch.zeros(4, 2, dtype=torch.int64)
    bad = good.index_fill(0, torch.tensor([3]), 99)
    with sw.parallelize(model, strategy="dp") as parallel:
        with pytest.raises(sw.Error, match=r"rank 1: .*gather.*host1/cpu"):
            parallel(x, bad)
        assert_same(parallel(x, good), eager(model, x, good))
    with sw.Trainer(model, sgd(model), loss=lambda model, at: model(x, at).sum(), strategy="dp") as trainer:
        before = trainer.state_dict()
        with pytest.raises(sw.Error, match=r"rank 1: .*host1/cpu"):
            float(trainer.step(bad))
        assert_same(trainer.state_dict(), before, 0)
        assert float(trainer.step(good)) and trainer.steps == 1


def test_an_op_that_fails_on_one_host_fails_on_all_and_loses_nothing(network):
    on_ranks(network, (1, 1), failing_op)


def count_bytes(rank, options):
    """The bytes on this host's interface, and in its devices' plans, for a step and for a call."""

    torch.manual_seed(0)
    model, x, found = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), torch.randn(1024, 512), []
    with sw.Trainer(model, sgd(model), loss=squares, **options) as trainer:
        for call in (lambda: float(trainer.step(x)), lambda: trainer(x)):
            call()
            # On a busy machine TCP sends some segments twice, so the median of several pairs counts.
            counts = [sent_bytes(), *((call(), call(), sent_bytes())[-1] for _ in range(5))]
            found.append(statistics.median(after - before for before, after in pairwise(counts)) / 2)
    return *found, trainer.plan.devices[rank].sent_bytes


def test_the_bytes_on_the_wire_are_the_planned_ones_and_cross_once(network):
    size, half = 4 * 513 * 512 * 4, 512 * 512 * 4
    for step, call, planned in on_ranks(network, (1, 1), count_bytes, {"strategy": "dp"}):
        assert (step, call) == pytest.approx((planned, half), 0.05) and planned == pytest.approx(size, 0.01)
    for step, call, _ in on_ranks(
        network, (2, 2), count_bytes, {"strategy": "dp", "transfer_dtype": "bfloat16"}
    ):
        assert (step, call) == pytest.approx((size / 2, half), 0.1)


def read_own(rank, folder):
    from shardwise.runtime.tensor_file import Block

    def noting(block, stream):
        with open(Path(folder, f"read by {rank}"), "a") as file:
            print(block.out.nbytes, file=file)
        plain(block, stream)

    plain, Block.read = Block.read, noting
    with sw.from_pretrained(Path(folder, "model"), strategy="tp") as parallel:
        parallel(torch.ones(1, 4, dtype=torch.int64))
    return sum(map(int, Path(folder, f"read by {rank}").read_text().split()))


def test_each_host_reads_only_its_own_weights(network, tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path / "model")
    size = sum(each.nbytes for each in model.parameters())
    assert all(0.3 < each / size < 0.7 for each in on_ranks(network, (1, 1), read_own, tmp_path))


def with_own_copies(rank, folder):
    ids = torch.ones(2, 4, dtype=torch.int64)
    os.chdir(Path(folder, str(rank)))
    with sw.from_pretrained("same", strategy="dp") as parallel:
        total = parallel(ids).logits.sum().item()
    with (
        pytest.raises(sw.Error, match=r"disagree on the values of .*embed_tokens"),
        sw.from_pretrained("changed", strategy="dp") as parallel,
    ):
        parallel(ids)
    return total


def test_the_hosts_copies_of_a_checkpoint_are_compared_in_full(network, tmp_path):
    for rank in range(3):
        (model := build("llama")).save_pretrained(tmp_path / str(rank) / "same")
        model.model.embed_tokens.weight.data[-1, 0] += rank == 2
        model.save_pretrained(tmp_path / str(rank) / "changed")
    assert len(set(on_ranks(network, (2, 1), with_own_copies, tmp_path))) == 1


def commands(rank, folder, out):
    cluster = os.path.join(out, "cluster.toml")
    Path(cluster).write_text(
        '[[hosts]]\nname = "node"\ncount = 2\nnetwork = { bandwidth = "1Gbit/s", latency = "1ms" }\n'
        'devices = [{ kind = "cpu" }]'
    ) if rank == 0 else None
    receipt = os.path.join(out, "receipt.json")
    return [
        command(rank, "plan", folder, "--json"),
        command(
            rank,
            "generate",
            folder,
            "--prompt",
            "w7",
            "--max-new-tokens",
            4,
            "--top-k",
            9,
            "--receipt",
            receipt,
        ),
        command(rank, "check", folder, "--strategy", "tp", "--devices", cluster),
        command(rank, "check", folder, "--strategy", "tp=3"),
    ]


def test_the_commands_print_on_one_rank(network, folder, tmp_path, run):
    first, other = on_ranks(network, (1, 1), commands, folder, str(tmp_path))
    assert [each[0] for each in first] == [each[0] for each in other] == [0, 0, 0, 1]
    assert [each[1:] for each in other[:3]] == [("", "")] * 3
    assert len(json.loads(first[0][1])["devices"]) == 2 and first[1][1].startswith("w")
    assert "OK" in first[2][1] and "node1/cpu" in first[2][2]
    assert first[3][2] == other[3][2] and first[3][2].count("\n") == 1
    assert run("verify", str(tmp_path / "receipt.json"), "--devices", "cpu")[0] == 0


@pytest.mark.quick_cases()
def test_the_profile_command_describes_all_hosts(tmp_path):
    with Network(2, "200mbit") as slow:
        path = tmp_path / "measured.toml"
        assert [each[0] for each in on_ranks(slow, (1, 1), command, "profile", "--quick", "--out", path)] == [
            0,
            0,
        ]
    cluster = parse_cluster(path, must_exist=False)
    assert [each.name for each in cluster.devices] == ["host0/cpu", "host1/cpu"]
    assert all(each.speed.curves for each in cluster.devices) and cluster.hosts[1].network.bandwidth < 1e8


def measured_link(rank):
    return sw.plan(nn.Tanh(), (torch.ones(4),)).forecast.cluster.hosts[rank].network


def test_the_network_is_measured(profiled):
    with Network(2, "200mbit") as slow:
        assert alike(on_ranks(slow, (1, 1), measured_link)).bandwidth < 1e8  # the nominal one has 1e9
