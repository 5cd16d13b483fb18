"""Qwen3.5 with a mixture of experts in every layer, and one expert that all rows share."""

from typing import ClassVar

from specserve.models.families.qwen3_5_text import Qwen3_5
from specserve.models.families.qwen3_moe import mixture
from specserve.models.spec import GatedMLP


class Qwen3_5Moe(Qwen3_5):
    defaults: ClassVar = Qwen3_5.defaults | {
        **{"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 0},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    }

    def mlp(self, layer: int) -> GatedMLP:
        shared_size = int(self.config["shared_expert_intermediate_size"])
        return mixture(self.config, super().mlp(layer), True, shared_size)
