import json
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from safetensors import safe_open

from specserve.core.arrays import Array
from specserve.models.weight import Weight

_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_FORMATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"} | _FLOAT8
_FORMATS |= {"I8": "int8", "I32": "int32", "I64": "int64"}


def open_safetensors(path: Path) -> dict[str, Weight]:
    def read(name: str) -> Array:
        # A mapping that stayed open would keep the whole file resident beside its copy.
        with safe_open(path, framework="np") as file:
            return np.asarray(file.get_tensor(name))

    weights = {}
    with safe_open(path, framework="np") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            kind, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
            reader = partial(_read_float8, path, name) if kind in _FLOAT8 else partial(read, name)
            weights[name] = Weight(f"{path}:{name}", _FORMATS.get(kind, kind), shape, reader)
    return weights


def _read_float8(path: Path, name: str) -> Array:
    """The library has checked the header, but cannot give these types to numpy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        data = np.fromfile(file, np.uint8, prod(entry["shape"]), offset=entry["data_offsets"][0])
    return data.view(_FLOAT8[entry["dtype"]]).reshape(entry["shape"])
