"""The weights of a GGUF model, from the index that `models/gguf` made of its files."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from specserve.core.arrays import Array
from specserve.core.errors import ConfigError
from specserve.models.ggml import CODINGS
from specserve.models.weight import FLOAT_BYTES, Weight

INDEX = "model.gguf-index"


def identity(path: Path) -> list[int]:
    """It changes when the file is written to."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def open_gguf(index: Path) -> dict[str, Weight]:
    stored, weights = json.loads(index.read_bytes()), {}
    for name, entry in stored["weights"].items():
        path, format = index.parent / entry["file"], entry["format"]
        read = partial(_read, path, stored["files"][entry["file"]], entry)
        decode = None if format in FLOAT_BYTES else partial(_decode, format)
        shape = tuple(entry["shape"])
        weights[name] = Weight(f"{path}:{name}", format, shape, read, decode, CODINGS.get(format))
    return weights


def _read(path: Path, indexed: list[int], entry: dict[str, Any]) -> Array:
    """The file is not mapped, or it would stay resident beside its copy."""
    if not path.exists() or identity(path) != indexed:
        raise ConfigError(f"{path.resolve()} has changed since it was opened; start again")
    data = np.fromfile(path, np.uint8, entry["size"], offset=entry["offset"])
    if entry["format"] in FLOAT_BYTES:
        data = data.view(entry["format"])
    rows = data.reshape(*entry["shape"][:-1], -1)
    if head_dim := entry["head_dim"]:  # The converter interleaved each head's two halves.
        return rows.reshape(len(rows) // head_dim, head_dim // 2, 2, -1).swapaxes(1, 2).reshape(rows.shape)
    return rows


def _decode(format: str, rows: Array) -> Array:
    from gguf import GGMLQuantizationType, dequantize  # A weight that has a coding does without the package.

    return dequantize(rows, GGMLQuantizationType[format])
