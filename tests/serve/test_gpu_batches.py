"""`generate_batch` on a GPU, on its slices, and on NCCL ranks."""

import gc

import pytest
import torch

import shardwise as sw
from completions import (
    VARIED,
    assert_completes_alike,
    gpt_neo,
    hybrid,
    mixed_windows,
    model_named,
    prompts_of,
    recurrent,
    switching_rope,
    with_sinks,
)
from shardwise.control import passes
from shardwise.runtime import peer_memory
from shardwise.runtime.collectives import Collectives
from shardwise.runtime.routes import NO_PEER_TO_PEER
from tests.api.test_gpu import check_generate, ranks

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engines")]


@pytest.mark.parametrize(
    ("name", "devices", "strategy"),
    [
        ("llama", "cuda:0", "auto"),
        (mixed_windows, "cuda:0", "auto"),
        (with_sinks, "cuda:0/2", "tp"),
        ("llama", "cuda:0/2", "dp"),
        ("mixtral", "cuda:0/2", "pp"),
        ("llama", "nccl", "tp"),
        ("llama", "nccl", "dp"),
        ("llama", "nccl", "pp"),
        ("llama", "cuda:0,cpu", "tp"),
        (recurrent, "cuda:0", "auto"),
        (hybrid, "cuda:0", "auto"),
        (switching_rope, "cuda:0", "auto"),
        (gpt_neo, "cuda:0", "auto"),
        ("t5", "cuda:0/2", "tp"),
        ("t5", "nccl", "pp"),
    ],
)
def test_prompts_of_mixed_lengths(name, devices, strategy):
    """Without a penalty, each step starts before the last one's tokens are back."""
    model, counts = model_named(name).cuda(), [30, 9, 1, 20, 14, 3, 25]
    with sw.parallelize(model, ranks(2) if devices == "nccl" else devices, strategy=strategy) as parallel:
        for seed, settings in enumerate([VARIED, {"eos_token_id": list(range(0, 101, 9))}]):
            prompts = prompts_of(1, 70, 16, 33, 5, 17, 48, seed=seed)
            assert_completes_alike(parallel, model, prompts, counts, 1e-3, **settings)
        assert all(device.flops for device in parallel.plan.devices)


@pytest.mark.parametrize("is_fused", [False, True])
def test_each_replay_of_a_padded_batch_gets_its_own_restrictions(is_fused, monkeypatch):
    monkeypatch.setattr(passes, "fuses", lambda *_: is_fused)
    settings = {"no_repeat_ngram_size": 1, "sequence_bias": [[[40], 2.0]], "forced_eos_token_id": 9}
    with sw.parallelize(model := model_named("t5").cuda(), "cuda:0") as parallel:
        assert_completes_alike(parallel, model, prompts_of(30, 4, 19), [9, 20, 5], 1e-3, **settings)


@pytest.mark.parametrize("devices", ["cuda:0", "nccl"])
def test_fused_steps_draw_the_same_tokens(devices, monkeypatch):
    model, prompts, found = model_named("llama").cuda(), prompts_of(30, 4, 19), []
    settings = {"do_sample": True, "seed": [1, 2, 3], "top_p": [0.9, 1, 1], "min_new_tokens": 9, **VARIED}
    settings |= {"typical_p": 0.8, "eta_cutoff": 0.01}
    for is_fused in (False, True):
        monkeypatch.setattr(passes, "fuses", lambda *_, is_fused=is_fused: is_fused)
        with sw.parallelize(model, ranks(2) if devices == "nccl" else devices, strategy="tp") as parallel:
            found.append(parallel.generate_batch(prompts, max_new_tokens=12, logit_bias={5: 2.0}, **settings))
    for one, other in zip(*found, strict=True):
        assert one.tokens == other.tokens
        torch.testing.assert_close(one.logprobs, other.logprobs, rtol=0, atol=1e-3)


def has_peer_memory():
    """For a worker."""
    transports = [item for item in gc.get_objects() if type(item) is Collectives]
    return any(buffer is not None for transport in transports for buffer in transport.peer_memory.values())


@pytest.mark.parametrize(("count", "is_allowed"), [(2, True), (3, True), (2, False)])
def test_small_sums_go_through_peer_memory(count, is_allowed, monkeypatch):
    monkeypatch.setenv(peer_memory.SHARED_GPUS, "1")
    monkeypatch.setenv(NO_PEER_TO_PEER, str(int(not is_allowed)))
    with sw.parallelize(model := model_named("llama").cuda(), ranks(count), strategy="tp") as parallel:
        assert_completes_alike(parallel, model, prompts_of(30, 4, 19), [9, 12, 5], 1e-3)
        check_generate(parallel, model)
        assert parallel._controller.executor.apply(has_peer_memory) == is_allowed
