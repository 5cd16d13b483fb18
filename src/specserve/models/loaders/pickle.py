import zipfile
from functools import cache, partial
from pathlib import Path

import numpy as np

from specserve.core.arrays import Array
from specserve.models.weight import BFLOAT16, Weight


def open_pickle(path: Path) -> dict[str, Weight]:
    import torch  # A CPU engine needs it for nothing else.

    unpickle = partial(torch.load, path, map_location="cpu", weights_only=True)  # Else it may run any code.
    # A mapping that stayed open would keep the file resident. The format before torch 1.6 cannot be mapped.
    load = partial(unpickle, mmap=True) if zipfile.is_zipfile(path) else cache(unpickle)

    def read(name: str) -> Array:
        if (tensor := load()[name].detach()).dtype == torch.bfloat16:
            return np.array(tensor.view(torch.int16).numpy().view(BFLOAT16))
        return np.array(tensor.numpy())

    return {
        name: Weight(f"{path}:{name}", str(each.dtype).split(".")[-1], tuple(each.shape), partial(read, name))
        for name, each in load().items()
    }
