"""The seam through which a drafter has its whole tree grown on a device, with no wait between the levels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from specserve.backends.base import Segment
from specserve.core.arrays import Ints
from specserve.core.methods import Choices
from specserve.core.sampling import Sampler


class Order(NamedTuple):
    """One request's part in a draft."""

    segment: Segment  # Its logits start the draft, and the nodes take the slots after it.
    sampler: Sampler
    last_token: int
    depth: int
    branching: int  # A node has at most so many children.
    is_pruned: bool  # see `Shape.least`
    forced: Sequence[int] = ()
    has_read_forced: bool = False  # If not, they are the first levels.
    is_drawn: bool = False  # If so, it is a chain for rejection sampling.


class Shape(NamedTuple):
    depth: int
    width: int  # So many nodes of a level are expanded, and each takes a slot.
    size: int  # So many nodes are kept.
    least: float  # A pruned tree leaves out a node that is less likely.
    choices: Choices = ()


class Node(NamedTuple):
    """A node comes after its parent, and after its better siblings."""

    token: int
    name: int
    parent: int  # the parent's name, or -1
    rank: int
    confidence: float
    probs: Any = None  # A drawn token has its distribution here, on the device.


class Grower(Protocol):
    def grow(self, orders: Sequence[Order], shape: Shape) -> Callable[[], list[list[Node] | None]]:
        """Starts the work. The function waits for it, and gives None where the logits were not finite."""


# This takes the target's token for each of the drafter's logits, unless they are the same. Its flag says
# whether one pass gives the logits of all depths.
GrowerOf = Callable[[Ints | None, bool], Grower]
