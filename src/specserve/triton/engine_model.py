"""The `engine` model: the native runtime, holding the target once and every drafter.

Every command gets exactly one response (see `stub.call`), so the BLS fetches a request's events with `poll`.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable, explain
from specserve.core.heap import keep_large_blocks
from specserve.core.runtime import Request, StepEvent
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from specserve.triton.stub import Responder, loading, read_inputs
from specserve.triton.tensors import text_array
from specserve.triton.wire import PLANNED_VARIABLE, Command, Reply, encode_error

_UNCLAIMED_SECONDS = 600  # then a finished request's events are dropped
_SWEEP_SECONDS = 1.0  # between looks at all mailboxes, so that a burst of requests takes linear time
_LAST_WORDS_SECONDS = 0.5  # for a dead engine's errors to reach the clients


class _Mailbox:
    """A request's events on their way from the engine's thread to its next poll."""

    def __init__(self) -> None:
        self.ended_at: float | None = None
        self.is_emptied = False
        self._lock = threading.Lock()
        self._reply = Reply()
        self._waiting: Responder | None = None

    def put(self, outcome: StepEvent | SpecserveError | None) -> None:
        with self._lock:
            if isinstance(outcome, StepEvent):
                self._reply.events.append(outcome)
            elif outcome:
                self._reply.error = encode_error(outcome)
            if not isinstance(outcome, StepEvent) or outcome.finish_reason:
                self._reply.is_last, self.ended_at = True, time.monotonic()
            self._deliver()

    def poll(self, responder: Responder) -> None:
        with self._lock:
            if self._waiting:
                raise InvalidRequest("command: this request is being polled already")
            self._waiting = responder
            self._deliver()

    def _deliver(self) -> None:
        if self._waiting and (self._reply.events or self._reply.is_last):
            self.is_emptied = self._reply.is_last
            _send(self._waiting, self._reply)
            self._waiting, self._reply = None, Reply(is_last=self.is_emptied)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            engine = load_engine(config, check_memory=PLANNED_VARIABLE not in os.environ)
        keep_large_blocks()  # Or each pass would fault in the pages of its buffers.
        # The launcher starts Triton again when a model's process ends. Triton itself would stay ready.
        die = threading.Timer(_LAST_WORDS_SECONDS, os._exit, [1]).start
        self._runtime = NativeRuntime(engine, config.max_num_seqs + config.max_queue, on_death=die)
        self._mailboxes: dict[str, _Mailbox] = {}
        self._next_sweep = 0.0

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            with _answering(responder):
                self._run(Command.model_validate_json(read_inputs(request)["command"].item()), responder)

    def finalize(self) -> None:
        self._runtime.close()

    def _run(self, command: Command, responder: Responder) -> None:
        if command.action == "poll":
            if command.id not in self._mailboxes:
                raise Unavailable("the engine was reloaded, and has lost the request")
            self._mailboxes[command.id].poll(responder)
        elif command.action == "submit" and command.request:
            self._submit(command.request)
            _send(responder, Reply())
        elif command.action == "stop":
            self._runtime.cancel(command.id)
            _send(responder, Reply())
        elif command.action == "configure" and command.policy:
            self._runtime.update_policy(command.policy)
            _send(responder, Reply())
        elif command.action == "inspect":
            _send(responder, Reply(capabilities=self._runtime.capabilities(), status=self._runtime.status()))
        else:
            raise InvalidRequest(f"command: there is no request to {command.action}")

    def _submit(self, request: Request) -> None:
        mailbox, now = _Mailbox(), time.monotonic()
        self._runtime.submit_to(request, mailbox.put)
        self._mailboxes[request.id] = mailbox
        if now > self._next_sweep:
            self._next_sweep, long_ago = now + _SWEEP_SECONDS, now - _UNCLAIMED_SECONDS
            self._mailboxes = {
                name: other
                for name, other in self._mailboxes.items()
                if other.ended_at is None or (not other.is_emptied and other.ended_at > long_ago)
            }


@contextmanager
def _answering(responder: Responder) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        responder.fail(InvalidRequest(f"command: {explain(error.errors()[0], ())}"))
    except Exception as error:
        responder.fail(error)


def _send(responder: Responder, reply: Reply) -> None:
    responder.send({"reply": text_array(reply.model_dump_json())[None]}, last=True)
