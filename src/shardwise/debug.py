"""`SHARDWISE_DEBUG`: print the compiler's stages to standard error."""

import os
import sys
from collections.abc import Callable

STAGES = ("graph", "plan", "programs")


def show(stage: str, text: Callable[[], str]) -> None:
    """Print `text()` if the variable lists this stage, or is on and lists none."""
    words = set(os.environ.get("SHARDWISE_DEBUG", "").lower().replace(",", " ").split()) - {"0", "false"}
    if stage in words or (words and words.isdisjoint(STAGES)):
        print(f"--- {stage} ---\n{text()}", file=sys.stderr, flush=True)
