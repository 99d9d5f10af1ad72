"""Invariant numerics against fast ones on one GPU in bfloat16: generation, a training step and a step of GRPO."""

import argparse
import contextlib
import itertools
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import torch

import shardwise as sw
from common import difference, llama, medians, print_machine, print_times, tokens
from gpu_batches import WORKS, checked, requests

MODES = ("fast", "invariant")
SHAPES = {"1b": "llama-3.2-1b", "8b": "llama-3-8b"}
PROBLEMS, GROUP, PROMPT, ANSWER = 8, 8, 128, 256
update = runpy.run_path(Path(__file__).parents[1] / "examples/grpo.py")["update"]


def generation(size):
    """The works of gpu_batches.py."""
    work, seeds = "mixed" if size == "1b" else "64-rows", itertools.count()
    model, answers = llama(WORKS[work][0], torch.bfloat16, "cuda"), {}

    def run(mode):
        prompts, counts = requests(work, next(seeds))
        completions = runners[mode].generate_batch(prompts, max_new_tokens=counts)
        answers[mode] = list(zip(prompts, (completion.tokens for completion in completions), strict=True))

    with contextlib.ExitStack() as stack:
        runners = {
            mode: stack.enter_context(sw.parallelize(model, "cuda:0", numerics=mode)) for mode in MODES
        }
        times = medians({mode: partial(run, mode) for mode in MODES}, 2, rounds=1, warm_up=2)
        print_times(f"{size}: generate_batch, {work}", times, "fast")
    for mode in MODES:
        checked(model, answers[mode])


def accuracy(size):
    """Without a GPU, of a small model whose activations are as large as the 1B shape's."""
    narrow = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    }
    narrow |= {"vocab_size": 1000, "initializer_range": 0.056}
    is_gpu = torch.cuda.is_available()
    model = llama(SHAPES[size], torch.bfloat16, "cuda") if is_gpu else llama("tiny", torch.bfloat16, **narrow)
    ids, logits = tokens(128, 1, 1000).to(model.device), {}
    for mode in MODES:
        with sw.parallelize(model, str(model.device), numerics=mode, compile=mode == "fast") as parallel:
            logits[mode] = parallel(ids, use_cache=False).logits
    with torch.no_grad():
        logits["eager"], expected = model(ids).logits, model.double()(ids).logits
    print(
        "Error against float64:", {mode: f"{difference(own, expected):.2%}" for mode, own in logits.items()}
    )


def training(size):
    """All weights of the 1B shape on 4 x 2,048 tokens, and LoRA of the 8B shape on 2,048."""
    ids = tokens(2048, 4 if size == "1b" else 1).cuda()
    batch, steps = {"input_ids": ids, "labels": ids, "use_cache": False}, {}
    with contextlib.ExitStack() as stack:
        for mode in MODES:
            model = llama(SHAPES[size], torch.bfloat16, "cuda").train()
            if size == "8b":
                model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
            optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-5)
            trainer = sw.Trainer(model, optimizer, "cuda:0", numerics=mode)
            stack.callback(trainer.close, discard=True)
            steps[mode] = lambda own=trainer: list(map(float, [own.step(batch) for _ in range(4)]))
        print("The first losses:", losses := {mode: step() for mode, step in steps.items()}, flush=True)
        times = medians(steps, 2, rounds=2, warm_up=1)
    print_times(f"{size}: a training step", {mode: taken / 4 for mode, taken in times.items()}, "fast")
    torch.testing.assert_close(*losses.values(), rtol=0.02, atol=0)


def sample_in_eager(model, prompts, **settings):
    """The trainer must score the tokens anyway, so this keeps no scores. Its ratios mean nothing."""
    ids = model.generate(torch.tensor(prompts, device="cuda"), **settings)[:, PROMPT:]
    return [SimpleNamespace(tokens=row, logprobs=[-11.0] * ANSWER) for row in ids.tolist()]


def score_in_eager(model, ids, _):
    logits = model(ids := ids.cuda(), use_cache=False, logits_to_keep=ANSWER + 1).logits[:, :-1]
    scores = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), ids[:, PROMPT:].flatten(), reduction="none"
    )
    return torch.nn.functional.pad(-scores.view(-1, ANSWER).float(), (PROMPT - 1, 0)).cpu()


def grpo(size):
    """The step of examples/grpo.py, with random rewards. The contenders run one after the other, for their memory."""
    prompts = tokens(PROMPT, PROBLEMS).repeat_interleave(GROUP, 0).tolist()
    settings, times = {"max_new_tokens": ANSWER, "do_sample": True, "top_k": 0}, {}
    for mode in (*MODES[::-1], "transformers"):
        model, ratios = llama(SHAPES[size], torch.bfloat16, "cuda"), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        with contextlib.ExitStack() as stack:
            if mode in MODES:
                controller = sw.controller(sw.distribute(model, "cuda:0", numerics=mode))
                stack.callback(controller.close, discard=True)
                sample = controller.generate_batch
            else:
                stack.enter_context(mock.patch.object(sw, "token_logprobs", score_in_eager))
                sample = partial(sample_in_eager, model)

            def step(model=model, optimizer=optimizer, sample=sample, ratios=ratios):
                advantages = torch.randn(len(prompts))
                ratios.append(update(model, optimizer, prompts, sample(prompts, **settings), advantages))

            times |= medians({mode: step}, 1 + (mode in MODES), rounds=1, warm_up=3 if mode in MODES else 1)
        if mode in MODES:
            misses = (torch.cat(ratios) - 1).abs()
            print(
                f"{mode}: {(misses > 0).float().mean():.1%} of the ratios are not 1, by at most {misses.max():.3f}",
                flush=True,
            )
            assert misses.max() == 0 if mode == "invariant" else misses.mean() < 0.2
        del model, optimizer, step, sample
        torch.cuda.empty_cache()
    print_times(f"{size}: a step of GRPO on {len(prompts)} answers of {ANSWER} tokens", times, "invariant")


def main():
    works = {work.__name__: work for work in (generation, training, grpo, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("size", choices=SHAPES, nargs="?", default="1b")
    given = parser.parse_args()
    print_machine()
    works[given.work](given.size)


if __name__ == "__main__":
    main()
