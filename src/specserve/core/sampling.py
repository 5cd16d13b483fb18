"""Turns logits into a token, for the target and for drafters alike."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from specserve.core.arrays import Array, Doubles, Floats, Ints
from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.grammar import Grammar
from specserve.core.runtime import Request, TopLogProbs
from specserve.core.thinking import ThinkingBudget

NOT_FINITE = "the model's logits are not finite; if its dtype is float16, try bfloat16"


class Sampler:
    """Holds one request's sampling options, history and randomness.

    `branch` is always the tokens between the committed text and the position asked about: a draft node's
    ancestors. So a node is treated just as it would be had those tokens been decoded one by one.
    """

    def __init__(self, request: Request, vocab_size: int, grammar: Grammar | None = None) -> None:
        self.options = request.sampling
        self.rng = np.random.default_rng()  # A seeded request never draws from this generator.
        self.key = self.rng.bit_generator.random_raw() if self.options.seed is None else self.options.seed
        self.vocab_size = vocab_size
        self._prompt = request.prompt
        self._stop_ids = list(request.stop_ids)
        self._output: list[int] = []
        self._noise: dict[int, Doubles] = {}  # The drafter and the target share each output position's noise.
        self._shared_until = 0  # A drafter has seen the noise of the positions before this.
        self.grammar, self._has_tools = grammar, bool(request.tools)
        self._thinking = ThinkingBudget(request.thinking) if request.thinking else None
        bias = request.logit_bias
        self.bias = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float64)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in request.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._ban_lengths = {len(start) for start in self._banned_after}

    @property
    def position(self) -> int:
        return len(self._output)

    @property
    def history(self) -> tuple[Array, Sequence[int]]:
        """The tokens that occur in the prompt, and the output."""
        return self._prompt_tokens, self._output

    @property
    def is_slow(self) -> bool:
        return bool(self.grammar and self.grammar.is_slow)

    @property
    def reads_history(self) -> bool:
        """Says whether two branches of one length may be treated differently."""
        may_think = self._thinking and not self._thinking.has_closed
        return bool(self.options.is_penalised or self._banned_after or self.grammar or may_think)

    @property
    def may_draw_ahead(self) -> bool:
        """Says whether a drafter may draw tokens of its own, for rejection sampling.

        Not while noise is outstanding. It has shaped a draft, and so where the last step ended. To drop it
        would make its use depend on its value, which biases the token. Nor under a guide, whose forced
        tokens are verified by matching.
        """
        is_free = self.options.seed is None and self._shared_until <= self.position and not self.grammar
        return self.options.temperature > 0 and is_free

    def commit(self, tokens: Sequence[int]) -> None:
        self._output += tokens
        if self.grammar:
            self.grammar.commit(tokens)
        if self._thinking:
            self._thinking.commit(tokens)
        self._noise = {at: noise for at, noise in self._noise.items() if at >= len(self._output)}

    def share_noise(self, depth: int) -> None:
        self._shared_until = max(self._shared_until, self.position + depth)

    def can_pick(self, branch: Sequence[int]) -> bool:
        """Returns False if the guide's mask is late. Call it before `pick` wherever `branch` is not empty."""
        return not self.grammar or self.grammar.fetch(branch)

    def forced(self, branch: tuple[int, ...]) -> Sequence[int]:
        """Returns the tokens that the guide forces after `branch`, as far as they are known in time."""
        return self.grammar.forced(branch) if self.grammar else ()

    def ends_at(self, token: int) -> bool:
        return token in self._stop_ids

    def pick(self, logits: Floats, branch: Sequence[int]) -> int:
        """Returns the next token. Ties go to the lowest id."""
        if self.options.temperature == 0:
            return _best(self.scores(logits, branch))
        return self.pick_from(self.probs(logits, branch), branch)

    def pick_from(self, probs: Doubles, branch: Sequence[int]) -> int:
        if self.options.seed is None and self.position + len(branch) >= self._shared_until:
            return draw(probs, self.rng)
        return int(np.argmax(probs / self._noise_after(branch)))  # This is Gumbel-max, with exponentials.

    def ranking(self, logits: Array, branch: Sequence[int], token_ids: Ints | None = None) -> Array:
        """Changes a drafter's logits so that the best is its guess at what `pick` will give.

        That takes the options and the shared noise. `token_ids` names a trimmed vocabulary's logits.
        """
        own = slice(None) if token_ids is None else token_ids
        if self.changes_logits(branch):
            whole = np.full(self.vocab_size, -np.inf, np.float32)
            whole[own] = logits
            logits = self._adjust(whole, branch)[own]
        options = self.options
        if options.temperature == 0:
            return logits
        # A flat distribution is all noise: past this temperature, more would only overflow.
        ranks: Array = logits - min(options.temperature, 1e6) * np.log(self._noise_after(branch)[own])
        if 0 < options.top_k < len(ranks):
            ranks[logits < np.partition(logits, -options.top_k)[-options.top_k]] = -np.inf
        return ranks

    def scores(self, logits: Floats, branch: Sequence[int]) -> Array:
        """Applies the options that come before temperature. At least one token is left."""
        if not self.changes_logits(branch):
            return logits
        scores = self._adjust(logits, branch)
        if scores.max() == -np.inf:
            raise self.dead_end()
        return scores

    def dead_end(self) -> InvalidRequest:
        used = {
            "tools" if self._has_tools else "guided_decoding_guide": self.grammar,
            "bad_words": self._banned_after,
            "min_tokens": self.options.min_tokens,
        }
        first, *others = [name for name, value in used.items() if value] or ["text_input"]
        return InvalidRequest(first, " and ".join(["no token is left to choose under it", *others]))

    def probs(self, logits: Floats, branch: Sequence[int]) -> Doubles:
        """Returns the distribution at a temperature above 0. Filters apply in transformers' order."""
        options = self.options
        scores = self.scores(logits, branch).astype(np.float64)
        with np.errstate(over="ignore"):  # A tiny temperature sends all but the best to -inf, as it should.
            weights: Doubles = np.exp((scores - scores[_best(scores)]) / options.temperature)
        if 0 < options.top_k < len(weights):
            _keep_largest(weights, scores, options.top_k)
        if options.top_p < 1:
            _keep_largest(weights, scores, _nucleus_size(weights, options.top_p))
        if options.min_p > 0:
            weights[weights < options.min_p] = 0  # The best token has weight 1.
        weights /= weights.sum()
        return weights

    def changes_logits(self, branch: Sequence[int]) -> bool:
        is_early = self.position + len(branch) < self.options.min_tokens
        return self.reads_history or is_early or len(self.bias[0]) > 0

    def allowed(self, branch: Sequence[int]) -> Array | None:
        """Returns a mask over the vocabulary, unless it would allow everything."""
        banned = list(self._stop_ids) if self.position + len(branch) < self.options.min_tokens else []
        for length in self._ban_lengths:  # As in transformers, a bad word may begin in the prompt.
            last = (*self._prompt[-length:], *self._output[-length:], *branch)[-length:] if length else ()
            banned += self._banned_after.get(last, [])
        guided = self.grammar.allowed(branch) if self.grammar else None
        close_id = self._thinking.close_id if self._thinking and self._thinking.is_spent(branch) else None
        if guided is None and close_id is None and not banned:
            return None
        mask = np.ones(self.vocab_size, bool) if guided is None else guided[: self.vocab_size]
        mask[banned] = False
        # A guide lets the reasoning close only between characters, so that may take a few tokens more.
        return np.arange(len(mask)) == close_id if close_id is not None and mask[close_id] else mask

    @cached_property
    def _prompt_tokens(self) -> Array:
        return np.unique(self._prompt)

    def _adjust(self, logits: Floats, branch: Sequence[int]) -> Doubles:
        scores = logits.astype(np.float64)
        scores[self.bias[0]] += self.bias[1]
        if self.options.is_penalised:
            self._penalise(scores, np.array([*self._output, *branch], np.int64))
        return scores if (mask := self.allowed(branch)) is None else np.where(mask, scores, -np.inf)

    def _penalise(self, scores: Doubles, output: Ints) -> None:
        options = self.options
        if options.repetition_penalty != 1:  # The prompt counts here, as in transformers.
            seen = np.union1d(self._prompt_tokens, output)
            penalty = options.repetition_penalty
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        written, counts = np.unique(output, return_counts=True)  # Only the answer counts, as in OpenAI's API.
        scores[written] -= options.presence_penalty + options.frequency_penalty * counts

    def _noise_after(self, branch: Sequence[int]) -> Doubles:
        self.share_noise(len(branch) + 1)
        if (position := self.position + len(branch)) not in self._noise:
            self._noise[position] = exponentials(self.key, position, self.vocab_size)
        return self._noise[position]


