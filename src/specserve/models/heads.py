"""Medusa, EAGLE and EAGLE-3 heads, in their authors' layouts or as `specserve train` stores them.

Stored heads have the published names, but leave out what would be a copy of the target's: the embedding and
the output layers. Any head may draft from a trimmed vocabulary, whose row i is the target's `i + d2t[i]`.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from specserve.core.arrays import Array, Ints
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.eagle_config import eagle_spec, feature_taps
from specserve.models.spec import UNSUPPORTED_KEYS, ModelSpec, refuse_keys
from specserve.models.weights import (
    FLOAT_TYPES,
    MEDUSA_PREFIXES,
    OUTPUT_LAYER,
    Layer,
    Linear,
    Shapes,
    Weights,
    layer_shapes,
    open_tensors,
    refuse_unused,
)

FORMAT_VERSION = 1
EMBEDDING = "embed_tokens.weight"
_MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors", "pytorch_model.bin")
_PROJECTIONS = ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down")

Readers = Mapping[str, Callable[[], Array]]


@dataclass(frozen=True)
class Heads:
    """Checked against their target: every tensor is there, and has its shape."""

    method: str
    source: Checkpoint
    files: list[Path]
    config: dict[str, Any]
    tensors: Readers  # by their published names; an embedding or output layer may be absent
    shapes: Shapes  # of `tensors`
    token_ids: Ints  # the target's id for each row of an output layer
    target: Checkpoint
    target_spec: ModelSpec
    taps: tuple[int, ...]  # see `feature_taps`
    spec: ModelSpec  # of EAGLE's layer; for Medusa, the target's with no layers
    num_heads: int = 1  # Medusa's heads, and the residual blocks in each
    num_blocks: int = 0

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def output_names(self) -> list[str]:
        """Those of its own output layers. Without any, it uses rows of the target's."""
        return [name for name in _output_names(self.num_heads, self.num_blocks) if name in self.tensors]

    @property
    def inner_parameters(self) -> int:
        """All but the embedding and the output layers."""
        outer = {EMBEDDING, *self.output_names}
        return sum(prod(shape) for name, shape in self.shapes.items() if name not in outer)

    def check_depth(self, depth: int) -> None:
        if self.method == "medusa" and depth > self.num_heads:
            raise ConfigError(
                f"{self.name!r} holds {self.num_heads} Medusa heads, too few for a tree of depth {depth} "
                "(num_speculative_tokens)"
            )

    def check_blocks(self, count: int) -> None:
        if count != self.num_blocks:
            raise ConfigError(
                f"the Medusa heads of {self.name!r} have {self.num_blocks} layers; "
                "set medusa_num_layers to that"
            )

    def vocabulary(self, size: int) -> Ints:
        """The ids that it drafts, where the target uses `size` ids."""
        return self.token_ids[self.token_ids < size]

    def is_trimmed(self, size: int) -> bool:
        return not np.array_equal(self.vocabulary(size), np.arange(size))

    def shares_output(self, size: int) -> bool:
        """Whether its output layer is the target's, whole."""
        return not self.output_names and not self.is_trimmed(size)

    def output_layers(self, size: int) -> list[Array]:
        """[len(vocabulary(size)), hidden] for each head, or one for all."""
        own = [self.tensors[name]()[self.token_ids < size] for name in self.output_names]
        return own or [Weights(self.target, self.target_spec).lm_head()[self.vocabulary(size)]]

    def linear(self, name: str) -> Linear:
        bias = self.tensors.get(f"{name}.bias")
        return Linear(self.tensors[f"{name}.weight"](), bias() if bias else None)

    def optional(self, name: str) -> Array | None:
        return self.tensors[name]() if name in self.tensors else None

    def layer(self, index: int) -> Layer:
        """The only one. EAGLE's has no norm before attention, and EAGLE-3's is for the feature alone."""
        prefix = _layer_prefix(self.method)
        query, key, value, output, gate, up, down = (self.linear(f"{prefix}.{n}_proj") for n in _PROJECTIONS)
        first = self.optional(f"{prefix}.hidden_norm.weight")
        second = self.tensors[f"{prefix}.post_attention_layernorm.weight"]()
        return Layer(first, query, key, value, output, second, gate, up, down)

    def embedding_norm(self) -> Array | None:
        """With one, attention reads the normed embedding beside the feature. Without, `fc` joins the two."""
        return self.optional("midlayer.input_layernorm.weight")

    def final_norm(self) -> Array | None:
        return self.optional("norm.weight")


