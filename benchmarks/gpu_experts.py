"""The shape of Qwen3-30B-A3B on one GPU in bfloat16: decoding, prefill, and a step of all weights or of LoRA."""

import argparse
import statistics
from functools import partial

import peft
import torch
import transformers

import shardwise as sw
from common import difference, medians, print_machine, print_times, tokens
from gpu_batches import rates
from gpu_decode import MANY, seconds_for_a_token, worst_shortfall

EXPERTS, CHOICES = 128, 8
SHAPE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOICES,
}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}


def mixture(layers):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        **SHAPE, num_hidden_layers=layers, norm_topk_prob=True, eos_token_id=None
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def inference(layers):
    model, prompt, long, (bandwidth, flops) = (
        mixture(layers),
        tokens(100).cuda(),
        tokens(4096).cuda(),
        rates(),
    )
    used = sum(
        own.numel() * (CHOICES / EXPERTS if own.ndim == 3 else 1) for own in model.model.layers.parameters()
    )
    options = {"logits_to_keep": 1, "use_cache": False}
    with sw.parallelize(model, "cuda:0") as usual, sw.parallelize(model, "cuda:0", static=True) as static:
        assert worst_shortfall(model, static.generate(prompt, max_new_tokens=MANY), 100) < 0.5
        runners = {
            "Shardwise": usual,
            "Shardwise, static": static,
            "transformers": torch.no_grad()(model.forward),
        }
        steps, cases = [], {name: partial(runner, long, **options) for name, runner in runners.items()}
        assert difference(cases["Shardwise"]().logits, cases["transformers"]().logits) < 0.2
        times = medians(
            cases | {"decoding": lambda: steps.append(seconds_for_a_token(static.generate, prompt))}, 3
        )
    del times["decoding"]
    step, limit = statistics.median(steps[-8:]), 2 * (used + model.lm_head.weight.numel()) / bandwidth
    print(
        f"\n{layers} layers, one row: {step * 1e3:.3f} ms a token, {limit / step:.0%} of the bandwidth limit"
    )
    limit = 2 * 4096 * (used + layers * 4096 * 4096) / flops
    print_times(f"Prefill of 4,096 tokens; the limit is {limit * 1e3:.1f} ms", times, "Shardwise, static")


def with_adapters(model):
    config = peft.LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return peft.get_peft_model(model, config)


def training(layers, prepare=lambda model: model):
    """Neither side has master weights."""
    ids, (ours, theirs) = tokens(2048, 4).cuda(), (prepare(mixture(layers)).train() for _ in range(2))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for model in (ours, theirs)]
    compiled = torch.compile(theirs)

    def step(model):
        (loss := model(**batch).loss).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        return loss.item()

    with sw.Trainer(ours, optimizers[0], "cuda:0", master_weights=False) as trainer:
        for peer in (theirs, compiled):
            assert abs(float(trainer.step(batch)) - step(peer)) < 0.02
        cases = {"Shardwise": lambda: float(trainer.step(batch)), "transformers": lambda: step(theirs)}
        times = medians(cases | {"transformers, compiled": lambda: step(compiled)}, 3)
    print_times(f"A training step of {layers} layers on 4 x 2,048 tokens", times, "Shardwise")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    works = {"inference": inference, "training": training, "lora": partial(training, prepare=with_adapters)}
    parser.add_argument("work", choices=works)
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    print_machine()
    works[given.work](given.layers or (12 if given.work == "inference" else 4))


if __name__ == "__main__":
    main()
