"""Heads with their slice of the vocabulary: what they learn from a batch, and how they rank its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specserve.core.arrays import Array
from specserve.models.drafts.eagle_config import aux_layers
from specserve.models.drafts.head import DraftHead
from specserve.training.convert import from_eagle
from specserve.training.data import Example, batches
from specserve.training.heads import TrainableHead, make_head
from specserve.training.muon import Muon
from specserve.training.target import Target, pad

# Heads draft mostly for greedy and cool requests, so they learn a sharper distribution than the target's.
_LABEL_TEMPERATURE = 0.6
_DEPTH_DECAY = 0.8
_FITTED_TOKENS = 36_000  # A conversion is fitted to about so many.
MISSED = 1 << 30  # the rank of a token outside the slice


class Batch(NamedTuple):
    tokens: Tensor  # [examples, length]
    start: int  # the first position from which a draft is needed
    rows: Tensor  # [labels]: with `columns`, the states that chose an answer's tokens after its first
    columns: Tensor
    examples: Sequence[Example]


def commonest_tokens(examples: Sequence[Example], vocab_size: int, size: int) -> Array:
    """The ids ascend. Each answer votes once for a token, so that one stuck in a loop does not prevail."""
    votes = np.bincount(np.concatenate([np.unique(each.answer) for each in examples]), minlength=vocab_size)
    return np.sort(np.argsort(-votes, kind="stable")[:size])  # Ties go to low ids, which BPE merged first.


class Student:
    def __init__(
        self,
        method: str,
        target: Target,
        examples: Sequence[Example],
        depth: int,
        layers: int,
        vocab_size: int,
        eagle: DraftHead | None = None,
    ) -> None:
        """An EAGLE-3 head may start from `eagle`, and then has its vocabulary if that is of this size."""
        self.method, self.target = method, target
        self._aux_layers = aux_layers(method, len(target.spec.layers))
        self.vocabulary = commonest_tokens(examples, target.vocab_size, vocab_size)
        if eagle and len(eagle.vocabulary(target.vocab_size)) == len(self.vocabulary):
            self.vocabulary = np.sort(eagle.vocabulary(target.vocab_size))
        rows = target.output_layer[target.put(self.vocabulary)].float()
        # Centring shifts all logits alike, and small logits lose less in bfloat16.
        self._output_layer = (rows - rows.mean(dim=0)).to(target.dtype)
        self._draft_ids = torch.full((target.spec.vocab_size,), -1, device=target.device)
        self._draft_ids[target.put(self.vocabulary)] = torch.arange(len(rows), device=target.device)
        self._kept: dict[bytes, tuple[Tensor, Tensor]] = {}
        self._room = 0.3 * psutil.virtual_memory().available  # bytes left for `_kept`
        # Only answers are sampled, as a sequence's first token has states thousands of times the usual size.
        sample = torch.cat([self._read(each)[1][each.prompt_length :] for each in examples[:8]])
        converted = self._convert(eagle, examples, depth) if eagle else None
        self.heads = converted or make_head(method, target, depth, layers, sample)

    def _convert(self, eagle: DraftHead, examples: Sequence[Example], depth: int) -> TrainableHead:
        fitted = examples[:: max(1, sum(len(each.tokens) for each in examples) // _FITTED_TOKENS)]
        last, aux_states = (
            torch.cat([part[:-1] for part in parts]) for parts in zip(*map(self._read, fitted), strict=True)
        )
        tokens = self.target.put(np.concatenate([each.tokens[1:] for each in fitted]).astype(np.int64))
        return from_eagle(eagle, self.target, depth, tokens, last, aux_states)

    def optimisers(self, rate: float) -> list[torch.optim.Optimizer]:
        weights = list(self.heads.parameters())
        return [
            Muon([weight for weight in weights if weight.ndim == 2], rate, self.target.dtype),
            torch.optim.Adam([weight for weight in weights if weight.ndim == 1], rate, betas=(0.9, 0.95)),
        ]

    def batch(self, examples: Sequence[Example]) -> Batch:
        tokens = pad([example.tokens for example in examples])
        first, end = np.array([(prompt, len(ids) - 1) for ids, prompt in examples]).T
        positions = np.arange(tokens.shape[1])
        rows, columns = np.nonzero((positions >= first[:, None]) & (positions < end[:, None]))
        start = max(int(first.min()) - self.heads.depth, 0)
        put = self.target.put
        return Batch(put(tokens), start, put(rows), put(columns), examples)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        """It is summed over the batch's labels. Only its gradient has a meaning."""
        with torch.no_grad():
            last, features = self._states(batch)
        return self._heads_loss(batch, last, features)

    def _states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.target.on_gpu:
            return self.target.states(batch.tokens, self._aux_layers)
        last, features = zip(*map(self._read, batch.examples), strict=True)
        return pad_sequence(list(last), True), pad_sequence(list(features), True)

    @torch.no_grad()
    def _read(self, example: Example) -> tuple[Tensor, Tensor]:
        """On a CPU the target's pass is half of a step, so its states are kept while memory lasts.

        An example is read alone, which makes them the same whether they were kept or not.
        """
        if (states := self._kept.get(key := example.tokens.tobytes())) is None:
            last, features = self.target.states(self.target.put(pad([example.tokens])), self._aux_layers)
            states, self._room = (last[0], features[0]), self._room - last.nbytes - features.nbytes
            if self._room > 0 and not self.target.on_gpu:
                self._kept[key] = states
        return states

    def _heads_loss(self, batch: Batch, last: Tensor, features: Tensor) -> Tensor:
        """Cross-entropy to the target's distribution, whose gradient in the logits is a plain difference.

        Using that directly keeps the [labels, vocabulary] arrays out of autograd, and in 16 bits.
        """
        labels = (last[batch.rows, batch.columns] / _LABEL_TEMPERATURE @ self._output_layer.T).softmax(dim=-1)
        loss = torch.zeros((), device=last.device)
        for index, states in enumerate(self._guesses(batch, features)):
            with torch.no_grad():
                gradient = (states @ self._output_layer.T).softmax(dim=-1).sub_(labels) @ self._output_layer
                gradient *= (batch.columns > index)[:, None]  # No draft starts before the prompt.
            loss = loss + _DEPTH_DECAY**index * (states * gradient).sum()
        return loss

    def _guesses(self, batch: Batch, features: Tensor) -> list[Tensor]:
        """For each depth, [labels, hidden]: from the draft that reaches each label at that depth."""
        with self.target.autocast():
            outputs = self.heads(features, batch.tokens, batch.start)
        flat = batch.rows * outputs[0].shape[1] + batch.columns - batch.start
        return [
            states.flatten(0, 1).index_select(0, (flat - depth).clamp(min=0)).to(self.target.dtype)
            for depth, states in enumerate(outputs, 1)
        ]

    @torch.no_grad()
    def ranks(self, examples: Sequence[Example], batch_tokens: int) -> list[Array]:
        """For each answer, [its tokens after the first, depth]: how many tokens that depth put before it."""
        found = []
        for group in batches(examples, batch_tokens):
            batch = self.batch(group)
            wanted = self._draft_ids[batch.tokens[batch.rows, batch.columns + 1]][:, None]
            by_depth = []
            for states in self._guesses(batch, self._states(batch)[1]):
                logits = states.float() @ self._output_layer.T.float()
                better = (logits > logits.gather(1, wanted.clamp(min=0))).sum(dim=1, keepdim=True)
                by_depth.append(better.masked_fill(wanted < 0, MISSED))
            ends = np.cumsum([len(example.answer) - 1 for example in group])
            found += np.split(torch.cat(by_depth, dim=1).cpu().numpy(), ends[:-1])
        return found
