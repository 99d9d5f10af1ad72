"""`generate_batch` on one GPU in bfloat16, against the limit from bytes and arithmetic, and against `transformers`."""

import argparse
import itertools
import random

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import shardwise as sw
from common import llama, medians, print_machine, print_times, seconds
from gpu_decode import worst_shortfall

# The shape, the count of requests, and the ranges of their prompts' and answers' lengths.
WORKS = {
    "mixed": ("llama-3.2-1b", 128, (50, 1000), (20, 500)),
    "long": ("llama-3-8b", 128, (32, 32), (2048, 2048)),
    "64-rows": ("llama-3-8b", 64, (100, 100), (256, 256)),
    "1-row": ("llama-3-8b", 1, (100, 100), (256, 256)),
}


def requests(work, seed):
    """Each seed gives the same lengths with other tokens, so that no prefix is reused."""
    _, count, prompt_range, answer_range = WORKS[work]
    lengths, draw = random.Random(0), random.Random(seed)
    prompts = [draw.choices(range(32000), k=lengths.randint(*prompt_range)) for _ in range(count)]
    return prompts, [lengths.randint(*answer_range) for _ in range(count)]


def rates():
    """The bytes and the operations a second that this GPU reaches in a sum and in a large matmul."""
    numbers, matrix = torch.randn(2**29, device="cuda"), torch.randn(8192, 8192, device="cuda").bfloat16()
    kernels = {"sum": numbers.sum, "matmul": lambda: matrix @ matrix}
    times = medians({name: lambda run=run: [run() for _ in range(20)] for name, run in kernels.items()}, 2)
    return 20 * numbers.nbytes / times["sum"], 20 * 2 * 8192**3 / times["matmul"]


def seconds_at_the_limit(model, prompts, counts, bandwidth, flops):
    """The prompts' matmuls at full rate, and then a read of the weights and of the living keys for each step."""
    config, head = model.config, model.lm_head.weight.numel()
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    read = sum(
        len(prompt) + step for prompt, count in zip(prompts, counts, strict=True) for step in range(1, count)
    )
    reading = (max(counts) * 2 * (body + head) + read * token_bytes) / bandwidth
    return reading + 2 * body * sum(len(prompt) - 1 for prompt in prompts) / flops


def checked(model, answers):
    """`answers` has pairs of a prompt and its new tokens."""
    for prompt, new in answers[:4]:
        assert worst_shortfall(model, torch.tensor([prompt + new], device=model.device), len(prompt)) < 0.5


def continuously(model, work):
    """Its second run, with CUDA graphs, since the first records them. Its cache has room for all requests."""
    _, count, (_, longest), (_, most) = WORKS[work]
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=most)
    batching = transformers.ContinuousBatchingConfig(
        use_cuda_graph=True, num_blocks=count * (2 + (longest + most) // 256), max_batch_tokens=2048
    )
    seeds, answers = itertools.count(), []
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

        def run():
            prompts, counts = requests(work, next(seeds))
            for prompt, count in zip(prompts, counts, strict=True):
                manager.add_request(prompt, max_new_tokens=count)
            results = [manager.get_result(timeout=300) for _ in prompts]
            answers[:] = [(list(result.prompt_ids), result.generated_tokens) for result in results]
            assert sum(len(new) for _, new in answers) == sum(counts)

        taken = medians({work: run}, 1, rounds=1, warm_up=1)[work]
    checked(model, answers)
    return taken


def padded(model, work):
    """One batch for `generate`, with a static cache and compiled. All its rows run until the longest answer ends."""
    (prompts, counts), answers = requests(work, 0), []
    ids = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").cuda()
    settings = {"attention_mask": (ids >= 0).long(), "max_new_tokens": max(counts), "pad_token_id": 0}

    def run():
        rows = model.generate(ids.clamp(min=0), cache_implementation="static", **settings)
        answers[:] = zip(prompts, rows[:, ids.shape[1] :].tolist(), strict=True)

    taken = medians({work: run}, 1, rounds=1, warm_up=1)[work]
    checked(model, answers)
    return taken


PEERS = {
    "continuous": ("transformers, continuous batching", continuously),
    "padded": ("transformers, padded, compiled", padded),
}


def measure(parallel, work, rounds, machine):
    batches, answers = iter([requests(work, seed) for seed in range(2 + rounds)]), []

    def run():
        prompts, counts = next(batches)
        completions = parallel.generate_batch(prompts, max_new_tokens=counts)
        answers[:] = zip(prompts, (completion.tokens for completion in completions), strict=True)

    first, taken = seconds(run), medians({work: run}, rounds, rounds=1, warm_up=1)[work]
    checked(parallel.model, answers)
    prompts, counts = requests(work, 0)
    limit = seconds_at_the_limit(parallel.model, prompts, counts, *machine)
    print(
        f"\n{work}: {taken * 1e3:,.1f} ms, {sum(counts) / taken:,.0f} tokens/s, {limit / taken:.0%} of the limit; "
        f"the first call {first:.1f} s",
        flush=True,
    )
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    given, machine = parser.parse_args(), rates()
    print_machine()
    print(f"{machine[0] / 1e12:.2f} TB/s, {machine[1] / 1e12:.0f} TFLOP/s")
    for shape in dict.fromkeys(WORKS[work][0] for work in given.works):
        model, works = (
            llama(shape, torch.bfloat16, "cuda"),
            [work for work in given.works if WORKS[work][0] == shape],
        )
        with sw.parallelize(model, "cuda:0") as parallel:
            times = {work: {"Shardwise": measure(parallel, work, given.rounds, machine)} for work in works}
        for work in works:
            times[work] |= {name: peer(model, work) for name, peer in map(PEERS.get, given.peers)}
            print_times(work, times[work], "Shardwise")


if __name__ == "__main__":
    main()
