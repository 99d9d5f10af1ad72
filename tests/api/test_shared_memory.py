"""Weights whose memory an array or another process can write to, past PyTorch's count of versions."""

import ctypes
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import shardwise as sw
from parity import Apply, assert_same, eager
from shardwise.base.foreign_memory import is_writable_elsewhere
from shardwise.capture.handle import tape_of
from shardwise.control.contents import in_a_file
from shardwise.runtime.tensor_file import _map_privately

SIZE = 600  # large enough for the host to drop its own copy in training


def from_numpy(weight, _):
    return torch.from_numpy(array := weight.numpy().copy()), array


def from_a_slice(weight, _):
    array = np.concatenate([weight.numpy()] * 2)
    return torch.from_numpy(array[:SIZE]), array


def from_a_buffer(weight, _):
    buffer = bytearray(weight.numpy().tobytes())
    tensor = torch.frombuffer(buffer, dtype=weight.dtype).view_as(weight)
    return tensor, np.frombuffer(buffer, "f").reshape(weight.shape)


def from_dlpack(weight, _):
    return torch.from_dlpack(array := weight.numpy().copy()), array


def from_a_file(weight, folder):
    np.save(folder / "weight.npy", weight.numpy())
    return torch.from_numpy(array := np.load(folder / "weight.npy", "r+")), array


def from_shared_memory(weight, _):
    """The array stands for another process, of which PyTorch knows as little."""
    pointer = ctypes.c_float * weight.numel()
    return weight.share_memory_(), np.ctypeslib.as_array(pointer.from_address(weight.data_ptr())).reshape(
        SIZE, -1
    )


def to_numpy(weight, _):
    return weight, weight.numpy()


def to_dlpack(weight, _):
    return weight, np.from_dlpack(weight.detach())


WAYS = [
    from_numpy,
    from_a_slice,
    from_a_buffer,
    from_dlpack,
    from_a_file,
    from_shared_memory,
    to_numpy,
    to_dlpack,
]


def sharing(way, folder):
    torch.manual_seed(0)
    model = nn.Linear(SIZE, SIZE)
    weight, array = way(model.weight.detach().clone(), folder)
    model.weight = nn.Parameter(weight)
    return model, array


def assert_divided(plan):
    assert all(0 < device.parameter_bytes < 4 * SIZE**2 for device in plan.devices)


@pytest.mark.parametrize("way", WAYS)
def test_a_call_follows_a_write_to_the_array(way, tmp_path):
    (model, array), x = sharing(way, tmp_path), torch.randn(2, SIZE)
    with sw.parallelize(model, "cpu/2", strategy="tp") as parallel:
        for row in range(3):
            assert_same(parallel(x), eager(model, x))
            array[row] = 1
        del array
        assert_same(parallel(x), eager(model, x))
        assert_divided(parallel.plan)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_call_follows_a_write_to_an_exported_weight(is_early):
    model, x = nn.Linear(SIZE, SIZE).requires_grad_(False), torch.randn(2, SIZE)
    array = np.from_dlpack(model.weight) if is_early else None
    with sw.parallelize(model, "cpu/2", strategy="tp") as parallel:
        parallel(x)
        array = array if is_early else np.from_dlpack(model.weight)
        for row in range(3):
            array[row] = 1
            assert_same(parallel(x), eager(model, x))
        assert_divided(parallel.plan)


@pytest.mark.parametrize("is_weight", [True, False])
def test_a_write_to_the_array_within_a_call_shows_from_there_on(is_weight):
    array = np.zeros((2100, 2100), "f")
    table = torch.from_numpy(array)

    def function(x):
        before = x @ table
        array[0] += 1
        return before, x @ table

    model, x = Apply(function), torch.ones(2, 2100)
    if is_weight:
        model.register_buffer("table", table)
    with sw.parallelize(model, "cpu/2", strategy="dp", inline=True) as parallel:
        assert [[int(part[1, 0]) for part in parallel(x)] for _ in range(2)] == [[0, 1], [1, 2]]


def train(model, array, step):
    seen = []
    for row in range(3):
        torch.manual_seed(row)
        seen += [float(step(torch.randn(4, SIZE))), torch.tensor(array[:SIZE])]
        array[row] = 0.1
    return [*seen, model.weight.detach().clone()]


def loop(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)

    def step(x):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.parametrize("way", WAYS)
def test_a_distributed_weight_and_its_array_stay_one(way, tmp_path):
    model, array = sharing(way, tmp_path)
    expected = train(model, array, loop(model))
    model, array = sharing(way, tmp_path)
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) as controller:
        assert_same(train(model, array, loop(model)), expected)
        assert_divided(controller.plan)
    array[5] = 7
    assert model.weight[5, 0] == 7


@pytest.mark.parametrize("strategy", ["tp", "dp,zero=3"])
def test_a_trained_weight_and_its_array_stay_one(strategy, tmp_path):
    model, array = sharing(from_numpy, tmp_path)
    expected = train(model, array, loop(model))
    model, array = sharing(from_numpy, tmp_path)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    options = {"strategy": strategy, "loss": lambda model, x: model(x).square().mean()}
    with sw.Trainer(model, optimizer, "cpu/2", **options) as trainer:
        assert_same(train(model, array, trainer.step), expected)
        assert_divided(trainer.plan)
        trainer.save(tmp_path / "saved")
        array[:] = 0
        trainer.load(tmp_path / "saved")
        assert_same(torch.tensor(array), expected[-1])


@pytest.mark.parametrize("way", ["data", "numpy", "kept array", "older alias"])
def test_a_submitted_call_fails_if_a_part_of_a_weight_changes_under_it(way):
    model, x, release = nn.Linear(SIZE, SIZE), torch.randn(2, SIZE), threading.Event()
    alias = model.weight.data if way == "older alias" else None
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        parallel(x)
        alias = model.weight.detach().numpy() if way == "kept array" else alias
        parallel._background.submit(release.wait, 60)
        future = parallel.submit(x)
        if alias is None:
            alias = model.weight.data if way == "data" else model.weight.detach().numpy()
        alias[0] = 1
        release.set()
        assert "a weight changed" in str(future.exception())


def test_memory_that_nothing_else_can_write_to_is_not_compared(tmp_path):
    weights = {"weight": torch.randn(8, 8)}
    torch.save(weights, pickled := tmp_path / "weights.pt")
    safetensors.torch.save_file(weights, safe := tmp_path / "weights.safetensors")
    loaded = [
        weights,
        torch.load(pickled),
        torch.load(pickled, mmap=True),
        safetensors.torch.load_file(safe),
        safetensors.torch.load_file(safe, backend="pread"),
        safetensors.torch.load(safe.read_bytes()),
    ]
    with safe.open("rb") as file:
        mapped = torch.frombuffer(_map_privately(file.fileno(), 0, 64), dtype=torch.uint8)
    others = [mapped, in_a_file(weights["weight"]), torch.from_numpy(np.ones((8, 8))[2:].T)]
    tensors = [*(found["weight"] for found in loaded), *others]
    assert list(map(is_writable_elsewhere, tensors)) == [False] * len(tensors)


def test_a_weight_is_no_longer_compared_once_its_array_is_gone(tmp_path):
    (model, array), x = sharing(from_numpy, tmp_path), torch.randn(2, SIZE)
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) as controller:
        array[0] = 1
        expected = nn.functional.linear(x, torch.tensor(array)) + model.bias.detach().cpu()
        assert tape_of(model.weight).lent
        del array
        assert_same(model(x).detach(), expected)
        assert not tape_of(model.weight).lent
        assert_divided(controller.plan)
