"""What `quantize=` costs SmolLM2 in perplexity, and what it saves in memory."""

import argparse
import math
from pydoc_data.topics import topics

import torch
import transformers

import shardwise as sw
from common import print_machine

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu/2")
    parser.add_argument("--rows", type=int, default=8, help="of 512 tokens")
    given = parser.parse_args()
    print_machine()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]  # prose that every Python has
    rows = [ids[:512] for ids in tokenizer(texts).input_ids if len(ids) >= 512][: given.rows]
    for quantize in (None, "int8", "fp8", "int4"):
        with sw.from_pretrained(SMOLLM, given.devices, dtype="float32", quantize=quantize) as parallel:
            batches = torch.tensor(rows)[:, None]
            losses = [parallel(ids, labels=ids, use_cache=False).loss.item() for ids in batches]
            size = max(device.parameter_bytes for device in parallel.plan.devices)
        perplexity = math.exp(sum(losses) / len(losses))
        print(
            f"{quantize or 'float32':<8} perplexity {perplexity:.3f}, {size / 2**20:.0f} MiB of weights on a device"
        )


if __name__ == "__main__":
    main()
