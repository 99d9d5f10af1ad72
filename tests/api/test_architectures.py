"""More architectures than `models.py` has, each against eager: a call, `generate`, and steps of training."""

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import shardwise as sw
from models import DECODER, TOKENS, VOCABULARY, randomized, text
from parity import assert_divided, assert_same, eager
from steps import assert_step_divided, assert_trains_alike, batch_for, without_dropout

SIZES = {**DECODER, **TOKENS, "hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2}
WINDOWS = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROWS, IMAGE_TOKEN = 4, VOCABULARY - 1


def decoder(kind, **sizes):
    return lambda: tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **SIZES | sizes))


def named(prefix, **sizes):
    return {f"{prefix}_{name}": size for name, size in sizes.items()}


def llava():
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision = tf.CLIPVisionConfig(**sizes, image_size=16, patch_size=8)
    config = tf.LlavaConfig(vision_config=vision, text_config=dict(SIZES), image_token_id=IMAGE_TOKEN)
    return tf.LlavaForConditionalGeneration(config)


def whisper():
    half = {"layers": 1, "attention_heads": 3, "ffn_dim": 40}
    sizes = {"num_mel_bins": 8, "d_model": 24, "max_source_positions": 10, "vocab_size": VOCABULARY}
    halves = named("encoder", **half) | named("decoder", **half, start_token_id=1)
    return tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes, **halves, **TOKENS))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.EmbeddingBag(VOCABULARY, 16, mode="sum", padding_idx=-1)
        self.ragged = nn.EmbeddingBag(VOCABULARY, 16, include_last_offset=True)
        self.bottom = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 16))
        self.top = nn.Sequential(nn.Linear(25, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, ids, offsets, labels=None):
        bags = self.fixed(ids, per_sample_weights=dense[:, :7]), self.ragged(ids.flatten(), offsets)
        features = torch.stack([self.bottom(dense), *bags], 1)
        scores = self.top(torch.cat([features[:, 0], (features @ features.mT).flatten(1)], 1))[:, 0]
        loss = (
            None if labels is None else -torch.distributions.Bernoulli(logits=scores).log_prob(labels).mean()
        )
        return CausalLMOutput(loss=loss, logits=scores)


HYBRID = ["linear_attention", "full_attention"]
BUILDERS = {
    "gemma3": decoder("gemma3_text", **WINDOWS),
    "gpt_oss": decoder("gpt_oss", **WINDOWS, num_local_experts=4, num_experts_per_tok=2),
    "mamba": decoder("mamba", state_size=4, intermediate_size=96),
    "lfm2": decoder("lfm2", layer_types=["conv", "full_attention"]),
    "qwen3_5": decoder(
        "qwen3_5_text",
        head_dim=16,
        layer_types=HYBRID,
        **named("linear", key_head_dim=8, value_head_dim=8, num_key_heads=2, num_value_heads=4),
    ),
    "falcon_h1": decoder("falcon_h1", **named("mamba", d_ssm=48, n_heads=6, d_state=4, chunk_size=4)),
    "llava": llava,
    "whisper": whisper,
    "recommender": Recommender,
    "roberta": decoder("roberta", is_decoder=True),  # left to itself, it counts positions from 1
}
GENERATORS = [name for name in BUILDERS if name not in ("whisper", "recommender")]
STRATEGIES = pytest.mark.parametrize(
    ("devices", "strategy"), [("cpu/3", "tp"), ("cpu/2", "dp"), ("cpu/2", "pp"), ("cpu/3", "auto")]
)


def build(name):
    torch.manual_seed(0)
    return randomized(BUILDERS[name]())


def noise(*shape):
    return torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(1))


def with_images(inputs):
    ids, mask = inputs["input_ids"].clamp(max=IMAGE_TOKEN - 1), inputs["attention_mask"]
    return {
        "input_ids": torch.cat([ids, ids.new_full((ROWS, 4), IMAGE_TOKEN)], 1),
        "attention_mask": torch.cat([mask, mask.new_ones(ROWS, 4)], 1),
        "pixel_values": noise(3, 16, 16),
    }


def batch(name):
    tokens = batch_for(name, ROWS)
    ids = tokens["input_ids"]
    if name == "llava":
        return with_images(tokens) | {"labels": nn.functional.pad(tokens["labels"], (0, 4), value=-100)}
    if name == "whisper":
        return {"input_features": noise(8, 20), "decoder_input_ids": ids, "labels": tokens["labels"]}
    if name == "recommender":
        ids[:, 2], offsets = VOCABULARY - 1, torch.tensor([0, 3, 3, 20, 28])
        return {"dense": noise(13), "ids": ids, "offsets": offsets, "labels": (noise() > 0).float()}
    return tokens


def assert_stages_work(plan):
    assert all(each.flops for each in plan.devices), plan


@STRATEGIES
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.quick_cases(0, 10, 29, 32)
def test_call(name, devices, strategy):
    model, inputs = build(name), {key: each for key, each in batch(name).items() if key != "labels"}
    with sw.parallelize(model, devices, strategy=strategy, inline=True) as parallel:
        assert_same(parallel(**inputs), eager(model, **inputs))
    if strategy == "pp":
        assert_stages_work(parallel.plan)
    elif strategy != "auto":
        assert_divided(parallel.plan, model, **inputs)


