"""`generate` against `transformers`."""

import copy
import types

import pytest
import torch

import shardwise as sw
from completions import expected_for, gpt_neo, model_named
from models import VOCABULARY, build, text
from parity import assert_same
from shardwise.control.repeats import Repeats
from shardwise.serve import padded
from shardwise.serve.decoding import Programs
from shardwise.serve.functions import Step
from tests.api.test_architectures import Logits


def on(model, devices="cpu/2", strategy="tp"):
    return sw.parallelize(model, devices, strategy=strategy, inline=True)


@pytest.fixture(scope="module")
def llama():
    with on(build("llama")) as parallel:
        yield parallel


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [
        ("llama", "cpu/4", "tp"),
        ("llama", "cpu/2", "dp"),
        ("llama", "cpu/3", "auto"),
        ("qwen2", "cpu/4", "dp=2,tp=2"),
        ("gpt2", "cpu/3", "tp"),
        ("mistral", "cpu/2", "tp"),
        ("mixtral", "cpu/5", "tp"),
        ("t5", "cpu/3", "tp"),
    ],
)
@pytest.mark.quick_cases(0, 2, 4, 6)
def test_greedy_padded_batch(name, devices, strategy):
    model, inputs = build(name), text(side="right" if name == "t5" else "left")
    ids = inputs["input_ids"]
    # Older releases of transformers penalize the padding too, so it repeats a token of the row.
    inputs["input_ids"] = ids.where(inputs["attention_mask"] == 1, ids[:, -1:])
    # The penalty keeps a random model from repeating one token, which would hide a wrong cache.
    settings = {"max_new_tokens": 14, "repetition_penalty": 3.0}
    with on(model, devices, strategy) as parallel:
        assert torch.equal(parallel.generate(**inputs, **settings), model.generate(**inputs, **settings))
        assert strategy == "auto" or sum(device.flops > 0 for device in parallel.plan.devices) > 1


def test_a_model_that_takes_positions_from_the_length_of_its_cache():
    model, inputs = model_named(gpt_neo), {**text(side="left"), "max_new_tokens": 12}
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))


def test_a_model_that_attends_to_later_tokens_sees_no_filling():
    model, inputs = build("llama"), {**text(1), "max_new_tokens": 8, "repetition_penalty": 3.0}
    model.config.is_causal = False
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        assert torch.equal(parallel.generate(**inputs, seed=0), model.generate(**inputs))
        (completion,) = parallel.generate_batch(
            inputs.pop("input_ids"), max_new_tokens=8, repetition_penalty=3.0
        )
    assert (
        completion.tokens
        == expected_for(model, text(1)["input_ids"][0].tolist(), max_new_tokens=8, repetition_penalty=3.0)[0]
    )


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_model_that_prepares_its_own_inputs(is_subclass):
    def prepare(own, input_ids, **kwargs):
        return usual(own, (input_ids + 1) % VOCABULARY, **kwargs)

    model, ids, settings = build("llama"), text(1)["input_ids"], {"max_new_tokens": 5}
    usual, plain = type(model).prepare_inputs_for_generation, model.generate(ids, **settings)
    if is_subclass:
        model.__class__ = type("Own", (type(model),), {"prepare_inputs_for_generation": prepare})
    else:
        model.prepare_inputs_for_generation = types.MethodType(prepare, model)
    assert not torch.equal(expected := model.generate(ids, **settings), plain)
    with on(model) as parallel:
        assert torch.equal(parallel.generate(ids, **settings), expected)
        assert parallel.generate_batch(ids, **settings)[0].tokens == expected[0, -5:].tolist()
    with sw.controller(sw.distribute(model, "cpu")):
        assert torch.equal(model.generate(ids, **settings), expected)


def test_a_patched_class_runs_for_each_token(monkeypatch):
    model, settings, steps = build("llama"), {**text(1), "max_new_tokens": 8}, []
    usual = type(model.model.norm).forward

    def forward(own, hidden):
        steps.append(own)
        return usual(own, hidden).roll(len(steps), 2)

    monkeypatch.setattr(type(model.model.norm), "forward", forward)
    expected = model.generate(**settings)
    steps.clear()
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**settings), expected)


