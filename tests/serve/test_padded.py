"""The padded engine, which batches the requests for models that cannot be paged."""

import pytest
import torch
import transformers as tf

import shardwise as sw
from completions import VARIED, assert_completes_alike, gpt_neo, model_named, on, prompts_of
from models import TOKENS, VOCABULARY, build, text
from shardwise.planner.search import TooLittleMemory
from shardwise.serve import engine, padded
from tests.api.test_architectures import Logits


@pytest.fixture
def batches(monkeypatch):
    """The count of requests in each batch that has been started."""
    counts, start = [], padded.PaddedEngine._started

    def started(self, batch):
        counts.extend([len(batch.requests)] if batch.requests else [])
        return start(self, batch)

    monkeypatch.setattr(padded.PaddedEngine, "_started", started)
    return counts


@pytest.mark.parametrize(
    ("name", "strategy", "inline"),
    [
        (gpt_neo, "tp", True),
        ("t5", "pp", False),
        ("t5", "dp", True),
        ("t5", "tp", False),
        (gpt_neo, "pp", True),
        (gpt_neo, "dp", False),
    ],
)
@pytest.mark.quick_cases(0, 1, 2)
def test_prompts_of_mixed_lengths_share_a_batch(name, strategy, inline, batches):
    model, prompts = model_named(name), prompts_of(1, 40, 16, 33, 5)
    settings = {"min_new_tokens": 4, "eos_token_id": list(range(0, VOCABULARY, 15)), **VARIED}
    with on(model, strategy=strategy, inline=inline) as parallel:
        assert_completes_alike(parallel, model, prompts, [30, 9, 4, 20, 14], **settings)
        assert batches == [5] and all(device.flops for device in parallel.plan.devices)


@pytest.mark.parametrize(("name", "strategy"), [("t5", "tp"), (gpt_neo, "pp"), ("t5", "dp")])
@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 9, "forced_bos_token_id": 11, "min_length": 9},
        {"sequence_bias": [[[40], 2.0], [[40, 41], 9.0]], "bad_words_ids": [[41, 40], [7]], **VARIED},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.quick_cases(0, 4)
def test_settings_that_restrict_tokens(name, strategy, settings, batches):
    model, ids = model_named(name), torch.tensor(prompts_of(6, 6))
    with on(model, strategy=strategy) as parallel:
        assert_completes_alike(parallel, model, prompts_of(1, 9, 20), [20, 12, 18], **settings)
        found, expected = (own.generate(ids, max_new_tokens=20, **settings) for own in (parallel, model))
        assert torch.equal(found, expected) and not torch.equal(found, model.generate(ids, max_new_tokens=20))
        assert batches == [3, 2] and all(device.flops for device in parallel.plan.devices)


def test_a_hook_goes_with_restrictions_and_logits():
    model, logits, calls = build("llama"), Logits(), []
    settings = {**text(side="left"), "max_new_tokens": 6, "no_repeat_ngram_size": 1, "eos_token_id": None}
    settings["attention_mask"].fill_(1)
    expected = model.generate(**settings)
    model.register_forward_hook(lambda *_: calls.append(None))
    with on(model) as parallel:
        assert torch.equal(parallel.generate(**settings, streamer=logits), expected)
    assert len(calls) == len(logits) == 6


def test_a_stop_string_ends_only_its_row(folder, batches):
    model, ids, tokenizer = (
        build("llama"),
        torch.tensor(prompts_of(5, 5)),
        tf.AutoTokenizer.from_pretrained(folder),
    )
    settings = {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 0, **VARIED}
    expected = model.generate(ids, **settings)
    stop, expected[0, 10:] = tokenizer.decode(expected[0, 8:10]), 0
    with on(model) as parallel:
        assert torch.equal(
            parallel.generate(ids, **settings, stop_strings=stop, tokenizer=tokenizer), expected
        )
    assert batches == [2]


