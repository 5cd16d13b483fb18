"""Drafts with a model of another vocabulary. Its guesses become bytes, and those the target's tokens.

The two split a text at different places. A guess may merge with the token before it, as the "2" of "12"
does, so a likely token is offered only once the model has been asked what follows it. That answer is kept,
and the next level starts from it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from specserve.backends.blocks import BlockPool
from specserve.core.errors import SpecserveError
from specserve.core.methods import MAX_DRAFT_TOKENS, DrafterConfig
from specserve.drafters.base import Answers, Branch, Candidate, Drafter, DraftRequest, LoadedModel, Query
from specserve.drafters.logits import candidates, top_k
from specserve.drafters.own_text import OwnText, Path
from specserve.drafters.translation import translate
from specserve.drafters.whole import grow, order
from specserve.models.drafts.draft_model import open_foreign_model
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer
from specserve.models.vocabulary import Vocabulary

_SHORT_LAG = 24  # So few tokens ride along with the first pass of a draft, and need no prefill.
_GUESSES = 12  # So many of the model's best tokens are translated.
_LIKELY = 0.25
_MOST_MERGES = 3
_WORD = re.compile(rb" [a-z]+")  # Such a token seldom turns out to start a longer one, as a name's may.

Chances = dict[int, float]  # The keys are the target's tokens.


@dataclass
class _Fork:
    """Holds what may follow a branch."""

    query: Query
    branch: Branch
    chances: Chances = field(default_factory=dict)
    settled: set[int] = field(default_factory=set)  # These have lost the share that merges into others.


class TextDrafter(Drafter):
    @staticmethod
    def open(config: DrafterConfig, target: Network, tokenizer: Tokenizer) -> Network:
        return open_foreign_model(config, tokenizer)

    def __init__(self, config: DrafterConfig, loaded: LoadedModel) -> None:
        assert loaded.target
        self._model, self._loaded, self._pool = loaded.model, loaded, BlockPool(loaded.num_blocks)
        self._own = Vocabulary(Tokenizer(loaded.network.checkpoint), loaded.network.spec.vocab_size)
        self._target = Vocabulary(*loaded.target)
        self._texts: dict[DraftRequest, OwnText] = {}
        self._tags: dict[DraftRequest, list[int]] = {}  # A guided request has those in its prompt.
        self._translate = lru_cache(2**14)(self._first_token)
        if (
            loaded.grower_of
        ):  # The request's options and noise for a token are those of its first in the target.
            firsts = [next(iter(self._target.encode(each)), 0) for each in self._own.spellings]
            self.grower = loaded.grower_of(np.array(firsts), False)

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate] | None]:
        forks = [_Fork(query, branch) for query in queries for branch in query.branches]
        self._read((fork.query.request, fork.branch) for fork in forks)
        for fork in forks:
            fork.chances = self._guess(fork.query, fork.branch)[0]
        for _ in range(_MOST_MERGES):
            self._merge(forks)
        for fork in forks:
            self._add_tags(fork)
        return map(_candidates, forks)

    def propose_whole(self, queries: Sequence[Query]) -> Answers:
        """The tree is grown in the model's own tokens, and translated afterwards."""
        assert self.grower
        orders = {}
        for query in queries:
            text, (forced,) = self._texts[query.request], query.branches
            text.make_room(MAX_DRAFT_TOKENS + len(forced))
            if fed := text.feed([text.path(self._target.text(forced))]):
                depth = min(query.max_depth - len(forced), self._loaded.max_positions - fed[0].end + 1)
                orders[query.request] = order(query, fed[0], False)._replace(
                    depth=depth, has_read_forced=True
                )
        grown = grow(self.grower, [*orders.values()], True) if orders else iter(())
        return (
            translate(next(grown), query, self._own, self._target) if query.request in orders else []
            for query in queries
        )

    def start(self, request: DraftRequest, num_computed: int) -> None:
        if request not in self._texts:
            ids = [token for token in request.request.draft_prompt if token < len(self._own.spellings)]
            salt = request.request.cache_salt if self._loaded.caches_prefixes else None
            padded = [*self._own.encode(b"\n") * (2 - len(ids)), *ids]
            self._texts[request] = OwnText(padded, self._own, self._pool, self._loaded.max_positions, salt)
            if request.sampler.grammar:
                self._tags[request] = self._target.tags_in(request.tokens)

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        self._texts[request].extend(self._target.text(tokens))

    def finish(self, request: DraftRequest) -> None:
        self._tags.pop(request, None)
        if text := self._texts.pop(request, None):
            text.release()

    def lag(self, request: DraftRequest) -> int:
        return max(0, self._texts[request].num_unread - _SHORT_LAG)

    def prefill(self, requests: Sequence[DraftRequest], max_rows: int) -> None:
        for request, text in self._texts.items():
            if not request.block_table:  # It was preempted, and those that run may need its blocks.
                text.release()
        segments = []
        # It must keep up with the target, for which the prompt may be fewer tokens.
        max_rows += max_rows // 2
        for request in filter(self.lag, requests):
            if max_rows and (segment := self._texts[request].catch_up(max_rows)) and segment.tokens:
                segments.append(segment)
                max_rows -= len(segment.tokens)
        if segments:
            self._model.forward(segments)

    def release_cache(self, kept: Collection[int]) -> None:
        if not kept:
            self._pool.evict_all()
        self._model.release_cache(self._pool.kept)

    def _merge(self, forks: list[_Fork]) -> None:
        """Moves a share of each likely token's chance to the longer tokens that it may turn out to start."""
        likely = [
            (fork, token)
            for fork in forks
            for token, chance in fork.chances.items()
            if chance >= _LIKELY and token not in fork.settled
            if not _WORD.fullmatch(self._target.spellings[token])
        ]
        self._read((fork.query.request, (*fork.branch, token)) for fork, token in likely)
        for fork, token in likely:
            fork.settled.add(token)
            chance = fork.chances[token]
            for longer, share in self._guess(fork.query, (*fork.branch, token))[1].items():
                fork.chances[token] -= chance * share
                fork.chances[longer] = fork.chances.get(longer, 0) + chance * share

    def _add_tags(self, fork: _Fork) -> None:
        """The model spells a tag in pieces. The guide's mask tells which tag a first piece stands for."""
        guesses, spellings = fork.chances.items(), self._target.spellings
        fork.chances |= {
            tag: sum(chance for token, chance in guesses if spellings[tag].startswith(spellings[token]))
            for tag in self._tags.get(fork.query.request, ())
        }

    def _read(self, branches: Iterable[tuple[DraftRequest, Branch]]) -> None:
        paths: dict[OwnText, list[Path]] = defaultdict(list)
        for request, branch in branches:
            paths[self._texts[request]].append(self._texts[request].path(self._target.text(branch)))
        if work := [(text, *fed) for text in paths if (fed := text.feed(paths[text]))]:
            logits = self._model.forward([segment for _, segment, _ in work])
            if not math.isfinite(logits.max()):
                raise SpecserveError("the draft model's logits are not finite")
            rows = iter(logits)
            for text, _, answered in work:
                text.logits.update(zip(answered, rows, strict=False))

    def _guess(self, query: Query, branch: Branch) -> tuple[Chances, Chances]:
        """Returns the tokens that may follow the branch, and those that may replace its last one."""
        text, sampler = self._texts[query.request], query.request.sampler
        path, previous = text.path(self._target.text(branch)), (branch or query.request.tokens)[-1]
        if path not in text.logits:  # The cache had no room.
            return {}, {}
        # The request's options or noise may favour a token that the model finds unlikely.
        is_wide = query.is_shaped or sampler.reads_history or sampler.options.temperature > 0
        # The text may end inside one of the model's tokens, as a line break does before an indent.
        rivals, length = self._own.starting_with(path[-1]), len(self._own.spellings[path[-1]])
        ending = dict(top_k(text.logits[path[:-1]][rivals], _GUESSES, is_wide))
        ends_here = total = ending.pop(0, 0.01)
        following: Chances = defaultdict(float)
        merged: Chances = defaultdict(float)
        for at, chance in ending.items():
            token, is_merged = self._translate(previous, self._own.spellings[rivals[at]][length:])
            if token is not None and not is_merged:
                following[token] += chance
                total += chance
        for own, chance in top_k(text.logits[path], _GUESSES, is_wide):
            token, is_merged = self._translate(previous, self._own.text([own]))
            if token is not None:
                (merged if is_merged else following)[token] += ends_here * chance
        unmerged = max(total - sum(merged.values()), 1e-9)
        return _shares(following, unmerged), _shares(merged, total)

    def _first_token(self, previous: int, text: bytes) -> tuple[int | None, bool]:
        """Returns the target's first token for the text, and whether that takes the place of `previous`."""
        before = self._target.text([previous])
        if self._target.encode(before) != (previous,):  # It stands alone, as a special token does.
            return next(iter(self._target.encode(text)), None), False
        first, second, *_ = *self._target.encode(before + text), None, None
        return (second, False) if first == previous else (first, True)


def _shares(chances: Chances, total: float) -> Chances:
    return {token: min(chance / total, 1) for token, chance in chances.items()}


def _candidates(fork: _Fork) -> list[Candidate] | None:
    if not (chances := {token: chance for token, chance in fork.chances.items() if chance > 1e-9}):
        return []
    logits, known = np.log(np.array(list(chances.values()), np.float32)), min(sum(chances.values()), 1)
    found = candidates(logits, fork.query, fork.branch, np.array(list(chances)))
    return found and [each._replace(confidence=each.confidence * known) for each in found]
