"""The backend seam: a whole forward pass over a ragged batch, on a KV cache in blocks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from specserve.core.arrays import Floats

BLOCK_SIZE = 64  # slots in a KV cache block


@dataclass(frozen=True)
class Segment:
    """One request's rows in a pass: a chunk of its prompt, or its last token and a draft.

    A request's cache is a list of slots, and slot s lies in `blocks[s // BLOCK_SIZE]`. The rows fill the
    slots from `start` on. In the trunk, a slot is also a position and sees all slots before it. The last
    `len(tree)` slots are tree nodes instead: a node sees the trunk, its ancestors and itself.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    num_logits: int  # how many of the last rows need logits
    tree: Sequence[int] = ()  # each node's parent: an earlier node, or -1 for the trunk's last slot

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class LoadOptions:
    vocab_size: int  # logits are cut to this, which drops an embedding's padding
    max_positions: int
    num_blocks: int
    weight_dtype: str  # a float type, or "int8"
    cache_dtype: str
    device: str
    num_threads: int
    enforce_eager: bool = False  # on a GPU: no graphs, and no kernel of our own
    taps: tuple[int, ...] = ()  # the hidden states to keep in each slot, for heads: see `heads.feature_taps`
    activation_dtype: str = "float32"  # or "bfloat16": what the numba backend rounds a product's inputs to


class Model(Protocol):
    """A loaded model with its KV cache. One thread uses it at a time.

    An EAGLE head is a model too, over its target's blocks, and its logits cover its own vocabulary. A row of
    its trunk pairs the target's states in that slot with the *next* token. A tree node pairs its token with
    the head's own output at its parent, which an earlier pass must have run.
    """

    def forward(self, segments: Sequence[Segment]) -> Floats:
        """Caches every row's keys and values. Returns the logits asked for, in order: [rows, vocab]."""

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        """Copies the slots `sources` to `start` and after, which makes an accepted path part of the trunk.

        Their hidden states go with them.
        """

    def release_cache(self, kept: Collection[int]) -> None:
        """The memory of all other blocks may go back to the system."""


class Medusa(Protocol):
    def forward(self, places: Sequence[int], depth: int) -> Floats:
        """The first heads' logits for the target's states at `places`: [depth, places, their vocabulary]."""


def place(blocks: Sequence[int], slot: int) -> int:
    """Where a request's slot lies, counting through all blocks."""
    return blocks[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE


def blocks_for(num_slots: int) -> int:
    return -(-num_slots // BLOCK_SIZE)
