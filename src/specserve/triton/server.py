"""Runs Triton as a child process, and leaves nothing of it behind."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import psutil
import yaml

from specserve.core.config import API_KEY_VARIABLE, Config
from specserve.core.errors import ConfigError, SpecserveError
from specserve.core.reload import Source
from specserve.triton.deployment import Deployment
from specserve.triton.install import Install
from specserve.triton.wire import (
    CONFIG_VARIABLE,
    DRAIN_VARIABLE,
    FATAL_MARK,
    LOG_MARK,
    NAME_VARIABLE,
    SOURCE_VARIABLE,
)

_EXIT_SECONDS = 5  # for requests in flight, once asked to stop
_PR_SET_PDEATHSIG = 1

Report = Callable[[str, bool], None]  # gets each line of the log, and whether it is one of our models'


class Crash(SpecserveError):
    """A process of a server that was ready has ended."""


def check_ports(config: Config) -> None:
    for name, port in config.ports.items():
        try:
            family, _, _, _, address = socket.getaddrinfo(config.host, port, type=socket.SOCK_STREAM)[0]
            if family != socket.AF_INET:
                raise ConfigError(f"host {config.host!r}: Triton listens on IPv4 addresses only")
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
        folder: Path,
        names: dict[str, str],
        report: Report,
    ) -> None:
        self.process = process
        self.family: list[psutil.Process] = []  # its stubs and workers, once it is ready
        self.has_crashed = False
        self.gateway: subprocess.Popen[bytes] | None = None
        self._config = config
        self._folder = folder
        self._names = names  # the models' folders, and what the user calls them
        self._failure = ""
        self._last_error = "it gave no reason; --verbose shows its log"
        self._reader = threading.Thread(target=self._read_log, args=(report,), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self.is_ready():
            self._check()
            time.sleep(0.1)

    def start_gateway(self, api_key: str) -> None:
        config = self._config
        flags = [f"--url={config.reachable_host}:{config.grpc_port}", f"--host={config.host}"]
        self.gateway = subprocess.Popen(
            [sys.executable, "-P", "-m", "specserve", "gateway", *flags, f"--port={config.openai_port}"],
            env={**os.environ, API_KEY_VARIABLE: api_key, "no_grpc_proxy": config.reachable_host},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_die_with_parent(),
        )
        while not self._answers(config.ports["openai_port"], "/health"):
            self._check()
            time.sleep(0.1)

    def watch(self) -> NoReturn:
        """Triton itself would stay up, and ready, over a model that has died."""
        self.family = _descendants(self.process)
        dead: set[psutil.Process] = set()
        try:
            while True:
                self._check()
                # Triton reaps a model that it unloads at once, and one that was killed never.
                before, dead = dead, {each for each in self.family if not _is_alive(each)}
                if before & dead:
                    raise SpecserveError("a model's process has died, perhaps because memory ran out")
                time.sleep(0.1)
                if self._config.allow_model_control:
                    self.family = _descendants(self.process)
        except SpecserveError as error:
            self.has_crashed = True
            raise Crash(error) from None

    def drain(self, seconds: float) -> None:
        """New requests are refused, and open ones get so long to finish: see `warden.Warden`.

        Triton's own shutdown would not do, since it refuses the BLS's calls to the engine too.
        """
        (self._folder / "drain.new").write_text(str(seconds), encoding="utf-8")
        file = (self._folder / "drain.new").rename(self._folder / "drain")
        deadline = time.monotonic() + seconds + _EXIT_SECONDS
        while file.exists() and time.monotonic() < deadline and all(map(_is_alive, self.family)):
            time.sleep(0.05)

    def _check(self) -> None:
        if self.process.poll() is not None:
            self._reader.join(1)
            raise SpecserveError(
                self._failure or f"Triton exited with code {self.process.returncode}: {self._last_error}"
            )
        if self._failure:
            raise ConfigError(self._failure)
        if self.gateway and self.gateway.poll() is not None:
            raise SpecserveError(f"the OpenAI gateway exited with code {self.gateway.returncode}")

    def is_ready(self) -> bool:
        return self._answers(self._config.http_port, "/v2/health/ready")

    def _answers(self, port: int, path: str) -> bool:
        connection = HTTPConnection(self._config.reachable_host, port, timeout=2)
        with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
            connection.request("GET", path)
            return connection.getresponse().status == 200
        return False

    def _read_log(self, report: Report) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            line = line.rstrip()
            for folder, name in self._names.items():
                line = line.replace(folder, name)
            if line.startswith(FATAL_MARK):
                self._failure = self._failure or line.removeprefix(FATAL_MARK)
            elif line.startswith("terminate called"):  # a stub has aborted, and Triton would wait for it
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
    prefix = f"specserve_{uuid.uuid4().hex[:12]}_"
    parent = None if tempfile.gettempdir().isascii() else "/tmp"
    with tempfile.TemporaryDirectory(prefix="specserve-", dir=parent) as name:
        folder = Path(name)
        names = _write_config(folder, config, deployment)
        if source:
            (link := folder / "source.yaml").symlink_to(
                source.path.absolute()
            )  # not resolved: links may change
            names[str(link)] = str(source.path)
            linked = source.model_copy(update={"path": link})
            (folder / "source.json").write_text(linked.model_dump_json(), encoding="utf-8")
        shutil.copytree(deployment.repository, folder / "models")
        (folder / "empty").mkdir()  # the working directory comes first on the stubs' sys.path
        process = subprocess.Popen(
            [*deployment.wrapper, *_command(install, config, folder, prefix), *deployment.flags],
            cwd=folder / "empty",
            env={
                **install.environment(),
                **deployment.environment,
                NAME_VARIABLE: quote(config.model),
                CONFIG_VARIABLE: str(folder / "config.yaml"),
                DRAIN_VARIABLE: str(folder / "drain"),
                SOURCE_VARIABLE: str(folder / "source.json") if source else "",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only us, and one signal reaches Triton and all its stubs
            preexec_fn=_die_with_parent(),
        )
        server = Server(process, config, folder, names, report)
        try:
            yield server
        finally:
            _stop(server, prefix)


def _die_with_parent() -> Callable[[], object]:
    """For a child to run, in case we are killed outright."""
    libc = ctypes.CDLL(None)
    return lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _write_config(folder: Path, config: Config, deployment: Deployment) -> dict[str, str]:
    """Points the models at links to what was downloaded: the stubs cannot open a path that is not ASCII."""
    values = config.model_dump(mode="json", exclude_unset=True)
    values |= deployment.settings
    sections = {"target": values} | {entry["method"]: entry for entry in values["speculative_config"]}
    names = {}
    for role, checkpoint in {"target": deployment.target, **deployment.drafters}.items():
        link = folder / f"{role}.link"  # no link's name is the start of another's
        link.symlink_to(checkpoint.folder.resolve())
        sections[role]["model"] = str(link)
        names[str(link)] = checkpoint.name
    if "engine_dir" in values:
        (folder / "engines").symlink_to(values["engine_dir"])
        values["engine_dir"] = str(folder / "engines")
    (folder / "config.yaml").write_text(yaml.safe_dump(values), encoding="utf-8")
    return names


def _command(install: Install, config: Config, folder: Path, prefix: str) -> list[str]:
    # A BLS call holds a pool thread until its response, and each request in flight may be in one.
    pool = max(512, config.max_num_seqs + config.max_queue + 64)
    return [
        str(install.binary),
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={install.backends(folder / 'backends')}",
        f"--backend-config=python,thread-pool-size={pool}",
        f"--backend-config=python,shm-region-prefix-name={prefix}",
        *(["--model-control-mode=explicit", "--load-model=*"] if config.allow_model_control else []),
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",  # every tensor here is small and on the CPU
        f"--exit-timeout-secs={_EXIT_SECONDS}",
        *(f"--{service}-address={config.host}" for service in ("http", "grpc", "metrics")),
        f"--http-port={config.http_port}",
        f"--grpc-port={config.grpc_port}",
        f"--metrics-port={config.metrics_port}",
    ]


def _stop(server: Server, prefix: str) -> None:
    """Past its exit timeout Triton crashes and leaves its stubs and their shared memory behind."""
    process = server.process
    family = {*server.family, *_descendants(process)}  # MPI puts its processes in groups of their own
    try:
        if not server.has_crashed and server.is_ready():
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                # Triton itself, since mpirun would give it only a second.
                next((each for each in family if each.name() == "tritonserver"), process).terminate()
                process.wait(_EXIT_SECONDS + 1)
    finally:  # also after a second Ctrl-C
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)
        if server.gateway:  # last, so that it can tell its clients what became of their requests
            server.gateway.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.gateway.wait(_EXIT_SECONDS)
            server.gateway.kill()
            server.gateway.wait()


def _descendants(process: subprocess.Popen[str]) -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    except psutil.NoSuchProcess:
        return []


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
