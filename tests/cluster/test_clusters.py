"""Cluster files and their units, and models that are built from a config alone."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

import shardwise as sw
from models import build, text
from parity import assert_same, eager
from shardwise.cluster import units
from shardwise.cluster.cluster_file import read_cluster, write_cluster
from shardwise.cluster.parse import capped, parse_cluster
from shardwise.cluster.speed import GPU, Link, Speed
from shardwise.hf import files
from shardwise.hf.model import open_config, open_pretrained

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "clusters"
FIXTURE = ROOT / "tests" / "fixtures" / "cluster-v1.toml"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cluster.toml"


def one_host(path, *devices):
    path.write_text("[[hosts]]\n" + "".join(f"[[hosts.devices]]\n{each}\n" for each in devices))
    return path


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda place: f"Card {place.index}")
    sizes = {"total_memory": 2**33, "multi_processor_count": 66}
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda place: SimpleNamespace(**sizes, uuid=place.index, name=f"Card {place.index}"),
    )


@pytest.mark.parametrize(
    ("parse", "texts", "expected"),
    [
        (units.parse_size, ["2GiB", " 2 gib ", "2Gi", "2048MiB", 2**31, "2147483648b"], 2**31),
        (units.parse_size, ["1.5GB", "1.5g", "1.5Gb", "1500MB", 1.5e9, "1.5e9"], 1_500_000_000),
        (units.parse_rate, ["50GB/s", "50 GBps", "0.05TB/s", "50 GByte/s", 5e10], 5e10),
        (units.parse_rate, ["400Gbit/s", "400Gb/s", "400 Gbps", "400Gbit", "400GbE", "400GBit/s"], 5e10),
        (units.parse_time, ["10us", "10 µs", "10\u03bcs", "0.01ms", "10000ns", "1e-5s", 1e-5], 1e-5),
        (units.parse_flops, ["750T", "750 TFLOP/s", "750 TFLOPS", "0.75 PFLOPs", 7.5e14], 7.5e14),
    ],
)
def test_units(parse, texts, expected):
    assert [parse(each) for each in texts] == [expected] * len(texts)


@pytest.mark.parametrize("parse", [units.parse_size, units.parse_rate, units.parse_time, units.parse_flops])
def test_what_is_no_figure(parse):
    for wrong in [
        "",
        "fast",
        0,
        -1,
        "-1",
        True,
        float("nan"),
        float("inf"),
        "1e999",
        "9" * 5000,
        "3,5",
        "1 x",
    ]:
        with pytest.raises(sw.Error, match="cannot read"):
            parse(wrong)


@pytest.mark.parametrize("rate", ["400G", "400gb/s", "400gbps", "400GBPS", "400gib/s", "400G/s"])
def test_bits_are_not_guessed(rate):
    with pytest.raises(sw.Error, match="bits or bytes"):
        units.parse_rate(rate)


def test_version_1_is_read():
    cluster = read_cluster(FIXTURE, False)
    gpus = [f"node{host}/cuda:{name}" for host in (0, 1) for name in ("0", "1", "4/0", "4/1")]
    assert [each.name for each in cluster.devices] == [*gpus, "spare/cpu/0", "spare/cpu/1", "spare/cpu/2"]
    assert [each.number for each in cluster.devices] == list(range(11))
    assert [each.host for each in cluster.devices] == [0] * 4 + [1] * 4 + [2] * 3
    large, part, workers = cluster.devices[5], cluster.devices[6], cluster.devices[8:]
    curves = (("square.float32", ((64, 1e10), (256, 8e10))), ("stream.bfloat16", ((4096, 2.5e9),)))
    assert large.speed == Speed(51e12, 750e12, 3e12, 2e-6, curves)
    assert (large.model, large.memory, large.capacity) == ("Large", 80 * 2**30, 80 * 2**30)
    assert (part.torch_device, part.speed, part.memory) == (torch.device("cuda:4"), GPU.scaled(0.25), 10**10)
    assert [(each.share, each.memory) for each in workers] == [(0.5, 16 * 10**9), (0.25, None), (0.25, None)]
    assert cluster.link([4, 5]) == Link(2e-6, 3e11)
    assert cluster.link([5, 6]) == Link(5e-6, 2e10, is_background=False)
    assert [host.network for host in cluster.hosts[1:]] == [Link(1e-5, 5e10), Link(1e-4, 1.25e9)]
    assert cluster.is_described


@pytest.mark.parametrize(
    ("name", "hosts", "devices"),
    [("h100-8x8", 8, 64), ("h100-64x8", 64, 512), ("desktop", 1, 3), ("ethernet", 2, 4)],
)
def test_examples(path, name, hosts, devices):
    cluster = parse_cluster(EXAMPLES / f"{name}.toml", must_exist=False)
    assert (len(cluster.hosts), len({each.name for each in cluster.devices})) == (hosts, devices)
    write_cluster(cluster, path)
    assert read_cluster(path, False) == cluster


def test_the_manuals_example_is_read(path):
    path.write_text(
        "".join(re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clusters.md").read_text("utf-8"), re.DOTALL))
    )
    assert read_cluster(path, False).devices[63].speed.curves


def test_a_round_trip_keeps_every_digit(path):
    cluster = read_cluster(FIXTURE, False)
    cluster = cluster.with_devices(
        replace(each, speed=each.speed.scaled(1 / 7), model='a "b" \\ é\u200d') for each in cluster.devices
    )
    write_cluster(cluster, path, "Two\nlines\0")
    assert read_cluster(path, False) == cluster
    assert path.read_text("utf-8").startswith("# Two\n# lines\nversion = 1\n")


@pytest.mark.parametrize(
    "devices", ["cpu", "cpu/3", "cpu/3+1", "cuda:1,cuda:0", "cuda:0/3", "cuda:1/3+1,cpu"]
)
def test_a_written_file_names_the_same_devices(path, two_gpus, devices):
    cluster = parse_cluster(devices)
    write_cluster(cluster, path)
    assert parse_cluster(path) == replace(cluster, is_described=True)


def test_a_failed_write_keeps_the_earlier_file(path):
    cluster = parse_cluster("cpu")
    path.write_text("earlier")
    broken = cluster.with_devices([replace(cluster.devices[0], speed=GPU.scaled(float("nan")))])
    with pytest.raises(sw.Error, match=r"cannot write.*flops\.float32"):
        write_cluster(broken, path)
    for wrong in (path.parent, path.parent / "absent" / "cluster.toml"):
        with pytest.raises(sw.Error, match="cannot write"):
            write_cluster(cluster, wrong)
    assert (path.read_text(), list(path.parent.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_from_other_systems(path, encoding, newline):
    path.write_text(FIXTURE.read_text("utf-8"), encoding, newline=newline)
    assert read_cluster(path, False) == read_cluster(FIXTURE, False)


MISTAKES = [
    ("version = 1", "version = 2\nracks = 1", "version: 2 .*upgrade Shardwise"),
    ("version = 1", "version = 0", "version: must be"),
    ("version = 1", "verison = 1", "verison: unknown key; did you mean 'version'"),
    ('memory = "80GiB"', 'memroy = "80GiB"', "hosts[0].devices[0].memroy: .*did you mean 'memory'"),
    ('memory = "80GiB"', "", "hosts[0].devices[0].memory: missing"),
    ('"80GiB"', "80GiB", "not valid TOML.*line 19.*memory = 80GiB.*in quotes"),
    ('"80GiB"', '"80GiB"\nmemory = 1', "not valid TOML.*memory = 1"),
    *[
        ("10_000_000_000", wrong, "hosts[0].devices[1].memory: ")
        for wrong in ("true", "0", "-1", "nan", "inf", "[1]", '"lots"', "2020-01-01", "0x" + "f" * 5000)
    ],
    *[
        ('"node"\ncount = 2', f'"node"\ncount = {wrong}', "hosts[0].count: ")
        for wrong in ("0", "true", "2.5", '"2"', "1_000_000_000_000", "1025")
    ],
    ('"Large"\ncount = 2', '"Large"\ncount = 200', "hosts[0].devices[0].count: .*cuda:127"),
    ('"cpu"\ncount = 2', '"cpu"\ncount = 4090', "hosts[1].devices[1].count: .*at most 4096"),
    ('"spare"', '"node1"', "hosts[1].name: two hosts"),
    ('"Large"', '"two\\nlines"', "hosts[0].devices[0].model: must be a short text on one line"),
    ('"Large"', "100", "hosts[0].devices[0].model: must be a text"),
    ('network = { bandwidth = "10Gbit", latency = "0.1ms" }', "", "hosts[1].network: missing"),
    (', latency = "0.1ms"', "", "hosts[1].network.latency: missing"),
    ('"10Gbit"', '"10G"', "hosts[1].network.bandwidth: .*bits or bytes"),
    ("background = false", "background = 0", "hosts[0].link.background: must be true or false"),
    *[("[0, 1]", wrong, "hosts[0].links[0].between: ") for wrong in ("[0]", "[1, 1]", "[0, 4]", "[0, true]")],
    (
        "2e-6",
        "2e-6\n[[hosts.links]]\nbetween = [1, 0]\nbandwidth = 1\nlatency = 1",
        "hosts[0].links[1].between: an earlier",
    ),
    ("[[hosts.links]]", "[hosts.links]", r"hosts[0].links: .*\[\[hosts.links]]"),
    ('"cpu"\nshare', '"tpu"\nshare', "hosts[1].devices[0].kind: must be 'cuda' or 'cpu'"),
    ("index = 4", "index = 1", "hosts[0].devices[1].index: cuda:1 is already"),
    ("share = 0.5", "index = 0", "hosts[1].devices[0].index: only a GPU"),
    *[("0.25", wrong, "hosts[0].devices[1].share: ") for wrong in ("0", "0.6", "nan", "25", "true")],
    ("share = 0.5", "share = 1", "hosts[1].devices[0].share: leaves no cores"),
    ("share = 0.5", "share = 0.5\ncount = 3", "hosts[1].devices[0].share: .*1.5"),
    ('bfloat16 = "750', 'bf16 = "750', "hosts[0].devices[0].flops.bf16: .*'bfloat16'"),
    ('"square.', '"sqare.', "hosts[0].devices[0].rates.sqare.float32: .*'square.float32'"),
    ("stream.bfloat16", "square.float32", "rates.square.float32: given twice"),
    ("[256, 8e10]", "[64, 8e10]", "rates.square.float32[1]: the sizes must rise"),
    ("[256, 8e10]", "[256, inf]", "rates.square.float32[1]: must be"),
    ("[[4096, 2.5e9]]", "[]", "rates.stream.bfloat16: must be"),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_its_key(path, old, new, message):
    sound = FIXTURE.read_text("utf-8")
    assert sound.count(old) == 1
    path.write_text(sound.replace(old, new), "utf-8")
    with pytest.raises(sw.Error, match=r"cluster\.toml.*" + re.sub(r"\[(\d)]", r"\\[\1]", message)):
        read_cluster(path, False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "is a folder"),
        (os.mkfifo, "not a plain file"),
        (Path.touch, "hosts: missing"),
        (lambda path: path.write_bytes(bytes(range(128, 256))), "not Unicode text"),
        (lambda path: path.write_bytes(b"#" * 2**23), "too large"),
        (lambda path: path.write_text("a = " + "[" * 5000), "not valid TOML"),
        (lambda path: path.write_text("[[hosts]]"), r"hosts\[0].devices: missing"),
    ],
)
def test_what_is_no_cluster_file(path, make, message):
    make(path)
    with pytest.raises(sw.Error, match=rf"cluster\.toml.*{message}"):
        parse_cluster(path, must_exist=False)


def test_devices_that_a_text_names_need_no_library_for_files():
    script = (
        "import sys; from shardwise.cluster.parse import parse_cluster; parse_cluster('cpu/2'); "
        "assert not {'pydantic', 'tomlkit'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_largest_cluster_is_read_quickly(path):
    path.write_text((EXAMPLES / "h100-64x8.toml").read_text().replace("count = 64", "count = 512"))
    start = time.process_time()
    assert len(capped(parse_cluster(path, must_exist=False), "1GiB").devices) == 4096
    assert time.process_time() - start < 1


def test_the_memory_option_caps_a_files_devices():
    cluster = capped(parse_cluster(EXAMPLES / "desktop.toml", must_exist=False), "20GiB")
    assert [(each.memory >> 30, each.capacity >> 30) for each in cluster.devices] == [
        (20, 24),
        (20, 24),
        (12, 12),
    ]


def test_running_needs_the_devices(path, two_gpus):
    with pytest.raises(sw.Error, match=r"2 hosts.*torchrun.*sw\.plan"):
        parse_cluster(EXAMPLES / "ethernet.toml")
    with pytest.raises(sw.Error, match=r"devices\[2].*there is no cuda:2"):
        parse_cluster(EXAMPLES / "desktop.toml")
    with pytest.raises(sw.Error, match=r"count: .*at most 256"):
        parse_cluster(one_host(path, 'kind = "cpu"\ncount = 300'))
    with pytest.raises(sw.Error, match="give it alone"):
        parse_cluster(["cpu", str(path)])
    cluster = parse_cluster(
        one_host(path, 'kind = "cuda"\nmemory = "80GiB"', 'kind = "cuda"\nmemory = "1GiB"')
    )
    assert [(each.model, each.memory) for each in cluster.devices] == [("Card 0", 2**33), ("Card 1", 2**30)]


def test_gpus_that_exist_have_their_model(two_gpus):
    cluster = parse_cluster("cuda:1-2", must_exist=False)
    assert [each.model for each in cluster.devices] == ["Card 1", ""]


def test_a_file_with_one_host_runs(tmp_path):
    path, model = one_host(tmp_path / "My Desk, 2.TOML", 'kind = "cpu"\ncount = 2'), build("llama")
    assert parse_cluster(str(path)).devices == parse_cluster("cpu/2").devices
    with sw.parallelize(model, path, strategy="tp") as parallel:
        assert_same(parallel(**text()), eager(model, **text()))


def test_a_config_is_planned_for_several_hosts(tmp_path):
    build("llama").config.save_pretrained(tmp_path)
    plan = sw.plan(open_config(tmp_path, "auto", None), text(4), EXAMPLES / "ethernet.toml", strategy="dp")
    assert [each.name for each in plan.devices] == [
        "box0/cuda:0",
        "box0/cuda:1",
        "box1/cuda:0",
        "box1/cuda:1",
    ]
    assert all(each.flops > 0 for each in plan.devices)


def outline(model):
    """Each parameter's shape, its type, and the first name that it has."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return type(model), {name: (each.shape, each.dtype, each.device, first[each]) for name, each in named}


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "bert", "t5", "resnet"])
def test_a_config_gives_the_checkpoints_model(tmp_path, name):
    build(name, torch.bfloat16).save_pretrained(tmp_path)
    expected = {
        dtype: outline(open_pretrained(tmp_path, dtype, None, None)[0]) for dtype in ("auto", "float16")
    }
    (tmp_path / "model.safetensors").unlink()
    assert outline(open_config(tmp_path, "auto", None)) == expected["auto"]
    path = (tmp_path / "config.json").rename(tmp_path / "other.json")
    assert outline(open_config(path, "float16", None)) == expected["float16"]


