"""Which guides have a worker, and which are compiled next.

Every guide gets a short first try, so an ordinary one never waits long behind harmful ones. One that needs
more queues for a longer try. So does one whose worker was lost, or killed to make room: its new worker reads
the answer so far, and the request goes on.
"""

import os
import select
from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from specserve.core.errors import Unavailable, one_line
from specserve.core.grammar import MASK_SECONDS, Grammar, Patience, refusal
from specserve.core.runtime import Request
from specserve.engine.guides.launcher import Describe, Launcher
from specserve.engine.sequence import Sequence


class _Lane(NamedTuple):
    seconds: float  # of CPU time to compile in; an ordinary guide takes 0.005
    slots: int
    nice: int


_LANES = (_Lane(0.015, 8, 5), _Lane(0.2, 1, 10), _Lane(3.0, 1, 10))
_AHEAD = 4  # small guides that are compiled beyond those that can run
_MB = 1 << 20
_PLACE_BYTES = 5 * _MB  # what an ordinary guide's worker takes
_SMALL_BYTES = 7 * _MB  # up to here, a guide need not wait for room
_WORKER_BYTES = 80 * _MB
_LOSSES = 2  # of a request's workers that are made good
_NAP_MILLISECONDS = 10  # a command to the engine may wait so long


@dataclass(eq=False)
class _Ticket:
    sequence: Sequence
    grammar: Grammar
    lane: int = 0
    losses: int = 0


class Guides:
    """For the engine's thread, but for `make_grammar`."""

    def __init__(self, describe: Describe, max_num_seqs: int) -> None:
        self._places = max_num_seqs + _AHEAD
        self._room = self._places * _PLACE_BYTES  # larger guides start while less than this is in use
        self._launcher = Launcher(describe, _WORKER_BYTES, self._room + _WORKER_BYTES)
        self._patience = Patience()
        self._working: dict[Sequence, _Ticket] = {}
        # By lane and `is_background`, in the order in which they are served.
        self._queues: dict[tuple[int, bool], dict[Sequence, _Ticket]] = {
            key: {} for key in product(range(len(_LANES)), (False, True))
        }

    def make_grammar(self, request: Request) -> Grammar:
        assert request.guide
        if not hasattr(os, "fork"):
            raise refusal("guides run in forked processes, which this system lacks")
        return Grammar(request.guide, request.stop_ids, self._patience)

    def add(self, sequence: Sequence) -> None:
        assert sequence.sampler.grammar
        self._enqueue(_Ticket(sequence, sequence.sampler.grammar))

    def remove(self, sequence: Sequence) -> None:
        for tickets in (self._working, *self._queues.values()):
            if ticket := tickets.pop(sequence, None):
                ticket.grammar.detach()

    def attend(self) -> list[tuple[Sequence, Grammar]]:
        """Hears the workers and starts new ones, before a step. Returns all for whom there may be news."""
        if not (self._working or any(self._queues.values())):
            return []
        self._patience.renew()
        tickets = list(self._working.values())
        for ticket in tickets:
            grammar, was_compiled = ticket.grammar, ticket.grammar.is_compiled
            grammar.refresh(may_wait=bool(ticket.sequence.block_table))
            if grammar.death:
                self._after_death(ticket)
            elif not (was_compiled or ticket.lane) and grammar.size > _SMALL_BYTES and not self._has_room():
                self._retry(ticket, 1)
        return [(ticket.sequence, ticket.grammar) for ticket in tickets + self._start_workers()]

    def wait(self) -> None:
        """For a step with nothing to run: sleeps a little, or until a worker answers."""
        poll = select.poll()
        for ticket in self._working.values():
            assert ticket.grammar.connection
            poll.register(ticket.grammar.connection, select.POLLIN)
        poll.poll(_NAP_MILLISECONDS)

    def close(self) -> None:
        self._launcher.close()

    def _start_workers(self) -> list[_Ticket]:
        """Returns those that could not be given one."""
        failed = []
        compiling = Counter(each.lane for each in self._working.values() if not each.grammar.is_compiled)
        for (lane, is_background), queue in self._queues.items():
            seconds, slots, nice = _LANES[lane]
            while queue and compiling[lane] < slots:
                if not (self._has_room() if lane else self._has_place(is_background)):
                    break
                ticket = next(iter(queue.values()))
                try:
                    ticket.grammar.attach(self._launcher.fork(), seconds, nice)
                except BlockingIOError:
                    break
                except OSError as error:
                    ticket.grammar.error = Unavailable(f"a guide's process cannot start: {one_line(error)}")
                    failed.append(ticket)
                self._working[ticket.sequence] = queue.pop(ticket.sequence)
                compiling[lane] += 1
        return failed

    def _has_room(self) -> bool:
        return sum(ticket.grammar.size for ticket in self._working.values()) < self._room

    def _has_place(self, is_background: bool) -> bool:
        """Neither a backlog in the background nor slow guides may keep an ordinary one from its try."""
        rivals = (
            ticket.sequence.request.is_background == is_background
            and not (ticket.lane or ticket.grammar.is_slow or ticket.grammar.is_overdue)
            for ticket in self._working.values()
        )
        return sum(rivals) < self._places

    def _after_death(self, ticket: _Ticket) -> None:
        grammar, death = ticket.grammar, ticket.grammar.death
        ticket.losses += death == "lost"
        if death == "stack":
            grammar.error = refusal("too complex: its rules or references nest too deeply")
        elif death == "memory":
            grammar.error = refusal(f"too complex: it needs over {_WORKER_BYTES // _MB} MB of memory")
        elif death == "time" and grammar.is_compiled:
            grammar.error = refusal(
                f"too complex: it takes over {MASK_SECONDS:g} s to find the allowed tokens"
            )
        elif death == "time" and ticket.lane + 1 == len(_LANES):
            grammar.error = refusal(f"too complex: it takes over {_LANES[-1].seconds:g} s to compile")
        elif ticket.losses > _LOSSES:
            grammar.error = Unavailable("the process that runs the guide keeps ending")
        else:
            self._retry(ticket, ticket.lane + 1 if death == "time" else max(1, ticket.lane))

    def _retry(self, ticket: _Ticket, lane: int) -> None:
        self.remove(ticket.sequence)
        ticket.lane = lane
        self._enqueue(ticket)

    def _enqueue(self, ticket: _Ticket) -> None:
        self._queues[ticket.lane, ticket.sequence.request.is_background][ticket.sequence] = ticket
