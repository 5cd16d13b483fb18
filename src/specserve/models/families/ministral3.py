"""Mistral 3's own text model is a Mistral with YaRN, whose queries grow far into a text."""

from dataclasses import replace
from typing import Any, ClassVar

from specserve.models.families.mistral import Mistral
from specserve.models.spec import Attention

_USUAL_ROPE: dict[str, Any] = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


class Ministral3(Mistral):
    defaults: ClassVar = {
        **{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144},
        "rms_norm_eps": 1e-5,
    }

    def __init__(self, config: dict[str, Any]) -> None:
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or _USUAL_ROPE)
        self._growth = float(rope.pop("llama_4_scaling_beta", 0))
        rope.pop("max_position_embeddings", None)
        if self._growth and rope.get("rope_type", rope.get("type")) != "yarn":
            raise ValueError("llama_4_scaling_beta needs the rope_type yarn")
        super().__init__(config | {"rope_scaling": None, "rope_parameters": rope})

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), query_growth=self._growth)
