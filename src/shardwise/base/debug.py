"""`SHARDWISE_DEBUG`: print the compiler's stages to standard error."""

import os
import sys
from collections.abc import Callable

STAGES = ("graph", "plan", "programs", "recompiles")


def _words() -> set[str]:
    return set(os.environ.get("SHARDWISE_DEBUG", "").lower().replace(",", " ").split()) - {"0", "false"}


def shows(stage: str) -> bool:
    """Whether the variable lists this stage, or is on and lists none."""
    words = _words()
    return stage in words or (bool(words) and words.isdisjoint(STAGES))


def show(stage: str, text: Callable[[], str]) -> None:
    if shows(stage):
        print(f"--- {stage} ---\n{text()}", file=sys.stderr, flush=True)
