"""Run or train an unmodified PyTorch model on whatever devices you have."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.errors import DeviceLost, Error

if TYPE_CHECKING:
    from shardwise.api import from_pretrained, parallelize, plan
    from shardwise.parallel import Parallel
    from shardwise.planner.plan import Plan
    from shardwise.sharding.table import register_rule
    from shardwise.training.results import Result
    from shardwise.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "DeviceLost",
    "Error",
    "Parallel",
    "Plan",
    "Result",
    "Trainer",
    "from_pretrained",
    "parallelize",
    "plan",
    "register_rule",
]

# Imported on first use, so that workers start without the planner and `--help` without torch.
_HOMES = {
    "Parallel": "parallel",
    "Plan": "planner.plan",
    "Result": "training.results",
    "Trainer": "training.trainer",
    "from_pretrained": "api",
    "parallelize": "api",
    "plan": "api",
    "register_rule": "sharding.table",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
