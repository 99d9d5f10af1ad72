"""`generate_batch` against `transformers`, which answers one prompt at a time."""

import copy
import itertools
import random

import peft
import pytest
import torch
import transformers as tf

import shardwise as sw
from models import DECODER, HEADS, TOKENS, VOCABULARY, build, randomized, text
from shardwise.kernels.paged import write_slots, write_slots_
from shardwise.serve import engine, sizing
from shardwise.serve.scheduler import Limits
from steps import batch_for, sgd

# The penalty keeps a random model from repeating one token, which would hide a wrong cache.
VARIED = {"repetition_penalty": 3.0}


def on(model, devices="cpu/2", strategy="tp", inline=True):
    return sw.parallelize(model, devices, strategy=strategy, inline=inline)


def prompts_of(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def expected_for(model, prompt, **settings):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_logits=True, **settings
    )
    tokens = output.sequences[0, -len(output.logits) :]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0].tolist()


def assert_completes_alike(runner, model, prompts, counts, tolerance=2e-4, **settings):
    found = runner.generate_batch(prompts, max_new_tokens=counts, **settings)
    for completion, prompt, count in zip(found, prompts, counts, strict=True):
        tokens, logprobs = expected_for(model, prompt, max_new_tokens=count, **settings)
        assert completion.tokens == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=tolerance)
        assert completion.finish_reason == "stop" or len(tokens) == count
    return found


@pytest.fixture
def engines(monkeypatch):
    """The paged engines that have been opened. Their steps are short, so that prompts come in chunks."""
    opened, start = [], engine.PagedEngine.__init__
    monkeypatch.setattr(
        engine.PagedEngine, "__init__", lambda self, *given: opened.append(self) or start(self, *given)
    )
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(sizing, name, Limits(rows=4, tokens=24))
    return opened


@pytest.fixture(scope="module")
def llama():
    with on(build("llama")) as parallel:
        yield parallel


def mixed_windows():
    sizes = {**DECODER, **HEADS, **TOKENS, "head_dim": 8, "sliding_window": 20}
    config = tf.Gemma2Config(**sizes, attn_logit_softcapping=0.05, attn_implementation="eager")
    return tf.Gemma2ForCausalLM(config)


def with_sinks():
    sizes = {**DECODER, **HEADS, **TOKENS, "head_dim": 8, "sliding_window": 9}
    return tf.GptOssForCausalLM(tf.GptOssConfig(**sizes, num_local_experts=4, num_experts_per_tok=2))


def latent():
    sizes = {
        **DECODER,
        **TOKENS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
    }
    widths = {
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 6,
    }
    return tf.DeepseekV3ForCausalLM(tf.DeepseekV3Config(**sizes, **widths))


def one_key_head():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, **HEADS | {"num_key_value_heads": 1}, **TOKENS))


def model_named(name):
    torch.manual_seed(0)
    return randomized(name()) if callable(name) else build(name)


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
    (start,), added, add = prompts_of(50), [], engine.PagedEngine.add
    monkeypatch.setattr(
        engine.PagedEngine, "add", lambda self, request: added.append(request) or add(self, request)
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
    "settings",
    [
        {"min_new_tokens": 6, "eos_token_id": list(range(3, 80))},
        {"suppress_tokens": list(range(30, 500)), "begin_suppress_tokens": list(range(20))},
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[48], 9.0]]},
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 9, "forced_bos_token_id": 11},
        {"sequence_bias": [[[40], 2.0], [[40, 41], 9.0]], "bad_words_ids": [[41, 40], [7]], **VARIED},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_restrict_tokens(llama, settings):
    found = assert_completes_alike(llama, llama.model, prompts_of(1, 9, 20), [12] * 3, **settings)
    assert found != llama.generate_batch(prompts_of(1, 9, 20), max_new_tokens=12)


def test_the_penalties_and_biases_of_openai(llama):
    (prompt,), bias = prompts_of(6), {8: 1.5, 9: -100}
    (found,) = llama.generate_batch(
        [prompt],
        max_new_tokens=25,
        eos_token_id=None,
        logit_bias=bias,
        frequency_penalty=0.3,
        presence_penalty=0.4,
    )
    logits = llama.model(torch.tensor([prompt + found.tokens])).logits[0, 5:-1].detach()
    made = torch.nn.functional.one_hot(torch.tensor(found.tokens), VOCABULARY)
    counts = made.cumsum(0) - made
    logits[:, list(bias)] += torch.tensor(list(bias.values()))
    assert found.tokens == (logits - 0.3 * counts - 0.4 * (counts > 0)).argmax(1).tolist()


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 0, "top_p": 0.8}, {"top_k": 5, "min_p": 0.3, "temperature": 2.0}]
)
def test_one_seed_draws_as_generate_does(llama, settings):
    prompts = prompts_of(7, 7)
    settings |= {
        "do_sample": True,
        "seed": 5,
        "max_new_tokens": 9,
        "num_return_sequences": 2,
        "eos_token_id": None,
    }
    expected = llama.generate(torch.tensor(prompts), **settings)[:, 7:].tolist()
    assert [completion.tokens for completion in llama.generate_batch(prompts, **settings)] == expected


