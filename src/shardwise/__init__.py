"""Run or train an unmodified PyTorch model on whatever devices you have."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.base.errors import DeviceLost, Error

if TYPE_CHECKING:
    from shardwise.api.distributed import controller, distribute
    from shardwise.api.functions import from_pretrained, parallelize, plan
    from shardwise.api.logprobs import token_logprobs
    from shardwise.api.parallel import Parallel
    from shardwise.api.trainer import Trainer
    from shardwise.planner.plan import Plan
    from shardwise.serve.request import Completion
    from shardwise.sharding.table import register_rule
    from shardwise.train.results import Result

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "DeviceLost",
    "Error",
    "Parallel",
    "Plan",
    "Result",
    "Trainer",
    "controller",
    "distribute",
    "from_pretrained",
    "parallelize",
    "plan",
    "register_rule",
    "token_logprobs",
]

# Imported on first use, so that workers start without the planner and `--help` without torch.
_HOMES = {
    "Completion": "serve.request",
    "Parallel": "api.parallel",
    "Plan": "planner.plan",
    "Result": "train.results",
    "Trainer": "api.trainer",
    "controller": "api.distributed",
    "distribute": "api.distributed",
    "from_pretrained": "api.functions",
    "parallelize": "api.functions",
    "plan": "api.functions",
    "register_rule": "sharding.table",
    "token_logprobs": "api.logprobs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
