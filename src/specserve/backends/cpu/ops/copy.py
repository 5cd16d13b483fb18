"""The ops that only move values, all through one kernel. A task is one row."""

from typing import NamedTuple

from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.program import Program
from specserve.backends.cpu.simd import PANEL, floats_at
from specserve.backends.cpu.step import Step, row_address
from specserve.core.arrays import Floats
from specserve.models.graph import Concat, Either, Op, Recurrent, Select, Stack, TargetState

# A task's row stands for its physical slot, its parent's slot, one of those that need logits, itself if it
# is a tree node, or itself.
_SLOT, _PARENT, _SELECTED, _NODE, _SAME = range(5)


class _Copy(NamedTuple):
    x: int
    out: int
    width: int
    x_row: int = _SAME
    out_row: int = _SAME
    column: int = 0
    repeat: int = 1  # The target's row is multiplied by this, and `offset` is added.
    offset: int = 0


def lower_target_state(program: Program, op: TargetState) -> None:
    out, states = program.output(op), program.add(program.target_states[op.layer])
    program.run(copy, _Copy(states, out.tensor, op.width, x_row=_SLOT), out)


def lower_recurrent(program: Program, op: Recurrent) -> None:
    out, first, carried = program.output(op), program.values[op.first], program.cache.states[:, -1]
    program.run(copy, _Copy(first.tensor, out.tensor, op.width), first)
    program.run(copy, _Copy(program.add(carried), out.tensor, op.width, x_row=_PARENT), out)


def lower_either(program: Program, op: Either) -> None:
    out, text, node = program.output(op), program.values[op.text], program.values[op.node]
    program.run(copy, _Copy(text.tensor, out.tensor, op.width), text)
    program.run(copy, _Copy(node.tensor, out.tensor, op.width, x_row=_NODE), node)


def lower_concat(program: Program, op: Concat) -> None:
    out, column = program.output(op), 0
    for part in op.parts:
        program.run(copy, _Copy(program.values[part].tensor, out.tensor, part.width, column=column), out)
        column += part.width


def lower_select(program: Program, op: Select) -> None:
    out = program.output(op)
    program.run(copy, _Copy(program.values[op.x].tensor, out.tensor, op.width, _SELECTED), out)


def lower_stack(program: Program, op: Stack) -> None:
    out = program.output(op, repeat=len(op.parts))
    for offset, part in enumerate(map(program.values.__getitem__, op.parts)):
        params = _Copy(part.tensor, out.tensor, op.width, repeat=len(op.parts), offset=offset)
        program.run(copy, params, part)


def keep_state(program: Program, op: Op, states: Floats) -> None:
    """Writes an op's result to the rows' slots of `states`."""
    value = program.values[op]
    program.run(copy, _Copy(value.tensor, program.add(states), op.width, out_row=_SLOT), value)


def copy(op: _Copy, step: Step, rows: int, row: int, thread: int) -> None:
    source_row = _find_row(step, op.x_row, row)
    if source_row >= 0:
        source = floats_at(row_address(step, op.x, source_row), op.width)
        target_row = _find_row(step, op.out_row, row) * op.repeat + op.offset
        target = floats_at(row_address(step, op.out, target_row) + 4 * op.column, op.width)
        for at in range(op.width):
            target[at] = source[at]
        for at in range(op.width, op.width + -(op.column + op.width) % PANEL):
            target[at] = 0


@kernel
def _find_row(step: Step, kind: int, row: int) -> int:
    batch = step.batch
    if kind == _NODE:
        return -1 if batch.parent_slots[row] < 0 else row
    indices = batch.slot_mapping if kind == _SLOT else batch.parent_slots
    indices = batch.logits_indices if kind == _SELECTED else indices
    return row if kind == _SAME else int(indices[row])
