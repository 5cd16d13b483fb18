import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from specserve.core.arrays import Array
from specserve.models.weight import BFLOAT16, Weight


def open_pickle(path: Path) -> dict[str, Weight]:
    import torch  # A CPU engine needs it for nothing else.

    def read(tensor: torch.Tensor) -> Array:
        if tensor.dtype == torch.bfloat16:
            return np.array(tensor.detach().view(torch.int16).numpy().view(BFLOAT16))
        return np.array(tensor.detach().numpy())

    # Without weights_only, a pickle may run any code. Only the zip format can be mapped.
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: Weight(f"{path}:{name}", str(each.dtype).split(".")[-1], tuple(each.shape), partial(read, each))
        for name, each in tensors.items()
    }