def test_a_request_does_not_depend_on_its_neighbours(llama):
    own = {
        "max_new_tokens": [2, 6, 10, 8],
        "temperature": [0.7, 0, 1.5, 1.0],
        "top_k": [3, 0, 0, 0],
        "top_p": [1.0, 1.0, 0.6, 1.0],
        "min_p": [0.0, 0.0, 0.0, 0.2],
        "seed": [1, 2, 3, 2**62],
    }
    prompts = prompts_of(4, 30, 9, 2)

    def tokens(order):
        settings = {name: [values[at] for at in order] for name, values in own.items()}
        found = llama.generate_batch([prompts[at] for at in order], do_sample=True, **settings)
        return [completion.tokens for completion in found]

    alone = [tokens([at])[0] for at in range(4)]
    assert alone[1] == expected_for(llama.model, prompts[1], max_new_tokens=6)[0]
    for order in [(0, 3), (0, 1), *itertools.islice(itertools.permutations(range(4)), 0, None, 5)]:
        assert tokens(order) == [alone[at] for at in order]


def test_a_stop_string_over_two_tokens(llama, folder):
    (prompt,), tokenizer = prompts_of(5), tf.AutoTokenizer.from_pretrained(folder)
    (whole,) = llama.generate_batch([prompt], max_new_tokens=9, **VARIED)
    stop = tokenizer.decode(whole.tokens[3:5])[1:]
    (cut,) = llama.generate_batch(
        [prompt], max_new_tokens=9, stop_strings=stop, tokenizer=tokenizer, **VARIED
    )
    assert (cut.tokens, cut.finish_reason) == (whole.tokens[:5], "stop")
    across = {"stop_strings": tokenizer.decode([prompt[-1], whole.tokens[0]]), "tokenizer": tokenizer}
    assert llama.generate_batch([prompt], **across, **VARIED)[0].tokens == whole.tokens[:1]


def recurrent():
    return tf.MambaForCausalLM(
        tf.MambaConfig(vocab_size=VOCABULARY, hidden_size=24, num_hidden_layers=2, **TOKENS)
    )


def hybrid():
    widths = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    layers = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    return tf.Qwen3_5ForCausalLM(tf.Qwen3_5TextConfig(**DECODER, **HEADS, **TOKENS, **widths, **layers))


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


def switching_rope():
    factors = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [5.0] * 4,
        "rope_theta": 1e4,
    }
    sizes = {**DECODER, **HEADS, **TOKENS, "original_max_position_embeddings": 12}
    return tf.Phi3ForCausalLM(tf.Phi3Config(**sizes, rope_parameters=factors))


@pytest.mark.parametrize("owns", [False, True])
@pytest.mark.parametrize("name", [switching_rope, "t5"])
@pytest.mark.quick_cases(0, 3)
def test_a_model_that_cannot_be_paged(name, owns, engines):
    twin = copy.deepcopy(model := model_named(name))
    runner = sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) if owns else on(model)
    with runner:
        assert_completes_alike(runner, twin, prompts_of(9, 4), [6, 3], **VARIED)
        assert not engines and all(device.flops for device in runner.plan.devices)


def test_an_answer_that_crosses_the_switch_of_its_rope():
    model, ids = model_named(switching_rope), torch.tensor(prompts_of(9, 9))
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


def test_an_adapter_that_adds_to_the_prompt():
    model = peft.get_peft_model(
        build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    settings = {"input_ids": torch.tensor(prompts_of(5)), "max_new_tokens": 4, **VARIED}
    with on(model) as parallel:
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


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("some text", {}, "`prompts` must be a list"),
        (["some text"], {}, "prompt 0: a prompt must be a list of token ids"),
        ([5, 6], {}, "prompt 0: a prompt must be a list"),
        ([[5], []], {}, "prompt 1: a prompt must be"),
        ([[5, 1.5]], {}, "prompt 0: a prompt must be"),
        ([[5, VOCABULARY]], {}, "101 is none of them"),
        ([[5] * 128], {}, "context holds 128"),
        ([[5]], {"max_new_tokens": [1, 2]}, "2 values for 1 prompts"),
        ([[5]], {"max_new_tokens": [0]}, "max_new_tokens=0 is invalid"),
        ([[5]], {"stop_strings": ["a"]}, "pass `tokenizer`"),
        ([[5]], {"logit_bias": {500: 1.0}}, "logit_bias has the token 500"),
        ([[5]], {"logit_bias": {5: float("nan")}}, "logit_bias is invalid"),
        ([[5]], {"return_dict_in_generate": True}, "return_dict_in_generate"),
        ([[5]], {"do_sample": [False]}, "takes one value"),
        ([[5]], {"generation_config": 3}, "must be a `GenerationConfig`"),
        ([[5]], {"temprature": 2}, "temprature"),
    ],
)
def test_bad_input(llama, prompts, settings, message):
    with pytest.raises(sw.Error, match=message):
        llama.generate_batch(prompts, **settings)
    assert llama.generate_batch([]) == []
