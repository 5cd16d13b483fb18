"""The KV cache's blocks: which are free, and which hold a prefix that a later request can use. No tensors."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from specserve.backends.base import BLOCK_SIZE


def extend_keys(keys: list[bytes], tokens: Sequence[int], salt: str) -> None:
    """Adds a key for each further block that `tokens` fill and go beyond.

    A key covers all tokens up to the first of the next block, which EAGLE's last slot depends on. So a
    request always has a token of its own to read, and never writes to a shared block what another would not.
    """
    for index in range(len(keys), (len(tokens) - 1) // BLOCK_SIZE):
        before = keys[-1] if keys else hashlib.sha256(salt.encode()).digest()
        own = array("q", tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE + 1])
        keys.append(hashlib.sha256(before + own.tobytes()).digest())


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that blocks which already have memory behind them are used again first.
        self._empty = list(reversed(range(size)))
        self._unused: OrderedDict[int, None] = OrderedDict()  # with a prefix but no user, the oldest first
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._readers: dict[int, set[str]] = {}  # the drafters that have filled their part of a kept block

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._unused)

    @property
    def kept(self) -> Collection[int]:
        """The blocks that hold a prefix."""
        return self._keys.keys()

    def claim(self, count: int, keys: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """`count` blocks, and how many of the first already hold `keys`. None if too few are free."""
        found = [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]
        if count - sum(block in self._users for block in found) > self.num_free:
            return None
        for block in found:
            self._unused.pop(block, None)
        blocks = found + [self._take() for _ in range(count - len(found))]
        self._users.update(blocks)
        return blocks, len(found)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that the end of a text is forgotten before its start
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._keys:
                    self._unused[block] = None
                else:
                    self._empty.append(block)

    def keep(self, block: int, key: bytes) -> None:
        """The target has filled it."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block], self._readers[block] = block, key, set()

    def note_reader(self, blocks: Iterable[int], method: str) -> None:
        for block in blocks:
            self._readers.get(block, set()).add(method)

    def count_read(self, blocks: Iterable[int], method: str) -> int:
        """How many of the first a drafter need not read again."""
        return sum(1 for _ in takewhile(lambda block: method in self._readers.get(block, ()), blocks))

    def forget(self) -> None:
        while self._unused:
            self._empty.append(self._evict())

    def _take(self) -> int:
        return self._empty.pop() if self._empty else self._evict()

    def _evict(self) -> int:
        block, _ = self._unused.popitem(last=False)
        del self._by_key[self._keys.pop(block)], self._readers[block]
        return block
