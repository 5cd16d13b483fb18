"""Merges a LoRA adapter, as PEFT saves it, into its base model's weights."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from specserve.core.arrays import Array
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import ADAPTER_WEIGHTS, MERGED_ADAPTER, Checkpoint
from specserve.models.loaders import open_weights
from specserve.models.quantized import refuse_quantized
from specserve.models.sources import is_vision, text_name
from specserve.models.weight import Weight

# PEFT computes otherwise, or has changed the base model, unless these keys have these values.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["alora_invocation_tokens", "layer_replication", "target_parameters"], ([],)),
    **dict.fromkeys(["arrow_config", "megatron_config", "trainable_token_indices"], ([], {})),
    **dict.fromkeys(["fan_in_fan_out", "lora_bias", "use_bdlora", "use_qalora"], (False,)),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
}
_TENSOR = re.compile(r"(?P<layer>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.weight)?")


def check_adapter(checkpoint: Checkpoint) -> None:
    """Reads no weights."""
    config = checkpoint.read_json(MERGED_ADAPTER)
    for key, idle in _VARIANTS.items():
        if config.get(key) not in (None, *idle):
            raise ConfigError(f"the adapter {checkpoint.name!r}: {key} {config[key]!r:.60} is not supported")
    refuse_quantized(checkpoint, "an adapter is merged only into floats; name a 16-bit base model in it")


def apply_adapter(checkpoint: Checkpoint, base: Mapping[str, Weight], dtype: str) -> dict[str, Weight]:
    """As in PEFT's merge, a sum is rounded to the type of its base, unless `dtype` names another."""
    subject, config = f"the adapter {checkpoint.name!r}", checkpoint.read_json(MERGED_ADAPTER)
    weights = dict(base)
    file = next(checkpoint.folder / name for name in ADAPTER_WEIGHTS if checkpoint.has(name))
    layers: dict[str, dict[str, Weight]] = {}
    for key, tensor in open_weights(checkpoint.name, [file]).items():
        if is_vision(name := key.removeprefix("base_model.model.")):
            continue
        whole = text_name(name).replace(".base_layer.", ".")
        if found := _TENSOR.fullmatch(name):
            layers.setdefault(found["layer"], {})[found["part"]] = tensor
        elif whole in base and base[whole].shape == tensor.shape:
            weights[whole] = tensor  # It was trained whole, as one of modules_to_save.
        else:
            raise ConfigError(
                f"{subject} holds the tensor {key} of the shape {tensor.shape}, which its base lacks"
            )
    for layer, parts in layers.items():
        kind = "lora_embedding_" if "lora_embedding_A" in parts else "lora_"
        name, down, up = f"{text_name(layer)}.weight", parts.get(f"{kind}A"), parts.get(f"{kind}B")
        own = weights.get(name)
        is_table, magnitude = kind != "lora_", parts.get("lora_magnitude_vector")
        if not (own and down and up and (*up.shape, *down.shape) == _shapes(own, down.shape[0], is_table)):
            raise ConfigError(f"{subject} does not fit its base model at {layer}")
        if bool(magnitude) != bool(config.get("use_dora")) or (magnitude and magnitude.shape != up.shape[:1]):
            raise ConfigError(f"{subject}: the tensors of {layer} do not agree with use_dora")
        format = own.format if dtype == "auto" else dtype
        scale = _scale(subject, config, layer, down.shape[0])
        read = partial(_merge, own, down, up, magnitude, scale, is_table, format)
        weights[name] = Weight(f"{file}:{layer}", format, own.shape, read)
    return weights


def _shapes(own: Weight, rank: int, is_table: bool) -> tuple[int, ...]:
    outputs, inputs = (own.shape[-1], own.shape[0]) if is_table else (own.shape[0], own.shape[-1])
    return (outputs, rank, rank, inputs) if len(own.shape) == 2 else ()


def _scale(subject: str, config: dict[str, Any], layer: str, rank: int) -> float:
    """The first of alpha_pattern's keys that matches the end of the layer's name holds."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", layer)]
        alpha = [*alphas, config.get("lora_alpha", 8)][0]
        return float(alpha / rank ** (0.5 if config.get("use_rslora") else 1))
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error):
        raise ConfigError(
            f"{subject}: lora_alpha and alpha_pattern should give each layer a number"
        ) from None


def _merge(
    base: Weight,
    down: Weight,
    up: Weight,
    magnitude: Weight | None,
    scale: float,
    is_table: bool,
    format: str,
) -> Array:
    values, left, right = (each.dequantize().astype(np.float32) for each in (base, up, down))
    merged = values.T if is_table else values  # [outputs, inputs]
    merged += scale * left @ right
    if magnitude:
        merged *= (magnitude.dequantize().astype(np.float32) / np.linalg.norm(merged, axis=1))[:, None]
    return values.astype(format)
