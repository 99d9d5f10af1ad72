"""Models, timing and tables for the benchmarks.

It imports Shardwise's modules only within functions, so that against_checkout.py works on other layouts.
"""

import json
import os
import shlex
import statistics
import sys
import time
from pathlib import Path

import psutil
import tokenizers
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

# A benchmark of steady speed must not time the unfused runs with which a program starts.
os.environ.setdefault("SHARDWISE_FUSE", "first")

CACHES = ("SHARDWISE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
TABLES_VARIABLE = "SHARDWISE_BENCH_TABLES"  # names a file, which gets a line of JSON for each table
SHAPES = {
    "small": {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "vocab_size": 32000,
    },
    "tiny": {
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "vocab_size": 32000,
    },
    "toy": {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "tie_word_embeddings": True,
    },
    "smollm2-135m": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "llama-3.2-1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "llama-3-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    },
}


def llama(shape, dtype=torch.float32, device="cpu", **changes):
    """Seeded random weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPES[shape] | changes, eos_token_id=None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_llama(shape, folder):
    """A checkpoint in bfloat16, whose tokenizer has the words w0, w1 and so on."""
    model = llama(shape, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    model.save_pretrained(folder, max_shard_size="5GB")
    word_tokenizer(model.config).save_pretrained(folder)


def word_tokenizer(config):
    words = {f"w{number}": number for number in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


class Block(nn.Module):
    """A transformer layer. A stack of them has no vocabulary, so that equal stages exist."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.inward, self.outward = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width, False),
            nn.Linear(width, width, False),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, False),
            nn.GELU(),
            nn.Linear(4 * width, width, False),
        )

    def forward(self, x):
        parts = (
            each.unflatten(2, (-1, 64)).transpose(1, 2) for each in self.inward(self.norm(x)).chunk(3, 2)
        )
        x = x + self.outward(scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def blocks(count, width, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(count))).to(dtype)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def squares(model, batch):
    return model(batch).float().square().mean()


def pin_to_cores(count):
    from shardwise.cluster.cores import usable_cores

    cores = usable_cores()[:count]
    assert len(cores) == count, f"this needs {count} cores"
    os.sched_setaffinity(0, [cpu for core in cores for cpu in core])
    return cores


def tokens(length, rows=1, vocabulary=32000):
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(length))


def seconds(function):
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


def medians(contenders, repeats, rounds=3, warm_up=3):
    """The median time of each function. They take turns, so that a drift in the machine's speed hits all."""
    times = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, function in contenders.items():
            skipped = 1 if turn else warm_up
            times[name] += [seconds(function) for _ in range(skipped + repeats)][skipped:]
            time.sleep(0.1)  # idle threads spin for a while
    return {name: statistics.median(each) for name, each in times.items()}


def difference(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def workers():
    """Shardwise's. Inductor's compilers are children too."""
    children = psutil.Process().children()
    return [each for each in children if "shardwise.runtime.worker" in " ".join(each.cmdline())]


def peak_of_workers():
    """The most resident bytes that any worker has had."""
    lines = (
        line for worker in workers() for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    )
    return max(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def machine():
    from shardwise.base.processor import processor_name
    from shardwise.cluster.cores import usable_cores

    return {
        "cpu": f"{len(usable_cores())} cores of {processor_name()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "software": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }


def print_machine():
    print(", ".join(filter(None, machine().values())), flush=True)


def print_times(title, times, ours, is_recorded=True):
    print(f"\n{title}")
    for name, each in times.items():
        ratio = "" if name == ours else f"  ({ours} is {each / times[ours]:.2f}x as fast)"
        print(f"  {name:<36}{each * 1e3:9.2f} ms{ratio}", flush=True)
    if is_recorded and (path := os.environ.get(TABLES_VARIABLE)):
        command = shlex.join(["python", os.path.relpath(sys.argv[0]), *sys.argv[1:]])
        table = {"title": title, "command": command, **machine(), "ours": ours, "seconds": times}
        with open(path, "a") as file:
            print(json.dumps(table), file=file)
