"""Folders that we make of a user's files, and keep for later starts."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants

from specserve.core.errors import ConfigError


def derived_folder(kind: str, key: bytes, fill: Callable[[Path], None]) -> Path:
    """The folder is whole whenever it exists, and never changes. `key` holds all that it depends on."""
    folder = Path(constants.HF_ASSETS_CACHE, "specserve", kind, hashlib.sha256(key).hexdigest()[:24])
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            fill(partial)
            partial.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # Otherwise another process was first.
            raise ConfigError(
                f"cannot write to {folder.parent}: {error.strerror}; set HF_ASSETS_CACHE to another folder"
            ) from None
    return folder
