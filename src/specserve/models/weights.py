"""A checkpoint's tensors as numpy arrays, read one at a time and checked against the spec."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import safe_open

from specserve.core.arrays import Array
from specserve.core.errors import ConfigError, one_line
from specserve.models.checkpoint import Checkpoint
from specserve.models.spec import ModelSpec

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # importing ml_dtypes also teaches numpy the name
FLOAT_TYPES = (BFLOAT16, np.float16, np.float32)
INPUT_LAYER, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"
MEDUSA_PREFIXES = ("medusa_head.", "medusa_heads.")  # of heads that share a file with their model
# Tables that older libraries stored, and that follow from config.json.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

Shapes = dict[str, tuple[int, ...]]


class Linear(NamedTuple):
    weight: Array  # [outputs, inputs]
    bias: Array | None


class Layer(NamedTuple):
    attention_norm: Array | None
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Array
    gate: Linear
    up: Linear
    down: Linear
    head_norms: tuple[Array, ...] = ()  # [head_dim] for the queries and for the keys, before RoPE


class Weights:
    """Every stored tensor has a use. With `dtype` "auto", each comes as it is stored."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, dtype: str = "auto") -> None:
        self.spec = spec
        self._name = checkpoint.name
        self._dtype = dtype
        self._readers = open_tensors(checkpoint.name, checkpoint.weight_files())
        self._shapes = _model_shapes(spec)
        own = [name for name in self._readers if not name.startswith(MEDUSA_PREFIXES)]
        for name in self._shapes:
            if self._stored_as(name) not in self._readers:
                raise ConfigError(f"model {self._name!r} lacks the tensor {name}")
        refuse_unused(self._name, own, self._shapes)

    @cached_property
    def is_tied(self) -> bool:
        """As in transformers, an output layer that is stored and differs overrules tie_word_embeddings."""
        if not self.spec.tied_embeddings:
            return False
        stores_both = INPUT_LAYER in self._readers and OUTPUT_LAYER in self._readers
        return not stores_both or np.array_equal(self.embedding(), self.lm_head())

    def embedding(self) -> Array:
        return self._read(self._stored_as(INPUT_LAYER))

    def final_norm(self) -> Array:
        return self._read("model.norm.weight")

    def lm_head(self) -> Array:
        return self._read(self._stored_as(OUTPUT_LAYER))

    def layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}"

        def linear(name: str) -> Linear:
            weight, bias = f"{prefix}.{name}_proj.weight", f"{prefix}.{name}_proj.bias"
            return Linear(self._read(weight), self._read(bias) if bias in self._shapes else None)

        return Layer(
            attention_norm=self._read(f"{prefix}.input_layernorm.weight"),
            query=linear("self_attn.q"),
            key=linear("self_attn.k"),
            value=linear("self_attn.v"),
            output=linear("self_attn.o"),
            mlp_norm=self._read(f"{prefix}.post_attention_layernorm.weight"),
            gate=linear("mlp.gate"),
            up=linear("mlp.up"),
            down=linear("mlp.down"),
            head_norms=tuple(
                self._read(f"{prefix}.self_attn.{name}_norm.weight")
                for name in ("qk" if self.spec.qk_norm else "")
            ),
        )

    def _stored_as(self, name: str) -> str:
        """Of a tied pair, either stands in for the other."""
        if self.spec.tied_embeddings and name not in self._readers:
            return {INPUT_LAYER: OUTPUT_LAYER, OUTPUT_LAYER: INPUT_LAYER}.get(name, name)
        return name

    def _read(self, name: str) -> Array:
        tensor, shape = self._readers[name](), self._shapes[name]
        if tensor.shape != shape:
            raise ConfigError(
                f"model {self._name!r}: {name} is {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ConfigError(f"model {self._name!r}: {name} is {tensor.dtype}, not a 16-bit or 32-bit float")
        return tensor if self._dtype == "auto" else tensor.astype(self._dtype, copy=False)


def layer_shapes(spec: ModelSpec, prefix: str, width: int) -> Shapes:
    """All but the norm before attention, which reads `width` features."""
    hidden, wide = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    projections = {
        "self_attn.q": (queries, width, spec.qkv_bias),
        "self_attn.k": (keys, width, spec.qkv_bias),
        "self_attn.v": (keys, width, spec.qkv_bias),
        "self_attn.o": (hidden, queries, spec.output_bias),
        "mlp.gate": (wide, hidden, spec.mlp_bias),
        "mlp.up": (wide, hidden, spec.mlp_bias),
        "mlp.down": (hidden, wide, spec.mlp_bias),
    }
    shapes: Shapes = {f"{prefix}.post_attention_layernorm.weight": (hidden,)}
    for name, (outputs, inputs, has_bias) in projections.items():
        shapes[f"{prefix}.{name}_proj.weight"] = (outputs, inputs)
        if has_bias:
            shapes[f"{prefix}.{name}_proj.bias"] = (outputs,)
    if spec.qk_norm:
        shapes |= {f"{prefix}.self_attn.{name}_norm.weight": (spec.head_dim,) for name in "qk"}
    return shapes


def _model_shapes(spec: ModelSpec) -> Shapes:
    shapes: Shapes = dict.fromkeys((INPUT_LAYER, OUTPUT_LAYER), (spec.vocab_size, spec.hidden_size))
    for index in range(spec.num_layers):
        shapes[f"model.layers.{index}.input_layernorm.weight"] = (spec.hidden_size,)
        shapes |= layer_shapes(spec, f"model.layers.{index}", spec.hidden_size)
    return shapes | {"model.norm.weight": (spec.hidden_size,)}


def refuse_unused(model: str, stored: Iterable[str], used: Collection[str]) -> None:
    if unused := sorted(name for name in stored if name not in used and not name.endswith(_DERIVED)):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ConfigError(
            f"model {model!r} holds the tensor {unused[0]}{more}, for which the layers that its config.json "
            "describes have no use"
        )


def open_tensors(model: str, paths: Sequence[Path]) -> dict[str, Callable[[], Array]]:
    """For each tensor in the files, a function that reads it."""
    readers: dict[str, Callable[[], Array]] = {}
    for path in paths:
        try:
            found = (_open_safetensors if path.suffix == ".safetensors" else _open_pickle)(path)
        except Exception as error:  # each format's library has errors of its own
            raise ConfigError(f"model {model!r}: cannot read {path.name}: {one_line(error):.200}") from None
        for name in sorted(found.keys() & readers.keys()):
            if not np.array_equal(found[name](), readers[name]()):
                raise ConfigError(f"model {model!r}: {path.name} holds a second, different {name}")
        readers |= found
    return readers


def _open_safetensors(path: Path) -> dict[str, Callable[[], Array]]:
    def read(name: str) -> Array:
        # Opened anew each time: a mapping left open would keep the whole file resident beside its copy.
        with safe_open(path, framework="np") as file:
            return np.asarray(file.get_tensor(name))

    with safe_open(path, framework="np") as file:
        return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def _open_pickle(path: Path) -> dict[str, Callable[[], Array]]:
    import zipfile

    import torch

    def read(tensor: torch.Tensor) -> Array:
        if tensor.dtype == torch.bfloat16:
            return np.array(tensor.detach().view(torch.int16).numpy().view(BFLOAT16))
        return np.array(tensor.detach().numpy())

    # weights_only: a pickle may otherwise run any code. Only the zip format can be mapped.
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: partial(read, tensor) for name, tensor in tensors.items()}
