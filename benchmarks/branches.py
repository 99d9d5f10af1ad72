"""Two equal branches on two devices, against one of those devices. With a GPU they are its halves."""

import argparse
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

import shardwise as sw
from common import difference, medians, noise, pin_to_cores, print_machine, print_times
from one_slice import on_one_slice
from ranks import ranks


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.f, self.g = (
            nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(width, width, False), nn.GELU())))
            for _ in range(2)
        )
        for each in self.parameters():
            nn.init.kaiming_normal_(each)

    def forward(self, a):
        return self.f(a) + self.g(a)


def one_worker(rows, width):
    model, x = Branches(width), noise(rows, width)
    forms = {"PyTorch": model, "Shardwise": sw.parallelize(model, "cpu")}
    return torch.no_grad()(lambda name: float(forms[name](x)[0, 0]))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    gpu = parser.parse_args().gpu
    print_machine()
    rows, width = (8192, 4096) if gpu else (1024, 2048)
    model, x = Branches(width), noise(rows, width)
    with ExitStack() as stack:
        if gpu:
            model, x = model.to("cuda", torch.bfloat16), x.to("cuda", torch.bfloat16)
            others = {"one slice": on_one_slice(lambda: model(x), 2)}
        else:
            one = stack.enter_context(ranks(partial(one_worker, rows, width), pin_to_cores(2)[:1]))
            others = {f"one worker, {name}": partial(one, name) for name in ("PyTorch", "Shardwise")}
        parallel = stack.enter_context(
            sw.parallelize(model, "cuda:0/2" if gpu else "cpu/2", strategy="branch")
        )
        for _ in range(3):
            assert difference(parallel(x), model(x)) < (2e-2 if gpu else 1e-5)
        times = medians({"Shardwise": lambda: parallel(x), **others}, 5 if gpu else 1, rounds=7, warm_up=1)
    print_times(f"2 branches of 8 layers, {rows}x{width}", times, "Shardwise")


if __name__ == "__main__":
    main()