@STRATEGIES
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.quick_cases(5, 26, 32)
def test_training(name, devices, strategy):
    model, given = without_dropout(build(name)), batch(name)
    plan = assert_trains_alike(model, [given] * 2, devices, strategy=strategy, clip_norm=1.0)
    if strategy == "pp":
        assert_stages_work(plan)
    elif strategy != "auto":
        assert_step_divided(plan, model, given)
    if (name, strategy) == ("recommender", "tp"):
        assert max(each.parameter_bytes for each in plan.devices) < model.fixed.weight.nbytes * 1.5


class Logits(list):
    put_logits = list.append
    put = end = lambda *_: None


@STRATEGIES
@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.quick_cases(9, 12, 22, 26, 29)
def test_generate(name, devices, strategy):
    model, inputs, logits = build(name), text(ROWS, side="left"), Logits()
    if name == "llava":
        inputs = with_images(inputs)
    elif strategy == "dp":
        inputs["attention_mask"].fill_(1)
    settings = {**inputs, "max_new_tokens": 5, "eos_token_id": None}
    expected = model.generate(**settings, output_logits=True, return_dict_in_generate=True)
    with sw.parallelize(model, devices, strategy=strategy, inline=True) as parallel:
        assert torch.equal(parallel.generate(**settings, streamer=logits), expected.sequences)
    assert_same(torch.stack(logits), torch.stack(expected.logits), 1e-4)
    assert strategy == "auto" or all(each.flops for each in parallel.plan.devices)


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.quick_cases()
def test_generate_with_a_cache_that_grows(small_caches, name):
    model, inputs, logits = build(name), text(ROWS, side="left"), Logits()
    inputs = with_images(inputs) if name == "llava" else inputs
    settings = {**inputs, "max_new_tokens": 20, "eos_token_id": VOCABULARY}
    expected = model.generate(**settings, output_logits=True, return_dict_in_generate=True)
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        assert torch.equal(parallel.generate(**settings, streamer=logits), expected.sequences)
    assert_same(torch.stack(logits), torch.stack(expected.logits), 1e-4)


def test_generate_leaves_no_hooks_on_the_model():
    """`transformers` adds hooks when hidden states are first wanted. A second set would shift the layers' numbers."""
    model, twin = build("llava"), build("llava")
    settings = {**with_images(text(ROWS, side="left")), "max_new_tokens": 3, "eos_token_id": None}
    expected = twin.generate(**settings, output_logits=True, return_dict_in_generate=True).logits
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        for logits in (Logits(), Logits()):
            parallel.generate(**settings, streamer=logits)
            assert_same(torch.stack(logits), torch.stack(expected), 1e-4)
    assert not any(module._forward_hooks for module in model.modules())


EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
# Groups, windows and budgets are so small that decoding passes several of each.
CACHES = {
    "llama": {"sliding_window": 4},  # its mask has no window, but its cache has
    "deepseek_v4": {
        **EXPERTS,
        **named("index", n_heads=16, head_dim=16, topk=3),
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "hc_sinkhorn_iters": 2,
        "sliding_window": 4,
    },
    "qwen4_text": {
        **named("indexer", n_heads=16, head_dim=16, budget=6, compress_ratio=3),
        **named("linear", key_head_dim=8, value_head_dim=8, num_key_heads=2, num_value_heads=4),
        "layer_types": ["linear_attention", "indexed_attention"],
        "head_dim": 16,
        "hc_lowrank": 8,
    },
}


@STRATEGIES
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.quick_cases(0, 5)
def test_caches_that_forget_or_compress(small_caches, kind, devices, strategy):
    if kind != "llama" and not hasattr(tf.cache_utils, "DynamicCompressedLayer"):
        pytest.skip("this release of transformers has no compressed caches")
    torch.manual_seed(0)
    model, logits = randomized(decoder(kind, **CACHES[kind])()), Logits()
    settings = {**text(ROWS, side="left"), "max_new_tokens": 14, "eos_token_id": VOCABULARY}
    expected = model.generate(**settings, output_logits=True, return_dict_in_generate=True)
    with sw.parallelize(model, devices, strategy=strategy, inline=True) as parallel:
        assert torch.equal(parallel.generate(**settings, streamer=logits), expected.sequences)
    assert_same(torch.stack(logits), torch.stack(expected.logits), 1e-4)
    assert strategy == "auto" or all(each.flops for each in parallel.plan.devices)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("whisper", {}, "starts from `input_features`"),
        ("llava", {"position_ids": torch.arange(11).expand(ROWS, 11)}, "'position_ids'"),
        ("llava", {"do_sample": True, "top_k": 1, "num_return_sequences": 2}, "cannot repeat `pixel_values`"),
    ],
)
def test_what_only_the_loop_of_transformers_can_carry(name, more, message):
    inputs = (
        {key: each for key, each in batch(name).items() if key != "labels"} | more | {"max_new_tokens": 3}
    )
    with sw.parallelize(model := build(name), "cpu/2", strategy="tp", inline=True) as parallel:
        assert torch.equal(parallel.generate(**inputs), model.generate(**inputs))
        with pytest.raises(sw.Error, match=message):
            parallel.generate(**inputs, seed=1)
