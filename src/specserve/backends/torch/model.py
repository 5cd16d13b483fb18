"""`Model` in PyTorch: a `Net` over a paged KV cache, and on a GPU as CUDA graphs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import BLOCK_SIZE, LoadOptions, Segment, blocks_for
from specserve.backends.batch import Batch, flatten
from specserve.backends.torch.delta import RecurrentStates
from specserve.backends.torch.ops import Net, Tokens
from specserve.backends.torch.parameters import Parameters
from specserve.core.arrays import Array, Floats
from specserve.core.config import Config
from specserve.core.errors import ConfigError, one_line
from specserve.models.graph import DeltaRule, Experts, Op, Recurrent, Select, SelfAttention, TargetState
from specserve.models.network import Network
from specserve.models.spec import Attention

_GRAPHED_NODES = 128  # A pass with a larger tree is launched kernel by kernel.

# This turns queries [rows, heads, head_dim] and one layer's cache into [rows, heads * head_dim].
_PagedAttention = Callable[[Attention, Tensor, Tensor], Tensor]


class TorchModel:
    def __init__(self, network: Network, options: LoadOptions, config: Config, target: Self | None) -> None:
        graph, device = network.graph, torch.device(config.device)
        self._graph, self._device, self._vocab_size = graph, device, options.vocab_size
        dtype, cache_dtype = (getattr(torch, name) for name in options.precision[:2])
        self.parameters = Parameters(network.weights(), device, dtype)
        if target and network.borrowed:
            self.parameters.held = target.parameters.held
        self._net = Net(self.parameters, options.max_positions)
        self._states = RecurrentStates(graph, self.parameters, options.num_states)
        layers, *head = graph.kv_shape
        slots = options.num_blocks * BLOCK_SIZE + 1  # The last is for the rows that pad a CUDA graph.
        self._cache = torch.empty((layers, slots, 2, *head), dtype=cache_dtype, device=device)
        self._kept = {
            op: torch.empty((slots, op.width), dtype=dtype, device=device)
            for op in graph.kept_states(options.aux_layers)
        }
        self.aux_states: dict[int, Tensor] = dict(zip(options.aux_layers, self._kept.values(), strict=False))
        self._target_states = {op: target.aux_states[op.layer] for op in graph.find(TargetState) if target}
        self._recurrent, (self._select,) = graph.find(Recurrent), graph.find(Select)
        self._run: Callable[[Batch, Array], Tensor] = self._run_eagerly
        self.forward([Segment([0], 0, [0], 1)])  # A weight loads at its first use.
        is_static = not any(map(graph.find, (Experts, DeltaRule)))  # These launch kernels by their data.
        if device.type == "cuda" and layers and is_static and not config.enforce_eager:
            try:
                with self._on_device():
                    self._run = self._capture(blocks_for(options.max_positions))
            except Exception as error:  # The kernel compiler has errors of its own, and needs a C compiler.
                raise ConfigError(
                    f"the CUDA kernels could not be prepared: {one_line(error):.300}; "
                    "`enforce_eager: true` does without them, more slowly"
                ) from error

    def forward(self, segments: Sequence[Segment]) -> Floats:
        batch = flatten(segments)
        self._states.begin(segments)
        inputs = np.column_stack([batch.token_ids, batch.positions, batch.slot_mapping, batch.parent_slots])
        with self._on_device():
            indices = self._put(batch.logits_indices)  # A later copy would wait for the pass.
            selected = self._run(batch, inputs)[indices]
            (logits,) = self._net.run([self._graph.logits], {self._select: selected})
            return logits[:, : self._vocab_size].float().cpu().numpy()

    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int) -> None:
        new = self._physical(np.array(block_table), start + np.arange(len(sources)))
        old = self._physical(np.array(block_table), np.array(sources))
        self._cache[:, new] = self._cache[:, old]
        for states in self._kept.values():
            states[new] = states[old]

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        self._states.advance(paths)

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def release_cache(self, kept: Collection[int]) -> None:
        """Keeps it all: on a GPU, memory that is given back may not be there for the next request."""

    def _run_layers(self, inputs: Tensor, paged_attention: _PagedAttention) -> Tensor:
        """Runs up to the `Select`. `inputs` is [rows, 4], as `forward` stacks them."""
        token_ids, positions, slot_mapping, parent_slots = inputs.unbind(1)

        def attend(op: SelfAttention, heads: Tensor) -> Tensor:
            cache, count = self._cache[op.layer], op.spec.num_heads
            cache[slot_mapping] = heads[:, count:].view(-1, *cache.shape[1:]).to(cache.dtype)
            return paged_attention(op.spec, heads[:, :count], cache)

        tokens = Tokens(token_ids, positions, attend, parent_slots, self._states.run)
        known: dict[Op, Tensor] = {op: states[slot_mapping] for op, states in self._target_states.items()}
        for op in self._recurrent:  # Both sources are read for every row, so one CUDA graph serves any mix.
            carried = [*self._kept.values()][-1][parent_slots.clamp(min=0)]
            (first,) = self._net.run([op.first], known, tokens)
            known[op] = torch.where(parent_slots[:, None] < 0, first, carried)
        hidden, *kept = self._net.run([self._select.x, *self._kept], known, tokens)
        for states, values in zip(self._kept.values(), kept, strict=True):
            states[slot_mapping] = values
        return hidden

    def _run_eagerly(self, batch: Batch, inputs: Array) -> Tensor:
        view = cache(partial(self._view, batch))

        def attend(spec: Attention, query: Tensor, cached: Tensor) -> Tensor:
            views = (view(index, spec.window, spec.is_causal) for index in range(len(batch.block_tables)))
            return torch.cat([_attend(query[own], cached[slots], mask) for own, slots, mask in views])

        return self._run_layers(self._put(inputs), attend)

    def _capture(self, max_blocks: int) -> Callable[[Batch, Array], Tensor]:
        """Gives what `_run_eagerly` does, with the paged kernel and as CUDA graphs."""
        from specserve.backends.cuda.attention import PLAN_COLUMNS, attend, plan_rows
        from specserve.backends.cuda.graphs import Graphs

        def run(lines: Tensor, ancestors: Tensor, block_tables: Tensor) -> Tensor:
            return self._run_layers(lines[:, :4], partial(attend, lines[:, 4:], ancestors, block_tables))

        idle_row = np.array([0, 0, self._cache.shape[1] - 1, 0, *[0] * PLAN_COLUMNS], np.int64)
        paddings = idle_row, np.zeros(_GRAPHED_NODES, np.int16), np.zeros(max_blocks, np.int64)
        graphs = Graphs(run, list(paddings), self._device)

        def replay(batch: Batch, inputs: Array) -> Tensor:
            lines = np.column_stack([inputs, plan_rows(batch)])
            return graphs([lines, batch.ancestors, batch.block_tables])

        return replay

    def _view(
        self, batch: Batch, segment: int, window: int | None, is_causal: bool
    ) -> tuple[slice, Tensor, Tensor]:
        """A segment's rows, its keys' physical slots, and the mask [rows, keys]."""
        (own,) = np.nonzero(batch.segments == segment)
        end, context_lens = batch.ends[own[0]], (batch.context_lens if is_causal else batch.ends)[own]
        slots, starts = np.arange(end), batch.positions[own] - (window or end) + 1
        mask = (slots < context_lens[:, None]) & (slots >= starts[:, None])
        row, node = np.nonzero((batch.ancestors[own] > 0) & (batch.ancestors[own] <= (window or end)))
        mask[row, context_lens[row] + node] = True
        seen = slice(max(0, starts.min()), end)
        keys = self._physical(batch.block_tables[segment], slots[seen])
        return slice(own[0], own[-1] + 1), keys, self._put(mask[:, seen])

    def _physical(self, block_table: Array, slots: Array) -> Tensor:
        return self._put(block_table[slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE)

    def _put(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _on_device(self) -> AbstractContextManager[object]:
        """Graphs and our own kernel go to the thread's current GPU, whichever one holds their tensors."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _attend(query: Tensor, cached: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, head_dim] over [keys, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    query, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in (query, *cached.unbind(1)))
    attended = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
