"""Runs Triton and what stands before it as child processes, and leaves nothing of them behind."""

import contextlib
import ctypes
import errno
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NoReturn

import psutil

from specserve.core.config import API_KEY_VARIABLE, Config
from specserve.core.errors import ConfigError, SpecserveError
from specserve.core.files import write_whole
from specserve.core.heap import MALLOC_ENVIRONMENT
from specserve.core.reload import Source
from specserve.triton.cleanup import sweep
from specserve.triton.command import EXIT_SECONDS, command, environment, fill
from specserve.triton.deployment import Deployment
from specserve.triton.install import Install
from specserve.triton.wire import FATAL_MARK, LOG_MARK, RunFolder

_PR_SET_PDEATHSIG = 1
_PYTHON = (sys.executable, "-P", "-m")

Report = Callable[[str, bool], None]  # It gets each line of the log, and whether one of our models wrote it.


class Crash(SpecserveError):
    """A process of a server that was ready has ended."""


def check_ports(config: Config) -> None:
    for name, port in config.ports.items():
        try:
            family, _, _, _, address = socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM)[0]
            if family != socket.AF_INET:
                raise ConfigError(f"host {config.host!r}: only IPv4 addresses are served")
            socket.create_server(address[:2]).close()
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            if number in (errno.EADDRINUSE, errno.EACCES):
                cause = "is taken" if number == errno.EADDRINUSE else "needs privileges"
                raise ConfigError(
                    f"port {port} {cause}; choose another with --{name.replace('_', '-')}"
                ) from None
            raise ConfigError(f"host {config.host!r} is not an address of this machine") from None


class Server:
    def __init__(
        self,
        process: subprocess.Popen[str],
        config: Config,
        folder: RunFolder,
        names: dict[str, str],
        report: Report,
    ) -> None:
        self.process = process
        self.children: list[psutil.Process] = []  # These are Triton's stubs and workers, once it is ready.
        self.has_crashed = False
        self.listeners: dict[str, subprocess.Popen[bytes]] = {}  # These are the proxy and the gateway.
        self._config = config
        self._folder = folder
        self._names = names  # It maps the models' folders to what the user calls them.
        self._failure = ""
        self._last_error = "it gave no reason; --verbose shows its log"
        self._reader = threading.Thread(target=self._read_log, args=(report,), daemon=True)
        self._reader.start()

    def open_ports(self, deployment: Deployment, api_key: str) -> None:
        """Waits until Triton is ready, and then starts the proxy and the gateway."""
        config, host = self._config, self._config.reachable_host
        variables = {**os.environ, API_KEY_VARIABLE: api_key, "no_grpc_proxy": host} | MALLOC_ENVIRONMENT
        self._wait_for(self.is_ready)
        arguments = deployment.max_model_len, deployment.max_prompt_words, self._folder.path
        self.listeners["proxy"] = _start("specserve.proxy", *map(str, arguments), env=variables)
        if port := config.openai_port:
            flags = [f"--url={host}:{config.grpc_port}", f"--host={config.host}", f"--port={port}"]
            flags += [f"--allowed-origin={origin}" for origin in config.allowed_origins]
            self.listeners["OpenAI gateway"] = _start("specserve", "gateway", *flags, env=variables)
        self._wait_for(lambda: _answers((host, config.http_port), "/v2/health/ready"))
        self._wait_for(lambda: not port or _answers((host, port), "/health"))

    def watch(self) -> NoReturn:
        """Raises Crash once a process ends. Triton 2.51 would stay up, and ready, over a dead model."""
        self.children = _descendants(self.process)
        dead: set[psutil.Process] = set()
        try:
            while True:
                self._check()
                # Triton 2.51 reaps a model that it unloads at once, and one that was killed never.
                before, dead = dead, {each for each in self.children if not _is_alive(each)}
                if before & dead:
                    raise SpecserveError("a model's process has died, perhaps because memory ran out")
                time.sleep(0.1)
                if self._config.allow_model_control:
                    self.children = _descendants(self.process)
        except SpecserveError as error:
            self.has_crashed = True
            raise Crash(error) from None

    def drain(self, seconds: float) -> None:
        """New requests are refused, and the `Watchdog` gives open ones `seconds` to finish.

        Triton 2.51's own shutdown would not do, since it refuses the BLS's calls to the engine too.
        """
        write_whole(file := self._folder.drain, str(seconds).encode())
        deadline = time.monotonic() + seconds + EXIT_SECONDS
        while file.exists() and time.monotonic() < deadline and all(map(_is_alive, self.children)):
            time.sleep(0.05)

    def _check(self) -> None:
        if self.process.poll() is not None:
            self._reader.join(1)
            raise SpecserveError(
                self._failure or f"Triton exited with code {self.process.returncode}: {self._last_error}"
            )
        if self._failure:
            raise ConfigError(self._failure)
        for name, listener in self.listeners.items():
            if listener.poll() is not None:
                raise SpecserveError(f"the {name} exited with code {listener.returncode}")

    def is_ready(self) -> bool:
        return _answers(str(self._folder.http_socket), "/v2/health/ready")

    def last_good_settings(self) -> dict[str, Any] | None:
        """Returns the user's file as it was last applied, if it has been edited."""
        source = self._folder.read_source()
        return source.applied if source else None

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._check()
            time.sleep(0.1)

    def _read_log(self, report: Report) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            line = line.rstrip()
            for folder, name in self._names.items():
                line = line.replace(folder, name)
            if line.startswith(FATAL_MARK):
                self._failure = self._failure or line.removeprefix(FATAL_MARK)
            elif line.startswith("terminate called"):  # A stub has aborted, and Triton 2.51 would wait.
                self._failure = self._failure or "one of Triton's processes aborted; --verbose shows why"
            elif line.startswith(LOG_MARK):
                report(line.removeprefix(LOG_MARK), True)
            else:
                # A healthy start without a GPU logs CUDA errors too.
                is_noise = self._config.runtime == "native" and "cuda" in line.lower()
                if re.match(r"E\d{4} |.*error while loading|\[TensorRT-LLM\]\[ERROR", line) and not is_noise:
                    self._last_error = line.split("] ", 1)[-1]
                report(line, False)


