"""Drafts with an EAGLE or EAGLE-3 head: a one-layer model that reads the target's hidden states."""

from collections.abc import Sequence

from specserve.drafters.draft_model import ModelDrafter
from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget


class EagleDrafter(ModelDrafter):
    _short_lag = 16  # a whole accepted run
    _skipped = 1  # its slot t pairs the target's state at t with token t + 1

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        trees = super().propose(asks, budget, catch_up_rows)
        for ask in asks:
            # Even a right guess was cached with a guessed feature. It is read again with the target's own.
            self._cursors[ask.request_id].drop_guesses()
        return trees

    def _readable(self, ask: Ask) -> int:
        return min(super()._readable(ask), ask.num_cached + 1)
