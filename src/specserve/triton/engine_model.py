"""The `engine` model is the native runtime, which holds the target once and every drafter.

Every command gets exactly one response (see `stub.call`). A request's events go back through a pipe, since a
BLS call for each step would take the GIL from the engine's thread. Its reader never waits for a client.
"""

import os
import threading
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from specserve.core.errors import InvalidRequest, SpecserveError, explain
from specserve.core.heap import keep_large_blocks
from specserve.core.runtime import Request, StepEvent
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from specserve.triton.stub import Responder, loading, read_inputs
from specserve.triton.tensors import text_array
from specserve.triton.wire import PLANNED_VARIABLE, Command, Outcome, Reply, encode_error

_EXIT_DELAY_SECONDS = 0.5  # A dead engine's errors have this long to reach the clients.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            engine = load_engine(config, check_memory=PLANNED_VARIABLE not in os.environ)
        keep_large_blocks()  # Each pass would otherwise fault in the pages of its buffers.
        # The launcher starts Triton again when a model's process ends. Triton 2.51 itself would stay ready.
        die = threading.Timer(_EXIT_DELAY_SECONDS, os._exit, [1]).start
        self._runtime = NativeRuntime(engine, config.max_num_seqs + config.max_queue, on_death=die)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                reply = self._run(Command.model_validate_json(read_inputs(request)["command"].item()))
                responder.send({"reply": text_array(reply.model_dump_json())[None]}, last=True)
            except ValidationError as error:
                responder.fail(InvalidRequest("command", explain(error.errors()[0], ())))
            except Exception as error:
                responder.fail(error)

    def finalize(self) -> None:
        self._runtime.close()

    def _run(self, command: Command) -> Reply:
        if command.action == "submit" and command.request:
            self._submit(command.request, command.pipe)
        elif command.action == "stop":
            self._runtime.cancel(command.id)
        elif command.action == "configure" and command.policy:
            self._runtime.update_policy(command.policy)
        elif command.action == "inspect":
            return Reply(capabilities=self._runtime.capabilities(), status=self._runtime.status())
        else:
            raise InvalidRequest("command", f"there is no request to {command.action}")
        return Reply()

    def _submit(self, request: Request, path: str) -> None:
        if not Path(path).is_fifo():
            raise InvalidRequest("command", "a request needs a pipe for its events")
        pipe = Path(path).open("wb")  # noqa: SIM115  It outlives this call.

        def deliver(result: StepEvent | SpecserveError | None) -> None:
            if isinstance(result, SpecserveError):
                outcome = Outcome(error=encode_error(result))
            else:
                outcome = Outcome(event=result)
            pipe.write(f"{outcome.model_dump_json()}\n".encode())
            pipe.close() if outcome.is_last else pipe.flush()

        self._runtime.submit_to(request, deliver)
