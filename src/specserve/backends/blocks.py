"""The KV cache's blocks: which are free, and which hold a prefix that a later request can use. No tensors."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from specserve.backends.base import BLOCK_SIZE


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], salt: str) -> None:
    """Adds a hash for each further block that `tokens` fill and go beyond.

    A hash covers all tokens up to the first of the next block, which EAGLE's last slot depends on. So a
    request always has a token of its own to read, and never writes to a shared block what another would not.
    """
    for index in range(len(hashes), (len(tokens) - 1) // BLOCK_SIZE):
        before = hashes[-1] if hashes else hashlib.sha256(salt.encode()).digest()
        own = array("q", tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE + 1])
        hashes.append(hashlib.sha256(before + own.tobytes()).digest())


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # This is a stack, so that blocks which already have memory behind them are used again first.
        self._empty = list(reversed(range(size)))
        self._unused = OrderedDict[int, None]()  # These hold a prefix but have no user. The oldest is first.
        self._ref_counts: Counter[int] = Counter()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._readers: dict[int, set[str]] = {}  # the drafters that have filled their part of a kept block

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._unused)

    @property
    def kept(self) -> Collection[int]:
        """The blocks that hold a prefix."""
        return self._hashes.keys()

    def allocate(self, count: int, hashes: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """`count` blocks, and how many of the first already hold `hashes`. None if too few are free."""
        found = [self._by_hash[block_hash] for block_hash in takewhile(self._by_hash.__contains__, hashes)]
        if count - sum(block in self._ref_counts for block in found) > self.num_free:
            return None
        for block in found:
            self._unused.pop(block, None)
        blocks = found + [self._take() for _ in range(count - len(found))]
        self._ref_counts.update(blocks)
        return blocks, len(found)

    def count_cached(self, hashes: Iterable[bytes]) -> int:
        """How many of the first are held."""
        return sum(1 for _ in takewhile(self._by_hash.__contains__, hashes))

    def free(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # The end of a text is then evicted before its start.
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._hashes:
                    self._unused[block] = None
                else:
                    self._empty.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Offers a block that the target has filled to later requests."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash], self._hashes[block], self._readers[block] = block, block_hash, set()

    def note_reader(self, blocks: Iterable[int], method: str) -> None:
        for block in blocks:
            self._readers.get(block, set()).add(method)

    def count_read(self, blocks: Iterable[int], method: str) -> int:
        """How many of the first a drafter need not read again."""
        return sum(1 for _ in takewhile(lambda block: method in self._readers.get(block, ()), blocks))

    def evict_all(self) -> None:
        while self._unused:
            self._empty.append(self._evict())

    def _take(self) -> int:
        return self._empty.pop() if self._empty else self._evict()

    def _evict(self) -> int:
        block, _ = self._unused.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)], self._readers[block]
        return block
