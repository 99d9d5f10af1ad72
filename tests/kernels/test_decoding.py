"""The ops and early starts that shorten a decoding step on a GPU."""

import pytest
import torch
import transformers

import shardwise as sw
from shardwise.kernels.decoding import STRETCH, long_argmax, put_
from shardwise.kernels.inductor import fuse
from shardwise.kernels.library import FUSIBLE, KERNELS


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_argmax_takes_the_first_of_the_best(device):
    scores = torch.randn(4, 20 * STRETCH + 5, device=device).round()
    scores[1, -1], scores[2, [9000, 15000]], scores[3] = 100, torch.nan, -torch.inf
    graph = torch.fx.Graph()
    graph.output((graph.call_function(FUSIBLE[long_argmax], (graph.placeholder("scores"),)),))
    function = fuse(graph, [scores]) if device == "cuda" else torch.fx.GraphModule({}, graph)
    assert torch.equal(function(scores)[0], scores.argmax(1, keepdim=True))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 2, -1])
def test_keys_and_values_are_written_in_one_launch(dim):
    targets, index = list(torch.randn(2, 3, 5, 7, 40, device="cuda")), torch.tensor([2], device="cuda")
    sources = [torch.randn_like(own).narrow(dim, 1, 1) for own in targets]
    expected = [own.index_copy(dim, index, new) for own, new in zip(targets, sources, strict=True)]
    KERNELS[put_](targets, dim, index, sources)
    assert all(map(torch.equal, targets, expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("devices", "strategy"), [("cuda:0", "auto"), ("cuda:0/2", "tp")])
def test_kernels_that_start_early_give_the_tokens_of_eager(monkeypatch, devices, strategy):
    """One row, matrices that are long enough for our kernels, and enough tokens for a race to show."""
    monkeypatch.setenv("SHARDWISE_FUSE", "first")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 20000, "num_hidden_layers": 2}
    config = transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with sw.parallelize(model, devices, strategy=strategy) as parallel:
        found = parallel.generate(torch.arange(9)[None], max_new_tokens=100, do_sample=False).cpu()
    with torch.no_grad():
        logits = model(found[:, :-1]).logits[0, 8:]
    assert (logits.amax(1) - logits.gather(1, found[0, 9:, None])[:, 0]).max() < 1e-3
