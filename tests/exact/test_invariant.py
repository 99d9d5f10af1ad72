"""Under `numerics="invariant"` a token has the same bits in any batch, in any way of running it and under any plan."""

import contextlib
import copy

import pytest
import torch
import transformers as tf

import shardwise as sw
from invariance import differences, model_named
from models import TOKENS, VOCABULARY, text
from parity import Apply
from shardwise.serve.steps import cache_name

BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32


def assert_invariant(name, dtype, devices, strategy, **options):
    ways, plan = differences(
        model_named(name, dtype), devices, "invariant", len(name), strategy=strategy, **options
    )
    assert not ways
    work = [device.flops for device in plan.devices]
    assert strategy == "auto" or (strategy[:2] in plan.strategy and max(work) < 0.8 * sum(work))


@pytest.mark.parametrize(
    ("name", "dtype", "devices", "strategy"),
    [
        ("llama+lora", BFLOAT16, "cpu/2", "tp"),
        ("qwen2_moe", FLOAT32, "cpu/3", "ep"),
        ("llama", FLOAT32, "cpu/3", "tp"),
        ("gpt2", FLOAT32, "cpu/2", "dp"),
        ("mistral", FLOAT32, "cpu/2", "pp"),
        ("qwen2", FLOAT32, "cpu/2", "cp"),
        ("mixtral", FLOAT32, "cpu/3", "ep"),
        ("gpt_oss", FLOAT32, "cpu/2", "ep"),
        ("granitemoe", FLOAT32, "cpu/2", "tp"),
        ("deepseek_v3", BFLOAT16, "cpu/4", "dp=2,ep=2"),
    ],
)
@pytest.mark.quick_cases(0, 1)
def test_tokens_have_the_same_bits(name, dtype, devices, strategy):
    assert_invariant(name, dtype, devices, strategy, inline=name != "llama")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "devices", "strategy", "compile"),
    [
        ("llama+lora", BFLOAT16, "cuda:0", "auto", True),
        ("qwen3_moe", BFLOAT16, "cuda:0", "auto", True),
        ("mistral", BFLOAT16, "cuda:0/3", "tp", False),
        ("gpt2", FLOAT32, "cuda:0/2", "dp", False),
        ("llama", BFLOAT16, "cuda:0,cuda:0", "tp", False),
        ("qwen2", BFLOAT16, "cuda:0,cuda:0", "pp", False),
        ("mixtral", BFLOAT16, "cuda:0,cuda:0", "ep", False),
    ],
)
def test_tokens_have_the_same_bits_on_a_gpu(name, dtype, devices, strategy, compile):
    assert_invariant(name, dtype, devices, strategy, compile=compile, longest=110)


@pytest.mark.parametrize("devices", ["cpu/2", pytest.param("cuda:0/2", marks=pytest.mark.gpu)])
def test_fast_numerics_have_other_bits(devices):
    ways, _ = differences(model_named("llama"), devices, "fast", strategy="tp", inline=devices == "cpu/2")
    assert {"training", "chunks", "padding"} <= set(ways)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_it_is_as_accurate_as_fast_numerics(dtype):
    model, inputs, errors = model_named("llama", dtype), text(8, 40), {}
    expected = copy.deepcopy(model).double()(**inputs).logits
    for numerics in ("fast", "invariant"):
        with sw.parallelize(model, "cpu", numerics=numerics) as parallel:
            errors[numerics] = (parallel(**inputs).logits - expected).norm()
    assert errors["invariant"] <= 1.05 * errors["fast"]


def test_gradients_are_eagers_and_repeat():
    reference, inputs, runs = model_named("llama"), text(4, 9), []
    reference(**inputs, labels=inputs["input_ids"]).loss.backward()
    for _ in range(2):
        model = sw.distribute(model_named("llama"), "cpu/2", strategy="tp", numerics="invariant", inline=True)
        with sw.controller(model):
            model(**inputs, labels=inputs["input_ids"]).loss.backward()
        runs.append([weight.grad for weight in model.parameters()])
    assert all(map(torch.equal, *runs))
    torch.testing.assert_close(
        runs[0], [weight.grad for weight in reference.parameters()], atol=1e-5, rtol=1e-4
    )


@pytest.mark.quick_cases()
def test_a_trainer_samples_and_scores_under_its_autocast():
    def loss(model, ids):
        return sw.token_logprobs(model, ids)[0, -1]

    model, options = model_named("llama"), {"numerics": "invariant", "autocast": BFLOAT16, "loss": loss}
    with sw.Trainer(model, torch.optim.SGD(model.parameters()), "cpu", **options) as trainer:
        (completion,) = trainer.generate_batch([[5, 6, 7]], max_new_tokens=1)
        ids = torch.tensor([[5, 6, 7, *completion.tokens]])
        assert completion.logprobs == [float(loss(trainer, ids))] == [float(trainer.step(ids))]


