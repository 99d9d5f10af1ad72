"""Hold Ctrl-C back while it would leave the accounts of the handles, or PyTorch's dispatch modes, half changed."""

import _thread
import contextlib
import functools
import importlib
import signal
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import FrameType
from typing import Any

import cachetools
import torch

MOST_SECONDS_HELD, SECONDS_TO_RETRY = 1.0, 0.001
_OURS, _STANDARD = f"{Path(__file__).parents[1]}/", sysconfig.get_path("stdlib")
_LIBRARIES = (
    *(f"{Path(str(library.__file__)).parent}/" for library in (torch, cachetools)),
    "<frozen",
    "<string>",
)
_DELICATE = (
    *(_OURS + part for part in ("capture/", "control/", "train/runner.py", "train/precision.py")),
    # A signal that was held back would often arrive here, and leave gradients turned off.
    *(_LIBRARIES[0] + part for part in ("optim/", "autograd/grad_mode.py")),
)
# These take long, and change no account.
_STURDY = tuple(_OURS + part for part in ("compiler/compile", "runtime/", "distributed/"))


class _Handler:
    """It raises as Python's own does, but at a delicate place it has the signal sent again a moment later."""

    deadline = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if now > self.deadline + MOST_SECONDS_HELD:
            self.deadline = now + MOST_SECONDS_HELD
        if now < self.deadline and frame and _is_delicate(frame):
            _thread.start_new_thread(_send_again, (threading.get_ident(),))  # `threading` would take locks
            return
        self.deadline = 0.0
        raise KeyboardInterrupt


_HANDLER = _Handler()


def _send_again(thread: int) -> None:
    time.sleep(SECONDS_TO_RETRY)
    signal.pthread_kill(thread, signal.SIGINT)


def _is_delicate(innermost: FrameType) -> bool:
    """Only the frames within the innermost one of the user's own code count."""
    files = []
    for frame, _ in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD) and "site-packages" not in file
        if not (is_standard or file.startswith((_OURS, *_LIBRARIES))):
            break
        files.append(file)
    is_sturdy = innermost.f_code is _block.__code__ or any(file.startswith(_STURDY) for file in files)
    return not is_sturdy and any(file.startswith(_DELICATE) for file in files)


def _replace_handler(old: Iterable[Any], new: Any) -> Any:
    """Returns the handler that it has replaced. One of the script's own stays."""
    is_replaced = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) in old
    )
    return signal.signal(signal.SIGINT, new) if is_replaced else None


def guard_interrupts() -> None:
    """A notebook puts Python's handler back for each cell, so this comes before each call."""
    _replace_handler([signal.default_int_handler], _HANDLER)


def stop_guarding() -> None:
    _replace_handler([_HANDLER], signal.default_int_handler)


def _block(acquire: Callable[[], bool]) -> None:
    acquire()


def wait_for(future: "Future[Any]", seconds: float = -1) -> BaseException | None:
    """Returns the future's exception. Ctrl-C can end this wait, whereas in a future's own it may leave a lock held."""
    if not future.done():
        (gate := threading.Lock()).acquire()
        future.add_done_callback(lambda _: gate.release())
        _block(functools.partial(gate.acquire, timeout=seconds))
    return future.exception() if future.done() else None


@contextlib.contextmanager
def deferring_interrupts(pending: list[bool]) -> Iterator[None]:
    """Note a first Ctrl-C in `pending`, and raise it at the block's end."""

    def note(*_: Any) -> None:
        if pending:
            raise KeyboardInterrupt
        pending.append(True)

    usual = _replace_handler([signal.default_int_handler, _HANDLER], note)
    try:
        yield
    finally:
        _replace_handler([note], usual)
        if pending:
            raise KeyboardInterrupt


@functools.cache
def import_whole(name: str) -> Any:
    """Ctrl-C in the midst of a large import would leave it broken for the life of a notebook's kernel."""
    with deferring_interrupts([]):
        return importlib.import_module(name)
