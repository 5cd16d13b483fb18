"""A stored tensor. Its format and shape are known without reading it.

A new format needs only a `Weight`'s `read` and `decode`. Both backends then run it, and numba holds it as
float32. With a `Coding` too (blocks.py), numba compiles a kernel for its `Layout`. To add one:

- For a type of GGUF, write a function from its blocks to `Blocks`, and add it to `CODINGS` in ggml.py.
  tests/engine/test_formats.py checks the kernel of every type there.
- For a quant_method, write a `Method` like quantized/awq.py, which merges a layer's tensors into one
  `Weight`, and add it to `METHODS` in that package.
- For a kind of file, write a function like that of loaders/safetensors.py. Add it to `LOADERS` under its
  suffix, and the file's name to `WEIGHT_FILES` in checkpoint.py.

Then list it in docs/models.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from specserve.core.arrays import Array, Ints
from specserve.models.blocks import Coding

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # Importing ml_dtypes also teaches numpy the name.
FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# A row of this format is a record of `values`, E4M3's bytes, and `scales`, a float32 for each FLOAT8_SPAN.
FLOAT8, FLOAT8_SPAN = "float8", 128


@dataclass(frozen=True)
class Weight:
    origin: str  # Weights of one origin and format are equal, so a backend may hold them once.
    format: str  # a numpy type's name, or a quantised format's
    shape: tuple[int, ...]
    read: Callable[[], Array] = field(compare=False)  # It gives the stored data, a row for each output.
    decode: Callable[[Array], Array] | None = field(default=None, compare=False)  # It gives floats.
    coding: Coding | None = field(default=None, compare=False)  # Without it, `decode` widens the weight.
    is_computed: bool = False  # It follows from stored values, as 1 + w does, and 16 bits would round it.

    @property
    def is_real(self) -> bool:
        return self.format in FLOAT_BYTES or self.decode is not None

    def dequantize(self) -> Array:
        """The values as floats of 16 or 32 bits."""
        return self.decode(self.read()) if self.decode else self.read()

    def cast(self, dtype: str) -> "Weight":
        """As in vLLM, a quantised weight stays as it is."""
        if self.decode:
            return self
        return Weight(self.origin, dtype, self.shape, lambda: self.dequantize().astype(dtype, copy=False))

    def take(self, rows: Ints) -> "Weight":
        origin, shape = f"{self.origin}[{hash(rows.tobytes())}]", (len(rows), *self.shape[1:])
        return replace(self, origin=origin, shape=shape, read=lambda: self.read()[rows])

    def has_same_data(self, other: "Weight") -> bool:
        ours, theirs = (each.read().ravel().view(np.uint8) for each in (self, other))
        return (self.format, self.shape) == (other.format, other.shape) and np.array_equal(ours, theirs)
