"""Turns a whole tree in a draft model's own tokens into one in the target's."""

from collections import defaultdict
from collections.abc import Sequence

from specserve.backends.growth import Node
from specserve.drafters.base import Branch, Candidate, Query
from specserve.models.vocabulary import Vocabulary


def translate(
    nodes: Sequence[Node] | None, query: Query, own: Vocabulary, target: Vocabulary
) -> list[Candidate] | None:
    """A node's chance, less its children's, counts for each start of the target's tokens for its text.

    So a word that the children finish is offered whole, and its first part only as far as they leave room.
    """
    if nodes is None:
        return None
    previous = (query.branches[0] or query.request.tokens)[-1]
    before = target.text([previous])
    lead = (previous,) if target.encode(before) == (previous,) else ()  # A special token stands alone.
    texts, survivals, left = {-1: before if lead else b""}, {-1: 1.0}, {-1: 0.0}
    for node in nodes:
        texts[node.name] = texts[node.parent] + own.text([node.token])
        left[node.name] = survivals[node.name] = survivals[node.parent] * node.confidence
        left[node.parent] -= left[node.name]
    chances: dict[Branch, float] = defaultdict(float)
    for node in nodes:
        if (tokens := target.encode(texts[node.name]))[: len(lead)] == lead:
            for stop in range(len(lead) + 1, len(tokens) + 1):
                chances[tokens[len(lead) : stop]] += max(left[node.name], 1e-9)
    children: dict[Branch, list[Candidate]] = defaultdict(list)
    for branch in sorted(chances, key=lambda each: -chances[each]):
        if len(siblings := children[branch[:-1]]) < query.max_width:
            siblings.append(
                Candidate(branch[-1], min(chances[branch] / chances.get(branch[:-1], 1), 1), children[branch])
            )
    return children[()]
