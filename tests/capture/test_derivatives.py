"""A backward pass is copied from an earlier one only where autograd would have recorded the same."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from scripts import Net, assert_runs_alike, rows
from shardwise.capture import derivatives
from shardwise.control import binding
from steps import assert_trains_alike, batch_for, loss_for, sgd, trainable

USUAL_STEPS = 3


@pytest.fixture
def repeated(monkeypatch):
    found, usual = [], derivatives._repeat
    monkeypatch.setattr(derivatives, "_repeat", lambda *given: found.append(1) or usual(*given))
    return found


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("llama", "tp"), ("mixtral", "dp"), ("t5", "tp"), ("gpt2", "pp,microbatches=2"), ("bert", "dp,zero=3")],
)
@pytest.mark.quick_cases(0)
def test_lengths_that_were_never_seen(repeated, monkeypatch, name, strategy):
    """A copy has the very ops and numbers of a recording, so it needs no graph of its own."""
    graphs, usual = [], binding.simplified
    monkeypatch.setattr(binding, "simplified", lambda graph: graphs.append(len(repeated)) or usual(graph))
    batches = [batch_for(name, 4, length) for length in (16, 14, *random.Random(0).sample(range(17, 27), 8))]
    assert_trains_alike(trainable(name), batches, "cpu/2", strategy=strategy, loss=loss_for(name))
    assert len(repeated) >= 4 and not any(graphs)


def test_a_loss_of_ones_own_that_is_read_and_accumulated(repeated):
    def script(put):
        optimizer = sgd(model := put(Net()))
        for step, count in enumerate(random.Random(0).sample(range(8, 60), 16)):
            scores = model(rows(count))
            loss = F.cross_entropy(scores, torch.randint(6, (count,))) + (0.3 + step) * scores.square().mean()
            yield loss
            (loss / 20).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        yield model.state_dict()

    assert_runs_alike(script)
    assert len(repeated) >= 6


CHANGES = []


def a_change(function):
    """It gives the hidden states of a step, which are made in another way if the step `is_odd`."""
    CHANGES.append(function)


class Reversed(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(context, given):
        return given.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * Reversed.factor


@a_change
def hook(model, hidden, is_odd):
    return hidden.register_hook(lambda gradient: -gradient) and hidden if is_odd else hidden


@a_change
def hook_on_a_node(model, hidden, is_odd):
    return hidden.grad_fn.register_prehook(lambda given: (-given[0],)) and hidden if is_odd else hidden


@a_change
def hook_on_a_weight(model, hidden, is_odd):
    return model.first.weight.register_hook(lambda gradient: -gradient) and hidden if is_odd else hidden


@a_change
def hook_after_accumulating(model, hidden, is_odd):
    if is_odd:
        model.first.weight.register_post_accumulate_grad_hook(
            lambda weight: weight.grad.neg_() is None or None
        )
    return hidden


@a_change
def detached_operand(model, hidden, is_odd):
    one, other = hidden * 2, hidden * 3
    return one.detach() * other if is_odd else one * other.detach()


@a_change
def frozen_weight(model, hidden, is_odd):
    model.head.weight.requires_grad_(not is_odd)
    return hidden


@a_change
def number(model, hidden, is_odd):
    return hidden.pow(3 if is_odd else 2) * (0.5 if is_odd else 1.5)


@a_change
def in_place(model, hidden, is_odd):
    return (hidden + 1).pow_(3 if is_odd else 2).mul_(hidden)


@a_change
def number_of_an_op_on_the_host(model, hidden, is_odd):
    sparse = torch.eye(len(hidden)).to_sparse()
    return torch.sparse.addmm(hidden, sparse, hidden.detach(), beta=-2.0 if is_odd else 2.0)


@a_change
def own_function(model, hidden, is_odd):
    Reversed.factor = -1.0 if is_odd else 1.0
    return Reversed.apply(hidden)


@a_change
def write_to_what_is_saved(model, hidden, is_odd):
    result = hidden.exp()
    total = result + 0
    if is_odd:
        result.data.neg_()
    return total


@a_change
def other_data_for_what_is_saved(model, hidden, is_odd):
    factor = hidden.detach().cos()
    result, other = hidden * factor, factor * -2
    if is_odd:
        factor.data = other
    return result


@a_change
def hooks_on_what_is_saved(model, hidden, is_odd):
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: kept, lambda kept: -kept if is_odd else kept):
        return hidden.sin()


@a_change
def recomputation(model, hidden, is_odd):
    return checkpoint(torch.sin, hidden, use_reentrant=False) if is_odd else hidden.sin()


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_that_differs_from_the_earlier_ones(change):
    def script(put):
        model = put(Net())
        for is_odd in (*[False] * USUAL_STEPS, True, False):
            model.zero_grad()
            hidden = change(model, model(rows()), is_odd)
            hidden.square().mean().backward()
            yield [weight.grad for weight in model.parameters() if weight.grad is not None]

    assert_runs_alike(script)


def test_a_number_in_an_op_that_was_computed_before_the_call():
    def script(put):
        model = put(Net())
        for factor in (*[2.0] * USUAL_STEPS, -3.0):
            model.zero_grad()
            scaled = model.second.weight * factor
            (model(rows()).mean() * scaled.square().mean()).backward()
            yield model.second.weight.grad

    assert_runs_alike(script)


@pytest.mark.parametrize("role", ["target", "second call"])
def test_one_tensor_in_two_roles_that_later_differ(repeated, role):
    def script(put):
        model = put(Net(130))
        for step in range(USUAL_STEPS + 2):
            model.zero_grad()
            clean = rows()
            scores = model(clean if step < USUAL_STEPS else clean + rows())
            (F.mse_loss(scores, clean) if role == "target" else (scores * model(clean)).sum()).backward()
            yield model.first.weight.grad

    assert_runs_alike(script)
    assert len(repeated) == USUAL_STEPS


def test_batches_with_one_count_of_tokens_and_then_a_short_one(repeated):
    """Only the backward pass has the mean's divisor."""

    def script(put):
        model = put(nn.Conv1d(80, 80, 3, padding=1))
        for count, length in (*((count, 240 // count) for count in (8, 4, 16, 6, 12, 10, 20, 5)), (5, 24)):
            model.zero_grad()
            model(torch.randn(count, 80, length)).square().mean().backward()
            yield model.weight.grad

    assert_runs_alike(script)
    assert repeated


def test_sizes_and_numbers_that_are_no_linear_function():
    def script(put):
        model = put(Net(24))
        for step, count in enumerate((18, 20, 22, 19, 17, 21, 16, 31)):
            for loss in (lambda scores: scores.T.trace(), lambda scores: scores.std() * max(0, step - 2.5)):  # noqa: B023
                model.zero_grad()
                loss(model(rows(count))).backward()
                yield model.first.weight.grad

    assert_runs_alike(script)


@pytest.mark.parametrize(
    "function",
    [
        lambda scores, step: (scores * (torch.arange(6) < 4)).norm(p=3.0625 - step / 8, dim=1),
        lambda scores, step: (
            torch.linalg.qr(scores.repeat(1, 3)[: 23 - step].add(torch.eye(23 - step, 18))).R
        ),
    ],
)
def test_a_number_that_drifts_into_another_formula(function):
    def script(put):
        model = put(Net())
        for step in range(12):
            model.zero_grad()
            function(model(rows(24)), step).sum().backward()
            yield model.first.weight.grad

    assert_runs_alike(script)


def test_a_seed_that_has_a_graph_of_its_own():
    def script(put):
        model = put(Net())
        for _ in range(USUAL_STEPS):
            model.zero_grad()
            one, other = model(rows()), model(rows())
            one.backward(other)
            other.sum().backward()
            yield model.first.weight.grad

    assert_runs_alike(script)


def test_unversioned_writes_between_the_passes():
    def script(put):
        model = put(Net())
        for step in range(2 * USUAL_STEPS):
            model.zero_grad()
            loss = (model(rows()) * (factors := torch.ones(6))).sum()
            if step < USUAL_STEPS + 1:
                (model.first if step < USUAL_STEPS else model.second).weight.data.mul_(0.5)
            factors.numpy()[:4] = step < 2 * USUAL_STEPS - 1
            loss.backward()
            yield model.first.weight.grad

    assert_runs_alike(script)


def test_a_gradient_that_is_retained(repeated):
    def script(put):
        model = put(Net())
        for step in range(USUAL_STEPS + 1):
            model.zero_grad()
            scores = model(rows())
            if step == USUAL_STEPS:
                scores.retain_grad()
            scores.square().mean().backward()
        yield scores.grad

    assert_runs_alike(script)
    assert len(repeated) == USUAL_STEPS - 1


def test_autograd_still_checks_what_it_has_saved(repeated):
    with sw.controller(model := sw.distribute(Net(), "cpu")):
        for is_written in (*[False] * USUAL_STEPS, True):
            model.zero_grad()
            saved, other = model(rows()).exp(), torch.zeros_like(model.head.bias)
            loss = (saved + 1).sum()
            (saved if is_written else other).detach().add_(1)
            if is_written:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
                continue
            loss.backward()
            model.zero_grad()
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()
    assert repeated


def test_dropout_and_an_input_that_wants_its_gradient(repeated):
    torch.manual_seed(0)
    model, results = nn.Sequential(nn.Linear(130, 136), nn.Dropout(0.5), nn.Linear(136, 4)), []
    with sw.controller(sw.distribute(model, "cpu")):
        given = (model[0].weight[:8] * 1).detach().requires_grad_()
        for _ in range(USUAL_STEPS):
            torch.manual_seed(1)
            model.zero_grad()
            given.grad = None
            model(given).square().sum().backward()
            results.append([given.grad.tolist(), model[0].weight.grad.tolist()])
    assert repeated and results[0] == results[-1]
