"""The first rank's share of a plan for several GPUs, run alone without its transfers, against its prediction."""

import argparse
import itertools
import statistics
from dataclasses import replace
from functools import cache, partial

import torch

from common import llama, medians, print_machine, tokens
from shardwise.backends.background import Fusing
from shardwise.capture.autocast import Autocast
from shardwise.capture.structure import flatten
from shardwise.cluster.parse import parse_cluster
from shardwise.compiler.compile import capture
from shardwise.compiler.compiler import Compiler, OptimizerNeeds
from shardwise.compiler.options import opening
from shardwise.runtime.local_executor import LocalExecutor
from shardwise.runtime.transport import Channel, Transport

RUNS = 4  # in a row, so that the host runs ahead
# Whether it trains, the count of GPUs, the strategy, the rows, and their length.
CASES = {
    "prefill, tp=2": (False, 2, "tp", 1, 4096),
    "prefill, tp=8": (False, 8, "tp", 1, 4096),
    "gradients, tp=4": (True, 4, "tp", 2, 2048),
    "gradients, zero=3": (True, 8, "dp,zero=3", 8, 2048),
}


def filled(shape, dtype, device):
    """As weights are at first, since a GPU multiplies zeros faster."""
    tensor = torch.ones(shape, dtype=dtype, device=device)
    return tensor.normal_(std=0.02) if dtype.is_floating_point and tensor.ndim > 1 else tensor


class Absent(Channel):
    """It gives what it was given, or else numbers of the right shape."""

    def __init__(self, transfer, arrived):
        self.value, self.arrived = transfer.result, arrived

    def start(self, source):
        self.source = source

    def wait(self):
        source, self.source = self.source, None
        return (
            source if source.shape == self.value.shape else self.arrived(self.value.shape, self.value.dtype)
        )


class NoPeers(Transport):
    def __init__(self, device):
        self.arrived = cache(partial(filled, device=device))

    def channels(self, program):
        return [Absent(transfer, self.arrived) for _, transfer in program.starts]

    def finish(self):
        pass


def compiled(shape, devices, strategy, trains, ids):
    model = llama(shape, torch.bfloat16, "meta").train(trains)
    names = [name for name, _ in model.named_parameters()]
    with opening("plan", devices, False, {"strategy": strategy}) as options:
        compiler, fused = Compiler(model, options), not options.cluster.is_cpu

        def call(model, ids):
            if trains:
                return model(input_ids=ids, labels=ids, use_cache=False).loss
            return model(input_ids=ids, use_cache=False, logits_to_keep=1).logits

        given = model, *flatten(((ids,), {}), "the batch"), call, Autocast(), options.numerics
        if not trains:
            return compiler.compile(capture(*given), fused=fused)
        needs = OptimizerNeeds(dict.fromkeys(names, 2))
        return compiler.compile_step(capture(*given, names), needs, fused=fused)


def measured(executable, ids, device):
    """The seconds of the program without its optimizer's step."""
    program = replace(executable.programs[0], ending=None)
    executor = LocalExecutor({0: device}, NoPeers(device.torch_device))
    for computation in program.computations:
        for name, value in computation.state_inputs.items():
            executor.buffers[0][name] = filled(value.shape, value.dtype, device.torch_device)
    executor.load(0, [program], Fusing.AT_ONCE if device.torch_device.type == "cuda" else Fusing.NEVER)
    arguments = executable.arguments([ids.to(device.torch_device)])

    def run():
        with torch.inference_mode():
            for _ in range(RUNS):
                executor.runners[0].run(arguments, None, False)

    taken = medians({"share": run}, 3, rounds=1, warm_up=1)["share"] / RUNS
    executor.close()
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", help="the name of this GPU among the known cards, such as h100")
    parser.add_argument("--shape", default="llama-3-8b")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given, errors = parser.parse_args(), []
    print_machine()
    (device,) = parse_cluster("cuda:0").devices
    for name in given.cases:
        trains, count, strategy, rows, length = CASES[name]
        ids = tokens(length, rows)
        executable = compiled(given.shape, f"{given.card}:{count}", strategy, trains, ids)
        before = itertools.takewhile(
            lambda own: own.kind != "optimizer", executable.plan.forecast.timeline[0]
        )
        predicted = sum(own.stop - own.start for own in before if own.kind == "compute")
        errors.append(predicted / (taken := measured(executable, ids, device)) - 1)
        print(
            f"{name:<20}{taken * 1e3:9.2f} ms, predicted {predicted * 1e3:9.2f}{errors[-1]:+7.0%}", flush=True
        )
    print(f"The median error is {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