def test_a_padded_row_gives_what_it_gives_alone(llama):
    inputs, settings = text(side="left"), {"max_new_tokens": 14, "repetition_penalty": 3.0}
    alone = llama.generate(inputs["input_ids"][2:, 4:], **settings)
    assert torch.equal(llama.generate(**inputs, **settings)[2:, 4:], alone)


def test_the_cache_is_split():
    with on(build("llama"), "cpu/3") as parallel:
        parallel.generate(**text(1), max_new_tokens=3)
        for held in parallel._controller.executor.buffers.values():
            assert {tuple(each.shape) for name, each in held.items() if name.endswith("keys")} == {
                (1, 1, 128, 8)
            }


def test_lengths_share_programs_and_leave_nothing_behind(llama):
    for length in (9, 3, 16, 1, 12):
        ids = text(1, length)["input_ids"]
        assert torch.equal(llama.generate(ids, max_new_tokens=5), llama.model.generate(ids, max_new_tokens=5))
        assert len(llama._controller.programs.functions) == 2


@pytest.mark.parametrize("static", [False, True])
def test_a_later_call_records_at_most_the_prefill(monkeypatch, static):
    model, settings, recorded = (
        build("llama"),
        {**text(1), "max_new_tokens": 6, "repetition_penalty": 3.0},
        [],
    )
    record = Step.of
    monkeypatch.setattr(Step, "of", lambda step, *rest: recorded.append(step.__name__) or record(step, *rest))
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True, static=static) as parallel:
        first = parallel.generate(**settings)
        model.lm_head.weight.detach().neg_()
        assert torch.equal(second := parallel.generate(**settings), model.generate(**settings))
    assert not torch.equal(first, second) and recorded == ["prefill", "decode", "prefill"][: 3 - static]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 30.0),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: setattr(model.config, "sliding_window", 17),  # which only decoding reaches
    ],
    ids=["attribute", "module", "config"],
)
@pytest.mark.parametrize(
    ("devices", "inline"),
    [
        ("cpu/2", True),
        ("cpu/2", False),
        pytest.param("cuda:0", True, marks=pytest.mark.gpu),
        pytest.param("cuda:0,cuda:0", False, marks=pytest.mark.gpu),
    ],
)
def test_steps_that_start_early_count_only_for_an_unchanged_model(change, devices, inline, monkeypatch):
    model, settings = build("mistral"), {"max_new_tokens": 40, "repetition_penalty": 3.0}
    model.config.sliding_window, early, guess = 100, [], Programs._guess
    monkeypatch.setattr(Repeats, "has_time", lambda _: True)

    def after_a_slow_recording(programs, earlier):
        earlier.seconds = 1.0  # the measured time would make the count of steps depend on the machine
        guess(programs, earlier)
        early.append(len(programs._under_way))

    monkeypatch.setattr(Programs, "_guess", after_a_slow_recording)
    with sw.parallelize(model, devices, strategy="tp", inline=inline) as parallel:
        for length, ends in ((5, None), (6, None), (7, list(range(50))), (7, None)):
            given = {**text(1, length), **settings, "eos_token_id": ends}
            assert torch.equal(first := parallel.generate(**given), model.generate(**given))
        change(model)
        assert torch.equal(second := parallel.generate(**given), model.generate(**given))
    assert max(early) > 2 and not torch.equal(first, second)


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_length": 12}, {"max_new_tokens": 1}, {"max_new_tokens": 121, "eos_token_id": None}],
    ids=str,
)
def test_lengths(llama, settings):
    inputs = text(side="left")
    assert torch.equal(llama.generate(**inputs, **settings), llama.model.generate(**inputs, **settings))


@pytest.mark.parametrize("extra", [{}, {"min_new_tokens": 4}, {"pad_token_id": 77}], ids=str)
def test_rows_end_at_different_times(llama, extra):
    inputs = text(side="left")
    free = llama.model.generate(**inputs, max_new_tokens=8)[:, 7:]
    settings = {"max_new_tokens": 20, "eos_token_id": [int(free[row, 2 * row]) for row in range(3)], **extra}
    expected = llama.model.generate(**inputs, **settings)
    assert torch.equal(llama.generate(**inputs, **settings), expected)
    assert "min_new_tokens" in extra or expected.shape[1] <= 12


def test_the_mask_is_inferred_from_padding(llama):
    inputs = text(side="left")
    ids = inputs["input_ids"] * inputs["attention_mask"]
    assert torch.equal(llama.generate(ids, max_new_tokens=6), llama.model.generate(ids, max_new_tokens=6))


