"""Has a device grow the whole of a step's drafts at once."""

from collections.abc import Callable, Iterator, Sequence

from specserve.backends.base import BLOCK_SIZE, Segment
from specserve.backends.growth import Grower, Node, Order, Shape
from specserve.core.methods import MAX_DRAFT_TOKENS, MAX_TREE_WIDTH, Choices
from specserve.drafters.base import Candidate, DraftRequest, Query
from specserve.policy.budget import LEAST_SURVIVAL

_WIDTHS = (MAX_TREE_WIDTH, 4, 2, 1)  # Each is another CUDA graph.
_FEW_REQUESTS = 2  # More have too few rows each for the widest tree.


def propose_whole(
    grower: Grower,
    queries: Sequence[Query],
    first_pass: Callable[[DraftRequest], Segment],
    may_draw: bool,
    is_parallel: bool,
    choices: Choices,
) -> Iterator[Sequence[Candidate] | None]:
    orders = [order(each, first_pass(each.request), may_draw) for each in queries]
    return map(_nest, grow(grower, orders, not is_parallel, choices), (len(each.forced) for each in orders))


def order(query: Query, segment: Segment, may_draw: bool) -> Order:
    """The query has one branch, which is what a guide forces."""
    sampler, (forced,) = query.request.sampler, query.branches
    is_drawn = may_draw and sampler.may_draw_ahead and not query.is_shaped
    branching = 1 if is_drawn else query.max_width
    if not is_drawn:
        sampler.share_noise(query.max_depth)
    is_pruned, last_token = branching > 1 and not query.is_shaped, query.request.tokens[-1]
    return Order(
        segment, sampler, last_token, query.max_depth, branching, is_pruned, forced, is_drawn=is_drawn
    )


def grow(
    grower: Grower, orders: Sequence[Order], takes_slots: bool, choices: Choices = ()
) -> Iterator[list[Node] | None]:
    """Starts the work, and waits for it only when the first result is read."""
    depth, width = max(each.depth for each in orders), MAX_TREE_WIDTH
    free = [len(each.segment.block_table) * BLOCK_SIZE - each.segment.end for each in orders]
    if choices:
        inner = [len(node) for node in {node[:-1] for node in choices}]
        width = max(map(inner.count, inner))
    else:
        if all(each.branching == 1 for each in orders):
            width = 1
        elif len(orders) > _FEW_REQUESTS and any(each.is_pruned for each in orders):
            width = _WIDTHS[1]
        if takes_slots:
            fitting = (
                slots // (each.depth - 1) for each, slots in zip(orders, free, strict=True) if each.depth > 1
            )
            width = max(each for each in _WIDTHS if each <= max(1, min([width, *fitting])))
    if takes_slots:
        orders = [
            n._replace(depth=min(n.depth, 1 + slots // width)) for n, slots in zip(orders, free, strict=True)
        ]
    collect = grower.grow(orders, Shape(depth, width, MAX_DRAFT_TOKENS, LEAST_SURVIVAL, choices))

    def results() -> Iterator[list[Node] | None]:
        yield from collect()

    return results()


def _nest(nodes: Sequence[Node] | None, num_forced: int) -> Sequence[Candidate] | None:
    """The candidates after the forced tokens. A rank that a fixed tree leaves out is filled with any."""
    if nodes is None:
        return None
    children: dict[int, list[Candidate]] = {-1: []}
    for token, name, parent, rank, confidence, probs in nodes:
        siblings, children[name] = children[parent], []
        siblings += [Candidate(token, confidence, children[name], probs)] * (1 + rank - len(siblings))
    found: Sequence[Candidate] = children[-1]
    for _ in range(num_forced):
        found = found[0].children if found else ()
    return found
