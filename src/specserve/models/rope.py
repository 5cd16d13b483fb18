"""Rotary position embeddings: from config.json's keys to frequencies, and from those to tables."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from specserve.core.arrays import Floats

_ROPE_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "divided": ("divisors",),  # This is ours, for GGUF, which stores a divisor for each frequency.
}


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


def rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    rope = rope_settings(config)
    _check_rope(config, rope)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope["rope_type"]
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "divided":
        frequencies /= rope["divisors"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())


def rope_table(frequencies: Sequence[float], length: int) -> Floats:
    """Cosines and sines, [2, length, head_dim / 2]. The angles are rounded to fp32, as in transformers."""
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32)).astype(float)
    return np.array([np.cos(angles), np.sin(angles)], np.float32)
