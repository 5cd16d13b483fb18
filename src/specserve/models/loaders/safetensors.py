from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from specserve.core.arrays import Array
from specserve.models.weight import Weight

_FORMATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def open_safetensors(path: Path) -> dict[str, Weight]:
    def read(name: str) -> Array:
        # A mapping that stayed open would keep the whole file resident beside its copy.
        with safe_open(path, framework="np") as file:
            return np.asarray(file.get_tensor(name))

    weights = {}
    with safe_open(path, framework="np") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            kind, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
            weights[name] = Weight(f"{path}:{name}", _FORMATS.get(kind, kind), shape, partial(read, name))
    return weights
