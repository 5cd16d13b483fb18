"""Medusa and EAGLE heads in PyTorch. They read their target's states, and share what weights they can."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import LoadOptions, Segment
from specserve.backends.rows import Rows, parent_places
from specserve.backends.torch_model import TorchLayers, TorchLoader, TorchModel
from specserve.core.arrays import Array, Floats
from specserve.models.heads import EMBEDDING, Heads


class TorchEagle(TorchLayers):
    def __init__(self, heads: Heads, options: LoadOptions, target: TorchModel) -> None:
        super().__init__(heads, options)
        own = self._load_optional(heads.optional(EMBEDDING))
        self._embedding = target.embedding if own is None else own
        self._embedding_norm = self._load_optional(heads.embedding_norm())
        self._fc = self._stack(heads.linear("fc"))
        size = options.vocab_size
        self.lm_head = (
            target.lm_head if heads.shares_output(size) else self._load(heads.output_layers(size)[0])
        )
        self._sources = [target.states[tap] for tap in heads.taps]
        self._outputs = self._new_states()
        self._prepare(options)

    def _parents(self, segments: Sequence[Segment], rows: Rows) -> Array:
        return parent_places(segments)

    def _enter(self, tokens: Tensor, written: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        """Reads both sources for every row, so that one graph serves any mix of trunk and nodes."""
        embedded, states = (
            self._embedding[tokens],
            torch.cat([each[written] for each in self._sources], dim=-1),
        )
        is_node, guessed = (parents >= 0)[:, None], self._outputs[parents.clamp(min=0)]
        if self._embedding_norm is None:
            return self._fc(torch.cat([embedded, torch.where(is_node, guessed, states)], dim=-1)), None
        return torch.where(is_node, guessed, self._fc(states)), self._norm(embedded, self._embedding_norm)

    def _leave(self, hidden: Tensor, written: Tensor) -> Tensor:
        self._outputs[written] = hidden
        return super()._leave(hidden, written)


class TorchMedusa(TorchLoader):
    """All heads go through each block together, which is too few kernels to need a graph."""

    def __init__(self, heads: Heads, options: LoadOptions, target: TorchModel) -> None:
        super().__init__(options)
        self._states = target.states[heads.taps[0]]
        self._blocks = []
        for block in range(heads.num_blocks):
            parts = [heads.linear(f"{head}.{block}.linear") for head in range(heads.num_heads)]
            weight, bias = (self._load(np.stack(arrays)) for arrays in zip(*parts, strict=True))
            self._blocks.append((weight.mT, bias[:, None]))
        size = options.vocab_size
        layers = [target.lm_head] if heads.shares_output(size) else map(self._load, heads.output_layers(size))
        self._outputs = list(layers)

    def forward(self, places: Sequence[int], depth: int) -> Floats:
        hidden = self._states[self._put(np.array(places, np.int64))].expand(depth, -1, -1)
        for weight, bias in self._blocks:
            hidden = hidden + functional.silu(torch.baddbmm(bias[:depth], hidden, weight[:depth]))
        if len(self._outputs) == 1:
            logits = functional.linear(hidden, self._outputs[0])
        else:
            logits = torch.stack(list(map(functional.linear, hidden, self._outputs)))
        return logits.float().cpu().numpy()
