"""Keeps each model's description, so that only its first start reads its header."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants

from specserve.core.errors import ConfigError
from specserve.models.loaders import gguf as loader


def described(parts: Sequence[Path]) -> Path:
    """Returns a checkpoint's folder. It is whole whenever it exists, and never changes."""
    folder = Path(constants.HF_ASSETS_CACHE, "specserve", "gguf", _key(parts))
    if folder.is_dir():
        return folder
    from specserve.models.gguf.describe import describe  # A later start does without the gguf package.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            describe(parts, partial)
            partial.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # Otherwise another process was first.
            raise ConfigError(
                f"cannot write to {folder.parent}: {error.strerror}; set HF_ASSETS_CACHE to another folder"
            ) from None
    return folder


def _key(parts: Sequence[Path]) -> str:
    """It changes with the files, and with the code that describes them."""
    # A copy may keep the size and mtime of the file that it replaces, but not the ctime.
    files = [(str(part.resolve()), loader.identity(part), part.stat().st_ctime_ns) for part in parts]
    digest = hashlib.sha256(json.dumps(files).encode())
    for source in (*sorted(Path(__file__).parent.glob("*.py")), Path(loader.__file__)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]
