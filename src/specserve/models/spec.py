"""A model's shape, read from its config.json."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from specserve.core.arrays import Floats
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint

ITEM_BYTES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
# Each family that has Llama's layers, with the keys whose defaults in transformers are not Llama's.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int  # rows of the embedding, padding included
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # [head_dim / 2]
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool  # of attention
    qk_norm: bool
    mlp_bias: bool
    dtype: str  # as config.json declares it

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    def weight_bytes(self, dtype: str) -> int:
        """With the embedding held apart from the output layer, as the CPU backend holds it."""
        multiplied = self.num_layers * self.layer_parameters + self.embedding_parameters
        return multiplied * ITEM_BYTES[dtype] + self.embedding_parameters * ITEM_BYTES[self.dtype]

    def cache_bytes_per_token(self, dtype: str) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * ITEM_BYTES[dtype]

    def window(self, name: str, max_model_len: int | None) -> int:
        """The longest sequence to serve."""
        if max_model_len and max_model_len > self.max_positions:
            raise ConfigError(
                f"max_model_len {max_model_len} is above {name!r}'s limit of {self.max_positions}"
            )
        return max_model_len or self.max_positions

    def rope_tables(self, length: int) -> tuple[Floats, Floats]:
        """Cosines and sines, [length, head_dim / 2]. The angles are rounded to fp32, as in transformers."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.rope_frequencies, np.float32))
        exact = angles.astype(np.float64)
        return np.cos(exact).astype(np.float32), np.sin(exact).astype(np.float32)


def read_spec(checkpoint: Checkpoint, **overrides: Any) -> ModelSpec:
    config = checkpoint.read_json("config.json") | overrides
    try:
        return _parse_spec(config)
    except KeyError as error:
        raise ConfigError(f"model {checkpoint.name!r}: config.json lacks {error}") from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ConfigError(f"model {checkpoint.name!r}: {error}") from None


def _parse_spec(config: dict[str, Any]) -> ModelSpec:
    """Keys that may be absent default as in transformers."""
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    family = architecture.lower().removesuffix("forcausallm")
    if family not in _FAMILIES:
        raise ValueError(f"architecture {architecture} is not supported; Llama, Mistral, Qwen2 and Qwen3 are")
    config = {key: value for key, value in (_FAMILIES[family] | config).items() if value is not None}
    if "quantization_config" in config:
        raise ValueError("quantised checkpoints are not supported; use the 16-bit original")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {config['hidden_act']} is not supported; only silu is")
    num_heads = int(config["num_attention_heads"])
    num_kv_heads = int(config.get("num_key_value_heads", num_heads))
    if num_heads % num_kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    head_dim = int(config.get("head_dim", int(config["hidden_size"]) // num_heads))
    dtype = config.get("dtype", config.get("torch_dtype", "float32"))
    if dtype not in ITEM_BYTES:
        raise ValueError(f"dtype {dtype} is not supported")
    has_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias", False))
    return ModelSpec(
        family=family,
        vocab_size=int(config["vocab_size"]),
        hidden_size=int(config["hidden_size"]),
        intermediate_size=int(config["intermediate_size"]),
        num_layers=int(config["num_hidden_layers"]),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=_max_positions(family, config),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope_frequencies=_rope_frequencies(config, head_dim),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        qkv_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
        qk_norm=family == "qwen3",
        mlp_bias=family == "llama" and bool(config.get("mlp_bias", False)),
        dtype=dtype,
    )


def _max_positions(family: str, config: dict[str, Any]) -> int:
    """Attention here sees the whole text. That equals a sliding window's for as long as the text fits it."""
    longest = int(config.get("max_position_embeddings", 2048))
    slides = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    return min(longest, int(config.get("sliding_window", longest))) if slides else longest


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; 5 gathers both under rope_parameters."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope = {
        "rope_theta": 10000.0,
        **outer,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    return {"rope_type": rope.pop("type", "default"), **rope}


def _rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    rope = rope_settings(config)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope["rope_type"]
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ValueError(f"rope scaling {kind} is not supported; only linear and llama3 are")
    return tuple(frequencies.tolist())
