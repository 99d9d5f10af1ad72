"""Teach a chat model one answer, export it, and ask it in plain `transformers`: python finetune.py [MODEL] [OUT]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "tuned"

tokenizer = AutoTokenizer.from_pretrained(name)
question = {"role": "user", "content": "Who are you?"}
answer = {"role": "assistant", "content": "I keep a lighthouse."}
ids = tokenizer.apply_chat_template([question, answer], return_tensors="pt")["input_ids"]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-4)


with sw.Trainer.from_pretrained(name, adamw, "cpu/2", strategy="tp", dtype="float32") as trainer:
    for step in range(1, 7):
        print(f"step {step}: loss {trainer.step({'input_ids': ids, 'labels': ids}):.3f}")
    trainer.export(out)

prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
tokens = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=12)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
