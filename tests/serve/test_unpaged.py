"""Generation for the models and settings that the paged engine leaves to another way."""

import copy
import functools
import sys

import peft
import pytest
import torch
import transformers as tf
from transformers.cache_utils import DynamicLayer

import shardwise as sw
from chatting import byte_tokenizer
from completions import (
    VARIED,
    assert_completes_alike,
    dynamic_rope,
    mixed_windows,
    model_named,
    on,
    prompts_of,
    switching_rope,
)
from models import DECODER, TOKENS, build, text


@pytest.mark.parametrize("owns", [False, True])
@pytest.mark.parametrize("name", [switching_rope, "t5"])
@pytest.mark.quick_cases(0, 3)
def test_a_model_that_cannot_be_paged(name, owns, engines):
    twin = copy.deepcopy(model := model_named(name))
    runner = sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) if owns else on(model)
    with runner:
        assert_completes_alike(runner, twin, prompts_of(9, 4), [6, 3], **VARIED)
        assert not engines and all(device.flops for device in runner.plan.devices)


@pytest.mark.parametrize("make", [switching_rope, dynamic_rope])
def test_an_answer_that_crosses_the_switch_of_its_rope(make):
    model, ids = model_named(make), torch.tensor(prompts_of(9, 9))
    with on(model) as parallel:
        assert torch.equal(
            parallel.generate(ids, max_new_tokens=8, **VARIED),
            model.generate(ids, max_new_tokens=8, **VARIED),
        )


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_generation_config_that_asks_for_beams(name):
    (model := build(name)).generation_config.update(num_beams=3, return_dict_in_generate=True)
    ids = torch.tensor(prompts_of(6))
    with on(model) as parallel:
        (found,) = parallel.generate_batch(ids, max_new_tokens=4)
    expected = model.generate(ids, max_new_tokens=4, output_logits=True)
    logits = tuple(step.log_softmax(1) for step in expected.logits)
    scores = model.compute_transition_scores(expected.sequences, logits, expected.beam_indices)
    assert found.tokens == expected.sequences[0, -4:].tolist()
    assert found.logprobs == pytest.approx(scores[0].tolist(), abs=1e-3)


@pytest.mark.parametrize("ending", ["eos_token_id", "stop_strings"])
def test_beams_that_end_at_different_times(ending):
    model, (prompt,), tokenizer = build("llama"), prompts_of(6), byte_tokenizer()
    settings = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "length_penalty": 0.0}
    end = int(model.generate(torch.tensor([prompt]), **settings)[0, 7])
    config = tf.GenerationConfig(**settings, eos_token_id=end)
    rows = model.generate(torch.tensor([prompt]), generation_config=config)[:, 6:].tolist()
    expected = [(row[: row.index(end) + 1], "stop") if end in row else (row, "length") for row in rows]
    if ending == "stop_strings":
        config = tf.GenerationConfig(**settings, stop_strings=tokenizer.decode([end]))
    with on(model) as parallel:
        found = parallel.generate_batch([prompt], generation_config=config, tokenizer=tokenizer)
    assert [(own.tokens, own.finish_reason) for own in found] == expected
    assert len({len(own.tokens) for own in found}) > 1


@pytest.mark.parametrize("owns", [False, True])
@pytest.mark.parametrize("has_own_code", [False, True])
def test_generate_has_the_settings_of_openai_for_any_model(has_own_code, owns):
    class Own(torch.nn.Module):
        def forward(self, hidden):
            return hidden.tanh()

    model, ids = model_named("llama" if has_own_code else switching_rope), torch.tensor(prompts_of(5, 5))
    if has_own_code:
        model.model.norm = Own()
    expected = model.generate(ids, max_new_tokens=4, sequence_bias={(7,): 3.0})
    assert not torch.equal(expected, model.generate(ids, max_new_tokens=4))
    runner = sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) if owns else on(model)
    with runner:
        generate = (model if owns else runner).generate
        assert torch.equal(generate(ids, max_new_tokens=4, logit_bias={7: 3.0}), expected)
        with pytest.raises(sw.Error, match="num_beams"):
            generate(ids, max_new_tokens=4, presence_penalty=1.0, num_beams=2)


