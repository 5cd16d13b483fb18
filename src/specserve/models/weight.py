"""A stored tensor. Its format and shape are known without reading it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from specserve.core.arrays import Array, Ints

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # Importing ml_dtypes also teaches numpy the name.
FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Weight:
    origin: str  # Weights of one origin and format are equal, so a backend may hold them once.
    format: str  # a numpy type's name, or a quantised format's
    shape: tuple[int, ...]
    read: Callable[[], Array] = field(compare=False)  # It gives the stored data, a row for each output.
    decode: Callable[[Array], Array] | None = field(default=None, compare=False)  # It gives floats.

    @property
    def is_real(self) -> bool:
        return self.format in FLOAT_BYTES or self.decode is not None

    def dequantize(self) -> Array:
        """The values as floats of 16 or 32 bits."""
        return self.decode(self.read()) if self.decode else self.read()

    def cast(self, dtype: str) -> "Weight":
        return Weight(self.origin, dtype, self.shape, lambda: self.dequantize().astype(dtype, copy=False))

    def take(self, rows: Ints) -> "Weight":
        origin, shape = f"{self.origin}[{hash(rows.tobytes())}]", (len(rows), *self.shape[1:])
        return Weight(origin, self.format, shape, lambda: self.read()[rows], self.decode)

    def has_same_data(self, other: "Weight") -> bool:
        ours, theirs = (each.read().ravel().view(np.uint8) for each in (self, other))
        return (self.format, self.shape) == (other.format, other.shape) and np.array_equal(ours, theirs)
