from typing import NamedTuple

import numpy as np

from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import LANES, PANEL, floats_at, fma, lane_sum, load, splat, store
from specserve.backends.cpu.step import Step, row_address
from specserve.models.graph import RMSNorm


class _Norm(NamedTuple):
    x: int
    out: int
    width: int
    weight: int
    eps: float
    residual: int


def lower_norm(program: Program, op: RMSNorm) -> None:
    out, residual = program.output(op), program.values[op.residual].tensor if op.residual else -1
    params = _Norm(
        program.values[op.x].tensor, out.tensor, op.width, program.vector(op.weight), op.eps, residual
    )
    program.run(rms_norm, params, out)


def rms_norm(op: _Norm, step: Step, rows: int, row: int, thread: int) -> None:
    squares, width = splat(0), -(-op.width // PANEL) * PANEL
    source, weight = floats_at(row_address(step, op.x, row), width), floats_at(op.weight, width)
    target = floats_at(row_address(step, op.out, row), width)
    for at in range(0, width, LANES):
        squares = fma(load(source, at), load(source, at), squares)
    scale = splat(1 / np.sqrt(lane_sum(squares) / op.width + op.eps))
    for at in range(0, width, LANES):
        store(target, at, load(source, at) * scale * load(weight, at))
    residual = floats_at(row_address(step, max(op.residual, 0), row), width)
    for at in range(0, width if op.residual >= 0 else 0, LANES):
        store(target, at, load(residual, at) + load(target, at))
