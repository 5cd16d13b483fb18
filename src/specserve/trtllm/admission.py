"""Tracks the requests in flight. NVIDIA's backend has no priorities, so background requests wait here."""

import threading

from specserve.core.runtime import Request, check_room
from specserve.trtllm.calls import Calls


class AdmissionQueue:
    def __init__(self, slots: int, queue: int) -> None:
        self._max_in_flight = slots + queue
        self._shared_slots = slots - slots // 4  # The other slots are kept for the foreground.
        self._changed = threading.Condition()
        self._calls: dict[str, Calls] = {}
        self._held: list[str] = []  # These background requests wait, in order of arrival.
        self._background: set[str] = set()  # These background requests have started.
        self._decoding: set[str] = set()  # These requests have their first token.

    @property
    def load(self) -> int:
        """Counts the requests at the engines, those waiting there included, since each round queues anew."""
        return len(self._calls) - len(self._held)

    def counts(self) -> tuple[int, int]:
        """Returns how many requests are running, and how many are waiting."""
        with self._changed:
            return len(self._decoding), len(self._calls) - len(self._decoding)

    def enter(self, request: Request, calls: Calls) -> None:
        with self._changed:
            check_room(request, len(self._calls), self._max_in_flight)
            self._calls[request.id] = calls
            if request.is_background:
                self._held.append(request.id)

    def wait_to_start(self, request: Request, calls: Calls) -> None:
        """One background request may always run, so that the class is not starved."""

        def may_start() -> bool:
            has_room = self.load < self._shared_slots or not self._background
            return calls.is_cancelled or (self._held[0] == request.id and has_room)

        if request.is_background:
            with self._changed:
                self._changed.wait_for(may_start)
                self._held.remove(request.id)
                self._background.add(request.id)
                self._changed.notify_all()

    def note_token(self, request_id: str) -> None:
        self._decoding.add(request_id)

    def cancel(self, request_id: str) -> None:
        if calls := self._calls.get(request_id):
            calls.cancel()
            with self._changed:
                self._changed.notify_all()

    def leave(self, request_id: str) -> None:
        with self._changed:
            self._calls.pop(request_id, None)
            self._background.discard(request_id)
            self._decoding.discard(request_id)
            self._changed.notify_all()
