"""What every op with a matrix shares: the choice of a format, and the phases that prepare its inputs."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from specserve.backends.cpu.formats import choose_format
from specserve.backends.cpu.formats.base import Rounding
from specserve.backends.cpu.jit import cacheable
from specserve.backends.cpu.packing import PendingMatrix
from specserve.backends.cpu.program import Program, Value
from specserve.backends.cpu.simd import floats_at, index, primitive
from specserve.backends.cpu.step import Buffer, Step, padded, row_address
from specserve.backends.cpu.tile import tile_around
from specserve.core.arrays import Ints
from specserve.models.graph import Linear


class _Round(NamedTuple):
    x: int
    out: int
    spans: int
    span_bytes: int
    record_bytes: int
    is_interleaved: int
    runs: int


class _Reorder(NamedTuple):
    x: int
    out: int
    order: int  # the address of the inputs' indices, as floats
    width: int


def matrices(
    program: Program, x: int, parts: Sequence[Linear], on: Value, group: int = 0, runs: int = -1
) -> list[Any]:
    """A matrix for each of `parts`, for the next phase, which must run `on` the same rows of the tensor `x`.

    If that phase multiplies runs of rows apart, the tensor `runs` has each row's first row and count.
    """
    prepared: dict[tuple[Rounding | None, bytes], int] = {}
    found = []
    for part in parts:
        asked = program.options.precision.format_of(part.weight)
        weight, format = choose_format(program.weights[part.weight.name], asked)
        order = weight.coding.order if weight.coding else None
        if (key := (format.rounding, b"" if order is None else order.tobytes())) not in prepared:
            prepared[key] = _prepare(program, x, part.inputs, format.rounding, order, on, runs)
        bias = program.weights[part.bias.name] if part.bias else None
        found.append(PendingMatrix(prepared[key], weight, bias, format, group))
    return found


def _prepare(
    program: Program, x: int, width: int, rounding: Rounding | None, order: Ints | None, on: Value, runs: int
) -> int:
    if order is not None:
        out, indices = program.borrow(Buffer(padded(width), on.repeat)), order.astype(np.float32)
        program.constants[indices.ctypes.data] = indices
        program.run(reorder, _Reorder(x, out, indices.ctypes.data, width), on)
        x = out
    if rounding is None:
        return x
    spans = -(-width // rounding.span)
    out = program.borrow(Buffer(spans * rounding.size // 4, on.repeat))
    params = _Round(x, out, spans, 4 * rounding.span, rounding.size, rounding.is_interleaved, runs)
    program.run(_rounding_kernel(rounding), params, on)
    return out


def reorder(op: _Reorder, step: Step, rows: int, row: int, thread: int) -> None:
    source, order = floats_at(row_address(step, op.x, row), op.width), floats_at(op.order, op.width)
    target = floats_at(row_address(step, op.out, row), op.width)
    for at in range(op.width):
        target[at] = source[int(order[at])]


def _round_row(op: _Round, step: Step, rows: int, row: int, thread: int) -> None:
    run = floats_at(row_address(step, max(op.runs, 0), row), 2)
    start, length = (int(run[0]), int(run[1])) if op.runs >= 0 else (0, rows)
    first, count = tile_around(row - start, length) if op.is_interleaved else (row - start, 1)
    first += start
    source, target = row_address(step, op.x, row), row_address(step, op.out, first)
    for span in range(op.spans):
        record = target + (span * count + row - first) * op.record_bytes
        round_span(source + span * op.span_bytes, record)  # type: ignore[name-defined]  # noqa: F821


@cache
def _rounding_kernel(rounding: Rounding) -> Any:
    def emit(builder: Any, *addresses: Any) -> None:
        rounding.emit(builder, *addresses)

    return cacheable(_round_row, rounding.name, round_span=primitive(types.void(index, index))(emit))
