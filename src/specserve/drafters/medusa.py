"""Drafts with Medusa heads. Head k guesses at depth k + 1, from the target's last hidden state alone."""

from collections.abc import Iterator, Sequence

from specserve.backends.base import Segment
from specserve.core.arrays import Floats
from specserve.core.methods import MedusaConfig
from specserve.drafters.base import Answers, Candidate, Drafter, DraftRequest, LoadedModel, Query
from specserve.drafters.logits import candidates_by_depth
from specserve.drafters.whole import propose_whole
from specserve.models.drafts.medusa import open_medusa
from specserve.models.graph import Stack
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary


class MedusaDrafter(Drafter):
    is_parallel = True

    @staticmethod
    def open(config: MedusaConfig, target: Network, tokenizer: Tokenizer) -> Network:
        layers = config.medusa_num_layers if "medusa_num_layers" in config.model_fields_set else None
        head = open_medusa(config.model, target, config.length, layers, config.revision)
        return head.network(usable_vocabulary(tokenizer, target.spec))

    def __init__(self, config: MedusaConfig, loaded: LoadedModel) -> None:
        self._model, self._token_ids = loaded.model, loaded.network.token_ids
        self.max_depth = len(loaded.network.graph.find(Stack)[0].parts)
        self._logits: dict[DraftRequest, Floats] = {}  # [heads, vocabulary], for this step
        self._choices, self.grower = (
            config.choices,
            loaded.grower_of and loaded.grower_of(self._token_ids, True),
        )

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate] | None]:
        if new := [query.request for query in queries if query.request not in self._logits]:
            logits = self._model.forward(list(map(_segment, new)))
            self._logits |= dict(zip(new, logits.reshape(len(new), self.max_depth, -1), strict=True))
        for query in queries:
            yield from candidates_by_depth(self._logits[query.request], query, self._token_ids)

    def propose_whole(self, queries: Sequence[Query]) -> Answers:
        assert self.grower
        return propose_whole(self.grower, queries, _segment, False, True, self._choices)

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        self.finish(request)

    def finish(self, request: DraftRequest) -> None:
        self._logits.pop(request, None)


def _segment(request: DraftRequest) -> Segment:
    return Segment([0], request.num_computed - 1, request.block_table, 1)
