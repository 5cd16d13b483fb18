"""The stages of a layer other than attention. A call is one task: one row of a norm, or some outputs."""

from typing import Any

import numpy as np

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.cpu import cache
from specserve.backends.cpu.product import STRIP, times_weights
from specserve.backends.cpu.simd import LANES, exp, fma, kernel, lane_sum, load, load_from, splat, store
from specserve.backends.cpu.state import Buffers, Net
from specserve.backends.rows import Rows
from specserve.core.arrays import Floats


@kernel
def _project(
    matrix: Any, inputs: Floats, count: int, first: int, strips: int, out: Floats, column: int
) -> None:
    """`count` rows of `inputs` times some strips of `matrix`, into `out` from `column` on."""
    for strip in range(first, first + strips):
        weights = matrix.planes + strip * matrix.strip_stride
        times_weights(
            inputs, 0, count, weights, matrix.plane_stride, matrix.form, matrix.depth, out, column, 0
        )
        for lane in range(0, STRIP, LANES):
            scale, bias = (
                load_from(matrix.scale, strip * STRIP + lane),
                load_from(matrix.bias, strip * STRIP + lane),
            )
            for row in range(count):
                store(out[row], column + lane, fma(load(out[row], column + lane), scale, bias))
        column += STRIP


@kernel
def norm(net: Net, weight: Floats, source: Floats, target: Floats) -> None:
    if np.isnan(weight[0]):
        return _copy(source, target, len(weight))
    squares = splat(0)
    for at in range(0, len(weight), LANES):
        squares = fma(load(source, at), load(source, at), squares)
    scale = splat(1 / np.sqrt(lane_sum(squares) / net.hidden_size + net.norm_eps))
    for at in range(0, len(weight), LANES):
        store(target, at, load(source, at) * scale * load(weight, at))


@kernel
def _copy(source: Floats, target: Floats, size: int) -> None:
    for at in range(0, size, LANES):
        store(target, at, load(source, at))


@kernel
def _place(rows: Rows, row: int) -> int:
    block = rows.blocks[rows.segment[row], rows.slot[row] // BLOCK_SIZE]
    return int(block * BLOCK_SIZE + rows.slot[row] % BLOCK_SIZE)


@kernel
def enter_layer(net: Net, rows: Rows, buffers: Buffers, layer: int, row: int) -> None:
    width, residual, normed = net.norms.shape[1], buffers.residual[row], buffers.normed[row]
    norm(net, net.norms[2 * layer], residual, normed)
    if net.matrices[4 * layer].depth > width:
        norm(net, net.norms[len(net.norms) - 1], normed[width:], normed[width:])
    if net.taps[layer] >= 0:
        _copy(residual, net.states[_place(rows, row), net.taps[layer]], width)


@kernel
def leave_layers(net: Net, rows: Rows, buffers: Buffers, task: int) -> None:
    """The final norm: of each row that needs logits, then of every row if the result is kept."""
    weight, row = net.norms[2 * net.num_layers], task - len(rows.wanted)
    if row < 0:
        norm(net, weight, buffers.residual[rows.wanted[task]], buffers.normed[task])
    else:
        norm(net, weight, buffers.residual[row], net.states[_place(rows, row), net.taps[net.num_layers]])


@kernel
def _norm_head(net: Net, weight: Floats, features: Floats) -> None:
    squares = np.float32(0)
    for at in range(net.head_dim):
        squares += features[at] * features[at]
    scale = np.float32(1 / np.sqrt(squares / net.head_dim + net.norm_eps))
    for at in range(net.head_dim):
        features[at] = features[at] * scale * weight[at]


@kernel
def project_head(net: Net, rows: Rows, buffers: Buffers, layer: int, head: int, thread: int) -> None:
    """One head of the queries, keys or values: project it, rotate it, and put it where attention reads."""
    sums, count = buffers.sums[thread], len(rows.slot)
    _project(net.matrices[4 * layer], buffers.normed, count, head * net.head_strips, net.head_strips, sums, 0)
    kind, kv_head = divmod(head - net.num_heads, net.num_kv_heads)
    shared, half = net.num_heads // net.num_kv_heads, net.head_dim // 2
    scale = np.float32(1 / np.sqrt(net.head_dim))
    for row in range(count):
        features = sums[row]
        if kind != cache.VALUES:
            if net.head_norms.shape[1]:
                _norm_head(net, net.head_norms[layer, int(head >= net.num_heads)], features)
            cos, sin = net.cos[rows.position[row]], net.sin[rows.position[row]]
            for at in range(half):
                first, second = features[at], features[half + at]
                features[at] = first * cos[at] - second * sin[at]
                features[half + at] = second * cos[at] + first * sin[at]
        if head < net.num_heads:
            query = buffers.queries[head // shared, row * shared + head % shared]
            for at in range(net.head_dim):
                query[at] = features[at] * scale
        else:
            block = rows.blocks[rows.segment[row], rows.slot[row] // BLOCK_SIZE]
            cache.write(
                net, cache.page(net, block, layer, kv_head, kind), kind, rows.slot[row] % BLOCK_SIZE, features
            )


@kernel
def project_residual(matrix: Any, inputs: Floats, buffers: Buffers, strip: int, thread: int) -> None:
    sums = buffers.sums[thread]
    _project(matrix, inputs, len(inputs), strip, 1, sums, 0)
    for row in range(len(inputs)):
        residual = buffers.residual[row]
        for lane in range(0, STRIP, LANES):
            store(
                residual, strip * STRIP + lane, load(residual, strip * STRIP + lane) + load(sums[row], lane)
            )


@kernel
def project_gated(matrix: Any, buffers: Buffers, strip: int, thread: int) -> None:
    """silu(gate) * up, from a strip of each."""
    sums = buffers.sums[thread]
    _project(matrix, buffers.normed, len(buffers.normed), 2 * strip, 2, sums, 0)
    for row in range(len(buffers.normed)):
        for lane in range(0, STRIP, LANES):
            gate, up = load(sums[row], lane), load(sums[row], STRIP + lane)
            store(buffers.gated[row], strip * STRIP + lane, gate / (splat(1) + exp(splat(0) - gate)) * up)


@kernel
def project_logits(matrix: Any, buffers: Buffers, strip: int) -> None:
    _project(matrix, buffers.normed, len(buffers.logits), strip, 1, buffers.logits, strip * STRIP)
