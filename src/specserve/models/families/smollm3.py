"""SmolLM3 is a Llama in which some layers, usually every fourth, have no RoPE."""

from dataclasses import replace
from typing import ClassVar

from specserve.models.families.llama import Llama
from specserve.models.spec import Attention


class SmolLM3(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
        "no_rope_layers": None,
    }
    has_windows = True

    def slides(self, layer: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and not self._has_rope(layer)

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self._has_rope(layer) else replace(attention, rope=None)

    def _has_rope(self, layer: int) -> bool:
        if "no_rope_layers" not in self.config:
            return bool((layer + 1) % self.config.get("no_rope_layer_interval", 4))
        flags = self.config["no_rope_layers"]  # Despite its name, 1 marks a layer that has RoPE.
        if not isinstance(flags, list) or len(flags) <= layer or flags[layer] not in (0, 1):
            raise ValueError("no_rope_layers should have a 0 or a 1 for each layer")
        return bool(flags[layer])
