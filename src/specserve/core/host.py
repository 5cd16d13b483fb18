"""The cores and memory that this process may use, a container's limits included."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")  # version 2, as a container sees it


def usable_cores() -> int:
    """Physical cores only: two threads on one core share its multipliers and its path to memory."""
    logical = os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(cores, psutil.cpu_count(logical=False) or logical)
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *_cgroup_numbers("memory.max")])


def _cgroup_numbers(file: str) -> list[int]:
    """Empty where there is no such limit."""
    try:
        return [int(word) for word in (_CGROUP / file).read_text(encoding="ascii").split()]
    except (OSError, ValueError):  # no limit is written as "max"
        return []
