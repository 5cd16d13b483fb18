"""Starts `specserve serve` for a measurement, on ports of its own."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from specserve.core.errors import ConfigError, SpecserveError
from specserve.core.reload import IGNORED, RELOADED
from specserve.triton.server import die_with_parent
from specserve.triton.wire import FOLLOW_VARIABLE

_READY, _ERROR = "specserve is ready", "specserve serve: error: "
_EDIT_SECONDS = 30


class Served(NamedTuple):
    pid: int
    grpc: str  # This and the next two are HOST:PORT.
    http: str
    metrics: str
    verdicts: queue.Queue[str]  # The server logs one for each edit of its file.

    def await_edit(self) -> None:
        try:
            verdict = self.verdicts.get(timeout=_EDIT_SECONDS)
        except queue.Empty:
            raise SpecserveError("the server did not notice an edit of its configuration") from None
        if verdict != RELOADED:
            raise ConfigError(verdict.removeprefix(IGNORED))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def serving(flags: Sequence[str], fixed_ports: Sequence[int] = ()) -> Iterator[Served]:
    """What the server says on its way up, such as a download's progress, is passed on."""
    ports = dict(zip(("grpc", "http", "metrics"), fixed_ports or free_ports(3), strict=True))
    own = ["--host=127.0.0.1", *(f"--{name}-port={port}" for name, port in ports.items())]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "specserve", "serve", *flags, *own],
        env={**os.environ, FOLLOW_VARIABLE: "0.2", "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C reaches only us, so the server is stopped once.
        preexec_fn=die_with_parent(),
    ) as process:
        assert process.stdout
        grpc, http, metrics = (f"127.0.0.1:{port}" for port in ports.values())
        served, lines = (
            Served(process.pid, grpc, http, metrics, queue.Queue()),
            map(str.strip, process.stdout),
        )
        reader = threading.Thread(target=_listen, args=(lines, served.verdicts), daemon=True)
        try:
            _await_start(lines)
            reader.start()
            yield served
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            if reader.is_alive():
                reader.join(5)


def _await_start(lines: Iterator[str]) -> None:
    for line in filter(None, lines):
        if line.startswith(_READY):
            return
        if line.startswith(_ERROR):
            raise ConfigError(line.removeprefix(_ERROR))
        print(line, file=sys.stderr)
    raise SpecserveError("the server ended before it was ready")


def _listen(lines: Iterator[str], verdicts: queue.Queue[str]) -> None:
    for line in lines:
        if line.startswith((RELOADED, IGNORED)):
            verdicts.put(line)
        elif line.startswith((_ERROR, "Starting again")):
            print(line, file=sys.stderr)
