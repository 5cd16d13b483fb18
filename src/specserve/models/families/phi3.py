"""Phi-3 and Phi-4 fuse their projections, and may turn only a part of each head."""

from typing import Any, ClassVar

import numpy as np

from specserve.models.families.llama import Llama
from specserve.models.graph import Param
from specserve.models.rope import Rope, read_rope
from specserve.models.sources import Source, part_of
from specserve.models.spec import ModelSpec


class Phi3(Llama):
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    has_windows = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True})

    @staticmethod
    def source(spec: ModelSpec, param: Param) -> Source:
        own, part = spec.layers[0].attention, param.name.split(".")[-2]
        queries, keys = own.num_heads * own.head_dim, own.num_kv_heads * own.head_dim
        rows, wide = np.arange(param.shape[0]), spec.layers[0].mlp.intermediate_size
        if part in (starts := {"q_proj": 0, "k_proj": queries, "v_proj": queries + keys}):
            return part_of(param, "qkv_proj", queries + 2 * keys, starts[part] + rows)
        if part in (starts := {"gate_proj": 0, "up_proj": wide}):
            return part_of(param, "gate_up_proj", 2 * wide, starts[part] + rows)
        return Source((param,))

    def rope(self, layer: int, head_dim: int) -> Rope:
        """Early releases call LongRoPE su or yarn."""
        config = dict(self.config)
        for key in config.keys() & {"rope_scaling", "rope_parameters"}:
            if config[key].get("rope_type", config[key].get("type")) in ("su", "yarn"):
                config[key] = config[key] | {"rope_type": "longrope"}
        return read_rope(config, head_dim, may_be_partial=True)
