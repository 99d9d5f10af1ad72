"""The settings of `generate_batch`, and the input that it refuses."""

import itertools

import pytest
import torch
import transformers as tf

import shardwise as sw
from completions import (
    VARIED,
    assert_completes_alike,
    expected_for,
    on,
    prompts_of,
)
from models import VOCABULARY, build


@pytest.fixture(scope="module")
def llama():
    with on(build("llama")) as parallel:
        yield parallel


@pytest.mark.parametrize(
    "settings",
    [
        {"min_new_tokens": 6, "eos_token_id": list(range(3, 80))},
        {"suppress_tokens": list(range(30, 500)), "begin_suppress_tokens": list(range(20))},
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[48], 9.0]]},
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 9, "forced_bos_token_id": 11},
        {"begin_suppress_tokens": list(range(20, VOCABULARY)), "forced_bos_token_id": 11},
        {"forced_eos_token_id": list(range(3, 50))},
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


def test_a_greedy_prompt_among_several_sequences_for_each(llama):
    settings, prompts = {"max_new_tokens": 4, **VARIED}, prompts_of(5, 8)
    found = llama.generate_batch(
        prompts, do_sample=True, temperature=[0, 5.0], num_return_sequences=2, seed=0, **settings
    )
    assert found[0].tokens == found[1].tokens == expected_for(llama.model, prompts[0], **settings)[0]
    assert found[2].tokens != found[3].tokens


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
        ([[5]], {"logit_bias": {5: 1.0}, "num_beams": 2}, "num_beams"),
        ([[0, 5]], {"attention_mask": torch.tensor([[0, 1]])}, "takes no 'attention_mask'"),
        ([[5]], {"inputs_embeds": torch.ones(1, 1, 72)}, "takes no 'inputs_embeds'"),
        ([[5]], {"do_sample": [False]}, "takes one value"),
        ([[5]], {"generation_config": 3}, "must be a `GenerationConfig`"),
        ([[5]], {"temprature": 2}, "temprature"),
    ],
)
def test_bad_input(llama, prompts, settings, message):
    with pytest.raises(sw.Error, match=message):
        llama.generate_batch(prompts, **settings)
    assert llama.generate_batch([]) == []
