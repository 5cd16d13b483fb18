"""Which requests run, and how many of their tokens go into the next pass. No tensors."""

from collections import deque
from typing import NamedTuple

from specserve.backends.base import BLOCK_SIZE, blocks_for
from specserve.engine.blocks import BlockPool, extend_keys
from specserve.engine.sequence import Sequence

_TURN = 8  # admissions after which a waiting background request goes ahead, if none is running
_FIRST_TOKENS = 256  # a request is admitted with blocks for so many tokens of its answer
_HEADROOM = 128  # slots that a running one keeps beyond its text: enough for any draft


class Work(NamedTuple):
    sequence: Sequence
    num_tokens: int  # 1 when decoding, else a chunk of the prompt


class Scheduler:
    """First come, first served, but background requests come after all others.

    A request takes blocks as its answer grows. When they run out, the latest arrival gives up its place, and
    later reads its text again. Background requests also give way to waiting foreground ones. The oldest does
    not, and always gets a row, so they are not starved.
    """

    def __init__(
        self,
        num_blocks: int,
        max_num_seqs: int,
        prefill_budget: int,
        tree_slots: int = 0,
        keeps_prefixes: bool = False,
    ) -> None:
        """A request gets `tree_slots` beyond its longest text, so that a tree stays whole up to the end."""
        self._tree_slots = tree_slots
        self.foreground: list[Sequence] = []
        self.background: list[Sequence] = []
        self.pool = BlockPool(num_blocks)
        self._keeps_prefixes = keeps_prefixes
        self.prefill_budget = prefill_budget
        self.max_num_seqs = max_num_seqs
        self._waiting: dict[bool, deque[Sequence]] = {False: deque(), True: deque()}  # by `is_background`
        self._passed_over = 0
        self.is_crowded = False  # the last `admit` left some waiting, and none has made room since

    @property
    def running(self) -> list[Sequence]:
        return self.foreground + self.background

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.request.is_background].append(sequence)

    def admit(self) -> list[Sequence]:
        """Returns the requests that had to give way."""
        preempted = self._grow()
        ahead, behind = self._waiting[False], self._waiting[True]
        while ahead or behind:
            is_due = bool(behind) and not self.background and self._passed_over >= _TURN
            queue = behind if is_due or not ahead else ahead
            if len(self.running) < self.max_num_seqs and self._place(queue[0]):
                sequence = queue.popleft()
                self._group(sequence).append(sequence)
                self._passed_over = self._passed_over + 1 if queue is ahead and behind else 0
            elif queue is ahead and len(self.background) > 1:
                preempted.append(self._preempt(self.background[-1]))
            else:
                break  # nobody overtakes, or a long request could wait for ever
        self.is_crowded = bool(ahead or behind)
        return preempted

    def schedule(self, sequences: list[Sequence], most_rows: int | None = None) -> list[Work]:
        batch, prefill = [], self.prefill_budget
        rows = len(sequences) + prefill if most_rows is None else most_rows
        for sequence in sequences:
            count = min(
                rows, 1 if sequence.is_decoding else prefill, len(sequence.tokens) - sequence.num_cached
            )
            if count:
                batch.append(Work(sequence, count))
                rows -= count
                prefill -= 0 if sequence.is_decoding else count
        return batch

    def remove(self, sequence: Sequence) -> None:
        (self._group(sequence) if sequence.blocks else self._waiting[sequence.request.is_background]).remove(
            sequence
        )
        self.pool.release(sequence.blocks)
        sequence.blocks = []

    def withdraw(self, sequence: Sequence) -> None:
        """`remove`, for one that will be added again and then read its text anew."""
        self.remove(sequence)
        sequence.num_cached, self.is_crowded = 0, False

    def keep_prefix(self, sequence: Sequence) -> None:
        """Offers the blocks that the target has filled to later requests."""
        filled = min(sequence.num_cached // BLOCK_SIZE, len(self._keys(sequence)))
        for index in range(sequence.num_kept, filled):
            self.pool.keep(sequence.blocks[index], sequence.keys[index])
        sequence.num_kept = filled

    def _place(self, sequence: Sequence) -> bool:
        if claimed := self.pool.claim(self._needed(sequence, _FIRST_TOKENS), self._keys(sequence)):
            sequence.blocks, sequence.num_kept = claimed
            sequence.num_cached, sequence.drafted_blocks = sequence.num_kept * BLOCK_SIZE, {}
            if sequence.num_reused is None:
                sequence.num_reused = sequence.num_cached
        return bool(claimed)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        if self._keeps_prefixes and sequence.request.cache_salt is not None:
            extend_keys(sequence.keys, sequence.tokens, sequence.request.cache_salt)
        return sequence.keys

    def _grow(self) -> list[Sequence]:
        """The first in line never gives way, and the cache holds any one request, so one always advances."""
        preempted = []
        for sequence in self.running:
            while sequence.blocks and len(sequence.blocks) < self._needed(sequence, _HEADROOM):
                if claimed := self.pool.claim(1):
                    sequence.blocks += claimed[0]
                else:
                    in_line = (
                        self.foreground[:1] + self.background[:1] + self.foreground[1:] + self.background[1:]
                    )
                    preempted.append(self._preempt(in_line[-1]))
        return preempted

    def _needed(self, sequence: Sequence, ahead: int) -> int:
        length = min(sequence.max_length, len(sequence.tokens) + ahead)
        return min(blocks_for(length + self._tree_slots), self.pool.size)

    def _preempt(self, sequence: Sequence) -> Sequence:
        self.withdraw(sequence)
        self._waiting[sequence.request.is_background].appendleft(sequence)
        return sequence

    def _group(self, sequence: Sequence) -> list[Sequence]:
        return self.background if sequence.request.is_background else self.foreground
