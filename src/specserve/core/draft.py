"""Defines the one draft type. A chain is a tree, and plain decoding is an empty draft."""

from dataclasses import dataclass
from typing import Any

ROOT = -1  # A node with this parent follows the last committed token.


@dataclass(frozen=True)
class Draft:
    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()  # A node's parent is an earlier node's index, or ROOT.
    # These are the [vocab] distributions that the nodes were drawn from. Only an independently sampled chain
    # has them, and having them selects rejection sampling.
    probs: tuple[Any, ...] = ()  # They are arrays, or tensors for the runner on a device.

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depth(self) -> int:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return max(depths, default=0)

    def child(self, parent: int, token: int) -> int | None:
        """Returns the node under `parent` that holds `token`."""
        nodes = range(parent + 1, len(self))
        return next((n for n in nodes if self.parents[n] == parent and self.tokens[n] == token), None)
