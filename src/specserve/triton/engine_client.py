"""The native `Runtime` as the BLS sees it: calls to the `engine` model."""

from collections.abc import Iterator
from itertools import chain

from specserve.core.runtime import Capabilities, Request, Status, StepEvent
from specserve.triton.stub import call
from specserve.triton.tensors import ENGINE, text_array
from specserve.triton.wire import Command, Reply


class EngineClient:
    def capabilities(self) -> Capabilities:
        (reply,) = _send(Command(action="inspect"))
        assert reply.capabilities is not None
        return reply.capabilities

    def submit(self, request: Request) -> Iterator[StepEvent]:
        replies = _send(Command(action="submit", request=request))
        first = next(replies)  # raises if the request was refused; a quick first event may precede the ack
        return (reply.event for reply in chain([first], replies) if reply.event)

    def cancel(self, request_id: str) -> None:
        # Triton 2.51 cannot cancel a BLS call, so stopping is a command of its own.
        list(_send(Command(action="stop", id=request_id)))

    def status(self) -> Status:
        (reply,) = _send(Command(action="inspect"))
        assert reply.status is not None
        return reply.status


def _send(command: Command) -> Iterator[Reply]:
    for outputs in call(ENGINE, {"command": text_array(command.model_dump_json())[None]}, ["reply"]):
        yield Reply.model_validate_json(outputs["reply"].item())
