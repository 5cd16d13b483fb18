"""A checkpoint's tensors as numpy arrays, read one at a time and checked against the spec."""

from collections.abc import Callable, Sequence
from functools import partial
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
    """With `dtype` "auto", each tensor comes as it is stored."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, dtype: str = "auto") -> None:
        self.spec = spec
        self._name = checkpoint.name
        self._dtype = dtype
        self._readers = open_tensors(checkpoint.name, checkpoint.weight_files())

    def embedding(self) -> Array:
        return self._read("model.embed_tokens.weight", self.spec.vocab_size, self.spec.hidden_size)

    def final_norm(self) -> Array:
        return self._read("model.norm.weight", self.spec.hidden_size)

    def lm_head(self) -> Array:
        if self.spec.tied_embeddings:
            return self.embedding()
        return self._read("lm_head.weight", self.spec.vocab_size, self.spec.hidden_size)

    def layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"model.layers.{index}"
        hidden, wide = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            attention_bias = spec.output_bias if name == "self_attn.o" else spec.qkv_bias
            has_bias = spec.mlp_bias if name.startswith("mlp") else attention_bias
            bias = self._read(f"{prefix}.{name}_proj.bias", outputs) if has_bias else None
            return Linear(self._read(f"{prefix}.{name}_proj.weight", outputs, inputs), bias)

        return Layer(
            attention_norm=self._read(f"{prefix}.input_layernorm.weight", hidden),
            query=linear("self_attn.q", queries, hidden),
            key=linear("self_attn.k", keys, hidden),
            value=linear("self_attn.v", keys, hidden),
            output=linear("self_attn.o", hidden, queries),
            mlp_norm=self._read(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate=linear("mlp.gate", wide, hidden),
            up=linear("mlp.up", wide, hidden),
            down=linear("mlp.down", hidden, wide),
            head_norms=tuple(
                self._read(f"{prefix}.self_attn.{name}_norm.weight", spec.head_dim)
                for name in ("qk" if spec.qk_norm else "")
            ),
        )

    def _read(self, name: str, *shape: int) -> Array:
        if name not in self._readers:
            raise ConfigError(f"model {self._name!r} lacks the tensor {name}")
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise ConfigError(
                f"model {self._name!r}: {name} is {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ConfigError(f"model {self._name!r}: {name} is {tensor.dtype}, not a 16-bit or 32-bit float")
        return tensor if self._dtype == "auto" else tensor.astype(self._dtype, copy=False)


def open_tensors(model: str, paths: Sequence[Path]) -> dict[str, Callable[[], Array]]:
    """For each tensor in the files, a function that reads it."""
    readers: dict[str, Callable[[], Array]] = {}
    for path in paths:
        try:
            readers |= (_open_safetensors if path.suffix == ".safetensors" else _open_pickle)(path)
        except Exception as error:  # each format's library has errors of its own
            raise ConfigError(f"model {model!r}: cannot read {path.name}: {one_line(error):.200}") from None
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
