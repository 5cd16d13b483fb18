"""What `core.sampling` does, for many rows on the device. A *job* is one of a stage's samplers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from specserve.backends.torch.device import Tensors, power_above
from specserve.core.arrays import Array
from specserve.core.sampling import Sampler

Gumbel = Callable[[Tensor, Tensor, int], Tensor]  # see `PagedNet.gumbel`


def describe(samplers: Sequence[Sampler], size: int) -> dict[str, Array]:
    """The inputs for `Options`, of which there are none for what no job uses. `size` bounds the jobs."""
    inputs, options, vocab_size = {}, [each.options for each in samplers], samplers[0].vocab_size

    def table(lines: Sequence[Sequence[float]], dtype: type = np.float64) -> Array:
        return np.array([*lines, *[lines[0]] * (size - len(lines))], dtype)

    if any(each.temperature for each in options):
        # Beyond these, a temperature changes nothing that float32 can show.
        inputs["temperatures"] = table(
            [[n.temperature and min(max(n.temperature, 1e-30), 1e30)] for n in options]
        )
        inputs["keys"] = table([(each.key, each.position) for each in samplers], np.uint64).view(np.int64)
    if any(n.temperature and (n.top_k or n.top_p < 1 or n.min_p) for n in options):
        inputs["filters"] = table(
            [(min(n.top_k, vocab_size) or vocab_size, n.top_p, n.min_p) for n in options]
        )
    if any(len(each.bias[0]) for each in samplers):
        inputs["biased"] = ragged([each.bias[0] for each in samplers], vocab_size)
        inputs["biases"] = ragged([each.bias[1] for each in samplers], 0.0)
    if any(each.is_penalised for each in options):
        penalties = [(n.repetition_penalty, n.presence_penalty, n.frequency_penalty) for n in options]
        texts = [each.history if each.options.is_penalised else ((), ()) for each in samplers]
        inputs["penalties"] = table(penalties)
        inputs["histories"] = ragged([part for pair in texts for part in pair], vocab_size, 1024)
    return inputs


def ragged(lines: Sequence[Sequence[int] | Array], fill: float, least: int = 64) -> Array:
    """Both sizes are rounded up."""
    table = np.full((power_above(len(lines)), power_above(max(map(len, lines)), least, 4)), fill)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return table


def mask_bits(masks: Sequence[Array | None], rows: int, vocab_size: int) -> dict[str, Array]:
    """The input "masks", unless every token is allowed in every row."""
    if all(each is None for each in masks):
        return {}
    bits = np.full((rows, -(-vocab_size // 8)), 255, np.uint8)
    for row, mask in enumerate(masks):
        if mask is not None:
            bits[row] = np.packbits(mask, bitorder="little")
    return {"masks": bits}


class Options:
    """With `columns`, logit i is for the token `columns[i]`."""

    def __init__(
        self, inputs: Tensors, vocab_size: int, gumbel: Gumbel, columns: Tensor | None = None
    ) -> None:
        self._inputs, self._size, self._gumbel = inputs, vocab_size, gumbel
        self._columns = slice(vocab_size) if columns is None else columns
        self.is_sampled = "temperatures" in inputs
        if "biases" in inputs:
            self._biases = self._spread(inputs["biased"], inputs["biases"])
        if "histories" in inputs:
            counts = self._spread(inputs["histories"])
            self._in_prompt, self._counts = counts[0::2] > 0, counts[1::2]

    def scores(
        self, logits: Tensor, jobs: Tensor, masks: Tensor | None, branches: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives the scores less each row's best, and that best. `branches` are padded with `vocab_size`."""
        scores = logits.float()
        if "biases" in self._inputs:  # Sums are in float64, in which a large bias rounds no logit.
            scores = scores + self._biases[jobs]
        if "histories" in self._inputs:
            counts = self._counts[jobs] if branches is None else self._counts[jobs] + self._spread(branches)
            repetition, presence, frequency = self._inputs["penalties"][jobs].T[..., None]
            repeated = scores * torch.where(scores < 0, repetition, 1 / repetition)
            scores = torch.where(self._in_prompt[jobs] | (counts > 0), repeated, scores)
            scores = scores - (counts > 0) * (presence + frequency * counts)
        if masks is not None:
            bits = masks[..., None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
            scores = scores.masked_fill(bits.flatten(1)[:, self._columns] == 0, -torch.inf)
        best = scores.amax(-1, keepdim=True)
        return (scores - best).float(), best[:, 0]

    def temperatures(self, jobs: Tensor) -> Tensor:
        """[rows, 1]"""
        return self._inputs["temperatures"][jobs].float()

    def log_weights(self, scores: Tensor, jobs: Tensor) -> Tensor:
        """Applies the temperature and the filters. Among equal scores the lowest ids stay."""
        temperatures = self.temperatures(jobs)
        temperatures = temperatures + (temperatures == 0)
        if "filters" not in self._inputs:
            return scores / temperatures
        top_k, top_p, min_p = self._inputs["filters"][jobs].T[..., None]
        ranked, order = scores.sort(dim=-1, descending=True, stable=True)
        is_kept = torch.arange(scores.shape[1], device=scores.device) < top_k
        weights = (ranked / temperatures).exp() * is_kept
        sums = weights.cumsum(-1, dtype=torch.float64)
        is_kept &= ((sums - weights < top_p * sums[:, -1:]) | (top_p == 1)) & (weights >= min_p)
        return (scores / temperatures).masked_fill(~is_kept.scatter(1, order, is_kept), -torch.inf)

    def noise(self, jobs: Tensor, depths: Tensor | int, keys: Tensor | None = None) -> Tensor:
        """Gumbel noise for so far beyond each job's text, from its own key or from `keys`. Greedy gets 0."""
        own, positions = self._inputs["keys"][jobs].unbind(1)
        noise = self._gumbel(own if keys is None else keys, positions + depths, self._size)
        return noise[:, self._columns] * (self.temperatures(jobs) > 0)

    def _spread(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        """Adds up the values for each token, or counts it."""
        values = torch.ones_like(ids, dtype=torch.float64) if values is None else values
        return values.new_zeros(len(ids), self._size + 1).scatter_add_(1, ids, values)[:, self._columns]
