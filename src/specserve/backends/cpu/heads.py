"""Medusa and EAGLE heads on the compiled pass, reading their target's stored states."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from specserve.backends.base import LoadOptions, Segment
from specserve.backends.cpu.model import CpuLayers, CpuModel
from specserve.backends.cpu.packing import padded
from specserve.backends.rows import Rows, flatten, parent_places, places
from specserve.core.arrays import Floats
from specserve.models.heads import EMBEDDING, Heads
from specserve.models.weights import Layer, Linear


class CpuEagle(CpuLayers):
    """Keeps its own output as each slot's one state, for the nodes below that slot."""

    def __init__(self, heads: Heads, options: LoadOptions, target: CpuModel) -> None:
        size, hidden = options.vocab_size, heads.spec.hidden_size
        self._is_joined_by_fc = heads.embedding_norm() is None

        def swapped(linear: Linear) -> Linear:
            """From the authors' [embedding, feature] to the order and padding of `Buffers.normed`."""
            feature = np.pad(linear.weight[:, hidden:], ((0, 0), (0, padded(hidden) - hidden)))
            return Linear(np.hstack([feature, linear.weight[:, :hidden]]), linear.bias)

        def read_layer(index: int) -> Layer:
            layer = heads.layer(index)
            if self._is_joined_by_fc:
                return layer
            return layer._replace(
                query=swapped(layer.query), key=swapped(layer.key), value=swapped(layer.value)
            )

        super().__init__(
            heads.spec,
            replace(options, vocab_size=len(heads.vocabulary(size))),
            read_layer,
            lambda: [Linear(heads.output_layers(size)[0], None), heads.linear("fc")],
            (heads.final_norm(), heads.embedding_norm()),
            num_states=1,
        )
        own = heads.optional(EMBEDDING)
        self._embedding = target.embedding if own is None else own
        self._sources = [target.states(tap) for tap in heads.taps]
        self._outputs = self._cache.states[:, 0, :hidden]
        self._feature_size = padded(heads.shapes["fc.weight"][1])

    def forward(self, segments: Sequence[Segment]) -> Floats:
        rows, parents, hidden = flatten(segments), parent_places(segments), self._spec.hidden_size
        own, embedded = places(rows), self._embedding[rows.tokens]
        trunk, nodes = np.flatnonzero(parents < 0), np.flatnonzero(parents >= 0)
        needs_fc = self._is_joined_by_fc or len(trunk)
        features = np.zeros((len(own) if needs_fc else 0, self._feature_size), np.float32)
        buffers = self._buffers(rows, segments, features)
        if self._is_joined_by_fc:
            features[:, :hidden] = embedded
            features[nodes, hidden : 2 * hidden] = self._outputs[parents[nodes]]
        else:  # `fc` has no bias, so it adds nothing to a node
            buffers.residual[nodes, :hidden] = self._outputs[parents[nodes]]
            beside = buffers.normed[:, padded(hidden) :]
            beside[:, :hidden], beside[:, hidden:] = embedded, 0
        if len(trunk):
            start = hidden if self._is_joined_by_fc else 0
            states = np.hstack([source[own[trunk]] for source in self._sources])
            features[trunk, start : start + states.shape[1]] = states
        logits = self._run(rows, buffers)
        self._outputs[own] = buffers.residual[:, :hidden]  # whole if there are logits, as for any parent
        return logits


class _Product(CpuLayers):
    """A pass with no layers and no norm, which leaves one matrix product on all cores."""

    def __init__(self, heads: Heads, options: LoadOptions, linear: Linear) -> None:
        options = replace(options, vocab_size=len(linear.weight), num_blocks=1, max_positions=1)
        super().__init__(heads.spec, options, heads.layer, lambda: [linear], (None, None), num_states=1)

    def __call__(self, inputs: Floats) -> Floats:
        segments, rows = _unrelated_rows(len(inputs))
        buffers = self._buffers(rows, segments)
        buffers.residual[:, : inputs.shape[1]] = inputs
        return self._run(rows, buffers)


class CpuMedusa:
    def __init__(self, heads: Heads, options: LoadOptions, target: CpuModel) -> None:
        self._states = target.states(*heads.taps)
        # Every head's first block reads the same state, so they are one matrix.
        first = [heads.linear(f"{head}.0.linear") for head in range(heads.num_heads)]
        self._first = _Product(heads, options, Linear(*map(np.concatenate, zip(*first, strict=True))))
        self._later = [
            [_Product(heads, options, heads.linear(f"{head}.{n}.linear")) for n in range(1, heads.num_blocks)]
            for head in range(heads.num_heads)
        ]
        self._outputs = [
            _Product(heads, options, Linear(weight, None))
            for weight in heads.output_layers(options.vocab_size)
        ]

    def forward(self, places: Sequence[int], depth: int) -> Floats:
        states = self._states[list(places)]
        first = self._first(states).reshape(len(states), -1, states.shape[1])[:, :depth]
        hidden = states + _silu(first.transpose(1, 0, 2))
        for head, blocks in enumerate(self._later[:depth]):
            for block in blocks:
                hidden[head] += _silu(block(hidden[head]))
        if len(self._outputs) == 1:  # read once for all heads
            return self._outputs[0](hidden.reshape(-1, states.shape[1])).reshape(depth, len(states), -1)
        return np.stack([output(rows) for output, rows in zip(self._outputs, hidden, strict=False)])


@cache
def _unrelated_rows(count: int) -> tuple[list[Segment], Rows]:
    segments = [Segment([0], 0, [0], num_logits=1)] * count
    return segments, flatten(segments)


def _silu(values: Floats) -> Floats:
    half = np.float32(0.5) * values
    return np.asarray(half + half * np.tanh(half))  # x * sigmoid(x), with nothing to overflow
