"""A pipeline's training step in 16 micro-batches, against one of its devices and `torch.distributed.pipelining`."""

import argparse
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

import shardwise as sw
from common import blocks, medians, noise, pin_to_cores, print_machine, print_times, squares
from one_slice import on_one_slice
from ranks import own_device, ranks

LAYERS, MICROBATCHES, WIDTH, LENGTH = 8, 16, 512, 128
SCHEDULES = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2}
if torch.__version__ >= "2.13":  # in 2.11 its last rank sends to itself, which gloo refuses
    SCHEDULES["ZBVZeroBubble"] = 2


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True, **options)


def stepper(model, batch, parts, **options):
    optimizer = adamw(model, **options)

    def step():
        optimizer.zero_grad()
        losses = []
        for part in batch.chunk(parts):
            losses.append(squares(model, part) / parts)
            losses[-1].backward()
        optimizer.step()
        return sum(losses).detach()

    return step


def one_worker():
    steps = {
        parts: stepper(blocks(LAYERS, WIDTH), noise(MICROBATCHES, LENGTH, WIDTH), parts) for parts in (1, 4)
    }
    return lambda parts: float(steps[parts]())


def peer_schedule(name, model, batch, microbatches):
    from torch.distributed import pipelining

    rank, size, layers = dist.get_rank(), dist.get_world_size(), len(model)
    count = size * SCHEDULES[name]
    own = [rank, count - 1 - rank] if name.startswith("ZBV") else range(rank, count, size)
    parts = torch.nn.ModuleList(model[at * layers // count : (at + 1) * layers // count] for at in own)
    stages = [
        pipelining.PipelineStage(part, at, count, own_device()) for part, at in zip(parts, own, strict=True)
    ]
    kind, optimizer = getattr(pipelining, f"Schedule{name}"), adamw(parts)
    schedule = kind(
        stages if len(stages) > 1 else stages[0],
        microbatches,
        loss_fn=lambda output, _: output.float().square().mean(),
    )

    def step():
        optimizer.zero_grad()
        losses = []
        last = {"target": batch[:, 0], "losses": losses} if count - 1 in own else {}
        schedule.step(*[batch] * (rank == 0), return_outputs=False, **last)
        optimizer.step()
        return sum(each.item() for each in losses) / microbatches

    return step


def peers():
    batch = noise(MICROBATCHES, LENGTH, WIDTH)
    steps = {name: peer_schedule(name, blocks(LAYERS, WIDTH), batch, MICROBATCHES) for name in SCHEDULES}
    return lambda name: steps[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gpu", action="store_true", help="on slices of a GPU, with a larger model in bfloat16"
    )
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    given, others = parser.parse_args(), {}
    print_machine()
    with ExitStack() as stack:
        if given.gpu:
            make = partial(blocks, LAYERS, 2048, torch.bfloat16, "cuda")
            batch = noise(2 * MICROBATCHES, 2048, 2048).to("cuda", torch.bfloat16)
            compiled = torch.nn.Sequential(*map(torch.compile, make()))
            others["one slice, compiled"] = on_one_slice(
                stepper(compiled, batch, 2, capturable=True), given.stages
            )
        else:
            make, batch, cores = (
                partial(blocks, LAYERS, WIDTH),
                noise(MICROBATCHES, LENGTH, WIDTH),
                pin_to_cores(given.stages),
            )
            one, piped = (
                stack.enter_context(ranks(one_worker, cores[:1])),
                stack.enter_context(ranks(peers, cores)),
            )
            others |= {f"one worker, {parts} parts": lambda parts=parts: sum(one(parts)) for parts in (1, 4)}
            others |= {name: lambda name=name: sum(piped(name)) for name in SCHEDULES}
        model, devices = make(), f"{'cuda:0' if given.gpu else 'cpu'}/{given.stages}"
        strategy = f"pp,microbatches={MICROBATCHES}"
        trainer = stack.enter_context(
            sw.Trainer(model, adamw(model), devices, strategy=strategy, loss=squares)
        )
        contenders = {"Shardwise": lambda: float(trainer.step(batch)), **others}
        if given.gpu:
            contenders["Shardwise"]()  # the other has taken a step to warm up
        for _ in range(2):
            losses = [float(step()) for step in contenders.values()]
            assert max(losses) / min(losses) < (1.02 if given.gpu else 1.001), losses
        times = medians(contenders, 1, given.rounds, warm_up=1)
    print_times(f"{list(batch.shape)}, {trainer.plan.strategy}, {trainer.plan.schedule}", times, "Shardwise")


if __name__ == "__main__":
    main()
