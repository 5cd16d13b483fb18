"""A request's text in a draft model's own tokens, and that model's cache of it.

Its slots do not line up with the target's, so it has blocks and cached prefixes of its own.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from specserve.backends.base import BLOCK_SIZE, Segment, blocks_for
from specserve.backends.blocks import BlockPool, extend_hashes
from specserve.core.arrays import Floats
from specserve.models.vocabulary import Vocabulary

Path = tuple[int, ...]  # These tokens of the drafter's take the place of the text's last one.

_LOOSE = 4  # New text may be tokenised together with so many of the last tokens.


class OwnText:
    """The cache holds all tokens but the last, which a guess may respell, and then a tree of paths."""

    def __init__(
        self,
        ids: Sequence[int],
        vocabulary: Vocabulary,
        pool: BlockPool,
        max_positions: int,
        salt: str | None,
    ) -> None:
        """`ids` has two tokens at least."""
        self.logits: dict[Path, Floats] = {}  # They are for the token after each path, in this step.
        self._ids, self._vocabulary, self._pool = list(ids), vocabulary, pool
        self._max_positions, self._salt = max_positions, salt
        self._block_table: list[int] = []
        self._num_cached = 0
        self._nodes: dict[Path, int] = {}  # Each has its place in the order of slots.
        self._fit()
        self._reserve(len(self._ids))

    @property
    def num_unread(self) -> int:
        return len(self._ids) - self._num_cached

    def path(self, text: bytes) -> Path:
        return self._vocabulary.encode(self._vocabulary.spell(self._ids[-1:]) + text) or (self._ids[-1],)

    def extend(self, text: bytes) -> None:
        """Keeps the right guesses that lie in order, as the likeliest do."""
        ids, start = self._ids, max(2, len(self._ids) - _LOOSE)
        chain = takewhile(lambda path: self._nodes[path] == len(path) - 1, self._nodes)
        cached = ids[start : self._num_cached] + list(_longest(chain))
        ids[start:] = self._vocabulary.encode(self._vocabulary.spell(ids[start:]) + text)
        same = sum(
            1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(cached, ids[start:], strict=False))
        )
        # The last token but one is read again, for its logits.
        self._num_cached = min(min(self._num_cached, start) + same, len(ids) - 2)
        self._nodes, self.logits = {}, {}
        self._fit()

    def catch_up(self, max_rows: int) -> Segment | None:
        if not self._reserve(len(self._ids)):
            return None
        start, self._num_cached = self._num_cached, min(self._num_cached + max_rows, len(self._ids) - 2)
        return Segment(self._ids[start : self._num_cached], start, self._block_table, 0)

    def feed(self, paths: Iterable[Path]) -> tuple[Segment, list[Path]] | None:
        """Returns the rows that `paths` still need, and the path that each row of logits follows."""
        prefixes = dict.fromkeys(path[:length] for path in paths for length in range(1, len(path) + 1))
        new = [path for path in prefixes if path not in self._nodes]
        if not (new and self._reserve(len(self._ids) - 1 + len(self._nodes) + len(new))):
            return None
        start = self._num_cached + len(self._nodes)
        text, self._num_cached = self._ids[self._num_cached : -1], len(self._ids) - 1
        self._nodes |= {path: slot for slot, path in enumerate(new, len(self._nodes))}
        parents = tuple(self._nodes.get(path[:-1], -1) for path in self._nodes)
        answered = [(), *new] if text else new
        return Segment(
            text + [path[-1] for path in new], start, self._block_table, len(answered), parents
        ), answered

    def make_room(self, num_nodes: int) -> None:
        """Takes blocks for a tree if they can be had."""
        self._reserve(min(len(self._ids) + num_nodes, self._max_positions))

    def release(self) -> None:
        """Offers what it has read to later requests of its scope."""
        filled = self._block_table[: self._num_cached // BLOCK_SIZE]
        for block, block_hash in zip(filled, self._hashes() if filled else (), strict=False):
            self._pool.cache(block, block_hash)
        self._pool.free(self._block_table)
        self._block_table, self._num_cached = [], 0

    def _fit(self) -> None:
        """A text that leaves no room for a tree keeps its start and its end, and is read anew."""
        window = self._max_positions - min(128, self._max_positions // 4)
        if len(self._ids) > window:
            self.release()
            self._ids = self._ids[: window // 8 + 1] + self._ids[-(window // 2 + 1) :]

    def _reserve(self, num_slots: int) -> bool:
        missing = max(0, blocks_for(num_slots) - len(self._block_table))
        hashes = [] if self._block_table else self._hashes()
        if num_slots > self._max_positions or not (claimed := self._pool.allocate(missing, hashes)):
            return False
        self._block_table += claimed[0]
        self._num_cached += claimed[1] * BLOCK_SIZE
        return True

    def _hashes(self) -> list[bytes]:
        """A shared block must never be written, so those near the end are left out."""
        hashes: list[bytes] = []
        if self._salt is not None:
            extend_hashes(hashes, self._ids[: -2 * _LOOSE], self._salt)
        return hashes


def _longest(paths: Iterable[Path]) -> Path:
    return max(paths, key=len, default=())
