"""Models with their inputs, and a way to run one under a strategy while its time and memory are watched."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from torch import nn

import shardwise as sw
from common import llama, noise, tokens


class Workload(NamedTuple):
    """`make` gives the model and its keyword arguments. With labels among those, it is trained."""

    name: str
    make: Any
    strategies: tuple[str, ...]


class Towers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(width, width), nn.GELU())))
            for _ in range(2)
        )

    def forward(self, x):
        return (self.towers[0](x) * self.towers[1](x)).sum(1)


def _built(kind, config, dtype):
    return kind.from_config(config, dtype=dtype)


def _labelled(ids):
    return {"input_ids": ids, "labels": ids}


def workloads(gpu, scale):
    """`scale` is the number of devices, with which the work grows."""
    dtype, wide = (torch.bfloat16, 2) if gpu else (torch.float32, 1)
    rows, length = (2 * scale, 768) if gpu else (scale, 128)
    common = {"num_hidden_layers": 6, "vocab_size": 32000}
    sizes = {"hidden_size": 768 * wide, "intermediate_size": 2048 * wide, **common}
    qwen = transformers.Qwen3Config(
        hidden_size=1280 * wide,
        intermediate_size=3840 * wide,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=64 * wide,
        **common,
    )
    gemma = transformers.GemmaConfig(
        **sizes, num_attention_heads=12, num_key_value_heads=4, head_dim=64 * wide
    )
    electra = transformers.ElectraConfig(**sizes, num_attention_heads=12, max_position_embeddings=length)
    opt = transformers.OPTConfig(
        hidden_size=512 * wide,
        ffn_dim=2048 * wide,
        num_attention_heads=8,
        dropout=0.0,
        use_cache=False,
        **common,
    )
    tower = {**sizes, "num_attention_heads": 12}
    clip = transformers.CLIPConfig(
        text_config={**tower, "bos_token_id": 1, "eos_token_id": 2}, vision_config=tower
    )
    causal, plain = transformers.AutoModelForCausalLM, transformers.AutoModel
    images = {"pixel_values": noise(8 * rows if gpu else rows, 3, 224, 224).to(dtype)}
    captions = tokens(64, len(images["pixel_values"]))
    last = {"logits_to_keep": 1, "use_cache": False}
    return [
        Workload(
            "Qwen3, 1 token",
            lambda: (_built(causal, qwen, dtype).eval(), {"input_ids": tokens(1), **last}),
            ("tp", "pp"),
        ),
        Workload(
            "Gemma, prefill",
            lambda: (_built(causal, gemma, dtype).eval(), {"input_ids": tokens(rows * length), **last}),
            ("tp", "cp"),
        ),
        Workload(
            "ELECTRA, a batch",
            lambda: (_built(plain, electra, dtype).eval(), {"input_ids": tokens(length, 2 * rows)}),
            ("tp", "dp", "pp"),
        ),
        Workload(
            "RegNet, a batch",
            lambda: (_built(plain, transformers.RegNetConfig(), dtype).eval(), images),
            ("dp", "pp"),
        ),
        Workload(
            "CLIP, two towers",
            lambda: (_built(plain, clip, dtype).eval(), {**images, "input_ids": captions}),
            ("tp", "dp", "branch"),
        ),
        Workload(
            "OPT, training",
            lambda: (_built(causal, opt, dtype).train(), _labelled(tokens(length, 2 * rows))),
            ("tp", "dp", "dp,zero=1", "dp,zero=3", "pp"),
        ),
    ]


def calibration(gpu, scale):
    """The models by which the cost model is set and corrected. None of `workloads` serves for that."""
    dtype, wide = (torch.bfloat16, 2) if gpu else (torch.float32, 1)
    rows, length = (2 * scale, 512) if gpu else (scale, 96)
    sizes = {"hidden_size": 768 * wide, "intermediate_size": 3072 * wide, "num_attention_heads": 12}
    neox = transformers.GPTNeoXConfig(**sizes, num_hidden_layers=4, vocab_size=32000)
    vit = transformers.ViTConfig(**sizes, num_hidden_layers=4)
    qwen = transformers.Qwen2Config(
        hidden_size=896 * wide,
        intermediate_size=2432 * wide,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=32000,
        num_hidden_layers=6,
    )
    mistral = transformers.MistralConfig(
        hidden_size=1024 * wide,
        intermediate_size=3584 * wide,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=32000,
        num_hidden_layers=6,
    )
    resnet = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    shape = {"hidden_size": 512 * wide, "intermediate_size": 1408 * wide, "num_hidden_layers": 4}
    causal, plain = transformers.AutoModelForCausalLM, transformers.AutoModel
    images = {"pixel_values": noise(8 * rows if gpu else 2 * rows, 3, 224, 224).to(dtype)}
    last = {"logits_to_keep": 1, "use_cache": False}
    return [
        Workload(
            "GPT-NeoX, 2 tokens",
            lambda: (_built(causal, neox, dtype).eval(), {"input_ids": tokens(2), **last}),
            ("tp", "pp"),
        ),
        Workload(
            "Mistral, 1 token",
            lambda: (_built(causal, mistral, dtype).eval(), {"input_ids": tokens(1), **last}),
            ("tp", "pp"),
        ),
        Workload("ViT, a batch", lambda: (_built(plain, vit, dtype).eval(), images), ("tp", "dp", "pp")),
        Workload("ResNet-18, a batch", lambda: (_built(plain, resnet, dtype).eval(), images), ("dp",)),
        Workload(
            "ConvNeXt, a batch",
            lambda: (_built(plain, transformers.ConvNextConfig(), dtype).eval(), images),
            ("dp", "pp"),
        ),
        Workload(
            "two towers",
            lambda: (Towers(1536 * wide).to(dtype), {"x": noise(rows * length, 1536 * wide).to(dtype)}),
            ("tp", "dp", "branch"),
        ),
        Workload(
            "Llama, long",
            lambda: (llama("tiny", dtype, **shape), {"input_ids": tokens(4 * rows * length), **last}),
            ("tp", "cp"),
        ),
        Workload(
            "Qwen2, 14 heads",
            lambda: (_built(causal, qwen, dtype).eval(), {"input_ids": tokens(2 * rows * length), **last}),
            ("tp", "cp"),
        ),
        Workload(
            "Llama, training",
            lambda: (
                llama("tiny", dtype, use_cache=False, **shape).train(),
                _labelled(tokens(length, 2 * rows)),
            ),
            ("tp", "dp", "dp,zero=1", "pp"),
        ),
    ]


class Running:
    """A model on its devices. A call gives a number by which two strategies can be compared."""

    def __init__(self, stack: ExitStack, model, inputs, devices, **options):
        before, self.inputs, self.devices = set(psutil.Process().children()), inputs, devices
        if "labels" in inputs:
            optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
            self.object = stack.enter_context(sw.Trainer(model, optimizer, devices, **options))
        else:
            self.object = stack.enter_context(sw.parallelize(model, devices, **options))
        self.workers = sorted(set(psutil.Process().children()) - before, key=lambda each: each.pid)

    def __call__(self):
        if "labels" in self.inputs:
            return float(self.object.step(self.inputs))
        output = self.object(**self.inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        return float(output.flatten()[:4096].float().norm())

    def planned_again(self, model):
        return sw.plan(model, self.inputs, self.devices, train="labels" in self.inputs, plan=self.object.plan)

    def resident_peaks(self):
        """The most memory that each worker holds during a call, with its part of what is shared and no libraries."""
        for each in self.workers:
            Path(f"/proc/{each.pid}/clear_refs").write_text("5")
        self()
        texts = [
            "".join(Path(f"/proc/{each.pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
            for each in self.workers
        ]
        sizes = [{name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", each)} for each in texts]
        return [
            1024 * (each["VmHWM"] - each["RssFile"] - each["RssShmem"] + each["Pss_Shmem"]) for each in sizes
        ]
