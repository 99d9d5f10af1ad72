"""Teach a model to answer a sum rightly and briefly, by group relative policy optimization (GRPO).

One model both samples and trains, so no weight is copied in between. Under invariant numerics the trainer gives each
token the very probability with which it was sampled, so every importance ratio is 1.
"""

import argparse
import random
import re

import torch
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import shardwise as sw

CLIP = 0.2


def problem(tokenizer):
    """A prompt's tokens, and the right answer."""
    first, second = random.randint(1, 9), random.randint(1, 9)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"What is {first} + {second}?"},
    ]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False), str(first + second)


def reward(completion, answer, expected):
    """Half a point if the answer's last number is right, and the other half if it also ends in time."""
    is_right = re.findall(r"\d+", answer)[-1:] == [expected]
    return is_right * (1.0 if completion.finish_reason == "stop" else 0.5)


def padded(rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def update(model, optimizer, prompts, completions, advantages):
    """Take one step. Returns the importance ratios of the sampled tokens."""
    pairs = list(zip(prompts, completions, strict=True))
    ids = padded([prompt + completion.tokens for prompt, completion in pairs])
    mask = padded([[1] * (len(prompt) + len(completion.tokens)) for prompt, completion in pairs])
    # Entry t scores token t + 1, so a completion's entries start one before its first token.
    sampled = padded([[0.0] * (len(prompt) - 1) + completion.logprobs for prompt, completion in pairs])
    is_new = padded(
        [[False] * (len(prompt) - 1) + [True] * len(completion.tokens) for prompt, completion in pairs]
    )

    ratios = (sw.token_logprobs(model, ids, mask) - sampled).exp()
    gains = torch.minimum(
        ratios * advantages[:, None], ratios.clamp(1 - CLIP, 1 + CLIP) * advantages[:, None]
    )
    loss = -(gains * is_new).sum() / is_new.sum()
    loss.backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return ratios.detach().cpu()[is_new]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--numerics", default="invariant")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--problems", type=int, default=3, help="in each step")
    parser.add_argument("--group", type=int, default=6, help="answers to each problem")
    given = parser.parse_args()

    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = sw.distribute(given.model, given.devices, dtype=torch.float32, numerics=given.numerics)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with sw.controller(model) as controller:
        for step in range(1, given.steps + 1):
            problems = [problem(tokenizer) for _ in range(given.problems)]
            prompts, expected = zip(*(own for own in problems for _ in range(given.group)), strict=True)
            completions = controller.generate_batch(
                prompts, max_new_tokens=12, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, seed=step
            )
            answers = [tokenizer.decode(own.tokens, skip_special_tokens=True) for own in completions]
            rewards = torch.tensor(list(map(reward, completions, answers, expected))).view(-1, given.group)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            ratios = update(model, optimizer, prompts, completions, advantages.flatten())
            print(
                f"step {step}: reward {rewards.mean():.3f}, {(ratios != 1).sum()} of {len(ratios)} ratios "
                f"are not 1, by at most {(ratios - 1).abs().max():.1e}; {answers[0]!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