class Recording:
    def __init__(self):
        self.items, self.ends = [], 0

    def put(self, tokens):
        self.items.append(tokens.tolist())

    def end(self):
        self.ends += 1


def test_the_streamer_gets_what_transformers_gives_it(llama):
    ours, theirs = Recording(), Recording()
    llama.generate(**text(1), max_new_tokens=6, streamer=ours)
    llama.model.generate(**text(1), max_new_tokens=6, streamer=theirs)
    assert (ours.items, ours.ends) == (theirs.items, 1)


def test_a_seed_gives_one_sequence_under_every_plan(llama):
    settings = {**text(side="left"), "do_sample": True, "top_p": 0.9, "max_new_tokens": 10}
    expected = llama.generate(**settings, seed=5)
    assert not torch.equal(llama.generate(**settings, seed=6), expected)
    for devices, strategy in [("cpu", "auto"), ("cpu/3", "dp")]:
        with on(llama.model, devices, strategy) as parallel:
            assert torch.equal(parallel.generate(**settings, seed=5), expected)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(llama.generate(**settings).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5, "top_k": 0},
        {"top_k": 5},
        {"top_k": 0, "top_p": 0.3},
        {"top_k": 20, "top_p": 0.6, "temperature": 0.7, "repetition_penalty": 1.5},
        {"min_p": 0.4},
        {"top_k": 0, "typical_p": 0.2, "temperature": 0.3},
        {"top_k": 30, "typical_p": 0.7, "epsilon_cutoff": 0.04, "temperature": 0.3},
        {"top_k": 0, "eta_cutoff": 0.3, "temperature": 0.3},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(llama, settings):
    ids, draws = text(1, 2)["input_ids"], 1000
    settings = {"do_sample": True, "max_new_tokens": 1, **settings}
    output = llama.model.generate(ids, **settings, output_scores=True, return_dict_in_generate=True)
    chances = output.scores[0][0].softmax(0)
    tokens = [llama.generate(ids, **settings, num_return_sequences=100, seed=n)[:, -1] for n in range(10)]
    counts = torch.cat(tokens).bincount(minlength=VOCABULARY)
    assert not counts[chances == 0].any()
    assert ((counts - draws * chances).abs() <= 4 * (draws * chances).sqrt() + 2).all()


