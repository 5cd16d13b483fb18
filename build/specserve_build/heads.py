"""Published Medusa and EAGLE heads: checked against the target, and laid out for NVIDIA's converters."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from specserve.core.arrays import Array
from specserve.core.config import DrafterConfig
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.spec import ModelSpec, read_spec
from specserve.models.weights import Weights, open_tensors

Readers = Mapping[str, Callable[[], Array]]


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
    return (_medusa if entry.method == "medusa" else _eagle)(entry, target, spec)


def _medusa(entry: DrafterConfig, target: Checkpoint, spec: ModelSpec) -> Heads:
    source = Checkpoint.open(entry.model) if entry.model else target
    files = (
        source.weight_files(["medusa_lm_head.safetensors", "medusa_lm_head.pt"])
        if entry.model
        else source.weight_files()
    )
    stored = {
        name.removeprefix("medusa_heads.").removeprefix("medusa_head."): read
        for name, read in open_tensors(source.name, files).items()
    }
    # Counted from the names: the published config.json says 2 heads where there are 5.
    heads = next(head for head in count() if f"{head}.0.linear.weight" not in stored)
    layers = next(layer for layer in count() if f"0.{layer}.linear.weight" not in stored)
    if heads < entry.tree_depth:
        raise ConfigError(
            f"{source.name!r} holds {heads} Medusa heads, too few for a tree of depth {entry.tree_depth} "
            "(num_speculative_tokens)"
        )
    if layers != entry.medusa_num_layers:
        raise ConfigError(
            f"the Medusa heads of {source.name!r} have {layers} layers; set medusa_num_layers to that"
        )
    hidden = spec.hidden_size
    shapes: dict[str, tuple[int, ...]] = {}
    for head in range(entry.tree_depth):
        for layer in range(layers):
            shapes |= {
                f"{head}.{layer}.linear.weight": (hidden, hidden),
                f"{head}.{layer}.linear.bias": (hidden,),
            }
        shapes[f"{head}.{layers}.weight"] = (spec.vocab_size, hidden)
        # The oldest heads share the target's output layer, and the converter wants a copy in each.
        stored.setdefault(f"{head}.{layers}.weight", lambda: Weights(target, spec).lm_head())
    config = {"medusa_num_heads": entry.tree_depth, "medusa_num_layers": layers}
    return Heads(files, "medusa_lm_head.safetensors", config, _checked(stored, shapes, source, target))


def _eagle(entry: DrafterConfig, target: Checkpoint, spec: ModelSpec) -> Heads:
    assert entry.model is not None
    source = Checkpoint.open(entry.model)
    config = source.read_json("config.json")
    if "draft_vocab_size" in config:
        raise ConfigError(f"{source.name!r} is an EAGLE-3 head, which TensorRT-LLM's engines cannot run")
    own, files, hidden = read_spec(source), source.weight_files(), spec.hidden_size
    if (own.hidden_size, own.num_layers) != (hidden, 1):
        raise ConfigError(
            f"{source.name!r} is no EAGLE head for {target.name!r}: it has {own.num_layers} layers of width "
            f"{own.hidden_size}, not one of width {hidden}"
        )
    queries, keys, wide = own.num_heads * own.head_dim, own.num_kv_heads * own.head_dim, own.intermediate_size
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {
        "embed_tokens.weight": (spec.vocab_size, hidden),
        "fc.weight": (hidden, 2 * hidden),
        "fc.bias": (hidden,),
    }
    shapes |= {f"layers.0.{name}.weight": shape for name, shape in layer.items()}
    stored = open_tensors(source.name, files)
    stored.setdefault("embed_tokens.weight", lambda: Weights(target, spec).embedding())
    if not config.get("bias", True):  # as for Llama 3, but the engine's layer always has one
        stored.setdefault("fc.bias", lambda: np.zeros(hidden, stored["fc.weight"]().dtype))
    return Heads(files, "model.safetensors", config, _checked(stored, shapes, source, target))


def _checked(
    stored: Readers, shapes: Mapping[str, tuple[int, ...]], source: Checkpoint, target: Checkpoint
) -> Readers:
    for name, shape in shapes.items():
        if name not in stored:
            raise ConfigError(f"the heads {source.name!r} lack the tensor {name}")
        if (found := stored[name]().shape) != shape:
            raise ConfigError(
                f"the heads {source.name!r} do not fit {target.name!r}: {name} is {found}, not {shape}"
            )
    return {name: stored[name] for name in shapes}
