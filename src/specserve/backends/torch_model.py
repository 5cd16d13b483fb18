"""The forward pass in plain PyTorch: what runs on CUDA, and the oracle for the CPU kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import BLOCK_SIZE, LoadOptions, Segment, blocks_for
from specserve.backends.rows import Rows, flatten
from specserve.core.arrays import Array, Floats
from specserve.core.errors import ConfigError, one_line
from specserve.models.weights import Linear, Weights

_GRAPHED_NODES = 128  # a pass with a larger tree is launched kernel by kernel

# From queries [rows, heads, head_dim] and one layer's cache to [rows, heads * head_dim].
_Attend = Callable[[Tensor, Tensor], Tensor]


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
        cos, sin = spec.rope_tables(options.max_positions)
        self._rope = self._load(np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])])[:, :, None])
        self._cache = torch.empty(
            # One slot more, for the rows that pad a graph.
            (spec.num_layers, options.num_blocks * BLOCK_SIZE + 1, 2, spec.num_kv_heads, spec.head_dim),
            dtype=getattr(torch, options.cache_dtype),
            device=self._device,
        )
        self._run: Callable[[Rows, Array], Tensor] = self._run_plainly
        if self._device.type == "cuda" and not options.enforce_eager:
            try:
                with self._on_device():
                    self._run = self._capture(blocks_for(options.max_positions))
            except Exception as error:  # the kernel compiler has errors of its own, and needs a C compiler
                raise ConfigError(
                    f"the CUDA kernels could not be prepared: {one_line(error):.300}; "
                    "`enforce_eager: true` does without them, more slowly"
                ) from error

    def forward(self, segments: Sequence[Segment]) -> Floats:
        rows = flatten(segments)
        written = rows.blocks[rows.segment, rows.slot // BLOCK_SIZE] * BLOCK_SIZE + rows.slot % BLOCK_SIZE
        with self._on_device():
            wanted = self._put(rows.wanted)  # now, since a copy waits for the work before it
            hidden = self._run(rows, np.column_stack([rows.tokens, rows.position, written]))
            return functional.linear(hidden[wanted], self._lm_head).float().cpu().numpy()

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        targets = self._flat(np.array(blocks), start + np.arange(len(sources)))
        self._cache[:, targets] = self._cache[:, self._flat(np.array(blocks), np.array(sources))]

    def release_cache(self) -> None:
        """Keeps it: on a GPU, memory that is given back may not be there for the next request."""

    def _run_layers(self, inputs: Tensor, attend: _Attend) -> Tensor:
        """From each row's token, position and place in the cache, [rows, 3], to its last hidden state."""
        spec = self._spec
        tokens, position, written = inputs.unbind(1)
        cos, sin = self._rope[:, position]  # [rows, 1, head_dim]
        hidden = self._embedding[tokens]
        for layer, cache in zip(self._layers, self._cache, strict=True):
            heads = layer.qkv(self._norm(hidden, layer.attention_norm)).view(len(hidden), -1, spec.head_dim)
            turned = heads[:, : -spec.num_kv_heads]  # queries and keys
            torch.addcmul(turned * cos, turned.roll(spec.head_dim // 2, -1), sin, out=turned)
            cache[written] = heads[:, spec.num_heads :].view(-1, *cache.shape[1:]).to(cache.dtype)
            hidden = hidden + layer.output(attend(heads[:, : spec.num_heads], cache))
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, dim=-1)
            hidden = hidden + layer.down(functional.silu(gate) * up)
        return self._norm(hidden, self._final_norm)

    def _run_plainly(self, rows: Rows, inputs: Array) -> Tensor:
        views = [self._view(rows, index) for index in range(len(rows.blocks))]

        def attend(query: Tensor, cache: Tensor) -> Tensor:
            return torch.cat([_attend(query[own], cache[slots], mask) for own, slots, mask in views])

        return self._run_layers(self._put(inputs), attend)

    def _capture(self, max_blocks: int) -> Callable[[Rows, Array], Tensor]:
        """`_run_plainly`, with the paged kernel and as graphs."""
        from specserve.backends.cuda.attention import attend, plan_tiles
        from specserve.backends.cuda.graphs import Graphs

        def run(lines: Tensor, ancestors: Tensor, blocks: Tensor) -> Tensor:
            inputs, trunk, tiles = lines[:, :3], lines[:, 3], lines[:, 4:]
            return self._run_layers(inputs, partial(attend, tiles, trunk, ancestors, blocks))

        idle_row = np.array([0, 0, self._cache.shape[1] - 1, 0, 0, 0, 0, 0], np.int64)
        paddings = [idle_row, np.zeros(_GRAPHED_NODES, np.bool_), np.zeros(max_blocks, np.int64)]
        graphs = Graphs(run, paddings, self._device)
        return lambda rows, inputs: graphs(
            [np.column_stack([inputs, rows.trunk, plan_tiles(rows)]), rows.ancestors, rows.blocks]
        )

    def _view(self, rows: Rows, segment: int) -> tuple[slice, Tensor, Tensor]:
        """A segment's rows, its keys' places in the cache, and the mask [rows, keys]."""
        (own,) = np.nonzero(rows.segment == segment)
        slots = np.arange(rows.slot[own[-1]] + 1)
        mask = slots < rows.trunk[own, None]
        row, node = np.nonzero(rows.ancestors[own])
        mask[row, rows.trunk[own][row] + node] = True
        return slice(own[0], own[-1] + 1), self._flat(rows.blocks[segment], slots), self._put(mask)

    def _flat(self, blocks: Array, slots: Array) -> Tensor:
        return self._put(blocks[slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, self._spec.norm_eps)

    def _on_device(self) -> AbstractContextManager[object]:
        """Graphs and our own kernel go to the thread's current GPU, whichever one holds their tensors."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _put(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _load(self, array: Array) -> Tensor:
        return self._put(array.astype(np.float32)).to(self._dtype)  # torch cannot take numpy's bfloat16

    def _stack(self, *parts: Linear) -> _Linear:
        biases = [self._load(part.bias) for part in parts if part.bias is not None]
        return _Linear(
            torch.cat([self._load(part.weight) for part in parts]), torch.cat(biases) if biases else None
        )


def _attend(query: Tensor, cached: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, head_dim] over [keys, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    query, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in (query, *cached.unbind(1)))
    attended = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
