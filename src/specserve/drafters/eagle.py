"""Drafts with an EAGLE or EAGLE-3 head: a one-layer model that reads the target's hidden states."""

from collections.abc import Sequence

from specserve.core.methods import DrafterConfig
from specserve.drafters.base import DraftRequest
from specserve.drafters.draft_model import ModelDrafter
from specserve.models.drafts.eagle import open_eagle
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary


class EagleDrafter(ModelDrafter):
    _short_lag = 16  # A whole accepted run fits.
    _skipped = 1  # Its slot t pairs the target's state at t with token t + 1.

    @staticmethod
    def open(config: DrafterConfig, target: Network, tokenizer: Tokenizer) -> Network:
        head = open_eagle(config.method, str(config.model), target, config.revision)
        return head.network(usable_vocabulary(tokenizer, target.spec))

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        """Even a right guess was cached with a guessed state, so it is read again with the target's own."""
        super().commit(request, ())

    def _readable(self, request: DraftRequest) -> int:
        return min(super()._readable(request), request.num_computed + 1)