def fingerprint(target: Checkpoint, final_norm: Array) -> str:
    """Tells targets of the same shape apart, by a small tensor that any fine-tuning of all weights moves.

    LoRA does not, so `specserve train --joint` leaves a digest in the model's configuration.
    """
    mark = target.read_json("config.json").get("specserve")
    tuning = str(mark.get("tuning", "")) if isinstance(mark, dict) else ""
    return hashlib.sha256(final_norm.astype("<f4").tobytes() + tuning.encode()).hexdigest()[:16]


def open_heads(method: str, model: str | None, target: Checkpoint, spec: ModelSpec) -> Heads:
    """With no `model`, the target's checkpoint holds them."""
    source = Checkpoint.open(model) if model else target
    config = source.read_json("config.json")
    if model:
        _check_origin(method, source.name, config, target, spec)
    if method == "medusa":
        refuse_keys(source.name, config, UNSUPPORTED_KEYS)
        own, files = replace(spec, num_layers=0), source.weight_files(_MEDUSA_FILES)
    else:
        own, files = eagle_spec(method, source, target, spec), source.weight_files()
    stored = open_tensors(source.name, files)
    if method == "medusa" and any(name.startswith(MEDUSA_PREFIXES) for name in stored):
        stored = {
            name.partition(".")[2] if name.startswith(MEDUSA_PREFIXES) else name: read
            for name, read in stored.items()
            if not name.startswith(("model.", OUTPUT_LAYER))  # the backbone, which is for `Weights` to check
        }
    ids = _token_ids(source.name, config, stored, spec)
    taps = feature_taps(method, spec.num_layers, source)
    heads = Heads(method, source, files, config, stored, {}, ids, target, spec, taps, own)
    if method == "medusa":
        # Counted from the names: the published config.json says 2 heads where there are 5.
        numbers = [int(name.partition(".")[0]) for name in stored if name.partition(".")[0].isdecimal()]
        if not numbers:
            raise ConfigError(f"{source.name!r} holds 0 Medusa heads; name a `model` that has some")
        blocks = next(block for block in count(1) if f"0.{block}.linear.weight" not in stored)
        heads = replace(heads, num_heads=max(numbers) + 1, num_blocks=blocks)
    return _checked(heads, _medusa_shapes(heads) if method == "medusa" else _eagle_shapes(heads))


def _check_origin(
    method: str, name: str, config: dict[str, Any], target: Checkpoint, spec: ModelSpec
) -> None:
    origin = config.get("specserve")
    if origin is None:
        return
    version = origin.get("format_version") if isinstance(origin, dict) else None
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"the heads {name!r} have format_version {version}, and this specserve reads {FORMAT_VERSION}"
        )
    if origin.get("method") != method:
        raise ConfigError(f"the heads {name!r} are for method {origin.get('method')}, not {method}")
    if origin.get("target_fingerprint") != fingerprint(target, Weights(target, spec).final_norm()):
        raise ConfigError(
            f"the heads {name!r} were trained for {origin.get('target')!r}, and {target.name!r} has other "
            f"weights; `specserve train {method}` makes heads for it"
        )


