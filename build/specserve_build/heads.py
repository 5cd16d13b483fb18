"""Medusa and EAGLE heads, laid out for NVIDIA's converters."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from specserve.core.arrays import Array
from specserve.core.errors import ConfigError
from specserve.core.methods import DrafterConfig, MedusaConfig
from specserve.models import decoder
from specserve.models.decoder import LM_HEAD
from specserve.models.drafts.eagle import open_eagle
from specserve.models.drafts.head import EMBEDDING, DraftHead
from specserve.models.drafts.medusa import open_medusa
from specserve.models.network import Network
from specserve.models.rope import rope_settings


@dataclass(frozen=True)
class StagedHead:
    files: list[Path]  # It was read from these.
    file_name: str
    config: dict[str, Any]
    tensors: Mapping[str, Callable[[], Array]]

    def write(self, folder: Path) -> None:
        """Writes safetensors, so that no converter unpickles a stranger's file."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        arrays = {name: np.ascontiguousarray(read()) for name, read in self.tensors.items()}
        save_file(arrays, folder / self.file_name, metadata={"format": "pt"})


def read_head(entry: DrafterConfig, target: Network) -> StagedHead:
    if isinstance(entry, MedusaConfig):
        head = open_medusa(entry.model, target, entry.tree_depth, entry.medusa_num_layers, entry.revision)
    else:
        head = open_eagle(entry.method, str(entry.model), target, entry.revision)
    if head.is_trimmed(target.spec.vocab_size) and head.stored.keys() & head.output_names:
        raise ConfigError(
            f"the heads {head.name!r} have output layers for a part of the vocabulary, "
            "which only the native runtime can use"
        )
    return _medusa(head, entry) if isinstance(entry, MedusaConfig) else _eagle(head)


def _medusa(head: DraftHead, entry: MedusaConfig) -> StagedHead:
    def shared() -> Array:
        return _filled_out(head.target.weights()[LM_HEAD].dequantize(), head.token_ids)

    depth, layers = entry.tree_depth, entry.medusa_num_layers
    # Heads may share the target's output layer, but the converter wants a copy in each.
    tensors: dict[str, Callable[[], Array]] = {f"{number}.{layers}.weight": shared for number in range(depth)}
    tensors |= {name: each.read for name, each in head.stored.items() if int(name.partition(".")[0]) < depth}
    config = {"medusa_num_heads": depth, "medusa_num_layers": layers}
    return StagedHead(head.files, "medusa_lm_head.safetensors", config, tensors)


def _filled_out(output_layer: Array, drafted: Array) -> Array:
    """The heads never learnt to avoid the other tokens. With the mean row, those get a middling logit."""
    filled = np.empty_like(output_layer)
    filled[:] = output_layer[drafted].mean(axis=0, dtype=np.float32)
    filled[drafted] = output_layer[drafted]
    return filled


def _lost_key(head: DraftHead, config: dict[str, Any]) -> str | None:
    """The converter gives EAGLE's layer no biases, and the target's rope, window and output layer."""
    (layer,), target, output = head.spec.layers, head.target, head.stored.get(LM_HEAD)
    rope, their_rope = map(rope_settings, (config, target.checkpoint.read_json("config.json")))
    states_theta = "rope_theta" in config or "rope_theta" in (config.get("rope_parameters") or {})
    differs = {
        LM_HEAD: output and not np.array_equal(output.read(), target.weights()[LM_HEAD].read()),
        "attention_bias": layer.attention.output_bias,
        "qkv_bias": layer.attention.qkv_bias,
        "mlp_bias": layer.mlp.bias,
        "rope_theta": states_theta and rope["rope_theta"] != their_rope["rope_theta"],
        "rope_scaling": rope["rope_type"] != "default"
        and layer.attention.rope != target.spec.layers[0].attention.rope,
        "sliding_window": head.spec.within_windows().max_positions < target.spec.max_positions,
    }
    return next((key for key, is_different in differs.items() if is_different), None)


def _eagle(head: DraftHead) -> StagedHead:
    config = head.source.read_json("config.json")
    if lost := _lost_key(head, config):
        raise ConfigError(
            f"the heads {head.name!r} have their own {lost}, which only the native runtime can use"
        )
    tensors = {name: weight.read for name, weight in head.stored.items() if name != LM_HEAD}
    tensors.setdefault(EMBEDDING, lambda: head.target.weights()[decoder.EMBEDDING].read())
    # Llama 3's head has no bias, but the engine's layer always has one.
    tensors.setdefault("fc.bias", lambda: np.zeros(head.spec.hidden_size, head.stored["fc.weight"].format))
    return StagedHead(head.files, "model.safetensors", config, tensors)
