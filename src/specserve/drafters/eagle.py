"""Drafts with an EAGLE, EAGLE-3 or MTP head: a one-layer model that reads the target's hidden states."""

from collections.abc import Iterator, Sequence

from specserve.core.methods import DrafterConfig
from specserve.drafters.base import Branch, Candidate, DraftRequest, Query
from specserve.drafters.draft_model import ModelDrafter
from specserve.models.drafts.eagle import open_eagle
from specserve.models.drafts.mtp import open_mtp
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary


class EagleDrafter(ModelDrafter):
    reads_ahead = False
    _short_lag = 16  # A whole accepted run fits.
    _skipped = 1  # Its slot t pairs the target's state at t with token t + 1.

    @staticmethod
    def open(config: DrafterConfig, target: Network, tokenizer: Tokenizer) -> Network:
        if config.method == "mtp":
            return open_mtp(target)
        head = open_eagle(config.method, str(config.model), target, config.revision)
        return head.network(usable_vocabulary(tokenizer, target.spec))

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate] | None]:
        """A node's input is its parent's output, so each forced token takes a pass of its own."""
        while segments := [self._feed(q.request, first) for q in queries if (first := self._first_unread(q))]:
            self._model.forward(segments)
        return super().propose(queries)

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        """Even a right guess was cached with a guessed state, so it is read again with the target's own."""
        super().commit(request, ())

    def _first_unread(self, query: Query) -> list[Branch]:
        if query.branches[0] and self._cursors[query.request].committed < len(query.request.tokens):
            return [()]
        return self._unread(query.request, query.branches)[:1]

    def _readable(self, request: DraftRequest) -> int:
        return min(super()._readable(request), request.num_computed + 1)
