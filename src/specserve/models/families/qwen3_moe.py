"""Qwen3 with a mixture of experts in place of most MLPs."""

from dataclasses import replace
from typing import Any, ClassVar

from specserve.models.families.qwen3 import Qwen3
from specserve.models.spec import GatedMLP, Routing


class Qwen3Moe(Qwen3):
    defaults: ClassVar = {
        **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096},
        **{"num_experts": 128, "num_local_experts": None, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 768, "intermediate_size": 6144},
    }

    def slides(self, layer: int) -> bool:
        return bool(self.config.get("use_sliding_window"))

    def mlp(self, layer: int) -> GatedMLP:
        config, dense = self.config, super().mlp(layer)
        if layer in config.get("mlp_only_layers", ()) or (layer + 1) % config.get("decoder_sparse_step", 1):
            return dense
        return mixture(config, dense, bool(config.get("norm_topk_prob")))


def mixture(config: dict[str, Any], dense: GatedMLP, renormalize: bool, shared_size: int = 0) -> GatedMLP:
    count = int(config.get("num_local_experts", config["num_experts"]))
    top_k = int(config["num_experts_per_tok"])
    if not 1 <= top_k <= count:
        raise ValueError(f"num_experts_per_tok should be from 1 to num_experts, which is {count}")
    routing = Routing(count, top_k, renormalize, shared_size)
    return replace(dense, intermediate_size=int(config["moe_intermediate_size"]), routing=routing)
