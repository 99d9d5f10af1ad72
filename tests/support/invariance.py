"""Score the same tokens in many ways, and list the ways that give other bits."""

import copy
import random
from unittest import mock

import peft
import torch

import shardwise as sw
from mixtures import FAMILIES, mixture
from models import VOCABULARY, build
from shardwise.serve import sizing

NEW = 5


def model_named(name, dtype=torch.float32):
    model = mixture(name) if name in FAMILIES else build(name.removesuffix("+lora"))
    if name.endswith("+lora"):
        adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, adapters).eval()
    return model.to(dtype)


def padded(sequences, generator):
    """Each row lies at a random place in a batch of a random length."""
    length = max(map(len, sequences)) + generator.randrange(4)
    ids, mask = torch.zeros(2, len(sequences), length, dtype=torch.int64)
    for row, tokens in enumerate(sequences):
        start = generator.randint(0, length - len(tokens))
        ids[row, start : start + len(tokens)], mask[row, start : start + len(tokens)] = (
            torch.tensor(tokens),
            1,
        )
    return ids, mask


def in_chunks_of(count):
    usual = sizing.limits_for
    return mock.patch.object(sizing, "limits_for", lambda own: usual(own)._replace(tokens=count))


def differences(model, devices, numerics, seed=0, longest=40, **options):
    """The reference is each sequence alone, on one device. Also returns the plan of the backward pass."""
    generator, alone = random.Random(seed), "cuda:0" if "cuda" in devices else "cpu"
    shared = generator.choices(range(3, VOCABULARY), k=17)
    lengths = [longest, *(generator.randint(1, longest) for _ in range(3))]
    prompts = [generator.choices(range(3, VOCABULARY), k=length) for length in lengths]
    prompts += [[*shared, 5], [*shared, 7, 9]]
    settings = {"max_new_tokens": NEW, "do_sample": True, "top_p": 0.9, "eos_token_id": None}
    seeds, found = list(range(len(prompts))), {}
    with sw.parallelize(model, alone, numerics=numerics, compile=False) as single:
        answers = [single.generate_batch([own], seed=[at], **settings)[0] for at, own in enumerate(prompts)]
        sequences = [own + answer.tokens for own, answer in zip(prompts, answers, strict=True)]
        logits = [single(torch.tensor([own])).logits[0].cpu() for own in sequences]
    model = sw.distribute(copy.deepcopy(model), devices, numerics=numerics, **options)
    with sw.controller(model) as controller:
        ids, mask = padded(sequences, generator)
        (scores := sw.token_logprobs(model, ids, mask)).sum().backward()
        rows = [
            row[own[1:] > 0][-NEW:].tolist() for row, own in zip(scores.detach().cpu(), mask, strict=True)
        ]
        found["training"], plan = rows == [answer.logprobs for answer in answers], controller.plan
        with in_chunks_of(generator.randint(16, 40)):
            for way in ("chunks", "a reused prefix"):
                found[way] = controller.generate_batch(prompts, seed=seeds, **settings) == answers
        with torch.no_grad():
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            batch = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits.cpu()
            found["padding"] = torch.equal(batch[mask > 0], torch.cat(logits))
            ids = torch.tensor([sum(sequences[:2], [])])  # noqa: RUF017
            positions = torch.cat([torch.arange(len(own)) for own in sequences[:2]])[None]
            packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits.cpu()
            found["packing"] = model.config.model_type == "gpt_oss" or torch.equal(
                packed[0], torch.cat(logits[:2])
            )
    return [way for way, is_same in found.items() if not is_same], plan
