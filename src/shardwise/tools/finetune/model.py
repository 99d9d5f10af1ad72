"""Build a run's model and its `Trainer` from the settings, and export the result."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.api.trainer import Trainer
from shardwise.base.errors import Error, describe
from shardwise.hf.narrow import is_conv1d
from shardwise.ir.graph import EXACT
from shardwise.kernels.hashing import uniform
from shardwise.tools.finetune.settings import Settings
from shardwise.tools.finetune.templates import run_tokenizer
from shardwise.train.results import Result

ALL_LINEAR = "all-linear"
# The matrices of experts, which are no modules. `peft` finds the stacks that hold them.
_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def open_trainer(settings: Settings, devices: str, options: Mapping[str, Any]) -> Trainer:
    def adamw(model: Any) -> torch.optim.Optimizer:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.optim.AdamW(trained, settings.lr or 0.0, weight_decay=settings.weight_decay)

    torch.manual_seed(settings.seed)
    trainer = Trainer.from_pretrained(
        settings.model,
        adamw,
        devices,
        prepare=partial(prepared, settings),
        dtype=settings.dtype or "float32",
        master_weights=settings.master_weights,
        loss_scaling=settings.loss_scaling,
        revision=settings.revision,
        quantize=settings.quantize,
        clip_norm=settings.clip_norm or None,
        autocast=torch.bfloat16 if settings.autocast else None,
        seed=settings.seed,
        numerics=settings.numerics,
        digits=settings.digits,
        static=True,  # only the libraries' own code runs, and nothing changes the model between the steps
        **options,
    )
    trainer.is_disposable = True
    return trainer


def take_step(trainer: Trainer, settings: Settings, batch: Mapping[str, Any]) -> Result:
    trainer.optimizer.param_groups[0]["lr"] = settings.rate(trainer.steps)
    return trainer.step(batch)


def check_causal(model: Any) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise Error(f"{type(model).__name__} is no causal language model; train it with `sw.Trainer`")


def prepared(settings: Settings, model: Any) -> Any:
    check_causal(model)
    if not settings.lora:
        return model
    try:
        import peft
    except ImportError:
        raise Error("--lora needs the package peft; `pip install peft`") from None
    targets = _lora_targets(model, settings.lora_targets or ALL_LINEAR)
    alpha = float(settings.lora_alpha or 2 * settings.lora)
    config = peft.LoraConfig(
        r=settings.lora,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        task_type="CAUSAL_LM",
    )
    try:
        model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise Error(f"`peft` cannot add the adapters ({describe(error)}); check --lora-targets") from error
    if (names := sorted(set(targets) & set(_OF_EXPERTS))) and not getattr(
        model, "targeted_parameter_names", ()
    ):
        raise Error(f"--lora-targets names {names[0]}, which `peft` does not find among this model's experts")
    if settings.numerics == EXACT:  # the same distribution, in bits that do not depend on the CPU
        drawn = [weight for name, weight in model.named_parameters() if ".lora_A." in name]
        for number, weight in enumerate(drawn):
            keys = [torch.tensor(number), torch.arange(weight.numel()).view(weight.shape)]
            noise = uniform(torch.tensor(settings.seed), keys) * 2 - 1
            weight.data.copy_(noise * (1 / math.sqrt(weight.shape[1])))
    return model


def _lora_targets(model: Any, given: str) -> str | list[str]:
    """`peft` passes over a name that matches nothing, as long as another one matches."""
    names = given.replace(",", " ").split()
    if names == [ALL_LINEAR]:
        return ALL_LINEAR
    modules = dict(model.named_modules())
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    linear = [
        path
        for path, module in modules.items()
        if (isinstance(module, torch.nn.Linear) or is_conv1d(module)) and module is not head
    ]
    targets = []
    for name in names:
        matches = (
            linear if name == ALL_LINEAR else [path for path in modules if f".{path}".endswith(f".{name}")]
        )
        if (
            not matches
            and name in _OF_EXPERTS
            and any(hasattr(part, "is_transposed") for part in modules.values())
        ):
            matches = [name]
        if not matches:
            known = ", ".join(sorted({path.rpartition(".")[2] for path in linear}))
            raise Error(f"--lora-targets names {name}, which the model lacks; it has {known}")
        targets += matches
    if {head, embedding} & set(map(modules.get, targets)) - {None} and head.weight is embedding.weight:
        # An adapter can be merged into only one of the two if each has a weight of its own.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return targets


def end_tokens(generation_config: Any) -> list[int]:
    ends = generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def export_run(trainer: Trainer, settings: Settings, folder: Path) -> None:
    """The model stops at the tokens that ended the answers it learned, and has the template it learned them in."""
    generation: Any = trainer.model.generation_config
    if ends := list(dict.fromkeys([*end_tokens(generation), *settings.stop_tokens])):
        generation.eos_token_id = ends if len(ends) > 1 else ends[0]
        generation._from_model_config = False  # or `transformers` may take the ends from config.json again
    tokenizer = run_tokenizer(settings)
    if settings.lora:
        trainer.export(folder / "adapter", tokenizer=tokenizer)
    trainer.export(folder / "model", merge=True, tokenizer=tokenizer)