@pytest.mark.parametrize("name", ["rotate_half", "forward", "_norm"])
def test_a_patched_function_runs_for_each_token(name, monkeypatch):
    model, ids, calls = model_named(mixed_windows), torch.tensor(prompts_of(5, 5)), []
    norm = type(model.model.norm)
    owner = sys.modules[norm.__module__] if name == "rotate_half" else norm
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def drifting(*args):
        calls.append(None)
        return usual(*args) * (-1) ** (len(calls) // 7) * (1 + len(calls) % 5)

    monkeypatch.setattr(owner, name, drifting)
    expected, count = model.generate(ids, max_new_tokens=8, **VARIED), len(calls)
    calls.clear()
    with on(model) as parallel:
        assert torch.equal(parallel.generate(ids, max_new_tokens=8, **VARIED), expected)
    assert len(calls) == count


@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_an_attention_function_of_the_users_is_not_replaced(name, monkeypatch, engines):
    model, usual = model_named("llama"), tf.AttentionInterface()["sdpa"]

    def attention(module, query, key, value, *args, **kwargs):
        return usual(module, 4 * query, key, -value, *args, **kwargs)

    monkeypatch.setitem(tf.AttentionInterface._global_mapping, name, attention)
    monkeypatch.setitem(tf.AttentionMaskInterface._global_mapping, name, tf.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(name)
    with on(model) as parallel:
        assert_completes_alike(parallel, model, prompts_of(9, 4), [3, 2], **VARIED)
    assert not engines


def test_a_model_that_keeps_a_state_in_its_modules_is_not_paged(engines):
    sizes = {**DECODER, **TOKENS, "num_attention_heads": 4, "block_types": ["recurrent", "attention"]}
    model = model_named(lambda: tf.RecurrentGemmaForCausalLM(tf.RecurrentGemmaConfig(**sizes)))
    twin = copy.deepcopy(model)
    with on(model, strategy="dp") as parallel:
        assert_completes_alike(parallel, twin, prompts_of(9, 4), [3, 2], **VARIED)
    assert not engines


def test_equal_prompts_draw_differently_from_one_seed():
    settings = {"do_sample": True, "max_time": 600.0, "temperature": 5.0, "max_new_tokens": 3}
    prompts = prompts_of(4) * 2
    with on(build("llama")) as parallel:
        first, second = parallel.generate_batch(prompts, seed=1, **settings)
        assert first.tokens != second.tokens
        assert parallel.generate_batch(prompts, seed=1, **settings) == [first, second]
        assert parallel.generate_batch(prompts, seed=[1, 1], **settings) == [first, first]


def test_an_adapter_that_adds_to_the_prompt():
    model = peft.get_peft_model(
        build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    settings = {"input_ids": torch.tensor(prompts_of(5)), "max_new_tokens": 4, **VARIED}
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**settings), model.generate(**settings))


@pytest.mark.parametrize("is_activated", [False, True])
def test_adapters_that_apply_to_some_rows_or_tokens(is_activated):
    (prompt,) = prompts_of(9)
    own = {"alora_invocation_tokens": prompt[4:6]} if is_activated else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=40, **own)
    model = peft.get_peft_model(build("llama"), config).eval()
    settings = {"input_ids": torch.tensor([prompt] * 2), "max_new_tokens": 6, **VARIED}
    settings |= {} if is_activated else {"adapter_names": ["default", "__base__"]}
    expected = model.generate(**settings)
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**settings), expected)
        (found,) = parallel.generate_batch([prompt], max_new_tokens=6, **VARIED)
    assert found.tokens == expected[0, 9:].tolist()
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_a_config_that_is_set_on_an_adapters_wrapper_counts_as_it_does_in_eager(task):
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(task_type=task)).eval()
    model.get_base_model().generation_config = tf.GenerationConfig(max_new_tokens=2)
    model.generation_config, ids = tf.GenerationConfig(max_new_tokens=5), torch.tensor(prompts_of(4))
    with on(model) as parallel:
        found = parallel.generate(input_ids=ids)
    assert torch.equal(found, model.generate(input_ids=ids)) and found.shape[1] == (9 if task else 6)


