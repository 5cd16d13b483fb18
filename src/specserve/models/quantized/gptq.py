"""GPTQ, where a word holds one output's codes for neighbouring inputs."""

import numpy as np

from specserve.core.arrays import Array
from specserve.models.quantized.base import SCALE_FORMATS, Layer, Method, Settings, choice
from specserve.models.quantized.integers import count_words, integer_weight, split_words
from specserve.models.quantized.overrides import Overrides
from specserve.models.weight import Weight


class Gptq(Method):
    def __init__(self, config: Settings) -> None:
        stated = [key for key in ("checkpoint_format", "format") if key in config]
        formats = [choice(config, key, "gptq", "gptq_v2") for key in stated]
        self._is_v1 = formats[:1] != ["gptq_v2"]  # As in transformers, checkpoint_format goes first.
        self._overrides = Overrides(config, (4, 8, 2, 3))
        self.bits = self._overrides.bits

    def merge(self, layer: Layer) -> Weight | None:
        if not layer.peek("qweight"):
            return None
        bits, group, _, desc_act = self._overrides.scheme(layer)
        width = group or layer.inputs
        count = -(-layer.inputs // width)
        codes = layer.take("qweight", ["int32"], (count_words(layer.inputs, bits), layer.outputs))
        zeros = layer.take("qzeros", ["int32"], (count, count_words(layer.outputs, bits)))
        scales = layer.take("scales", SCALE_FORMATS, (count, layer.outputs))
        # Without desc_act, older files have no g_idx, or one of zeros.
        index = "g_idx" if layer.peek("g_idx") or (desc_act and count > 1) else ""
        return integer_weight(
            layer,
            codes.origin,
            bits,
            layer.groups(width, index, unset=None if desc_act else 0),
            lambda: split_words(codes.read().T, bits, layer.inputs),
            lambda: scales.read().T,
            lambda: self._zero_points(zeros.read(), bits, layer.outputs).T,
        )

    def _zero_points(self, words: Array, bits: int, outputs: int) -> Array:
        """Version 1 stores each less one. GPTQModel subtracts by the word, so a 0 borrows from the next."""
        top = 2**bits - 1
        if not self._is_v1:
            return split_words(words, bits, outputs)
        if bits == 3:  # These straddle words, and each wraps alone.
            return np.asarray((split_words(words, bits, outputs) + 1) & top)
        return split_words(words.view(np.uint32) + np.uint32(0xFFFFFFFF // top), bits, outputs)
