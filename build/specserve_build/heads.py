"""Medusa and EAGLE heads, laid out for NVIDIA's converters."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from specserve.core.arrays import Array
from specserve.core.config import DrafterConfig
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads import EMBEDDING, Readers, open_heads
from specserve.models.heads import Heads as StoredHeads
from specserve.models.spec import ModelSpec, rope_settings
from specserve.models.weights import OUTPUT_LAYER, Weights


@dataclass(frozen=True)
class Heads:
    files: list[Path]  # that they were read from
    file_name: str
    config: dict[str, Any]
    tensors: Readers

    def write(self, folder: Path) -> None:
        """As safetensors, so that no converter unpickles a stranger's file."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        arrays = {name: np.ascontiguousarray(read()) for name, read in self.tensors.items()}
        save_file(arrays, folder / self.file_name, metadata={"format": "pt"})


def read_heads(entry: DrafterConfig, target: Checkpoint, spec: ModelSpec) -> Heads:
    stored = open_heads(entry.method, entry.model, target, spec)
    if stored.is_trimmed(spec.vocab_size) and stored.output_names:
        raise ConfigError(
            f"the heads {stored.name!r} have output layers for a part of the vocabulary, "
            "which only the native runtime can use"
        )
    weights = partial(Weights, target, spec)
    return _medusa(entry, stored, weights) if entry.method == "medusa" else _eagle(stored, weights)


def _medusa(entry: DrafterConfig, stored: StoredHeads, target: Callable[[], Weights]) -> Heads:
    depth, layers = entry.tree_depth, stored.num_blocks
    stored.check_depth(depth)
    stored.check_blocks(entry.medusa_num_layers)
    tensors = {name: read for name, read in stored.tensors.items() if int(name.partition(".")[0]) < depth}
    for head in range(depth):  # heads may share the target's output layer; the converter wants a copy in each
        tensors.setdefault(
            f"{head}.{layers}.weight", lambda: _filled_out(target().lm_head(), stored.token_ids)
        )
    config = {"medusa_num_heads": depth, "medusa_num_layers": layers}
    return Heads(stored.files, "medusa_lm_head.safetensors", config, tensors)


def _filled_out(output_layer: Array, drafted: Array) -> Array:
    """The heads never learnt to avoid the other tokens. With the mean row, those get a middling logit."""
    filled = np.empty_like(output_layer)
    filled[:] = output_layer[drafted].mean(axis=0, dtype=np.float32)
    filled[drafted] = output_layer[drafted]
    return filled


def _lost_key(stored: StoredHeads) -> str | None:
    """The converter gives EAGLE's layer no biases, and the target's rope and window."""
    own, theirs, config = stored.spec, stored.target_spec, stored.config
    rope, their_rope = map(rope_settings, (config, stored.target.read_json("config.json")))
    states_theta = "rope_theta" in config or "rope_theta" in (config.get("rope_parameters") or {})
    differs = {
        "attention_bias": own.output_bias,
        "qkv_bias": own.qkv_bias,
        "mlp_bias": own.mlp_bias,
        "rope_theta": states_theta and rope["rope_theta"] != their_rope["rope_theta"],
        "rope_scaling": rope["rope_type"] != "default" and own.rope_frequencies != theirs.rope_frequencies,
        "sliding_window": own.max_positions < theirs.max_positions,
    }
    return next((key for key, is_different in differs.items() if is_different), None)


def _eagle(stored: StoredHeads, target: Callable[[], Weights]) -> Heads:
    tensors = dict(stored.tensors)
    own_output = tensors.pop(OUTPUT_LAYER, None)
    lost = _lost_key(stored)
    if own_output and not np.array_equal(own_output(), target().lm_head()):
        lost = OUTPUT_LAYER
    if lost:
        raise ConfigError(
            f"the heads {stored.name!r} have their own {lost}, which only the native runtime can use"
        )
    tensors.setdefault(EMBEDDING, lambda: target().embedding())
    # Llama 3's head has no bias, but the engine's layer always has one.
    tensors.setdefault("fc.bias", lambda: np.zeros(stored.spec.hidden_size, tensors["fc.weight"]().dtype))
    return Heads(stored.files, "model.safetensors", stored.config, tensors)
