"""The time and memory that capturing and planning a training step take, and what is predicted for large clusters."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

import shardwise as sw
from common import llama, pin_to_cores, print_machine, tokens

CLUSTERS = Path(__file__).parents[1] / "examples" / "clusters"
PEAK_FLOPS = 989e12  # of an H100 in bfloat16, without sparsity
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
# The changes to Llama-3-8B, the cluster, and the rows of 8,192 tokens.
CASES = {
    "8B on 64": ({}, "h100-8x8", 128),
    "70B on 512": (LARGE, "h100-64x8", 512),
    "8 layers on 64": ({"num_hidden_layers": 8, "intermediate_size": 4096}, "h100-8x8", 64),
    "80 layers on 64": ({"num_hidden_layers": 80, "intermediate_size": 4096}, "h100-8x8", 64),
}
MIXTURE = "121B mixture on 64"


def model_flops(model, ids):
    """Three forward passes, with half the attention for its causal mask. What is recomputed does not count."""
    config, weights = model.config, sum(each.numel() for each in model.parameters() if each.ndim == 2)
    attention = config.num_hidden_layers * config.hidden_size * ids.shape[1]
    return 6 * ids.numel() * (weights - model.get_input_embeddings().weight.numel() + attention)


def measure(name):
    changes, cluster, rows = CASES[name]
    model, ids = llama("llama-3-8b", device="meta", use_cache=False, **changes).train(), tokens(8192, rows)
    batch, start = {"input_ids": ids, "labels": ids}, time.perf_counter()
    plan = sw.plan(model, batch, CLUSTERS / f"{cluster}.toml", train=True, autocast=torch.bfloat16)
    seconds, size = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    part = model_flops(model, ids) / plan.predicted_seconds / len(plan.devices) / PEAK_FLOPS
    print(
        f"{name:<18}{seconds:6.1f} s{size / 1e9:6.2f} GB   predicted: {plan.predicted_seconds:5.2f} s a step, "
        f"{part:.0%} of peak under {plan.strategy}{',recompute=1' * plan.recompute}"
    )


def measure_mixture():
    """The layers of Qwen3-235B-A22B, of which 48 make 121B."""
    sizes = {
        "hidden_size": 4096,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 48,
        "vocab_size": 151936,
    }
    heads = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(
        **sizes, **heads, num_experts=128, num_experts_per_tok=8, use_cache=False
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids, start = tokens(4096, 128), time.perf_counter()
    plan = sw.plan(model, {"input_ids": ids, "labels": ids}, CLUSTERS / "h100-8x8.toml", train=True)
    print(
        f"{MIXTURE:<18}{time.perf_counter() - start:6.1f} s   "
        f"predicted: {plan.predicted_seconds:5.2f} s a step under {plan.strategy}"
    )


def main():
    """Each case has a process of its own, and an empty cache."""
    print_machine()
    pin_to_cores(2)
    for name in (*CASES, MIXTURE):
        subprocess.run(
            [sys.executable, __file__, name], check=True, env=os.environ | {"SHARDWISE_CACHE": os.devnull}
        )


if __name__ == "__main__":
    if sys.argv[1:] == [MIXTURE]:
        measure_mixture()
    else:
        measure(sys.argv[1]) if sys.argv[1:] else main()
