"""Runs a table of phases as one compiled call. A phase is a kernel, run for a number of independent tasks.

Every thread walks all phases. It claims tasks from its own share, which keeps its reads of the weights
contiguous, then from the other shares, and moves on once the phase's tasks are all done. No phase waits
for a *thread*, so one that the system has given to Triton for a moment delays at most its current task.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numba

from specserve.backends.cpu.jit import address_of, cacheable, invoke, kernel, python_entry
from specserve.backends.cpu.simd import fetch_add, peek, yield_core
from specserve.backends.cpu.step import Step
from specserve.core.arrays import Array, Ints

# A phase runs on all rows; on all if any needs logits; on all if any is not a tree node; or on those that
# need logits.
ALWAYS, IF_LOGITS, IF_TEXT, SELECTED = range(4)
_SPINS = 2000  # After about a microsecond, the missing task's thread may need this core.


class Tasks(NamedTuple):
    fixed: int = 0
    per_row: int = 0
    per_group: int = 0  # see `Step.groups`


class Phase(NamedTuple):
    kernel: int  # It is invoked with the addresses of `params` and the step, the rows, a task and a thread.
    params: int
    rows: int  # one of the four kinds above
    repeat: int  # It has so many rows for each of those.
    tasks: Tasks


@kernel
def _work(phases: Array, step: int, sizes: tuple[int, ...], counters: Ints, thread: int) -> None:
    """`sizes` has the rows of each kind, and then the groups."""
    threads = counters.shape[1] - 1
    for number in range(len(phases)):
        phase, claimed, done = phases[number], counters[number], 0
        rows = sizes[phase.rows] * phase.repeat
        if not rows:
            continue
        total = phase.tasks.fixed + phase.tasks.per_row * rows + phase.tasks.per_group * sizes[-1]
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, stop = owner * total // threads, (owner + 1) * total // threads
            while start + peek(claimed[owner]) < stop:
                task = start + fetch_add(claimed[owner], 1)
                if task < stop:
                    invoke(phase.kernel, phase.params, step, rows, task, thread)
                    done += 1
        fetch_add(claimed[threads], done)
        spins = 0
        while peek(claimed[threads]) < total:
            spins += 1
            if spins > _SPINS:
                yield_core()


@kernel
def _prepare(step: Step, counters: Ints) -> tuple[int, ...]:
    rows, selected, text = len(step.batch.slots), len(step.batch.logits_indices), 0
    for parent in step.batch.parent_slots:
        text += parent < 0
    for phase in range(len(counters)):
        for share in range(counters.shape[1]):
            counters[phase, share, 0] = 0
    return rows, rows if selected else 0, rows if text else 0, selected, len(step.groups)


def _run_pass(phases: Array, step: Step, counters: Ints) -> None:
    """`counters` is [phases, threads + 1, 8]: the tasks claimed from each thread's share, then those done."""
    a, b, c, d, e = _prepare(step, counters)  # A parallel loop can capture only numbers and arrays.
    shared = address_of(step)
    for thread in numba.prange(counters.shape[1] - 1):
        _work(phases, shared, (a, b, c, d, e), counters, numba.int64(thread))


@cache
def compiled_pass() -> Callable[[Array, Step, Ints], None]:
    return python_entry(cacheable(_run_pass), parallel=True)  # type: ignore[no-any-return]
