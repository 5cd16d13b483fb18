"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from specserve.backends.base import Segment
from specserve.core.methods import DrafterConfig
from specserve.drafters.base import Answers, Branch, Candidate, Drafter, DraftRequest, LoadedModel, Query
from specserve.drafters.logits import candidates
from specserve.drafters.whole import propose_whole
from specserve.models.drafts.draft_model import open_draft_model
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary


@dataclass
class _Cursor:
    """The draft model's cache holds so many committed tokens of a request, and then a tree of guesses."""

    committed: int
    guesses: dict[Branch, int] = field(default_factory=dict)  # Each has its place in the order of slots.


class ModelDrafter(Drafter):
    reads_ahead = True
    _short_lag = 8  # So few tokens ride along with the first pass of a draft, and need no prefill.
    _skipped = 0  # The model never reads so many tokens at the start of a text.

    @staticmethod
    def open(config: DrafterConfig, target: Network, tokenizer: Tokenizer) -> Network:
        return open_draft_model(config, tokenizer, usable_vocabulary(tokenizer, target.spec))

    def __init__(self, config: DrafterConfig, loaded: LoadedModel) -> None:
        self._model, self._token_ids = loaded.model, loaded.network.token_ids
        self.max_model_len = loaded.max_positions
        self._cursors: dict[DraftRequest, _Cursor] = {}
        self._choices = config.choices
        if loaded.grower_of:  # The guesses are then unknown here, so a whole accepted run is read again.
            self.grower = loaded.grower_of(self._token_ids, self.is_parallel)
            self._short_lag = max(self._short_lag, 16)

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate] | None]:
        logits = iter(self._model.forward([self._feed(query.request, query.branches) for query in queries]))
        for query in queries:
            for branch, row in zip(query.branches, islice(logits, len(query.branches)), strict=True):
                yield candidates(row, query, branch, self._token_ids)

    def propose_whole(self, queries: Sequence[Query]) -> Answers:
        assert self.grower
        return propose_whole(
            self.grower, queries, self._first_pass, self._token_ids is None, self.is_parallel, self._choices
        )

    def start(self, request: DraftRequest, num_computed: int) -> None:
        committed = min(num_computed + self._skipped, len(request.tokens) - 1)
        self._cursors[request] = _Cursor(max(committed, self._skipped))

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        """Keeps the right guesses that lie in order, as the likeliest do. Others would have to be moved."""
        cursor, count = self._cursors[request], 0
        # The last token is never kept, since its logits start the next draft.
        while count < len(tokens) - 1 and cursor.guesses.get(tuple(tokens[: count + 1])) == count:
            count += 1
        self._cursors[request] = _Cursor(cursor.committed + count)

    def finish(self, request: DraftRequest) -> None:
        self._cursors.pop(request, None)

    def lag(self, request: DraftRequest) -> int:
        return max(0, len(request.tokens) - self._cursors[request].committed - self._short_lag)

    def prefill(self, requests: Sequence[DraftRequest], max_rows: int) -> None:
        segments = []
        for request in filter(self.lag, requests):
            committed = self._cursors[request].committed
            if (count := min(max_rows, self._readable(request) - committed)) > 0:
                segments.append(self._read(request, committed + count))
                max_rows -= count
        if segments:
            self._model.forward(segments)

    def num_computed(self, request: DraftRequest) -> int:
        return self._cursors[request].committed - self._skipped

    def release_cache(self, kept: Collection[int]) -> None:
        self._model.release_cache(kept)

    def _first_pass(self, request: DraftRequest) -> Segment:
        return self._feed(request, [()])

    def _readable(self, request: DraftRequest) -> int:
        """How far it may catch up. The last token is left, since its logits start the draft."""
        return len(request.tokens) - 1

    def _read(self, request: DraftRequest, stop: int) -> Segment:
        start, self._cursors[request] = self._cursors[request].committed, _Cursor(stop)
        return Segment(request.tokens[start:stop], start - self._skipped, request.block_table, 0)

    def _unread(self, request: DraftRequest, branches: Sequence[Branch]) -> list[Branch]:
        """Returns the ancestors that were never asked about, as a guide has forced what follows them."""
        ancestors = dict.fromkeys(branch[:depth] for branch in branches for depth in range(1, len(branch)))
        guesses = self._cursors[request].guesses
        return [each for each in ancestors if each not in guesses and each not in branches]

    def _feed(self, request: DraftRequest, branches: Sequence[Branch]) -> Segment:
        cursor = self._cursors[request]
        start, text = self.num_computed(request) + len(cursor.guesses), request.tokens[cursor.committed :]
        new, guesses = [*self._unread(request, branches), *filter(None, branches)], cursor.guesses
        cursor.committed = len(request.tokens)
        guesses.update({branch: slot for slot, branch in enumerate(new, len(guesses))})
        parents = tuple(guesses.get(branch[:-1], -1) for branch in guesses)
        return Segment(
            text + [branch[-1] for branch in new], start, request.block_table, len(branches), parents
        )
