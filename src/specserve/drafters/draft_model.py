"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from specserve.backends.base import Model, Segment
from specserve.core.arrays import Floats, Ints
from specserve.core.draft import ROOT
from specserve.drafters.growth import grow
from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget
from specserve.policy.cost import PassCost


@dataclass
class _Cursor:
    """What the draft model's cache holds for a request: committed tokens, then a tree of guesses."""

    committed: int = 0
    guessed: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # of each guess, among the guesses
    places: dict[int, int] = field(default_factory=dict)  # for each node that was fed, which guess it is

    def keep_right_guesses(self, tokens: Sequence[int]) -> None:
        """Those that lie in order, which is the likeliest path. Others would have to be moved."""
        # Never the last token: it has to be fed, since its logits start the draft.
        written = zip(self.guessed, self.parents, tokens[self.committed : -1], strict=False)
        for at, (guess, parent, token) in enumerate(written):
            if (guess, parent) != (token, at - 1):
                break
            self.committed += 1
        self.drop_guesses()

    def drop_guesses(self) -> None:
        self.guessed, self.parents, self.places = [], [], {ROOT: ROOT}


class ModelDrafter:
    _short_lag = 8  # so few tokens ride along with the first pass of a draft, outside the catch-up rows
    _skipped = 0  # tokens at the start of a text that the model never reads

    def __init__(self, model: Model, window: int, cost: PassCost, token_ids: Ints | None = None) -> None:
        """`token_ids` is the model's vocabulary, if that is trimmed."""
        self.window = window
        self.cost: PassCost | None = cost
        self._model = model
        self._token_ids = token_ids
        self._cursors: dict[str, _Cursor] = {}

    def lag(self, request_id: str, num_tokens: int) -> int:
        cursor = self._cursors.get(request_id, _Cursor())
        return max(0, num_tokens - cursor.committed - len(cursor.guessed) - self._short_lag)

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        assert self.cost
        self._catch_up(asks, catch_up_rows)
        trees = [Tree(ask) for ask in asks]
        ready = [
            tree
            for tree in trees
            if tree.ask.permit.depth and not self.lag(tree.ask.request_id, len(tree.ask.tokens))
        ]
        grow(ready, self._expand, self.cost, budget, self._token_ids)
        return trees

    def num_filled(self, request_id: str) -> int:
        cursor = self._cursors.get(request_id)
        return cursor.committed - self._skipped if cursor else 0

    def resume(self, request_id: str, num_filled: int, num_tokens: int) -> None:
        self._cursors[request_id] = _Cursor(min(num_filled + self._skipped, num_tokens - 1))

    def release(self, request_id: str) -> None:
        self._cursors.pop(request_id, None)

    def release_cache(self, kept: Collection[int]) -> None:
        self._model.release_cache(kept)

    def _catch_up(self, asks: Sequence[Ask], rows: int) -> None:
        segments = []
        for ask in sorted(asks, key=lambda ask: not ask.permit.depth):  # those who wait for a draft first
            cursor = self._cursors.setdefault(ask.request_id, _Cursor(self._skipped))
            cursor.keep_right_guesses(ask.tokens)
            count = min(rows, self._readable(ask) - cursor.committed)
            if count > 0 and self.lag(ask.request_id, len(ask.tokens)):
                segments.append(self._read(ask, cursor.committed + count, num_logits=0))
                rows -= count
        if segments:
            self._model.forward(segments)

    def _readable(self, ask: Ask) -> int:
        """How far it may catch up. The last token is left, since its logits start the draft."""
        return len(ask.tokens) - 1

    def _read(self, ask: Ask, stop: int, num_logits: int) -> Segment:
        cursor = self._cursors[ask.request_id]
        start, cursor.committed = cursor.committed, stop
        return Segment(ask.tokens[start:stop], start - self._skipped, ask.blocks, num_logits)

    def _expand(self, chosen: Mapping[Tree, list[int]]) -> Floats:
        return self._model.forward([self._feed(tree, nodes) for tree, nodes in chosen.items()])

    def _feed(self, tree: Tree, nodes: list[int]) -> Segment:
        ask, cursor = tree.ask, self._cursors[tree.ask.request_id]
        if nodes == [ROOT]:
            return self._read(ask, len(ask.tokens), num_logits=1)
        start = cursor.committed - self._skipped + len(cursor.guessed)
        for node in nodes:
            cursor.places[node] = len(cursor.guessed)
            cursor.guessed.append(tree[node].token)
            cursor.parents.append(cursor.places[tree[node].parent])
        return Segment(cursor.guessed[-len(nodes) :], start, ask.blocks, len(nodes), tuple(cursor.parents))
