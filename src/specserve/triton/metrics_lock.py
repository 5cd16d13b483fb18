"""Decides which instance of `spec_decode` may publish metrics.

After a reload the old instance lives on while Triton holds any of its requests, and Triton 2.51 crashes if
two instances have the same metric family. So the new one asks, and waits until the old one has deleted it.
"""

import fcntl
import os


class MetricsLock:
    """Locks two folders that the children of one Triton share, which leaves nothing behind."""

    def __init__(self) -> None:
        self._holding = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
        self._asking = os.open(f"/proc/{os.getppid()}/task", os.O_RDONLY)
        self._is_ours = False
        fcntl.flock(self._asking, fcntl.LOCK_SH)

    def acquire(self) -> bool:
        """Returns whether this instance holds the lock now."""
        if not self._is_ours and _lock(self._holding):
            self._is_ours = True
            fcntl.flock(self._asking, fcntl.LOCK_UN)
        return self._is_ours

    def is_wanted(self) -> bool:
        if not self._is_ours:
            return False
        is_free = _lock(self._asking)
        fcntl.flock(self._asking, fcntl.LOCK_UN)
        return not is_free

    def release(self) -> None:
        for descriptor in (self._asking, self._holding):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        self._is_ours = False


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
