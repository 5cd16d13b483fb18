"""Drafts by prompt lookup."""

from collections.abc import Iterator, Sequence

from specserve.core.lookup import Predicted, look_up
from specserve.core.methods import NgramConfig
from specserve.drafters.base import Candidate, Drafter, DraftRequest, Query


class NgramDrafter(Drafter):
    def __init__(self, config: NgramConfig, loaded: None) -> None:
        self._lengths = config.prompt_lookup_min, config.prompt_lookup_max
        self._predictions: dict[DraftRequest, Predicted] = {}

    def start(self, request: DraftRequest, num_computed: int) -> None:
        if request.request.prediction and request not in self._predictions:
            self._predictions[request] = Predicted(request.request.prediction, len(request.request.prompt))

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate]]:
        for query in queries:
            predicted = self._predictions.get(query.request)
            find = predicted.look_up if predicted else look_up
            for branch in query.branches:
                match = find(query.text(branch), *self._lengths, query.max_depth - len(branch))
                chain: list[Candidate] = []
                for depth, token in reversed(list(enumerate(match.tokens))):
                    chain = [
                        Candidate(token, match.confidence(depth), chain, is_predicted=match.is_predicted)
                    ]
                yield chain

    def finish(self, request: DraftRequest) -> None:
        self._predictions.pop(request, None)
