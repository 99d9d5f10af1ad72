"""Whether plans stay within a cap: each worker's resident peak, beyond that with a model of almost no size."""

from contextlib import ExitStack

import torch

import shardwise as sw
from common import print_machine
from predictions import idle_bytes
from workloads import Running, workloads

DEVICES = "cpu/2"


def main():
    """The cap is what `auto` takes without one, and then 70% of that, if a plan fits."""
    print_machine()
    idle = idle_bytes(DEVICES)
    print(f"{'MiB':<56}{'cap':>6}{'planned':>9}{'measured':>10}")
    for name, make, _ in workloads(False, 2):
        torch.manual_seed(0)
        model, inputs = make()
        free = sw.plan(model, inputs, DEVICES, train="labels" in inputs)
        for part in (1, 0.7):
            cap = int(part * max(each.peak_bytes for each in free.devices))
            with ExitStack() as stack:
                running = Running(stack, model, inputs, DEVICES, memory=cap)
                try:
                    running(), running()
                except sw.Error as error:
                    assert "too little" in str(error), error
                    continue
                plan, held = running.object.plan, max(running.resident_peaks()) - idle["labels" in inputs]
            planned = max(each.peak_bytes for each in plan.devices)
            print(
                f"{name + ', ' + plan.strategy:<56}{cap >> 20:6}{planned >> 20:9}{held >> 20:10}", flush=True
            )


if __name__ == "__main__":
    main()
