"""What the methods share: reading their settings, and taking a layer's tensors in the shapes implied."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specserve.core.arrays import Array, Ints
from specserve.core.errors import ConfigError
from specserve.models.weight import FLOAT_BYTES, Weight

Settings = Mapping[str, Any]
Reader = Callable[[], Array]
SCALE_FORMATS = (*FLOAT_BYTES, "float8_e8m0fnu")


@dataclass(frozen=True)
class Layer:
    model: str
    name: str
    kind: str  # its class in PyTorch
    outputs: int
    inputs: int
    stored: dict[str, Weight]  # These are the checkpoint's tensors that no layer has taken yet.

    def peek(self, tensor: str) -> Weight | None:
        return self.stored.get(f"{self.name}.{tensor}")

    def take(self, tensor: str, formats: Collection[str], *shapes: tuple[int, ...]) -> Weight:
        if not (found := self.stored.pop(f"{self.name}.{tensor}", None)):
            raise ConfigError(f"model {self.model!r} lacks the tensor {self.name}.{tensor}")
        if found.format not in formats:
            raise self.error(tensor, f"is {found.format}, not {' or '.join(formats)}")
        if found.shape not in shapes:
            raise self.error(tensor, f"is {found.shape}, but the configuration implies {shapes[0]}")
        return found

    def take_grid(self, tensor: str, formats: Collection[str], height: int, width: int) -> Reader:
        """It has a value for each block of the matrix, and is read as float32 [outputs, groups]."""
        rows, columns = -(-self.outputs // height), -(-self.inputs // width)
        flat = [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)
        grid = self.take(tensor, formats, (rows, columns), *flat)
        return lambda: grid.read().astype(np.float32).reshape(rows, columns).repeat(height, 0)[: self.outputs]

    def groups(self, width: int, index: str = "", unset: int | None = None) -> Ints:
        """Each input's group. The tensor `index` may scatter them, unless it is filled with `unset`."""
        in_order = np.arange(self.inputs) // width
        if not index:
            return in_order
        groups = self.take(index, ("int32", "int64"), (self.inputs,)).read()
        if unset is not None and (groups == unset).all():
            return in_order
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise self.error(index, f"should hold groups from 0 to {in_order[-1]}")
        return groups

    def finite(self, scales: Array) -> Array:
        if not np.isfinite(scales).all():
            raise self.error("weight", "has a scale that is not finite")
        return scales

    def error(self, tensor: str, cause: str) -> ConfigError:
        return ConfigError(f"model {self.model!r}: {self.name}.{tensor} {cause}")


class Method(ABC):
    """Its constructor raises ValueError to refuse a key, and KeyError if it lacks one."""

    bits: float  # see `ModelSpec.quantized_bits`; where layers differ, the most
    unapplied: tuple[str, ...] = ()  # These keys ask for activations, or keys and values, to be rounded.

    @abstractmethod
    def __init__(self, config: Settings) -> None: ...

    @abstractmethod
    def merge(self, layer: Layer) -> Weight | None:
        """Takes the layer's tensors, if it is quantised."""


def choice(config: Settings, key: str, *allowed: Any) -> Any:
    """The first value that is allowed is the default. Case does not matter."""
    value = allowed[0] if config.get(key) is None else config[key]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        served = ", ".join(map(str, allowed))
        raise ValueError(f"{key} {config[key]!r:.60} is not supported; these are: {served}")
    return allowed[allowed.index(value)]


def refuse(config: Settings, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise ValueError(f"{key} {config[key]!r:.60} is not supported")


def group_size(config: Settings) -> int:
    """It is 0 if a whole row is one group."""
    if not isinstance(size := config["group_size"], int) or (size < 1 and size != -1):
        raise ValueError(f"group_size should be positive or -1, not {size!r:.60}")
    return max(size, 0)


def block_size(config: Settings, key: str) -> tuple[int, int]:
    match config[key]:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ValueError(f"{key} should be two positive integers, not {config[key]!r:.60}")


def fit_span(groups: Ints) -> int:
    """The most neighbours that always share a group, among the spans that kernels have and a few smaller."""
    spans = (span for span in (128, 32, 16, 8, 1) if len(groups) % span == 0)
    return next(span for span in spans if (groups.reshape(-1, span) == groups[::span, None]).all())
