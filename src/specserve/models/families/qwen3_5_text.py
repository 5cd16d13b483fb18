"""Qwen3.5 has three gated delta layers for each one of attention, and gates that attention's output."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from specserve.models.families.qwen3 import Qwen3
from specserve.models.graph import Param
from specserve.models.rope import Rope, read_rope
from specserve.models.sources import Source, part_of, plus_one
from specserve.models.spec import Attention, GatedDelta, ModelSpec

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class Qwen3_5(Qwen3):
    defaults: ClassVar[dict[str, Any]] = {
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
        **{"max_position_embeddings": 32768, "partial_rotary_factor": 0.25},
        **{f"linear_{key}": size for key, size in zip(_SIZES, (16, 32, 128, 128, 4), strict=True)},
    }
    has_mtp = True

    @staticmethod
    def source(spec: ModelSpec, param: Param) -> Source:
        name, size = param.name, param.shape[0]
        for half, part in enumerate((".self_attn.q_proj.", ".self_attn.gate_proj.")):
            if part in name:  # Each head's queries are followed by its gates.
                rows = np.arange(2 * size).reshape(-1, 2, spec.layers[0].attention.head_dim)[:, half]
                return part_of(param, "q_proj", 2 * size, rows.ravel())
        if spec.is_gguf:
            return Source((param,))
        if name.endswith(".linear_attn.A"):
            return Source((Param(f"{name}_log", param.shape),), convert=lambda values: -np.exp(values))
        if name.endswith(".conv1d.weight"):
            return Source((Param(name, (size, 1, param.shape[1])),))
        is_shifted = "norm" in name and not name.endswith(".linear_attn.norm.weight")
        return plus_one(param) if is_shifted else Source((param,))

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), is_gated=True)

    def rope(self, layer: int, head_dim: int) -> Rope:
        """The sections of its rope tell an image's axes apart, and in a text all three are the position."""
        config = dict(self.config)
        for key in config.keys() & {"rope_scaling", "rope_parameters"}:
            config[key] = {name: each for name, each in config[key].items() if not name.startswith("mrope_")}
        return read_rope(config, head_dim, may_be_partial=True)

    def window(self, layer: int) -> None:
        return None

    def delta(self, layer: int) -> GatedDelta | None:
        config = self.config
        is_linear = bool((layer + 1) % config.get("full_attention_interval", 4))
        if kinds := config.get("layer_types"):
            if len(kinds) <= layer or kinds[layer] not in ("full_attention", "linear_attention"):
                raise ValueError("layer_types should have full_attention or linear_attention for each layer")
            is_linear = kinds[layer] == "linear_attention"
        if config.get("output_gate_type", "silu") not in ("silu", "swish"):
            raise ValueError(f"output_gate_type {config['output_gate_type']} is not supported; only silu is")
        sizes = keys, values, key_dim, value_dim, taps = [int(config[f"linear_{key}"]) for key in _SIZES]
        if min(sizes) < 1 or values % keys:
            raise ValueError("linear_num_value_heads should be a positive multiple of linear_num_key_heads")
        own = GatedDelta(keys, values, key_dim, value_dim, taps, bool(config.get("is_gguf")))
        return own if is_linear else None
