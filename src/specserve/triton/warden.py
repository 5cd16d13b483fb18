"""Ends the requests of `spec_decode` whose client has gone, whose time is up, or whose server is stopping."""

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from specserve.core.errors import DeadlineExceeded, SpecserveError, Unavailable
from specserve.frontend.generation import Generation
from specserve.triton.stub import Responder
from specserve.triton.tensors import to_outputs
from specserve.triton.wire import DRAIN_VARIABLE

# Triton tells a model of a cancellation only when asked, and asking is a call to another process.
_POLL_SECONDS, _POLL_SECONDS_EACH = 0.04, 0.002
_SILENT_SECONDS = 0.25  # between looks for closed connections, while a stream has had no response
_NUDGES = 2  # the first write to a closed connection succeeds

log = logging.getLogger(__name__)


@dataclass
class _Ticket:
    arrived: float
    seconds: float = float("inf")
    generation: Generation | None = None  # until it has been cancelled


class Warden:
    """The launcher asks for a drain by writing its seconds to a file, which is deleted at its end."""

    def __init__(self) -> None:
        self._tickets: dict[Responder, _Ticket] = {}
        self._drain_file = Path(name) if (name := os.environ.get(DRAIN_VARIABLE)) else None
        self._drain_ends: float | None = None
        self._closed_sockets: set[object] = set()
        self._next_look, self._nudges = 0.0, 0

    def enter(self, responder: Responder) -> None:
        self._tickets[responder] = _Ticket(time.monotonic())
        if self._drain_ends is not None:
            self.leave(responder)
            raise Unavailable("the server is shutting down")

    def follow(self, responder: Responder, generation: Generation, seconds: float) -> None:
        ticket = self._tickets[responder]
        ticket.generation, ticket.seconds = generation, seconds

    def leave(self, responder: Responder) -> None:
        self._tickets.pop(responder, None)

    def run(self, closing: threading.Event) -> None:
        while not closing.wait(_POLL_SECONDS + _POLL_SECONDS_EACH * len(self._tickets)):
            for job in (self._drain, self._nudge, self._end_unwanted):
                try:
                    job()
                except Exception:
                    log.exception("open requests could not be checked")

    def _drain(self) -> None:
        if self._drain_file and self._drain_file.exists():
            if self._drain_ends is None:
                self._drain_ends = time.monotonic() + float(self._drain_file.read_bytes())
            elif not self._tickets:
                self._drain_file.unlink()

    def _end_unwanted(self) -> None:
        now = time.monotonic()
        for responder, ticket in list(self._tickets.items()):
            if not (generation := ticket.generation):
                continue
            # The client is told from here, since an engine that hangs would never answer the cancellation.
            if now > ticket.arrived + ticket.seconds:
                responder.fail(DeadlineExceeded(f"the answer was not complete after {ticket.seconds:g} s"))
            elif self._drain_ends is not None and now > self._drain_ends:
                responder.fail(Unavailable("the server is shutting down"))
            elif not responder.is_cancelled():
                continue
            ticket.generation = None
            with suppress(SpecserveError):  # the engine is gone, and the request with it
                generation.cancel()

    def _nudge(self) -> None:
        """Triton notices a closed SSE connection only by writing to it, so a request that waits would run on.

        Which request it carried is unknown, so all silent streams then get empty responses.
        """
        now = time.monotonic()
        silent = {
            responder: ticket.generation
            for responder, ticket in list(self._tickets.items())
            if ticket.generation and ticket.generation.inputs.stream and not responder.has_sent
            if now > ticket.arrived + _SILENT_SECONDS
        }
        if silent and now > self._next_look:
            sockets = psutil.Process(os.getppid()).net_connections("tcp4")  # Triton's
            closed: set[object] = {each.raddr for each in sockets if each.status == psutil.CONN_CLOSE_WAIT}
            self._nudges = _NUDGES if closed - self._closed_sockets else self._nudges
            self._closed_sockets, self._next_look = closed, now + _SILENT_SECONDS
        if self._nudges:
            self._nudges -= 1
            for responder, generation in silent.items():
                responder.break_silence(to_outputs(generation.empty_chunk(), generation.inputs))
