"""Qwen2 and Qwen2.5 have biases on their queries, keys and values alone."""

from dataclasses import replace
from typing import Any, ClassVar

from specserve.models.families.llama import Llama
from specserve.models.spec import Attention, GatedMLP


class Qwen2(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }
    has_windows = True

    def slides(self, layer: int) -> bool:
        is_late = layer >= int(self.config.get("max_window_layers", 28))
        return is_late and bool(self.config.get("use_sliding_window"))

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True, output_bias=False)

    def mlp(self, layer: int) -> GatedMLP:
        return replace(super().mlp(layer), bias=False)
