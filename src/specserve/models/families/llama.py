"""Llama. Every other family is a subclass that says how it differs."""

from typing import Any, ClassVar

from specserve.models.decoder import decoder
from specserve.models.graph import Graph, Param
from specserve.models.rope import Rope, read_rope
from specserve.models.sources import Source
from specserve.models.spec import Attention, GatedDelta, GatedMLP, LayerSpec, ModelSpec
from specserve.models.weight import FLOAT_BYTES


class Llama:
    """A method raises ValueError to refuse a key, and KeyError if it lacks one."""

    # These are transformers' values for absent keys. Listing one of UNSUPPORTED_KEYS says that it is read.
    defaults: ClassVar[dict[str, Any]] = {}
    # Without this, transformers drops keys outside a stated window but masks none, so the context ends there.
    has_windows = False
    has_mtp = False  # If so, a checkpoint may hold a head for multi-token prediction.

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = {key: value for key, value in (self.defaults | config).items() if value is not None}

    @staticmethod
    def graph(spec: ModelSpec) -> Graph:
        """Turns the spec into ops, and names their tensors."""
        return decoder(spec)

    @staticmethod
    def source(spec: ModelSpec, param: Param) -> Source:
        """How the checkpoint stores one of the graph's tensors."""
        return Source((param,))

    def spec(self) -> ModelSpec:
        config = self.config
        if (dtype := config.get("dtype", config.get("torch_dtype", "float32"))) not in FLOAT_BYTES:
            raise ValueError(f"dtype {dtype} is not supported")
        if not 1 <= (num_layers := int(config["num_hidden_layers"])) <= 1024:
            raise ValueError(f"num_hidden_layers should be 1 to 1024, not {num_layers}")
        layers = tuple(LayerSpec(self.attention(n), self.mlp(n), self.delta(n)) for n in range(num_layers))
        reaches = [layer.attention.rope.length for layer in layers if layer.attention.rope]
        spec = ModelSpec(
            family=config["model_type"],
            vocab_size=int(config["vocab_size"]),
            hidden_size=int(config["hidden_size"]),
            layers=layers,
            max_positions=max([int(config.get("max_position_embeddings", 2048)), *reaches]),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            tied_embeddings=bool(config.get("tie_word_embeddings", False)),
            dtype=dtype,
            is_gguf=bool(config.get("is_gguf")),
            num_mtp_layers=int(config.get("mtp_num_hidden_layers", 0)) if self.has_mtp else 0,
        )
        return spec if self.has_windows else spec.within_windows()

    def attention(self, layer: int) -> Attention:
        config = self.config
        num_heads = int(config["num_attention_heads"])
        num_kv_heads = int(config.get("num_key_value_heads", num_heads))
        if num_heads % num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        head_dim = int(config.get("head_dim", int(config["hidden_size"]) // num_heads))
        rope, bias = self.rope(layer, head_dim), bool(config.get("attention_bias"))
        window = self.window(layer)
        return Attention(num_heads, num_kv_heads, head_dim, rope, window, qkv_bias=bias, output_bias=bias)

    def rope(self, layer: int, head_dim: int) -> Rope:
        return read_rope(self.config, head_dim)

    def delta(self, layer: int) -> GatedDelta | None:
        return None

    def mlp(self, layer: int) -> GatedMLP:
        if self.config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"hidden_act {self.config['hidden_act']} is not supported; only silu is")
        return GatedMLP(int(self.config["intermediate_size"]), bool(self.config.get("mlp_bias")))

    def window(self, layer: int) -> int | None:
        kinds = self.config.get("layer_types") or []
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types {min(others)} is not supported")
        if kinds and len(kinds) <= layer:
            raise ValueError("layer_types should have an entry for each layer")
        is_sliding = kinds[layer] == "sliding_attention" if kinds else self.slides(layer)
        if (window := int(self.config.get("sliding_window", 0)) if is_sliding else 0) < 0:
            raise ValueError(f"sliding_window should be positive, not {window}")
        return window or None

    def slides(self, layer: int) -> bool:
        """Whether the layer has a window, where config.json has no layer_types."""
        return bool(self.config.get("use_sliding_window", True))
