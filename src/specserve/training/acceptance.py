"""What greedy decoding would accept, replayed from the ranks that heads give to the target's own answers.

Along the right path a head's inputs are the answer's own tokens, so ranks settle any tree of fixed shape.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from specserve.core.arrays import Array
from specserve.training.student import MISSED

_TREE_SIZES = (5, 60)
_MAX_RANK = 10

Path = tuple[int, ...]  # a node, as the rank of each token on the way to it


def measure(ranks: Sequence[Array], depth: int) -> dict[str, Any]:
    """`ranks` is what `Student.ranks` gives."""
    drafts = [[tuple(answer[root:].diagonal().tolist()) for root in range(len(answer))] for answer in ranks]
    chain = _replay(drafts, {(0,) * length for length in range(1, depth + 1)})
    tokens = sum(len(answer) + 1 for answer in ranks)
    trees = {f"tree_{size}": _replay(drafts, _best_tree(drafts, size)) for size in _TREE_SIZES}
    runs = {"chain": chain, **trees}
    return {
        "prompts": len(ranks),
        "answer_tokens": tokens,
        "vocabulary_coverage": _share(np.concatenate(ranks)[:, 0] < MISSED),
        # These are the shares of a chain's passes that accept their first token, their first two, and so on.
        "acceptance_by_position": [_share(np.array(chain) > position) for position in range(depth)],
        # The prefill pass counts, as it does in the server.
        "tokens_per_pass": {name: round(tokens / (len(ranks) + len(run)), 3) for name, run in runs.items()},
    }


def _share(flags: Array) -> float:
    return round(float(flags.mean()), 4) if len(flags) else 0.0


def _best_tree(drafts: Sequence[Sequence[Path]], size: int) -> set[Path]:
    """The tree holds the most probable paths, with depths taken as independent."""
    counts = Counter(pair for answer in drafts for path in answer for pair in enumerate(path))
    total = max(sum(map(len, drafts)), 1)
    tree: set[Path] = set()
    frontier: dict[Path, float] = {(): 1.0}
    while len(tree) <= size:
        node = max(frontier, key=frontier.__getitem__)
        prob = frontier.pop(node)
        tree.add(node)
        frontier |= {(*node, rank): prob * counts[len(node), rank] / total for rank in range(_MAX_RANK)}
    return tree


def _replay(drafts: Sequence[Sequence[Path]], tree: set[Path]) -> list[int]:
    """Returns how many tokens each pass accepts."""
    accepted = []
    for answer in drafts:
        root = 0
        while root < len(answer):
            path = answer[root]
            accepted.append(sum(path[:length] in tree for length in range(1, len(path) + 1)))
            root += accepted[-1] + 1
    return accepted
