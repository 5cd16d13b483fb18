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
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil
import yaml

from specserve.core.config import Config
from specserve.core.errors import ConfigError, SpecserveError
from specserve.engine.plan import Plan
from specserve.triton.install import Install
from specserve.triton.wire import CONFIG_VARIABLE, FATAL_MARK, LOG_MARK

_EXIT_SECONDS = 5  # for requests in flight, once asked to stop
_PR_SET_PDEATHSIG = 1

Report = Callable[[str, bool], None]  # gets each line of the log, and whether it is one of our models'


def check_ports(config: Config) -> None:
    for name in ("http_port", "grpc_port", "metrics_port"):
        port = getattr(config, name)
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


def reachable_host(config: Config) -> str:
    return "127.0.0.1" if config.host == "0.0.0.0" else config.host


class Server:
    def __init__(
        self, process: subprocess.Popen[str], config: Config, names: dict[str, str], report: Report
    ) -> None:
        self.process = process
        self._config = config
        self._names = names  # the models' folders, and what the user calls them
        self._failure = ""
        self._last_error = "it gave no reason; --verbose shows its log"
        self._reader = threading.Thread(target=self._read_log, args=(report,), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self.is_ready():
            self._check()
            time.sleep(0.1)

    def watch(self) -> None:
        """Returns only by raising. Triton itself would stay up, and ready, over a model that has died."""
        stubs = psutil.Process(self.process.pid).children()
        while all(map(_is_alive, stubs)):
            self._check()
            time.sleep(0.2)
        self._check()
        raise SpecserveError("a model's process has died, perhaps because memory ran out")

    def _check(self) -> None:
        if self.process.poll() is not None:
            self._reader.join(1)
            raise SpecserveError(
                self._failure or f"Triton exited with code {self.process.returncode}: {self._last_error}"
            )
        if self._failure:
            raise ConfigError(self._failure)

    def is_ready(self) -> bool:
        connection = HTTPConnection(reachable_host(self._config), self._config.http_port, timeout=2)
        with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
            connection.request("GET", "/v2/health/ready")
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
            elif line.startswith(LOG_MARK):
                report(line.removeprefix(LOG_MARK), True)
            else:
                # A healthy start without a GPU logs CUDA errors too.
                if re.match(r"E\d{4} |.*error while loading", line) and "cuda" not in line.lower():
                    self._last_error = line.split("] ", 1)[-1]
                report(line, False)


@contextlib.contextmanager
def launch(install: Install, config: Config, plan: Plan, report: Report) -> Iterator[Server]:
    prefix = f"specserve_{uuid.uuid4().hex[:12]}_"
    with tempfile.TemporaryDirectory(prefix="specserve-") as name:
        folder = Path(name)
        install.write_backends(folder / "backends")
        names = _write_config(folder, config, plan)
        shutil.copytree(_model_repository(), folder / "models")
        (folder / "empty").mkdir()  # the working directory comes first on the stubs' sys.path
        libc = ctypes.CDLL(None)
        process = subprocess.Popen(
            _command(install, config, folder, prefix),
            cwd=folder / "empty",
            env={**install.environment(), CONFIG_VARIABLE: str(folder / "config.yaml")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only us, and one signal reaches Triton and all its stubs
            preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # should we be killed outright
        )
        server = Server(process, config, names, report)
        try:
            yield server
        finally:
            _stop(process, prefix, gently=server.is_ready())


def _write_config(folder: Path, config: Config, plan: Plan) -> dict[str, str]:
    """Points the models at links to what was downloaded: the stubs cannot open a path that is not ASCII."""
    values = config.model_dump(mode="json", exclude_unset=True)
    values["served_model_name"] = config.served_model_name or config.model
    # The engine takes the sizes that were planned here, rather than plan anew with Triton's memory in use.
    values |= {"max_model_len": plan.target.options.max_positions, "kv_cache_memory_bytes": plan.cache_bytes}
    sections = [
        values,
        *(entry for entry in values["speculative_config"] if entry["method"] == "draft_model"),
    ]
    names = {}
    for role, section, model in zip(("target", "draft"), sections, plan.models, strict=False):
        (folder / role).symlink_to(model.checkpoint.folder.resolve())
        section["model"] = str(folder / role)
        names[section["model"]] = model.checkpoint.name
    (folder / "config.yaml").write_text(yaml.safe_dump(values), encoding="utf-8")
    return names


def _model_repository() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "model_repo"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repo"


def _command(install: Install, config: Config, folder: Path, prefix: str) -> list[str]:
    # A call through the ensemble holds one of the relay's pool threads until it is answered.
    pool = max(512, config.max_num_seqs + config.max_queue + 64)
    return [
        str(install.binary),
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={folder / 'backends'}",
        f"--backend-config=python,thread-pool-size={pool}",
        f"--backend-config=python,shm-region-prefix-name={prefix}",
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",  # every tensor here is small and on the CPU
        f"--exit-timeout-secs={_EXIT_SECONDS}",
        *(f"--{service}-address={config.host}" for service in ("http", "grpc", "metrics")),
        f"--http-port={config.http_port}",
        f"--grpc-port={config.grpc_port}",
        f"--metrics-port={config.metrics_port}",
    ]


def _stop(process: subprocess.Popen[str], prefix: str, gently: bool) -> None:
    """Past its exit timeout Triton crashes and leaves its stubs and their shared memory behind."""
    try:
        if gently:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS + 1)
    finally:  # also after a second Ctrl-C
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
