"""Stream a chat model's answer from two CPU workers: python generate.py [MODEL] [PROMPT]"""

import sys

from transformers import AutoTokenizer, TextStreamer

import shardwise as sw

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompt = sys.argv[2] if len(sys.argv) > 2 else "Why is the sky blue?"

tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

with sw.from_pretrained(name, "cpu/2", strategy="tp", dtype="float32") as parallel:
    parallel.generate(**inputs, max_new_tokens=40, streamer=streamer)
    print(parallel.plan)