def exponentials(key: int, position: int, size: int) -> Doubles:
    """Philox is counter-based, so an entry depends on the key, the position and the id alone."""
    bits = np.random.Philox(key=key, counter=[0, position, 0, 0]).random_raw(size)
    noise: Doubles = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return noise


def draw(weights: Doubles, rng: np.random.Generator) -> int:
    """Draws a token in proportion to `weights`. The comparison is strict, so weight 0 is never drawn."""
    cumulative = np.cumsum(weights)
    return int(np.searchsorted(cumulative / cumulative[-1], rng.random(), side="right"))


def log_prob(logits: Array, token: int) -> float:
    """Returns the token's log-probability under the plain softmax of `logits`."""
    shifted = logits - logits.max()
    return float(shifted[token]) - float(np.log(np.exp(shifted).sum(dtype=np.float64)))


def top_log_probs(logits: Array, count: int) -> TopLogProbs:
    """Returns the `count` best tokens under the plain softmax of `logits`. Ties go to the lowest id."""
    count = min(count, len(logits))
    near = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    ids = near[np.argsort(-logits[near], kind="stable")[:count]]
    shifted = logits - logits.max()
    values = shifted[ids].astype(np.float64) - np.log(np.exp(shifted).sum(dtype=np.float64))
    return tuple(zip(ids.tolist(), values.tolist(), strict=True))


def _best(scores: Array) -> int:
    token = int(np.argmax(scores))  # A NaN wins argmax, so this finds any.
    if not np.isfinite(scores[token]):
        raise SpecserveError(NOT_FINITE)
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