def test_a_config_without_a_type_takes_that_of_local_weights(tmp_path, monkeypatch):
    build("llama", torch.bfloat16).save_pretrained(tmp_path)
    configure(tmp_path, dtype=None)
    asked = []

    def fetch(model, file, **options):
        asked.append(file)
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    monkeypatch.setattr(files.HubModel, "fetch", fetch)
    names = [tmp_path, tmp_path / "config.json", "someone/model"]
    assert {open_config(name, "auto", None).dtype for name in names} == {torch.bfloat16}
    (tmp_path / "model.safetensors").write_text("a pointer that Git LFS has not followed")
    assert {open_config(name, "auto", None).dtype for name in names} == {torch.float32}
    assert set(asked) == {"adapter_config.json", "config.json"}


@pytest.mark.parametrize("file", ["config.json", "other.json"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "custom"),
        ({"intermediate_size": -1}, "cannot build"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, file, changes, message):
    build("llama").config.save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(tmp_path, **changes)
    with pytest.raises(sw.Error, match=message):
        open_config((tmp_path / "config.json").rename(tmp_path / file), "auto", None)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(sw.Error, match="there is no file"):
        open_config(tmp_path / "absent.json", "auto", None)


def test_a_weight_may_be_larger_than_the_machine(tmp_path):
    tf.MixtralConfig(num_hidden_layers=1, num_local_experts=4096).save_pretrained(tmp_path)
    model = open_config(tmp_path, "auto", None)
    assert max(each.nbytes for each in model.parameters()) > 2**40
    assert not any(each.is_meta for each in model.buffers())
