"""Ordinary scripts, by name. Each passes its models through `put`, and yields the results to compare."""

import copy
import io
import random

import numpy as np
import peft
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from models import text
from scripts import Net, rows
from steps import batch_for, sgd, trainable

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def step(model, optimizer):
    loss = model(rows()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@script
def a_language_model(put):
    model = put(trainable("llama"))
    optimizer = sgd(model)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for _ in range(3):
        loss = model(**batch_for("llama", 4)).loss
        loss.backward()
        yield loss, clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    yield model.state_dict()


@script
def a_loss_outside_the_model_that_is_read_before_backward(put):
    optimizer = sgd(model := trainable("gpt2"))
    put(model)
    for _ in range(3):
        ids = text(4)["input_ids"]
        logits = model(ids).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), label_smoothing=0.1)
        loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()
        yield loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield logits.argmax(-1)
    yield model.state_dict()


@script
def accumulation_with_a_short_last_step(put):
    optimizer = sgd(model := put(Net()))
    for count in (3, 3, 2, 1, 4):
        for _ in range(count):
            (model(rows()).square().mean() / count).backward()
        clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad(set_to_none=count != 2)
        yield model.state_dict()


@script
def gradients_that_are_read_and_edited(put):
    optimizer = sgd(model := put(Net()))
    for _ in range(3):
        for _ in range(2):
            model(rows()).square().mean().backward()
            yield model.first.weight.grad
        model.first.weight.grad[3:9] = 0
        model.second.weight.grad.mul_(0.5).add_(model.second.weight.detach(), alpha=0.01)
        model.head.weight.grad = torch.full((6, 136), 0.01)
        model.head.bias.grad = None
        optimizer.step()
        optimizer.zero_grad()
    yield model.state_dict()


@script
def hooks(put):
    optimizer, kept = sgd(model := put(Net())), []
    model.first.register_forward_hook(lambda _, __, output: kept.append(output))
    model.second.register_forward_pre_hook(lambda _, given: given[0] * len(kept))
    model.second.register_full_backward_hook(lambda _, given, __: (given[0] * 0.5,))
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model.first.bias.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad.norm()))
    for _ in range(3):
        yield step(model, optimizer)
    yield kept, model.state_dict()


@script
def a_gradient_penalty(put):
    optimizer = sgd(model := put(Net(1)))
    for _ in range(2):
        given = rows().requires_grad_()
        scores = model(given)
        (slope,) = torch.autograd.grad(scores.sum(), given, create_graph=True)
        (scores.mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield slope, given.grad
    yield model.state_dict()


@script
def a_gan(put):
    generator, critic = put(Net(130)), put(Net(1, nn.BatchNorm1d))
    first, second = sgd(generator), sgd(critic)
    for _ in range(3):
        fake = generator(rows())
        second.zero_grad()
        (F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(rows())).mean()).backward()
        second.step()
        first.zero_grad()
        (loss := F.softplus(-critic(fake)).mean()).backward()
        first.step()
        yield loss
    yield generator.state_dict(), critic.state_dict()


@script
def moving_averages_and_a_teacher(put):
    optimizer = sgd(model := put(Net()))
    teacher, average = copy.deepcopy(model).requires_grad_(False), optim.swa_utils.AveragedModel(model)
    for _ in range(3):
        given = rows()
        F.mse_loss(model(given), teacher(given + 0.5)).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        for old, new in zip(teacher.state_dict().values(), model.state_dict().values(), strict=True):
            old.lerp_(new, 0.3)
    yield teacher.state_dict(), average.state_dict(), average(rows())


@script
def restoring_the_best_weights_and_the_optimizer(put):
    model = put(Net())
    optimizer = optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    step(model, optimizer)
    best, file = copy.deepcopy(model.state_dict()), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    for _ in range(2):
        step(model, optimizer)
    yield best
    model.load_state_dict(best)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    yield step(model, optimizer), model.state_dict(), optimizer.state_dict()


@script
def edits_of_the_weights(put):
    optimizer = sgd(model := put(Net()))
    for turn in range(3):
        yield step(model, optimizer)
        model.first.weight.data.mul_(0.9)
        model.second.weight.data[turn] = 0.1
        model.head.weight.data = model.head.weight.data.flip(0)
        model.first.bias.detach().numpy()[turn] = 2
        nn.init.normal_(model.head.bias)
        model.norm.requires_grad_(turn % 2 == 0)
    model.head = nn.Linear(136, 3)
    optimizer.add_param_group({"params": model.head.parameters()})
    yield step(model, optimizer), model.state_dict()


