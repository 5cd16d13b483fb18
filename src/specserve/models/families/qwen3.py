"""Qwen3 has norms on its queries and keys, in place of Qwen2's biases."""

from dataclasses import replace
from typing import Any, ClassVar

from specserve.models.families.llama import Llama
from specserve.models.families.qwen2 import Qwen2
from specserve.models.spec import Attention


class Qwen3(Qwen2):
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    def attention(self, layer: int) -> Attention:
        return replace(Llama.attention(self, layer), qk_norm=True)
