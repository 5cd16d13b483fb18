"""Which requests run, and how many of their tokens go into the next pass. No tensors."""

from collections import deque

from specserve.backends.base import BLOCK_SIZE, blocks_for
from specserve.backends.blocks import BlockPool, extend_hashes
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.engine.sequence import Sequence
from specserve.engine.states import States

_TURN = 8  # After so many admissions, a waiting background request goes ahead if none is running.
_FIRST_TOKENS = 256  # A request is admitted with blocks for so many tokens of its answer.
_HEADROOM = 128  # A running request keeps so many slots beyond its text, which is enough for any draft.
_SCORED_ROWS = 128  # So many rows of a pass may score a prompt, as each has the whole vocabulary's logits.

Work = dict[Sequence, int]  # A request has one row when it is decoding, and else a chunk of its prompt.


class Scheduler:
    """First come, first served, but background requests come after all others.

    A request takes blocks as its answer grows. When they run out, the latest arrival is preempted, and
    later reads its text again. Background requests also give way to waiting foreground ones. The oldest does
    not, and always gets a row, so they are not starved.
    """

    def __init__(
        self,
        num_blocks: int,
        max_num_seqs: int,
        prefill_budget: int,
        tree_slots: int = 0,
        enable_prefix_caching: bool = False,
        states: States | None = None,
    ) -> None:
        """A request gets `tree_slots` beyond its longest text, so that a tree stays whole up to the end."""
        self._tree_slots, self._states = tree_slots, states
        self.foreground: list[Sequence] = []
        self.background: list[Sequence] = []
        self.pool = BlockPool(num_blocks)
        self._enable_prefix_caching = enable_prefix_caching
        self.prefill_budget = prefill_budget
        self.chunk = prefill_budget  # While some request decodes, prompts get at most so many rows.
        self.max_num_seqs = max_num_seqs
        self._waiting: dict[bool, deque[Sequence]] = {False: deque(), True: deque()}  # by `is_background`
        self._passed_over = 0
        self.is_crowded = False  # The last `admit` left some waiting, and none has made room since.

    @property
    def running(self) -> list[Sequence]:
        return self.foreground + self.background

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.request.is_background].append(sequence)

    def admit(self, is_early: bool = False) -> list[Sequence]:
        """Returns the requests that have got their blocks, for the first time or after preemption.

        If it `is_early`, a pass is still running. So texts are about to grow, and none may be preempted.
        """
        if not self._grow(is_early):
            self.is_crowded = True
            return []
        admitted = []
        ahead, behind = self._waiting[False], self._waiting[True]
        while ahead or behind:
            is_due = bool(behind) and not self.background and self._passed_over >= _TURN
            queue = behind if is_due or not ahead else ahead
            if len(self.running) < self.max_num_seqs and self._allocate(queue[0]):
                sequence = queue.popleft()
                self._group(sequence).append(sequence)
                admitted.append(sequence)
                self._passed_over = self._passed_over + 1 if queue is ahead and behind else 0
            elif queue is ahead and len(self.background) > 1 and not is_early:
                self._preempt(self.background[-1])
            else:
                break  # Nobody overtakes, or a long request could wait for ever.
        self.is_crowded = bool(ahead or behind)
        return [sequence for sequence in admitted if sequence.block_table]

    def schedule(self, sequences: list[Sequence], most_rows: int | None = None) -> Work:
        batch, prefill, scored = {}, self.prefill_budget, _SCORED_ROWS
        if any(sequence.is_decoding for sequence in sequences):
            prefill = min(prefill, self.chunk)
        rows = len(sequences) + prefill if most_rows is None else most_rows
        for sequence in sequences:
            unread = [*sequence.checkpoints, len(sequence.tokens)][0] - sequence.num_computed
            count = min(rows, 1 if sequence.is_decoding else prefill, unread)
            if sequence.is_scoring:
                count = min(count, scored)
                scored -= count
            if count:
                batch[sequence] = count
                rows -= count
                prefill -= 0 if sequence.is_decoding else count
        return batch

    def remove(self, sequence: Sequence) -> None:
        waiting = self._waiting[sequence.request.is_background]
        (self._group(sequence) if sequence.block_table else waiting).remove(sequence)
        if self._states and sequence.block_table:
            self._states.pool.free([sequence.state])
        self.pool.free(sequence.block_table)
        sequence.block_table = []

    def withdraw(self, sequence: Sequence) -> None:
        """Removes a request that will be added again, and will then read its text anew."""
        self.remove(sequence)
        sequence.num_computed, self.is_crowded = 0, False

    def cache_blocks(self, sequence: Sequence) -> None:
        """Offers the blocks that the target has filled to later requests."""
        filled = min(sequence.num_computed // BLOCK_SIZE, len(self._hashes(sequence)))
        for index in range(sequence.num_cached_blocks, filled):
            self.pool.cache(sequence.block_table[index], sequence.block_hashes[index])
        sequence.num_cached_blocks = filled
        if self._states:
            self._states.save(sequence)

    def forget_prefixes(self) -> None:
        self.pool.evict_all()
        if self._states:
            self._states.pool.evict_all()

    def _allocate(self, sequence: Sequence) -> bool:
        hashes = self._hashes(sequence)
        if sequence.is_scoring:  # The cache holds no logits.
            hashes = hashes[: len(sequence.prompt_log_probs) // BLOCK_SIZE]
        num_shared = self.pool.count_cached(hashes)
        if self._states:
            if not self._states.pool.num_free:
                return False
            hashes = self._states.resumable(hashes[:num_shared])
        if claimed := self.pool.allocate(self._needed(sequence, _FIRST_TOKENS), hashes):
            sequence.block_table, sequence.num_cached_blocks = claimed
            sequence.num_computed = sequence.num_cached_blocks * BLOCK_SIZE
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            if self._states:
                self._states.start(sequence, num_shared)
        return bool(claimed)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        if self._enable_prefix_caching and sequence.request.cache_salt is not None:
            extend_hashes(sequence.block_hashes, sequence.tokens, sequence.request.cache_salt)
        return sequence.block_hashes

    def _grow(self, is_early: bool) -> bool:
        """The first in line never gives way, and the cache holds any one request, so one always advances."""
        headroom = _HEADROOM + (1 + MAX_DRAFT_TOKENS) * is_early
        for sequence in self.running:
            while sequence.block_table and len(sequence.block_table) < self._needed(sequence, headroom):
                if claimed := self.pool.allocate(1):
                    sequence.block_table += claimed[0]
                elif is_early:
                    return False
                else:
                    ahead, behind = self.foreground, self.background
                    self._preempt([*ahead[:1], *behind[:1], *ahead[1:], *behind[1:]][-1])
        return True

    def _needed(self, sequence: Sequence, ahead: int) -> int:
        length = min(sequence.max_length, len(sequence.tokens) + ahead)
        return min(blocks_for(length + self._tree_slots), self.pool.size)

    def _preempt(self, sequence: Sequence) -> None:
        self.withdraw(sequence)
        self._waiting[sequence.request.is_background].appendleft(sequence)

    def _group(self, sequence: Sequence) -> list[Sequence]:
        return self.background if sequence.request.is_background else self.foreground
