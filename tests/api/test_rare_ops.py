"""Ops and libraries that go around PyTorch's dispatch, and loops that must not compile at every step."""

import copy

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.nn.utils import rnn

import shardwise as sw
from scripts import Net, assert_runs_alike, rows
from shardwise.capture import composites
from shardwise.control import passes
from steps import sgd
from user_scripts import step


class Around(Net):
    def __init__(self, function):
        super().__init__()
        self.function, self.recurrent = function, nn.GRU(136, 136)
        self.register_buffer("neighbours", torch.eye(8).roll(1, 0).to_sparse())

    def forward(self, given):
        return self.head(self.second(self.function(self, self.first(given))))


def through_numpy(_, hidden):
    shared = torch.from_numpy(array := np.zeros(136, "f"))
    hidden = hidden + shared
    array += 1
    return hidden + shared


def powers_in_place(_, hidden):
    return hidden * hidden.detach().cos().pow_(2).square_()


def packed(model, hidden):
    sequences = rnn.pack_padded_sequence(hidden.view(4, 2, 136), torch.tensor([2, 4]), enforce_sorted=False)
    padded, lengths = rnn.pad_packed_sequence(model.recurrent(sequences)[0], padding_value=0.5)
    return (padded / lengths[:, None]).flatten(0, 1)


def aligned(_, hidden):
    lengths, scores = torch.tensor([4, 3]), hidden.view(4, 2, 136).log_softmax(-1)
    return hidden * nn.functional.ctc_loss(scores, torch.tensor([[1, 2], [3, 0]]), lengths, lengths - 2) / 10


def with_jitter(_, hidden):
    try:
        return torch.linalg.cholesky(hidden @ hidden.T - 1e3 * torch.eye(8)) @ hidden
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(hidden @ hidden.T / 50 + torch.eye(8)) @ hidden


INSIDE = {
    "numpy": through_numpy,
    "packed": packed,
    "pow_": powers_in_place,
    "ctc": aligned,
    "cholesky": with_jitter,
    "sparse": lambda model, hidden: torch.sparse.mm(model.neighbours, hidden),
    "complex": lambda _, hidden: torch.exp(1j * hidden).imag,
    "split": lambda _, hidden: torch.cat(hidden.tensor_split((hidden[:2, 0] > -9).cumsum(0))[::-1]),
}


@pytest.mark.parametrize("name", INSIDE)
def test_an_op_within_the_model(name):
    def training(put):
        optimizer = sgd(model := put(Around(INSIDE[name])))
        yield step(model, optimizer), step(model, optimizer), dict(model.named_parameters())

    assert_runs_alike(training)


class Image(torch.Tensor):
    pass


def per_sample(model):
    def loss(weights, row):
        return func.functional_call(model, weights, (row[None],)).square().mean()

    return func.vmap(func.grad(loss), (None, 0))(model.state_dict(), rows(4))


def loaded_in_workers(model):
    with torch.no_grad():
        features = torch.cat([model(rows()).cpu() for _ in range(2)])
    return list(torch.utils.data.DataLoader(features, 8, num_workers=1, timeout=30))


OUTSIDE = {
    "grad": lambda model: func.grad(lambda given: model(given).sum())(rows()),
    "vmap": lambda model: torch.vmap(model)(torch.randn(2, 4, 130)),
    "jvp": lambda model: func.jvp(model, (rows(),), (rows(),)),
    "per sample": per_sample,
    "subclass": lambda model: model(rows().as_subclass(Image)),
    "loader": loaded_in_workers,
    "quantized": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(rows()),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_use_of_the_model(name):
    def using(put):
        model = put(Net())
        yield step(model, sgd(model))
        yield OUTSIDE[name](model)

    assert_runs_alike(using, tolerance=0.05 if name == "quantized" else 2e-4)


def test_ops_that_compare_devices_get_handles_for_tensors_on_a_gpu(monkeypatch):
    converted = []

    def is_elsewhere(item):
        converted.extend([item] * (is_plain := type(item) is torch.Tensor))
        return is_plain

    def using(put):
        scores, other = put(Net())(rows()), rows(8, 6).requires_grad_()
        picked = torch.take_along_dim(other, scores.argsort(1), 1)
        torch.linalg.multi_dot([torch.inner(picked, other), other, scores.T]).sum().backward()
        yield picked, other.grad

    monkeypatch.setattr(composites, "_is_elsewhere", is_elsewhere)
    assert_runs_alike(using)
    assert converted


def test_sparse_gradients():
    def training(put):
        model = put(nn.Sequential(nn.Embedding(200, 130, sparse=True), Net()))
        optimizers = torch.optim.SparseAdam(model[0].parameters(), eps=1e-3), sgd(model[1])
        for _ in range(2):
            model(torch.randint(200, (8,))).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        yield model.state_dict()

    assert_runs_alike(training)


def test_tracing_is_refused():
    with sw.controller(model := sw.distribute(Net(), "cpu")), pytest.raises(sw.Error, match="close"):
        torch.jit.trace(model, rows())


@pytest.mark.parametrize("kind", ["slice", "split", "number", "deepcopy"])
def test_later_steps_compile_nothing(monkeypatch, kind):
    compiled, usual = [], passes._compile
    monkeypatch.setattr(passes, "_compile", lambda *given: compiled.append(turn) or usual(*given))
    with sw.controller(model := sw.distribute(Net(), "cpu/2", strategy="tp", inline=True)):
        optimizer, turn = sgd(model), 0
        with torch.no_grad():
            earlier = model(rows(64))
        for turn in range(8):
            own = copy.deepcopy(model) if kind == "deepcopy" else model
            wanted = {"slice": earlier[turn * 8 : turn * 8 + 8], "split": earlier.split(8)[turn]}.get(
                kind, 0.1 * turn
            )
            (own(rows()) - wanted).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert max(compiled) < 4
