"""A training step of a Llama-3.2-1B shape under bfloat16 autocast, against `torch.compile` with fused AdamW."""

import argparse

import torch
import transformers

import shardwise as sw
from common import llama, medians, print_machine, print_times, seconds, tokens

STEPS = 8  # in a row, so that the host runs ahead of the GPU as it does in training


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def causal_attention(module, query, key, value, mask, scaling, **_):
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=True
    )
    return result.transpose(1, 2), None


def compiled_step(model, batch):
    """Left to itself, `transformers` gives a compiled model a dense mask, and so slower attention."""
    transformers.AttentionInterface.register("causal", causal_attention)
    model.set_attn_implementation("causal")
    optimizer, compiled = adamw(model), torch.compile(model)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cuda:0", help="the peer always has the whole GPU")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    given = parser.parse_args()
    print_machine()
    ids = tokens(given.length, given.rows).cuda()
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    model, peer = (llama("llama-3.2-1b", device="cuda").train() for _ in range(2))
    options = {"strategy": given.strategy, "autocast": torch.bfloat16}
    with sw.Trainer(model.cpu(), adamw(model), given.devices, **options) as trainer:
        steps = {"Shardwise": lambda: trainer.step(batch), "torch.compile": compiled_step(peer, batch)}
        losses = {name: [] for name in steps}
        for name, step in steps.items():
            first = seconds(lambda name=name, step=step: losses[name].append(float(step())))
            losses[name] += [float(step()) for _ in range(4)]
            print(f"{name}: first step {first:.0f} s, losses {losses[name]}", flush=True)
            torch.cuda.empty_cache()
        torch.testing.assert_close(*losses.values(), rtol=5e-3, atol=0)
        runs = {
            name: lambda step=step: float([step() for _ in range(STEPS)][-1]) for name, step in steps.items()
        }
        times = {name: each / STEPS for name, each in medians(runs, 2, warm_up=1).items()}
        print_times(
            f"{given.rows}x{given.length} tokens, {given.devices}, {trainer.plan.strategy}",
            times,
            "Shardwise",
        )


if __name__ == "__main__":
    main()
