"""Turn a model's checks of tensors' contents into ops, which every call then runs."""

import dis
import functools
import traceback
from collections.abc import Callable
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from shardwise.base.errors import Error
from shardwise.base.users_code import is_users_code
from shardwise.capture.modes import THREAD, is_own_code, model_line
from shardwise.ir.graph import aten

_ENDS = ("RETURN", "YIELD", "FOR_ITER", "SEND")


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
            if is_users_code(code.co_filename) and _caught(code, caller.f_lasti) & _raised(frame):
                return None
        elif not is_own_code(code.co_filename) and _caught(code, caller.f_lasti):
            return None
    return passing


def _raised(frame: FrameType) -> set[str]:
    """The names that may match an exception of the frame's own code."""
    names = frame.f_code.co_names
    items = [AssertionError, *(frame.f_globals.get(name, frame.f_builtins.get(name)) for name in names)]
    kinds = [item for item in items if isinstance(item, type) and issubclass(item, Exception)]
    return {*names, *(base.__name__ for kind in kinds for base in kind.__mro__)}


@functools.lru_cache(4096)
def _caught(code: CodeType, offset: int) -> frozenset[str]:
    """The names in the `except` clauses around the instruction. A `contextlib.suppress` counts as a bare one."""
    bytecode: Any = dis.Bytecode(code)
    steps, names = [step for step in bytecode if step.opname not in ("EXTENDED_ARG", "NOT_TAKEN")], set[str]()
    for _ in bytecode.exception_entries:
        entry = next(
            (entry for entry in bytecode.exception_entries if entry.start <= offset < entry.end), None
        )
        if entry is None:
            break
        offset = entry.target
        first, *clause = (step for step in steps if step.offset >= offset)
        while first.opname == "PUSH_EXC_INFO":
            kinds = list(takewhile(lambda step: step.opname.startswith(("LOAD", "BUILD_TUPLE")), clause))
            test, *rest = clause[len(kinds) :]
            if test.opname != "CHECK_EXC_MATCH":
                is_suppressed = test.opname == "WITH_EXCEPT_START" and "suppress" in code.co_names
                names.update(["Exception"] * (is_suppressed or clause[0].opname == "POP_TOP"))
                break
            names.update(str(step.argval) for step in kinds)
            clause = [step for step in steps if step.offset >= rest[0].argval]
    return frozenset(names)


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