class Reading(Net):
    def forward(self, given):
        hidden = self.first(given)
        while hidden.abs().mean() > 0.2:
            hidden = hidden * 0.7
        hidden = self.second(hidden * random.random() * np.random.rand())
        picked = hidden[hidden[:, 0] > hidden[:, 0].median()]
        noise = torch.randn(picked.shape, generator=torch.Generator().manual_seed(len(picked)))
        order = torch.from_numpy(np.argsort(picked[:, 1].detach().numpy()))
        return self.head((picked + noise)[order]) / hidden.max().item()


@script
def python_that_reads_tensors(put):
    optimizer = sgd(model := put(Reading()))
    for _ in range(3):
        yield step(model, optimizer)
    yield model.state_dict()


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(_, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(_, gradient):
        return -Reversed.strength * gradient


class Checkpointed(Net):
    def forward(self, given):
        hidden = checkpoint(lambda part: self.first(part).tanh(), given, use_reentrant=False)
        return self.head(checkpoint(self.second, Reversed.apply(hidden), use_reentrant=True))


@script
def own_backward_functions_and_checkpoints(put):
    optimizer = sgd(model := put(Checkpointed()))
    for Reversed.strength in (1.0, 0.5, 0.25):
        yield step(model, optimizer)
    yield model.state_dict()


@script
def two_backward_passes_through_one_call(put):
    optimizer = sgd(model := put(Net()))
    for _ in range(2):
        scores = model(rows())
        scores[:, 0].mean().backward(retain_graph=True)
        scores.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    yield model.state_dict()


@script
def evaluation_between_steps(put):
    optimizer = sgd(model := put(Net(norm=nn.BatchNorm1d)))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            scores = model.eval()(rows(4))
        step(model.train(), optimizer)
        yield scores
    yield model.state_dict()


@script
def a_closure(put):
    model, given = put(Net()), rows()
    optimizer = optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(given).square().mean()).backward()
        return loss

    yield optimizer.step(closure), optimizer.step(closure)


@script
def a_scaler_that_skips_a_step(put):
    optimizer, scaler = sgd(model := put(Net())), torch.amp.GradScaler("cpu", growth_interval=2)
    for factor in (1, 1e38, 1, 1, 1):
        scaler.scale(model(rows()).square().mean() * factor).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield scaler.get_scale()
    yield model.state_dict()


@script
def adapters_added_switched_and_merged(put):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(put(trainable("llama")), settings), batch_for("llama", 4)
    for name in ("default", "other"):
        if name == "other":
            model.add_adapter(name, settings)
        model.set_adapter(name)
        optimizer = sgd(model)
        for _ in range(2):
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss
    with model.disable_adapter(), torch.no_grad():
        yield model(**batch).logits
    merged = model.merge_and_unload()
    yield merged(**batch).logits, merged.state_dict()


@script
def a_cast(put):
    optimizer = sgd(model := put(Net()))
    step(model, optimizer)
    model.double()
    model(rows().double()).square().mean().backward()
    sgd(model).step()
    yield model.state_dict()


@script
def a_cache_that_the_user_passes_on(put):
    model, ids, cache = put(trainable("llama").eval()), text(4)["input_ids"], None
    with torch.no_grad():
        for _ in range(3):
            output = model(ids, past_key_values=cache)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            yield output.logits


@script
def aliases_through_data(put):
    model, twin, flat = put(Net()), Net(), torch.randn(2, 6, 136) / 10
    for mine, theirs in zip(twin.second.parameters(), model.second.parameters(), strict=True):
        mine.data = theirs.data
    model.head.weight.data = flat[1]
    flat.mul_(0.5)
    yield step(model, sgd(model)), twin(rows()), flat


@script
def weights_from_a_flat_vector(put):
    optimizer = sgd(model := put(Net()))
    for _ in range(3):
        loss = step(model, optimizer)
        vector_to_parameters(parameters_to_vector(model.parameters()).detach() * 0.9, model.parameters())
        yield loss
    yield model.state_dict()
