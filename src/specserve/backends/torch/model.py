"""`Model` in PyTorch. Its parts are also the stages from which a step on the device is made."""

from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from specserve.backends.base import BLOCK_SIZE, LoadOptions, Segment, physical_slot
from specserve.backends.batch import Batch, flatten
from specserve.backends.torch.delta import RecurrentStates
from specserve.backends.torch.device import ROW_COUNTS, Device, Tensors, pad, power_above, row_count
from specserve.backends.torch.ops import Tokens
from specserve.backends.torch.paged import PagedNet, PagedTokens, Paging
from specserve.backends.torch.parameters import Parameters
from specserve.core.arrays import Array, Floats
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.models.graph import Op, Recurrent, Select, Stack, TargetState
from specserve.models.network import Network


class TorchModel:
    def __init__(
        self, network: Network, options: LoadOptions, device: Device, net: type[PagedNet], target: Self | None
    ) -> None:
        self.graph, self.device, self.vocab_size = network.graph, device, options.vocab_size
        graph, (dtype, cache_dtype) = network.graph, (getattr(torch, name) for name in options.precision[:2])
        self.parameters = Parameters(network.weights(), device.name, dtype)
        if target and network.borrowed:
            self.parameters.held = target.parameters.held
        self.net = net(self.parameters, options.max_positions)
        self._states = RecurrentStates(graph, self.parameters, options.num_states, device)
        self.token_ids, self.is_stacked = network.token_ids, bool(graph.find(Stack))
        self._is_recurrent = bool(graph.state_size)  # Then its kernels are launched segment by segment.
        layers, *head = graph.kv_shape
        self.spare_slot = options.num_blocks * BLOCK_SIZE  # Rows of padding write here.
        shape = layers, self.spare_slot + 1, 2, *head
        self._cache = torch.empty(shape, dtype=cache_dtype, device=device.name)
        self._kept = {
            op: torch.empty((self.spare_slot + 1, op.width), dtype=dtype, device=device.name)
            for op in graph.kept_states(options.aux_layers)
        }
        self.aux_states: dict[int, Tensor] = dict(zip(options.aux_layers, self._kept.values(), strict=False))
        self._target_states = {op: target.aux_states[op.layer] for op in graph.find(TargetState) if target}
        self._recurrent, (self._select,) = graph.find(Recurrent), graph.find(Select)
        self.forward([Segment([0], 0, [0], 1)])  # A weight loads, and a kernel compiles, at its first use.

    def forward(self, segments: Sequence[Segment]) -> Floats:
        batch, hidden = self.launch(segments)
        if not (count := len(batch.logits_indices)):
            return np.empty((0, self.vocab_size), np.float32)
        logits = self.device.fetch(self.logits(hidden[:count]).float())
        self.device.wait()
        return logits

    def rehearse(self, segments: Sequence[Segment]) -> None:
        """A pass as a step has it, whose logits stay on the device."""
        self.device.fetch(self.logits(self.launch(segments)[1])[0, :1].float())
        self.device.wait()

    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int) -> None:
        pairs = [[physical_slot(block_table, n) for n in pair] for pair in enumerate(sources, start)]
        new, old = self.device.put(np.array(pairs)).unbind(1)
        self.move(old, new)

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        self._states.advance(paths)

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def release_cache(self, kept: Collection[int]) -> None:
        """Keeps it all: on a GPU, memory that is given back may not be there for the next request."""

    def launch(self, segments: Sequence[Segment]) -> tuple[Batch, Tensor]:
        """Gives the states of the rows that need logits, padded to a `row_count`."""
        batch = flatten(segments)
        self._states.begin(segments)
        rows = len(batch.slots) if self._is_recurrent else row_count(len(batch.slots))
        is_usual = rows in ROW_COUNTS and not self._is_recurrent
        selected = row_count(len(batch.logits_indices))
        inputs = self.inputs(segments, batch, rows, min(rows, power_above(len(segments), 1, 4)))
        inputs["selected"] = pad(batch.logits_indices, rows if is_usual else selected)
        (hidden,) = (self.device.replay if is_usual else self.device.call)(self.read, inputs)
        return batch, hidden[:selected]

    def inputs(
        self, segments: Sequence[Segment], batch: Batch, rows: int, num_segments: int, ahead: int = 0
    ) -> dict[str, Array]:
        """What `read` takes, padded, but for "selected". The block tables reach `ahead` slots further."""
        columns = batch.token_ids, batch.positions, batch.parent_slots, batch.slot_mapping, batch.context_lens
        lines = np.zeros((len(columns), rows + rows % 2), np.int64)  # Each column is aligned alike.
        lines[3], lines[:, : len(batch.slots)] = self.spare_slot, columns
        width = power_above(batch.block_tables.shape[1] + -(-ahead // BLOCK_SIZE), 16, 4)
        spans = np.zeros((num_segments, 3), np.int64)
        tables, first = np.zeros((num_segments, width), np.int64), 0
        for index, segment in enumerate(segments):
            spans[index], own = (first, len(segment.tokens), segment.start), segment.block_table[:width]
            tables[index, : len(own)], first = own, first + len(segment.tokens)
        ancestors = pad(batch.ancestors, rows, power_above(batch.ancestors.shape[1], MAX_DRAFT_TOKENS))
        return {"lines": lines, "ancestors": ancestors, "spans": spans, "tables": tables}

    def read(self, inputs: Tensors) -> list[Tensor]:
        ids, positions, parent_slots, slots, context_lens = inputs["lines"][:, : len(inputs["ancestors"])]
        paging = Paging(slots, context_lens, inputs["ancestors"], inputs["spans"], inputs["tables"])
        return [self.hidden(ids, positions, parent_slots, paging)[inputs["selected"]]]

    def hidden(self, ids: Tensor, positions: Tensor, parent_slots: Tensor, paging: Paging) -> Tensor:
        """Runs up to the `Select`, and fills the cache."""
        slots = paging.slot_mapping
        tokens = PagedTokens(
            ids, positions, None, parent_slots, self._states.run, cache=self._cache, paging=paging
        )
        known: dict[Op, Tensor] = {op: states[slots] for op, states in self._target_states.items()}
        for op in self._recurrent:  # Both sources are read for every row, so one CUDA graph serves any mix.
            carried = [*self._kept.values()][-1][parent_slots.clamp(min=0)]
            (first,) = self.net.run([op.first], known, tokens)
            known[op] = torch.where(parent_slots[:, None] < 0, first, carried)
        hidden, *kept = self.net.run([self._select.x, *self._kept], known, tokens)
        for states, values in zip(self._kept.values(), kept, strict=True):
            states[slots] = values
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.net.run([self.graph.logits], {self._select: hidden})[0][:, : self.vocab_size]

    def logits_after(self, ids: Tensor) -> Tensor:
        """For a model that reads nothing but a token."""
        return self.logits(self.net.run([self._select.x], {}, Tokens(ids, ids, None))[0])

    def move(self, old: Tensor, new: Tensor) -> None:
        """These are physical slots."""
        self._cache[:, new] = self._cache[:, old]
        for states in self._kept.values():
            states[new] = states[old]
