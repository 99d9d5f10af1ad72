"""Turn a model's checks of tensors' contents into ops, which every call then runs."""

import dis
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from shardwise.base.errors import Error
from shardwise.base.torch_compat import tree_leaves
from shardwise.base.users_code import is_users_code
from shardwise.capture.modes import THREAD, is_own_code, model_line
from shardwise.ir.graph import aten

_ENDS = ("RETURN", "YIELD", "FOR_ITER", "SEND")
_ENDS_OF_TEST = ("CHECK_EXC_MATCH", "POP_", "STORE_", "DELETE_", "RERAISE", "RAISE_", "RETURN_")


class NeedsContents(Error):
    """Python asked for the contents of a tensor that has only a shape."""

    wants_line = True

    def __init__(
        self, message: str = "Python needs the contents of a tensor that has none; give real tensors"
    ) -> None:
        super().__init__(message)


def message_of(message: Callable[[], str] | None) -> str:
    """Nothing for a message that shows a tensor, since that would end the graph."""
    scope = THREAD.scope
    refusal, scope.may_read = scope.refusal, False
    try:
        return str(message()) if message else ""
    except Exception:  # eager would not have asked for it
        return ""
    finally:
        scope.refusal, scope.may_read = refusal, True


def require(condition: Tensor, message: str) -> None:
    """The call fails unless the condition holds, so the path that was recorded is never the wrong one."""
    detail = f": {message}" if message else ""
    aten._assert_async.msg(condition, f"the check at {model_line(traceback.extract_stack())} failed{detail}")


def passing_value(frame: FrameType) -> bool | None:
    """If the frame is about to branch, and one side does nothing but raise, the value that leads to the other.

    It is None if the model, or the script around an eager call, could catch that exception and go on.
    """
    passing, scope = _passing_value(frame.f_code, frame.f_lasti), THREAD.scope
    is_outside = False
    for caller, _ in traceback.walk_stack(frame) if passing is not None else ():
        code = caller.f_code
        if is_outside := is_outside or id(caller) in scope.callers:
            if not scope.raises_in_caller:
                break
            if is_users_code(code.co_filename) and _would_catch(caller, frame):
                return None
        elif not is_own_code(code.co_filename) and _caught(code, caller.f_lasti):
            return None
    return passing


def _would_catch(caller: FrameType, frame: FrameType) -> bool:
    """Whether the caller awaits one of the exceptions that the frame's own code names."""

    def kinds_in(owner: FrameType, names: Iterable[str]) -> list[type]:
        items = tree_leaves([owner.f_globals.get(name, owner.f_builtins.get(name)) for name in names])
        return [item for item in items if isinstance(item, type) and issubclass(item, Exception)]

    caught, names = _caught(caller.f_code, caller.f_lasti), frame.f_code.co_names
    if not caught or not caught.isdisjoint(["BaseException", *names]):
        return bool(caught)
    awaited = tuple(kinds_in(caller, caught))
    return any(issubclass(kind, awaited) for kind in (AssertionError, *kinds_in(frame, names)))


@functools.lru_cache(4096)
def _caught(code: CodeType, offset: int) -> frozenset[str]:
    """The names of the exceptions that the `except` clauses and `contextlib.suppress` around the instruction take."""
    bytecode: Any = dis.Bytecode(code)
    steps, names = [step for step in bytecode if step.opname != "EXTENDED_ARG"], set[str]()
    for _ in bytecode.exception_entries:
        entry = next(
            (entry for entry in bytecode.exception_entries if entry.start <= offset < entry.end), None
        )
        if entry is None:
            break
        offset = entry.target
        first, second = [step for step in steps if step.offset >= offset][:2]
        if first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START":
            names.update(_clauses(steps, second.offset))
        elif second.opname == "WITH_EXCEPT_START" and "suppress" in code.co_names:
            names.add("Exception")
    return frozenset(names)


def _clauses(steps: Sequence[dis.Instruction], start: int) -> Iterator[str]:
    """The names in a chain of `except` clauses. A bare one, or one with an expression, may take any exception."""
    following = [step for step in steps if step.offset >= start]
    test = list(takewhile(lambda step: not step.opname.startswith(_ENDS_OF_TEST), following))
    if following[0].opname == "POP_TOP":
        yield "BaseException"
    elif following[len(test)].opname == "CHECK_EXC_MATCH":
        for step, after in pairwise(following[: len(test) + 1]):
            if step.opname not in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "BUILD_TUPLE"):
                yield "BaseException"
            elif step.opname != "BUILD_TUPLE" and after.opname != "LOAD_ATTR":
                yield step.argval
        yield from _clauses(steps, following[len(test) + 1].argval)


@functools.lru_cache(4096)
def _passing_value(code: CodeType, last: int) -> bool | None:
    steps = [step for step in dis.Bytecode(code) if step.opname not in ("EXTENDED_ARG", "TO_BOOL")]
    at = {step.offset: index for index, step in enumerate(steps)}

    def first_from(offset: int) -> int:
        return min(index for start, index in at.items() if start >= offset)

    def raises(start: int) -> bool:
        for step in steps[start:]:
            if step.opname == "RAISE_VARARGS":
                return True
            if "JUMP" in step.opname or step.opname.startswith(_ENDS):
                break
        return False

    jump = steps[index := first_from(last)]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    if_jumping, if_not = raises(first_from(jump.argval)), raises(index + 1)
    return None if if_jumping == if_not else jump.opname.endswith("TRUE") == if_not
