"""A 4,096-token prefill on slices of a GPU, against the whole GPU unsplit."""

import argparse
import copy
from contextlib import ExitStack

import torch

import shardwise as sw
from common import difference, llama, medians, print_machine, print_times, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=4)
    parser.add_argument("--strategies", nargs="+", default=["auto"])
    given = parser.parse_args()
    devices = f"cuda:0/{given.slices}"
    print_machine()
    model, ids = llama("llama-3-8b", torch.bfloat16, "cuda"), tokens(4096).cuda()
    # A shallow copy has the same weights, and compiling one layer's code serves all layers.
    compiled = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    for layer in compiled.model.layers:
        layer.compile(dynamic=False)
    with torch.no_grad(), ExitStack() as stack:
        sliced = {
            f"Shardwise, {devices}, {each}": stack.enter_context(
                sw.parallelize(model, devices, strategy=each)
            )
            for each in given.strategies
        }
        whole = stack.enter_context(sw.parallelize(model, "cuda:0"))
        models = {**sliced, "Shardwise, whole GPU": whole, "eager": model, "torch.compile": compiled}
        runs = {
            name: lambda each=each: each(ids, use_cache=False, logits_to_keep=1).logits
            for name, each in models.items()
        }
        times = medians(runs, repeats=4)
        for name, run in runs.items():
            error = difference(run(), runs["eager"]())
            print(f"{name}: differs from eager by {error:.3f}")
            assert error < 0.15
        for name, each in sliced.items():
            print(f"{name}: {each.plan.strategy}, predicted {each.plan.predicted_seconds * 1e3:.1f} ms")
    print_times("4,096 tokens", times, next(iter(sliced)))


if __name__ == "__main__":
    main()
