"""AWQ in its GEMM layout, where a word holds one input's codes for eight outputs."""

import numpy as np

from specserve.core.arrays import Array
from specserve.models.quantized.base import SCALE_FORMATS, Layer, Method, Settings, choice, refuse
from specserve.models.quantized.integers import integer_weight
from specserve.models.quantized.overrides import Overrides
from specserve.models.weight import Weight

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # A word's nibbles belong to these, from the lowest up.
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class Awq(Method):
    def __init__(self, config: Settings) -> None:
        config = {_OLD_KEYS.get(key, key): value for key, value in config.items()}
        for key in ("version", "format", "checkpoint_format"):
            choice(config, key, "gemm")
        if config.get("backend") == "llm-awq":  # It has a layout of its own, whatever the version says.
            refuse(config, "backend")
        self._overrides = Overrides({"sym": not config.get("zero_point", True)} | config, (4,))
        self.bits = self._overrides.bits

    def merge(self, layer: Layer) -> Weight | None:
        if not layer.peek("qweight"):
            return None
        groups = layer.groups(self._overrides.scheme(layer).group or layer.inputs)
        count, words = int(groups[-1]) + 1, -(-layer.outputs // 8)
        codes = layer.take("qweight", ["int32"], (layer.inputs, words))
        zeros = layer.take("qzeros", ["int32"], (count, words))
        scales = layer.take("scales", SCALE_FORMATS, (count, layer.outputs))
        return integer_weight(
            layer,
            codes.origin,
            4,
            groups,
            lambda: _by_output(codes.read())[: layer.outputs],
            lambda: scales.read().T,
            lambda: _by_output(zeros.read())[: layer.outputs],
        )


def _by_output(words: Array) -> Array:
    """Turns words [n, outputs / 8] into uint8 [outputs, n]."""
    words = np.ascontiguousarray(words.T)
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for nibble, output in enumerate(_OUTPUTS):
        np.right_shift(words, 4 * nibble, out=codes[:, output], casting="unsafe")
    codes &= 15
    return codes.reshape(-1, words.shape[1])
