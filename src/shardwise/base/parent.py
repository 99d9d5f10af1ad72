"""End a child process when the process that started it has ended."""

import os
import threading
import time
from collections.abc import Callable


def when_parent_ends(parent: int, end: Callable[[], object]) -> None:
    """A pipe would not show it, because the parent's forked children hold that too."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        end()

    threading.Thread(target=watch, daemon=True).start()
