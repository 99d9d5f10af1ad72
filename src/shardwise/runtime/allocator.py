"""Tell glibc's allocator when to keep freed memory. Other C libraries are left as they are."""

import ctypes
import sys

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def trim() -> None:
    """Give back what reading weights or programs left free."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def keep_freed_memory() -> None:
    """Each training step needs the same large tensors again, and faulting their pages in costs a tenth of it."""
    if sys.platform == "linux" and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
