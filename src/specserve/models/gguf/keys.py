"""The keys that describe a GGUF model's layers, which all begin with its architecture."""

import math
from typing import Any, NamedTuple

from specserve.models.gguf.header import Metadata


class Keys(NamedTuple):
    metadata: Metadata
    architecture: str

    def read(self, key: str, kind: type, *default: Any) -> Any:
        return self.metadata.read(f"{self.architecture}.{key}", kind, *default)

    def size(self, key: str, *default: int) -> int:
        if not 0 < (value := int(self.read(key, int, *default))) < 2**31:
            raise ValueError(f"{self.architecture}.{key} should be a positive size, not {value}")
        return value

    def positive(self, key: str, *default: float) -> float:
        if not 0 < (value := float(self.read(key, float, *default))) < math.inf:
            raise ValueError(f"{self.architecture}.{key} should be a positive number, not {value}")
        return value
