"""compressed-tensors, which llm-compressor writes: groups of layers, each group with a scheme of its own."""

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from specserve.core.arrays import Array
from specserve.models.quantized.base import (
    SCALE_FORMATS,
    Layer,
    Method,
    Reader,
    Settings,
    block_size,
    choice,
    group_size,
    refuse,
)
from specserve.models.quantized.fp8 import FLOAT8_BITS, float8_weight
from specserve.models.quantized.integers import count_words, held_bits, integer_weight, split_words
from specserve.models.sources import stored_names, text_name
from specserve.models.weight import FLOAT_BYTES, Weight

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_ZERO_POINT = "weight_zero_point"


class Scheme(NamedTuple):
    is_float: bool
    bits: int
    symmetric: bool
    height: int  # So many outputs share a scale, or with 0 all do.
    width: int  # The same holds for inputs.
    scattered: bool  # weight_g_idx gives each input's group.

    @property
    def held_bits(self) -> float:
        return FLOAT8_BITS if self.is_float else held_bits(self.bits, self.width, self.symmetric)


class CompressedTensors(Method):
    def __init__(self, config: Settings) -> None:
        refuse(config, "transform_config", "moe_sparsity_config")
        if config.get("sparsity_config", {}).get("format", "dense") != "dense":  # Dense zeros need no care.
            refuse(config, "sparsity_config")
        groups = config["config_groups"].values()
        if any(isinstance(group, list) for group in groups):  # The library would look a preset up by its key.
            refuse(config, "config_groups")
        schemes: dict[str, Scheme | None] = {}
        for group in groups:
            schemes |= dict.fromkeys(group["targets"], _read_scheme(config, group))
        self._ignored = [_pattern(target) for target in config.get("ignore", [])]
        # As in the library, a name goes before a pattern.
        in_order = sorted(schemes, key=lambda target: (target.startswith("re:"), target))
        self._schemes = [(_pattern(target), schemes[target]) for target in in_order]
        self.bits = max((scheme.held_bits for scheme in schemes.values() if scheme), default=0)
        keys = ("input_activations", "output_activations", "kv_cache_scheme")
        self.unapplied = tuple(key for key in keys if any(each.get(key) for each in (config, *groups)))

    def merge(self, layer: Layer) -> Weight | None:
        # A tied output layer may have no tensors at all.
        if not (scheme := self._scheme(layer)) or not (layer.peek("weight") or layer.peek("weight_packed")):
            return None
        if (stored := layer.peek("weight")) and stored.is_real and not layer.peek("weight_scale"):
            return None  # A router is no Linear to the library, and it never sees an MTP head.
        block = scheme.height or layer.outputs, scheme.width or layer.inputs
        if not scheme.is_float:
            return _integers(layer, scheme, *block)
        formats = ["float8_e4m3fn", "int8", *FLOAT_BYTES]  # Older versions stored zero points that are zero.
        if layer.peek(_ZERO_POINT) and layer.take_grid(_ZERO_POINT, formats, *block)().any():
            raise layer.error(_ZERO_POINT, "should be zero for float weights")
        return float8_weight(layer, "weight_scale", *block)

    def _scheme(self, layer: Layer) -> Scheme | None:
        if any(_names_layer(pattern, layer) or _names_class(pattern, layer) for pattern in self._ignored):
            return None
        by_name = [scheme for pattern, scheme in self._schemes if _names_layer(pattern, layer)]
        by_class = [scheme for pattern, scheme in self._schemes if _names_class(pattern, layer)]
        return [*by_name, *by_class, None][0]


def _pattern(target: str) -> re.Pattern[str]:
    return re.compile(target[3:] if target.startswith("re:") else re.escape(text_name(target)) + "$")


def _names_layer(pattern: re.Pattern[str], layer: Layer) -> bool:
    return any(map(pattern.match, stored_names(layer.name)))


def _names_class(pattern: re.Pattern[str], layer: Layer) -> bool:
    return pattern == _pattern(layer.kind)


def _read_scheme(config: Settings, group: Settings) -> Scheme | None:
    if not (weights := group.get("weights")):
        return None
    choice({"format": group.get("format") or config["format"]}, "format", *_FORMATS)
    choice(config, "quantization_status", "compressed", "frozen")
    refuse(weights, "dynamic", "sub_block_structure", "scale_block_structure")
    is_float = choice(weights, "type", "int", "float") == "float"
    bits = choice(weights, "num_bits", 8, *([] if is_float else range(2, 8)))
    symmetric = choice(weights, "symmetric", True, *([] if is_float else [False]))
    size = 0 if weights.get("group_size") is None else group_size(weights)
    implied = "tensor" if weights.get("group_size") is None else "group" if size else "channel"
    strategy = {"strategy": weights.get("strategy") or implied}
    match choice(strategy, "strategy", "tensor", "channel", "group", "block"):
        case "block":
            height, width = block_size(weights, "block_structure")
        case "group":
            height, width = 1, group_size(weights)
        case other:
            height, width = int(other == "channel"), 0
    orders = [False, "weight", "static", *([] if is_float else [True, "group", "dynamic"])]
    scattered = choice(weights, "actorder", *orders) in (True, "group", "dynamic") and width > 0
    return Scheme(is_float, bits, symmetric, height, width, scattered)


def _integers(layer: Layer, scheme: Scheme, height: int, width: int) -> Weight:
    bits, shape = scheme.bits, (layer.outputs, layer.inputs)
    codes: Reader
    if layer.peek("weight_packed"):
        stored = layer.take("weight_packed", ["int32"], (layer.outputs, count_words(layer.inputs, bits)))
        codes = lambda: split_words(stored.read(), bits, layer.inputs)  # noqa: E731
    else:
        stored = layer.take("weight", ["int8"], shape)
        codes = partial(_unsigned, layer, stored, bits)
    if layer.peek("weight_shape"):
        stated = tuple(layer.take("weight_shape", ["int64", "int32"], (2,)).read().tolist())
        if stated != shape:
            raise layer.error("weight_shape", f"says {stated}, but config.json implies {shape}")
    index = "weight_g_idx" if scheme.scattered or layer.peek("weight_g_idx") else ""
    groups = layer.groups(width, index, unset=-1)
    scales = layer.take_grid("weight_scale", SCALE_FORMATS, height, width)
    has_zeros = layer.peek(_ZERO_POINT) or not scheme.symmetric
    zeros = _zero_points(layer, bits, height, width) if has_zeros else None
    return integer_weight(layer, stored.origin, bits, groups, codes, scales, zeros)


def _unsigned(layer: Layer, stored: Weight, bits: int) -> Array:
    codes: Array = stored.read().view(np.uint8) + np.uint8(2 ** (bits - 1))
    if codes.max() >= 2**bits:
        raise layer.error("weight", f"holds values that do not fit in {bits} bits")
    return codes


def _zero_points(layer: Layer, bits: int, height: int, width: int) -> Reader:
    """They are signed bytes, or else codes that are packed along the outputs."""
    if (stored := layer.peek(_ZERO_POINT)) and stored.format == "int32" and height == 1:
        shape = count_words(layer.outputs, bits), -(-layer.inputs // width)
        packed = layer.take(_ZERO_POINT, ["int32"], shape)
        return lambda: split_words(packed.read().T, bits, layer.outputs).T
    signed = layer.take_grid(_ZERO_POINT, ["int8"], height, width)
    return lambda: signed() + 2 ** (bits - 1)