def test_the_generation_config_is_honoured():
    model, inputs = build("llama"), text(1)
    model.generation_config.update(max_new_tokens=4, repetition_penalty=2.0)
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        model.generation_config.num_beams = 3
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        with pytest.raises(sw.Error, match="num_beams=3"):
            parallel.generate(**inputs, seed=1)
        assert parallel.generate(**inputs, num_beams=1).shape == (1, 11)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2, "seed": 1}, "num_beams"),
        ({"no_repeat_ngram_size": -2}, "no_repeat_ngram_size"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"do_sample": True, "temperature": 0}, "do_sample=False"),
        ({"do_sample": True, "top_p": 1.5}, "top_p"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 200}, "context of 128"),
        ({"input_ids": torch.ones(1, 129, dtype=torch.int64)}, "129 tokens.*context holds 128"),
        ({"input_ids": torch.tensor([[5, 999]])}, "out of range.*999"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "at least one token"),
        ({"attention_mask": torch.ones(2, 2)}, "attention_mask"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals_name_their_cause_and_end_the_stream(llama, arguments, message):
    streamer = Recording()
    with pytest.raises(sw.Error, match=message):
        llama.generate(**{"input_ids": text(1)["input_ids"], "streamer": streamer, **arguments})
    assert streamer.ends == 1


@pytest.mark.parametrize(
    ("rows", "settings", "is_paged"),
    [
        (11, {"eos_token_id": list(range(3, 101, 9)), "repetition_penalty": 3.0}, True),
        (2, {"suppress_tokens": list(range(50)), "min_length": 12, "max_length": 15}, True),
        (2, {"stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] > 9] * 2)]}, False),
    ],
)
def test_many_rows_and_rare_settings(llama, rows, settings, is_paged):
    inputs, streamers = text(rows, side="left"), (Recording(), Recording())
    inputs["input_ids"] = inputs["input_ids"].where(
        inputs["attention_mask"] == 1, inputs["input_ids"][:, -1:]
    )
    found, expected = (
        own.generate(**inputs, **settings, streamer=streamer)
        for own, streamer in zip((llama, llama.model), streamers, strict=True)
    )
    assert torch.equal(found, expected) and bool(llama._controller.store.paged) == is_paged
    assert_same(*map(vars, streamers), 0)


def test_a_model_without_a_language_head_is_refused():
    with on(build("resnet")) as parallel, pytest.raises(sw.Error, match="cannot generate"):
        parallel.generate(**text())


@pytest.mark.parametrize("is_read", [True, False])
def test_a_model_that_remembers_the_prompt_outside_its_cache(is_read):
    def remember(norm, _, hidden):
        norm.seen = norm.seen + hidden.sum(1, keepdim=True)
        return hidden + norm.seen if is_read else hidden

    model, ids = build("llama"), text()["input_ids"]
    model.model.norm.register_buffer("seen", torch.zeros(3, 1, 72))
    model.model.norm.register_forward_hook(remember)
    twin = copy.deepcopy(model)
    with on(model) as parallel:
        assert torch.equal(*(own.generate(ids, max_new_tokens=3) for own in (parallel, twin)))
    torch.testing.assert_close(model.model.norm.seen, twin.model.norm.seen, rtol=1e-4, atol=1e-4)


def cache_lengths(parallel):
    held = parallel._controller.store.records.items()
    return {buffer.shape[2] for name, buffer in held if ".keys" in name and "cross" not in name}


def test_a_short_answer_has_a_small_cache_whatever_max_length_allows():
    model, inputs = build("llama"), text(1)
    model.config.max_position_embeddings = model.generation_config.max_length = 2**17
    model.generation_config.eos_token_id = int(model.generate(**inputs, max_new_tokens=5)[0, -1])
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        assert cache_lengths(parallel) == {768}
        assert max(device.peak_bytes for device in parallel.plan.devices) < 2**20


@pytest.mark.parametrize(
    ("name", "devices", "strategy", "inline"),
    [
        ("llama", "cpu/2", "tp", False),
        ("llama", "cpu/2", "pp", True),
        (gpt_neo, "cpu/2", "dp", True),
        ("t5", "cpu/2", "tp", True),
        ("mistral", "cpu/4", "dp=2,tp=2", True),
        ("llama", "cpu/4", "pp=2,tp=2", False),
        ("gpt2", "cpu/2", "cp", True),
        ("mixtral", "cpu/3", "auto", True),
    ],
)
@pytest.mark.quick_cases(0, 2)
def test_the_cache_grows_with_the_answer(small_caches, name, devices, strategy, inline):
    model = model_named(name)
    inputs, logits = text(side="right" if name == "t5" else "left"), Logits()
    settings = {**inputs, "max_new_tokens": 50, "eos_token_id": VOCABULARY, "pad_token_id": 0}
    expected = model.generate(**settings, output_logits=True, return_dict_in_generate=True)
    with sw.parallelize(model, devices, strategy=strategy, inline=inline) as parallel:
        assert torch.equal(parallel.generate(**settings, streamer=logits), expected.sequences)
        assert_same(torch.stack(logits), torch.stack(expected.logits), 1e-4)
        assert cache_lengths(parallel) == {64}
        # A later answer starts small again.
        settings["eos_token_id"] = expected.sequences[:, -48].tolist()
        assert torch.equal(parallel.generate(**settings), model.generate(**settings))
        assert max(cache_lengths(parallel)) <= 16


@pytest.mark.parametrize("numerics", ["fast", "exact"])
@pytest.mark.quick_cases(0)
def test_growing_keeps_the_samplers_state(small_caches, monkeypatch, numerics):
    settings = {
        **text(side="left"),
        "do_sample": True,
        "seed": 3,
        "repetition_penalty": 3.0,
        "max_new_tokens": 24,
    }
    with sw.parallelize(build("llama"), "cpu", numerics=numerics) as parallel:
        settings["eos_token_id"] = int(parallel.generate(**settings, eos_token_id=None)[0, 9])
        grown = parallel.generate(**settings)
        monkeypatch.setattr(padded, "FIRST_ROOM", 24)
        assert grown.shape[1] == 7 + 24 and not grown[0, 10:].any()
        assert torch.equal(grown, parallel.generate(**settings))
