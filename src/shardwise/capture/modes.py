"""The state of a thread that records ops, and the settings of the process that recording changes."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.base import torch_compat
from shardwise.base.errors import Error, describe

_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", contextlib.__file__)


class _Thread(threading.local):
    scope: Any = None  # the `Scope` of the model's call or backward pass that this thread is in
    is_bridged = False  # whether CUDA's autocast rules apply to handles
    latest_node = -1  # autograd's number of the latest node whose op has been seen


THREAD = _Thread()


@contextlib.contextmanager
def isolated(keeps_grad_mode: bool = False) -> Iterator[None]:
    """Work on plain tensors, as in a new thread without gradients, wherever in PyTorch's dispatch this is called."""
    scope, is_bridged, THREAD.scope, THREAD.is_bridged = THREAD.scope, THREAD.is_bridged, None, False
    try:
        with torch_compat.default_dispatch(keeps_grad_mode and torch.is_grad_enabled()):
            yield
    finally:
        THREAD.scope, THREAD.is_bridged = scope, is_bridged


def recording(scope: Any) -> contextlib.AbstractContextManager[Any]:
    """PyTorch leaves a scope while that handles an op. This enters it again."""
    return scope or contextlib.nullcontext()


class Patches:
    """Replaces attributes while any `with` block on it is open. Each entry makes its replacement from the usual one."""

    def __init__(self, listed: Callable[[], Sequence[tuple[Any, str, Callable[[Any], Any]]]]) -> None:
        self._listed, self._lock, self._users = listed, threading.RLock(), 0
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for owner, name, replaced in self._listed() if self._users == 1 else ():
                usual, is_own = getattr(owner, name), name in vars(owner)
                put_back = functools.partial(setattr, owner, name, usual)
                self._undo.append(put_back if is_own else functools.partial(delattr, owner, name))
                setattr(owner, name, replaced(usual))

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                self._undo.pop()()


def is_own_code(filename: str) -> bool:
    """Whether a file is PyTorch's or ours, and so no part of the model."""
    return filename.startswith(_NOT_THE_MODEL)


def model_line(frames: traceback.StackSummary) -> str:
    """The innermost line of the model's own source; for a plain `torch.nn` module, of PyTorch's."""
    users = [frame for frame in frames if not is_own_code(frame.filename)]
    inner = users or [frame for frame in frames if frame.name == "forward"]
    if not inner:
        return "the model"
    frame = inner[-1]
    return f"{frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Report any failure of the model's Python as an `Error`, with the line that caused it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and not getattr(error, "wants_line", False):
            raise
        cause = (
            str(error) if isinstance(error, Error) else f"the model failed on these inputs: {describe(error)}"
        )
        kind = type(error) if isinstance(error, Error) else Error
        raise kind(f"{model_line(traceback.extract_tb(error.__traceback__))}: {cause}") from error
