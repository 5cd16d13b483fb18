"""Drafts with DFlash or DSpark. One pass gives every depth's logits, and the tree grows from those."""

from collections.abc import Iterator, Sequence

import numpy as np

from specserve.backends.base import BLOCK_SIZE, Segment
from specserve.core.arrays import Floats
from specserve.core.errors import ConfigError
from specserve.core.methods import DrafterConfig
from specserve.drafters.base import Candidate, DraftRequest, LoadedModel, Query
from specserve.drafters.draft_model import ModelDrafter
from specserve.drafters.logits import candidates, candidates_by_depth
from specserve.models.drafts.dflash import open_dflash
from specserve.models.drafts.dflash_config import read_block
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary
from specserve.policy.cost import PassCost


class BlockDrafter(ModelDrafter):
    is_parallel, reads_ahead = True, False
    _short_lag = 17  # The anchor and a whole accepted block fit.

    @staticmethod
    def open(config: DrafterConfig, target: Network, tokenizer: Tokenizer) -> Network:
        size = usable_vocabulary(tokenizer, target.spec)
        network = open_dflash(config.method, str(config.model), target, size, config.revision)
        if config.length > (depth := read_block(network.checkpoint).depth):
            raise ConfigError(
                f"{config.method} num_speculative_tokens: {network.name!r} drafts at most {depth}"
            )
        return network

    def __init__(self, config: DrafterConfig, loaded: LoadedModel) -> None:
        super().__init__(config, loaded)
        self._block, self._markov = read_block(loaded.network.checkpoint), loaded.companion
        self.max_depth = self._block.depth
        # A token of the text needs only its keys and values, which are about a tenth of a row's work.
        self.prefill_share = 0.1 / self._block.block_size
        self._logits: dict[DraftRequest, Floats] = {}  # [depths, vocabulary], for this step

    def price(self, by_rows: PassCost) -> PassCost:
        return PassCost({count: by_rows(count * self._block.block_size) for count in (1, 2, 4, 8)})

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate] | None]:
        if new := [query for query in queries if query.request not in self._logits]:
            segments = [self._first_pass(query.request) for query in new]
            ends = np.cumsum([segment.num_logits for segment in segments[:-1]], dtype=int)
            parts = np.split(self._model.forward(segments), ends)
            self._logits |= {query.request: part for query, part in zip(new, parts, strict=True)}
        if not self._markov:
            for query in queries:
                logits = self._logits[query.request][: query.max_depth]
                yield from candidates_by_depth(logits, query, self._token_ids)
        elif nodes := [(query, branch) for query in queries for branch in query.branches]:
            previous = [(branch or query.request.tokens)[-1] for query, branch in nodes]
            biases = self._markov.forward([Segment([token], 0, [0], 1) for token in previous])
            for (query, branch), bias in zip(nodes, biases, strict=True):
                row = self._logits[query.request][len(branch)] + bias
                yield candidates(row, query, branch, self._token_ids)

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        self._logits.pop(request, None)

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._logits.pop(request, None)

    def _readable(self, request: DraftRequest) -> int:
        return min(super()._readable(request), request.num_computed)

    def _first_pass(self, request: DraftRequest) -> Segment:
        """Its rows see each other, so even a shallow draft gets the whole block that it was trained on.

        vLLM shortens the block instead. Here only the end of an answer or of the context does.
        """
        text, block = self._read(request, len(request.tokens) - 1), self._block
        room = min(len(request.block_table) * BLOCK_SIZE, self.max_model_len) - len(request.tokens)
        masks = [block.mask_token_id] * min(block.block_size - 1, room)
        tokens, chain = [*text.tokens, request.tokens[-1], *masks], range(-1, len(masks))
        return Segment(tokens, text.start, request.block_table, len(masks) + block.sample_from_anchor, chain)
