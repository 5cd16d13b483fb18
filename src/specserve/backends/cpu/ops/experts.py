"""A mixture of experts. The pairs of a row and an expert are sorted by expert, so each is read once a pass.

A row's bits do not depend on the others: its experts' outputs are added in order of their scores.
"""

from typing import NamedTuple

import numpy as np

from specserve.backends.cpu.executor import Tasks
from specserve.backends.cpu.jit import inlined, kernel
from specserve.backends.cpu.ops.linear import matrices
from specserve.backends.cpu.ops.matmul import SILU, Product, multiply
from specserve.backends.cpu.packing import Matrix
from specserve.backends.cpu.program import Program, Value
from specserve.backends.cpu.simd import LANES, PANEL, floats_at, fma, load, splat, store
from specserve.backends.cpu.step import Buffer, Step, padded, row_address
from specserve.core.arrays import Floats
from specserve.models.graph import Experts

# The table of pairs holds these as floats. The first three describe a sorted row: its expert, and the run of
# rows that share it. The others describe a pair in the order of rows and scores.
_FIRST, _COUNT, _EXPERT, _CHOICE, _WEIGHT, _PLACE, _FIELDS = range(7)


class _Mixture(NamedTuple):
    x: int
    scores: int
    pairs: int
    counts: int
    inputs: int  # This and `outputs` have the sorted rows.
    outputs: int
    out: int
    residual: int
    width: int
    num_experts: int
    top_k: int
    renormalize: int
    shared: int = -1
    shared_gate: int = -1


def lower_experts(program: Program, op: Experts) -> None:
    out, spec, size, width = program.output(op), op.spec, op.down.inputs, padded(op.width)
    sizes = _FIELDS, width, padded(size), width
    pairs, inputs, hidden, outputs = (program.borrow(Buffer(each, spec.top_k)) for each in sizes)
    x, scores, residual = (program.values[each].tensor for each in (op.x, op.scores, op.residual))
    shared = [program.values[each].tensor for each in op.shared]
    counts = program.borrow(Buffer(spec.num_experts))
    tensors = x, scores, pairs, counts, inputs, outputs, out.tensor, residual
    params = _Mixture(*tensors, width, spec.num_experts, spec.top_k, spec.renormalize, *shared)
    on = Value(inputs, out.rows, spec.top_k)
    program.run(choose, params, out)
    program.run(sort_pairs, params, on, Tasks(1))
    program.run(gather, params, on)
    gate, up = matrices(program, inputs, [op.gate, op.up], on, size, pairs)
    panels = padded(size) // PANEL
    widening = Product(gate, up, hidden, SILU, pairs=pairs, panels=panels)
    program.run(run_expert, widening, on, Tasks(per_row=panels))
    (down,), panels = matrices(program, hidden, [op.down], on, op.width, pairs), width // PANEL
    narrowing = Product(down, Matrix(), outputs, pairs=pairs, panels=panels)
    program.run(run_expert, narrowing, on, Tasks(per_row=panels))
    program.run(combine, params, out)


def choose(op: _Mixture, step: Step, rows: int, row: int, thread: int) -> None:
    """Ties go to the lowest expert. A score that is not finite goes on to the logits, through the weights."""
    scores = floats_at(row_address(step, op.scores, row), op.num_experts)
    left = floats_at(row_address(step, op.counts, row), op.num_experts)
    peak, total, chosen = scores[0], np.float32(0), np.float32(0)
    for expert in range(op.num_experts):
        peak = max(peak, scores[expert])
    for expert in range(op.num_experts):
        left[expert] = np.exp(scores[expert] - peak)
        total += left[expert]
    for rank in range(op.top_k):
        best = 0
        for expert in range(op.num_experts):
            best = expert if left[expert] > left[best] or left[best] < 0 else best
        pair = _pair(step, op.pairs, row * op.top_k + rank)
        pair[_CHOICE], pair[_WEIGHT], left[best] = best, left[best] / total, -1
        chosen += pair[_WEIGHT]
    for rank in range(op.top_k if op.renormalize else 0):
        _pair(step, op.pairs, row * op.top_k + rank)[_WEIGHT] /= chosen


def sort_pairs(op: _Mixture, step: Step, rows: int, task: int, thread: int) -> None:
    places, first = floats_at(row_address(step, op.counts, 0), op.num_experts), 0
    for expert in range(op.num_experts):
        places[expert] = 0
    for number in range(rows):
        places[int(_pair(step, op.pairs, number)[_CHOICE])] += 1
    for expert in range(op.num_experts):
        count = int(places[expert])
        for place in range(first, first + count):
            row = _pair(step, op.pairs, place)
            row[_FIRST], row[_COUNT], row[_EXPERT] = first, count, expert
        places[expert], first = first, first + count
    for number in range(rows):
        pair = _pair(step, op.pairs, number)
        pair[_PLACE] = places[int(pair[_CHOICE])]
        places[int(pair[_CHOICE])] += 1


def gather(op: _Mixture, step: Step, rows: int, number: int, thread: int) -> None:
    source = floats_at(row_address(step, op.x, number // op.top_k), op.width)
    target = floats_at(row_address(step, op.inputs, int(_pair(step, op.pairs, number)[_PLACE])), op.width)
    for at in range(0, op.width, LANES):
        store(target, at, load(source, at))


def run_expert(op: Product, step: Step, rows: int, task: int, thread: int) -> None:
    """A run of rows has a task for each row and panel, and those of its first row do the work."""
    place, panel = divmod(task, op.panels)
    row = _pair(step, op.pairs, place)
    if place == int(row[_FIRST]):
        multiply(op, step, place, int(row[_COUNT]), int(row[_EXPERT]) * op.panels + panel, panel, thread)


def combine(op: _Mixture, step: Step, rows: int, row: int, thread: int) -> None:
    out = floats_at(row_address(step, op.out, row), op.width)
    residual = floats_at(row_address(step, op.residual, row), op.width)
    for at in range(0, op.width, LANES):
        store(out, at, load(residual, at))
    for rank in range(op.top_k):
        pair = _pair(step, op.pairs, row * op.top_k + rank)
        _add(out, floats_at(row_address(step, op.outputs, int(pair[_PLACE])), op.width), pair[_WEIGHT])
    if op.shared >= 0:
        gate = floats_at(row_address(step, op.shared_gate, row), 1)[0]
        _add(out, floats_at(row_address(step, op.shared, row), op.width), gate)


@inlined
def _pair(step: Step, pairs: int, number: int) -> Floats:
    found: Floats = floats_at(row_address(step, pairs, number), _FIELDS)
    return found


@kernel
def _add(total: Floats, values: Floats, weight: float) -> None:
    for at in range(0, len(total), LANES):
        store(total, at, fma(load(values, at), splat(weight), load(total, at)))