def test_an_adapter_that_averages_over_tokens(engines):
    config = peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=4, scaling=4.0)
    with on(model := model_named(lambda: peft.get_peft_model(build("llama"), config))) as parallel:
        assert_completes_alike(parallel, model, prompts_of(9, 4), [3, 2], **VARIED)
    assert not engines


def with_partial(model, _):
    model.generate = functools.partial(model.generate, repetition_penalty=0.3)


def with_other_attention(model, monkeypatch):
    usual = torch.nn.functional.scaled_dot_product_attention
    attention = lambda query, key, value, **own: usual(query, key, -value, **own)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)


def with_other_cache(model, monkeypatch):
    usual = DynamicLayer.update
    update = lambda layer, key, value, *own, **more: usual(layer, key, -value, *own, **more)  # noqa: E731
    monkeypatch.setattr(DynamicLayer, "update", update)


def without_causality(model, _):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False


def with_steering(model, _):
    model.model.layers[0].register_forward_hook(
        lambda *given: torch.cat([given[2][:, :-1], -given[2][:, -1:]], 1)
    )


@pytest.mark.parametrize(
    ("change", "options", "settings"),
    [
        (with_partial, {}, {}),
        (with_other_attention, {}, {"suppress_tokens": [3]}),
        (with_other_cache, {}, {}),
        (without_causality, {}, {}),
        (with_steering, {"static": True}, {}),
        (with_steering, {}, {"use_cache": False}),
    ],
)
def test_what_the_user_has_changed_is_not_passed_over(change, options, settings, monkeypatch):
    model, settings = (
        build("llama"),
        {"input_ids": torch.tensor(prompts_of(9, 9)), "max_new_tokens": 6, **settings},
    )
    usual = model.generate(**settings)
    change(model, monkeypatch)
    assert not torch.equal(expected := model.generate(**settings), usual)
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True, **options) as parallel:
        assert torch.equal(parallel.generate(**settings), expected) and parallel.plan.mesh.size > 1


def test_a_first_token_for_each_rows_decoder():
    settings = {
        "input_ids": torch.tensor(prompts_of(5, 5)),
        "decoder_start_token_id": [4, 5],
        "max_new_tokens": 3,
    }
    with on(model := model_named("t5")) as parallel:
        assert torch.equal(parallel.generate(**settings), model.generate(**settings))


@pytest.mark.parametrize("rows", [3, 10])
def test_a_streamer_that_uses_the_same_devices(rows):
    class Scoring:
        def put(self, _):
            assert model(torch.tensor(prompts_of(4))).logits.isfinite().all()
            assert model.generate(torch.tensor(prompts_of(*[7] * rows, seed=1)), max_new_tokens=2).shape == (
                rows,
                9,
            )

        def end(self):
            pass

    twin, settings = copy.deepcopy(model := build("llama")), {**text(rows, side="left"), "max_new_tokens": 4}
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)), torch.no_grad():
        assert torch.equal(model.generate(**settings, streamer=Scoring()), twin.generate(**settings))


def test_a_hook_runs_for_each_token():
    model, calls = build("llama"), []
    model.register_forward_hook(lambda *_: calls.append(None))
    with on(model) as parallel:
        parallel.generate_batch(prompts_of(4), max_new_tokens=5, eos_token_id=None)
    assert len(calls) == 5


def test_exact_numerics_give_the_tokens_of_generate():
    settings, (prompt,) = (
        {"do_sample": True, "seed": 1, "max_new_tokens": 4, "eos_token_id": None},
        prompts_of(5),
    )
    with sw.parallelize(build("llama"), "cpu/2", numerics="exact", inline=True) as parallel:
        (found,) = parallel.generate_batch([prompt], **settings)
        assert prompt + found.tokens == parallel.generate(torch.tensor([prompt]), **settings)[0].tolist()
