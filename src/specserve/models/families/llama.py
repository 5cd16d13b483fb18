"""Llama. Every other family is a subclass that says how it differs."""

from typing import Any, ClassVar

from specserve.models.decoder import decoder
from specserve.models.rope import rope_frequencies
from specserve.models.spec import Attention, GatedMLP, LayerSpec, ModelSpec
from specserve.models.weight import FLOAT_BYTES


class Llama:
    """A method raises ValueError to refuse a key, and KeyError if it lacks one."""

    # These are transformers' values for absent keys. Listing one of UNSUPPORTED_KEYS says that it is read.
    defaults: ClassVar[dict[str, Any]] = {}
    # This turns the spec into ops, and names their tensors.
    graph = staticmethod(decoder)

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = {key: value for key, value in (self.defaults | config).items() if value is not None}

    def spec(self) -> ModelSpec:
        config = self.config
        if (dtype := config.get("dtype", config.get("torch_dtype", "float32"))) not in FLOAT_BYTES:
            raise ValueError(f"dtype {dtype} is not supported")
        if not 1 <= (num_layers := int(config["num_hidden_layers"])) <= 1024:
            raise ValueError(f"num_hidden_layers should be 1 to 1024, not {num_layers}")
        return ModelSpec(
            family=config["model_type"],
            vocab_size=int(config["vocab_size"]),
            hidden_size=int(config["hidden_size"]),
            layers=tuple(LayerSpec(self.attention(layer), self.mlp(layer)) for layer in range(num_layers)),
            max_position_embeddings=int(config.get("max_position_embeddings", 2048)),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            tied_embeddings=bool(config.get("tie_word_embeddings", False)),
            dtype=dtype,
        )

    def attention(self, layer: int) -> Attention:
        config = self.config
        num_heads = int(config["num_attention_heads"])
        num_kv_heads = int(config.get("num_key_value_heads", num_heads))
        if num_heads % num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        head_dim = int(config.get("head_dim", int(config["hidden_size"]) // num_heads))
        rope, bias = rope_frequencies(config, head_dim), bool(config.get("attention_bias"))
        window = self.window(layer)
        return Attention(num_heads, num_kv_heads, head_dim, rope, window, qkv_bias=bias, output_bias=bias)

    def mlp(self, layer: int) -> GatedMLP:
        if self.config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"hidden_act {self.config['hidden_act']} is not supported; only silu is")
        return GatedMLP(int(self.config["intermediate_size"]), bool(self.config.get("mlp_bias")))

    def window(self, layer: int) -> int | None:
        """Llama has no window of its own, but transformers' cache heeds these keys for any family."""
        kinds = self.config.get("layer_types") or []
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types {min(others)} is not supported")
        usual = self.defaults.get("use_sliding_window", not kinds)
        if self.config.get("use_sliding_window", usual) or "sliding_attention" in kinds[layer:][:1]:
            return int(self.config.get("sliding_window", 0)) or None
        return None
