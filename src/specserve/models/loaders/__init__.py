"""Opens files of weights. A loader takes a path, and gives the file's weights by name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from specserve.core.errors import ConfigError, one_line
from specserve.models.loaders.gguf import open_gguf
from specserve.models.loaders.pickle import open_pickle
from specserve.models.loaders.safetensors import open_safetensors
from specserve.models.weight import Weight

# A loader is chosen by the file's suffix. As in transformers, any other file is taken for a pickle.
LOADERS: dict[str, Callable[[Path], dict[str, Weight]]] = {
    ".safetensors": open_safetensors,
    ".gguf-index": open_gguf,
}


def open_weights(model: str, paths: Sequence[Path]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for path in paths:
        try:
            found = LOADERS.get(path.suffix, open_pickle)(path)
        except Exception as error:  # Each format's library has errors of its own.
            raise ConfigError(f"model {model!r}: cannot read {path.name}: {one_line(error):.200}") from None
        for name in sorted(found.keys() & weights.keys()):
            if not found[name].has_same_data(weights[name]):
                raise ConfigError(f"model {model!r}: {path.name} holds a second, different {name}")
        weights |= found
    return weights