@pytest.mark.parametrize(("name", "numerics"), [(gpt_neo, "fast"), ("llama", "exact"), ("t5", "exact")])
@pytest.mark.quick_cases(0, 1)
def test_each_request_gets_what_the_loop_of_transformers_gives_it_alone(name, numerics, batches, monkeypatch):
    settings = {
        "max_new_tokens": [2, 6, 5, 4],
        "temperature": [0.7, 0, 1.5, 1.0],
        "top_k": [3, 0, 0, 0],
        "top_p": [1.0, 1.0, 0.6, 1.0],
        "min_p": [0.0, 0.0, 0.0, 0.2],
        "seed": [1, 2, 3, 2**62],
        "do_sample": True,
        "logit_bias": {8: 1.5},
    }
    with sw.parallelize(
        model_named(name), "cpu/2", strategy="tp", numerics=numerics, inline=True
    ) as parallel:
        together = parallel.generate_batch(prompts_of(4, 20, 9, 2), **settings)
        monkeypatch.setattr(engine, "_kinds", lambda *_: [engine.SERIAL])
        alone = parallel.generate_batch(prompts_of(4, 20, 9, 2), **settings)
    assert batches == ([1, 2, 1] if numerics == "exact" else [4])
    for one, other in zip(together, alone, strict=True):
        assert one.tokens == other.tokens
        assert one.logprobs == pytest.approx(other.logprobs, rel=0, abs=0 if numerics == "exact" else 2e-4)


def test_penalties_that_count_more_tokens_than_the_narrowest_list_of_biases():
    model, (prompt,) = model_named("t5"), prompts_of(6)
    with on(model) as parallel:
        (found,) = parallel.generate_batch(
            [prompt], max_new_tokens=90, eos_token_id=None, presence_penalty=2, frequency_penalty=2
        )
    read = torch.tensor([[model.generation_config.decoder_start_token_id, *found.tokens[:-1]]])
    made = torch.nn.functional.one_hot(torch.tensor(found.tokens), VOCABULARY)
    logits, counts = model(torch.tensor([prompt]), decoder_input_ids=read).logits[0], made.cumsum(0) - made
    assert found.tokens == (logits - 2 * counts - 2 * (counts > 0)).argmax(1).tolist()
    assert len(set(found.tokens)) > 64


def test_a_request_whose_padding_fills_the_context_goes_on_in_the_next_batch(batches):
    model = model_named(gpt_neo)
    model.config.max_position_embeddings = 48
    with on(model) as parallel:
        assert_completes_alike(parallel, model, prompts_of(40, 3), [8, 45], eos_token_id=None, **VARIED)
    assert batches == [2, 1]


def test_a_model_that_takes_no_positions_is_not_padded_on_the_left(batches):
    model = model_named(
        lambda: tf.BloomForCausalLM(tf.BloomConfig(vocab_size=VOCABULARY, hidden_size=32, **TOKENS))
    )
    with on(model, strategy="dp") as parallel:
        assert_completes_alike(parallel, model, prompts_of(5, 9, 5), [4, 3, 6], **VARIED)
    assert batches == [2, 1]


def test_lengths_and_counts_of_rows_share_programs(batches, monkeypatch):
    monkeypatch.setattr(padded, "MOST_ROWS", 4)
    programs = []
    with on(model := model_named("t5")) as parallel:
        for lengths in ((3, 9, 4), (16, 1, 2, 7), (5, 6, 7, 8, 9, 10, 11)):
            assert_completes_alike(parallel, model, prompts_of(*lengths), lengths, **VARIED)
            programs.append(set(parallel._controller.programs.functions))
    assert batches == [3, 4, 4, 3] and programs == programs[:1] * 3


def test_a_batch_that_does_not_fit_is_halved(batches):
    model, prompts = model_named("t5"), prompts_of(*range(3, 19))
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True, memory="2MiB") as parallel:
        with pytest.raises(TooLittleMemory):
            parallel.generate(torch.tensor(prompts_of(*[9] * 16)), max_new_tokens=3)
        assert_completes_alike(parallel, model, prompts, [3] * 16, **VARIED)
    assert batches[1] == 16 and 1 < batches[-1] < 16


def test_a_finished_row_is_fed_token_zero():
    """Receipts hash its logits."""
    model, ids, logits = build("llama"), torch.tensor(prompts_of(5, 5)), Logits()
    end = int(model.generate(ids, max_new_tokens=2, **VARIED)[0, -1])
    with on(model) as parallel:
        found = parallel.generate(
            ids, max_new_tokens=5, eos_token_id=end, pad_token_id=7, streamer=logits, **VARIED
        )
    assert found[0, 6:].tolist() == [end, 7, 7, 7]
    expected = model(torch.tensor([[*found[0, :6], 0, 0, 0]])).logits[0, 4:]
    torch.testing.assert_close(torch.stack(logits)[:, 0], expected, rtol=0, atol=1e-4)
