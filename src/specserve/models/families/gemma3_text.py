"""Gemma 3 norms each block's output too, and has five layers with a window for each one without."""

from dataclasses import replace
from typing import ClassVar

from specserve.models.decoder import attention, decoder, mlp, rms_norm
from specserve.models.families.llama import Llama
from specserve.models.graph import Graph, Op, Param
from specserve.models.rope import Rope, read_rope
from specserve.models.sources import Source, plus_one
from specserve.models.spec import Attention, GatedMLP, ModelSpec


class Gemma3(Llama):
    defaults: ClassVar = {
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": True},
    }
    has_windows = True

    @staticmethod
    def graph(spec: ModelSpec) -> Graph:
        return decoder(spec, _layer, spec.hidden_size**0.5)

    @staticmethod
    def source(spec: ModelSpec, param: Param) -> Source:
        return (
            plus_one(param) if param.name.endswith("norm.weight") and not spec.is_gguf else Source((param,))
        )

    def attention(self, layer: int) -> Attention:
        divisor = float(self.config["query_pre_attn_scalar"])
        return replace(super().attention(layer), qk_norm=True, query_divisor=divisor)

    def rope(self, layer: int, head_dim: int) -> Rope:
        """In transformers 4, rope_scaling and rope_theta are for the layers without a window."""
        config, is_local = self.config, bool(self.window(layer))
        theta = config.get("rope_local_base_freq", 1e4) if is_local else config.get("rope_theta", 1e6)
        nested = config.get("rope_parameters", {})
        if nested.keys() - {"sliding_attention", "full_attention"}:
            raise ValueError("rope_parameters should have only sliding_attention and full_attention")
        own = nested.get("sliding_attention" if is_local else "full_attention") or {}
        scaling = {} if is_local else config.get("rope_scaling", {})
        return read_rope(
            config | {"rope_theta": theta, "rope_scaling": None, "rope_parameters": own | scaling}, head_dim
        )

    def slides(self, layer: int) -> bool:
        return bool((layer + 1) % int(self.config.get("sliding_window_pattern", 6)))

    def mlp(self, layer: int) -> GatedMLP:
        if (name := self.config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
            raise ValueError(f"hidden_activation {name} is not supported; only gelu_pytorch_tanh is")
        return GatedMLP(int(self.config["intermediate_size"]), activation="gelu")


def _layer(spec: ModelSpec, layer: int, name: str, x: Op) -> Op:
    attended = attention(spec, layer, name, rms_norm(spec, f"{name}.input_layernorm", x), None)
    x = rms_norm(spec, f"{name}.post_attention_layernorm", attended, residual=x)
    fed = mlp(spec, layer, name, rms_norm(spec, f"{name}.pre_feedforward_layernorm", x), None)
    return rms_norm(spec, f"{name}.post_feedforward_layernorm", fed, residual=x)
