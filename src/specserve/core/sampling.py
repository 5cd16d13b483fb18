"""From logits to a token, for the target and for drafters alike."""

from collections.abc import Sequence

import numpy as np

from specserve.core.arrays import Array, Doubles, Floats
from specserve.core.errors import SpecserveError
from specserve.core.runtime import Request


class Sampler:
    """One request's sampling options, history and randomness.

    `branch` is always the tokens between the committed text and the position asked about: a draft node's
    ancestors. So a node is treated just as it would be had those tokens been decoded one by one.
    """

    def __init__(self, request: Request) -> None:
        self.options = request.sampling
        self.rng = np.random.default_rng()  # fresh entropy; a seeded request never draws from it
        self._prompt = request.prompt
        self._stop_ids = list(request.stop_ids)
        self._output: list[int] = []
        self._noise: dict[int, Doubles] = {}  # by output position; the drafter and the target share it

    @property
    def is_repeatable(self) -> bool:
        """Whether `pick` is a function of its arguments, as for greedy and seeded requests."""
        return self.options.temperature == 0 or self.options.seed is not None

    def commit(self, tokens: Sequence[int]) -> None:
        self._output += tokens
        self._noise = {at: noise for at, noise in self._noise.items() if at >= len(self._output)}

    def pick(self, logits: Floats, branch: Sequence[int]) -> int:
        """The next token. Ties go to the lowest id."""
        if self.options.temperature == 0:
            return _best(self.scores(logits, branch))
        return self.pick_from(self.probs(logits, branch), branch)

    def pick_from(self, probs: Doubles, branch: Sequence[int]) -> int:
        if self.options.seed is None:
            return draw(probs, self.rng)
        # Gumbel-max, written as a race of exponentials. Philox is a counter-based generator, so an entry
        # depends on the seed, the position and the token id alone.
        position = len(self._output) + len(branch)
        if position not in self._noise:
            bits = np.random.Philox(key=self.options.seed, counter=[0, position, 0, 0]).random_raw(len(probs))
            self._noise[position] = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
        return int(np.argmax(probs / self._noise[position]))

    def scores(self, logits: Floats, branch: Sequence[int]) -> Array:
        """The logits after penalties and `min_tokens`."""
        options = self.options
        too_short = len(self._output) + len(branch) < options.min_tokens
        if not (too_short or options.is_penalised):
            return logits
        scores = logits.astype(np.float64)
        output = np.array([*self._output, *branch], np.int64)
        if options.repetition_penalty != 1:  # as in transformers: the prompt counts
            seen = np.union1d(self._prompt, output)
            scores[seen] *= np.where(
                scores[seen] < 0, options.repetition_penalty, 1 / options.repetition_penalty
            )
        written, counts = np.unique(output, return_counts=True)  # as in OpenAI's API: it does not
        scores[written] -= options.presence_penalty + options.frequency_penalty * counts
        if too_short:
            scores[self._stop_ids] = -np.inf
        return scores

    def probs(self, logits: Floats, branch: Sequence[int]) -> Doubles:
        """The distribution at a temperature above 0. Filters apply in transformers' order."""
        options = self.options
        scores = self.scores(logits, branch).astype(np.float64)
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, as it should
            weights: Doubles = np.exp((scores - scores[_best(scores)]) / options.temperature)
        if 0 < options.top_k < len(weights):
            _keep_largest(weights, scores, options.top_k)
        if options.top_p < 1:
            _keep_largest(weights, scores, _nucleus_size(weights, options.top_p))
        if options.min_p > 0:
            weights[weights < options.min_p] = 0  # the best token has weight 1
        weights /= weights.sum()
        return weights


def draw(weights: Doubles, rng: np.random.Generator) -> int:
    """A token in proportion to `weights`; never one of weight 0, since the comparison is strict."""
    cumulative = np.cumsum(weights)
    return int(np.searchsorted(cumulative / cumulative[-1], rng.random(), side="right"))


def log_prob(logits: Array, token: int) -> float:
    """The token's log-probability under the plain softmax of `logits`."""
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64)))


def _best(scores: Array) -> int:
    token = int(np.argmax(scores))  # argmax stops at a NaN
    if not np.isfinite(scores[token]):
        raise SpecserveError("the model's logits are not finite; if its dtype is float16, try bfloat16")
    return token


def _nucleus_size(weights: Doubles, top_p: float) -> int:
    total = weights.sum()
    # Tokens below this bound weigh under 1 - top_p together, so the nucleus has no need of them. Leaving
    # them out spares a sort of the whole vocabulary.
    candidates = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    return min(len(candidates), 1 + int(np.searchsorted(np.cumsum(candidates), top_p * total)))


def _keep_largest(weights: Doubles, scores: Array, count: int) -> None:
    """Zeroes all but `count` weights, in place. Among equal scores the lowest ids stay."""
    cut = np.partition(scores, -count)[-count]
    weights[scores < cut] = 0
    weights[np.flatnonzero(scores == cut)[count - np.count_nonzero(scores > cut) :]] = 0
