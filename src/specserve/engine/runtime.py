"""The native `Runtime`: the engine on a thread of its own, with a bounded queue in front."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from specserve.core.config import Policy
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable, one_line
from specserve.core.runtime import Capabilities, Request, Status, StepEvent, check_room
from specserve.engine.engine import Engine
from specserve.engine.sequence import Sink

# After this long without a request, the cache's memory goes back to the system. Taking it again is slow, so
# a pause in a conversation must not count.
IDLE_SECONDS = 30.0
_PREFIX_SECONDS = 600.0  # After this much longer, the cached prefixes go too.

log = logging.getLogger(__name__)


class NativeRuntime:
    def __init__(self, engine: Engine, max_in_flight: int, on_death: Callable[[], object] = bool) -> None:
        """`on_death` is called if the engine breaks beyond a step, once every request has been failed."""
        self._on_death = on_death
        self._engine = engine
        self._max_in_flight = max_in_flight
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread.
        self._lock = threading.Lock()
        self._in_flight: dict[str, Sink] = {}
        self._leaving: set[str] = set()  # These are cancelled, and no longer count against the limit.
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="specserve-engine", daemon=True)
        self._thread.start()

    def capabilities(self) -> Capabilities:
        return self._engine.limits

    def submit(self, request: Request) -> Iterator[StepEvent]:
        outcomes: SimpleQueue[StepEvent | SpecserveError | None] = SimpleQueue()
        self.submit_to(request, outcomes.put)

        def events() -> Iterator[StepEvent]:
            while (outcome := outcomes.get()) is not None:
                if isinstance(outcome, SpecserveError):
                    raise outcome
                yield outcome
                if outcome.finish_reason:
                    return

        return events()

    def submit_to(self, request: Request, sink: Sink) -> None:
        """Submits a request whose events are handed to `sink`, on the engine's thread."""

        def forward(outcome: StepEvent | SpecserveError | None) -> None:
            if not isinstance(outcome, StepEvent) or outcome.finish_reason:
                with self._lock:
                    self._in_flight.pop(request.id, None)
                    self._leaving.discard(request.id)
            try:
                sink(outcome)
            except Exception:
                log.exception("a request's events could not be delivered")
                self.cancel(request.id)

        sequence = self._engine.prepare(request, forward)
        with self._lock:
            if self._closed:
                raise Unavailable("the engine has shut down")
            if request.id in self._in_flight:
                raise InvalidRequest("id", f"{request.id!r} is in use")
            check_room(request, len(self._in_flight) - len(self._leaving), self._max_in_flight)
            self._in_flight[request.id] = forward
            self._commands.put(partial(self._engine.add, sequence))

    def cancel(self, request_id: str) -> None:
        with self._lock:
            if request_id in self._in_flight:
                self._leaving.add(request_id)
                self._commands.put(partial(self._engine.cancel, request_id))

    def status(self) -> Status:
        status = self._engine.status()
        waiting = len(self._in_flight) - len(self._leaving) - status.running  # Some are still commands.
        return replace(status, waiting=max(0, waiting))

    def update_policy(self, policy: Policy) -> None:
        self._engine.update_policy(policy)

    def close(self) -> None:
        """Fails what is unfinished, and waits for the step under way and for the guides' processes."""
        with self._lock:
            self._closed = True
            self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:  # The engine's state cannot be trusted, so nothing here asks it.
            log.exception("the engine has died")
            with self._lock:
                self._closed, sinks = True, list(self._in_flight.values())
            for sink in sinks:
                sink(Unavailable(f"the engine has died: {one_line(error)}"))
            self._on_death()
        finally:
            self._engine.close()

    def _serve(self) -> None:
        while True:
            while self._engine.is_idle or not self._commands.empty():
                command = self._next_command()
                if command is None:
                    return self._engine.fail(Unavailable("the engine has shut down"), waiting_too=True)
                command()
            try:
                self._engine.step()
            except Exception as error:
                log.exception("a step failed")
                failure = SpecserveError(f"the engine's step failed: {one_line(error)}")
                # With none running, admission has failed, and would fail again for ever.
                self._engine.fail(failure, waiting_too=not self._engine.status().running)

    def _next_command(self) -> Callable[[], None] | None:
        for seconds in IDLE_SECONDS, _PREFIX_SECONDS:
            with suppress(Empty):
                return self._commands.get(timeout=seconds)
            self._engine.release_cache(prefixes_too=seconds == _PREFIX_SECONDS)
        return self._commands.get()
