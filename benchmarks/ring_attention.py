"""Causal ring attention on four slices of a GPU, against the fused kernel on all of it. The heads are Llama-3-8B's."""

import argparse

import torch
from torch.nn.functional import scaled_dot_product_attention

import shardwise as sw
from common import difference, medians, print_machine, print_times


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=32768)
    length, model = parser.parse_args().length, Attention()
    print_machine()
    torch.manual_seed(0)
    operands = [
        torch.randn(1, heads, length, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8)
    ]
    with sw.parallelize(model, "cuda:0/4", strategy="cp") as parallel:
        for _ in range(3):
            assert difference(parallel(*operands), model(*operands)) < 1e-2
        times = medians({"Shardwise": lambda: parallel(*operands), "whole GPU": lambda: model(*operands)}, 10)
    print_times(f"{length} tokens", times, "Shardwise")


if __name__ == "__main__":
    main()
