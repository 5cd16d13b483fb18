"""Rotary position embeddings: from config.json's keys to frequencies, and from those to tables."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from specserve.core.arrays import Doubles, Floats

_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL}
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
        *("beta_fast", "beta_slow", "truncate"),
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "divided": ("divisors",),  # This is ours, for GGUF, which stores a divisor for each frequency.
}


@dataclass(frozen=True)
class Rope:
    """It turns the first `2 * len(frequencies)` features of a head."""

    frequencies: tuple[float, ...]
    factor: float = 1  # It multiplies the cosines and sines.
    original_length: int = 0  # A scaled model was first trained on so many positions.
    long_frequencies: tuple[float, ...] = ()  # LongRoPE has these for a longer context than that.
    length: int = 0  # YaRN reaches so many positions, whatever max_position_embeddings says.


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; 5 gathers both under rope_parameters."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope = {
        "rope_theta": 10000.0,
        **outer,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    rope = {"rope_type": rope.pop("type", "default"), **rope}
    if rope["rope_type"] in ("llama3", "yarn", "longrope"):
        rope[_ORIGINAL] = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or config["max_position_embeddings"]
    return rope


def _check_rope(config: dict[str, Any], rope: dict[str, Any], may_be_partial: bool) -> None:
    kind = rope["rope_type"]
    if kind not in _SCALING_KEYS:
        raise ValueError(f"rope scaling {kind} is not supported; these are: linear, llama3, yarn, longrope")
    if rope.get("partial_rotary_factor") not in (None, 1) and not may_be_partial:
        raise ValueError("partial_rotary_factor is not supported in this family")
    for key in sorted(rope.keys() - _ROPE_KEYS - set(_SCALING_KEYS[kind])):
        if rope[key] is not None and not (key.endswith("factor") and rope[key] == 1):
            raise ValueError(
                f"rope_scaling or rope_parameters has {key}, which rope_type {kind} does not use"
            )
    if config.get("rope_scaling"):
        overruled = config.get("rope_parameters") or {}
        if overruled.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
            raise ValueError("rope_scaling overrules the rope_theta in rope_parameters; keep one of the two")


def read_rope(config: dict[str, Any], head_dim: int, may_be_partial: bool = False) -> Rope:
    rope = rope_settings(config)
    _check_rope(config, rope, may_be_partial)
    size, kind = int(head_dim * (rope.get("partial_rotary_factor") or 1)), rope["rope_type"]
    if size % 2 or not 0 < size <= head_dim:
        raise ValueError(f"rope would turn {size} of a head's {head_dim} features (partial_rotary_factor)")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if kind in ("yarn", "longrope"):
        factor = rope.get("factor") or config["max_position_embeddings"] / rope[_ORIGINAL]
        found = (_yarn if kind == "yarn" else _longrope)(rope, frequencies, factor)
        return replace(found, factor=float(rope.get("attention_factor") or found.factor))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "divided":
        frequencies /= rope["divisors"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope[_ORIGINAL] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return Rope(tuple(frequencies.tolist()))


def _yarn(rope: dict[str, Any], frequencies: Doubles, factor: float) -> Rope:
    """It blends as Llama 3 does, but along a ramp over the frequencies' indices."""

    def index(turns: float) -> float:
        wavelength = rope[_ORIGINAL] / (2 * math.pi * turns)
        return len(frequencies) * math.log(wavelength) / math.log(rope["rope_theta"])

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    low, high = index(rope.get("beta_fast") or 32), index(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    stretched = np.clip((np.arange(len(frequencies)) - low) / (high - low or 0.001), 0, 1)
    own, shared = rope.get("mscale"), rope.get("mscale_all_dim")
    blended = tuple((frequencies * (1 - stretched + stretched / factor)).tolist())
    scale = gain(own) / gain(shared) if own and shared else gain(1)
    scale *= rope.get("attn_factor") or 1  # This key is vLLM's, and transformers passes it over.
    return Rope(blended, scale, int(rope[_ORIGINAL]), length=int(factor * rope[_ORIGINAL]))


def _longrope(rope: dict[str, Any], frequencies: Doubles, factor: float) -> Rope:
    if any(np.shape(rope[key]) != frequencies.shape for key in ("short_factor", "long_factor")):
        raise ValueError(f"rope's short_factor and long_factor should each list {len(frequencies)} numbers")
    short, long = (tuple((frequencies / rope[key]).tolist()) for key in ("short_factor", "long_factor"))
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_ORIGINAL]))
    return Rope(short, scale, int(rope[_ORIGINAL]), long)


def rope_table(rope: Rope, length: int) -> Floats:
    """Cosines and sines, [2, length, frequencies]. The angles are rounded to fp32, as in transformers.

    As in vLLM, the context's length chooses LongRoPE's frequencies, since cached keys cannot change.
    """
    frequencies = rope.long_frequencies if length > rope.original_length else ()
    waves = np.array(frequencies or rope.frequencies, np.float32)
    angles = np.outer(np.arange(length, dtype=np.float32), waves).astype(float)
    return np.array([rope.factor * np.cos(angles), rope.factor * np.sin(angles)], np.float32)
