"""Clears up after a Triton, even if the launcher is killed outright and cannot.

    python -m specserve.triton.cleanup SESSION FOLDER SHM_PREFIX

waits for its standard input to end, which it does when the launcher does.
"""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path


def sweep(session: int, shm_prefix: str) -> None:
    """Kills processes by session, since MPI puts its own in groups of their own."""
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)
    for region in Path("/dev/shm").glob(f"{shm_prefix}*"):
        region.unlink(missing_ok=True)


if __name__ == "__main__":
    session, folder, shm_prefix = sys.argv[1:]
    sys.stdin.buffer.read()
    sweep(int(session), shm_prefix)
    shutil.rmtree(folder, ignore_errors=True)
