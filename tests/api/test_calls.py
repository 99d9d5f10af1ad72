"""What a call accepts, notices and refuses."""

import copy
import dataclasses
import threading
from typing import NamedTuple

import pytest
import torch
from torch import nn

import shardwise as sw
from models import build, randomized, text
from parity import Apply, assert_same, eager
from shardwise.control.families import Family


def on(model, **options):
    return sw.parallelize(model, "cpu/2", **{"strategy": "tp", "inline": True, **options})


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(6, 4), 1.0

    def forward(self, x, times=1):
        return self.layer(x) * times * self.gain + self.training


class Pair(NamedTuple):
    left: torch.Tensor
    label: str


@dataclasses.dataclass
class Box:
    items: dict


def test_nested_arguments_and_results():
    def function(pair, *, box, layer):
        return Box({"sum": layer(pair.left) + box.items["x"][1], "same": pair, "none": None})

    model = Apply(function, layer=nn.Linear(3, 3))
    args, kwargs = (Pair(torch.randn(2, 3), "a"),), {"box": Box({"x": [7, torch.randn(3)]})}
    with on(model) as parallel:
        assert_same(parallel(*args, **kwargs), eager(model, *args, **kwargs))


def test_each_change_is_noticed():
    model, x = Scaled(), torch.randn(3, 6)
    changes = [
        model.eval,
        model.train,
        lambda: setattr(model, "gain", 2.5),
        lambda: nn.init.normal_(model.layer.weight),
        lambda: model.load_state_dict(Scaled().state_dict()),
        lambda: setattr(model, "layer", nn.Linear(6, 9)),
        lambda: model.layer.register_forward_hook(lambda module, args, output: -output),
        lambda: model.requires_grad_(False),
    ]
    with on(model) as parallel:
        for times in (1, 2, 3, 2.0, True):
            assert_same(parallel(x, times), eager(model, x, times))
        for change in changes:
            change()
            assert_same(parallel(x), eager(model, x))
        for rows in (1, 0, 8):
            x = torch.randn(rows, 6)
            assert_same(parallel(x), eager(model, x))
        model.double()
        assert_same(parallel(x.double()), eager(model, x.double()))


def test_python_runs_at_every_call_and_weights_stay():
    runs = []
    model = Apply(lambda x, layer: runs.append(x.shape) or layer(x), layer=nn.Linear(64, 64))
    with on(model) as parallel:
        parallel(torch.randn(1, 64))
        held = dict(parallel._controller.executor.buffers[1])
        for rows in (500, 1, 500):
            parallel(torch.randn(rows, 64))
        assert all(parallel._controller.executor.buffers[1][name] is each for name, each in held.items())
    assert runs == [(1, 64), (500, 64), (1, 64), (500, 64)]


@pytest.mark.parametrize("kind", ["data", "array", "inference"])
def test_a_write_that_raises_no_version_of_the_weight_is_noticed(kind):
    with torch.inference_mode(kind == "inference"):
        model, x = nn.Linear(300, 300), torch.randn(2, 300)
    aliases = {"data": model.weight.data, "array": model.weight.detach().numpy, "inference": model.weight}
    alias = aliases.pop(kind)() if kind == "array" else aliases[kind]
    with on(model, inline=False) as parallel, torch.inference_mode(kind == "inference"):
        for row in range(3):
            assert_same(parallel(x), eager(model, x))
            alias[row] = 1


def test_the_number_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(Family, "template_for", lambda *_: None)
    with on(Scaled()) as parallel:
        for rows in range(1, 40):
            parallel(torch.randn(rows, 6))
        assert len(parallel._controller.executor.runners) == 32


