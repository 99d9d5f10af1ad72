"""The paged engine behind `generate_batch`: its pages, slots and strategies."""

import copy

import peft
import pytest
import torch

import shardwise as sw
from completions import (
    VARIED,
    assert_completes_alike,
    expected_for,
    hybrid,
    latent,
    mixed_windows,
    model_named,
    on,
    one_key_head,
    prompts_of,
    recurrent,
    with_sinks,
)
from models import VOCABULARY, build
from shardwise.kernels.paged import write_slots, write_slots_
from shardwise.serve import paged, sizing
from steps import batch_for, sgd


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [
        ("llama", "cpu/4", "tp"),
        ("llama", "cpu/2", "dp"),
        ("llama", "cpu/2", "pp"),
        (mixed_windows, "cpu/2", "tp"),
        (with_sinks, "cpu/2", "tp"),
        (latent, "cpu/2", "tp"),
        (one_key_head, "cpu/2", "tp"),
        ("llama", "cpu", "auto"),
        ("llama", "cpu/3", "auto"),
        ("llama", "cpu/2", "cp"),
        ("llama", "cpu/2", "branch"),
        ("llama", "cpu/3+1", "dp"),
        ("qwen2", "cpu/4", "dp=2,tp=2"),
        ("qwen2", "cpu/4", "pp=2,tp=2"),
        ("gpt2", "cpu/3", "tp"),
        ("mistral", "cpu/7", "tp"),
        ("mixtral", "cpu/5", "tp"),
    ],
)
@pytest.mark.quick_cases(0, 1, 2, 3, 4)
def test_prompts_of_mixed_lengths(name, devices, strategy, engines):
    model, prompts = model_named(name), prompts_of(1, 70, 16, 33, 5, 17, 48)
    with on(model, devices, strategy) as parallel:
        assert_completes_alike(parallel, model, prompts, [30, 9, 1, 20, 14, 3, 25], **VARIED)
        assert (
            strategy in ("auto", "branch")
            or devices == "cpu/3+1"
            or all(d.flops for d in parallel.plan.devices)
        )
    assert engines[0].load.free_pages == engines[0].load.pages


@pytest.mark.parametrize("strategy", ["tp", "pp", "dp"])
@pytest.mark.quick_cases(0, 1)
def test_on_workers(strategy, engines):
    with on(model := build("llama"), strategy=strategy, inline=False) as parallel:
        assert_completes_alike(parallel, model, prompts_of(40, 3, 20), [5, 12, 9], **VARIED)
        prompts, ends = prompts_of(1, 70, 16, 33, 5, 17, 48, seed=1), list(range(0, VOCABULARY, 9))
        assert_completes_alike(parallel, model, prompts, [30, 9, 1, 20, 14, 3, 25], eos_token_id=ends)
        assert engines and all(device.flops for device in parallel.plan.devices)


@pytest.mark.parametrize("name", ["llama", mixed_windows])
def test_requests_are_preempted_when_pages_run_out(name, engines, monkeypatch):
    opened = sizing.open_cache
    monkeypatch.setattr(sizing, "open_cache", lambda programs, *_: opened(programs, 96, 96))
    with on(model := model_named(name)) as parallel:
        assert_completes_alike(
            parallel, model, prompts_of(14, 15, 13, 12), [60] * 4, eos_token_id=None, **VARIED
        )
        assert engines[0].load.preemptions and engines[0].load.free_pages == engines[0].load.pages
        with pytest.raises(sw.Error, match="the cache holds 96"):
            parallel.generate_batch(prompts_of(3, 100), max_new_tokens=1)
        (cut,) = parallel.generate_batch(prompts_of(90), max_new_tokens=30, eos_token_id=None)
        assert (len(cut.tokens), cut.finish_reason) == (6, "length")


def test_the_first_stage_waits_for_no_later_one(engines):
    with on(build("llama"), strategy="pp", inline=False) as parallel:
        parallel.generate_batch(prompts_of(4, 5, 6, 7), max_new_tokens=3)
        functions = [sized.function for sized in engines[0].programs.cache.sized.values()]
    computations = [own for function in functions for own in function.executable.programs[0].computations]
    assert not any(transfer.receives for own in computations for transfer in own.transfers.values())
    assert not any(own.outputs for own in computations) and engines[0].scheduler.groups == 2


def test_a_window_frees_its_old_pages(engines, monkeypatch):
    opened = sizing.open_cache
    monkeypatch.setattr(sizing, "open_cache", lambda programs, *_: opened(programs, 64, 64))
    with on(model := build("mistral")) as parallel:
        assert_completes_alike(parallel, model, prompts_of(70), [55], eos_token_id=None, **VARIED)