@contextlib.contextmanager
def launch(
    install: Install, config: Config, deployment: Deployment, source: Source | None, report: Report
) -> Iterator[Server]:
    # A socket's path holds 107 bytes, and is part of a URL to gRPC.
    parent = None if re.fullmatch(r"[\w/.-]{1,70}", tempfile.gettempdir(), re.ASCII) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="specserve_", dir=parent) as name:
        folder = RunFolder(Path(name))
        names = fill(folder, config, deployment, source)
        process = subprocess.Popen(
            command(install, config, deployment, folder),
            cwd=folder.path / "empty",
            env=environment(install, config, deployment, folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only us, and the session holds Triton and its stubs.
            preexec_fn=die_with_parent(),
        )
        cleaner = subprocess.Popen(
            [*_PYTHON, "specserve.triton.cleanup", str(process.pid), name, folder.shm_prefix],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        server = Server(process, config, folder, names, report)
        with cleaner:
            try:
                yield server
            finally:
                _stop(server, folder)
                cleaner.kill()


def _start(*arguments: str, env: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*_PYTHON, *arguments],
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent(),
    )


def die_with_parent() -> Callable[[], object]:
    """Returns a function for a child to run, so that it dies if the launcher is killed outright."""
    libc = ctypes.CDLL(None)
    return lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _answers(address: str | tuple[str, int], path: str) -> bool:
    connection = HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
        connection.sock.settimeout(2)
        connection.sock.connect(address)
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def _stop(server: Server, folder: RunFolder) -> None:
    """Past its exit timeout Triton 2.51 crashes and leaves its stubs and their shared memory behind."""
    process = server.process
    children = {*server.children, *_descendants(process)}
    try:
        if not server.has_crashed and server.is_ready():
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                # The signal goes to Triton itself, since mpirun would give it only a second.
                next((each for each in children if each.name() == "tritonserver"), process).terminate()
                process.wait(EXIT_SECONDS + 1)
    finally:  # This also runs after a second Ctrl-C.
        sweep(process.pid, folder.shm_prefix)
        for member in children:  # One of them may have left the session.
            with contextlib.suppress(psutil.Error):
                member.kill()
        _reap(process)
        for listener in server.listeners.values():  # They go last, so that they can tell their clients.
            listener.terminate()
        for listener in server.listeners.values():
            _reap(listener)
            listener.kill()
            _reap(listener)


def _reap(process: subprocess.Popen[Any]) -> None:
    """Ctrl-C inside `poll` can leave its lock held, and a wait without a limit would then never end."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)


def _descendants(process: subprocess.Popen[str]) -> list[psutil.Process]:
    """Returns Triton's stubs and MPI's workers, without the processes that a stub has started."""
    members: list[psutil.Process] = []
    parents = {process.pid}
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                if each.ppid() in parents:  # Parents are listed before their children.
                    members.append(each)
                    if not each.name().startswith("triton_python"):
                        parents.add(each.pid)
    return members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
