"""`shardwise plan` compares machines that it knows by name."""

import json
import re

import pytest
import torch
import transformers as tf

import shardwise as sw
from mixtures import mixture
from models import build, text
from shardwise.cluster.parse import parse_cluster
from shardwise.cluster.presets import CARDS, machines_in

GIB, KEY_BYTES = 2**30, 2 * 2 * 8 * 128 * 2  # of a token: layers, key and value, heads, width, bytes


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Two layers with 1.4 GiB of weights."""
    folder = tmp_path_factory.mktemp("config")
    sizes = {
        "num_hidden_layers": 2,
        "num_key_value_heads": 8,
        "vocab_size": 50000,
        "max_position_embeddings": 8192,
    }
    tf.LlamaConfig(**sizes, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("given", "machines"),
    [
        ("h100:3,4,8", ["h100:3", "h100:4", "h100:8"]),
        ("RTX 4090", ["rtx4090:1"]),
        ("rtx-5090:2", ["rtx5090:2"]),
        ("3090:2", ["rtx3090:2"]),
        ("A100-40GB:4", ["a100-40gb:4"]),
        ("a100:4", ["a100-80gb:4"]),
        ("L40S:8", ["l40s:8"]),
        ("NVIDIA GeForce RTX 4090:2,", ["rtx4090:2"]),
        ("A100 SXM 40GB:2", ["a100-40gb:2"]),
        ("a10g", []),
        ("A10G:4", []),
        ("cuda:0,1", []),
    ],
)
def test_cards_are_known_as_people_write_them(given, machines):
    assert machines_in(given) == machines


def test_each_card_makes_hosts_of_eight():
    for name in CARDS:
        cluster = parse_cluster(f"{name}:12", must_exist=False)
        assert [device.host for device in cluster.devices] == [0] * 8 + [1] * 4
        assert cluster.link((7, 8)).bandwidth < cluster.link((0, 1)).bandwidth


@pytest.mark.parametrize(
    ("devices", "message"),
    [("h100:2,4", "several machines"), ("h100:0", "between 1"), ("h300", "l40s, rtx3090")],
)
def test_a_wrong_machine_is_named(devices, message):
    with pytest.raises(sw.Error, match=message):
        sw.plan(build("llama"), text(), devices)
    with pytest.raises(sw.Error, match="a machine to plan for"):
        sw.parallelize(build("llama"), "h100:2")


def test_a_plan_says_what_it_is_for_and_what_it_rests_on(config, tmp_path):
    ids = torch.zeros(4, 1024, dtype=torch.int64)
    plan = sw.plan(config, {"input_ids": ids}, "h100:2", quantize="int4")
    plan.save(tmp_path / "plan.json")
    plan.save_html(tmp_path / "plan.html")
    for told in (str(sw.Plan.load(tmp_path / "plan.json")), (tmp_path / "plan.html").read_text()):
        assert f"{config} on 4 x 1,024 tokens, with weights in " in told
        assert "predictions from the data sheet of the H100" in told


def test_serving_is_compared(run, config):
    flags = ["--generate", "--batch", "200", "--length", "8192", "--json", "--strategy", "tp"]
    machines = ["--devices", "h100:1,2", "--price", "3", "--devices", "t4", "--price", "0.5"]
    status, printed, _ = run("plan", config, *machines, *flags)
    one, two, small = json.loads(printed)
    assert status == 0 and [row["fits"] for row in (one, two, small)] == ["yes"] * 3
    assert one["cache_bytes"] == 2 * two["cache_bytes"] == 200 * 8192 * KEY_BYTES
    assert 0.5 < one["most_requests"] * 8192 * KEY_BYTES / (80 * GIB) < 0.8
    assert small["running_requests"] == small["most_requests"] < 200
    assert small["peak_bytes"] < small["limit_bytes"] < 14 * GIB
    assert 0.7 < one["tokens_per_second"] * 8192 * KEY_BYTES / 3.35e12 < 0.85  # reading the keys bounds it
    assert two["tokens_per_second"] > 1.5 * one["tokens_per_second"]
    assert 0 < one["first_token_seconds"] < small["first_token_seconds"]
    assert two["cost_of_a_million_tokens"] == pytest.approx(2 * 3 / 3600 / two["tokens_per_second"] * 1e6)


@pytest.mark.quick_cases()
def test_replicas_are_suggested_where_they_make_more_tokens(run, config):
    flags = ["plan", config, "--devices", "h100:1,4", "--generate", "--length", "128", "--price", "2"]
    (advice,) = re.findall(
        r"--devices (.*) would make ([\d,]+) tokens/s, for", run(*flags, "--batch", "1024")[1]
    )
    named = json.loads(run(*flags, "--batch", "1024", "--strategy", "dp", "--json")[1])[1]
    assert advice == ("h100:4 --strategy dp=4", f"{named['tokens_per_second']:,.0f}")
    assert "would make" not in run(*flags, "--batch", "1")[1]


@pytest.mark.parametrize(
    ("family", "strategy"), [("deepseek_v3", "pp"), ("gpt_oss", "ep"), ("mixtral", "dp"), ("mamba", "auto")]
)
@pytest.mark.quick_cases(0)
def test_each_kind_of_cache_is_counted(run, tmp_path, family, strategy):
    mamba = tf.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    (tf.MambaForCausalLM(mamba) if family == "mamba" else mixture(family)).save_pretrained(tmp_path)
    flags = ["--generate", "--length", "64", "--strategy", strategy, "--json"]
    (row,) = json.loads(run("plan", str(tmp_path), "--devices", "l4:2", *flags)[1])
    assert row["running_requests"] == 64 < row["most_requests"] and row["cache_bytes"] > 0


@pytest.mark.quick_cases()
def test_a_long_prompt_is_taken_in_chunks(run, tmp_path):
    """The model's own attention would need 256 GiB for the whole prompt."""
    config = tf.GptOssConfig(num_hidden_layers=2, num_local_experts=4, architectures=["GptOssForCausalLM"])
    config.save_pretrained(tmp_path)
    flags = ["--devices", "h100", "--generate", "--length", "32768", "--dtype", "bfloat16", "--json"]
    (row,) = json.loads(run("plan", str(tmp_path), *flags)[1])
    attention_flops = 2 * 64 * 64 * 32768**2
    assert row["fits"] == "yes" and attention_flops / 989e12 < row["first_token_seconds"] < 0.15


