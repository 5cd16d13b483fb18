"""From GGUF's keys and tensors for RoPE to those of config.json."""

import math
from typing import Any

import numpy as np

from specserve.core.arrays import Array
from specserve.models.gguf.header import Tensor
from specserve.models.gguf.keys import Keys

_DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = _DIVISORS, _SHORT, _LONG
_PARTIAL = ("phi3", "qwen35", "qwen35moe")


def rope_keys(keys: Keys, tensors: dict[str, Tensor], head_dim: int) -> dict[str, Any]:
    """As in llama.cpp, a factor without a type is linear, and a factor of 0 is none."""
    turned, kind = keys.size("rope.dimension_count", head_dim), keys.read("rope.scaling.type", str, "linear")
    if turned > head_dim or (turned < head_dim and keys.architecture not in _PARTIAL):
        raise ValueError(f"{keys.architecture}.rope.dimension_count is not a head's size, {head_dim}")
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and _LONG in tensors):
        raise ValueError(f"{keys.architecture}.rope.scaling.type {kind!r:.60} is not supported")
    stated = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.read(key, float, 0)]
    factor = keys.positive(stated[0]) if stated and kind != "none" else 1.0
    if _LONG in tensors:
        short, long = (_values(name, tensors, turned // 2).tolist() for name in (_SHORT, _LONG))
        scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        scaling["attention_factor"] = keys.positive("rope.scaling.attn_factor", 1.0)
    elif kind == "yarn":
        scaling = _yarn(keys, factor)
    else:
        divisors = _values(_DIVISORS, tensors, turned // 2) if _DIVISORS in tensors else np.ones(turned // 2)
        scaling = {"rope_type": "divided", "divisors": (factor * divisors).tolist()}
    used = {"divided": {_DIVISORS}, "longrope": {_SHORT, _LONG}}.get(str(scaling["rope_type"]), set())
    if unread := tensors.keys() & {*ROPE_TENSORS} - used:
        raise ValueError(f"the tensor {min(unread)} does not go with its rope scaling")
    original = keys.size("rope.scaling.original_context_length") if "divisors" not in scaling else None
    return {
        "rope_theta": keys.positive("rope.freq_base", 10000.0),
        "rope_scaling": scaling,
        "original_max_position_embeddings": original,
        "partial_rotary_factor": min(1, (turned + 0.5) / head_dim),  # The product is rounded down.
    }


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    growth = 0.1 * math.log(max(factor, 1))
    usual = (1 + growth) / (1 + growth * keys.read("rope.scaling.yarn_log_multiplier", float, 0))
    # The converter writes both the whole factor and vLLM's attn_factor here. Only the second is ever under 1.
    stated = keys.positive("rope.scaling.yarn_attn_factor", usual)
    is_relative = keys.read("rope.scaling.yarn_attn_factor", float, 1) < 1
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": stated * usual if is_relative else stated,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.read("rope.scaling.yarn_truncate", bool, True),
    }
    if keys.architecture == "mistral3":
        scaling["llama_4_scaling_beta"] = keys.read("attention.temperature_scale", float, 0)
    return scaling


def _values(name: str, tensors: dict[str, Tensor], count: int) -> Array:
    if not (stored := tensors.get(name)) or (stored.type.name, stored.shape) != ("F32", (count,)):
        raise ValueError(f"{name} should hold {count} values of type F32")
    if not ((values := np.fromfile(stored.path, np.float32, count, offset=stored.offset)) > 0).all():
        raise ValueError(f"{name} should hold positive numbers")
    return values.astype(float)
