"""The fixed tree of candidates that a Medusa or EAGLE engine verifies.

NVIDIA's Triton backend can run neither EAGLE-2's dynamic tree nor EAGLE-3.
"""

import heapq
from collections import Counter

Node = tuple[int, ...]  # a candidate's rank at each depth: (0, 1) is the second choice after the first

_MAX_PARENTS = 10  # EAGLE runs its head on each parent of a level, and NVIDIA's trees have no more.
_MAX_NODES = 63  # With the root, a pass has 64 rows for each request.
# These guess how often a head's candidate of each rank is right. TensorRT-LLM keeps ten for each head.
_RANK_PROBS = (0.55, 0.13, 0.07, 0.04, 0.03, 0.02, 0.015, 0.012, 0.01, 0.008)


def make_tree(depth: int, most_nodes: int | None = None) -> list[Node]:
    """The most probable nodes join the whole path of first choices, as EAGLE needs the depth exactly."""
    tree: set[Node] = {(0,) * length for length in range(1, depth + 1)}
    frontier: list[tuple[float, Node]] = [(-1.0, ())]
    while frontier and len(tree) < (most_nodes or _MAX_NODES):
        prob, node = heapq.heappop(frontier)
        if node:
            if most_parents_in_a_level([*tree, node]) > _MAX_PARENTS:
                continue
            tree.add(node)
        for rank, own in enumerate(_RANK_PROBS if len(node) < depth else ()):
            heapq.heappush(frontier, (prob * own, (*node, rank)))
    return sorted(tree, key=lambda node: (len(node), node))


def most_parents_in_a_level(tree: list[Node]) -> int:
    return max(Counter(len(parent) for parent in {node[:-1] for node in tree}).values())


def as_parameter(tree: list[Node]) -> str:
    """The backend needs braces and no outer bracket, or it silently uses its default tree."""
    return ", ".join("{" + ", ".join(map(str, node)) + "}" for node in tree)
