"""The process-wide settings under which a model is traced."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

_AUTOCAST_FUNCTIONS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


@dataclass(frozen=True)
class Autocast:
    """The caller's autocast for the kind of device that its tensors are on."""

    kind: str = "cpu"
    dtype: torch.dtype | None = None

    @classmethod
    def at(cls, place: torch.device) -> "Autocast":
        kind = "cuda" if place.type == "cuda" else "cpu"
        return cls(kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The model's tensors seem to be on the CPU, so what it says of autocast on CUDA must hold there."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                torch.autocast("cpu", self.dtype, self.dtype is not None, cache_enabled=False)
            )
            for name in _AUTOCAST_FUNCTIONS if self.kind == "cuda" else ():
                stack.enter_context(mock.patch.object(torch, name, _for_the_cpu(getattr(torch, name))))
            yield


def _for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.current_thread()

    def redirected(*args: Any) -> Any:
        means_cuda = not args or args[0] == "cuda"
        return (
            function("cpu", *args[1:])
            if means_cuda and threading.current_thread() is thread
            else function(*args)
        )

    return redirected


@contextlib.contextmanager
def deferring_interrupts(pending: list[bool]) -> Iterator[None]:
    """Note a first Ctrl-C in `pending`. Raised while torch switches its dispatch modes, it can end the process."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return

    def note(*_: Any) -> None:
        if pending:
            raise KeyboardInterrupt
        pending.append(True)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pending:
            raise KeyboardInterrupt
