"""Admits the requests of `spec_decode`, and ends those whose client has gone or whose time is up."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from specserve.core.errors import DeadlineExceeded, SpecserveError, Unavailable
from specserve.frontend.choices import Choices
from specserve.triton.stub import Responder
from specserve.triton.wire import RunFolder

_POLL_SECONDS = 0.025
_POLL_SECONDS_EACH = 0.002  # Each request without a ticket adds this, as Triton must be asked about it.


@dataclass
class _OpenRequest:
    arrived: float
    seconds: float
    choices: Choices | None = None  # It is set while the runtime has the request.


class Watchdog:
    """The launcher asks for a drain by writing its seconds to a file, which is deleted at its end.

    The proxy cancels a request by making a file with its ticket's name.
    """

    def __init__(self, max_in_flight: int) -> None:
        self._max_in_flight = max_in_flight
        self._open: dict[Responder, _OpenRequest] = {}
        self._folder = RunFolder.find()
        self._drain_ends: float | None = None

    @property
    def in_flight(self) -> int:
        return sum(not responder.has_ended for responder in list(self._open))

    def check_open(self) -> None:
        if self._drain_ends is not None:
            raise Unavailable("the server is shutting down")

    def enter(self, responder: Responder, seconds: float) -> None:
        """Only one thread may call this."""
        if len(self._open) >= self._max_in_flight and (count := self.in_flight) >= self._max_in_flight:
            raise Unavailable(f"the queue is full, with {count} requests running or waiting")
        self._open[responder] = _OpenRequest(responder.arrived, seconds)
        if self._folder and responder.ticket and (self._folder.cancelled / responder.ticket).exists():
            responder.end_cancelled()

    def attach(self, responder: Responder, choices: Choices) -> None:
        self._open[responder].choices = choices

    def leave(self, responder: Responder) -> None:
        self._open.pop(responder, None)

    def pause(self) -> float:
        return _POLL_SECONDS + _POLL_SECONDS_EACH * sum(not each.ticket for each in list(self._open))

    def drain(self) -> None:
        if self._folder and self._folder.drain.exists():
            if self._drain_ends is None:
                self._drain_ends = time.monotonic() + float(self._folder.drain.read_bytes())
            elif not self._open:
                self._folder.drain.unlink()

    def end_unwanted(self) -> None:
        now, requests = time.monotonic(), list(self._open.items())
        cancelled = set(os.listdir(self._folder.cancelled)) if self._folder and requests else set()
        unwanted = []
        for responder, request in requests:
            # The client is told from here, since an engine that hangs would never answer the cancellation.
            if now > request.arrived + request.seconds:
                responder.fail(DeadlineExceeded(f"the answer was not complete after {request.seconds:g} s"))
            elif self._drain_ends is not None and now > self._drain_ends:
                responder.fail(Unavailable("the server is shutting down"))
            elif responder.ticket in cancelled if responder.ticket else responder.is_cancelled():
                responder.end_cancelled()
            if responder.has_failed and request.choices:
                unwanted.append(request.choices)
                request.choices = None
        for choices in reversed(unwanted):  # The latest go first, or each would start as another left.
            with suppress(SpecserveError):  # If the engine is gone, so is the request.
                choices.cancel()