@pytest.mark.parametrize("name", ["llama", mixed_windows])
def test_a_shared_prefix_is_computed_once(name, engines, monkeypatch):
    (start,), added, add = prompts_of(50), [], paged.PagedEngine.add
    monkeypatch.setattr(
        paged.PagedEngine, "add", lambda self, request: added.append(request) or add(self, request)
    )
    with on(model := model_named(name)) as parallel:
        assert_completes_alike(
            parallel, model, [start[:20], [*start[:20], 5], [4, *start]], [4, 5, 6], **VARIED
        )
        for prompt in (start, [*start, 7, 8], start[:48]):
            assert_completes_alike(parallel, model, [prompt], [5], **VARIED)
    assert [request.reused for request in added] == [0, 16, 0, 16, 48, 32]


def test_new_weights_empty_the_cache_and_a_training_step_gives_it_back(engines):
    twin = copy.deepcopy(model := build("llama"))
    prompts, batch = prompts_of(40, 7), batch_for("llama")
    with sw.controller(sw.distribute(model, "cpu/2", inline=True)) as controller:
        optimizers = sgd(model), sgd(twin)
        for _ in range(4):
            assert_completes_alike(controller, twin, prompts, [6, 4], 2e-3, **VARIED)
            assert controller._controller.store.paged
            for trained, optimizer in zip((model, twin), optimizers, strict=True):
                trained(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            assert not controller._controller.store.paged
        with torch.no_grad():
            for edited in (model, twin):
                controller.generate_batch(prompts, max_new_tokens=2)
                edited.model.layers[0].self_attn.v_proj.weight.mul_(-2)
        assert_completes_alike(controller, twin, prompts, [6, 4], 2e-3, **VARIED)


def test_an_adapter_that_is_switched_off(engines):
    config = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, lora_alpha=40, task_type="CAUSAL_LM")
    twin = copy.deepcopy(model := peft.get_peft_model(build("llama"), config).train()).eval()
    with sw.Trainer(model, sgd(model), "cpu/2", inline=True) as trainer:
        adapted = assert_completes_alike(trainer, twin, prompts_of(40), [6], **VARIED)
        with model.disable_adapter(), twin.disable_adapter():
            assert assert_completes_alike(trainer, twin, prompts_of(40), [6], **VARIED) != adapted
    assert len(engines) == 2 and model.training


def test_a_model_that_is_edited_between_the_calls(engines):
    with on(model := build("llama")) as parallel:
        for scaling in (0.3, 0.1, 0.7, 0.9):
            model.model.layers[0].self_attn.scaling = scaling
            assert_completes_alike(parallel, model, prompts_of(40, 5), [3, 3], **VARIED)
        model.resize_token_embeddings(VOCABULARY + 9, mean_resizing=False)
        assert_completes_alike(parallel, model, prompts_of(40, 5), [3, 3], **VARIED)
    assert len(engines) == 5


def test_infinities_that_a_request_left_in_its_pages(engines, monkeypatch):
    opened, model = sizing.open_cache, build("llama")
    monkeypatch.setattr(sizing, "open_cache", lambda programs, *_: opened(programs, 48, 48))
    model.model.embed_tokens.weight.data[1] = torch.inf
    with on(model) as parallel:
        _, *found = parallel.generate_batch([[1] * 45, *prompts_of(20, 3)], max_new_tokens=3)
    assert [own.tokens for own in found] == [
        expected_for(model, own, max_new_tokens=3)[0] for own in prompts_of(20, 3)
    ]


@pytest.mark.parametrize(
    ("name", "strategy", "inline"),
    [
        (hybrid, "tp", True),
        (recurrent, "dp", False),
        (hybrid, "pp", False),
        (hybrid, "dp", True),
        (recurrent, "tp", True),
    ],
)
@pytest.mark.quick_cases(0)
def test_recurrent_layers_have_a_slot_for_each_request(name, strategy, inline, engines, computations):
    """Slots are reused, and equal beginnings must not be shared."""
    prompts, model = prompts_of(70, 32, 1, 45, 5), model_named(name)
    with on(model, strategy=strategy, inline=inline) as parallel:
        counts = [9, 4, 12, 7, 3, 6, 5]
        assert_completes_alike(
            parallel, model, [*prompts, prompts[0][:66], prompts[3]], counts, 1e-3, **VARIED
        )
        assert engines and all(device.flops for device in parallel.plan.devices)
    ops = {node.op for computation in computations for node in computation.nodes}
    assert write_slots not in ops and (write_slots_ in ops or not inline)
