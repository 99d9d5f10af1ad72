"""What `quantize=` costs SmolLM2 in perplexity, and what it saves in memory."""

import argparse
import math
from pydoc_data.topics import topics

import torch
import transformers

import shardwise as sw
from common import print_machine

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def perplexity_with_fp8_activations(quantized, batches):
    """What a GPU with FP8 matrix units does with many rows, in eager PyTorch."""

    def rounded(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(
        False
    )
    model.load_state_dict({name: weight.detach().cpu() for name, weight in quantized.state_dict().items()})
    for linear in (own for own in model.model.layers.modules() if isinstance(own, torch.nn.Linear)):
        linear.register_forward_pre_hook(rounded)
    return math.exp(sum(model(ids, labels=ids).loss.item() for ids in batches) / len(batches))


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
            if quantize == "fp8":
                rounding = perplexity_with_fp8_activations(parallel.model, batches)
            size = max(device.parameter_bytes for device in parallel.plan.devices)
        perplexity = math.exp(sum(losses) / len(losses))
        print(
            f"{quantize or 'float32':<8} perplexity {perplexity:.3f}, {size / 2**20:.0f} MiB of weights on a device"
        )
    print(f"fp8 with FP8 activations: perplexity {rounding:.3f}")


if __name__ == "__main__":
    main()
