"""How fast all cores together can read memory, which bounds plain decoding."""

import statistics
from functools import partial

import numba
import numpy as np

from specserve.bench.prompts import Prompt
from specserve.bench.run import time_in_turns
from specserve.bench.timing import Runner, Timing
from specserve.core.arrays import Array
from specserve.core.host import usable_cores
from specserve.models.decoder import EMBEDDING
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES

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
    def __init__(self, network: Network) -> None:
        numba.set_num_threads(cores := usable_cores())
        words = _BYTES // (64 * cores) + 136  # With a power of two, the streams would compete for cache sets.
        _read(memory := np.arange(cores * 8 * words).reshape(cores, 8, words))
        weights = sum(param.size for param in network.graph.params if param.name != EMBEDDING)
        self._size = weights * (network.spec.quantized_bits / 8 or FLOAT_BYTES[network.spec.dtype])
        self._memory, self._seen = memory, list[tuple[Timing, float]]()

    def around(self, plain: Runner, prompt: Prompt) -> Timing:
        """Other tenants' use of the memory changes within a run, so it is measured around each request."""
        reading = partial(time_in_turns, {"": partial(_read, self._memory)}, 20)
        before, timing, after = reading()[""], plain(prompt), reading()[""]
        self._seen.append((timing, self._memory.nbytes / statistics.mean(before + after)))
        return timing

    def figures(self) -> dict[str, object] | None:
        """A token reads each weight once. After a long prompt it also reads much of the cache."""
        short = [(timing, speed) for timing, speed in self._seen if timing.answer.num_input_tokens < 200]
        least = sum(timing.decode_tokens * self._size / speed for timing, speed in short)
        seconds = sum(timing.decode_seconds for timing, _ in short)
        speeds = [round(speed / 1e9, 1) for _, speed in self._seen]
        return {"gb_per_s": speeds, "share_of_limit": least / seconds} if seconds else None
