"""The process that holds llguidance's tokenizer, forks the workers, and keeps their memory within bounds.

It has one thread and imports little, so a fork is safe and takes a millisecond. Each socket that arrives on
the control socket gets a worker. It ends, with its workers, when the engine closes that socket or dies.
"""

import gc
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil
from llguidance import LLTokenizer

from specserve.core.errors import one_line
from specserve.core.heap import trim
from specserve.engine.guides import worker

_WATCH_SECONDS = 0.04  # A busy worker grows by about 10 MB in this time.
_COPIED_BYTES = 4 << 20  # A worker copies about this much of the zygote's pages, unseen in its RSS.
_STACK_BYTES = 8 << 20  # A fixed limit keeps the host's own from deciding which guides compile.
_DEATHS: dict[int, str] = {
    signal.SIGPROF: "time",
    signal.SIGABRT: "memory",
    signal.SIGSEGV: "stack",
    signal.SIGBUS: "stack",
}


class _Worker(NamedTuple):
    process: psutil.Process
    connection: socket.socket  # This copy of the worker's end sees the engine leave, and reports a death.


class _Zygote:
    def __init__(self, control: socket.socket, tokenizer: LLTokenizer | str, each: int, total: int) -> None:
        """A worker may have `each` bytes, and all together `total`."""
        self._control, self._tokenizer, self._each, self._total = control, tokenizer, each, total
        self._workers: dict[int, _Worker] = {}  # by process id
        self._killed: dict[int, str] = {}  # the cause, by process id
        self._inherited = 0

    def run(self, engine_pid: int) -> None:
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        self._inherited, next_watch = _own_bytes(psutil.Process()), 0.0
        try:
            while os.getppid() == engine_pid:  # A fork of the engine would keep the control socket open.
                events = self._wait(woken)
                if woken.fileno() in events:
                    woken.recv(4096)
                for pid, each in self._workers.items():
                    if each.connection.fileno() in events:
                        self._kill(pid, "unwanted")
                self._reap(os.WNOHANG)
                if self._control.fileno() in events:
                    _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                    if not descriptors:
                        return
                    self._fork(socket.socket(fileno=descriptors[0]))
                if time.monotonic() > next_watch:
                    self._watch_memory()
                    next_watch = time.monotonic() + _WATCH_SECONDS
        finally:
            for pid in self._workers:
                self._kill(pid, "lost")
            self._reap(0)

    def _wait(self, woken: socket.socket) -> dict[int, int]:
        poll = select.poll()
        for source in (self._control, woken):
            poll.register(source, select.POLLIN)
        for pid in self._workers.keys() - self._killed.keys():
            poll.register(self._workers[pid].connection, select.POLLHUP)
        return dict(poll.poll(1000 * (_WATCH_SECONDS if self._workers else 1)))

    def _fork(self, connection: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError:  # The host has no room for a process, and the engine sees the socket close.
            return connection.close()
        if not pid:
            self._work(connection)
        self._workers[pid] = _Worker(psutil.Process(pid), connection)

    def _work(self, connection: socket.socket) -> NoReturn:
        try:
            for other in (self._control, *(each.connection for each in self._workers.values())):
                other.close()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust prints its panics to stderr.
            process = psutil.Process()
            # This stops what grows too fast to be watched. Address space runs ahead of the memory in use.
            _limit(resource.RLIMIT_AS, process.memory_info().vms + 2 * self._each)
            worker.serve(connection, self._tokenizer, lambda: self._size(process))
        finally:
            os._exit(0)

    def _size(self, process: psutil.Process) -> int:
        with suppress(psutil.Error):
            return max(0, _own_bytes(process) - self._inherited) + _COPIED_BYTES
        return 0

    def _watch_memory(self) -> None:
        living = self._workers.keys() - self._killed.keys()
        sizes = sorted((self._size(self._workers[pid].process), pid) for pid in living)
        while sizes and (sizes[-1][0] > self._each or sum(size for size, _ in sizes) > self._total):
            size, pid = sizes.pop()
            self._kill(pid, "memory" if size > self._each else "crowded")

    def _kill(self, pid: int, cause: str) -> None:
        self._killed.setdefault(pid, cause)
        os.kill(pid, signal.SIGKILL)

    def _reap(self, options: int) -> None:
        while self._workers and (ended := os.waitpid(-1, options))[0]:
            pid, status = ended
            cause = self._killed.pop(pid, None) or _DEATHS.get(os.WTERMSIG(status), "lost")
            with self._workers.pop(pid).connection as connection, suppress(OSError):
                connection.send(json.dumps({"death": cause}).encode() + b"\n", socket.MSG_DONTWAIT)


def _own_bytes(process: psutil.Process) -> int:
    """Only resident memory that no file backs is counted."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError, OSError):  # The limit is lower already, or the system lacks this kind.
        resource.setrlimit(kind, (most, most))


def _load_tokenizer() -> LLTokenizer | str:
    try:
        eos_id, description = int(sys.stdin.buffer.readline()), sys.stdin.buffer.read().decode()
        return LLTokenizer(description, eos_token=eos_id)
    except ValueError as error:
        return f"the bytes of this model's tokens are unknown: {one_line(error):.120}"


def main() -> None:
    control, engine_pid, each, total = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the whole group.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    tokenizer = _load_tokenizer()
    gc.freeze()  # Otherwise a worker's collections would copy the pages of all these objects.
    trim()  # A worker could fill pages that are free but resident without seeming to grow.
    _Zygote(socket.socket(fileno=control), tokenizer, each, total).run(engine_pid)


if __name__ == "__main__":
    main()
