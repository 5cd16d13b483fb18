"""Matmuls, with what follows them fused in. A task is one panel of outputs, for all rows."""

from typing import Any, NamedTuple

from specserve.backends.cpu.executor import Tasks
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.packing import Matrix, project
from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import LANES, PANEL, exp, floats_at, load, splat, store
from specserve.backends.cpu.step import Step, padded, row_address
from specserve.models.graph import GatedMatMul, MatMul


class _MatMul(NamedTuple):
    matrix: Matrix
    x: int
    out: int
    residual: int = -1
    is_gated: int = False  # Gate and up take turns in the matrix, panel by panel.
    has_silu: int = False


def lower_matmul(program: Program, op: MatMul) -> None:
    out, residual = program.output(op), program.values[op.residual].tensor if op.residual else -1
    matrix, x = program.matrix([op.linear]), program.values[op.x].tensor
    params = _MatMul(matrix, x, out.tensor, residual, has_silu=op.silu)
    program.run(matmul, params, out, Tasks(padded(op.width) // PANEL))


def lower_gated(program: Program, op: GatedMatMul) -> None:
    out, matrix = program.output(op), program.matrix([op.gate, op.up])
    params = _MatMul(matrix, program.values[op.x].tensor, out.tensor, is_gated=True, has_silu=True)
    program.run(matmul, params, out, Tasks(padded(op.width) // PANEL))


def matmul(op: _MatMul, step: Step, rows: int, panel: int, thread: int) -> None:
    parts, sums = 1 + op.is_gated, step.sums[thread]
    project(step, op.matrix, op.x, rows, parts * panel, parts, thread)
    for row in range(rows):
        out = floats_at(row_address(step, op.out, row) + 4 * panel * PANEL, PANEL)
        residual = floats_at(row_address(step, max(op.residual, 0), row) + 4 * panel * PANEL, PANEL)
        for lane in range(0, PANEL, LANES):
            value = load(sums[row], lane)
            if op.has_silu:
                value = _silu(value)
            if op.is_gated:
                value = value * load(sums[row], PANEL + lane)
            if op.residual >= 0:
                value = load(residual, lane) + value
            store(out, lane, value)


@kernel
def _silu(value: Any) -> Any:
    return value / (splat(1) + exp(splat(0) - value))
