"""The `engine` model: the native runtime, holding the target once and every drafter."""

from functools import partial
from typing import Any

from pydantic import ValidationError

from specserve.core.errors import InvalidRequest, SpecserveError, explain
from specserve.core.runtime import StepEvent
from specserve.engine.load import load_runtime
from specserve.triton.stub import Responder, loading, read_inputs
from specserve.triton.tensors import text_array
from specserve.triton.wire import Command, Reply


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            self._runtime = load_runtime(config)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                self._run(Command.model_validate_json(read_inputs(request)["command"].item()), responder)
            except ValidationError as error:
                responder.fail(InvalidRequest(f"command: {explain(error.errors()[0], ())}"))
            except Exception as error:
                responder.fail(error)

    def finalize(self) -> None:
        self._runtime.close()

    def _run(self, command: Command, responder: Responder) -> None:
        if command.action == "inspect":
            _reply(responder, Reply(capabilities=self._runtime.capabilities(), status=self._runtime.status()))
        elif command.action == "stop":
            self._runtime.cancel(command.id)
            _reply(responder, Reply())
        elif command.request is None:
            raise InvalidRequest("command: submit needs a request")
        else:
            self._runtime.submit_to(command.request, partial(_deliver, responder))
            # A BLS call holds one of Triton's pool threads until its first response, so do not let it wait.
            _reply(responder, Reply(), last=False)


def _deliver(responder: Responder, outcome: StepEvent | SpecserveError | None) -> None:
    if isinstance(outcome, SpecserveError):
        responder.fail(outcome)
    else:
        _reply(responder, Reply(event=outcome), last=outcome is None or bool(outcome.finish_reason))


def _reply(responder: Responder, reply: Reply, last: bool = True) -> None:
    responder.send({"reply": text_array(reply.model_dump_json(exclude_none=True))[None]}, last)
