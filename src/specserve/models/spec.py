"""A model's shape, read from its config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specserve.core.arrays import Floats
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import ADAPTER, Checkpoint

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
# Keys by which transformers, vLLM or TensorRT-LLM change these layers, with the values that do nothing.
UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "parallel_attn_mlp_res": (False,),
    "per_layer_config": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_ROPE_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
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
    tied_embeddings: bool  # as config.json declares it; see `Weights.is_tied`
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
    if (checkpoint.folder / ADAPTER).exists():  # transformers would apply it
        raise ConfigError(
            f"model {checkpoint.name!r} has an adapter ({ADAPTER}), which is not supported; merge it, "
            "and serve a folder without that file"
        )
    try:
        spec = _parse_spec(config)
    except KeyError as error:
        raise ConfigError(f"model {checkpoint.name!r}: config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"model {checkpoint.name!r}: {error}") from None
    refuse_keys(checkpoint.name, config, UNSUPPORTED_KEYS)
    return spec


def refuse_keys(model: str, config: Mapping[str, Any], idle_values: Mapping[str, tuple[Any, ...]]) -> None:
    """A key of `idle_values` may be absent, null, or one of its values there."""
    for key, idle in idle_values.items():
        if config.get(key) not in (None, *idle):
            raise ConfigError(f"model {model!r}: {key} {config[key]!r:.60} is not supported")


def _family(config: dict[str, Any]) -> str:
    """Both names must be known. Where they differ, transformers goes by model_type."""
    served = "Llama, Mistral, Qwen2 and Qwen3 are"
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    named = architecture.lower().removesuffix("forcausallm")
    if named not in _FAMILIES:
        raise ValueError(f"architecture {architecture} is not supported; {served}")
    family: str = config.get("model_type") or named
    if family not in _FAMILIES:
        raise ValueError(f"model_type {family} is not supported; {served}")
    return family


def _parse_spec(config: dict[str, Any]) -> ModelSpec:
    """Keys that may be absent default as in transformers."""
    family = _family(config)
    config = {key: value for key, value in (_FAMILIES[family] | config).items() if value is not None}
    if "quantization_config" in config:
        raise ValueError(
            "quantised checkpoints (quantization_config) are not supported; use the 16-bit original"
        )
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
        max_positions=within_window(int(config.get("max_position_embeddings", 2048)), config, family),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope_frequencies=_rope_frequencies(config, head_dim),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        qkv_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
        qk_norm=family == "qwen3",
        mlp_bias=family == "llama" and bool(config.get("mlp_bias", False)),
        dtype=dtype,
    )


def within_window(longest: int, config: dict[str, Any], family: str) -> int:
    """Attention here sees the whole text. That equals a sliding window's for as long as the text fits it."""
    kinds = set(config.get("layer_types") or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types {min(others)} is not supported")
    # A Llama has no such key, but transformers' cache heeds it for any family.
    is_switched_on = config.get("use_sliding_window", not (kinds or family.startswith("qwen")))
    slides = family == "mistral" or is_switched_on or "sliding_attention" in kinds
    return min(longest, int(config.get("sliding_window") or longest)) if slides else longest


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; 5 gathers both under rope_parameters."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope = {
        "rope_theta": 10000.0,
        **outer,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    rope = {"rope_type": rope.pop("type", "default"), **rope}
    if rope["rope_type"] == "llama3":
        key = "original_max_position_embeddings"
        rope[key] = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    return rope


def _check_rope(config: dict[str, Any], rope: dict[str, Any]) -> None:
    kind = rope["rope_type"]
    if kind not in _SCALING_KEYS:
        raise ValueError(f"rope scaling {kind} is not supported; only linear and llama3 are")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")
    for key in sorted(rope.keys() - _ROPE_KEYS - set(_SCALING_KEYS[kind])):
        if rope[key] is not None and not (key.endswith("factor") and rope[key] == 1):
            raise ValueError(
                f"rope_scaling or rope_parameters has {key}, which rope_type {kind} does not use"
            )
    if config.get("rope_scaling"):
        overruled = config.get("rope_parameters") or {}
        if overruled.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
            raise ValueError("rope_scaling overrules the rope_theta in rope_parameters; keep one of the two")


def _rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    rope = rope_settings(config)
    _check_rope(config, rope)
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
    return tuple(frequencies.tolist())
