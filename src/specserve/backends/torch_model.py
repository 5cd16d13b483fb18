"""The forward pass in plain PyTorch: what runs on CUDA, and the oracle for the CPU kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import BLOCK_SIZE, LoadOptions, Segment
from specserve.backends.rows import Rows, flatten
from specserve.core.arrays import Array, Floats
from specserve.models.weights import Linear, Weights


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: _Linear
    output: _Linear
    mlp_norm: Tensor
    gate_up: _Linear
    down: _Linear


class _View(NamedTuple):
    """What one segment's rows attend to. The same in every layer."""

    rows: slice
    slots: Tensor  # [keys], as indices into the flat cache
    mask: Tensor  # [rows, keys]


class TorchModel:
    def __init__(self, weights: Weights, options: LoadOptions) -> None:
        self._spec = spec = weights.spec
        self._device = torch.device(options.device)
        self._dtype = getattr(torch, options.weight_dtype)
        torch.set_num_threads(options.num_threads)

        self._layers = []
        for layer in map(weights.layer, range(spec.num_layers)):
            self._layers.append(
                _Layer(
                    attention_norm=self._load(layer.attention_norm),
                    qkv=self._stack(layer.query, layer.key, layer.value),
                    output=self._stack(layer.output),
                    mlp_norm=self._load(layer.mlp_norm),
                    gate_up=self._stack(layer.gate, layer.up),
                    down=self._stack(layer.down),
                )
            )
        self._embedding = self._load(weights.embedding())
        self._final_norm = self._load(weights.final_norm())
        lm_head = self._embedding if spec.tied_embeddings else self._load(weights.lm_head())
        self._lm_head = lm_head[: options.vocab_size]
        self._cos, self._sin = map(self._load, spec.rope_tables(options.max_positions))
        self._cache = torch.empty(
            (spec.num_layers, 2, options.num_blocks * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim),
            dtype=getattr(torch, options.cache_dtype),
            device=self._device,
        )

    @torch.no_grad()
    def forward(self, segments: Sequence[Segment]) -> Floats:
        spec, rows = self._spec, flatten(segments)
        views = [self._view(rows, index) for index in range(len(segments))]
        written = self._put(
            rows.blocks[rows.segment, rows.slot // BLOCK_SIZE] * BLOCK_SIZE + rows.slot % BLOCK_SIZE
        )
        position = self._put(rows.position)
        cos, sin = self._cos[position, None], self._sin[position, None]  # [rows, 1, head_dim / 2]

        hidden = self._embedding[self._put(rows.tokens)]
        for layer, (keys, values) in zip(self._layers, self._cache, strict=True):
            heads = layer.qkv(self._norm(hidden, layer.attention_norm)).view(len(hidden), -1, spec.head_dim)
            query, key, value = torch.split(
                heads, [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
            )
            query = _rotate(query, cos, sin)
            keys[written], values[written] = _rotate(key, cos, sin).to(keys.dtype), value.to(values.dtype)
            attended = [
                _attend(query[view.rows], keys[view.slots], values[view.slots], view.mask) for view in views
            ]
            hidden = hidden + layer.output(torch.cat(attended))
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, dim=-1)
            hidden = hidden + layer.down(functional.silu(gate) * up)
        logits = functional.linear(
            self._norm(hidden[self._put(rows.wanted)], self._final_norm), self._lm_head
        )
        return logits.float().cpu().numpy()

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        targets = self._flat(np.array(blocks), start + np.arange(len(sources)))
        self._cache[:, :, targets] = self._cache[:, :, self._flat(np.array(blocks), np.array(sources))]

    def release_cache(self) -> None:
        """Keeps it: on a GPU, memory that is given back may not be there for the next request."""

    def _view(self, rows: Rows, segment: int) -> _View:
        (own,) = np.nonzero(rows.segment == segment)
        slots = np.arange(rows.slot[own[-1]] + 1)
        mask = slots < rows.trunk[own, None]
        row, node = np.nonzero(rows.ancestors[own])
        mask[row, rows.trunk[own][row] + node] = True
        return _View(slice(own[0], own[-1] + 1), self._flat(rows.blocks[segment], slots), self._put(mask))

    def _flat(self, blocks: Array, slots: Array) -> Tensor:
        return self._put(blocks[slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(hidden.float(), weight.shape, eps=self._spec.norm_eps).to(
            hidden.dtype
        )

    def _put(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _load(self, array: Array) -> Tensor:
        return self._put(array.astype(np.float32)).to(self._dtype)  # torch cannot take numpy's bfloat16

    def _stack(self, *parts: Linear) -> _Linear:
        biases = [self._load(part.bias) for part in parts if part.bias is not None]
        return _Linear(
            torch.cat([self._load(part.weight) for part in parts]), torch.cat(biases) if biases else None
        )


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, head_dim] over [keys, kv_heads, head_dim], to [rows, heads * head_dim]."""
    query, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in (query, keys, values))
    attended = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