def test_the_model_gets_the_statistics_that_eager_would_give_it():
    twin, images = copy.deepcopy(model := build("resnet").train()), torch.randn(2, 3, 16, 16)
    with on(model) as parallel:
        assert_same(parallel(images), eager(twin, images), 1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(
        type(tensor) in (torch.Tensor, nn.Parameter) for tensor in model.state_dict(keep_vars=True).values()
    )


def test_results_outlive_later_calls():
    model, inputs = Scaled(), torch.randn(3, 2, 6)
    with on(model) as parallel:
        results = [parallel(x) for x in inputs]
    assert_same(torch.stack(results), eager(model, inputs))


def test_a_write_to_an_argument_reaches_the_caller():
    x = torch.tensor([[-1.0, 2], [3, -4]])
    with on(nn.ReLU(inplace=True), strategy="dp") as parallel:
        parallel(x)
    assert x.tolist() == [[0, 2], [3, 0]]


def test_state_in_a_buffer_carries_over():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return self.total

    with on(Total(), strategy="dp") as parallel:
        assert [int(parallel(torch.ones(2, 3))[0]) for _ in range(3)] == [2, 4, 6]


def test_autocast_and_inference_mode():
    model, x = Scaled(), torch.randn(3, 6)
    with on(model) as parallel:
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(parallel(x), eager(model, x), 2e-2)
        with torch.inference_mode():
            assert_same(parallel(x.clone()), eager(model, x))


def test_submit_returns_before_the_call_ends_and_copies_its_inputs():
    release = threading.Event()

    @torch.library.custom_op("test_calls::gate", mutates_args=())
    def gate(x: torch.Tensor) -> torch.Tensor:
        assert release.wait(60)
        return x + 1

    gate.register_fake(torch.empty_like)
    x = torch.zeros(2)
    with on(Apply(gate)) as parallel:
        release.set(), parallel(x), release.clear()  # to plan a custom op runs it
        futures = [parallel.submit(x.add_(1)) for _ in range(3)]
        assert not any(future.done() for future in futures)
        release.set()
    assert [float(future.result()[0]) for future in futures] == [2, 3, 4]


@pytest.mark.parametrize("way", ["detach", "data", "read"])
def test_a_submitted_call_fails_if_a_weight_changes_under_it(way):
    model, x, release = nn.Linear(6, 6), torch.randn(2, 6), threading.Event()
    with on(model) as parallel:
        parallel._background.submit(release.wait, 60)
        future, alias = parallel.submit(x), model.weight.detach() if way == "detach" else model.weight.data
        if way != "read":
            alias.add_(1)
        release.set()
        if way == "read":
            assert_same(future.result(), eager(model, x))
        else:
            assert "a weight changed" in str(future.exception())
        assert_same(parallel.submit(x).result(), eager(model, x))


def test_calls_from_several_threads():
    model, inputs, results = Scaled(), [torch.randn(1 + index % 3, 6) for index in range(8)], {}
    with on(model) as parallel:
        threads = [threading.Thread(target=lambda x=x: results.update({x: parallel(x)})) for x in inputs]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    assert_same([results[x] for x in inputs], [eager(model, x) for x in inputs])


@torch.library.custom_op("test_calls::product", mutates_args=())
def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


product.register_fake(lambda left, right: left.new_empty(len(left), right.shape[1]))


def test_an_op_is_right_without_a_rule_and_divided_with_one():
    model, x = Apply(lambda x, layer: product(x, layer.weight), layer=nn.Linear(10, 6)), torch.randn(3, 6)
    with on(model) as parallel:
        assert_same(parallel(x), eager(model, x))
        assert "replicated: test_calls.product" in str(parallel.plan)
    sw.register_rule(product, "m k, k n -> m n")
    with on(model) as parallel:
        assert_same(parallel(x), eager(model, x))
        assert [device.parameter_bytes for device in parallel.plan.devices] == [120, 120]
    sw.register_rule(product, "m k, k n, n -> m n")
    with on(model) as parallel, pytest.raises(sw.Error, match="does not fit"):
        parallel(x)


def test_fused_programs_equal_eager():
    model = randomized(nn.Sequential(nn.Linear(8, 12), nn.SiLU(), nn.Tanh(), nn.Linear(12, 4)))
    x = torch.randn(3, 8)
    with on(model, compile=True) as parallel:
        assert_same(parallel(x), eager(model, x))
        assert any(
            "fused" in line
            for line in parallel._controller.executor.runners.popitem()[1]
            .programs[0]
            .microbatches[0][0]
            .lines
        )


def branching(x, layer):
    if layer(x).sum() > 0:
        return x
    return -x


def test_layers_are_dropped_by_chance():
    def dropping(x, chance):
        return x if torch.rand([]) < chance else -x

    with on(Apply(dropping)) as parallel:
        signs = [{int(parallel(torch.ones(()), chance)) for _ in range(20)} for chance in (0.0, 0.5)]
    assert signs == [{-1}, {-1, 1}]


def test_the_plan_names_the_line_that_ends_a_graph():
    line, model = branching.__code__.co_firstlineno + 1, Apply(branching, layer=nn.Linear(2, 2, bias=False))
    with on(model) as parallel:
        for x in (torch.ones(2), -torch.ones(2)):
            assert_same(parallel(x), eager(model, x))
            assert_same(parallel.submit(x).result(), eager(model, x))
        assert f"test_calls.py:{line} " in str(parallel.plan)


def test_bad_inputs_leave_the_model_usable():
    model = build("gpt2")
    with on(model) as parallel:
        with pytest.raises(sw.Error, match=r"out of range: transformer.wte has 101 rows and was given 101"):
            parallel(torch.tensor([[1, 101]]))
        with pytest.raises(sw.Error, match=r"transformer.wpe has 128 rows.*context"):
            parallel(torch.ones(1, 129, dtype=torch.int64))
        with pytest.raises(sw.Error, match="Sparse"):
            parallel(torch.eye(2).to_sparse())
        assert_same(parallel(**text()), eager(model, **text()))
    with pytest.raises(sw.Error, match="closed"):
        parallel(**text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "tpu"}, "unknown device 'tpu'"),
        ({"devices": "cuda:99"}, "no cuda:99"),
        ({"devices": "cpu/0"}, "between 1 and"),
        ({"devices": "cpu/100000000"}, "between 1 and"),
        ({"devices": []}, "unknown device"),
        ({"strategy": "dp=2,tp=2"}, "does not fit 3 devices"),
        ({"strategy": "tensor"}, "unknown strategy 'tensor'"),
        ({"strategy": "pp,schedule=fast"}, "needs one schedule"),
        ({"strategy": "tp,schedule=1f1b"}, "without pp"),
        ({"strategy": "pp,zero=1"}, "without dp"),
        ({"numerics": "precise"}, "is unknown"),
        ({"numerics": "exact", "digits": 5}, "use 2, 3 or 4"),
        ({"numerics": "exact", "digits": 3.0}, "use 2, 3 or 4"),
        ({"digits": 3}, "no effect"),
        ({"transfer_dtype": torch.int8}, "use torch.bfloat16"),
        ({"transfer_dtype": torch.bfloat16, "numerics": "exact"}, "would change the bits"),
        ({"batches": "mine"}, "per_rank"),
        ({"memory": "lots"}, "memory size 'lots'"),
        ({"compile": "yes"}, "compile='yes'"),
        ({"timeout": -1}, "timeout=-1"),
        ({"stratgy": "tp"}, "unknown option 'stratgy'"),
        ({"plan": "absent.json"}, "cannot read the plan absent.json"),
        ({"model": "gpt2"}, "from_pretrained"),
        ({"model": nn.Linear(2, 2, device="meta")}, "weight is on the meta device"),
        ({"model": nn.LazyLinear(2)}, "lazy module"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(sw.Error, match=message):
        sw.parallelize(**{"model": Scaled(), "devices": "cpu/3", **options})


def test_debug_says_why_a_graph_is_compiled(monkeypatch, capsys):
    monkeypatch.setenv("SHARDWISE_DEBUG", "recompiles")
    with on(model := Scaled()) as parallel:
        for rows, model.gain in ((1, 1.0), (1, 1.0), (2, 1.0), (2, 3.0), (2, 4.0)):
            parallel(torch.ones(rows, 6))
    first, shape, number = capsys.readouterr().err.splitlines()[1::2]
    assert (
        "the first" in first and "in layer takes float32[4], float32[2, 6], float32[6, 4], and took" in shape
    )
    assert number.endswith(
        "aten.mul.Tensor in the model has the arguments (tensor, 3.0), and had (tensor, 1.0)"
    )


def test_debug_prints_each_stage(monkeypatch, capsys):
    monkeypatch.setenv("SHARDWISE_DEBUG", "1")
    with on(Scaled()) as parallel:
        parallel(torch.ones(1, 6))
    printed = capsys.readouterr().err
    for part in ("--- graph ---", "addmm(", "Plan tp=2", "layer.weight: split(", "device 0:", "device 1:"):
        assert part in printed
