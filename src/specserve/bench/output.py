"""Result files, and printing that cannot cost a long run its results."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console

from specserve.core.errors import ConfigError
from specserve_client import ServerInfo


def check_writable(flag: str, path: Path) -> None:
    """Commands check this before they run, so that no result is lost."""
    nearest = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"{flag}: cannot write {path}")


def heading(format_version: int, server: ServerInfo, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format_version": format_version,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": asdict(server),
        "client_machine": {"cpu": _cpu_name(), "cores": os.cpu_count()},
        "settings": settings,
    }


def write_json(path: Path, results: Mapping[str, Any]) -> None:
    with writing(path):
        path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def table_console(min_width: int, stderr: bool = False) -> Console:
    """A narrow terminal is overrun, since rich would otherwise fold the cells of a wide table."""
    width = max(Console().width, min_width)
    return Console(stderr=stderr, width=width, highlight=False, markup=False, emoji=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def unfailing_stderr() -> Iterator[None]:
    """The work goes on when nobody can read its progress any more, as after `2>&1 | head`."""
    with redirect_stderr(cast(TextIO, _Unfailing(sys.stderr)) if sys.stderr else None):
        yield


class _Unfailing:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # The text left in the buffer must have somewhere to go at exit.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return found[1]
    return platform.processor() or platform.machine()
