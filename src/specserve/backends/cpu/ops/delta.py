"""The gated delta rule in two phases: the convolution for some channels, and then the state of one head.

A task takes a whole segment, row after row. A row of the text changes the request's state in place. A tree
node makes a copy from its parent's with the same arithmetic, so it has the bits that it would have as text.
The inputs are kept, and `CpuModel.advance` runs these phases again on the accepted rows alone.
"""

from typing import Any, NamedTuple

import numpy as np

from specserve.backends.cpu.executor import Tasks
from specserve.backends.cpu.jit import inlined, kernel
from specserve.backends.cpu.ops.matmul import SILU, activate
from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import LANES, PANEL, address, floats_at, fma, lane_sum, load, splat, store
from specserve.backends.cpu.step import Buffer, Step, padded, row_address
from specserve.core.arrays import Floats
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.models.graph import DeltaRule

_CHANNELS = 512  # So many are a task of the convolution.


class _Delta(NamedTuple):
    qkv: int
    beta: int
    decay: int
    gate: int
    mixed: int  # the convolution's result
    out: int
    state: int  # the address of [taps - 1, channels] of inputs, and then [heads, panels, key_dim, PANEL]
    state_stride: int
    scratch: int  # The address of [threads, nodes + 1, a head's state]. The last is for a row's vectors.
    conv: int  # the address of [taps, channels]
    rates: int  # the address of [2, padded heads], with the biases second
    norm: int
    channels: int  # padded
    taps: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    is_tiled: int
    eps: float


