"""The forward pass in plain PyTorch: what runs on CUDA, and the oracle for the CPU kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import BLOCK_SIZE, LoadOptions, Segment, blocks_for
from specserve.backends.rows import Rows, flatten, places
from specserve.core.arrays import Array, Floats
from specserve.core.errors import ConfigError, one_line
from specserve.models.heads import Heads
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
    attention_norm: Tensor | None
    qkv: _Linear
    output: _Linear
    mlp_norm: Tensor
    gate_up: _Linear
    down: _Linear
    head_norms: Tensor | None  # [query heads + key heads, head_dim]


class TorchLoader:
    def __init__(self, options: LoadOptions) -> None:
        self._device = torch.device(options.device)
        self._dtype = getattr(torch, options.weight_dtype)

    def _put(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _load(self, array: Array) -> Tensor:
        return self._put(array.astype(np.float32)).to(self._dtype)  # torch cannot take numpy's bfloat16

    def _load_optional(self, array: Array | None) -> Tensor | None:
        return None if array is None else self._load(array)

    def _stack(self, *parts: Linear) -> _Linear:
        biases = [self._load(part.bias) for part in parts if part.bias is not None]
        return _Linear(
            torch.cat([self._load(part.weight) for part in parts]), torch.cat(biases) if biases else None
        )


class TorchLayers(TorchLoader, ABC):
    """A run of layers and an output layer, with their cache. What goes into them is up to a subclass."""

    lm_head: Tensor

    def __init__(self, weights: Weights | Heads, options: LoadOptions) -> None:
        super().__init__(options)
        self._spec = spec = weights.spec
        torch.set_num_threads(options.num_threads)

        self._layers = []
        for layer in map(weights.layer, range(spec.num_layers)):
            self._layers.append(
                _Layer(
                    attention_norm=self._load_optional(layer.attention_norm),
                    qkv=self._stack(layer.query, layer.key, layer.value),
                    output=self._stack(layer.output),
                    mlp_norm=self._load(layer.mlp_norm),
                    gate_up=self._stack(layer.gate, layer.up),
                    down=self._stack(layer.down),
                    head_norms=self._load(np.repeat(layer.head_norms, [spec.num_heads, spec.num_kv_heads], 0))
                    if layer.head_norms
                    else None,
                )
            )
        self._final_norm = self._load_optional(weights.final_norm())
        cos, sin = spec.rope_tables(options.max_positions)
        self._rope = self._load(np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])])[:, :, None])
        self._cache = torch.empty(
            # One slot more, for the rows that pad a graph.
            (spec.num_layers, options.num_blocks * BLOCK_SIZE + 1, 2, spec.num_kv_heads, spec.head_dim),
            dtype=getattr(torch, options.cache_dtype),
            device=self._device,
        )
        self.states = {tap: self._new_states() for tap in options.taps}
        self._run: Callable[[Rows, Array], Tensor] = self._run_plainly

    def forward(self, segments: Sequence[Segment]) -> Floats:
        rows = flatten(segments)
        inputs = np.column_stack([rows.tokens, rows.position, places(rows), self._parents(segments, rows)])
        with self._on_device():
            wanted = self._put(rows.wanted)  # now, since a copy waits for the work before it
            return functional.linear(self._run(rows, inputs)[wanted], self.lm_head).float().cpu().numpy()

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        new = self._flat(np.array(blocks), start + np.arange(len(sources)))
        old = self._flat(np.array(blocks), np.array(sources))
        self._cache[:, new] = self._cache[:, old]
        for states in self.states.values():
            states[new] = states[old]

    def release_cache(self, kept: Collection[int]) -> None:
        """Keeps it: on a GPU, memory that is given back may not be there for the next request."""

    @abstractmethod
    def _enter(self, tokens: Tensor, written: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        """The residual stream, and what attention reads before it, if anything."""

    def _leave(self, hidden: Tensor, written: Tensor) -> Tensor:
        return self._keep(self._spec.num_layers, self._norm(hidden, self._final_norm), written)

    def _parents(self, segments: Sequence[Segment], rows: Rows) -> Array:
        return np.zeros_like(rows.slot)  # only a head reads them

    def _new_states(self) -> Tensor:
        """[places, hidden]."""
        return torch.empty(
            (self._cache.shape[1], self._spec.hidden_size), dtype=self._dtype, device=self._device
        )

    def _keep(self, tap: int, hidden: Tensor, written: Tensor) -> Tensor:
        if tap in self.states:
            self.states[tap][written] = hidden
        return hidden

    def _prepare(self, options: LoadOptions) -> None:
        """A subclass calls this last, as it runs passes."""
        if self._device.type == "cuda" and not options.enforce_eager:
            try:
                with self._on_device():
                    self._run = self._capture(blocks_for(options.max_positions))
            except Exception as error:  # the kernel compiler has errors of its own, and needs a C compiler
                raise ConfigError(
                    f"the CUDA kernels could not be prepared: {one_line(error):.300}; "
                    "`enforce_eager: true` does without them, more slowly"
                ) from error

    def _run_layers(self, inputs: Tensor, attend: _Attend) -> Tensor:
        """From each row's token, position, place and parent's place, [rows, 4], to its last hidden state."""
        spec = self._spec
        tokens, position, written, parents = inputs.unbind(1)
        cos, sin = self._rope[:, position]  # [rows, 1, head_dim]
        hidden, beside = self._enter(tokens, written, parents)
        for index, (layer, cache) in enumerate(zip(self._layers, self._cache, strict=True)):
            normed = self._norm(self._keep(index, hidden, written), layer.attention_norm)
            normed = normed if beside is None else torch.cat([beside, normed], dim=-1)
            heads = layer.qkv(normed).view(len(hidden), -1, spec.head_dim)
            turned = heads[:, : -spec.num_kv_heads]  # queries and keys
            if layer.head_norms is not None:
                turned[:] = functional.rms_norm(turned, [spec.head_dim], eps=spec.norm_eps) * layer.head_norms
            torch.addcmul(turned * cos, turned.roll(spec.head_dim // 2, -1), sin, out=turned)
            cache[written] = heads[:, spec.num_heads :].view(-1, *cache.shape[1:]).to(cache.dtype)
            hidden = hidden + layer.output(attend(heads[:, : spec.num_heads], cache))
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, dim=-1)
            hidden = hidden + layer.down(functional.silu(gate) * up)
        return self._leave(hidden, written)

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
            inputs, trunk, tiles = lines[:, :4], lines[:, 4], lines[:, 5:]
            return self._run_layers(inputs, partial(attend, tiles, trunk, ancestors, blocks))

        idle_row = np.array([0, 0, self._cache.shape[1] - 1, 0, 0, 0, 0, 0, 0], np.int64)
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

    def _norm(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return hidden
        return functional.rms_norm(hidden, weight.shape, weight, self._spec.norm_eps)

    def _on_device(self) -> AbstractContextManager[object]:
        """Graphs and our own kernel go to the thread's current GPU, whichever one holds their tensors."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


class TorchModel(TorchLayers):
    def __init__(self, weights: Weights, options: LoadOptions) -> None:
        super().__init__(weights, options)
        self.embedding = self._load(weights.embedding())
        lm_head = self.embedding if weights.is_tied else self._load(weights.lm_head())
        self.lm_head = lm_head[: options.vocab_size]
        self._prepare(options)

    def _enter(self, tokens: Tensor, written: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.embedding[tokens], None


def _attend(query: Tensor, cached: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, head_dim] over [keys, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    query, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in (query, *cached.unbind(1)))
    attended = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
