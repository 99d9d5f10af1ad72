"""Every causal language model of `transformers`, at a tiny size, against eager: forward, backward and `generate`."""

import contextlib
import copy
import random
import warnings

import pytest
import torch
import transformers as tf
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

import shardwise as sw
from completions import assert_completes_alike, expected_for
from invariance import padded
from models import randomized
from shardwise.hf import logprobs
from steps import without_dropout

MOST_PARAMETERS = 2 * 10**7
# A config's attribute gets the size of the first group that has its name.
SIZES = {
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads
        num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token index_n_heads linear_num_key_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_local_experts num_experts n_routed_experts moe_num_experts linear_num_value_heads zero_expert_num
        state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size rotary_dim index_topk""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    8: """head_dim d_head d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        kv_channels mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim hidden_size_per_layer_input""",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim",
    32: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width attention_hidden_size",
    48: """intermediate_size ffn_dim n_inner d_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size dense_intermediate_size""",
    64: "max_position_embeddings n_positions max_seq_len mamba_d_ssm",
    128: "vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}

HYBRID = ["linear_attention", "full_attention"]
INDEXER = {
    "indexer_n_heads": 16,
    "indexer_head_dim": 16,
    "indexer_kv_heads": 1,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# What some models need beyond that.
OWN = {
    "axk2": {"index_n_heads": 16},  # with few heads many scores are zero, and any of those may be chosen
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "deepseek_v32": {"index_n_heads": 16},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "intermediate_size": 48,
        "activation_sparsity_pattern": [0.5, 0.0],
    },
    "glm_moe_dsa": {"index_n_heads": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen4_exp_text": INDEXER,
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 4,
    },
    "rwkv": {"use_cache": False},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False},
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_headdim": 8,
        "use_mem_rope": False,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(settings, fills=False):
    """The arguments of a config that has these settings, but is tiny. `fills` also sets the sizes that are None."""
    tiny = {}
    for name, item in settings.items():
        if isinstance(item, dict) and name.endswith("config"):
            tiny[name] = shrunk(item, fills) | {key: item[key] for key in ("model_type",) if key in item}
        elif name in SIZE_OF and (type(item) is int or (item is None and fills)):
            tiny[name] = SIZE_OF[name]
        elif name.endswith("token_id") and type(item) is int:
            tiny[name] = min(item, 2)
        elif name.endswith(("layer_types", "layers_block_type")) and isinstance(item, list):
            tiny[name] = [*dict.fromkeys(item), item[0]][:2]
    return tiny


def variants(kind):
    """Latent attention has a key for each head, and a state-space layer's heads must fill its width."""
    defaults = tf.AutoConfig.for_model(kind).to_dict()
    for usual in (shrunk(defaults) | OWN.get(kind, {}), shrunk(defaults, True) | OWN.get(kind, {})):
        yield usual
        yield usual | {"num_key_value_heads": 4}
        yield usual | {"num_heads": 8}
        yield {name: item for name, item in usual.items() if not isinstance(item, list)} | {
            "num_hidden_layers": 4
        }


def logits_of(model, ids):
    length = ids.shape[1]
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    return model(input_ids=ids, attention_mask=mask).logits


def forward_and_backward(model, ids):
    model.zero_grad()
    logits = logits_of(model, ids)
    torch.nn.functional.cross_entropy(logits.flatten(0, -2)[: ids.numel()], ids.flatten().roll(1)).backward()
    return logits.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def working_model(kind, ids):
    """The model, and what eager gives. None if no tiny form of it runs in eager."""
    for settings in variants(kind):
        try:
            config = tf.AutoConfig.for_model(kind, **copy.deepcopy(settings))
            with torch.device("meta"):
                if tf.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = without_dropout(tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)).eval()
            expected = forward_and_backward(copy.deepcopy(model), ids)
            if expected[0].isfinite().all():
                return model, expected
        except Exception:  # these sizes do not suit the model
            continue
    return None


def some_ids(length):
    return torch.randint(3, 100, (2, length), generator=torch.Generator().manual_seed(0))


def generated(model, ids):
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


def if_eager_can(function, *arguments):
    with contextlib.suppress(Exception):
        return function(*arguments)


