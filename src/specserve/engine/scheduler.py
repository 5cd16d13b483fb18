"""Which requests run, and how many of their tokens go into the next pass. No tensors."""

from collections import deque
from typing import NamedTuple

from specserve.backends.base import blocks_for
from specserve.engine.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    num_tokens: int  # 1 when decoding, else a chunk of the prompt


class Scheduler:
    """First come, first served.

    A request is admitted with all the blocks that it could need, so a running one never runs out.
    """

    def __init__(self, num_blocks: int, max_num_seqs: int, prefill_budget: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.total_blocks = num_blocks
        self.prefill_budget = prefill_budget
        # A stack, so that blocks which already have memory behind them are used again first.
        self.free_blocks = list(reversed(range(num_blocks)))
        self._max_num_seqs = max_num_seqs

    def schedule(self) -> list[Work]:
        self._admit()
        batch, budget = [], self.prefill_budget
        for sequence in self.running:
            if sequence.is_decoding:
                batch.append(Work(sequence, 1))
            elif budget:
                batch.append(Work(sequence, min(budget, len(sequence.tokens) - sequence.num_cached)))
                budget -= batch[-1].num_tokens
        return batch

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.free_blocks += reversed(sequence.blocks)
        sequence.blocks = []

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_num_seqs:
            needed = blocks_for(self.waiting[0].max_length)
            if needed > len(self.free_blocks):
                break  # nobody overtakes, or a long request could wait for ever
            sequence = self.waiting.popleft()
            sequence.blocks = [self.free_blocks.pop() for _ in range(needed)]
            self.running.append(sequence)
