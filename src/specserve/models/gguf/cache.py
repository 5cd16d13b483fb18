"""Keeps each model's description, so that only its first start reads its header."""

import json
from collections.abc import Sequence
from pathlib import Path

from specserve.models.derived import derived_folder
from specserve.models.loaders import gguf as loader


def described(parts: Sequence[Path]) -> Path:
    """Returns a checkpoint's folder, which changes with the files, and with the code that describes them."""

    def fill(folder: Path) -> None:
        from specserve.models.gguf.describe import describe  # A later start does without the gguf package.

        describe(parts, folder)

    # A copy may keep the size and mtime of the file that it replaces, but not the ctime.
    files = [(str(part.resolve()), loader.identity(part), part.stat().st_ctime_ns) for part in parts]
    sources = (*sorted(Path(__file__).parent.glob("*.py")), Path(loader.__file__))
    return derived_folder("gguf", json.dumps(files).encode() + b"".join(map(Path.read_bytes, sources)), fill)
