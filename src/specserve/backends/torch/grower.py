"""Grows EAGLE-2's dynamic tree for a batch, in one stage. `engine.tree` does the same on the host.

Every request has `width` nodes expanded at every level, into as many children each. What a request has no use
for gets a score of minus infinity, and its rows are padding.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.batch import flatten
from specserve.backends.growth import Node, Order, Shape
from specserve.backends.torch.device import ROW_COUNTS, Tensors, pad, power_above
from specserve.backends.torch.model import TorchModel
from specserve.backends.torch.paged import Paging
from specserve.backends.torch.sampling import Options, describe, mask_bits
from specserve.core.arrays import Array, Ints
from specserve.core.methods import MAX_TREE_WIDTH

_USUAL_ROWS = 16  # A request's first pass is padded to so many, which holds a whole accepted run.
# These are the columns of the input "orders". From the last on, each level has its forced token or -1.
_END, _LAST_TOKEN, _DEPTH, _BRANCHING, _IS_PRUNED, _NUM_FORCED, _FORCED = range(7)
_BROKEN = -2


class TorchGrower:
    def __init__(
        self,
        model: TorchModel,
        markov: TorchModel | None,
        vocab_size: int,
        columns: Ints | None,
        is_parallel: bool,
    ) -> None:
        """`vocab_size` is the target's. A model of its own vocabulary keeps its own ids in its nodes."""
        self._model, self._markov, self._size, self._is_parallel = model, markov, vocab_size, is_parallel
        self._columns = None if columns is None else model.device.put(columns)
        self._ids = None if model.token_ids is None else model.device.put(model.token_ids)
        self._branching = min(MAX_TREE_WIDTH, model.vocab_size if columns is None else len(columns))

    def grow(self, orders: Sequence[Order], shape: Shape) -> Callable[[], list[list[Node] | None]]:
        device, inputs = self._model.device, self._inputs(orders, shape)
        run = device.replay if len(inputs["ancestors"]) <= ROW_COUNTS[-1] else device.call
        nodes, *probs = run(self._grow, inputs, shape)
        found = device.fetch(nodes[: len(orders)])

        def collect() -> list[list[Node] | None]:
            device.wait()
            drawn = [probs[0][at] if each.is_drawn else None for at, each in enumerate(orders)]
            return [self._nodes(each, own) for each, own in zip(found, drawn, strict=True)]

        return collect

    def _inputs(self, orders: Sequence[Order], shape: Shape) -> dict[str, Array]:
        size, batch = power_above(len(orders)), flatten(segments := [each.segment for each in orders])
        rows = power_above(len(batch.slots), min(size * _USUAL_ROWS, ROW_COUNTS[-1]))
        inputs = self._model.inputs(segments, batch, rows, size, (shape.depth - 1) * shape.width)
        count = shape.depth if self._is_parallel and not self._model.is_stacked else 1  # rows with logits
        lines, selected, stop = [[0] * (_FORCED + shape.depth)] * size, [0] * size * count, 0
        for at, each in enumerate(orders):
            segment, forced = each.segment, () if each.has_read_forced else each.forced[: shape.depth]
            head = segment.end, each.last_token, each.depth, each.branching, each.is_pruned, len(forced)
            lines[at], stop = (
                [*head, *forced, *[-1] * (shape.depth - len(forced))],
                stop + len(segment.tokens),
            )
            first = stop - (segment.num_logits if self._is_parallel else 1)
            selected[at * count : (at + 1) * count] = [min(first + row, stop - 1) for row in range(count)]
        inputs |= {"orders": np.array(lines), "selected": np.array(selected)}
        inputs |= describe([each.sampler for each in orders], size)
        inputs |= mask_bits([each.sampler.allowed(each.forced) for each in orders], size, self._size)
        if any(each.is_drawn for each in orders):  # A draw has a key of its own, and 0 is none.
            keys = [int(each.sampler.rng.integers(1, 2**63)) * each.is_drawn for each in orders]
            inputs["draws"] = pad(np.array(keys), size)
        else:
            inputs.pop("filters", None)
        if shape.choices:
            inputs["priorities"] = _priorities(shape, self._branching)
        return inputs

    def _grow(self, inputs: Tensors, shape: Shape) -> list[Tensor]:
        """Gives `_Trees.best`, and drawn chains' distributions as [requests, depth, vocabulary]."""
        model, trees, probs = self._model, _Trees(inputs, shape, self._branching), []
        options = Options(inputs, self._size, model.net.gumbel, self._columns)
        size, rows = len(inputs["orders"]), _Rows(model, inputs, shape)
        first = torch.unflatten(model.logits(model.read(inputs)[0]), 0, (size, -1))
        for level in range(shape.depth):
            if self._is_parallel or not level:
                logits = first[:, level, None]
            else:
                logits = rows.expand(level - 1, trees.tokens, trees.parents)
            if self._markov:
                logits = logits + self._markov.logits_after(trees.tokens.flatten()).view(
                    size, shape.width, -1
                )
            if not level:
                is_broken = ~logits.amax((1, 2)).isfinite()
            chances, children, drawn = self._children(options, inputs, logits, level)
            trees.add(level, chances, children if self._ids is None else self._ids[children])
            probs += drawn
        nodes = trees.best().masked_fill(is_broken[:, None, None], _BROKEN)
        return [nodes, torch.stack(probs, 1)] if probs else [nodes]

    def _children(
        self, options: Options, inputs: Tensors, logits: Tensor, level: int
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`logits` is [requests, nodes, vocabulary]. Gives the children's log-probabilities and columns.

        Penalties go by the text alone, and a mask is for the first level that is not forced.
        """
        jobs, masks, drawn = torch.arange(len(logits), device=logits.device), inputs.get("masks"), []
        owners = jobs[:, None].expand(logits.shape[:2]).flatten()
        if masks is not None:
            masks = masks.masked_fill(inputs["orders"][:, _NUM_FORCED, None] != level, 255)[owners]
        ranked = scores = options.scores(logits.flatten(0, 1), owners, masks)[0].view(logits.shape)
        if options.is_sampled:  # This is as in `Sampler.ranking`.
            noise = options.temperatures(jobs).clamp(max=1e6) * options.noise(jobs, level)
            ranked = scores + noise[:, None]
        chances, children = ranked.log_softmax(-1).topk(self._branching)
        if "draws" in inputs:
            is_drawn, weights = inputs["draws"][:, None, None] > 0, options.log_weights(scores[:, 0], jobs)
            child = (weights + options.noise(jobs, level, inputs["draws"])).argmax(-1, keepdim=True)
            drawn = [weights.softmax(-1)]
            chances = torch.where(is_drawn, (0.5 + 0.5 * drawn[0].gather(1, child)).log()[:, None], chances)
            children = torch.where(is_drawn, child[:, None], children)
        return chances, children, drawn

    def _nodes(self, found: Array, probs: Tensor | None) -> list[Node] | None:
        if found[0, 0] == _BROKEN:
            return None
        chances, drawn = found[:, 2].view(np.float32).tolist(), iter(() if probs is None else probs.unbind())
        pairs = zip(found.tolist(), chances, strict=True)
        kept = sorted((line[1] & 0xFFFF, line, chance) for line, chance in pairs if line[0] >= 0)
        return [
            Node(token, name, places >> 16, name % self._branching, chance, next(drawn, None))
            for name, (token, places, _), chance in kept
        ]


class _Trees:
    """A candidate's *name* is its place among those of all levels. Chances and survivals are logarithms."""

    def __init__(self, inputs: Tensors, shape: Shape, branching: int) -> None:
        self._inputs, self._shape, self._branching, orders = inputs, shape, branching, inputs["orders"]
        self._ranks = torch.arange(branching, device=orders.device)
        # These are [requests, width], for the nodes to be expanded. At first only one is real, the root.
        self.tokens = orders[:, _LAST_TOKEN, None].expand(-1, shape.width)
        self.parents = torch.zeros_like(self.tokens)  # places in the level before
        self._names = self.parents - 1
        places = torch.arange(shape.width, device=orders.device)
        self._survivals = self.parents.float().masked_fill(places > 0, -torch.inf)
        self._levels: list[tuple[Tensor, ...]] = []

    def add(self, level: int, chances: Tensor, children: Tensor) -> None:
        """Both are [requests, width or 1, branching]."""
        orders, width = self._inputs["orders"][..., None, None], self._shape.width
        forced, is_forced = orders[:, _FORCED + level], orders[:, _FORCED + level] >= 0
        counts = orders[:, _BRANCHING].masked_fill(is_forced, 1) * (level < orders[:, _DEPTH])
        chances = chances.masked_fill(is_forced, 0).masked_fill(self._ranks >= counts, -torch.inf)
        chances = chances.nan_to_num(-torch.inf, 0, -torch.inf).expand(-1, width, -1)
        children = torch.where(is_forced, forced, children).expand(-1, width, -1).flatten(1)
        survivals = (self._survivals[..., None] + chances).flatten(1)
        keys = self._inputs["priorities"][level].expand_as(survivals) if self._shape.choices else survivals
        parents = self._names[..., None].expand_as(chances).flatten(1)
        self._levels.append((keys, survivals, children, parents, chances.flatten(1)))
        kept = keys.topk(width)[1]
        self._survivals, self.tokens = survivals.gather(1, kept), children.gather(1, kept)
        self._names, self.parents = level * width * self._branching + kept, kept // self._branching

    def best(self) -> Tensor:
        """[requests, size, 3]: a token or -1, its parent's name above its own, and its confidence's bits."""
        keys, survivals, tokens, parents, chances = (torch.cat(n, 1) for n in zip(*self._levels, strict=True))
        # A child is never above its parent, and a tie goes to the earlier level.
        names = keys.sort(dim=1, descending=True, stable=True)[1][:, : self._shape.size]
        least = (self._inputs["orders"][:, _IS_PRUNED, None] * self._shape.least).log()
        is_kept = (survivals > least) & (keys > -torch.inf)
        tokens, places = tokens.masked_fill(~is_kept, -1), parents.gather(1, names) * 2**16 + names
        bits = chances.gather(1, names).exp().view(torch.int32)
        return torch.stack([tokens.gather(1, names).int(), places.int(), bits], dim=2)


class _Rows:
    """Feeds a model that needs a pass for each level. A level's nodes take the slots after the last's."""

    def __init__(self, model: TorchModel, inputs: Tensors, shape: Shape) -> None:
        self._model, self._tables, self._width, orders = (
            model,
            inputs["tables"],
            shape.width,
            inputs["orders"],
        )
        self._ends, self._depths = orders[:, _END, None], orders[:, _DEPTH, None]
        self._slots = _physical(self._tables, (self._ends - 1).clamp(min=0)).expand(-1, shape.width)
        sizes = len(orders), shape.width, (shape.depth - 1) * shape.width
        self._ancestors = orders.new_zeros(sizes, dtype=torch.int16)

    def expand(self, level: int, tokens: Tensor, parents: Tensor) -> Tensor:
        """Takes a level as `_Trees` has it, and gives its logits."""
        model, ends, width = self._model, self._ends, self._width
        rows = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        is_live, nodes = level + 1 < self._depths, level * width + rows % width
        parent_slots = self._slots.gather(1, parents).flatten()
        lineage = self._ancestors.gather(1, parents[..., None].expand_as(self._ancestors))
        self._ancestors = (lineage + lineage.sign()).scatter_(2, nodes[..., None], 1)
        self._slots = _physical(self._tables, ends + nodes).masked_fill(~is_live, model.spare_slot)
        spans = torch.cat([rows[:, :1], width * is_live, ends + level * width], dim=1)
        lengths, positions = (each.repeat(1, width).flatten() for each in (ends, (ends + level) * is_live))
        paging = Paging(self._slots.flatten(), lengths, self._ancestors.flatten(0, 1), spans, self._tables)
        hidden = model.hidden(tokens.flatten(), positions, parent_slots, paging)
        return torch.unflatten(model.logits(hidden), 0, tokens.shape)


def _physical(tables: Tensor, slots: Tensor) -> Tensor:
    return tables.gather(1, slots // BLOCK_SIZE) * BLOCK_SIZE + slots % BLOCK_SIZE


@cache
def _priorities(shape: Shape, branching: int) -> Array:
    """[depth, width * branching]: a fixed tree's nodes in order, those with children first in each level."""
    table = np.full((shape.depth, shape.width, branching), -np.inf, np.float32)
    inner, above = {node[:-1] for node in shape.choices}, list[tuple[int, ...]]([()])
    for level in range(shape.depth):
        own = [node for node in shape.choices if node[:-1] in above and node[-1] < branching]
        own.sort(key=lambda node: node not in inner)
        for place, node in enumerate(own):
            table[level, above.index(node[:-1]), node[-1]] = -place
        above = own[: shape.width]
    return table.reshape(shape.depth, -1)
