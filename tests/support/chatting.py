"""A tiny chat model whose tokens are bytes, and `shardwise serve` as a process."""

import contextlib
import os
import subprocess
import sys

import tokenizers
import torch
import transformers as tf

from models import DECODER, randomized

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSES = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|end|>", "content": "text"},
    },
}
CONTEXT = 4096


def byte_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.add_tokens(["<call>", "</call>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token="<|end|>", response_template=RESPONSES
    )


def save_chat_model(path, **settings):
    (tokenizer := byte_tokenizer()).save_pretrained(path)
    sizes = (
        DECODER | {"vocab_size": 264, "num_attention_heads": 4, "max_position_embeddings": CONTEXT} | settings
    )
    torch.manual_seed(0)
    model = randomized(tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, eos_token_id=tokenizer.eos_token_id)))
    model.save_pretrained(path)
    return model, tokenizer


@contextlib.contextmanager
def serving(model, *flags, start=(), **variables):
    """Gives the process and the address of its API."""
    command = [
        sys.executable,
        *start,
        "-m",
        "shardwise",
        "serve",
        str(model),
        "--port",
        "0",
        "--name",
        "tiny",
        *flags,
    ]
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