def assert_same_passes(found, expected):
    logits, gradients = expected
    largest = max(float(gradient.abs().max()) for gradient in gradients.values() if gradient is not None)
    torch.testing.assert_close(found[0], logits, rtol=0, atol=2e-4 * float(logits.abs().max()))
    torch.testing.assert_close(found[1], gradients, rtol=2e-3, atol=2e-5 * largest)


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.quick_cases()
def test_a_causal_language_model(kind):
    """The second length is compiled with symbols, and that program serves the others where it can.

    The last length's backward pass is copied from the earlier ones.
    """
    ids = some_ids(8)
    with warnings.catch_warnings(action="ignore"):
        try:
            model, expected = working_model(kind, ids)
        except Exception:
            pytest.skip("no tiny form of it runs in eager")
    twin = copy.deepcopy(model)
    with sw.controller(sw.distribute(model, "cpu/2", strategy="tp", inline=True)) as controller:
        with torch.no_grad():
            assert_same_passes((logits_of(model, ids), expected[1]), expected)
        assert_same_passes(forward_and_backward(model, ids), expected)
        assert all(device.flops for device in controller.plan.devices)
        for longer in map(some_ids, (11, 10, 13, 9, 12)):
            if expected := if_eager_can(forward_and_backward, twin, longer):
                assert_same_passes(forward_and_backward(model, longer), expected)
        if (tokens := if_eager_can(generated, twin, ids)) is not None:
            assert torch.equal(generated(model, ids), tokens)


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.quick_cases()
def test_batches_of_a_causal_language_model(kind):
    """A window is made shorter than the prompts. Log-probabilities show a wrong cache where tokens would not."""
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZE_OF, "sliding_window", 6)
        try:
            model, _ = working_model(kind, some_ids(8))
            prompts = [some_ids(length)[0].tolist() for length in (37, 3)]
            expected_for(randomized(model), prompts[0], max_new_tokens=4)
        except Exception:
            pytest.skip("no tiny form of it generates in eager")
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        assert_completes_alike(parallel, model, prompts, [4, 3], do_sample=False)
        print("paged" if parallel._controller.store.paged else "not paged")


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.quick_cases()
def test_short_prompts_of_a_causal_language_model(kind):
    """They are filled up, and later calls reuse the first one's steps. The penalty makes the tokens vary."""
    settings = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "repetition_penalty": 2.0}
    prompts = some_ids(6).split(1)
    with warnings.catch_warnings(action="ignore"):
        try:
            model = randomized(working_model(kind, some_ids(8))[0])
            expected = [copy.deepcopy(model).generate(ids, **settings).tolist() for ids in prompts]
        except Exception:
            pytest.skip("no tiny form of it generates in eager")
    with sw.parallelize(model, "cpu") as parallel:
        assert [parallel.generate(ids, **settings).tolist() for ids in prompts] == expected


@pytest.mark.parametrize("kind", MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.quick_cases()
def test_batches_of_an_encoder_decoder(kind):
    prompts = [some_ids(length)[0].tolist() for length in (37, 3)]
    with warnings.catch_warnings(action="ignore"):
        try:
            config = tf.AutoConfig.for_model(kind, **next(variants(kind)) | {"decoder_start_token_id": 0})
            with torch.device("meta"):
                assert tf.AutoModelForSeq2SeqLM.from_config(config).num_parameters() <= MOST_PARAMETERS
            torch.manual_seed(0)
            model = randomized(tf.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32))
            expected_for(model, prompts[0], max_new_tokens=4)
        except Exception:
            pytest.skip("no tiny form of it generates in eager")
    with sw.parallelize(model, "cpu/2", strategy="tp", inline=True) as parallel:
        assert_completes_alike(parallel, model, prompts, [4, 3], do_sample=False)
        assert all(device.flops for device in parallel.plan.devices)


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@pytest.mark.quick_cases()
def test_a_causal_language_model_is_invariant_or_refused(kind, monkeypatch):
    """In bfloat16, where a rounding in another place would show."""
    monkeypatch.setattr(logprobs, "FEWEST_CHUNKED", 0)
    monkeypatch.setitem(SIZE_OF, "sliding_window", 6)
    prompts = [some_ids(length)[0].tolist() for length in (9, 3)]
    with warnings.catch_warnings(action="ignore"):
        try:
            model = randomized(working_model(kind, some_ids(8))[0]).bfloat16()
            expected_for(model, prompts[0], max_new_tokens=3)
        except Exception:
            pytest.skip("no tiny form of it generates in eager")
    ids, wide = torch.tensor(prompts[:1]), copy.deepcopy(model).float()
    # Moshi leaves its window to the cache.
    if kind == "moshi" or not torch.allclose(wide(ids).logits[:, :4], wide(ids[:, :4]).logits, atol=1e-5):
        pytest.skip("in eager too, a whole row gives other logits than decoding")
    with sw.parallelize(model, "cpu", numerics="invariant") as parallel:
        try:
            answers = parallel.generate_batch(prompts, max_new_tokens=3, eos_token_id=None)
        except sw.Error as error:
            if "has no invariant form" not in str(error):
                raise
            pytest.skip(str(error))
        sequences = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        ids, mask = padded(sequences, random.Random(0))
        for scores, is_token, answer in zip(
            sw.token_logprobs(parallel, ids, mask), mask, answers, strict=True
        ):
            assert scores[is_token[1:] > 0][-3:].tolist() == answer.logprobs
