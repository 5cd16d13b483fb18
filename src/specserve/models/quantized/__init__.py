"""Checkpoints whose matrices are each stored as several tensors, as a `quantization_config` describes."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specserve.core.errors import ConfigError
from specserve.models.checkpoint import QUANTIZATION_FILES, Checkpoint
from specserve.models.graph import Param
from specserve.models.quantized.awq import Awq
from specserve.models.quantized.base import Layer, Method
from specserve.models.quantized.compressed_tensors import CompressedTensors
from specserve.models.quantized.fp8 import Fp8
from specserve.models.quantized.gptq import Gptq
from specserve.models.weight import Weight

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
}
# These tensors say how to round activations, or keys and values.
_FOR_ROUNDING = re.compile(r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)")

log = logging.getLogger(__name__)


def read_method(checkpoint: Checkpoint) -> Method | None:
    """Reads no weights. A checkpoint of plain floats has no method."""
    if not (found := _find_config(checkpoint)):
        return None
    where, config = found
    try:
        if (name := str(config.get("quant_method", "null")).lower()) not in METHODS:
            served = ", ".join(METHODS)
            raise ValueError(f"quant_method {name:.60} is not supported; quantised models may be {served}")
        return METHODS[name]({key: value for key, value in config.items() if value is not None})
    except KeyError as error:
        raise ConfigError(f"model {checkpoint.name!r}: {where} lacks {error}") from None
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ConfigError(f"model {checkpoint.name!r}: {where}: {error}") from None


def refuse_quantized(checkpoint: Checkpoint, cause: str) -> None:
    if found := _find_config(checkpoint):
        raise ConfigError(f"model {checkpoint.name!r} is quantised ({found[0]}), and {cause}")


def merge_quantized(
    checkpoint: Checkpoint, params: Sequence[Param], tables: Sequence[Param], stored: Mapping[str, Weight]
) -> dict[str, Weight]:
    """Puts one weight in place of each quantised layer's tensors. Tensors that have no use are left over."""
    weights = dict(stored)
    if not (method := read_method(checkpoint)):
        return weights
    needed = {param.name for param in params}
    for param in params:
        if len(param.shape) != 2:
            continue
        kind = "Embedding" if param in tables else "Linear"
        layer = Layer(checkpoint.name, param.name.removesuffix(".weight"), kind, *param.shape, weights)
        if merged := method.merge(layer):
            if param.name in weights:
                raise layer.error("weight", "is stored beside the layer's packed weights")
            weights[param.name] = merged
            # Early versions of AutoGPTQ gave every layer a bias, of zeros if it had none.
            name, bias = f"{layer.name}.bias", layer.peek("bias")
            if bias and name not in needed and bias.is_real and not bias.read().any():
                del weights[name]
    if method.unapplied:
        keys = " or ".join(method.unapplied)
        log.warning(
            "Model %r runs with quantised weights only: its %s is not applied.", checkpoint.name, keys
        )
        return {name: weight for name, weight in weights.items() if not _FOR_ROUNDING.fullmatch(name)}
    return weights


def _find_config(checkpoint: Checkpoint) -> tuple[str, Any] | None:
    """The settings, after the key or the file that holds them."""
    config = checkpoint.read_json("config.json")
    for key in ("quantization_config", "compression_config"):
        if config.get(key) is not None:
            return key, config[key]
    for file, method in QUANTIZATION_FILES.items():
        if checkpoint.has(file):
            return file, {"quant_method": method} | checkpoint.read_json(file)
    return None
