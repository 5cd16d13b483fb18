"""Which guides have a worker, and which are compiled next.

Every guide gets a short first try, so an ordinary one never waits long behind harmful ones. One that needs
more queues for a longer try in the next tier. A guide also queues again if its worker was lost, or killed to
free memory: its new worker reads the answer so far, and the request goes on.
"""

import os
import select
from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from specserve.core.errors import InvalidRequest, Unavailable, one_line
from specserve.core.grammar import MASK_SECONDS, Grammar, Patience
from specserve.core.runtime import Request
from specserve.engine.guides.launcher import Describe, Launcher
from specserve.engine.sequence import Sequence


class _Tier(NamedTuple):
    seconds: float  # This is the CPU time to compile in. An ordinary guide takes 0.005.
    slots: int  # guides that may compile at once
    nice: int


_TIERS = (_Tier(0.015, 8, 5), _Tier(0.2, 1, 10), _Tier(3.0, 1, 10))
_COMPILED_AHEAD = 4  # small guides that are compiled beyond those that can run
_MB = 1 << 20
_TYPICAL_BYTES = 5 * _MB  # the memory of an ordinary guide's worker
_SMALL_BYTES = 7 * _MB  # A guide up to this size need not wait for memory.
_WORKER_BYTES = 80 * _MB
_MAX_LOSSES = 2  # A request gets a new worker for this many lost ones.
_POLL_MILLISECONDS = 10  # A command to the engine may wait this long.


@dataclass(eq=False)
class _Job:
    sequence: Sequence
    grammar: Grammar
    tier: int = 0
    losses: int = 0


class Guides:
    """Only the engine's thread may call these methods, except for `make_grammar`."""

    def __init__(self, describe: Describe, max_num_seqs: int) -> None:
        self._max_workers = max_num_seqs + _COMPILED_AHEAD
        self._memory_budget = self._max_workers * _TYPICAL_BYTES  # Large guides start only below this.
        self._launcher = Launcher(describe, _WORKER_BYTES, self._memory_budget + _WORKER_BYTES)
        self._patience = Patience()
        self._working: dict[Sequence, _Job] = {}
        # The keys are the tier and `is_background`, in the order in which the queues are served.
        self._queues: dict[tuple[int, bool], dict[Sequence, _Job]] = {
            key: {} for key in product(range(len(_TIERS)), (False, True))
        }

    def make_grammar(self, request: Request) -> Grammar:
        if not hasattr(os, "fork"):
            field = "tools" if request.tools else "guided_decoding_guide"
            raise InvalidRequest(field, "guides run in forked processes, which this system lacks")
        return Grammar(request, self._patience)

    def add(self, sequence: Sequence) -> None:
        assert sequence.sampler.grammar
        self._enqueue(_Job(sequence, sequence.sampler.grammar))

    def remove(self, sequence: Sequence) -> None:
        for jobs in (self._working, *self._queues.values()):
            if job := jobs.pop(sequence, None):
                job.grammar.detach()

    def attend(self) -> list[tuple[Sequence, Grammar]]:
        """Reads the workers' replies and starts new workers. Returns those whose state may have changed."""
        if not (self._working or any(self._queues.values())):
            return []
        self._patience.renew()
        jobs = list(self._working.values())
        for job in jobs:
            grammar, was_compiled = job.grammar, job.grammar.is_compiled
            grammar.refresh(may_wait=bool(job.sequence.block_table))
            if grammar.death:
                self._after_death(job)
            elif not (was_compiled or job.tier) and grammar.size > _SMALL_BYTES and not self._has_memory():
                self._retry(job, 1)
        return [(job.sequence, job.grammar) for job in jobs + self._start_workers()]

    def wait(self) -> None:
        """A step with nothing to run sleeps here a little, or until a worker answers."""
        poll = select.poll()
        for job in self._working.values():
            assert job.grammar.connection
            poll.register(job.grammar.connection, select.POLLIN)
        poll.poll(_POLL_MILLISECONDS)

    def close(self) -> None:
        self._launcher.close()

    def _start_workers(self) -> list[_Job]:
        """Returns the jobs whose worker could not start."""
        failed = []
        compiling = Counter(each.tier for each in self._working.values() if not each.grammar.is_compiled)
        for (tier, is_background), queue in self._queues.items():
            seconds, slots, nice = _TIERS[tier]
            while queue and compiling[tier] < slots:
                if not (self._has_memory() if tier else self._may_start(is_background)):
                    break
                job = next(iter(queue.values()))
                try:
                    job.grammar.attach(self._launcher.fork(), seconds, nice)
                except BlockingIOError:
                    break
                except OSError as error:
                    job.grammar.error = Unavailable(f"a guide's process cannot start: {one_line(error)}")
                    failed.append(job)
                self._working[job.sequence] = queue.pop(job.sequence)
                compiling[tier] += 1
        return failed

    def _has_memory(self) -> bool:
        return sum(job.grammar.size for job in self._working.values()) < self._memory_budget

    def _may_start(self, is_background: bool) -> bool:
        """Neither a backlog in the background nor slow guides may keep an ordinary one from its try."""
        counted = (
            job.sequence.request.is_background == is_background
            and not (job.tier or job.grammar.is_slow or job.grammar.is_overdue)
            for job in self._working.values()
        )
        return sum(counted) < self._max_workers

    def _after_death(self, job: _Job) -> None:
        grammar, death = job.grammar, job.grammar.death
        job.losses += death == "lost"
        causes = {
            "stack": "its rules or references nest too deeply",
            "memory": f"it needs over {_WORKER_BYTES // _MB} MB of memory",
        }
        if grammar.is_compiled:
            causes["time"] = f"it takes over {MASK_SECONDS:g} s to find the allowed tokens"
        elif job.tier + 1 == len(_TIERS):
            causes["time"] = f"it takes over {_TIERS[-1].seconds:g} s to compile"
        if cause := causes.get(death):
            grammar.refuse(f"too complex: {cause}")
        elif job.losses > _MAX_LOSSES:
            grammar.error = Unavailable("the process that runs the guide keeps ending")
        else:
            self._retry(job, job.tier + 1 if death == "time" else max(1, job.tier))

    def _retry(self, job: _Job, tier: int) -> None:
        self.remove(job.sequence)
        job.tier = tier
        self._enqueue(job)

    def _enqueue(self, job: _Job) -> None:
        self._queues[job.tier, job.sequence.request.is_background][job.sequence] = job
