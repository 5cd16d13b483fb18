"""Tunes glibc's allocator, which would keep the memory of large requests. Others are left alone."""

import ctypes
from contextlib import suppress

# With these variables, blocks from 1 MiB go back to the system when freed, and threads share heaps.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "MALLOC_ARENA_MAX": "2"}
MALLOC_ENVIRONMENT["MALLOC_TRIM_THRESHOLD_"] = str(2**23)  # Else a long prompt's copies all page-fault.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_large_blocks() -> None:
    """Undoes MALLOC_ENVIRONMENT's threshold, with the values that glibc would reach by itself."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def trim() -> None:
    """Gives the heap's free pages back to the system."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
