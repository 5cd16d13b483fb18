"""The stages of a layer other than attention. A call is one task: one row of a norm, or some outputs."""

from typing import Any

import numpy as np

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.cpu import cache
from specserve.backends.cpu.narrow import narrow
from specserve.backends.cpu.product import INT8_PAIRS, STRIP, times_weights
from specserve.backends.cpu.simd import LANES, exp, fma, kernel, lane_sum, load, load_from, splat, store
from specserve.backends.cpu.state import Buffers, Net
from specserve.backends.rows import Rows
from specserve.core.arrays import Floats


@kernel
def _project(
    matrix: Any,
    left: Floats,
    first: int,
    strips: int,
    out: Floats,
    column: int,
    buffers: Buffers,
    thread: int,
) -> None:
    """`left` times some strips of `matrix`, into `out` from `column` on."""
    if matrix.form >= INT8_PAIRS:  # each thread narrows the inputs for itself, which spares a phase
        narrowed = buffers.narrowed[thread][: len(left)]
        if buffers.narrowed_for[thread, 0] != matrix.planes:
            buffers.narrowed_for[thread, 0] = matrix.planes
            for row in range(len(left)):
                narrow(matrix.form, left[row], 2 * matrix.depth, narrowed[row])
        left = narrowed
    for strip in range(first, first + strips):
        weights = matrix.planes + strip * matrix.strip_stride
        times_weights(
            left, 0, len(left), weights, matrix.plane_stride, matrix.form, matrix.depth, out, column, 0
        )
        for row in range(len(left)):
            unit = splat(left[row, left.shape[1] - 1] if matrix.form >= INT8_PAIRS else np.float32(1))
            for lane in range(0, STRIP, LANES):
                scale = load_from(matrix.scale, strip * STRIP + lane) * unit
                bias = load_from(matrix.bias, strip * STRIP + lane)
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
    if len(normed) >= 2 * width:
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
    matrix, sums = net.matrices[4 * layer], buffers.sums[thread]
    _project(matrix, buffers.normed, head * net.head_strips, net.head_strips, sums, 0, buffers, thread)
    kind, kv_head = divmod(head - net.num_heads, net.num_kv_heads)
    shared, half = net.num_heads // net.num_kv_heads, net.head_dim // 2
    scale = np.float32(1 / np.sqrt(net.head_dim))
    for row in range(len(rows.slot)):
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
    _project(matrix, inputs, strip, 1, sums, 0, buffers, thread)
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
    _project(matrix, buffers.normed, 2 * strip, 2, sums, 0, buffers, thread)
    for row in range(len(buffers.normed)):
        for lane in range(0, STRIP, LANES):
            gate, up = load(sums[row], lane), load(sums[row], STRIP + lane)
            store(buffers.gated[row], strip * STRIP + lane, gate / (splat(1) + exp(splat(0) - gate)) * up)


@kernel
def project_logits(matrix: Any, buffers: Buffers, strip: int, thread: int) -> None:
    left = buffers.normed[: len(buffers.logits)]
    _project(matrix, left, strip, 1, buffers.logits, strip * STRIP, buffers, thread)
