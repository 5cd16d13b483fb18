"""The native `Runtime` as the BLS sees it: calls to the `engine` model."""

from collections.abc import Iterator

from specserve.core.arrays import Array
from specserve.core.config import Policy
from specserve.core.runtime import Capabilities, Request, Status, StepEvent
from specserve.triton.stub import call
from specserve.triton.tensors import ENGINE, text_array
from specserve.triton.wire import Command, Reply, decode_error


class EngineClient:
    def capabilities(self) -> Capabilities:
        reply = _send(Command(action="inspect"))
        assert reply.capabilities is not None
        return reply.capabilities

    def submit(self, request: Request) -> Iterator[StepEvent]:
        _send(Command(action="submit", request=request))
        return _events(request.id)

    def cancel(self, request_id: str) -> None:
        _send(Command(action="stop", id=request_id))

    def status(self) -> Status:
        reply = _send(Command(action="inspect"))
        assert reply.status is not None
        return reply.status

    def update_policy(self, policy: Policy) -> None:
        _send(Command(action="configure", policy=policy))


def _events(request_id: str) -> Iterator[StepEvent]:
    reply, poll = Reply(), _encode(Command(action="poll", id=request_id))
    while not reply.is_last:
        reply = _call(poll)
        yield from reply.events
    if reply.error:
        raise decode_error(reply.error)


def _send(command: Command) -> Reply:
    return _call(_encode(command))


def _encode(command: Command) -> Array:
    return text_array(command.model_dump_json(exclude_unset=True))[None]


def _call(command: Array) -> Reply:
    return Reply.model_validate_json(call(ENGINE, {"command": command}, ["reply"])["reply"].item())