def test_a_token_does_not_depend_on_its_neighbours_settings():
    prompts, settings = [[5, 6, 7], [8, 9]], {"max_new_tokens": 8, "do_sample": True, "seed": [3, 4]}
    with sw.parallelize(model_named("llama"), "cpu", numerics="invariant") as parallel:
        first, second = (
            parallel.generate_batch(
                prompts, top_k=[9, top_k], top_p=[0.8, top_p], min_p=[0, min_p], **settings
            )
            for top_k, top_p, min_p in ((9, 1.0, 0.0), (0, 0.5, 0.1))
        )
        tokens = parallel.generate(torch.tensor(prompts[:1]), top_k=9, top_p=0.8, **settings | {"seed": 3})
    assert first[0] == second[0]
    assert tokens[0, 3:].tolist() == first[0].tokens


def test_ops_without_an_invariant_form_are_refused_by_name():
    mamba = tf.MambaForCausalLM(tf.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1))
    for model, argument, name in (
        (Apply(lambda x, layer: layer(x).lgamma(), layer=torch.nn.Linear(4, 4)), torch.rand(2, 4), "lgamma"),
        (mamba.eval(), torch.tensor([[3, 4, 5]]), "convolution"),
    ):
        refusal = pytest.raises(sw.Error, match=f"{name}.* has no invariant form")
        with sw.parallelize(model, "cpu", numerics="invariant") as parallel, refusal:
            parallel(argument)


def test_positions_that_depend_on_the_batch_are_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.Phi3Config(
        **sizes,
        **TOKENS,
        max_position_embeddings=64,
        original_max_position_embeddings=8,
        rope_parameters={"rope_type": "longrope", "original_max_position_embeddings": 8, **factors},
    )
    ids = torch.arange(3, 12)[None]
    with sw.parallelize(tf.Phi3ForCausalLM(config).eval(), "cpu", numerics="invariant") as parallel:
        assert torch.equal(parallel(ids[:, :8]).logits[:, :5], parallel(ids[:, :5]).logits)
        for call in (parallel, lambda ids: parallel.generate(ids[:, :6], min_new_tokens=5, max_new_tokens=5)):
            with pytest.raises(sw.Error, match="beyond 8 tokens, a longrope scaling"):
                call(ids)
    mpt = tf.MptForCausalLM(tf.MptConfig(d_model=16, n_heads=2, n_layers=1, vocab_size=VOCABULARY)).eval()
    with sw.parallelize(mpt, "cpu", numerics="invariant") as parallel, pytest.raises(sw.Error, match="MPT"):
        parallel(ids)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_cache_beyond_its_sliding_window_keeps_the_bits_or_is_refused(device):
    model, ids = model_named("mistral").to(device), torch.arange(3, 13, device=device)[None]
    model.config.sliding_window = 9
    model = sw.distribute(model, device, numerics="invariant", compile=False)
    with torch.no_grad(), contextlib.closing(sw.controller(model)):
        whole, cache = model(ids).logits, {cache_name(model): model(ids[:, :8]).past_key_values}
        assert torch.equal(model(ids[:, 8:9], **cache).logits, whole[:, 8:9])
        with pytest.raises(sw.Error, match="window of 9") if ids.is_cuda else contextlib.nullcontext():
            assert torch.equal(model(ids[:, 9:], **cache).logits, whole[:, 9:])


@pytest.mark.parametrize("numerics", ["invariant", "exact"])
def test_cutoffs_give_the_same_tokens_on_any_devices_and_in_any_batch(numerics):
    cutoffs = {"typical_p": 0.5, "epsilon_cutoff": 0.003, "eta_cutoff": 0.01}
    found, settings = [], {"max_new_tokens": 6, "do_sample": True, "top_k": 0, "seed": 3, **cutoffs}
    for devices, prompts in (("cpu", [[5, 6, 7]]), ("cpu/3", [[5, 6, 7], [8, 9]])):
        options = {"numerics": numerics, "strategy": "tp", "inline": True}
        with sw.parallelize(model_named("llama"), devices, **options) as parallel:
            found.append(parallel.generate_batch(prompts, **settings)[0])
            assert found[-1] != parallel.generate_batch(prompts, **settings | dict.fromkeys(cutoffs))[0]
    assert found[0] == found[1]
