"""The time from starting the command to the first token, and each worker's memory beyond its imports."""

import argparse
import statistics
import subprocess
import sys
import time

import psutil
import torch

import shardwise as sw
from common import print_machine


def seconds_to_first_token(name, devices):
    command = [sys.executable, "-m", "shardwise", "generate", name, "--devices", devices, "--strategy", "tp"]
    start = time.perf_counter()
    done = subprocess.run(
        [*command, "--prompt", "Why is the sky blue?", "--max-new-tokens", "1"], capture_output=True
    )
    assert done.returncode == 0 and done.stdout.strip(), done.stderr
    return time.perf_counter() - start


def resident_bytes():
    return [child.memory_info().rss for child in psutil.Process().children()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    devices = f"cpu/{arguments.workers}"
    print_machine()
    times = [seconds_to_first_token(arguments.model, devices) for _ in range(4)][1:]  # the first downloads
    print(f"A command that makes one token, start to exit: {statistics.median(times):.1f} s")
    with sw.parallelize(torch.nn.Linear(64, 64), devices, strategy="tp") as idle:
        idle(torch.ones(1, 64))
        imports = max(resident_bytes())
    for dtype in ("float32", "bfloat16"):
        with sw.from_pretrained(arguments.model, devices, strategy="tp", dtype=dtype) as parallel:
            parallel.generate(torch.arange(100, 132).unsqueeze(0), max_new_tokens=64)
            # The plan of a decoding step counts weights, cache and one token's activations.
            for device, resident in zip(parallel.plan.devices, resident_bytes(), strict=True):
                extra = resident - imports
                print(
                    f"{dtype} {device.name}: {extra / 2**20:.0f} MiB, {extra / device.peak_bytes:.2f}x its share"
                )


if __name__ == "__main__":
    main()
