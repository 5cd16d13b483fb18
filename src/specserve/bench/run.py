"""Runs every prompt with every method in turn, so that a machine's drift affects all methods alike."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product, repeat
from typing import Any

import psutil

from specserve.bench.prompts import Prompt
from specserve.bench.ranges import Ratio, compare
from specserve.bench.timing import Runner, Timing
from specserve_client import InvalidRequest

_BUSY_SHARE = 0.25


@dataclass(frozen=True)
class Run:
    prompt: Prompt
    method: str
    round: int
    timing: Timing


def in_turns(names: Iterable[str]) -> Iterator[list[str]]:
    """Yields one order after another, in which no name is always first."""
    order = list(names)
    while True:
        yield order
        order = order[1:] + order[:1]


def interleave(prompts: Sequence[Prompt], runners: Mapping[str, Runner], rounds: int) -> Iterator[Run]:
    for (number, prompt), order in zip(product(range(rounds), prompts), in_turns(runners), strict=False):
        for method in order:
            try:
                timing = runners[method](prompt)
            except InvalidRequest as error:
                raise InvalidRequest(f"prompt {prompt.id}", str(error)) from None
            yield Run(prompt, method, number, timing)


def time_in_turns(
    jobs: Mapping[Any, Callable[[], object]], rounds: int, warm_up: int = 0
) -> dict[Any, list[float]]:
    """Gives each job's seconds in each round after the first `warm_up`."""
    seconds: dict[Any, list[float]] = {name: [] for name in jobs}
    for order in islice(in_turns(jobs), warm_up + rounds):
        for name in order:
            started = time.perf_counter()
            jobs[name]()
            seconds[name].append(time.perf_counter() - started)
    return {name: each[warm_up:] for name, each in seconds.items()}


def time_ratio(seconds: Iterable[float], others: Iterable[float]) -> Ratio:
    return compare(zip(seconds, repeat(1)), zip(others, repeat(1)))


def busy_warning() -> str:
    """Call this while none of our requests is open, so that whatever runs is somebody else's work."""
    shares = psutil.cpu_percent(0.3, percpu=True)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(shares))
    busy = sum(shares[core] for core in cores if core < len(shares)) / len(cores) / 100
    if busy < _BUSY_SHARE:
        return ""
    return "Warning: other work is using this machine's cores, so these figures may not repeat."
