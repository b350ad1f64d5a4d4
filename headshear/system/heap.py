"""Handing freed memory back to the system.

glibc keeps freed blocks that lie below a live one, and every kept tensor leaves a few live ones.
"""

import ctypes
import os

import psutil

_SLACK = 2**27
# What the process held after its first batch since the last trim, which the next batches would use again.
_working_bytes: int | None = None


def trim_heap() -> None:
    global _working_bytes
    _working_bytes = None
    if os.name == "posix":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def limit_heap() -> None:
    """Call it between batches. It trims only once they pile up, as the next one must then fault all its pages in."""
    global _working_bytes
    held = psutil.Process().memory_info().rss
    if _working_bytes is None or held < _working_bytes:
        _working_bytes = held
    elif held > _working_bytes + _SLACK:
        trim_heap()
