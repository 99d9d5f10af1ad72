"""Quantized weights on one GPU: the 8B shape against our own bfloat16, and the 70B shape in int4."""

import argparse
import contextlib
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file

import shardwise as sw
from common import difference, llama, medians, print_machine, print_times, seconds, tokens
from gpu_decode import MANY, seconds_for_a_token, worst_shortfall
from planning import LARGE
from shardwise.hf.narrow import INT4_BLOCK, KINDS
from shardwise.kernels.quantized import dequantize, to_codes

PROMPT = 32
GROUPS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
PACKED |= {
    "quantization_status": "compressed",
    "config_groups": {"all": {"targets": ["Linear"], "weights": GROUPS}},
}


def rounded(quantize):
    """The model that `quantize` stands for, in eager PyTorch."""
    model = llama("llama-3-8b", torch.bfloat16, "cuda").requires_grad_(False)
    for weight in (own for own in model.model.layers.parameters() if quantize and own.ndim == 2):
        kind, is_int4 = KINDS[quantize], quantize == "int4"
        codes, scales, zeros = to_codes(weight, kind, INT4_BLOCK if is_int4 else weight.shape[1])
        weight.copy_(dequantize(codes, scales, zeros if is_int4 else None, None, kind, weight.dtype))
    return model


def save_in_parallel(folder, model, tensors=None):
    """A file for each tensor."""
    tensors = tensors or model.state_dict()
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda name: save_file({name: tensors[name]}, folder / f"{name}.safetensors"), tensors))
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder)


def small(folder):
    save_in_parallel(folder, llama("llama-3-8b", torch.bfloat16, "cuda"))
    cases, long, options = {}, tokens(4096).cuda(), {"logits_to_keep": 1, "use_cache": False}
    steps, prompt = {}, tokens(PROMPT).cuda()
    with contextlib.ExitStack() as stack:
        for name in ("bfloat16", "fp8", "int4"):
            quantize = name if name in KINDS else None
            parallel = stack.enter_context(
                sw.from_pretrained(folder, "cuda:0", quantize=quantize, static=True)
            )
            steps[name] = []
            cases[name, "decoding"] = lambda own=parallel, name=name: steps[name].append(
                seconds_for_a_token(own.generate, prompt)
            )
            cases[name, "prefill"] = partial(parallel, long, **options)
            loading, model = seconds(cases[name, "decoding"]), rounded(quantize)
            assert worst_shortfall(model, parallel.generate(prompt, max_new_tokens=MANY), PROMPT) < 0.5
            error = difference(cases[name, "prefill"]().logits, model(long, **options).logits)
            print(
                f"{name}: the first call takes {loading:.0f} s; logits differ from eager's by {error:.1%}",
                flush=True,
            )
            del model
        times = medians(cases, 2, rounds=2, warm_up=1)
    print_times("One token", {name: statistics.median(own[-4:]) for name, own in steps.items()}, "fp8")
    print_times("Prefill of 4,096 tokens", {name: times[name, "prefill"] for name in steps}, "fp8")


def save_large(folder):
    """Random codes in the layout of compressed-tensors. All layers are alike."""
    model, layer = llama("llama-3-8b", torch.bfloat16, "meta", **LARGE), {}
    for name, weight in model.model.layers[0].named_parameters():
        if weight.ndim == 1:
            layer[name] = torch.ones_like(weight, device="cpu")
            continue
        rows, terms = weight.shape
        codes = torch.randint(1, 16, (2, rows, terms // 2), dtype=torch.uint8, device="cuda")
        layer[f"{name}_packed"] = (codes[0] | codes[1] << 4).view(torch.int32).cpu()
        layer[f"{name}_scale"] = torch.full((rows, terms // 128), 0.002, dtype=weight.dtype)
        layer[f"{name}_shape"] = torch.tensor(weight.shape)
    tensors = {
        f"model.layers.{at}.{name}": part
        for at in range(len(model.model.layers))
        for name, part in layer.items()
    }
    others = ((name, own) for name, own in model.named_parameters() if ".layers." not in name)
    tensors |= {name: torch.randn_like(own, device="cuda") / 50 + (own.ndim == 1) for name, own in others}
    model.config.quantization_config = PACKED
    save_in_parallel(folder, model, tensors)


def generation(folder):
    save_large(folder)
    with sw.from_pretrained(folder, "cuda:0") as parallel:
        decode = partial(seconds_for_a_token, parallel.generate, tokens(PROMPT).cuda())
        print(f"The first call takes {seconds(decode):.0f} s", flush=True)
        print(f"70B in int4, one row: {1 / decode():.1f} tokens/s", flush=True)


def qlora(folder):
    save_large(folder)
    ids, losses = tokens(2048), []
    with sw.Trainer.from_pretrained(
        folder,
        lambda model: torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-4),
        "cuda:0",
        prepare=lambda model: peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")),
        memory="71GiB",  # what a step may use of an H100
    ) as trainer:

        def step():
            losses.append(float(trainer.step({"input_ids": ids, "labels": ids, "use_cache": False})))

        print(f"The first QLoRA step takes {seconds(step):.0f} s\n{trainer.plan}", flush=True)
        taken = medians({"step": step}, 2, rounds=1, warm_up=1)["step"]
        print(f"A QLoRA step on 2,048 tokens: {2048 / taken:,.0f} tokens/s", flush=True)
    assert losses[-1] < losses[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    works = {"8b": small, "70b": generation, "70b-qlora": qlora}
    parser.add_argument("work", choices=works)
    measure = works[parser.parse_args().work]
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    main()