def _token_ids(name: str, config: dict[str, Any], stored: Readers, spec: ModelSpec) -> Ints:
    size = config.get("draft_vocab_size")
    # With the whole vocabulary, the authors leave it as zeros.
    if "d2t" not in stored or (size == spec.vocab_size and not stored["d2t"]().any()):
        if size not in (None, spec.vocab_size):
            raise ConfigError(f"the heads {name!r} lack the tensor d2t")
        return np.arange(spec.vocab_size)
    offsets = stored["d2t"]()
    if offsets.ndim == 1 and offsets.dtype.kind == "i" and len(offsets):
        ids: Ints = np.arange(len(offsets)) + offsets
        if ids.min() >= 0 and ids.max() < spec.vocab_size and len(np.unique(ids)) == len(ids):
            return ids
    raise ConfigError(
        f"the heads {name!r}: d2t should hold offsets to distinct ids among the target's {spec.vocab_size}"
    )


def _output_names(num_heads: int, num_blocks: int) -> list[str]:
    return [f"{head}.{num_blocks}.weight" for head in range(num_heads)] if num_blocks else [OUTPUT_LAYER]


def _layer_prefix(method: str) -> str:
    return "midlayer" if method == "eagle3" else "layers.0"


def _medusa_shapes(heads: Heads) -> Shapes:
    hidden = heads.spec.hidden_size
    shapes: Shapes = {}
    for head in range(heads.num_heads):
        for block in range(heads.num_blocks):
            shapes[f"{head}.{block}.linear.weight"] = (hidden, hidden)
            shapes[f"{head}.{block}.linear.bias"] = (hidden,)
    if heads.output_names:  # the oldest published heads have none
        names = _output_names(heads.num_heads, heads.num_blocks)
        shapes |= dict.fromkeys(names, (len(heads.token_ids), hidden))
    return shapes


def _eagle_shapes(heads: Heads) -> Shapes:
    spec, prefix, is_third = heads.spec, _layer_prefix(heads.method), heads.method == "eagle3"
    hidden = spec.hidden_size
    shapes, vectors = layer_shapes(spec, prefix, 2 * hidden if is_third else hidden), []
    is_narrower = hidden != heads.target_spec.hidden_size
    if is_third:
        shapes["fc.weight"] = (hidden, len(heads.taps) * heads.target_spec.hidden_size)
        vectors += [f"{prefix}.hidden_norm.weight", f"{prefix}.input_layernorm.weight", "norm.weight"]
    else:
        shapes["fc.weight"] = (hidden, 2 * hidden)
        vectors += ["fc.bias"] if heads.config.get("bias", True) else []
    if heads.output_names or is_narrower or (is_third and "specserve" not in heads.config):
        shapes[OUTPUT_LAYER] = (len(heads.token_ids), hidden)
    if EMBEDDING in heads.tensors or is_narrower:
        shapes[EMBEDDING] = (spec.vocab_size, hidden)
    return shapes | dict.fromkeys(vectors, (hidden,))


def _checked(heads: Heads, shapes: Shapes) -> Heads:
    for name, shape in shapes.items():
        if name not in heads.tensors:
            raise ConfigError(f"the heads {heads.name!r} lack the tensor {name}{_asked_for_by(name, heads)}")
        tensor = heads.tensors[name]()
        if tensor.shape != shape:
            raise ConfigError(
                f"the heads {heads.name!r} do not fit {heads.target.name!r}: "
                f"{name} is {tensor.shape}, not {shape}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ConfigError(f"the heads {heads.name!r}: {name} is {tensor.dtype}, not a 16 or 32-bit float")
    refuse_unused(heads.name, heads.tensors, {*shapes, "d2t", "t2d"})  # t2d only marks what d2t lists
    return replace(heads, tensors={name: heads.tensors[name] for name in shapes}, shapes=shapes)


def _asked_for_by(tensor: str, heads: Heads) -> str:
    keys = ["mlp_bias"] if ".mlp." in tensor else ["attention_bias", "qkv_bias"]
    key = next((key for key in keys if heads.config.get(key)), None)
    return f", which {key} asks for" if key and tensor.endswith("_proj.bias") else ""
