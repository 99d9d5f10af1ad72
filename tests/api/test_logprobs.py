"""`sw.token_logprobs`."""

import copy

import pytest
import torch
import transformers as tf

import shardwise as sw
from completions import dynamic_rope, switching_rope
from invariance import model_named
from models import DECODER, HEADS, TOKENS, randomized, text
from shardwise.hf import logprobs


@pytest.fixture(autouse=True)
def _in_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "FEWEST_CHUNKED", 0)


def by_definition(model, input_ids, attention_mask):
    rows = []
    for ids, mask in zip(input_ids, attention_mask > 0, strict=True):
        own = ids[mask]
        scores = model(own[None]).logits[0, :-1].log_softmax(1).gather(1, own[1:, None])[:, 0]
        rows.append(torch.zeros(len(ids)).index_put((mask.nonzero()[1:, 0],), scores)[1:])
    return torch.stack(rows)


def capped():
    """Its logits are not those of its head."""
    torch.manual_seed(0)
    config = tf.Gemma2Config(**DECODER, **HEADS, **TOKENS, head_dim=8, final_logit_softcapping=0.5)
    return randomized(tf.Gemma2ForCausalLM(config))


@pytest.mark.parametrize(
    ("name", "strategy"), [("capped", "tp"), ("gpt2", "dp"), ("qwen2", "pp"), ("llama+lora", "tp")]
)
@pytest.mark.quick_cases(0)
def test_scores_and_gradients_are_eagers(name, strategy):
    reference = capped() if name == "capped" else model_named(name)
    model = sw.distribute(copy.deepcopy(reference), "cpu/2", strategy=strategy, inline=True)
    with sw.controller(model) as controller:
        for length, side in ((12, "left"), (19, "right")):
            inputs, weights = text(4, length, side), torch.randn(4, length - 1)
            inputs["attention_mask"][0, 3] = 0
            found, expected = sw.token_logprobs(model, **inputs), by_definition(reference, **inputs)
            for scores in (found, expected):
                (scores * weights).sum().backward()
            torch.testing.assert_close(found.cpu(), expected)
        assert strategy in controller.plan.strategy
    for weight, other in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, other.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [switching_rope, dynamic_rope])
def test_a_rope_that_changes_with_the_length(make):
    model = randomized(make())
    for length in (11, 12, 13, 19):
        inputs = text(1, length)
        torch.testing.assert_close(
            sw.token_logprobs(copy.deepcopy(model), **inputs), by_definition(model, **inputs)
        )


def test_a_row_may_fill_the_context():
    config = tf.GPT2Config(n_positions=14, n_embd=8, n_layer=1, n_head=1, **TOKENS)
    model, inputs = tf.GPT2LMHeadModel(config).eval(), text(2, 14)
    torch.testing.assert_close(sw.token_logprobs(model, **inputs), by_definition(model, **inputs))


def test_it_takes_a_parallel_a_trainer_and_a_trainers_loss():
    model, inputs = model_named("llama"), text(3, 6)
    expected = by_definition(model, **inputs).detach()
    with sw.parallelize(model, "cpu", numerics="exact") as parallel:
        torch.testing.assert_close(sw.token_logprobs(parallel, **inputs), expected)

    def loss(own, batch):
        return -sw.token_logprobs(own, **batch).mean()

    with sw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), "cpu", loss=loss) as trainer:
        assert float(trainer.step(inputs)) == pytest.approx(-float(expected.mean()))
        assert sw.token_logprobs(trainer, **inputs).mean() > expected.mean()


def test_a_step_never_holds_all_logits():
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | {"vocab_size": 2**16}, num_attention_heads=2))
    ids = torch.zeros(8, 257, dtype=torch.int64)
    plan = sw.plan(model, ids, "cpu", train=True, loss=lambda own, batch: sw.token_logprobs(own, batch).sum())
    assert plan.devices[0].peak_bytes < 8 * 256 * 2**16 * 4 * 0.7


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 2]], None, "tensor of token ids"),
        (torch.ones(2, 1).long(), None, "two tokens"),
        (torch.ones(2, 3).long(), torch.ones(2, 2), "attention_mask"),
    ],
)
def test_bad_arguments_are_named(ids, mask, message):
    with pytest.raises(sw.Error, match=message):
        sw.token_logprobs(torch.nn.Identity(), ids, mask)


@pytest.mark.parametrize("name", ["bert", "t5", "bert as a head"])
def test_a_model_that_sees_later_tokens_is_refused(name):
    model = tf.BertLMHeadModel(model_named("bert").config) if name.endswith("head") else model_named(name)
    with pytest.raises(sw.Error, match="no causal language model"):
        sw.token_logprobs(model, **text())
