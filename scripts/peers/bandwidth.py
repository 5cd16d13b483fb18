"""How fast all cores together can read memory, which bounds plain decoding."""

import time

import numba
import numpy as np

from specserve.core.arrays import Array
from specserve.core.host import usable_cores

_BYTES = 2**30  # far beyond any cache


@numba.njit(parallel=True)  # type: ignore[untyped-decorator]
def _read(shares: Array) -> int:
    """`shares` is [cores, 8, words]. A core draws more through eight streams than through one."""
    total = 0
    for core in numba.prange(len(shares)):
        own, subtotal = shares[core], 0
        for at in range(own.shape[1]):
            for stream in range(8):
                subtotal += own[stream, at]
        total += subtotal
    return total


class Bandwidth:
    def __init__(self) -> None:
        cores = usable_cores()
        numba.set_num_threads(cores)
        words = _BYTES // (64 * cores) + 136  # no power of two, or the streams would compete for cache sets
        self._memory = np.arange(cores * 8 * words).reshape(cores, 8, words)
        _read(self._memory)

    def __call__(self) -> float:
        """Bytes a second, over about a second."""
        began, passes = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 1:
            _read(self._memory)
            passes += 1
        return passes * self._memory.nbytes / seconds
