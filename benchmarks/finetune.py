"""Fine-tune SmolLM2-135M: in plain PyTorch, on two workers, and on three from the two's checkpoint at step 15."""

import pydoc_data.topics
import tempfile
import time

import torch
import transformers

import shardwise as sw
from common import print_machine

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, STOP, ROWS, LENGTH = 30, 15, 6, 64


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4)


def plain(batches):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = adamw(model)
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def parallel(batches, devices, strategy, folder, resumes):
    with sw.Trainer.from_pretrained(
        NAME, adamw, devices, strategy=strategy, dtype=torch.float32, clip_norm=1.0
    ) as trainer:
        if resumes:
            trainer.load(folder)
        for batch in batches[trainer.steps :]:
            yield float(trainer.step(batch))
            if trainer.steps == STOP:
                trainer.save(folder)


def timed(name, losses):
    found, times = [], [time.perf_counter()]
    for loss in losses:
        found.append(loss), times.append(time.perf_counter())
    print(
        f"{name}: first step after {times[1] - times[0]:.1f} s, then {(times[-1] - times[-11]) / 10:.2f} s a step",
        flush=True,
    )
    return torch.tensor(found)


def main():
    print_machine()
    transformers.utils.logging.disable_progress_bar()
    text = "".join(pydoc_data.topics.topics.values())[:50_000]  # Python's own reference manual
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids
    batches = [
        {"input_ids": each, "labels": each}
        for each in ids[0, : STEPS * ROWS * LENGTH].view(STEPS, ROWS, LENGTH)
    ]
    expected = timed("PyTorch", plain(batches))
    print(f"  loss {expected[0]:.4f} at the first step, {expected[-1]:.4f} at the last")
    with tempfile.TemporaryDirectory() as folder:
        for devices, strategy, resumes in [("cpu/2", "dp,zero=1", False), ("cpu/3", "tp", True)]:
            found = timed(f"{devices}, {strategy}", parallel(batches, devices, strategy, folder, resumes))
            difference = float((found - expected[-len(found) :]).abs().max())
            print(f"  {len(found)} steps, largest difference in loss {difference:.1e}", flush=True)
            assert difference < 1e-3


if __name__ == "__main__":
    main()
