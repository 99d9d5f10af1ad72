"""Small mixtures of experts."""

import torch
import transformers as tf
from torch import nn

from models import TOKENS, VOCABULARY, randomized

SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    **TOKENS,
}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
NARROW = {"moe_intermediate_size": 48}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 5, "head_dim": 8, "norm_topk_prob": True, **NARROW},
    "deepseek_v3": NARROW
    | {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
    }
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    "granitemoe": {"num_local_experts": 7, "num_experts_per_tok": 3},
    "qwen2_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 1,
        "shared_expert_intermediate_size": 16,
        **NARROW,
    },
}


def mixture(family, **settings):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **settings})
    model = tf.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(("_bias", "gate.weight", "router.weight")):
            nn.init.normal_(weight, std=0.3)
    return randomized(model)


class Own(nn.Module):
    """Written by hand. `counting` and `adding` vary how it finds the groups and how it sums a token's rows."""

    def __init__(self, counting="histc", adding="index_add", favours_first=False):
        super().__init__()
        torch.manual_seed(0)
        self.counting, self.adding, self.favours_first = counting, adding, favours_first
        self.embed, self.router = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 5)
        self.up, self.down = (
            nn.Parameter(torch.randn(5, 16, 64) / 4),
            nn.Parameter(torch.randn(5, 64, 16) / 8),
        )

    def forward(self, ids):
        hidden = self.embed(ids).flatten(0, 1)
        scores = self.router(hidden) + 9 * self.favours_first * (torch.arange(5, device=ids.device) == 0)
        weights, experts = scores.sigmoid().topk(1 if self.favours_first else 2)
        order, choices = experts.flatten().argsort(stable=True), experts.shape[1]
        if self.counting == "histc":
            counts = experts.flatten().float().histc(5, 0, 5)
        else:
            counts = (experts.flatten()[:, None] == torch.arange(5, device=ids.device)).sum(0)
        ends = counts.cumsum(0).int()
        rows = torch._grouped_mm(hidden[order // choices], self.up, ends).cos()
        rows = torch._grouped_mm(rows, self.down, ends) * weights.flatten()[order, None] + 0.1
        if self.adding == "index_add":
            return hidden.index_add(0, order // choices, rows)
        if self.adding == "argsort":
            return hidden + rows[order.argsort()].view(-1, choices, 16).sum(1)
        rows = rows if self.adding == "scatter_add" else rows.cumsum(0)
        return hidden.scatter_add(0, (order // choices)[:, None].expand(-1, 16), rows)
