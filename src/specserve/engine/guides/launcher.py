"""The engine's handle on the zygote, which starts at the first guide and again if it dies."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

Describe = Callable[[], tuple[str, int]]  # the tokenizer's JSON and its EOS id


class Launcher:
    def __init__(self, describe: Describe, each: int, total: int) -> None:
        """A worker may have `each` bytes, and all together `total`."""
        self._describe, self._limits = describe, (each, total)
        self._zygote: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self) -> socket.socket:
        """Returns a connection to a worker that will soon be there. BlockingIOError says to ask later."""
        ours, theirs = socket.socketpair()
        with theirs:
            if self._zygote:
                with suppress(ConnectionError):
                    socket.send_fds(self._zygote[1], [b"f"], [theirs.fileno()])
                    return ours
                self.close()
            self._zygote = self._start()
            socket.send_fds(self._zygote[1], [b"f"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        if self._zygote:
            (process, control), self._zygote = self._zygote, None
            with control, suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)  # The zygote ends its workers first.
            process.kill()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        control.setblocking(False)
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid(), *self._limits))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "specserve.engine.guides.zygote", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},  # It needs our packages.
            )
        threading.Thread(
            target=_feed_and_reap, args=(process, self._describe), name="specserve-zygote", daemon=True
        ).start()
        return process, control


def _feed_and_reap(process: subprocess.Popen[bytes], describe: Describe) -> None:
    assert process.stdin
    try:
        with suppress(BrokenPipeError), process.stdin:
            description, eos_id = describe()
            process.stdin.write(f"{eos_id}\n{description}".encode())
            del description  # This thread lasts as long as the zygote.
    finally:
        process.wait()