@pytest.mark.quick_cases()
def test_a_model_that_is_not_paged_gets_no_prediction(run, tmp_path):
    rope = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = tf.Phi3Config(num_hidden_layers=1, max_position_embeddings=8192, rope_parameters=rope)
    config.save_pretrained(tmp_path)
    status, _, errors = run("plan", str(tmp_path), "--devices", "h100", "--generate")
    assert status == 1 and "cannot predict" in errors


@pytest.mark.quick_cases()
def test_requests_are_not_counted_for_unknown_memory(run, config):
    (row,) = json.loads(run("plan", config, "--devices", "cpu", "--generate", "--json")[1])
    assert (row["fits"], row["most_requests"]) == ("unknown", None)


@pytest.mark.quick_cases()
def test_where_nothing_fits_it_says_what_would(run, config):
    flags = [
        "--devices",
        "h100",
        "--train",
        "--memory",
        "10GiB",
        "--offload",
        "none",
        "--batch",
        "2",
        "--length",
        "128",
    ]
    printed = run("plan", config, *flags)[1]
    assert re.search(r"h100:1 +no", printed)
    for remedy in (r"h100:\d+", "h100:1 --lora 16", "h100:1 --offload weights"):
        assert re.search(f"--devices {remedy} would fit", printed)
    assert "--quantize" not in printed
    assert f"a training step of {config} on a batch of 2 x 128, with weights in bfloat16" in printed


@pytest.mark.quick_cases()
def test_a_cache_that_does_not_fit_is_shown_and_a_remedy_that_the_flags_rule_out_is_skipped(run, config):
    flags = ["plan", config, "--devices", "l4:2", "--generate", "--length", "8192", "--strategy", "tp=2"]
    flags += ["--memory", "750MiB"]
    (row,) = json.loads(run(*flags, "--json")[1])
    assert row["fits"] == "no" and row["weight_bytes"] < row["limit_bytes"] < row["peak_bytes"]
    status, printed, _ = run(*flags)
    assert status == 0 and "l4:4" not in printed
    assert re.search(r"l4:2 --quantize fp8 would fit, .* with \d+ running", printed)


def test_offload_takes_each_cards_own_link(config):
    ids, options = torch.zeros(1, 8, dtype=torch.int64), {"dtype": "float16", "offload": "weights"}
    old, new = (sw.plan(config, ids, card, **options).offload_seconds for card in ("t4", "h100"))
    assert old == pytest.approx(4 * new)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--price", "1", "--price", "2"], "once for each"),
        (["--devices", "l4:1,2", "--out", "plan.json"], "one machine"),
        (["--generate", "--train"], "neither"),
        (["--lora-targets", "q_proj"], "add --train"),
        (["--devices", "t4", "--dtype", "bfloat16"], "float16"),
        (["--devices", "t4", "--dtype", "bfloat16", "--train"], "emulates"),
        (["--devices", "t4", "--dtype", "bfloat16", "--generate"], "emulates"),
        (["--devices", "t4", "--autocast", "bfloat16"], "emulates"),
        (["--generate", "--length", "9000"], "context holds 8192"),
        (["--train", "--length", "9000"], "context holds 8192"),
        (["--generate", "--numerics", "exact"], "no paged attention"),
    ],
)
def test_flags_that_do_not_go_together_are_named(run, config, flags, message):
    status, _, errors = run("plan", config, *flags)
    assert status == 1 and message in errors
