"""What each of four workers holds in a training step, at each ZeRO stage, against one device."""

import gc
import os
import tempfile
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardwise as sw
from common import llama, print_machine, tokens


class Probe:
    """Travels with the optimizer. Where it arrives, each step notes all the tensors that the process holds."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return arrive, (self.folder, os.getpid())


def arrive(folder, caller):
    def note(optimizer, *_):
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        tensors += [each.grad for group in optimizer.param_groups for each in group["params"]]
        # Memory that cannot be resized is the exchange between the workers.
        memories = (each.untyped_storage() for each in tensors)
        held = sum({each.data_ptr(): each.nbytes() for each in memories if each.resizable()}.values())
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        Path(folder, str(os.getpid())).write_text(f"{held} {int(status['VmHWM'].split()[0]) * 1024}")

    if os.getpid() != caller:
        register_optimizer_step_post_hook(note)


def measure(model, batch, strategy):
    """The most bytes of tensors at the optimizer's step, and the highest peak of resident memory, of any worker."""
    with tempfile.TemporaryDirectory() as folder:
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.probe = Probe(folder)
        with sw.Trainer(model, optimizer, "cpu/4", strategy=strategy) as trainer:
            losses = [float(trainer.step(batch)) for _ in range(3)]
            found = [map(int, each.read_text().split()) for each in Path(folder).iterdir()]
    return *map(max, zip(*found, strict=True)), losses, max(each.peak_bytes for each in trainer.plan.devices)


def main():
    print_machine()
    ids = tokens(64, 4)
    batch = {"input_ids": ids, "labels": ids}
    idle = measure(llama("tiny", hidden_size=16, intermediate_size=16, num_hidden_layers=1), batch, "dp")[1]
    print(f"{'MiB':<12}{'tensors':>10}{'of dp':>8}{'peak beyond an idle worker':>30}{'planned peak':>15}")
    whole = expected = None
    for strategy in ("dp", "dp,zero=1", "dp,zero=3"):
        held, peak, losses, planned = measure(llama("small"), batch, strategy)
        whole, expected = (
            whole or held,
            expected or losses,
        )  # under dp, each worker holds what one device does
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        print(
            f"{strategy:<12}{held >> 20:>10}{held / whole:>8.3f}{peak - idle >> 20:>30}{planned >> 20:>15}",
            flush=True,
        )


if __name__ == "__main__":
    main()
