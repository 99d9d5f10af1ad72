"""The errors that Shardwise raises on purpose."""


class Error(Exception):
    """Names the cause of a failure and its remedy."""


class DeviceLost(Error):
    """A device died or stopped answering, so the tensors that it held are gone."""


class WorkerGone(DeviceLost):
    """A worker of this rank was killed or stopped, so no other rank is the cause."""


class Survived(Error):
    """A worker failed but can go on: no peer is left waiting for it, and its buffers are unchanged."""


class Unsupported(Error):
    """One way of generating cannot serve this model or this setting, so another may be tried."""


class Damaged(Error):
    """A checkpoint's file cannot be read."""


def describe(error: BaseException) -> str:
    """Another library's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
