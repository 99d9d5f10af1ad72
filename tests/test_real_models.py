"""Greedy tokens of published models equal those of `transformers`. These tests download them."""

import pytest
import torch
import transformers as tf

import shardwise as sw

PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]


@pytest.mark.parametrize(
    ("name", "devices"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu/2"), ("openai-community/gpt2", "cpu/3")],
)
@pytest.mark.quick_cases(0)
def test_greedy_tokens(name, devices):
    try:
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    tokenizer = tf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = {**tokenizer(PROMPTS, padding=True, return_tensors="pt"), "max_new_tokens": 24}
    with sw.from_pretrained(name, devices, strategy="tp", dtype=torch.float32) as parallel:
        tokens = parallel.generate(**inputs)
        size = sum(each.nbytes for each in model.parameters())
        assert max(device.parameter_bytes for device in parallel.plan.devices) < 0.6 * size
    assert torch.equal(tokens, model.generate(**inputs))
