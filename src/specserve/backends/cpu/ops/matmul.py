"""Matmuls, with what follows them fused in. A task is one panel of outputs, for all rows."""

from typing import Any, NamedTuple

from specserve.backends.cpu.executor import Tasks
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.ops.linear import matrices
from specserve.backends.cpu.packing import Matrix, project
from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import LANES, PANEL, exp, floats_at, load, splat, store
from specserve.backends.cpu.step import Step, padded, row_address
from specserve.models.graph import GatedMatMul, MatMul


class _MatMul(NamedTuple):
    matrix: Matrix
    up: Matrix  # If it has a tile, `matrix` is its gate.
    out: int
    residual: int = -1
    has_silu: int = False


def lower_matmul(program: Program, op: MatMul) -> None:
    out, residual = program.output(op), program.values[op.residual].tensor if op.residual else -1
    (matrix,) = matrices(program, op.x, [op.linear], out)
    params = _MatMul(matrix, Matrix(), out.tensor, residual, op.silu)
    program.run(matmul, params, out, Tasks(padded(op.width) // PANEL))


def lower_gated(program: Program, op: GatedMatMul) -> None:
    out = program.output(op)
    gate, up = matrices(program, op.x, [op.gate, op.up], out)
    program.run(matmul, _MatMul(gate, up, out.tensor, has_silu=True), out, Tasks(padded(op.width) // PANEL))


def matmul(op: _MatMul, step: Step, rows: int, panel: int, thread: int) -> None:
    sums = step.sums[thread]
    project(step, op.matrix, rows, panel, 0, thread)
    if op.up.tile:
        project(step, op.up, rows, panel, PANEL, thread)
    for row in range(rows):
        out = floats_at(row_address(step, op.out, row) + 4 * panel * PANEL, PANEL)
        residual = floats_at(row_address(step, max(op.residual, 0), row) + 4 * panel * PANEL, PANEL)
        for lane in range(0, PANEL, LANES):
            value = load(sums[row], lane)
            if op.has_silu:
                value = _silu(value)
            if op.up.tile:
                value = value * load(sums[row], PANEL + lane)
            if op.residual >= 0:
                value = load(residual, lane) + value
            store(out, lane, value)


@kernel
def _silu(value: Any) -> Any:
    return value / (splat(1) + exp(splat(0) - value))
