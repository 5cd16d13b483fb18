"""Matmuls, with what follows them fused in. A task is one panel of outputs, for all rows."""

from typing import Any, NamedTuple

from specserve.backends.cpu.executor import Tasks
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.ops.linear import matrices
from specserve.backends.cpu.packing import Matrix, project
from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import LANES, PANEL, exp, floats_at, load, splat, store
from specserve.backends.cpu.step import Step, padded, row_address
from specserve.models.graph import ACTIVATIONS, GatedMatMul, MatMul

SILU, _GELU = map(ACTIVATIONS.index, ("silu", "gelu"))


class Product(NamedTuple):
    matrix: Matrix
    up: Matrix  # If it has a tile, `matrix` is its gate.
    out: int
    activation: int = 0  # an index into ACTIVATIONS
    factor: int = -1
    residual: int = -1
    pairs: int = -1  # A mixture has its table of pairs here, and then the panels of one expert.
    panels: int = 0


def lower_matmul(program: Program, op: MatMul) -> None:
    out = program.output(op)
    others = [program.values[each].tensor if each else -1 for each in (op.factor, op.residual)]
    (matrix,) = matrices(program, program.values[op.x].tensor, [op.linear], out)
    params = Product(matrix, Matrix(), out.tensor, ACTIVATIONS.index(op.activation), *others)
    program.run(matmul, params, out, Tasks(padded(op.width) // PANEL))


def lower_gated(program: Program, op: GatedMatMul) -> None:
    out = program.output(op)
    gate, up = matrices(program, program.values[op.x].tensor, [op.gate, op.up], out)
    params = Product(gate, up, out.tensor, ACTIVATIONS.index(op.activation))
    program.run(matmul, params, out, Tasks(padded(op.width) // PANEL))


def matmul(op: Product, step: Step, rows: int, panel: int, thread: int) -> None:
    multiply(op, step, 0, rows, panel, panel, thread)


@kernel
def multiply(op: Product, step: Step, first: int, rows: int, panel: int, place: int, thread: int) -> None:
    """Multiplies some rows from `first` on by a panel, and writes the panel `place` of the output."""
    sums, start = step.sums[thread], 4 * place * PANEL
    project(step, op.matrix, first, rows, panel, 0, thread)
    if op.up.tile:
        project(step, op.up, first, rows, panel, PANEL, thread)
    for row in range(rows):
        out = floats_at(row_address(step, op.out, first + row) + start, PANEL)
        factor = floats_at(row_address(step, max(op.factor, 0), first + row) + start, PANEL)
        residual = floats_at(row_address(step, max(op.residual, 0), first + row) + start, PANEL)
        for lane in range(0, PANEL, LANES):
            value = load(sums[row], lane)
            if op.activation:
                value = activate(op.activation, value)
            if op.up.tile:
                value = value * load(sums[row], PANEL + lane)
            if op.factor >= 0:
                value = value * load(factor, lane)
            if op.residual >= 0:
                value = load(residual, lane) + value
            store(out, lane, value)


@kernel
def activate(kind: int, value: Any) -> Any:
    """Each is a sigmoid, times the value but for the sigmoid itself."""
    argument = value
    if kind == _GELU:
        argument = value * (splat(1.5957691216057308) + splat(0.07135481627260025) * value * value)
    return (value if kind <= _GELU else splat(1)) / (splat(1) + exp(splat(0) - argument))
