"""Have PyTorch pick kernels that add in a fixed order. Its switches are global, so they are on only during a call."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class _Switches:
    """They go back to the user's settings when the last thread leaves."""

    def __init__(self) -> None:
        self.lock, self.depth, self.before = threading.Lock(), 0, (False, False, False, False)

    def __enter__(self) -> None:
        with self.lock:
            if not self.depth:
                self.before = (
                    torch.are_deterministic_algorithms_enabled(),
                    torch.is_deterministic_algorithms_warn_only_enabled(),
                    torch._C._get_deterministic_fill_uninitialized_memory(),
                    torch._C._get_cudnn_benchmark(),
                )
                _set(True, False, False, False)
            self.depth += 1

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.depth -= 1
            if not self.depth:
                _set(*self.before)


def _set(is_on: bool, only_warns: bool, fills: bool, times_convolutions: bool) -> None:
    # The public function imports Inductor.
    torch._C._set_deterministic_algorithms(is_on, warn_only=only_warns)
    torch._C._set_deterministic_fill_uninitialized_memory(fills)
    torch._C._set_cudnn_benchmark(times_convolutions)


DETERMINISTIC = _Switches()


def deterministically(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with DETERMINISTIC:
        return function(*args, **kwargs)
