"""The fixed tree of candidates that a Medusa or EAGLE engine verifies."""

import heapq
from collections import Counter

Node = tuple[int, ...]  # a candidate's rank at each depth: (0, 1) is the second choice after the first

_PARENTS = 10  # in one level, at most: EAGLE runs its head on each, and NVIDIA's trees have no more
_NODES = 63  # with the root, a pass has 64 rows for each request
# A guess at how often a head's candidate of each rank is right. TensorRT-LLM keeps ten for each head.
_RANK_CHANCES = (0.55, 0.13, 0.07, 0.04, 0.03, 0.02, 0.015, 0.012, 0.01, 0.008)


def make_tree(depth: int, most_nodes: int | None = None) -> list[Node]:
    """The likeliest nodes. The path of first choices is always whole, as EAGLE needs the depth exactly."""
    tree: set[Node] = {(0,) * length for length in range(1, depth + 1)}
    frontier: list[tuple[float, Node]] = [(-1.0, ())]
    while frontier and len(tree) < (most_nodes or _NODES):
        chance, node = heapq.heappop(frontier)
        if node:
            if most_parents_in_a_level([*tree, node]) > _PARENTS:
                continue
            tree.add(node)
        for rank, own in enumerate(_RANK_CHANCES if len(node) < depth else ()):
            heapq.heappush(frontier, (chance * own, (*node, rank)))
    return sorted(tree, key=lambda node: (len(node), node))


def most_parents_in_a_level(tree: list[Node]) -> int:
    return max(Counter(len(parent) for parent in {node[:-1] for node in tree}).values())


def as_parameter(tree: list[Node]) -> str:
    """Braces and no outer bracket. The backend silently replaces anything else with its default tree."""
    return ", ".join("{" + ", ".join(map(str, node)) + "}" for node in tree)
