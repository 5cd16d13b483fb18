"""What the result files of `bench` and `loadtest` have in common."""

import json
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from specserve.core.errors import ConfigError
from specserve_client import ServerInfo


def check_writable(flag: str, path: Path) -> None:
    """Before the long part, so that no result is lost."""
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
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
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return found[1]
    return platform.processor() or platform.machine()
