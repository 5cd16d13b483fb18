"""A whole pass as one compiled call: a list of phases, each a number of independent tasks.

Every thread walks all phases. It claims tasks from its own share, which keeps its reads of the weights
contiguous, then from the other shares, and moves on once the phase's tasks are all done. No phase waits
for a *thread*, so one that the system has given to Triton for a moment delays at most its current task.
"""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import cast

import numba

from specserve.backends.cpu import stages
from specserve.backends.cpu.attention import attend
from specserve.backends.cpu.product import STRIP
from specserve.backends.cpu.simd import LANES, fetch_add, kernel, peek, yield_core
from specserve.backends.cpu.state import Buffers, Net
from specserve.backends.rows import Rows

NORM, HEADS, ATTEND, OUTPUT, MLP_NORM, GATED, DOWN, FINAL_NORM, LOGITS, FUSE = range(10)
_LAYER_PHASES = 7
_SPINS = 2000  # about a microsecond; after that the missing task's thread may need this core


def count_phases(num_layers: int) -> int:
    return _LAYER_PHASES * num_layers + 3


@kernel
def _count_tasks(net: Net, rows: Rows, buffers: Buffers, stage: int) -> int:
    if stage in (NORM, MLP_NORM):
        return len(rows.slot)
    if stage == HEADS:
        return net.num_heads + 2 * net.num_kv_heads
    if stage == ATTEND:
        return len(buffers.groups) * net.num_kv_heads
    if stage == FUSE and not len(buffers.features):
        return 0
    if stage in (OUTPUT, DOWN, FUSE):
        return (net.hidden_size + STRIP - 1) // STRIP
    if stage == GATED:
        return (net.intermediate_size + STRIP - 1) // STRIP
    if stage == FINAL_NORM:
        return len(rows.wanted) + (len(rows.slot) if net.taps[net.num_layers] >= 0 else 0)
    return buffers.logits.shape[1] // STRIP if len(rows.wanted) else 0


@kernel
def _run_task(net: Net, rows: Rows, buffers: Buffers, layer: int, stage: int, task: int, thread: int) -> None:
    if stage == NORM:
        stages.enter_layer(net, rows, buffers, layer, task)
    elif stage == MLP_NORM:
        stages.norm(net, net.norms[2 * layer + 1], buffers.residual[task], buffers.normed[task])
    elif stage == HEADS:
        stages.project_head(net, rows, buffers, layer, task, thread)
    elif stage == ATTEND:
        attend(net, rows, buffers, layer, task, thread)
    elif stage == OUTPUT:
        stages.project_residual(net.matrices[4 * layer + 1], buffers.attended, buffers, task, thread)
    elif stage == GATED:
        stages.project_gated(net.matrices[4 * layer + 2], buffers, task, thread)
    elif stage == DOWN:
        stages.project_residual(net.matrices[4 * layer + 3], buffers.gated, buffers, task, thread)
    elif stage == FINAL_NORM:
        stages.leave_layers(net, rows, buffers, task)
    elif stage == FUSE:
        stages.project_residual(net.matrices[4 * net.num_layers + 1], buffers.features, buffers, task, thread)
    else:
        stages.project_logits(net.matrices[4 * layer], buffers, task, thread)


@kernel
def _work(net: Net, rows: Rows, buffers: Buffers, thread: int) -> None:
    threads, phases = len(buffers.sums), len(buffers.counters)
    if not len(rows.wanted) and net.taps[net.num_layers] < 0:
        # The middle of a prompt: of the last layer, only the keys and values are ever read.
        phases = 1 + _LAYER_PHASES * (net.num_layers - 1) + ATTEND
    for phase in range(phases):
        layer, stage = divmod(phase - 1, _LAYER_PHASES)
        if phase == 0:
            stage = FUSE
        elif layer == net.num_layers:
            stage += FINAL_NORM
        counters, total, done = buffers.counters[phase], _count_tasks(net, rows, buffers, stage), 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, stop = owner * total // threads, (owner + 1) * total // threads
            while start + peek(counters[owner]) < stop:
                task = start + fetch_add(counters[owner], 1)
                if task < stop:
                    _run_task(net, rows, buffers, layer, stage, task, thread)
                    done += 1
        fetch_add(counters[threads], done)
        spins = 0
        while peek(counters[threads]) < total:
            spins += 1
            if spins > _SPINS:
                yield_core()


@cache
def compiled_pass() -> Callable[[Net, Rows, Buffers], None]:
    """The entry point. Numba compiles it at the first call and keeps the code on disk."""
    # Numba's cache notices a change to this file alone, but its key includes what the function closes over.
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "base.py", folder.parent / "rows.py"]
    version = zlib.crc32(b"".join(path.read_bytes() for path in sources), LANES)

    def run_pass(net: Net, rows: Rows, buffers: Buffers) -> int:
        boxed = [(net, rows, buffers)]  # a parallel loop cannot capture a tuple of arrays, but can a list
        for thread in numba.prange(len(buffers.sums)):
            _work(boxed[0][0], boxed[0][1], boxed[0][2], numba.int64(thread))
        return version

    return cast(
        Callable[[Net, Rows, Buffers], None], numba.njit(parallel=True, nogil=True, cache=True)(run_pass)
    )
