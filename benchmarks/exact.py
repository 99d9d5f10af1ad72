"""The speed and the accuracy of exact arithmetic, against PyTorch on the same device.

python benchmarks/exact.py smollm [--threads N]   # on a CPU; downloads SmolLM2, unless --random
python benchmarks/exact.py matmul | llama         # on a GPU
"""

import argparse
import copy
import inspect
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn

import shardwise as sw
from common import difference, llama, medians, noise, pin_to_cores, print_machine, print_times, tokens

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def smollm(arguments):
    pin_to_cores(arguments.threads)
    torch.set_num_threads(arguments.threads)
    if arguments.random:
        model, rows = llama("smollm2-135m"), tokens(arguments.rows * arguments.length)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        # Code and prose that every Python has.
        text = inspect.getsource(argparse)[:8000] + " ".join(topics["types"].split())
        rows = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    rows = rows[0, : arguments.rows * arguments.length].view(-1, 1, arguments.length)
    wide = copy.deepcopy(model).double()
    contenders = {"PyTorch, float32": model}
    contenders["fast"] = sw.parallelize(model, "cpu")
    for digits in arguments.digits:
        contenders[f"exact, {digits} digits"] = sw.parallelize(
            model, "cpu", numerics="exact", digits=digits, compile=arguments.compile
        )
    squares, agreed = dict.fromkeys(contenders, 0.0), dict.fromkeys(contenders, 0.0)
    for ids in rows:
        truth = wide(ids, use_cache=False).logits
        for name, each in contenders.items():
            found = each(ids, use_cache=False).logits
            squares[name] += float((found - truth).square().mean()) / len(rows)
            agreed[name] += float((found.argmax(2) == truth.argmax(2)).double().mean()) / len(rows)
    print(f"\nLogits against float64, {rows.numel()} positions")
    for name in contenders:
        print(f"  {name:<32}RMS error {squares[name] ** 0.5:.1e}, same top token {agreed[name]:.2%}")
    calls = {name: lambda each=each: each(rows[0], use_cache=False) for name, each in contenders.items()}
    print_times(f"Prefill of {arguments.length} tokens", medians(calls, 1, warm_up=1), "PyTorch, float32")


def matmul(arguments):
    model, x = nn.Linear(4096, 4096, bias=False).cuda(), noise(4096, 4096).cuda()
    compare("4096 x 4096 x 4096", model, lambda each: each(x), {}, arguments)


def prefill(arguments):
    model, ids = llama("llama-3.2-1b", device="cuda"), tokens(2048).cuda()
    others = {"PyTorch, bfloat16": copy.deepcopy(model).bfloat16()}
    compare(
        "Llama-1B shape, 2,048 tokens",
        model,
        lambda each: each(ids, use_cache=False).logits,
        others,
        arguments,
    )


def compare(title, model, call, others, arguments):
    contenders = {"PyTorch, float32": model, **others}
    for digits in arguments.digits:
        exact = sw.parallelize(model, "cuda:0", numerics="exact", digits=digits, compile=True)
        contenders[f"exact, {digits} digits"] = exact
        print(f"{digits} digits differ from float32 by {difference(call(exact), call(model)):.1e}")
    calls = {name: lambda each=each: call(each) for name, each in contenders.items()}
    print_times(title, medians(calls, 5), "PyTorch, float32")
    if arguments.work == "matmul":  # a single call also waits for the host's Python
        tens = {name: lambda each=each: [each().shape for _ in range(10)] for name, each in calls.items()}
        print_times("Ten in a row", medians(tens, 3), "PyTorch, float32")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    works = {"smollm": smollm, "matmul": matmul, "llama": prefill}
    parser.add_argument("work", choices=works)
    parser.add_argument("--digits", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--compile", action="store_true", help="fuse on the CPU too")
    parser.add_argument("--random", action="store_true", help="SmolLM2's shape with random weights")
    arguments = parser.parse_args()
    print_machine()
    with torch.no_grad():
        works[arguments.work](arguments)
