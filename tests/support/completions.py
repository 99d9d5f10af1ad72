"""Prompts, models with unusual caches, and the completions that `transformers` gives for one prompt at a time."""

import random

import pytest
import torch
import transformers as tf

import shardwise as sw
from models import DECODER, HEADS, TOKENS, VOCABULARY, build, randomized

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
    beams = output.beam_indices[0] if "beam_indices" in output else 0
    return tokens.tolist(), torch.stack(output.logits).log_softmax(2)[
        range(len(tokens)), beams, tokens
    ].tolist()


def assert_completes_alike(runner, model, prompts, counts, tolerance=2e-4, **settings):
    found = runner.generate_batch(prompts, max_new_tokens=counts, **settings)
    for completion, prompt, count in zip(found, prompts, counts, strict=True):
        tokens, logprobs = expected_for(model, prompt, max_new_tokens=count, **settings)
        assert completion.tokens == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=tolerance)
        assert completion.finish_reason == "stop" or len(tokens) == count
    return found


def model_named(name):
    torch.manual_seed(0)
    return randomized(name()) if callable(name) else build(name)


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


def gpt_neo():
    sizes = {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "window_size": 4, "vocab_size": VOCABULARY}
    config = tf.GPTNeoConfig(**sizes, **TOKENS, attention_types=[[["global", "local"], 1]])
    return tf.GPTNeoForCausalLM(config)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    sizes = {**DECODER, **HEADS, **TOKENS, "max_position_embeddings": 12}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, rope_parameters=rope))


def switching_rope():
    factors = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [5.0] * 4,
        "rope_theta": 1e4,
    }
    sizes = {**DECODER, **HEADS, **TOKENS, "original_max_position_embeddings": 12}
    return tf.Phi3ForCausalLM(tf.Phi3Config(**sizes, rope_parameters=factors))
