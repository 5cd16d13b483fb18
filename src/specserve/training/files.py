"""Folders that survive a kill, and that two runs do not write at once."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specserve.core.errors import ConfigError
from specserve.core.files import write_whole
from specserve.models.checkpoint import Checkpoint

FORMAT_VERSION = 1
LOCK = ".lock"


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode())


@contextmanager
def exclusive(folder: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        on_wait()
        held = lock.acquire()
    with held:
        yield


def check_settings(folder: Path, file: str, settings: Mapping[str, Any], claim: bool = True) -> None:
    """Checks that the folder was begun with these settings, or else that it is free, and claims it."""
    settings = {"format_version": FORMAT_VERSION, **settings}
    names = [path.name for path in folder.glob("[!.]*")]
    if file not in names:
        if names:
            raise ConfigError(f"{folder} already holds {min(names)}; name a new or empty folder")
        if claim:
            write_json(folder / file, settings)
        return
    stored = Checkpoint(str(folder), folder).read_json(file)
    for key, value in settings.items():
        if stored.get(key) != value:
            raise ConfigError(
                f"{folder} was begun with {key} {stored.get(key)}, not {value}; "
                "match that, or use a new folder"
            )
