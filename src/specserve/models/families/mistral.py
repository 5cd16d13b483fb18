"""Mistral has no biases, and a window in every layer."""

from typing import Any, ClassVar

from specserve.models.families.llama import Llama


class Mistral(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    has_windows = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True})
