"""Predictions from the presets' data sheets, against our own times on one GPU and against published ones on several.

It needs no GPU. docs/benchmarks.md gives the source of each figure.
"""

import argparse
import statistics
import tempfile
from functools import partial

import peft
import torch
import transformers as tf

import shardwise as sw
from common import SHAPES, tokens
from gpu_experts import SHAPE
from planning import LARGE
from shardwise.compiler.options import opening
from shardwise.hf.model import open_for_plan
from shardwise.serve.forecast import forecast

SMALL, USUAL = (tf.LlamaConfig(**SHAPES[name]) for name in ("llama-3.2-1b", "llama-3-8b"))
LARGE_LLAMA = tf.LlamaConfig(**SHAPES["llama-3-8b"] | LARGE)
TEN_LAYERS = tf.LlamaConfig(**SHAPES["llama-3-8b"] | {"num_hidden_layers": 10})
QWEN_32B = tf.Qwen2Config(
    hidden_size=5120,
    intermediate_size=27648,
    num_hidden_layers=64,
    num_attention_heads=40,
    num_key_value_heads=8,
    vocab_size=152064,
)
DBRX = tf.MixtralConfig(  # the same matrices
    hidden_size=6144,
    intermediate_size=10752,
    num_hidden_layers=40,
    num_attention_heads=48,
    num_local_experts=16,
    num_experts_per_tok=4,
    vocab_size=100352,
)


def mixture(layers):
    return tf.Qwen3MoeConfig(**SHAPE, num_hidden_layers=layers, norm_topk_prob=True)


def empty(config, dtype="bfloat16", quantize=None):
    with tempfile.TemporaryDirectory() as folder:
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained(folder)
        return open_for_plan(folder, dtype, None, quantize)


def served(config, devices, rows, length, quantize=None, strategy="auto"):
    with opening("plan", devices, False, {"strategy": strategy}) as options:
        return forecast(empty(config, quantize=quantize), options, rows, length)


def decoding(config, devices, rows, length, quantize=None):
    return rows / served(config, devices, rows, length, quantize).tokens_per_second


def prefill(config, devices, quantize=None):
    """One call with the whole prompt, as it was measured."""
    example = {"input_ids": tokens(4096, 1), "use_cache": False, "logits_to_keep": 1}
    return sw.plan(empty(config, quantize=quantize), example, devices).predicted_seconds


def latency(config, devices, rows):
    """vLLM's benchmark_latency.py: prompts of 32 tokens, which it takes in one step, and 128 new ones."""
    example = {"input_ids": tokens(32, rows), "use_cache": False, "logits_to_keep": 1}
    first = sw.plan(empty(config), example, devices, strategy="tp").predicted_seconds
    return first + 127 * rows / served(config, devices, rows, 32 + 64, strategy="tp").tokens_per_second


def training(config, devices, rows, length, dtype="bfloat16", lora=0, **options):
    model, ids = empty(config, dtype).train(), tokens(length, rows)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    options |= {"autocast": torch.bfloat16} if lora or dtype == "float32" else {}
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    return sw.plan(model, batch, devices, train=True, **options).predicted_seconds


def fsdp(config, devices, rows, length, **options):
    return partial(training, config, devices, rows, length, **{"master_weights": True} | options)


# Each case's prediction, and the seconds that were measured.
OURS = {
    "H100: 1B, a step under autocast": (partial(training, SMALL, "h100", 4, 2048, "float32"), 0.1381),
    "H100: 10 layers of 8B, a token": (partial(decoding, TEN_LAYERS, "h100", 1, 180), 1.89e-3),
    "H100: the same in int4": (partial(decoding, TEN_LAYERS, "h100", 1, 180, "int4"), 1.10e-3),
    "H100: mixture, a token": (partial(decoding, mixture(12), "h100", 1, 180), 0.955e-3),
    "H100: mixture, prefill": (partial(prefill, mixture(12), "h100"), 18.6e-3),
    "H100: mixture, a step": (partial(training, mixture(4), "h100", 4, 2048, master_weights=False), 0.085),
    "H200: 8B, a step with offload": (
        partial(training, USUAL, "h200", 8, 2048, master_weights=True, memory="71GiB"),
        2.93,
    ),
    "H200: 8B, a token of one row": (partial(decoding, USUAL, "h200", 1, 180), 3.94e-3),
    "H200: the same in FP8": (partial(decoding, USUAL, "h200", 1, 180, "fp8"), 2.98e-3),
    "H200: the same in int4": (partial(decoding, USUAL, "h200", 1, 180, "int4"), 2.56e-3),
    "H200: 70B in int4, a token": (partial(decoding, LARGE_LLAMA, "h200", 1, 180, "int4"), 1 / 66),
    "H200: 8B, a step of 64 rows": (partial(decoding, USUAL, "h200", 64, 228), 64 / 9520),
    "H200: 8B, a step of 128 long rows": (partial(decoding, USUAL, "h200", 128, 1056), 128 / 11970),
    "H200: 8B, the server's first token": (
        lambda: served(USUAL, "h200", 1, 2048).first_token_seconds,
        68.3e-3,
    ),
    "H200: 8B, prefill": (partial(prefill, USUAL, "h200"), 0.1018),
    "H200: the same in FP8 ": (partial(prefill, USUAL, "h200", "fp8"), 0.0703),
    "H200: the same in int4 ": (partial(prefill, USUAL, "h200", "int4"), 0.1071),
}
PUBLISHED = {
    "torchtitan: 8B on 64 A100": (fsdp(USUAL, "a100:64", 64, 8192, strategy="dp,zero=3"), 8192 / 2973),
    "torchtitan: 70B on 64 A100": (
        fsdp(LARGE_LLAMA, "a100:64", 64, 8192, strategy="dp,zero=3,recompute=1"),
        8192 / 331,
    ),
    "NeMo: 70B on 64 H100": (fsdp(LARGE_LLAMA, "h100:64", 128, 8192, strategy="dp=32,cp=2,zero=3"), 18.90),
    "NeMo: LoRA of 70B on 8 H100": (
        fsdp(LARGE_LLAMA, "h100:8", 32, 4096, lora=16, strategy="dp=4,tp=2,zero=3"),
        15.0,
    ),
    "NeMo: LoRA of 32B on 8 H100": (
        fsdp(QWEN_32B, "h100:8", 32, 4096, lora=16, strategy="dp=4,tp=2,zero=3"),
        7.28,
    ),
    "NeMo: Qwen3-30B-A3B on 8 H100": (fsdp(mixture(48), "h100:8", 512, 4096, master_weights=False), 21.773),
    "vLLM: DBRX on 4 H100, 64 rows": (partial(latency, DBRX, "h100:4", 64), 4.446),
    "vLLM: DBRX on 8 H100, 64 rows": (partial(latency, DBRX, "h100:8", 64), 3.347),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["ours", "published"])
    errors = []
    for name, (predict, measured) in (OURS if parser.parse_args().cases == "ours" else PUBLISHED).items():
        try:
            errors.append((predicted := predict()) / measured - 1)
            print(
                f"{name:<36}{measured * 1e3:12,.2f} ms, predicted {predicted * 1e3:12,.2f}{errors[-1]:+7.0%}",
                flush=True,
            )
        except sw.Error as error:
            print(f"{name:<36}{error}", flush=True)
    print(f"The median error is {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
