"""Which request has which recurrent state, and which states are checkpoints of a prefix. No tensors.

A state cannot be cut back as a cache can, so a cached prefix is of use only up to a checkpoint. A request
leaves one where the prefix that it shares with earlier ones ends, and at its prompt's last two blocks, from
one of which a chat's next turn goes on. Checkpoints take the states that no request is using.
"""

from collections.abc import Callable

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.blocks import BlockPool
from specserve.engine.sequence import Sequence


class States:
    def __init__(self, size: int, copy: Callable[[int, int], None]) -> None:
        self.pool, self._copy = BlockPool(size), copy

    def resumable(self, hashes: list[bytes]) -> list[bytes]:
        """The hashes up to the last that has a checkpoint."""
        ends = (
            count for count in range(len(hashes), 0, -1) if self.pool.count_cached(hashes[count - 1 : count])
        )
        return hashes[: next(ends, 0)]

    def start(self, sequence: Sequence, num_shared: int) -> None:
        """Its `num_cached_blocks` must be resumable, and a state must be free."""
        done, last = sequence.num_cached_blocks, len(sequence.block_hashes)
        # This also counts as the checkpoint's use.
        source = self._take(sequence.block_hashes[done - 1 : done])
        self.pool.free([source])
        sequence.state = self._take([])  # With no other to spare, it takes the checkpoint itself.
        if done and sequence.state != source:
            self._copy(source, sequence.state)
        sequence.checkpoints = sorted(
            {count * BLOCK_SIZE for count in (num_shared, last - 1, last) if count > done}
        )

    def save(self, sequence: Sequence) -> None:
        if sequence.checkpoints[:1] == [sequence.num_computed]:
            block_hash = sequence.block_hashes[sequence.checkpoints.pop(0) // BLOCK_SIZE - 1]
            if self.pool.num_free and not self.pool.count_cached([block_hash]):
                self._copy(sequence.state, kept := self._take([]))
                self.pool.cache(kept, block_hash)
                self.pool.free([kept])

    def _take(self, hashes: list[bytes]) -> int:
        claimed = self.pool.allocate(1, hashes)
        assert claimed
        return claimed[0][0]
