"""`shardwise serve` with 64 streaming clients against `generate_batch`, and its memory over 10,000 requests.

The clients are another process. On a CPU it takes a toy model, which shows the server's own cost.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor

CLIENTS, PROMPT, LONG_PROMPT = 64, 100, 2048


def prompts_for(seed, count, length):
    draw = random.Random(seed)
    return [draw.choices(range(500), k=length) for _ in range(count)]


async def ask(port, prompt, count, leaves):
    """The seconds to the first token, and the text."""
    body = json.dumps(
        {"model": "m", "prompt": prompt, "max_tokens": 2000 if leaves else count, "stream": True}
    )
    start, first, text = time.perf_counter(), None, ""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    while (line := await reader.readline()) and not (leaves and first):
        if line.startswith(b"data: {"):
            first, text = (
                first or time.perf_counter() - start,
                text + json.loads(line[6:])["choices"][0]["text"],
            )
    writer.close()
    assert leaves or len(text.split()) == count, text
    return first, text


def load(port, prompts, count, leaving=0):
    """Each client sends its share of the prompts, one after the other. Every `leaving`th request is given up."""

    async def client(number):
        own = range(number, len(prompts), CLIENTS)
        return [await ask(port, prompts[at], count, leaving and not at % leaving) for at in own]

    async def everyone():
        return [answer for own in await asyncio.gather(*map(client, range(CLIENTS))) for answer in own]

    return asyncio.run(everyone())


def measure(parallel, count, total):
    import psutil
    import torch

    from common import medians, print_times, word_tokenizer
    from shardwise.tools.server import listening
    from shardwise.tools.server.exchange import Exchanges
    from shardwise.tools.server.service import Service

    batches = (prompts_for(seed, CLIENTS, PROMPT) for seed in itertools.count(100))

    def batch():
        parallel.generate_batch(next(batches), max_new_tokens=count)

    times = medians({"generate_batch": batch}, 1, rounds=1, warm_up=2)
    tokenizer = word_tokenizer(parallel.config)
    service = Service(parallel.model, parallel._attached, tokenizer, 2**16, 2048)
    listener = listening.bound("127.0.0.1", 0, None)
    port = listener.getsockname()[1]

    def memory():
        time.sleep(0.5)
        on_gpu = f", GPU {torch.cuda.memory_allocated() / 2**20:,.0f} MiB" * torch.cuda.is_available()
        pages = f"{service.load.free_pages} of {service.load.pages} pages free"
        return f"{pages}, host {psutil.Process().memory_info().rss / 2**20:,.0f} MiB{on_gpu}"

    def drive(clients):
        try:
            while not service.load.pages:
                time.sleep(0.2)
            rounds = []

            def serve():
                rounds.append(clients.submit(load, port, next(batches), count).result())

            times.update(medians({"server": serve}, 3, rounds=1, warm_up=3))
            print_times(f"{CLIENTS} prompts of {PROMPT} tokens, {count} new ones each", times, "server")
            firsts = statistics.quantiles([first for answers in rounds[3:] for first, _ in answers], n=100)
            print(
                f"  to the first token: median {firsts[49] * 1e3:.0f} ms, 99th percentile {firsts[98] * 1e3:.0f} ms"
            )
            lone = (prompts_for(seed, 1, LONG_PROMPT) for seed in itertools.count(1000))
            first = medians({"": lambda: clients.submit(load, port, next(lone), 1).result()}, 5, rounds=1)[""]
            print(f"One prompt of {LONG_PROMPT:,} tokens gets its first token after {first * 1e3:.1f} ms")
            for seed in range(5):
                clients.submit(load, port, prompts_for(10 + seed, total // 5, 12), 4, 10).result()
                print(f"after {(seed + 1) * total // 5:,} requests: {memory()}", flush=True)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        clients.submit(int).result()
        threading.Thread(target=drive, args=(clients,), daemon=True).start()
        listening.serve(Exchanges(service, "m", tokenizer), listener, None)


def main():
    import torch  # here, so that the clients' process starts without it

    import shardwise as sw
    from common import llama, print_machine

    parser, is_gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--requests", type=int, default=10_000)
    given = parser.parse_args()
    print_machine()
    model = (
        llama("llama-3-8b", torch.bfloat16, "cuda") if is_gpu else llama("toy", max_position_embeddings=4096)
    )
    with sw.parallelize(model, "cuda:0" if is_gpu else "cpu") as parallel:
        measure(parallel, given.new_tokens, given.requests)


if __name__ == "__main__":
    main()
