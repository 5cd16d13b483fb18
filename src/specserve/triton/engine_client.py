"""Gives the BLS the native `Runtime`, as calls to the `engine` model."""

import os
from collections.abc import Iterator
from io import BufferedReader

from specserve.core.config import Policy
from specserve.core.errors import Unavailable
from specserve.core.runtime import Capabilities, Request, Status, StepEvent
from specserve.triton.stub import call
from specserve.triton.tensors import ENGINE, text_array
from specserve.triton.wire import Command, Outcome, Reply, decode_error


class EngineClient:
    def capabilities(self) -> Capabilities:
        reply = _send(Command(action="inspect"))
        assert reply.capabilities is not None
        return reply.capabilities

    def submit(self, request: Request) -> Iterator[StepEvent]:
        reading, writing = os.pipe()
        lines = os.fdopen(reading, "rb")
        try:
            _send(Command(action="submit", request=request, pipe=f"/proc/{os.getpid()}/fd/{writing}"))
        finally:
            os.close(writing)  # The engine now has the only writing end, so its death ends the lines.
        return _events(lines)

    def cancel(self, request_id: str) -> None:
        _send(Command(action="stop", id=request_id))

    def status(self) -> Status:
        reply = _send(Command(action="inspect"))
        assert reply.status is not None
        return reply.status

    def update_policy(self, policy: Policy) -> None:
        _send(Command(action="configure", policy=policy))


def _events(lines: BufferedReader) -> Iterator[StepEvent]:
    with lines:
        for line in lines:
            if not line.endswith(b"\n"):
                break
            outcome = Outcome.model_validate_json(line)
            if outcome.error:
                raise decode_error(outcome.error)
            if outcome.event:
                yield outcome.event
            if outcome.is_last:
                return
    raise Unavailable("the engine has stopped, and has lost the request")


def _send(command: Command) -> Reply:
    text = text_array(command.model_dump_json(exclude_unset=True))[None]
    return Reply.model_validate_json(call(ENGINE, {"command": text}, ["reply"])["reply"].item())
