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


def lower_norm(program: Program, op: RMSNorm) -> None:
    out = program.output(op)
    params = _Norm(program.values[op.x].tensor, out.tensor, op.width, program.vector(op.weight), op.eps)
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