def lower_delta(program: Program, op: DeltaRule) -> None:
    spec, out, channels = op.spec, program.output(op), padded(op.spec.channels)
    conv = program.constants[op] = np.zeros((spec.conv_taps, channels), np.float32)
    conv[:, : spec.channels] = program.weights[op.conv.name].dequantize().T
    if spec not in program.constants:
        size = (spec.key_dim + 2) * padded(spec.value_dim)
        program.constants[spec] = np.zeros((program.threads, MAX_DRAFT_TOKENS + 1, size), np.float32)
    states = program.cache.recurrent[:, op.layer]
    inputs = [program.values[each].tensor for each in op.inputs]
    tensors = *inputs, program.borrow(Buffer(channels)), out.tensor
    places = states.ctypes.data, states.strides[0], program.constants[spec].ctypes.data, conv.ctypes.data
    vectors = program.vector(op.rate, op.decay_bias), program.vector(op.norm)
    sizes = channels, spec.conv_taps, spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim
    params = _Delta._make((*tensors, *places, *vectors, *sizes, spec.is_tiled, op.eps))
    program.run(convolve, params, out, Tasks(per_group=-(-channels // _CHANNELS)), is_recurrent=True)
    program.run(scan, params, out, Tasks(per_group=spec.num_value_heads), is_recurrent=True)


def convolve(op: _Delta, step: Step, rows: int, task: int, thread: int) -> None:
    batch, (first, stop), start = step.batch, _segment(step, task), task // len(step.groups) * _CHANNELS
    size, text_stop = min(_CHANNELS, op.channels - start), first
    for tap in range(op.taps - 1 if first < stop and not batch.slots[first] else 0):
        _fill(_input(op, step, first, first - 1 - tap, start, size), 0)
    for row in range(first, stop):
        mixed, source = floats_at(row_address(step, op.mixed, row) + 4 * start, size), row
        _fill(mixed, 0)
        for tap in range(op.taps - 1, -1, -1):
            inputs = _input(op, step, first, source, start, size)
            weights = floats_at(op.conv + 4 * (tap * op.channels + start), size)
            for at in range(0, size, LANES):
                store(mixed, at, fma(load(inputs, at), load(weights, at), load(mixed, at)))
            source = batch.previous_rows[source] if source >= first else source - 1
        for at in range(0, size, LANES):
            store(mixed, at, activate(SILU, load(mixed, at)))
        text_stop += batch.parent_slots[row] < 0
    for back in range(op.taps - 1 if first < stop else 0, 0, -1):
        kept = _input(op, step, first, first - back, start, size)
        inputs = _input(op, step, first, text_stop - back, start, size)
        for at in range(0, size, LANES):
            store(kept, at, load(inputs, at))


def scan(op: _Delta, step: Step, rows: int, task: int, thread: int) -> None:
    batch, (first, stop), head = step.batch, _segment(step, task), task // len(step.groups)
    width = -(-op.value_dim // PANEL) * PANEL
    size, spacing = op.key_dim * width, 4 * (op.key_dim + 2) * width
    own = op.state + batch.states[first] * op.state_stride + 4 * ((op.taps - 1) * op.channels + head * size)
    nodes, first_node = op.scratch + thread * (MAX_DRAFT_TOKENS + 1) * spacing, first
    values = floats_at(nodes + MAX_DRAFT_TOKENS * spacing, width)
    key_head = head % op.key_heads if op.is_tiled else head // (op.value_heads // op.key_heads)
    if first < stop and not batch.slots[first]:
        _fill(floats_at(own, size), 0)
    for row in range(first, stop):
        first_node += batch.parent_slots[row] < 0
        parent = batch.previous_rows[row] - first_node
        before = floats_at(own if parent < 0 else nodes + parent * spacing, size)
        after = floats_at(own if row < first_node else nodes + (row - first_node) * spacing, size)
        mixed = row_address(step, op.mixed, row)
        query = floats_at(mixed + 4 * key_head * op.key_dim, op.key_dim)
        key = floats_at(mixed + 4 * (op.key_heads + key_head) * op.key_dim, op.key_dim)
        given = floats_at(mixed + 4 * (2 * op.key_heads * op.key_dim + head * op.value_dim), op.value_dim)
        for at in range(width):
            values[at] = given[at] if at < op.value_dim else 0
        beta, kept = _gates(op, step, row, head)
        key_scale = 1 / np.sqrt(_squares(key) + np.float32(1e-6))
        for panel in range(0, width, PANEL):
            at = panel * op.key_dim
            _update(before[at:], after[at:], query, key, values[panel:], key_scale, beta, kept)
        _write(op, step, row, head, values, 1 / np.sqrt((_squares(query) + np.float32(1e-6)) * op.key_dim))


@kernel
def _update(
    before: Floats,
    after: Floats,
    query: Floats,
    key: Floats,
    values: Floats,
    scale: float,
    beta: float,
    kept: float,
) -> None:
    """One panel of a head's state. `scale` makes the key a unit vector. The output replaces the values."""
    a = b = c = d = splat(0)
    for feature in range(len(key)):
        at, factor = feature * PANEL, splat(key[feature])
        a, b = fma(load(before, at), factor, a), fma(load(before, at + LANES), factor, b)
        c, d = fma(load(before, at + 2 * LANES), factor, c), fma(load(before, at + 3 * LANES), factor, d)
    decay, recalled, written = splat(kept), splat(kept * scale), splat(beta * scale)
    fix_a, fix_b = (load(values, 0) - a * recalled) * written, (load(values, LANES) - b * recalled) * written
    fix_c = (load(values, 2 * LANES) - c * recalled) * written
    fix_d = (load(values, 3 * LANES) - d * recalled) * written
    a = b = c = d = splat(0)
    for feature in range(len(key)):
        at, factor, reading = feature * PANEL, splat(key[feature]), splat(query[feature])
        a = fma(_renew(before, after, at, decay, factor, fix_a), reading, a)
        b = fma(_renew(before, after, at + LANES, decay, factor, fix_b), reading, b)
        c = fma(_renew(before, after, at + 2 * LANES, decay, factor, fix_c), reading, c)
        d = fma(_renew(before, after, at + 3 * LANES, decay, factor, fix_d), reading, d)
    for number, total in enumerate((a, b, c, d)):
        store(values, number * LANES, total)


@kernel
def _renew(before: Floats, after: Floats, at: int, decay: Any, key: Any, fix: Any) -> Any:
    value = fma(key, fix, load(before, at) * decay)
    store(after, at, value)
    return value


@kernel
def _gates(op: _Delta, step: Step, row: int, head: int) -> tuple[float, float]:
    """How much of the correction is written, and how much of the state is kept."""
    spacing = -(-op.value_heads // PANEL) * PANEL
    rates = floats_at(op.rates, 2 * spacing)
    beta = floats_at(row_address(step, op.beta, row), op.value_heads)[head]
    decay = floats_at(row_address(step, op.decay, row), op.value_heads)[head] + rates[spacing + head]
    softplus = max(decay, 0) + np.log1p(np.exp(-abs(decay)))
    # Products of a tiny share would be subnormal, and so a hundred times slower.
    return 1 / (1 + np.exp(-beta)), np.exp(max(rates[head] * softplus, -30))


@kernel
def _write(op: _Delta, step: Step, row: int, head: int, values: Floats, scale: float) -> None:
    """Norms a head's output, which is `values` times `scale`, and gates it."""
    start, weight = 4 * head * op.value_dim, floats_at(op.norm, len(values))
    factor = splat(scale / np.sqrt(scale * scale * _squares(values) / op.value_dim + op.eps))
    gate = floats_at(address(values) + 4 * len(values), len(values))
    given = floats_at(row_address(step, op.gate, row) + start, op.value_dim)
    for at in range(len(values)):
        gate[at] = given[at] if at < op.value_dim else 0
    for at in range(0, len(values), LANES):
        store(values, at, load(values, at) * factor * load(weight, at) * activate(SILU, load(gate, at)))
    spare = -op.value_heads * op.value_dim % PANEL if head == op.value_heads - 1 else 0
    out = floats_at(row_address(step, op.out, row) + start, op.value_dim + spare)
    for at in range(len(out)):
        out[at] = values[at] if at < op.value_dim else 0


@kernel
def _segment(step: Step, task: int) -> tuple[int, int]:
    """The rows of the segment that the task's group begins, and none for a later group."""
    batch, first = step.batch, step.groups[task % len(step.groups), 0]
    is_later = first > 0 and batch.segments[first - 1] == batch.segments[first]
    return first, first if is_later else first + batch.ends[first] - batch.slots[first]


@inlined
def _input(op: _Delta, step: Step, first: int, row: int, start: int, size: int) -> Floats:
    """Some channels of a row. Those before the segment's `first` row are in its state."""
    earlier = op.state + step.batch.states[first] * op.state_stride + 4 * (first - 1 - row) * op.channels
    found: Floats = floats_at((row_address(step, op.qkv, row) if row >= first else earlier) + 4 * start, size)
    return found


@kernel
def _squares(values: Floats) -> float:
    whole, total = len(values) // LANES * LANES, splat(0)
    for at in range(0, whole, LANES):
        total = fma(load(values, at), load(values, at), total)
    found: float = lane_sum(total)
    for at in range(whole, len(values)):
        found += values[at] * values[at]
    return found


@kernel
def _fill(values: Floats, value: float) -> None:
    for at in range(len(values)):
        values[at] = value
